"""Installs that build from a source tree take turns, because pip writes build/ and *.egg-info into it."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from string import Template

from slurm_launch.core.clock import Deadline
from slurm_launch.core.files import listing, read_listed

_PROJECT_FILES = ("setup.py", "setup.cfg", "pyproject.toml")
_BUILDS = re.compile(r"\bpip[\d.]*\b|\bsetup\.py\b|-m\s*build\b")
# What follows one of these is a directory that pip does not build.
_NOT_SOURCES = ("-f", "--find-links", "-t", "--target", "--prefix", "-d", "--dest", "-w", "--wheel-dir")
_LARGEST_SCRIPT = 1 << 20
TICKET_STALE = 30.0


def trees_built_by(script: str, env: dict[str, str]) -> list[str]:
    """The Python projects that a shell command names, also through requirements files and scripts, if it runs pip."""
    trees, texts, read = set(), [(script, ".")], set()
    for text, directory in texts:
        words = _words(text)
        for before, word in zip(["", *words], words, strict=False):
            name = re.sub(r"^(file:(//)?|-[er](?=[./]))|\[.*\]$", "", Template(word).safe_substitute(env))
            if not name or "\0" in name:
                continue
            # pip reads a requirements file's own -r from that file's directory.
            for path in {os.path.realpath(name), os.path.realpath(os.path.join(directory, name))}:
                if os.path.basename(path) == "setup.py":
                    path = os.path.dirname(path)
                if before not in _NOT_SOURCES and any(os.path.isfile(f"{path}/{file}") for file in _PROJECT_FILES):
                    trees.add(path)
                elif path not in read and (named := _text_of(path)):
                    read.add(path)
                    texts.append((named, os.path.dirname(path)))
    return sorted(trees) if any(_BUILDS.search(text) for text, _ in texts) else []


def _words(text: str) -> list[str]:
    """Roughly as a shell parts them. What is quoted counts both whole and word by word."""
    text = re.sub(r"(?m)(^|\s)#.*", "", text)
    quoted = [match[2] for match in re.finditer(r"""(["'])(.*? .*?)\1""", text)]
    return [*re.findall(r"[^\s;&|()=<>]+", re.sub("[\"']", "", text)), *quoted]


def _text_of(path: str) -> str:
    with suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) < _LARGEST_SCRIPT:
            return Path(path).read_text("utf-8-sig")
    return ""


class SourceTreeBusy(Exception):
    """Other builds have held a source tree for longer than this one may wait."""

    def __init__(self, tree: str) -> None:
        self.tree = tree


class _Queue:
    """A queue of ticket files on a filesystem whose flock may not hold across nodes.

    A ticket's owner keeps changing its content. One that has stopped changing is a dead owner's.
    """

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._mine = ""
        self._renewal = Deadline(0)
        self._inspection = Deadline(0)
        self._seen: dict[str, tuple[bytes, Deadline]] = {}

    def _tickets(self) -> list[str]:
        return sorted(name for name in listing(self._directory) if name[:9].isdecimal())

    def join(self) -> None:
        """If a later ticket is there at once, its owner may not have seen ours, so we go to the end again."""
        os.makedirs(self._directory, exist_ok=True)
        while (tickets := self._tickets())[-1:] != [self._mine]:
            self.leave()
            self._mine = f"{int(tickets[-1][:9]) + 1 if tickets else 0:09}-{os.urandom(6).hex()}"
            Path(self._directory, self._mine).touch()

    def leave(self) -> None:
        if self._mine:
            with suppress(OSError):
                os.unlink(os.path.join(self._directory, self._mine))

    def renew(self) -> None:
        if self._mine and self._renewal.passed:
            self._renewal = Deadline(TICKET_STALE / 15)
            with suppress(OSError), open(os.path.join(self._directory, self._mine), "r+b") as ticket:
                ticket.write(os.urandom(8))

    def is_first(self) -> bool:
        tickets = self._tickets()
        if self._mine not in tickets:  # We stood still for so long that we were taken for dead.
            self.join()
            return False
        ahead = tickets[: tickets.index(self._mine)]
        if self._inspection.passed:
            self._inspection = Deadline(TICKET_STALE / 6)
            for name in ahead:
                self._remove_if_dead(name)
        return not ahead

    def _remove_if_dead(self, name: str) -> None:
        path = os.path.join(self._directory, name)
        with suppress(OSError):
            content = read_listed(path)
            if name not in self._seen or self._seen[name][0] != content:
                self._seen[name] = (content, Deadline(TICKET_STALE))
            elif self._seen[name][1].passed:
                os.unlink(path)


@contextmanager
def lock_source_trees(
    trees: list[str], deadline: Deadline, raise_if_aborted: Callable[[], object]
) -> Iterator[Callable[[], None]]:
    """Wait until no other node or job builds in these trees.

    Yields a function to call in place of `raise_if_aborted` during the build, which also keeps the tickets alive.
    """
    queues: list[_Queue] = []

    def keep_alive() -> None:
        for each in queues:
            each.renew()
        raise_if_aborted()

    try:
        # Nobody builds in a tree that cannot be written.
        for tree in (tree for tree in trees if os.access(tree, os.W_OK)):
            queues.append(queue := _Queue(os.path.join(tree, ".slurm-launch", "builds")))
            queue.join()
            while not queue.is_first():
                if deadline.passed:
                    raise SourceTreeBusy(tree)
                keep_alive()
                time.sleep(0.2)
        yield keep_alive
    finally:
        for queue in queues:
            queue.leave()
