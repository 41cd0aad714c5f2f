"""What passes between the two clients of --ssh while the remote one follows a run.

The local client writes to ssh's input: a NUL now and then, to show that it is there, and what the user types
to pdb. The remote client says on its standard error when pdb wants the keyboard, which ssh itself may need before.
"""

import os
import select
import threading
from contextlib import suppress
from typing import IO

from slurm_launch.core.files import tail_of

PULSE = b"\0"
DIALOGUE_BEGINS, DIALOGUE_ENDS = "\x0e", "\x0f"


def pass_on_typing(remote_input: IO[bytes], remote_errors: IO[bytes]) -> None:
    """For the local client. It never waits."""
    stderr = tail_of(remote_errors.fileno())
    if stderr.rfind(DIALOGUE_BEGINS) > stderr.rfind(DIALOGUE_ENDS) and select.select([0], [], [], 0)[0]:
        with suppress(OSError):
            remote_input.write(os.read(0, 4096) or b"continue all\n")


class LocalClient:
    """The local client, as the remote one hears it."""

    def __init__(self) -> None:
        self.keyboard, self._typing = os.pipe()
        self._called = False
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with suppress(OSError):
            while data := os.read(0, 4096):
                self._called = True
                os.write(self._typing, data.replace(PULSE, b""))
        os.close(self._typing)

    def has_called(self) -> bool:
        """Since this was last asked."""
        called, self._called = self._called, False
        return called

    def announce(self, dialogue: bool) -> None:
        with suppress(OSError):
            os.write(2, (DIALOGUE_BEGINS if dialogue else DIALOGUE_ENDS).encode())
