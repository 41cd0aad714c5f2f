"""torch.distributed across nodes. One test fails on purpose, to show what the report says.

slurm-launch run -N 2 --mpi none --torch-env --failure-grace 2 -- pytest
"""

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="session", autouse=True)
def process_group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


def all_reduce(number):
    tensor = torch.tensor([number])
    dist.all_reduce(tensor)
    return tensor.item()


def test_all_reduce():
    assert all_reduce(1) == dist.get_world_size()


def test_one_rank_fails_before_the_collective():
    assert dist.get_rank() != 1, "on purpose"
    all_reduce(1)


def test_the_next_test_has_a_fresh_world():
    assert all_reduce(dist.get_rank()) == sum(range(dist.get_world_size()))
