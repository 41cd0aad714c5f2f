"""What a new run learns from its surroundings: the runs before it, and the commit."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from slurm_launch.client.request.selection import read_durations
from slurm_launch.core.files import listing
from slurm_launch.core.outcome import UsageError
from slurm_launch.rundir.paths import DEFAULT_PARENT, RunDir

_OLD_DOCTORS_COMMAND = ("slurm-launch", "_probe")  # In run directories that have no `internal`.
_REMEMBERED_RUNS = 5  # More than one, because a rerun or a shard has only some of the tests.


def newest_first() -> Iterator[RunDir]:
    """The user's runs under .slurm-launch/."""
    staged = []
    for name in listing(DEFAULT_PARENT):
        path = os.path.join(DEFAULT_PARENT, name)
        with suppress(OSError):
            staged.append((os.stat(os.path.join(path, "run.json")).st_mtime_ns, path))
    for _, path in sorted(staged, reverse=True):
        run = RunDir(path)
        with suppress(OSError, UsageError):  # Whoever opens a damaged run says what is wrong with it.
            info = run.info()
            if info.internal or info.command == _OLD_DOCTORS_COMMAND:
                continue
        yield run


def remembered_durations() -> dict[str, float]:
    durations: dict[str, float] = {}
    for run in islice(newest_first(), _REMEMBERED_RUNS):
        with suppress(UsageError):
            durations = read_durations(str(run.durations)) | durations
    return durations


def current_commit() -> str:
    """Read from git's own files: starting git would cost every run more than all of this module."""
    here = Path.cwd()
    with suppress(OSError, ValueError):
        for git in (directory / ".git" for directory in (here, *here.parents)):
            if git.exists():
                return _head_of(git)
    return ""


def _head_of(git: Path) -> str:
    if git.is_file():  # A worktree or a submodule.
        git = git.parent / git.read_text().removeprefix("gitdir:").strip()
    head = (git / "HEAD").read_text().strip()
    if not head.startswith("ref: "):
        return head
    branch = head.removeprefix("ref: ")
    if (git / "commondir").exists():
        git /= (git / "commondir").read_text().strip()
    if (git / branch).is_file():
        return (git / branch).read_text().strip()
    packed = (git / "packed-refs").read_text().splitlines()
    return next((row.split()[0] for row in packed if row.endswith(f" {branch}")), "")
