"""Find this node's install. The work of making one is in `build`, which a warm start never imports."""

import fcntl
import os
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from slurm_launch.core.environment import outside_step
from slurm_launch.core.options import EntryOptions
from slurm_launch.node.directory import NodeDir


class InstallSite(NamedTuple):
    """Where one rank is to install."""

    node: str
    node_dir: NodeDir
    job_key: str
    step_key: str  # A failure binds only the ranks of this step.
    log: str
    image: str  # Empty outside a container.
    per_step: bool = False  # Under `exec`: later steps have this `job_key`, and may have newer code to install.


def _recipe_key(options: EntryOptions, python: str, image: str) -> str:
    import hashlib

    interpreter = os.path.realpath(python)
    built = os.stat(interpreter)
    recipe = (options.install, bool(options.requirements), bool(options.source))
    machine = (interpreter, built.st_size, built.st_mtime, os.uname().machine, image, os.getuid())
    digest = hashlib.sha256(ascii((recipe, machine)).encode())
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


def _inputs_key(options: EntryOptions, site: InstallSite, env: Mapping[str, str], recipe_key: str) -> str:
    """Read once for each node of a run, so that what its tests write in the tree makes no restart install again."""
    from slurm_launch.node.install.inputs import digest_of_inputs

    if site.per_step:
        return digest_of_inputs(options, env)
    site.node_dir.hold(entry := site.node_dir.job_entry(site.job_key))
    with open(os.path.join(entry, f"inputs-{recipe_key}"), "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if not (line := file.read()):
            file.write(line := digest_of_inputs(options, env) + "\n")
        return line.strip()


def _entry(options: EntryOptions, site: InstallSite, env: Mapping[str, str], recipe_key: str) -> str:
    if options.install_key and (inputs_key := _inputs_key(options, site, env, recipe_key)):
        return site.node_dir.cached_entry(f"{recipe_key}-{inputs_key}")
    if not site.per_step:
        return site.node_dir.job_entry(site.job_key)
    # Nothing will use those of the job's earlier steps again, and an edit-and-test loop would fill the disk.
    site.node_dir.remove_idle_entries(f"{site.job_key}-")
    return site.node_dir.job_entry(site.step_key)


def ensure_installed(
    options: EntryOptions, site: InstallSite, env: Mapping[str, str], raise_if_aborted: Callable[[], object]
) -> str:
    """Returns the prefix, which stays in use for as long as this process or its command lives."""
    python = _python(options, site, env)
    key = _recipe_key(options, python, site.image)
    site.node_dir.hold(entry := _entry(options, site, env, key))
    published = os.path.join(entry, key, "ready")
    if not os.path.isdir(published):
        from slurm_launch.node.install.build import Build, Builder

        def env_for(prefix: str) -> dict[str, str]:
            activated = outside_step(env)
            activate(activated, prefix, options)
            return activated

        build = Build(site.node, site.job_key, site.step_key, site.log, python, bool(site.image), env_for)
        Builder(options, build, raise_if_aborted).build_once(published)
    return os.path.realpath(published)


def activate(env: dict[str, str], prefix: str, options: EntryOptions) -> None:
    env["SLURM_LAUNCH_PREFIX"] = prefix
    env["PATH"] = os.path.join(prefix, "bin") + os.pathsep + env.get("PATH", os.defpath)
    if options.requirements:
        env["VIRTUAL_ENV"] = prefix
