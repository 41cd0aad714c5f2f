"""Every rank but 0 runs this: square what the leader sends, until it sends None."""

from mpi4py import MPI

comm = MPI.COMM_WORLD
while (number := comm.recv(source=0)) is not None:
    comm.send(number * number, dest=0)
