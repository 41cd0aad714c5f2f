"""Rank 0 runs pytest and drives the other ranks.

slurm-launch run -N 2 --ntasks-per-node 2 --workers "python worker.py" -- pytest
"""

import pytest
from mpi4py import MPI

comm = MPI.COMM_WORLD


@pytest.fixture(scope="session")
def workers():
    yield range(1, comm.size)
    for worker in range(1, comm.size):
        comm.send(None, dest=worker)


@pytest.mark.parametrize("number", [3, -4])
def test_every_worker_squares(workers, number):
    for worker in workers:
        comm.send(number, dest=worker)
    assert [comm.recv(source=worker) for worker in workers] == [number**2] * (comm.size - 1)
