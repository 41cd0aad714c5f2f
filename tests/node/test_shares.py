import pytest

from slurm_launch.core.step import Share
from slurm_launch.node.shares import narrow_gpus, part_of


def test_slots_cut_cpus_and_gpus_evenly_and_share_only_when_there_are_too_few():
    assert [part_of(range(8), [slot], 3) for slot in range(3)] == [[0, 1], [2, 3, 4], [5, 6, 7]]
    assert [part_of("ab", [slot], 4) for slot in range(4)] == [["a"], ["a"], ["b"], ["b"]]


@pytest.mark.parametrize(
    ("share", "seen"),
    [
        (Share("n", 2, 4), "2,3,4,5"),
        (Share("n", slots=((1,), (3,)), slot_count=4), "2,3,6,7"),
        (Share("n", slots=((1,), (3,)), slot_count=4, gpus_per_task=True), "6,7"),
        (Share("n", 4, 4, ((0,), (3,)), 4), "4,7"),
    ],
)
def test_a_rank_sees_its_worlds_part_of_its_roles_gpus(share, seen):
    env = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    narrow_gpus(env, share, local_rank=1)
    assert env == {"CUDA_VISIBLE_DEVICES": seen}
