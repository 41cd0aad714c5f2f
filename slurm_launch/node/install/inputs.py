"""All that a kept install is made from, as one digest. When that changes, the install would hold old code."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping

from slurm_launch.core.options import EntryOptions
from slurm_launch.core.secrets import Secrets
from slurm_launch.node.install.recipe import Recipe
from slurm_launch.node.install.source_trees import TreeTooLarge, walk

_READ_WHOLE = 1 << 20
_BUILD_VARIABLES = re.compile(r"(PIP|UV|CMAKE)_.*|CC|CXX|FC|MPICC|.*FLAGS|LOADEDMODULES")
# These differ from job to job or from rank to rank, and say nothing of what is installed.
_INCIDENTAL_VARIABLES = re.compile(r"SLURM.*|TMPDIR|PWD|PATH|HOSTNAME|.*(TOKEN|PASSWORD|SECRET|CACHE_DIR).*")
_PIP_CONFIGS = ("/etc/pip.conf", "/etc/xdg/pip/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")
_OUTPUTS = re.compile(r"\..*|__pycache__|.*\.(egg-info|o|pyc|out|err|log)")


def digest_of_inputs(options: EntryOptions, env: Mapping[str, str]) -> str:
    """Empty if there is too much to read. Such an install is not kept."""
    digest = hashlib.sha256()
    try:
        for fact in _facts(options, env):
            digest.update(ascii(fact).encode())
    except TreeTooLarge:
        return ""
    return digest.hexdigest()[:16]


def _facts(options: EntryOptions, env: Mapping[str, str]) -> Iterator[object]:
    here = os.getcwd()
    pips_files = [env.get(name, "") for name in ("PIP_CONSTRAINT", "PIP_REQUIREMENT", "PIP_CONFIG_FILE")]
    pips_files += [f"-f {path}" for path in env.get("PIP_FIND_LINKS", "").split()]
    lines = [*options.install, shlex.quote(options.requirements or ""), *pips_files, *_PIP_CONFIGS]
    install = Recipe("\n".join(lines), env)
    # The directories that --source names are for PATH and the like. Nothing is installed from them.
    source = Recipe(shlex.quote(options.source or ""), env)
    text = "\n".join(install.texts + source.texts)

    names = {*re.findall(r"\$[{(]?(\w+)", text), *filter(_BUILD_VARIABLES.fullmatch, env)}
    for name in sorted(names & env.keys()):
        if not _INCIDENTAL_VARIABLES.fullmatch(name):
            yield name, Secrets().hide(env[name])

    if re.search(r"(?m)(^|(?<!set)\s)(-e|--editable|develop)\b", "\n".join(install.texts)):
        yield sorted(install.projects)  # An editable install runs the code of the checkout that made it.
    # Any other directory outside this one is more likely /usr/local than something to install.
    trees = {path for path in install.directories if (path + os.sep).startswith(here + os.sep)}
    files = install.files | source.files
    for tree in trees | install.projects | install.wheelhouses:
        files.update(entry.path for entry in walk(tree, _OUTPUTS, ("build", "dist")) if entry.is_file())
    yield sorted((path.removeprefix(here + os.sep), _fingerprint(path)) for path in files)


def _fingerprint(path: str) -> str:
    """By content where that is cheap, since a new checkout or a new download has new times."""
    try:
        status = os.stat(path)
        if status.st_size > _READ_WHOLE and not path.endswith((".whl", ".zip", ".gz", ".tgz")):
            return f"{status.st_size} {status.st_mtime_ns}"
        if not status.st_size:  # Or a device, a pipe, or a file in /proc.
            return ""
        with open(path, "rb") as file:
            file.seek(max(0, status.st_size - _READ_WHOLE))  # These archives end in checksums of all that they hold.
            return f"{status.st_size} {hashlib.sha256(file.read(_READ_WHOLE)).hexdigest()}"
    except OSError:
        return "unreadable"
