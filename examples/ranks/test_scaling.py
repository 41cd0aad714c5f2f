"""One suite at 1, 2 and 4 ranks. Each size costs one launch, however many tests it has.

slurm-launch run -N 2 --ntasks-per-node 2 -- pytest
"""

import os

import pytest
from mpi4py import MPI

comm = MPI.COMM_WORLD


@pytest.mark.launch(ranks=[1, 2, 4])
def test_the_sum_does_not_depend_on_the_number_of_ranks():
    assert comm.allreduce(sum(range(comm.rank, 100, comm.size))) == 4950


@pytest.mark.launch(ranks=2)
def test_a_pair_is_spread_over_two_nodes():
    assert len(set(comm.allgather(os.environ["SLURM_LAUNCH_NODE"]))) == comm.size == 2


@pytest.mark.launch(isolate=True)
def test_that_spoils_its_process():
    comm.Set_name("renamed")
    assert comm.Get_name() == "renamed"


@pytest.mark.launch(ranks=64)
def test_that_is_skipped_in_a_small_allocation():
    assert comm.size == 64
