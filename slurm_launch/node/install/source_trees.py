"""Installs that may build take turns in the shared tree, since a build writes there: build/, *.egg-info, *.o.

A node whose turn has left the tree as it was lets all go at once who wait with the same install.
"""

import os
import re
import time
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path

from slurm_launch.core.clock import Deadline, Stopwatch, format_duration, running_time
from slurm_launch.core.files import listing, read_listed

TICKET_STALE = 30.0
MOST_FILES = 20_000
_RELEASED = "released-"  # Before a ticket's name: its owner need not wait.
_NOT_BUILT = re.compile(r"\.slurm-launch|\.git|slurm-.*\.out")
_BUILD_FILES = {"pyproject.toml", "setup.py", "Makefile", "CMakeLists.txt", "meson.build"}


class TreeTooLarge(Exception):
    """A tree has more than MOST_FILES entries."""


def walk(tree: str, left_out: re.Pattern[str], built: Container[str] = ()) -> list[os.DirEntry[str]]:
    """Run directories and virtual environments are no part of a tree.

    The names in `built` are left out only where a build would make them, since a package may have such a name too.
    """
    found: list[os.DirEntry[str]] = []
    directories = [tree]
    for directory in directories:
        with suppress(OSError):
            entries = {entry.name: entry for entry in os.scandir(directory) if not left_out.fullmatch(entry.name)}
            if directory == tree or not _BUILD_FILES.isdisjoint(entries):
                entries = {name: entry for name, entry in entries.items() if name not in built}
            if directory == tree or not ("pyvenv.cfg" in entries or {"run.json", "attempts"} <= entries.keys()):
                found += entries.values()
                directories += [entry.path for entry in entries.values() if entry.is_dir(follow_symlinks=False)]
        if len(found) > MOST_FILES:
            raise TreeTooLarge
    return found


class NoTurn(Exception):
    """A build did not get its turn, or has lost it. The text follows the command's name."""


class _Tickets:
    """A queue of ticket files on a filesystem whose flock may not hold across nodes.

    A ticket's owner keeps changing its content. One that has stopped changing is a dead owner's.
    """

    def __init__(self, tree: str, install: str) -> None:
        self.tree = tree
        self._directory = os.path.join(tree, ".slurm-launch", "builds")
        self._install = install
        self._mine = ""
        self._since_renewal = Stopwatch()  # Other jobs go on while this one is suspended.
        self._inspection = Deadline(0, running_time)
        self._seen: dict[str, tuple[bytes, Deadline]] = {}

    def _tickets(self) -> list[str]:
        return sorted(name for name in listing(self._directory) if name[:9].isdecimal())

    def join(self) -> None:
        """If a later ticket is there at once, its owner may not have seen ours, so we go to the end again."""
        os.makedirs(self._directory, exist_ok=True)
        while (tickets := self._tickets())[-1:] != [self._mine]:
            self.leave()
            self._mine = f"{int(tickets[-1][:9]) + 1 if tickets else 0:09}-{os.urandom(6).hex()}-{self._install}"
            Path(self._directory, self._mine).touch()

    def leave(self) -> None:
        for name in (self._mine, _RELEASED + self._mine) if self._mine else ():
            with suppress(OSError):
                os.unlink(os.path.join(self._directory, name))

    def renew(self) -> bool:
        """False if this process has stood still for so long that it was taken for dead."""
        silent = self._since_renewal.elapsed
        if silent > TICKET_STALE / 15:
            self._since_renewal = Stopwatch()
            with suppress(OSError), open(os.path.join(self._directory, self._mine), "r+b") as ticket:
                ticket.write(os.urandom(8))
        return silent < TICKET_STALE or self._mine in self._tickets()

    def release_same_installs(self) -> None:
        for name in self._tickets():
            if name.endswith(self._install) and name != self._mine:
                Path(self._directory, _RELEASED + name).touch()

    def is_released(self) -> bool:
        return _RELEASED + self._mine in listing(self._directory)

    def is_first(self) -> bool:
        tickets = self._tickets()
        if self._mine not in tickets:  # We stood still for so long that we were taken for dead.
            self.join()
            return False
        ahead = tickets[: tickets.index(self._mine)]
        if self._inspection.passed:
            self._inspection = Deadline(TICKET_STALE / 6, running_time)
            for name in ahead:
                self._remove_if_dead(name)
        return not ahead

    def _remove_if_dead(self, name: str) -> None:
        path = os.path.join(self._directory, name)
        with suppress(OSError):
            content = read_listed(path)
            if name not in self._seen or self._seen[name][0] != content:
                self._seen[name] = (content, Deadline(TICKET_STALE, running_time))
            elif self._seen[name][1].passed:
                os.unlink(path)


class Turn:
    """One node's turn in some trees, among all nodes and jobs. `install` is the same for those that do the same."""

    def __init__(self, trees: set[str], install: str) -> None:
        # In one order, so that two builds cannot wait for each other. Nobody builds where nobody can write.
        self._trees = sorted(tree for tree in trees if os.access(tree, os.W_OK))
        self._install = install
        self._queues: list[_Tickets] = []
        self._state_before: object = None

    def wait(self, deadline: Deadline, raise_if_aborted: Callable[[], object]) -> None:
        for tree in self._trees:
            self._queues.append(queue := _Tickets(tree, self._install))
            queue.join()
            while True:
                is_first = queue.is_first()
                if queue.is_released():
                    self.leave()
                    return
                if is_first:
                    break
                if deadline.passed:
                    raise NoTurn(f"waited {format_duration(deadline.elapsed // 1)} for other builds in {tree}")
                for each in self._queues:
                    each.renew()
                raise_if_aborted()
                time.sleep(0.2)
        self._state_before = self._state_of_trees()

    def keep_alive(self) -> None:
        for queue in self._queues:
            if not queue.renew():
                raise NoTurn(f"was suspended, and another job has taken its turn in {queue.tree}")

    def finish(self) -> None:
        """Called once the build has succeeded."""
        if self._queues and self._state_of_trees() == self._state_before:
            self._queues[0].release_same_installs()
        self.leave()

    def leave(self) -> None:
        while self._queues:
            self._queues.pop().leave()

    def _state_of_trees(self) -> object:
        """Differs after any write, also of a file that was removed again. If that cannot be told, it always differs."""
        state = {}
        try:
            for path in [*self._trees, *(entry.path for tree in self._trees for entry in walk(tree, _NOT_BUILT))]:
                state[path] = os.lstat(path).st_ctime_ns
                self.keep_alive()
        except (OSError, TreeTooLarge):
            return object()
        return state
