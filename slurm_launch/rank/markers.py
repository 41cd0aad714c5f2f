"""The barrier's files on the shared workspace."""

import errno
import os
from enum import StrEnum
from typing import NamedTuple

from slurm_launch.core.files import listing, read_listed, retry_on_errno, write_once


class RankPhase(StrEnum):
    """How far a rank has got, in order."""

    ABSENT = ""  # No marker has this.
    STARTED = "started"
    INSTALLING = "installing"
    PREPARING = "preparing"
    READY = "ready"


PHASES = tuple(RankPhase)


class Marker(NamedTuple):
    """A rank has got this far."""

    phase: RankPhase
    rank: int
    node: str


class Decision(NamedTuple):
    """Go, or abort."""

    code: int  # 0 is go. Any other is the exit code of the abort.
    text: str


class MarkerDirectory:
    """The barrier's store. The decision has a directory to itself, so that waiting ranks do not list every marker."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._markers = os.path.join(path, "markers")
        self._decided = os.path.join(path, "decided")
        for directory in (self._markers, self._decided):
            # Another node's mkdir can be hidden behind a cached miss.
            def make(directory: str = directory) -> None:
                os.makedirs(directory, exist_ok=True)

            retry_on_errno(make, (errno.ESTALE, errno.ENOENT, errno.EEXIST))

    def mark(self, marker: Marker) -> bool:
        """A marker is empty, so it is never seen half-written. False if it was there already."""
        path = os.path.join(self._markers, f"{marker.phase}.{marker.rank}.{marker.node}")
        try:
            os.close(retry_on_errno(lambda: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)))
        except FileExistsError:
            return False
        return True

    def markers(self) -> list[Marker]:
        found = []
        for name in listing(self._markers):
            phase, _, rest = name.partition(".")
            rank, _, node = rest.partition(".")
            if phase and phase in PHASES and rank.isdecimal() and node:
                found.append(Marker(RankPhase(phase), int(rank), node))
        return found

    def claim_lead(self) -> bool:
        return write_once(os.path.join(self._path, "watcher"), b"")

    def propose(self, decision: Decision) -> bool:
        data = f"{decision.code}\n{decision.text}".encode(errors="replace")
        return write_once(os.path.join(self._decided, "decision"), data)

    def decision(self) -> Decision | None:
        if "decision" not in listing(self._decided):
            return None
        code, _, text = read_listed(os.path.join(self._decided, "decision")).decode().partition("\n")
        return Decision(int(code), text)

    def leave_note(self, name: str, text: str) -> None:
        """For the other ranks to read once they are released."""
        write_once(os.path.join(self._path, name), text.encode())

    def read_note(self, name: str) -> str:
        path = os.path.join(self._path, name)
        return retry_on_errno(lambda: read_listed(path), (errno.ENOENT,)).decode()
