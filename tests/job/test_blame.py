"""Who is to blame, and the words for it."""

import pytest

from slurm_launch.backends.base import JobStatus, LaunchRequest, Phase
from slurm_launch.backends.job_record import parse_record
from slurm_launch.backends.srun import gpu_arguments
from slurm_launch.core.names import from_spans
from slurm_launch.core.outcome import Outcome, UsageError
from slurm_launch.core.protocol import NodeCheckFailed, Snapshot
from slurm_launch.core.run_options import RoleOptions
from slurm_launch.core.step import Share
from slurm_launch.job.diagnosis.blame import MAX_CLUSTER_RETRIES, ClusterState, FailedTry, blame
from slurm_launch.job.diagnosis.diagnosis import Diagnosis, Evidence
from slurm_launch.job.diagnosis.incident import Cause, Incident, Stage
from slurm_launch.node.shares import narrow_gpus, part_of
from slurm_launch.rundir.events import Blame

RUNNING = JobStatus(Phase.RUNNING, "RUNNING")
WELL = ClusterState(3, slurm=RUNNING)
SUSPECT = FailedTry(suspect="an earlier test raised an exception")


@pytest.mark.parametrize(
    ("fault", "outcome", "retry", "dead"),
    [
        ({"cancelled": True, "dead": ("n2",)}, Outcome.CANCELLED, False, ()),
        ({"slurm": RUNNING._replace(preempted=True)}, Outcome.INFRASTRUCTURE, True, ()),
        ({"dead": ("n2",)}, Outcome.INFRASTRUCTURE, True, ("n2",)),
        ({"dead": ("n2",), "slurm": JobStatus(Phase.UNKNOWN)}, Outcome.INFRASTRUCTURE, True, ()),
        ({"dead": ("n1", "n2", "n3")}, Outcome.INFRASTRUCTURE, True, ()),
        (
            {"failed_checks": {"n1": NodeCheckFailed("exited with status 1", "no link")}},
            Outcome.INFRASTRUCTURE,
            True,
            ("n1",),
        ),
        ({"disks": {"n3": "full"}}, Outcome.INFRASTRUCTURE, True, ("n3",)),
        ({"shared_disk": "full"}, Outcome.INFRASTRUCTURE, False, ()),
    ],
)
def test_the_cluster_comes_before_an_earlier_test(fault, outcome, retry, dead):
    decision = blame(WELL._replace(**fault), SUSPECT)
    assert (decision.blame, decision.ending.outcome, decision.ending.retry, decision.ending.dead_nodes) == (
        Blame.CLUSTER,
        outcome,
        retry,
        dead,
    )


def test_an_earlier_test_comes_before_this_one_unless_no_message_can_be_the_cause():
    assert blame(WELL, SUSPECT).blame is Blame.EARLIER_TEST
    assert blame(WELL, SUSPECT._replace(independent=True)).blame is blame(WELL, FailedTry()).blame is Blame.TEST


def test_a_kill_that_comes_in_every_try_is_the_tests_own():
    decisions = [
        blame(WELL, FailedTry("srun was killed", cluster_retries=count)) for count in range(MAX_CLUSTER_RETRIES + 1)
    ]
    assert [decision.blame for decision in decisions] == [Blame.CLUSTER] * MAX_CLUSTER_RETRIES + [Blame.TEST]
    assert not any(decision.ending for decision in decisions)


def test_a_node_that_is_cut_off_in_every_try_ends_the_attempt_and_blames_no_test():
    first, last = (
        blame(WELL._replace(disturbed=("n2",)), FailedTry(cluster_retries=count)) for count in (0, MAX_CLUSTER_RETRIES)
    )
    assert (first.blame, first.ending, last.blame, last.ending.retry) == (Blame.CLUSTER, None, Blame.CLUSTER, True)


def test_many_different_stacks_are_cut_short_with_every_rank_accounted_for():
    hosts = [f"n{rank // 8}" for rank in range(1024)]
    snapshots = {rank: Snapshot(stack=f'  File "t.py", line {rank % 100}') for rank in range(1024)}
    findings = Diagnosis(Incident(Cause.TIMEOUT, Stage.TESTING, limit=1), Evidence(hosts, 1024, snapshots)).findings()
    assert len(findings) < 20
    assert sorted(rank for finding in findings for rank in from_spans(finding.ranks)) == list(range(1024))


def test_slots_cut_cpus_and_gpus_evenly_and_share_only_when_there_are_too_few():
    assert [part_of(range(8), [slot], 3) for slot in range(3)] == [[0, 1], [2, 3, 4], [5, 6, 7]]
    assert [part_of("ab", [slot], 4) for slot in range(4)] == [["a"], ["a"], ["b"], ["b"]]


@pytest.mark.parametrize(
    ("share", "seen"),
    [
        (Share("n", 2, 4), "2,3,4,5"),
        (Share("n", slots=(1, 3), slot_count=4), "2,3,6,7"),
        (Share("n", slots=(1, 3), slot_count=4, gpus_per_task=True), "6,7"),
        (Share("n", 4, 4, (0, 3), 4), "4,7"),
    ],
)
def test_a_rank_sees_its_worlds_part_of_its_roles_gpus(share, seen):
    env = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
    narrow_gpus(env, share, local_rank=1)
    assert env == {"CUDA_VISIBLE_DEVICES": seen}


def test_worlds_are_refused_where_nodes_have_unequal_gpus():
    request = LaunchRequest("step", (), None, ("n1", "n2"), RoleOptions({}), all_gpus=True)
    assert gpu_arguments(request, {"n1": 4, "n2": 4}, False) == (["--overlap", "--gpus-per-node=4"], True)
    with pytest.raises(UsageError, match="--gpus-per-node"):
        gpu_arguments(request, {"n1": 4, "n2": 1}, False)


def test_a_held_jobs_layout_follows_from_its_cpus():
    record = parse_record(
        "JobId=7 JobName=x\n   ReqNodeList=(null)\n   NodeList=n[1-2]\n"
        "   NumNodes=2 NumCPUs=8 NumTasks=4 CPUs/Task=2\n   Socks/Node=* NtasksPerN:B:S:C=0:0:*:*\n"
        "     Nodes=n1 CPU_IDs=0-3,8-9 Mem=0 GRES=gpu:fake:4(IDX:0-3)\n     Nodes=n2 CPU_IDs=0-1 Mem=0 GRES=gpu:1(IDX:0)\n"
        "   TresPerJob=gres:gpu:5\n"
    )
    env = record.environment()
    assert (env["SLURM_TASKS_PER_NODE"], env["SLURM_GPUS"], record.gpus) == ("3,1", "5", {"n1": 4, "n2": 1})
