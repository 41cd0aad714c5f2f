import pytest

from slurm_launch.core.outcome import Status
from slurm_launch.core.protocol import Summarising
from slurm_launch.report.text import summary_text
from slurm_launch.results.verdict import decide
from slurm_launch.rundir.events import Judged, Planned, StepBegan, Warned
from tests.report.samples import WHOLE, Watched, failed, new_ledger, passed

VERDICTS = [
    failed("t.py::bad"),
    passed("t.py::slow", duration=3.0),
    passed("t.py::quick", duration=0.001),
    Judged("t.py::gpu1", Status.SKIPPED, summary="no GPU"),
    Judged("t.py::gpu2", Status.SKIPPED, summary="no GPU"),
    Judged("t.py::known", Status.XFAILED, waive="XFAIL"),
]
WARNING = Warned("t.py:3: UserWarning: old grid format\n  warn()", "t.py::slow", "rank 1 on n2")


def events(**asked):
    plan = Planned(tuple(judged.test for judged in VERDICTS), summarising=Summarising(**asked))
    return [StepBegan("step", "tests", ("n1", "n2")), plan, WARNING, *VERDICTS, WHOLE]


def section(title, **asked):
    text = summary_text(decide(new_ledger(events(**asked), events(**asked))))
    return text.partition(f" {title} =")[2].partition("\n=")[0].partition("\nutilisation")[0].splitlines()[1:]


def test_a_warning_is_shown_once_unless_pytest_was_told_not_to():
    assert section("warnings summary") == [
        "t.py::slow (rank 1 on n2)",
        "  t.py:3: UserWarning: old grid format",
        "    warn()",
    ]
    assert not section("warnings summary", warnings=False)


def test_durations_are_the_slowest_that_reach_the_minimum():
    assert not section("slowest durations")
    assert section("slowest 1 durations", durations=1) == ["3.00s call     t.py::slow"]
    *shown, hidden = section("slowest durations", durations=0)
    assert (
        shown == ["3.00s call     t.py::slow", "1.00s call     t.py::bad"]
        and "1 duration under 0.005s hidden" in hidden
    )
    assert section("slowest durations", durations=0, verbosity=2)[-1] == "0.00s call     t.py::quick"
    assert "2 durations under 2s" in section("slowest durations", durations=0, durations_min=2, verbosity=2)[-1]


@pytest.mark.parametrize(
    ("chars", "words"),
    [
        ("", "XFAILED FAILED"),
        ("fE", "XFAILED FAILED"),
        ("s", "SKIPPED XFAILED"),
        ("a", "SKIPPED XFAILED FAILED"),
        ("A", "PASSED PASSED SKIPPED XFAILED FAILED"),
        ("N", ""),
        ("ANf", "XFAILED FAILED"),
    ],
)
def test_r_chooses_the_short_summary(chars, words):
    assert [line.split()[0] for line in section("short summary", report_chars=chars)] == words.split()


def test_skips_for_one_reason_share_a_line():
    assert "SKIPPED [2] t.py - no GPU" in section("short summary", report_chars="s")


@pytest.mark.parametrize(
    ("terminal", "verbosity", "shown"), [(True, 0, 1), (True, 1, 6), (True, -1, 1), (False, 0, 6), (False, -1, 1)]
)
def test_v_and_q_choose_the_tests_that_get_a_line(terminal, verbosity, shown):
    lines = [line for line in Watched(terminal).add(*events(verbosity=verbosity)).lines if "t.py::" in line]
    assert len(lines) == shown and lines[0].startswith("[1/6] FAILED t.py::bad")


def test_a_quiet_log_still_shows_progress():
    tests = tuple(map(str, range(1000)))
    lines = Watched().add(Planned(tests, summarising=Summarising(-1)), *map(passed, tests)).lines
    assert lines[1:] == [f"[{done}/1000] {done} passed" for done in range(100, 1001, 100)]
