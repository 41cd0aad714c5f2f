"""Lines to the user, with one status line below them where there is a terminal."""

import os
import shutil
import sys
from contextlib import suppress

from slurm_launch.report.text import printable

_ERASE = "\r\x1b[K"


class Console:
    def __init__(self, quiet: bool = False) -> None:
        self.terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._quiet = quiet
        self._status = ""
        self._open_line = ""  # The prefix of output whose line is not finished.

    def _write(self, data: bytes) -> None:
        # If the reader goes, as `head` or a dropped ssh does, the run must still be seen to its end.
        with suppress(OSError):
            while data and not self._quiet:
                data = data[os.write(sys.stdout.fileno(), data) :]

    def _make_room(self) -> bytes:
        room = _ERASE if self._status else "\n" if self._open_line else ""
        self._status = self._open_line = ""
        return room.encode()

    def line(self, text: str) -> None:
        self._write(self._make_room() + printable(text).encode() + b"\n")

    def say(self, text: str) -> None:
        self.line(f"slurm-launch: {text}")

    def status(self, text: str) -> None:
        if self.terminal and text != self._status and not self._open_line:
            shown = printable(text).replace("\n", " ")[: shutil.get_terminal_size().columns - 1]
            self._write((_ERASE + shown).encode())
            self._status = text

    def output(self, prefix: str, data: bytes) -> None:
        """A rank's own bytes, at once, even if their line is not finished."""
        start = b"" if self._open_line == prefix else self._make_room() + prefix.encode()
        body = data.removesuffix(b"\n")
        self._write(start + body.replace(b"\n", b"\n" + prefix.encode()) + data[len(body) :])
        self._open_line = "" if data.endswith(b"\n") else prefix
