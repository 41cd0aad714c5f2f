"""What passes between the two clients of --ssh while the far one follows a run.

The near side writes to ssh's input: a NUL now and then, to show that it is there, and what the user types
to pdb. The far side says on its standard error when pdb wants the keyboard, which ssh itself may need before.
"""

import os
import select
import threading
from contextlib import suppress
from typing import IO

from slurm_launch.core.files import tail_of

PULSE = b"\0"
DIALOGUE_BEGINS, DIALOGUE_ENDS = "\x0e", "\x0f"


def pass_on_typing(far_input: IO[bytes], far_errors: IO[bytes]) -> None:
    """On the near side. It never waits."""
    said = tail_of(far_errors.fileno())
    if said.rfind(DIALOGUE_BEGINS) > said.rfind(DIALOGUE_ENDS) and select.select([0], [], [], 0)[0]:
        with suppress(OSError):
            far_input.write(os.read(0, 4096) or b"continue all\n")


class NearSide:
    """The near client, as the far one hears it."""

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
