"""Make a run directory that holds all that the nodes need, but for Python."""

import importlib.util
import marshal
import os
import pkgutil
import shlex
import sys
import zipfile
from importlib.machinery import SourceFileLoader
from pathlib import Path

from slurm_launch.client.request import Request
from slurm_launch.core.codec import encode
from slurm_launch.core.files import listing, write_atomically
from slurm_launch.core.outcome import UsageError
from slurm_launch.core.rundir import DEFAULT_PARENT

# Old syntax, so that any Python can say that it is too old.
_MAIN = """import os, sys
if sys.version_info < (3, 11):
    found = (sys.executable, os.uname()[1]) + tuple(sys.version_info[:2])
    sys.stderr.write("slurm-launch: %s on %s is Python %d.%d; name a 3.11 or newer with --python\\n" % found)
    sys.exit(4)
from slurm_launch.cli import program
program()
"""
# -I -S: the launcher takes nothing from the environment of the tests.
_LAUNCH = """for python in {pythons}; do
    if command -v "$python" >/dev/null 2>&1; then
        exec "$python" -I -S -X utf8 "${{0%/*}}/launcher.pyz" "$@"
    fi
done
echo "slurm-launch: there is no $python on $(uname -n); name a Python 3.11 or newer with --python" >&2
exit 4
"""
_UNCHECKED_PYC = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
_PLUGINS = {"lockstep.py": "_slurm_launch_plugin.py", "combine.py": "_slurm_launch_combine.py"}


def launch_script(chosen: str | None, ours: str) -> bytes:
    return os.fsencode(_LAUNCH.format(pythons=shlex.join([chosen] if chosen else [ours, "python3"])))


def stage(request: Request) -> None:
    """run.json comes first, so that even a failure to stage can be reported."""
    run, spec = request.run, request.spec
    if listing(run.path):
        raise UsageError(f"{run.path} is not empty; name a new --run-dir, or `attach` to the run in it")
    run.path.mkdir(parents=True, exist_ok=True)
    run.private.mkdir(0o700)  # Fails for all but one of the runs that were given this directory at once.
    write_atomically(run.info_file, encode(request.info))
    if run.path.parent.name == DEFAULT_PARENT and not (ignore := run.path.parent / ".gitignore").exists():
        write_atomically(ignore, b"*\n")
    for directory in (run.logs, run.plugins, run.attempt(1).path):
        directory.mkdir(parents=True)
    if request.inline_config:
        write_atomically(run.inline_config, request.inline_config.encode(), 0o600)
    for source, name in _PLUGINS.items():
        write_atomically(run.plugins / name, pkgutil.get_data("slurm_launch.plugin", source) or b"")
    write_atomically(run.launch_script, launch_script(spec.options.python, sys.executable))
    installs = any(role.options.install or role.options.requirements for role in (spec.judged, *spec.services))
    _write_zipapp(run.launcher, ["slurm_launch", *(("filelock", "tenacity") if installs else ())])
    write_atomically(run.spec_file, encode(spec), 0o600)


def _write_zipapp(target: Path, packages: list[str]) -> None:
    with zipfile.ZipFile(target, "w") as zipapp:
        zipapp.writestr("__main__.py", _MAIN)
        for package in packages:
            spec = importlib.util.find_spec(package)
            if not (spec and spec.origin):
                raise UsageError(f"{package} is not installed beside slurm-launch; install it with pip")
            root = Path(spec.origin).parent
            for path in sorted(root.rglob("*.py")):
                name = f"{package}/{path.relative_to(root)}"
                zipapp.writestr(name, path.read_bytes())
                # Nothing can cache bytecode inside a zip. Another Python ignores this, and compiles.
                code = SourceFileLoader(package, str(path)).get_code(package)
                zipapp.writestr(name + "c", _UNCHECKED_PYC + marshal.dumps(code))
