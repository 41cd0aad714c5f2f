"""Have each rank measure coverage into files of its own, for `combine`."""

from __future__ import annotations

import json
import os
import shutil
import sys
import zlib
from contextlib import suppress
from typing import Any

import pytest

from ..channel import RankSpec, read_file

_VARIABLE = "COVERAGE_FILE"


def _running() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage.Coverage.current() if hasattr(coverage, "Coverage") else None  # type: ignore[union-attr]


def _copy(source: str, target: str) -> None:
    """Other ranks may be copying to the same target."""
    with suppress(OSError):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(shutil.copyfile(source, f"{target}-{os.urandom(6).hex()}"), target)


class CoverageData:
    """Takes over from pytest-cov, or from `coverage run`."""

    def __init__(self, config: pytest.Config, spec: RankSpec) -> None:
        self.job = ""  # The arguments of `combine`, as JSON.
        self._collector: Any = None
        self._own_file = os.path.join(spec.coverage, ".coverage")
        # The command got our value in place of the user's, but a wrapper such as tox may have set it again.
        self._given = os.environ.get(_VARIABLE)
        named = spec.coverage_file if (self._given or "").startswith(spec.coverage) else self._given
        self._job = {"start": os.getcwd(), "data_file": named, "subdirectory": ""}
        option = config.known_args_namespace
        if getattr(option, "cov_source", None) and not option.no_cov:
            self._redirect_pytest_cov(config, spec.coverage, option.cov_append)
        elif running := _running():
            self._follow_coverage_run(config, running)

    def _redirect_pytest_cov(self, config: pytest.Config, directory: str, append: bool) -> None:
        """Each session of a script has its own data, since pytest-cov erases what it finds."""
        invocation = ascii((self._job, config.invocation_params.args, os.environ.get("PYTEST_ADDOPTS"), sys.prefix))
        self._job["subdirectory"] = subdirectory = f"{zlib.crc32(invocation.encode()):08x}"
        file = os.path.join(directory, subdirectory, ".coverage")
        patch = pytest.MonkeyPatch()
        patch.setenv(_VARIABLE, file)
        config.add_cleanup(patch.undo)
        if self._given:
            # The script's other commands keep their data there.
            expected = os.path.abspath(self._given)
            if append:
                _copy(expected, file)
            config.add_cleanup(lambda: _copy(file, expected))

    def _follow_coverage_run(self, config: pytest.Config, running: Any) -> None:
        """It started before we did, and may have a file that all ranks share."""
        self._collector = running._collector
        words = read_file("/proc/self/cmdline").partition(b"\0run\0")[2].partition(b"-m\0")[0].split(b"\0")
        append = b"-a" in words or b"--append" in words
        theirs = running._data
        if os.path.dirname(theirs.data_filename()) != os.path.dirname(self._own_file):
            if running.config.parallel:
                return  # Each rank has a file of its own, just where the user's `coverage combine` will look.
            self._job["data_file"] = theirs.data_filename()
            os.makedirs(os.path.dirname(self._own_file), exist_ok=True)
            running._data = ours = type(theirs)(self._own_file, suffix=True)
            if append:
                ours.update(theirs)
            self._collector.use_data(ours, running.config.context)

            def hand_back() -> None:
                self.save()
                _copy(ours.data_filename(), theirs.data_filename())

            config.add_cleanup(hand_back)
        self.job = json.dumps({**self._job, "config": running.config.config_file or True, "append": append})

    def after_collection(self, config: pytest.Config) -> None:
        plugin: Any = config.pluginmanager.get_plugin("_cov")
        if getattr(plugin, "cov_controller", None):
            self._collector = plugin.cov_controller.cov._collector
            self.job = json.dumps({**self._job, **_take_reports(plugin.options)})
            if config.option.collectonly:
                self.job = ""
        self.save()

    def save(self) -> None:
        """The next test may crash. Coverage.save() would also walk the sources and warn of those not yet imported."""
        if self._collector:
            self._collector.flush_data()


def _take_reports(options: Any) -> dict[str, Any]:
    """pytest-cov's reports and threshold are for the combined data. It has filled in what coverage's config says."""
    reports = options.cov_report if isinstance(options.cov_report, dict) else dict.fromkeys(options.cov_report)
    wanted = {
        "reports": dict(reports),
        "fail_under": options.cov_fail_under,
        "precision": getattr(options, "cov_precision", None),
        "no_cov_on_fail": options.no_cov_on_fail,
        "config": options.cov_config,
        "source": options.cov_source,
        "append": options.cov_append,
    }
    options.cov_report.clear()
    options.cov_fail_under = None
    return wanted
