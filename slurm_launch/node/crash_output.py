"""What a rank leaves in files that only an open descriptor can reach: its stack and captured output."""

import os

from slurm_launch.core.files import tail, tail_of
from slurm_launch.core.protocol import Snapshot

_STACK_BYTES = 16000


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

    def stack_size(self) -> int:
        return os.fstat(self.descriptors[0]).st_size if self.descriptors else 0

    def take_stack(self) -> str:
        """Empties the file, so that a later crash is not taken for this dump. Writers append."""
        if not self.descriptors:
            return ""
        stack = tail_of(self.descriptors[0], _STACK_BYTES)
        os.ftruncate(self.descriptors[0], 0)
        return stack

    def output(self) -> str:
        return "\n".join(filter(None, map(tail_of, self.descriptors[1:]))) or tail(self._log, 2000)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.take_stack(), self.output())
