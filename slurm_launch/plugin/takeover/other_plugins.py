"""What other plugins and runners say of a test: its limit and its reruns."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from typing import Any

import pytest

from ..tracebacks import headline

_SECONDS = {"s": 1, "m": 60, "h": 3600}


class OtherPlugins:
    """Reads their markers, and stops them from doing on one rank what the supervisor does for all."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._isolate_mpi = hasattr(config.option, "no_mpi_isolation")
        self._timeouts: Any = sys.modules.get("pytest_timeout") if hasattr(config, "_env_timeout") else None
        self._reruns: Any = sys.modules.get("pytest_rerunfailures") if hasattr(config.option, "reruns") else None
        if self._reruns is not None:
            self._reruns_of = self._reruns.get_reruns_count
            setattr(self._reruns, "get_reruns_count", lambda item: None)  # noqa: B010 - It leaves alone a test that has no count.
            config.add_cleanup(lambda: setattr(self._reruns, "get_reruns_count", self._reruns_of))
        module = sys.modules.get("flaky.flaky_pytest_plugin")
        self._flaky: Any = module.PLUGIN if module and config.pluginmanager.is_registered(module) else None
        if self._flaky:
            self._flaky_allows, self._flaky._should_rerun_test = self._flaky._should_rerun_test, lambda *_: False
            config.add_cleanup(lambda: delattr(self._flaky, "_should_rerun_test"))

    @property
    def default_timeout(self) -> float:
        if not self._timeouts or getattr(self._config, "_env_timeout_func_only", False):
            return 0.0
        return max(0.0, getattr(self._config, "_env_timeout", None) or 0.0)

    def describe(self, item: pytest.Item) -> dict[str, Any]:
        """Fields of the protocol's `Item`."""
        described: dict[str, Any] = {}
        if (timeout := self._marked_timeout(item)) is not None:
            described["timeout"] = timeout
        if self._reruns and (count := self._reruns_of(item)) is not None:
            described["reruns"] = max(0, int(count))
            described["rerun_delay"] = float(self._reruns.get_reruns_delay(item) or 0)
        elif self._flaky and (count := self._flaky_reruns(item)):
            described["reruns"] = count
        return described

    def _flaky_reruns(self, item: pytest.Item) -> int:
        """The package `flaky`: its decorator, its marker, or --force-flaky."""
        flaky = self._flaky
        flaky._copy_flaky_attributes(item, flaky._get_test_instance(item))
        if flaky.force_flaky and not flaky._has_flaky_attributes(item):
            flaky._make_test_flaky(item, flaky.max_runs, flaky.min_passes)
        with suppress(TypeError, ValueError):  # A bad marker fails its own test.
            flaky.pytest_runtest_setup(item)
        return int(getattr(item, "_flaky_max_runs", 0) - getattr(item, "_flaky_min_passes", 0))

    def _marked_timeout(self, item: pytest.Item) -> float | None:
        if self._timeouts and item.get_closest_marker("timeout"):
            try:
                settings = self._timeouts._get_item_settings(item)
            except (TypeError, ValueError) as error:
                raise pytest.UsageError(f"{item.nodeid}: {error}") from None
            return 0.0 if settings.func_only else max(0.0, settings.timeout or 0.0)
        if self._isolate_mpi and (mark := item.get_closest_marker("mpi")):
            option = vars(self._config.option)
            amount = mark.kwargs.get("timeout", option.get("mpi_default_test_timeout")) or 0
            return float(amount * _SECONDS[mark.kwargs.get("unit", option.get("mpi_default_test_timeout_unit", "s"))])
        return None

    def forbids_rerun(self, item: pytest.Item, error: BaseException | None) -> bool:
        """pytest-rerunfailures' condition=, only_rerun= and rerun_except=, and flaky's rerun_filter=."""
        if self._flaky and error is not None and self._flaky._has_flaky_attributes(item):
            return not self._flaky_allows(item, item.name, (type(error), error, error.__traceback__))
        if not self._reruns or error is None:
            return False
        only, never = self._error_filter(item, "only_rerun"), self._error_filter(item, "rerun_except")
        if (only and not _matches(only, error)) or _matches(never, error):
            return True
        mark = item.get_closest_marker("flaky")
        condition = mark.kwargs.get("condition", True) if mark else True
        try:
            if isinstance(condition, str):
                scope = {"os": sys.modules["os"], "sys": sys, "platform": sys.modules["platform"], "error": error}
                condition = eval(condition, {**scope, "config": self._config, **getattr(item, "obj").__globals__})  # noqa: B009
            elif callable(condition):
                condition = condition(*[error][: condition.__code__.co_argcount])
        except Exception:
            return True
        return not condition

    def _error_filter(self, item: pytest.Item, name: str) -> list[Any]:
        mark = item.get_closest_marker("flaky")
        found = mark.kwargs.get(name) if mark else None
        found = found or getattr(self._config.option, name, None)
        if not found:
            try:
                found = self._config.getini(name)
            except ValueError:  # Older releases have no such key.
                found = []
        return [found] if isinstance(found, (str, type)) else list(found)


def _matches(filters: list[Any], error: BaseException) -> bool:
    """Each filter is an exception's class, or a pattern."""
    return any(isinstance(error, one) if isinstance(one, type) else re.search(one, headline(error)) for one in filters)
