"""Find this node's install. The work of making one is in `build`, which a warm start never imports."""

import fcntl
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from slurm_launch.core.environment import for_slurm_commands, outside_step
from slurm_launch.core.options import EntryOptions
from slurm_launch.node.directory import NodeDir
from slurm_launch.node.identity import step_key


class InstallSite(NamedTuple):
    """Where one rank is to install."""

    node: str
    node_dir: NodeDir
    job_key: str
    step_key: str  # A failure binds only the ranks of this step.
    log: str
    image: str  # Empty outside a container.
    key_may_repeat: bool = False  # `job_key` holds only Slurm's job id, which a later job may be given again.


def install_key(options: EntryOptions, python: str, image: str, birth: str = "") -> str:
    import hashlib

    interpreter = os.path.realpath(python)
    built = os.stat(interpreter)
    recipe = (options.install, bool(options.requirements), bool(options.source))
    machine = (interpreter, built.st_size, built.st_mtime, os.uname().machine, image, os.getuid())
    digest = hashlib.sha256(ascii((recipe, machine, birth) if birth else (recipe, machine)).encode())
    for path in options.input_files:
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _python(options: EntryOptions, site: InstallSite, env: Mapping[str, str]) -> str:
    """slurm-launch's own Python, unless a container has one or --source has put another first on PATH."""
    if options.source or site.image:
        from shutil import which

        found = which("python3", path=env.get("PATH"))
        if found and (site.image or found != which("python3")):
            return found
    return sys.executable


def _job_start_time(entry: str, env: Mapping[str, str]) -> str:
    """Tells this job from an earlier one with its id. Before Slurm 23.02 only the controller knows."""
    if "SLURM_JOB_START_TIME" in env or "SLURM_JOB_NODELIST" not in env:
        return env.get("SLURM_JOB_START_TIME", "")
    if "SLURM_STEP_ID" not in env:
        return _ask_for_start_time(env)
    # One rank of a step asks for its whole node.
    with open(os.path.join(entry, f"birth-{step_key(env)}"), "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if not (birth := file.read()):
            file.write(birth := _ask_for_start_time(env))
        return birth


def _ask_for_start_time(env: Mapping[str, str]) -> str:
    """With no answer, something new: better one install too many than an old one."""
    import subprocess

    argv = ["squeue", "--noheader", f"--jobs={env['SLURM_JOB_ID']}", "--format=%V %S"]
    asking = {**for_slurm_commands(env), "TZ": "UTC"}
    with suppress(OSError, subprocess.SubprocessError):
        if answer := subprocess.check_output(argv, env=asking, stderr=subprocess.DEVNULL, timeout=30, text=True):
            return answer
    return os.urandom(8).hex()


def ensure_installed(
    options: EntryOptions, site: InstallSite, env: Mapping[str, str], raise_if_aborted: Callable[[], object]
) -> str:
    """Returns the prefix, which stays in use for as long as this process or its command lives."""
    python = _python(options, site, env)
    if options.install_key:
        key = install_key(options, python, site.image)
        site.node_dir.hold(entry := site.node_dir.cached_entry(key))
    else:
        site.node_dir.hold(entry := site.node_dir.job_entry(site.job_key))
        key = install_key(options, python, site.image, _job_start_time(entry, env) if site.key_may_repeat else "")
    published = os.path.join(entry, key, "ready")
    if not os.path.isdir(published):
        from slurm_launch.node.install.build import Build, Builder

        def env_for(prefix: str) -> dict[str, str]:
            activated = outside_step(env)
            activate(activated, prefix, options)
            return activated

        build = Build(site.node, site.step_key, site.log, python, bool(site.image), env_for)
        Builder(options, build, raise_if_aborted).build_once(published)
    return os.path.realpath(published)


def activate(env: dict[str, str], prefix: str, options: EntryOptions) -> None:
    env["SLURM_LAUNCH_PREFIX"] = prefix
    env["PATH"] = os.path.join(prefix, "bin") + os.pathsep + env.get("PATH", os.defpath)
    if options.requirements:
        env["VIRTUAL_ENV"] = prefix
