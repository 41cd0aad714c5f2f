"""Make an install: under the node's lock, with retries, each try in a fresh directory."""

import hashlib
import inspect
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import filelock
import tenacity

from slurm_launch.core.clock import Deadline, format_duration, running_time, wait_until
from slurm_launch.core.files import tail_of
from slurm_launch.core.options import EntryOptions
from slurm_launch.core.outcome import InstallError
from slurm_launch.node.directory import remove_tree
from slurm_launch.node.install import new_venv
from slurm_launch.node.install.recipe import Recipe
from slurm_launch.node.install.source_trees import NoTurn, Turn
from slurm_launch.node.keeper import CHECK_INTERVAL, run_with_timeout, shell

_LOCK_SLACK = 5.0  # For the holder to clean up and give its own, better, message.


class _TryFailed(Exception):
    """One try has failed, and another may follow."""


class Build(NamedTuple):
    """Where an install is made, and with what."""

    node: str
    job_key: str
    step_key: str  # A failure binds only the ranks of this step.
    log: str
    python: str
    in_container: bool
    env_for: Callable[[str], dict[str, str]]  # The commands' environment, for a prefix.


class _InstallCommand(NamedTuple):
    name: str
    argv: list[str]
    trees: frozenset[str] = frozenset()  # Those in which it may build.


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
        deadline = Deadline(limit, running_time)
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
        try:
            self._run_commands(str(prefix), log)
        except BaseException:
            _discard(prefix)
            raise
        return prefix

    def _run_commands(self, prefix: str, log: int) -> None:
        """One turn lasts from the first command that may build to the last, since one may configure for the next."""
        env = self._target.env_for(prefix)
        commands = self._commands(prefix, env)
        builds = [command for command in commands if command.trees]
        install = ascii((self._target.job_key, self._options.requirements, self._options.install))
        trees = {tree for command in builds for tree in command.trees}
        turn = Turn(trees, hashlib.sha256(install.encode()).hexdigest()[:12])
        deadline = Deadline(self._options.install_timeout, running_time)

        def while_running() -> None:
            turn.keep_alive()
            self._raise_if_aborted()

        try:
            for command in commands:
                os.write(log, os.fsencode(f"--- {command.name}, into {prefix}\n"))
                if [command] == builds[:1]:
                    turn.wait(deadline, self._raise_if_aborted)
                if failure := run_with_timeout(command.argv, env, log, deadline.left, while_running):
                    if deadline.passed:
                        failure = f"timed out after {format_duration(self._options.install_timeout)}"
                    raise _TryFailed(f"{command.name} {failure}")
                if [command] == builds[-1:]:
                    turn.finish()
        except NoTurn as error:
            raise _TryFailed(f"{command.name} {error}") from None
        finally:
            turn.leave()

    def _commands(self, prefix: str, env: dict[str, str]) -> list[_InstallCommand]:
        requirements = self._options.requirements
        commands = self._venv_commands(requirements, prefix, env) if requirements else []
        for number, script in enumerate(self._options.install, 1):
            commands.append(_InstallCommand(f"--install command {number}", shell(script), _trees(script, env)))
        return commands

    def _venv_commands(self, requirements: str, prefix: str, env: dict[str, str]) -> list[_InstallCommand]:
        def step(name: str, python: str, function: Callable[[str], None]) -> _InstallCommand:
            return _InstallCommand(name, [python, "-I", "-c", inspect.getsource(new_venv), function.__name__, prefix])

        outer, inner = self._target.python, os.path.join(prefix, "bin", "python")
        pip = [
            "pip",
            "install",
            "--disable-pip-version-check",
            "--no-input",
            "--no-compile",
            "--requirement",
            requirements,
        ]
        create = step("making the virtual environment", outer, new_venv.create)
        install = _InstallCommand("pip install", [inner, "-m", *pip], _trees(shlex.join(pip), env))
        if not self._target.in_container:
            return [create, install]
        packages = step("adding the image's packages", outer, new_venv.add_images_packages)
        return [create, packages, install, step("adding the image's scripts", inner, new_venv.add_images_scripts)]


def _trees(script: str, env: dict[str, str]) -> frozenset[str]:
    recipe = Recipe(script, env)
    return frozenset({os.getcwd(), *recipe.projects} if recipe.may_build else ())


def _discard(prefix: Path) -> None:
    with suppress(OSError):
        remove_tree(str(prefix))
