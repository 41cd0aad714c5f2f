"""What a rank leaves in files that only an open descriptor can reach: its stack and captured output."""

import os

from slurm_launch.core.files import tail, tail_of
from slurm_launch.core.protocol import Snapshot

STACK_BYTES = 16000


class CrashOutput:
    """The descriptors of one rank's stack file and of pytest's capture files."""

    def __init__(self, log: str) -> None:
        self._log = log
        self.descriptors: list[int] = []  # The stack file comes first.

    def keep(self, descriptors: list[int]) -> None:
        self.close()
        self.descriptors = descriptors

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def output(self) -> str:
        return "\n".join(filter(None, map(tail_of, self.descriptors[1:]))) or tail(self._log, 2000)

    def snapshot(self) -> Snapshot:
        stack = tail_of(self.descriptors[0], STACK_BYTES) if self.descriptors else ""
        return Snapshot(stack, self.output())
