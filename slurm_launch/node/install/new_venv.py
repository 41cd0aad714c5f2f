"""Makes the virtual environment for --requirements. The tests' Python runs this file's text, so it stands alone.

`python -m venv` spends seconds in ensurepip, which has pip install and compile itself. Unpacking the same wheels
gives the same environment.
"""

import glob
import os
import shlex
import shutil
import site
import sys
import sysconfig

# When pip compiles a package, it hides the compiler's warnings, such as of an invalid escape sequence. Left to the
# first import, they would be errors in a suite with `filterwarnings = error`.
_COMPILE_QUIETLY = """\
import os
from importlib.machinery import SourceFileLoader

def source_to_code(self, data, path, *arguments, _compile=SourceFileLoader.source_to_code, **keywords):
    if not str(path).startswith(os.path.dirname(__file__)):
        return _compile(self, data, path, *arguments, **keywords)
    import warnings

    ignore = ("ignore", None, Warning, None, 0)
    filters = warnings.filters  # Changed in place: catch_warnings is not safe among threads.
    filters.insert(0, ignore)
    try:
        return _compile(self, data, path, *arguments, **keywords)
    finally:
        filters.remove(ignore)

SourceFileLoader.source_to_code = source_to_code
"""


def create(prefix: str) -> None:
    import venv
    import zipfile

    venv.create(prefix, symlinks=True)
    for name in ("pip", "setuptools") if sys.version_info < (3, 12) else ("pip",):
        with zipfile.ZipFile(_bundled_wheel(name)) as wheel:
            wheel.extractall(_packages(prefix))
    for name in ("pip", "pip3", f"pip3.{sys.version_info[1]}"):
        _write_script(prefix, name, "import runpy\nrunpy.run_module('pip', run_name='__main__')\n")
    _write(os.path.join(_packages(prefix), "_compile_quietly.py"), _COMPILE_QUIETLY)
    _write(os.path.join(_packages(prefix), "_compile_quietly.pth"), "import _compile_quietly\n")


def add_images_packages(prefix: str) -> None:
    """Behind the new environment's. --system-site-packages would miss them where this Python is a venv itself."""
    lines = [f"import site; site.addsitedir({path!a})\n" for path in site.getsitepackages()]
    _write(os.path.join(_packages(prefix), "zz-image.pth"), "".join(lines))


def add_images_scripts(prefix: str) -> None:
    """The new environment's Python runs this. The image's own scripts, such as pytest, would not see what was added."""
    from importlib.metadata import entry_points

    for entry in entry_points(group="console_scripts"):
        if shutil.which(entry.name) and not os.path.lexists(os.path.join(prefix, "bin", entry.name)):
            call = f"sys.exit(sys.modules[{entry.module!r}].{entry.attr}())"
            _write_script(prefix, entry.name, f"import sys, {entry.module}\nif __name__ == '__main__':\n    {call}\n")


def _bundled_wheel(name: str) -> str:
    """Debian and Fedora keep ensurepip's wheels apart from it."""
    bundled = os.path.join(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    for directory in (sysconfig.get_config_var("WHEEL_PKG_DIR"), bundled, "/usr/share/python-wheels"):
        wheels = glob.glob(f"{glob.escape(directory)}/{name}-*.whl") if directory else []
        if wheels:
            return max(wheels)
    sys.exit(f"{sys.executable} has no wheel of {name} for ensurepip; on Debian or Ubuntu, install python3-venv")


def _packages(prefix: str) -> str:
    return glob.glob(f"{glob.escape(prefix)}/lib/*/site-packages")[0]


def _write_script(prefix: str, name: str, body: str) -> None:
    """Through sh, since a #! line can hold neither a space nor a long path."""
    python, path = os.path.join(prefix, "bin", "python"), os.path.join(prefix, "bin", name)
    _write(path, f"#!/bin/sh\n'''exec' {shlex.quote(python)} \"$0\" \"$@\"\n' '''\n{body}")
    os.chmod(path, 0o755)


def _write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
