"""A test's shape, as other projects' markers and classes give it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pytest

_MPI_PYTEST_SIZE = 3  # mpi-pytest's default, for a marker with no arguments.


def _parameter(item: pytest.Item, name: str) -> Any:
    return getattr(getattr(item, "callspec", None), "params", {}).get(name)


def _class_setting(item: pytest.Item, name: str) -> Any:
    """Not through `item.cls`, which searches all the item's parents."""
    return getattr(item.parent.obj, name, None) if isinstance(item.parent, pytest.Class) else None


class ShapeReader:
    """Reads each test's shape."""

    def __init__(self, config: pytest.Config, collected: Iterable[pytest.Item]) -> None:
        """`collected` has the deselected tests too, so that -k does not change a test's size."""
        self._mpi_pytest = getattr(config.pluginmanager.get_plugin("mpi-pytest"), "_plugin_in_use", False)
        self._isolate_mpi = hasattr(config.option, "no_mpi_isolation")
        serial = any(self._isolated_size(item) or self._testflo_size(item) for item in collected)
        self.conventions: dict[str, Any] = {"unmarked_serial": serial}  # The protocol's `Conventions`.

    def describe(self, item: pytest.Item) -> dict[str, Any]:
        """Fields of the protocol's `Item`."""
        mpi = item.get_closest_marker("mpi")
        described = {
            "ranks": self._parallel_size(item) or self._isolated_size(item) or self._testflo_size(item),
            "min_ranks": mpi and type(mpi.kwargs.get("min_size")) is int and mpi.kwargs["min_size"],
            "isolate": _class_setting(item, "ISOLATED") is True,
        }
        return {key: value for key, value in described.items() if value}

    def _parallel_size(self, item: pytest.Item) -> int:
        """mpi-pytest: it refuses a world of any other size, and an unmarked test is serial."""
        if not self._mpi_pytest:
            return 0
        mark = item.get_closest_marker("parallel")
        if not mark:
            return 1
        size = _parameter(item, "_nprocs") or next(iter((*mark.args, *mark.kwargs.values())), _MPI_PYTEST_SIZE)
        return int(next(iter(size)) if isinstance(size, Iterable) else size)

    def _isolated_size(self, item: pytest.Item) -> int:
        """pytest-isolate-mpi makes a parameter of mpi(ranks=)."""
        return int(_parameter(item, "mpi_ranks") or 0) if self._isolate_mpi else 0

    def _testflo_size(self, item: pytest.Item) -> int:
        size = _class_setting(item, "N_PROCS")
        return max(1, size) if type(size) is int else 0
