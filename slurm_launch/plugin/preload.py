"""Which installed modules a spare world may import before any of the user's code has run.

A warm world must give the verdicts of a cold one. So the list is the first world's own imports, in their order, and
it ends before the first one that might go differently if it came earlier.

Make the `ImportWatch`, and call `preload`, in a plain `pytest_load_initial_conftests`, not in a wrapper. pytest's
capture, its warning filters and pytest-cov are then in force, as they are when a conftest imports the module.
"""

from __future__ import annotations

import glob
import importlib
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import FrameType, FunctionType
from typing import Any

import pytest

from .channel import read_file
from .native_code import claims, mapped_files, may_read
from .user_code import UserCode

_MACHINERY: Any = sys.modules["importlib._bootstrap"]
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SITE_DIRECTORIES = ("site-packages", "dist-packages")
# Those that bring this plugin in, and that it removes before the first test. Python has read them at its start.
_PLUGIN_VARIABLES = ("SLURM_LAUNCH_PLUGIN", "PYTEST_PLUGINS", "PYTHONPATH")
_EVERY_VARIABLE = "="  # No variable has this name.


def preload(names: list[str]) -> None:
    """Called in each rank of a spare world, before it waits for its turn."""
    for name in names:
        try:
            importlib.import_module(name)
        except (Exception, SystemExit, pytest.skip.Exception, pytest.fail.Exception):
            return  # The suite's own import will raise it again, where pytest reports it.


class ImportWatch:
    """Made in the first world's rank 0, before any conftest. It stops watching at the first doubt."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._seconds = 0.0
        self._thread = threading.get_ident()
        self._path = list(dict.fromkeys(sys.path))
        self._sites = [path + os.sep for path in self._path if os.path.basename(path) in _SITE_DIRECTORIES]
        self._loaded_before = set(sys.modules)
        self._modules_read: set[str] = set()
        self._user_code = UserCode()
        self._surroundings = _surroundings()
        self._environment = dict(os.environ)
        self._changed_variables: set[str] = set()
        self._libraries_read: set[tuple[str, str]] = set()
        # Python calls this for each module that is not loaded yet. No public hook tells when an import ends.
        self._find_and_load = _MACHINERY._find_and_load
        self._hook = _MACHINERY._find_and_load = _as_part_of_importlib(self._watch, self._find_and_load)

    def finish(self) -> tuple[list[str], float]:
        """Called after collection. Returns the modules for `preload`, and the seconds that they took."""
        self._stop()
        return self._names, self._seconds

    def _stop(self) -> None:
        if _MACHINERY._find_and_load is self._hook:
            _MACHINERY._find_and_load = self._find_and_load

    @contextmanager
    def _watch(self, name: str) -> Iterator[None]:
        if threading.get_ident() != self._thread:
            yield
            return
        self._stop()  # What an installed module imports in its turn is a part of it.
        package = name.partition(".")[0]
        installed = self._is_installed(_location(package))
        frames = self._user_frames() if installed else {}
        if not installed or (not frames and package in self._loaded_before):
            _MACHINERY._find_and_load = self._hook
            yield
        elif not frames or not self._nothing_has_changed(frames):
            yield  # With no frame of the user's, a plugin has imported it, and may change its settings.
        else:
            modules, held, start = set(sys.modules), claims(), time.perf_counter()
            with _variables_read() as variables:
                yield
            seconds = time.perf_counter() - start
            if claims() <= held and self._are_plain(set(sys.modules) - modules) and self._is_unaffected(variables):
                self._names.append(name)
                self._seconds += seconds
                self._surroundings, self._environment = _surroundings(), dict(os.environ)
                _MACHINERY._find_and_load = self._hook

    def _is_installed(self, path: str) -> bool:
        site = next((site for site in self._sites if path.startswith(site)), "")
        return bool(site) and path[len(site) :].partition(os.sep)[0] not in self._built_from_source

    @cached_property
    def _built_from_source(self) -> set[str]:
        """What `pip install .` has put among the installed packages is still the user's code."""
        found: set[str] = set()
        for site in self._sites:
            for origin in glob.glob(f"{glob.escape(site)}*.dist-info/direct_url.json"):
                if b'"dir_info"' in read_file(origin):
                    record = os.fsdecode(read_file(os.path.join(os.path.dirname(origin), "RECORD")))
                    found.update(line.partition(",")[0].partition("/")[0] for line in record.splitlines())
        return found

    def _users_file(self, namespace: dict[str, Any]) -> str:
        """The file of the module with this namespace, if it is the user's."""
        path, name = namespace.get("__file__"), str(namespace.get("__name__"))
        if not isinstance(path, str) or not os.path.isabs(path) or name.startswith(("__", str(__package__))):
            return ""
        in_standard_library = path.startswith(_STANDARD_LIBRARY) and not any(map(path.__contains__, _SITE_DIRECTORIES))
        return "" if in_standard_library or self._is_installed(path) else path

    def _user_frames(self) -> dict[str, float]:
        """The user's files that are running, each with the line up to which its module has got."""
        lines: dict[str, float] = {}
        frame: FrameType | None = sys._getframe()
        while frame:
            if path := self._users_file(frame.f_globals):
                lines[path] = frame.f_lineno if frame.f_code.co_name == "<module>" else float("inf")
            frame = frame.f_back
        return lines

    def _nothing_has_changed(self, frames: dict[str, float]) -> bool:
        """But for variables, which `_is_unaffected` weighs once it is known which of them the import reads."""
        for path, line in frames.items():
            self._user_code.read(path, line, hooks=line == float("inf"))
        for name in set(sys.modules) - self._modules_read:
            path = self._users_file(_namespace(name))
            if path not in frames:
                self._modules_read.add(name)
                if path and self._user_code.harmless:
                    self._user_code.read(path, 0 if name in self._loaded_before else float("inf"), hooks=True)
        self._changed_variables |= _differences(self._environment) | self._user_code.variables_set
        self._environment = dict(os.environ)
        # New entries do no harm: a module that is found through one is not taken for installed.
        same_path = [path for path in dict.fromkeys(sys.path) if path in self._path] == self._path
        return self._user_code.harmless and same_path and _surroundings() == self._surroundings

    def _are_plain(self, names: set[str]) -> bool:
        """Whether none of these modules is the user's, or was rewritten by pytest."""
        for namespace in map(_namespace, names):
            if self._users_file(namespace) or type(namespace.get("__loader__")).__module__.startswith("_pytest"):
                return False
        # If a plugin has loaded it, or has set mpi4py.rc, these did not call MPI_Init here. In a spare they might.
        return "mpi4py.MPI" not in sys.modules

    def _is_unaffected(self, variables_read: set[str]) -> bool:
        """Whether the import, and the code that ran before it, have kept to different variables."""
        changed = self._changed_variables
        if _differences(self._environment) & (changed | self._user_code.strings):
            return False
        if _surroundings()[0] != self._surroundings[0]:
            return False
        if changed and (_EVERY_VARIABLE in variables_read or changed & variables_read):
            return False
        changed = {name for name in changed if not name.startswith(_PLUGIN_VARIABLES)}
        for library in mapped_files() if changed else ():
            unread = {name for name in changed if (library, name) not in self._libraries_read}
            self._libraries_read.update((library, name) for name in unread)
            if unread and ".so" in library and (not os.access(library, os.R_OK) or may_read(library, unread)):
                return False
        return True


def _as_part_of_importlib(watch: Callable[[str], Any], find_and_load: Callable[..., Any]) -> FunctionType:
    """Tracebacks leave out the frames of importlib's file, and so does a warning's `stacklevel`."""

    def hook(name: str, *arguments: object, **keywords: object) -> Any:
        with watch(name):
            return find_and_load(name, *arguments, **keywords)

    code = hook.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return FunctionType(code, vars(_MACHINERY), closure=hook.__closure__)


@contextmanager
def _variables_read() -> Iterator[set[str]]:
    names: set[str] = set()
    kind = type(os.environ)
    get_item, iterate = kind.__getitem__, kind.__iter__

    def note_one(self: Any, name: str) -> Any:
        names.add(os.fsdecode(name))
        return get_item(self, name)

    def note_all(self: Any) -> Any:
        names.add(_EVERY_VARIABLE)
        return iterate(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "__getitem__", note_one)
        patch.setattr(kind, "__iter__", note_all)
        yield names


def _surroundings() -> tuple[object, ...]:
    """What a plugin may change for later imports. The user's own code is read."""
    return os.path.realpath("/proc/self/cwd"), list(sys.meta_path), list(sys.path_hooks), sys.gettrace()


def _differences(environment: dict[str, str]) -> set[str]:
    return {name for name, _ in environment.items() ^ os.environ.items()}


def _namespace(name: str) -> dict[str, Any]:
    """Past `__getattribute__`, with which a lazy module would load itself."""
    try:
        namespace: dict[str, Any] = object.__getattribute__(sys.modules.get(name), "__dict__")
    except AttributeError:
        return {}
    return namespace


def _location(package: str) -> str:
    """Where a top-level module is, or would be found. Empty if it has no file or directory."""
    spec = _namespace(package).get("__spec__") if package in sys.modules else importlib.util.find_spec(package)
    if not spec:
        return ""
    return str(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
