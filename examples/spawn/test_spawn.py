"""Tests that start their own ranks, packed side by side. It needs no GPU, no PyTorch and no MPI.

slurm-launch run --local -n 4 --worlds auto -- pytest
"""

import multiprocessing
import os
import socket
from multiprocessing.connection import Client, Listener

import pytest


def spawn(work, size):
    """As `torch.multiprocessing.spawn` does. Tests that run at once get different values of MASTER_PORT."""
    address = ("localhost", int(os.environ.get("MASTER_PORT", 29500)))
    context = multiprocessing.get_context("spawn")
    with Listener(address, backlog=size) as listener:
        ranks = [context.Process(target=run_rank, args=(work, rank, size, address)) for rank in range(size)]
        for process in ranks:
            process.start()
        lines = [listener.accept() for _ in ranks]
        total = sum(line.recv() for line in lines)
        for line in lines:
            line.send(total)
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * size


def run_rank(work, rank, size, address):
    with Client(address) as line:

        def all_reduce(value):
            line.send(value)
            return line.recv()

        work(rank, size, all_reduce)


def add_up(rank, size, all_reduce):
    assert all_reduce(sum(range(rank, 100, size))) == 4950


def count_ranks(rank, size, all_reduce):
    assert all_reduce(1) == size


def on_slots(size):
    """On a GPU machine, write `gpus=size`."""
    return pytest.param(size, marks=pytest.mark.launch(slots=size))


@pytest.mark.parametrize("size", [on_slots(1), on_slots(2), on_slots(4)])
@pytest.mark.parametrize("work", [add_up, count_ranks])
def test_a_collective(work, size):
    spawn(work, size)


@pytest.mark.launch(slots=1, lock="port-8473")
@pytest.mark.parametrize("backlog", [1, 16])
def test_that_needs_a_fixed_port(backlog):
    with socket.create_server(("localhost", 8473), backlog=backlog) as server:
        assert server.getsockname()[1] == 8473


@pytest.mark.launch(slots=64)
def test_that_is_skipped_on_a_small_node():
    spawn(count_ranks, 64)
