"""The parts of a summary that pytest's options ask for, made once for all ranks."""

from functools import cache
from textwrap import indent
from typing import NamedTuple

from slurm_launch.core.names import plural
from slurm_launch.core.outcome import Status
from slurm_launch.results.verdict import Verdict
from slurm_launch.rundir.events import Summarising, Warned

MAX_WARNINGS = 200
# The letters of -r. F and S are old spellings, and P asks for the output of passed tests, which stays in the logs.
_LETTERS = {
    "f": Status.FAILED,
    "F": Status.FAILED,
    "E": Status.ERROR,
    "s": Status.SKIPPED,
    "S": Status.SKIPPED,
    "x": Status.XFAILED,
    "X": Status.XPASSED,
    "p": Status.PASSED,
}
_RESETS = {"a": "sxXEf", "A": "psxXEf", "N": ""}


class Section(NamedTuple):
    """A part of the summary. One with no lines is left out."""

    title: str
    lines: list[str]


@cache
def statuses_to_list(report_chars: str) -> frozenset[Status]:
    """What -r wants in the short summary."""
    letters = ""
    for letter in report_chars or "fE":
        letters = _RESETS.get(letter, letters + letter)
    return frozenset(_LETTERS[letter] for letter in letters if letter in _LETTERS)


def warnings_section(verdict: Verdict) -> Section:
    found: dict[str, Warned] = {}
    for ledger in verdict.ledgers:
        for text, warned in ledger.pytest_warnings.items():
            if ledger.plan_of(warned.test).summarising.warnings:
                found.setdefault(text, warned)
    lines = []
    for warned in list(found.values())[:MAX_WARNINGS]:
        lines += [f"{warned.test or 'outside any test'} ({warned.where})", indent(warned.text.rstrip(), "  ")]
    if len(found) > MAX_WARNINGS:
        lines.append(f"and {len(found) - MAX_WARNINGS} more")
    return Section("warnings summary", lines)


def durations_section(verdict: Verdict) -> Section:
    """A test's time is that of its slowest rank, with setup and teardown."""
    plans = (plan for ledger in verdict.ledgers for plan in ledger.plans.values())
    asked = next((plan.summarising for plan in plans if plan.summarising.durations is not None), None)
    if not asked:
        return Section("", [])
    timed = [result for result in verdict.results if result.plan.summarising.durations is not None]
    slowest = sorted((result.judged for result in timed if result.judged.step), key=lambda judged: -judged.duration)
    title = "slowest durations"
    if asked.durations:
        title, slowest = f"slowest {asked.durations} durations", slowest[: asked.durations]
    least = asked.durations_min
    if asked.verbosity >= 2 and least == Summarising().durations_min:
        least = 0.0
    lines = [f"{judged.duration:.2f}s {judged.test}" for judged in slowest if judged.duration >= least]
    if hidden := len(slowest) - len(lines):
        lines.append(f"({plural(hidden, 'duration')} under {least:g}s hidden; --durations-min=0 shows all)")
    return Section(title, lines)
