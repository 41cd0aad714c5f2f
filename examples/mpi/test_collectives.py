"""An ordinary mpi4py suite. Nothing in it knows about slurm-launch.

slurm-launch run -N 2 --ntasks-per-node 2 -- pytest
"""

import pytest
from mpi4py import MPI

comm = MPI.COMM_WORLD


def test_allreduce_sums_every_rank():
    assert comm.allreduce(comm.rank) == sum(range(comm.size))


@pytest.mark.parametrize("root", range(comm.size))
def test_broadcast_reaches_every_rank(root):
    assert comm.bcast(f"from {comm.rank}", root) == f"from {root}"


def test_a_message_goes_round_the_ring():
    before, after = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    assert comm.sendrecv(comm.rank, dest=after, source=before) == before
