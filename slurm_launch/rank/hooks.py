"""The user's shell lines: --source on every rank, and --prepare on rank 0."""

import os
import resource
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from slurm_launch.core.files import read_user_text, tail_of
from slurm_launch.core.outcome import InstallError
from slurm_launch.node.keeper import run_with_timeout, shell

# What a shell passes to its children: variables, but also `umask`, `cd` and `ulimit`.
_SOURCE = """
_file=$1 _state=$2; set --; set -e
. "$_file"
set +eux; { umask; command -p cat /proc/self/limits; printf '\\0%s\\0' "$PWD"; command -p env -0; } >"$_state"
"""


def run_hook(
    what: str, argv: list[str], env: Mapping[str, str], timeout: float, raise_if_aborted: Callable[[], object]
) -> None:
    with tempfile.TemporaryFile() as log:
        failure = run_with_timeout(argv, env, log.fileno(), timeout, raise_if_aborted)
        if failure:
            raise InstallError(f"{what} {failure}\n{tail_of(log.fileno())}".rstrip())
        log.seek(0)
        sys.stdout.buffer.writelines(log)
        sys.stdout.buffer.flush()


def prepare(
    script: str, where: str, env: Mapping[str, str], timeout: float, raise_if_aborted: Callable[[], object]
) -> None:
    run_hook(f"--prepare failed on {where}: it", shell(script), env, timeout, raise_if_aborted)


def source(
    file: str, where: str, env: Mapping[str, str], timeout: float, raise_if_aborted: Callable[[], object]
) -> dict[str, str]:
    """Take on the state that the file leaves a shell in, and return its environment."""
    what = f"--source failed on {where}: {file}"
    with tempfile.TemporaryDirectory(prefix="slurm-launch-") as scratch:
        script, state = Path(file).absolute(), Path(scratch, "state")
        # A shell takes CR and a byte-order mark for text. A clean file keeps its own BASH_SOURCE.
        clean = read_user_text(file).encode()
        if clean != script.read_bytes():
            script = Path(scratch, script.name)
            script.write_bytes(clean)
        run_hook(what, shell(_SOURCE, "slurm-launch", str(script), str(state)), env, timeout, raise_if_aborted)
        if not state.exists():
            raise InstallError(f"{what} calls exit or exec; end it with `return`")
        settings, directory, *variables = os.fsdecode(state.read_bytes()).split("\0")
    umask, _, *limits = settings.splitlines()
    os.umask(int(umask, 8))
    os.chdir(directory)
    # /proc lists the limits in the order of their numbers, in columns of fixed width.
    for number, row in enumerate(limits):
        soft, hard = (int(word.replace("unlimited", "-1")) for word in row[26:].split()[:2])
        with suppress(ValueError):
            resource.setrlimit(number, (soft, hard))
    return dict(variable.split("=", 1) for variable in variables if variable)
