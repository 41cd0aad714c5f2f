"""Between two tests, look for an MPI message that nobody has received."""

from __future__ import annotations

from array import array
from typing import Any

from .channel import Channel, live_mpi, real


class MessageProbe:
    """All ranks call this together, once the supervisor knows that each has left the last test."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._private: Any = None  # A communicator on which no test's unmatched collective can meet ours.
        self._mine, self._anyones = array("i", [0]), array("i", [0])

    def finds_one(self, after_a_test: bool) -> bool:
        """No rank returns before all have looked, so a message of the next test is never taken for a leftover."""
        mpi = live_mpi()
        if self._private is None:
            self._mpi, self._world = mpi, mpi.COMM_WORLD
            self._private = self._world.Dup()
        if not after_a_test:
            return False
        status = self._mpi.Status()
        # The first call may only bring the message in.
        self._mine[0] = self._world.Iprobe(status=status) or self._world.Iprobe(status=status)
        request = self._private.Iallreduce(self._mine, self._anyones, self._mpi.MAX)
        while not request.Test():
            real.sched_yield()  # The other ranks' parents may need this core to pass on their orders.
        if self._anyones[0]:
            what = f"from rank {status.source} with tag {status.tag}" if self._mine[0] else ""
            self._channel.send("ProbeFoundMessage", what=what)
        return bool(self._anyones[0])
