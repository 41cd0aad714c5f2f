"""Send what the run's summary and JUnit file show beside the verdicts: warnings, output, properties and times."""

from __future__ import annotations

import re
import warnings
from typing import Any

import pytest
from _pytest.junitxml import xml_key

from ..channel import MAX_PROPERTIES, Channel, CurrentTry, RankSpec, clip, clip_properties

_MAX_WARNINGS = 200
_MAX_OUTPUT = 20_000  # For each stream of each rank.
_MAX_RANKS = 64  # Of those whose output is kept.


class Captured:
    """Sends nothing for a test unless an option asks for it, or the test has recorded something."""

    def __init__(self, channel: Channel, spec: RankSpec, current: CurrentTry) -> None:
        self._channel = channel
        self._rank = spec.rank
        self._current = current
        self._warnings: set[str] = set()
        self._reports: dict[str | None, pytest.TestReport] = {}  # Those of this test, by phase.
        self._suite_properties: list[tuple[str, str]] = []  # The list that pytest's own JUnit writer adds to.

    def after_collection(self, config: pytest.Config) -> None:
        junit = config.stash.get(xml_key, None)
        if junit:
            self._suite_properties = junit.global_properties
        letters = getattr(config.pluginmanager.get_plugin("terminalreporter"), "reportchars", "")
        self._wants_output = self._rank < _MAX_RANKS and ("P" in letters or (junit and junit.logging != "no"))
        timed = vars(config.option).get("durations") is not None or (junit and junit.report_duration == "call")
        self._wants_times = self._rank == 0 and timed
        self.send_suite_properties()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports[report.when] = report

    def after_test(self) -> None:
        reports, self._reports = self._reports, {}
        self.send_suite_properties()
        found: dict[str, Any] = {}
        if self._wants_output and (last := reports.get("teardown")):
            streams = {"stdout": last.capstdout, "stderr": last.capstderr, "log": last.caplog}
            found.update({name: clip(text, _MAX_OUTPUT) for name, text in streams.items() if text})
        if self._wants_times:
            found.update({when: reports[when].duration for when in ("setup", "teardown") if when in reports})
        if found and not self._current.repeat:
            self._channel.send("TryDetails", test=self._current.test, **found)

    def send_suite_properties(self) -> None:
        while self._suite_properties:
            self._channel.send("SuiteProperties", properties=clip_properties(self._suite_properties))
            del self._suite_properties[:MAX_PROPERTIES]

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        seen = warning_message
        text = clip(f"{seen.filename}:{seen.lineno}: {seen.category.__name__}: {seen.message}", 2000)
        text = re.sub(r"^.*/site-packages/", "", text, count=1)  # Each node has its own install.
        if text not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(text)
            self._channel.send("WarningSeen", text=text, test=self._current.test)
