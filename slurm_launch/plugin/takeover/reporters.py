"""Find the plugins that write a report of the verdicts, and keep what `replay` needs to have them write the true one.

A listener is a plugin that looks at test reports. It is a reporter if it holds a file open, or writes one at the
end of its session. Only a reporter is worth a replay.
"""

from __future__ import annotations

import io
import json
import os
import sys
from contextlib import suppress
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import pytest

from ..channel import CurrentTry, HookWrapper, RankSpec, real
from .records import RankRecords

_LAST_HOOKS = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
_PACKAGE = __name__.partition(".")[0]
_encode = json.JSONEncoder(default=str, skipkeys=True).encode


class _Listener(NamedTuple):
    package: str
    last_hooks: list[CodeType]
    follows_tests: bool  # If not, it reads the terminal's lists at the end.


def _package_of(plugin: object) -> str:
    return (plugin.__name__ if isinstance(plugin, ModuleType) else type(plugin).__module__).partition(".")[0]


def _as_listener(plugin: Any) -> _Listener | None:
    package = _package_of(plugin)
    if package in ("_pytest", _PACKAGE) or hasattr(type(plugin), "write_sep"):  # The terminal's stand-ins.
        return None
    if hasattr(plugin, "pytest_assertrepr_compare") and "snapshot" in package + "".join(dir(plugin)):
        return None  # What a snapshot plugin writes comes from the tests' values, and not from their verdicts.
    hooks = (getattr(plugin, name, None) for name in _LAST_HOOKS)
    codes = [hook.__code__ for hook in hooks if hasattr(hook, "__code__")]  # type: ignore[union-attr]
    follows_tests = hasattr(plugin, "pytest_runtest_logreport")
    reads_lists = any(
        "stats" in code.co_names and "terminalreporter" in (*code.co_varnames, *code.co_consts) for code in codes
    )
    return _Listener(package, codes, follows_tests) if codes and (follows_tests or reads_lists) else None


class Reporters:
    """Watches the listeners. Rank 0 says how to start them again, and every rank records its reports."""

    def __init__(self, spec: RankSpec, current: CurrentTry, records: RankRecords) -> None:
        self._rank = spec.rank
        self._current = current
        self._records = records
        self._listeners: list[_Listener] = []
        self._reports: list[pytest.TestReport] | None = None  # Those of this test, if any listener wants them.
        self._warnings: list[tuple[Any, ...]] = []
        self._setup_saved = False
        self._watching = False

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """Where the name of the file is known, not even an earlier run's outlives a run that ends early."""
        self._config = config
        option = vars(config.option)
        if option.get("json_report") and option.get("json_report_file"):
            self._note_file("pytest_jsonreport", option["json_report_file"])
        if option.get("htmlpath"):
            self._note_file("pytest_html", os.path.expanduser(os.path.expandvars(option["htmlpath"])))

    def after_collection(self, config: pytest.Config) -> None:
        for plugin in config.pluginmanager.get_plugins():
            if listener := _as_listener(plugin):
                self._listeners.append(listener)
                for value in getattr(plugin, "__dict__", {}).values():
                    if isinstance(value, io.TextIOWrapper) and not value.closed and value.writable():
                        path = getattr(value, "name", None)
                        if isinstance(path, str) and os.path.isfile(path):  # Not a standard stream.
                            self._note_file(listener.package, path)
        if any(listener.follows_tests for listener in self._listeners):
            self._reports = []
            self._save_setup()

    def _note_file(self, package: str, path: object) -> None:
        if isinstance(path, (str, os.PathLike)):
            self._records.write("written", real.encode([package, os.path.abspath(path)]).encode() + b"\n")

    def _save_setup(self) -> None:
        if self._rank == 0 and not self._setup_saved:
            self._setup_saved = True
            self._records.add("setup", _setup_of(self._config, {listener.package for listener in self._listeners}))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._reports is not None:
            self._reports.append(report)

    def pytest_warning_recorded(self, warning_message: Any, when: str, nodeid: str) -> None:
        if self._rank == 0 and (self._reports is not None or when != "runtest"):
            seen = warning_message
            self._warnings.append((str(seen.message), seen.category.__name__, seen.filename, seen.lineno, when, nodeid))

    def after_test(self, item: pytest.Item) -> None:
        if not self._reports:
            return
        reports, warnings, config = self._reports, self._warnings, item.config
        self._reports, self._warnings = [], []
        has_news = self._rank == 0 or any(not each.passed or each.sections or each.user_properties for each in reports)
        if has_news and not self._current.repeat:
            serialised = [config.hook.pytest_report_to_serializable(config=config, report=each) for each in reports]
            self._records.add("reports", (self._current.test, _encode(serialised), warnings))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> HookWrapper:
        if self._listeners:
            # Only now, since an audit hook slows all of Python and cannot be removed.
            self._watching = True
            sys.addaudithook(self._audit)
            self._config.add_cleanup(self._stop_watching)
        yield

    def _stop_watching(self) -> None:
        self._watching = False
        if self._setup_saved:
            self._records.write("finished", b"")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._watching and "w" in (arguments[1] or ""):
            path = arguments[0]
        elif event == "os.rename" and self._watching and not str(arguments[1]).endswith(".pyc"):
            path = arguments[1]
        else:
            return
        frame: FrameType | None = sys._getframe()
        while frame:
            for listener in self._listeners:
                if frame.f_code in listener.last_hooks:
                    self._save_setup()
                    self._note_file(listener.package, path)
                    return
            frame = frame.f_back


def _setup_of(config: pytest.Config, listeners: set[str]) -> dict[str, Any]:
    import pickle

    options = {}
    for name, value in vars(config.option).items():
        with suppress(Exception):  # No reporter needs a value that is tied to this process.
            options[name] = pickle.dumps(value)
    installed: dict[str, tuple[list[str], list[str]]] = {}  # By package: its plugins, and what it requires.
    for plugin, distribution in config.pluginmanager.list_plugin_distinfo():
        name = getattr(plugin, "__name__", "")
        installed.setdefault(_package_of(plugin), ([], distribution.requires or []))[0].append(name)
    own = []  # Conftests, and what they and -p have loaded.
    for plugin in dict(config.pluginmanager.list_name_plugin()).values():
        if isinstance(plugin, ModuleType) and _package_of(plugin) not in ("_pytest", "pytest", _PACKAGE, *installed):
            own.append(
                (plugin.__name__, plugin.__file__, [name for name in vars(plugin) if name.startswith("pytest_")])
            )
    metadata = getattr(sys.modules.get("pytest_metadata.plugin"), "metadata_key", None)
    return {
        "start": str(config.invocation_params.dir),
        "rootdir": str(config.rootpath),
        "config_file": str(config.inipath or os.devnull),
        "path": sys.path,
        "options": options,
        "listeners": listeners,
        "installed": installed,
        "own": own,
        "metadata": _encode(config.stash.get(metadata, {})) if metadata else "{}",
    }
