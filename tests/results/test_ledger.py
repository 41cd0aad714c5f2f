from slurm_launch.rundir.events import Blame, GpusFound, JunitWanted, Planned, Retried, Running, SlotsFound
from tests.report.samples import failed, new_ledger, opening, passed


def test_tries_are_kept_across_attempts():
    first = [*opening("ab"), Running("a", "step"), Retried(failed("a"), Blame.TEST), Running("a", "step")]
    second = [*opening("ab"), Running("b", "x"), Running("a", "y"), passed("a", "y"), passed("b", "x")]
    ledger = new_ledger(first, second)
    tries = [ended for attempt in ledger.attempts.values() for ended in attempt.tries]
    assert [(t.judged.test, t.blame, t.attempt, t.start, t.end) for t in tries] == [
        ("a", Blame.TEST, 1, 3, 4),
        ("a", None, 2, 4, 5),
        ("b", None, 2, 3, 6),
    ]
    assert list(ledger.retried) == ["a"] and list(ledger.attempts[1, 0].open_tries) == ["a"]


def test_each_world_has_its_own_running_test():
    start = new_ledger([Running("a", "x"), Running("b", "y"), passed("a", "x"), Running("c", "x")]).last
    assert start.running == {"y": "b", "x": "c"} and start.oldest_running == "b"


def test_the_pool_is_not_the_first_world():
    start = new_ledger([*opening("a"), SlotsFound(("n1", "n1", "n2")), GpusFound({"n1": 2})]).last
    assert (start.slots, start.gpus) == (("n1", "n1", "n2"), {"n1": 2})


def test_junit_paths_of_a_run_over_ssh_come_home_with_their_sessions():
    events = [JunitWanted("/elsewhere/x.xml"), Planned(("a",), junit_path="/far/tree/mine.xml")]
    ledger = new_ledger(events, junit_paths=("mine.xml", "unused.xml", "/elsewhere/x.xml"))
    ledger.localise_paths("/far/tree/")
    assert ledger.junit_paths == {"/shared/mine.xml": {0}, "/shared/unused.xml": set()}
