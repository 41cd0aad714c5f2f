"""The tries of many runs, kept by test in arrays: five million of them take 50 MB."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from slurm_launch.history.columns import Columns, Setting
from slurm_launch.report.usage import Usage

# A try's mark. One that was skipped, interrupted or expected to fail says nothing of its test's health.
PASSED, FAILED, NEITHER = b"PF-"
_MARKS = {"passed": PASSED, "failed": FAILED, "error": FAILED}


class Run(NamedTuple):
    """One finished run, without its tries."""

    id: str
    path: str
    started: float
    commit: str
    outcome: str
    nodes: frozenset[str]  # Of all its attempts.
    lost: frozenset[str]
    usage: Usage


class TryPlace(NamedTuple):
    """Where some tries of one run took place."""

    run: int  # Its position in the history.
    nodes: tuple[str, ...]
    ranks: int
    gpus: int


class Series:
    """Every try of one test, the oldest first."""

    def __init__(self) -> None:
        self.marks = bytearray()
        self.seconds = array("f")
        self.placements = array("I")  # Positions in `History.placements`.

    def failures(self) -> Iterator[int]:
        """The positions of the tries that failed."""
        position = self.marks.find(FAILED)
        while position >= 0:
            yield position
            position = self.marks.find(FAILED, position + 1)


class History:
    """Runs, the oldest first, and their tries."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self.placements: list[TryPlace] = []
        self.tests: dict[str, Series] = defaultdict(Series)
        self.node_ids: dict[str, str] = {}  # pytest's, for the tests whose id has a suffix of ours.

    def add(self, run: Run, columns: Columns) -> None:
        settings, first = columns.settings, len(self.placements)
        self.placements += [TryPlace(len(self.runs), each.nodes, each.ranks, each.gpus) for each in settings]
        self.runs.append(run)
        tests = self.tests
        for (test, status), seconds, setting in zip(columns.results, columns.seconds, columns.setting_of, strict=True):
            series = tests[test]
            series.marks.append(_MARKS.get(status) or _unusual_mark(status, settings[setting]))
            series.seconds.append(seconds)
            series.placements.append(first + setting)
        if any(setting.node_id for setting in settings):
            for (test, _), setting in zip(columns.results, columns.setting_of, strict=True):
                self.node_ids[test] = settings[setting].node_id or test


def _unusual_mark(status: str, setting: Setting) -> int:
    # A test that is waived as UNSTABLE still fails, and must stay among the suggested waives while it does.
    return FAILED if status == "xfailed" and setting.waive == "UNSTABLE" else NEITHER
