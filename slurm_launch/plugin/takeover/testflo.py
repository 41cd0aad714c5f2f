"""What testflo gives its suites, whether it is installed or not."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from ..channel import read_file


class Testflo:
    """A suite is testflo's if it has testflo's config file, or a class with N_PROCS."""

    __test__ = False

    def __init__(self, config: pytest.Config) -> None:
        self._active = False
        self._session_patch, self._test_patch = pytest.MonkeyPatch(), pytest.MonkeyPatch()
        config.add_cleanup(self._session_patch.undo)
        if any((directory / ".testflo").exists() for directory in {config.rootpath, config.invocation_params.dir}):
            self._activate()

    def _activate(self) -> None:
        self._active = True
        variables = {"TESTFLO_RUNNING": "1"}
        if int(os.environ["SLURM_LAUNCH_WORLD_SIZE"]) > 1:
            variables["OPENMDAO_USE_MPI"] = "1"
        for name in variables.keys() - os.environ.keys():
            self._session_patch.setenv(name, variables[name])

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path) -> None:
        """By the file's text, because OpenMDAO reads the variables when it is imported."""
        if not self._active and b" N_PROCS" in read_file(str(module_path)).expandtabs():
            self._activate()

    def before_test(self, item: Any) -> None:
        case = item.parent.obj if isinstance(item.parent, pytest.Class) else None
        size = getattr(case, "N_PROCS", None)
        if type(size) is int and not self._active:  # It is inherited from another file.
            self._activate()
        if not self._active:
            return
        self._test_patch.setenv("TESTFLO_SPEC", f"{item.path}:{item.nodeid.partition('::')[2].replace('::', '.')}")
        if str(item.path.parent) not in sys.path:
            sys.path.append(str(item.path.parent))
        if type(size) is int and size > 0 and getattr(case, "comm", None) is None:
            setattr(case, "comm", _world())  # noqa: B010 - mypy forbids the assignment

    def after_test(self) -> None:
        if self._active:
            self._test_patch.undo()


def _world() -> Any:
    try:
        from mpi4py import MPI
    except ImportError:
        return SimpleNamespace(rank=0, size=1)
    return MPI.COMM_WORLD
