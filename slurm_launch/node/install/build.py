"""Make an install: under the node's lock, with retries, each try in a fresh directory."""

import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import filelock
import tenacity

from slurm_launch.core.clock import Deadline, format_duration, wait_until
from slurm_launch.core.files import tail_of
from slurm_launch.core.options import EntryOptions
from slurm_launch.core.outcome import InstallError
from slurm_launch.node.directory import remove_tree
from slurm_launch.node.install.source_trees import SourceTreeBusy, lock_source_trees, trees_built_by
from slurm_launch.node.keeper import CHECK_INTERVAL, run_with_timeout, shell

_LOCK_SLACK = 5.0  # For the holder to clean up and give its own, better, message.


# For --requirements in a container. The image's Python runs this, to put its packages behind the new environment's.
# --system-site-packages would miss them where that Python is a virtual environment itself.
_SHOW_PACKAGES = """
import glob, site, sys
lines = ["import site; site.addsitedir(%a)\\n" % path for path in site.getsitepackages()]
with open(glob.glob(glob.escape(sys.argv[1]) + "/lib/*/site-packages")[0] + "/zz-image.pth", "w") as file:
    file.writelines(lines)
"""
# The new environment's Python runs this. The image's own scripts, such as pytest, would not see what was added.
_ADOPT_SCRIPTS = """
import importlib.metadata, os, shlex, shutil, sys
for entry in importlib.metadata.entry_points(group="console_scripts"):
    path = os.path.join(sys.prefix, "bin", entry.name)
    if shutil.which(entry.name) and not os.path.lexists(path):
        first = "#!/bin/sh\\n'''exec' %s \\"$0\\" \\"$@\\"\\n' '''\\n" % shlex.quote(sys.executable)
        body = "import sys, %s\\nif __name__ == '__main__':\\n    sys.exit(sys.modules[%r].%s())\\n"
        with open(path, "w") as file:
            file.write(first + body % (entry.module, entry.module, entry.attr))
        os.chmod(path, 0o755)
"""


class _TryFailed(Exception):
    """One try has failed, and another may follow."""


class Build(NamedTuple):
    """Where an install is made, and with what."""

    node: str
    step_key: str  # A failure binds only the ranks of this step.
    log: str
    python: str
    in_container: bool
    env_for: Callable[[str], dict[str, str]]  # The commands' environment, for a prefix.


class Builder:
    """Makes one install, if no other rank of the node has."""

    def __init__(self, options: EntryOptions, build: Build, raise_if_aborted: Callable[[], object]) -> None:
        self._options = options
        self._target = build
        self._raise_if_aborted = raise_if_aborted

    def build_once(self, published: str) -> None:
        link = Path(published)
        link.parent.mkdir(exist_ok=True)
        stamp = link.with_name(f"failed-{self._target.step_key}")
        lock = filelock.UnixFileLock(link.with_name("lock"))
        self._acquire(lock)
        try:
            if link.is_dir():
                return
            if stamp.exists():
                raise InstallError(stamp.read_text(errors="replace"))
            try:
                prefix = self._build(link.parent)
            except InstallError as error:
                with suppress(OSError):
                    stamp.write_text(str(error), errors="replace")
                raise
            link.unlink(missing_ok=True)  # A temp cleaner may have left it dangling.
            link.symlink_to(prefix.name)
        finally:
            lock.release()

    def _acquire(self, lock: filelock.BaseFileLock) -> None:
        limit = self._options.install_budget + _LOCK_SLACK
        deadline = Deadline(limit)
        while not deadline.passed:
            with suppress(filelock.Timeout):
                lock.acquire(timeout=CHECK_INTERVAL, poll_interval=0.01)
                return
            self._raise_if_aborted()
        raise InstallError(
            f"install failed on {self._target.node}: another process has held {lock.lock_file} "
            f"for {format_duration(limit)}"
        )

    def _build(self, home: Path) -> Path:
        options = self._options
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TryFailed),
            stop=tenacity.stop_after_attempt(options.install_attempts),
            wait=tenacity.wait_fixed(options.install_retry_wait),
            sleep=self._pause,
            reraise=True,
        )
        os.makedirs(os.path.dirname(self._target.log), exist_ok=True)
        with open(self._target.log, "a+b", buffering=0) as log:
            try:
                return retrying(self._try, home, log.fileno())
            except _TryFailed as failure:
                raise InstallError(
                    f"install failed on {self._target.node}: {failure} (try {options.install_attempts} of "
                    f"{options.install_attempts})\nthe end of {self._target.log}:\n{tail_of(log.fileno())}"
                ) from None

    def _pause(self, seconds: float) -> None:
        wait_until(self._raise_if_aborted, seconds, interval=min(seconds, CHECK_INTERVAL))

    def _try(self, home: Path, log: int) -> Path:
        for abandoned in home.glob("try-*"):
            _discard(abandoned)
        # Virtual environments cannot be moved, so this is the prefix's final name.
        prefix = home.resolve() / f"try-{os.urandom(3).hex()}"
        prefix.mkdir()
        env = self._target.env_for(str(prefix))
        limit = self._options.install_timeout
        deadline = Deadline(limit)
        try:
            for name, argv in self._commands(prefix):
                os.write(log, os.fsencode(f"--- {name}, into {prefix}\n"))
                try:
                    with lock_source_trees(
                        self._trees(argv, env), deadline, self._raise_if_aborted
                    ) as raise_if_aborted:
                        failure = run_with_timeout(argv, env, log, deadline.left, raise_if_aborted)
                except SourceTreeBusy as busy:
                    raise _TryFailed(
                        f"{name} waited {format_duration(limit)} for other builds in {busy.tree}"
                    ) from None
                if failure and deadline.passed:
                    raise _TryFailed(f"{name} timed out after {format_duration(limit)}")
                if failure:
                    raise _TryFailed(f"{name} {failure}")
        except BaseException:
            _discard(prefix)
            raise
        return prefix

    def _trees(self, argv: list[str], env: dict[str, str]) -> list[str]:
        """The user's part of a command is its last word."""
        if argv[-1] == self._options.requirements:
            return trees_built_by(shlex.join(["pip", argv[-1]]), env)
        return trees_built_by(argv[-1], env) if argv[-1] in self._options.install else []

    def _commands(self, prefix: Path) -> list[tuple[str, list[str]]]:
        commands = []
        if requirements := self._options.requirements:
            outer, inner = self._target.python, str(prefix / "bin/python")
            pip = [inner, "-m", "pip", "install", "--disable-pip-version-check", "--no-input"]
            commands.append(("python -m venv", [outer, "-m", "venv", str(prefix)]))
            if self._target.in_container:
                commands.append(("adding the image's packages", [outer, "-I", "-c", _SHOW_PACKAGES, str(prefix)]))
            commands.append(("pip install", [*pip, "--requirement", requirements]))
            if self._target.in_container:
                commands.append(("adding the image's scripts", [inner, "-I", "-c", _ADOPT_SCRIPTS]))
        for number, script in enumerate(self._options.install, 1):
            commands.append((f"--install command {number}", shell(script)))
        return commands


def _discard(prefix: Path) -> None:
    with suppress(OSError):
        remove_tree(str(prefix))
