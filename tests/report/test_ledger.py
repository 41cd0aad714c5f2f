from slurm_launch.rundir.events import Blame, Equipped, JunitWanted, Planned, Pooled, Retried, Running, StepBegan
from tests.report.samples import failed, new_ledger, opening, passed


def test_tries_are_kept_across_attempts():
    first = [*opening("ab"), Running("a", "step"), Retried(failed("a"), Blame.TEST), Running("a", "step")]
    second = [*opening("ab"), Running("b", "x"), Running("a", "y"), passed("a", "y"), passed("b", "x")]
    ledger = new_ledger(first, second)
    assert [(t.judged.test, t.blame, t.attempt, t.start, t.end) for t in ledger.tries] == [
        ("a", Blame.TEST, 1, 3, 4),
        ("a", None, 2, 4, 5),
        ("b", None, 2, 3, 6),
    ]
    assert list(ledger.retried) == ["a"] and list(ledger.starts[1, 0].open_tries) == ["a"]


def test_each_world_has_its_own_running_test():
    start = new_ledger([Running("a", "x"), Running("b", "y"), passed("a", "x"), Running("c", "x")]).last
    assert start.running == {"y": "b", "x": "c"} and start.oldest_running == "b"


def test_an_old_journal_has_no_steps_in_running_no_pool_and_no_session_numbers():
    attempt = [*opening("a"), StepBegan("small", "tests", ("n1",)), Running("a"), passed("a"), Planned(("b",))]
    ledger = new_ledger(attempt, attempt)
    assert not ledger.last.running and ledger.last.slots == ("n1", "n2")
    assert ledger.planned == {"a": 0, "b": 1} and [plan.session for plan in ledger.plans.values()] == [0, 1]


def test_the_pool_is_not_the_first_world():
    start = new_ledger([*opening("a"), Pooled(("n1", "n1", "n2")), Equipped({"n1": 2})]).last
    assert (start.slots, start.gpus) == (("n1", "n1", "n2"), {"n1": 2})


def test_junit_paths_of_a_run_over_ssh_come_home_with_their_sessions():
    events = [JunitWanted("/elsewhere/x.xml"), Planned(("a",), junit_path="/far/tree/mine.xml")]
    ledger = new_ledger(events, junit_paths=("mine.xml", "unused.xml", "/elsewhere/x.xml"))
    ledger.localise_paths("/far/tree/")
    assert ledger.junit_paths == {"/shared/mine.xml": {0}, "/shared/unused.xml": set()}
