"""The run's results: which tests have their verdict, and which run again."""

from collections import Counter
from collections.abc import Callable, Sequence

from slurm_launch.core.outcome import Outcome, Status
from slurm_launch.core.testlist import Rule, Waive
from slurm_launch.results.ledger import Ledger
from slurm_launch.rundir.events import Blame, Event, Finding, Judged, Notice, Problem, Retried
from slurm_launch.supervisor.suite.selection import Case


class Results:
    """Gives each test its one verdict, and counts the tries before it. Earlier attempts count too."""

    def __init__(self, ledger: Ledger, reruns: int, record: Callable[[Event], None]) -> None:
        self.maxfail = 0
        self.failures = sum(judged.status.red for judged in ledger.judged.values())
        self.worlds_excused_at: list[float] = []  # When the cluster was blamed for a failure outside any test.
        self._ledger = ledger
        self._reruns = reruns
        self._record = record
        self._cluster_retries: Counter[str] = Counter()

    @property
    def maxfail_reached(self) -> bool:
        return 0 < self.maxfail <= self.failures

    @property
    def red(self) -> bool:
        return bool(self.failures or self._ledger.problems)

    def is_done(self, case: Case) -> bool:
        return case.id in self._ledger.judged

    def cluster_retries(self, case: Case) -> int:
        return self._cluster_retries[case.id]

    def own_failures(self, case: Case) -> int:
        return len(self._ledger.failed_tries(case.id))

    def add_verdict(self, case: Case, judged: Judged) -> None:
        """Record the verdict, as the test's waive would have it."""
        if self.is_done(case):
            return
        judged = _with_node_id(judged, case)
        if case.waive:
            judged = _waived(judged, case.waive)
        self._record(judged)
        if judged.status.red:
            self.failures += 1
            return
        for retried in self._ledger.retried.get(case.id, ()):
            if retried.blame is not Blame.TEST:
                text = f"{case.id} ran again after a failure that was not its own: {retried.reason}"
                self._record(Notice(text, warning=True))

    def add_failure(self, case: Case, judged: Judged, blame: Blame, reason: str, forbids_rerun: bool) -> bool:
        """Record a failed try, as the verdict or as one to repeat. Returns whether the test is to run again."""
        if not self._runs_again(case, blame, forbids_rerun):
            self.add_verdict(case, judged)
            return False
        if blame is Blame.CLUSTER:
            self._cluster_retries[case.id] += 1
        self._record(Retried(_with_node_id(judged, case), blame, reason))
        return True

    def _runs_again(self, case: Case, blame: Blame, forbids_rerun: bool) -> bool:
        if case.waive:
            return blame is Blame.CLUSTER  # Its failure is tolerated, whichever test caused it.
        if blame is not Blame.TEST:
            return True
        allowed = self._reruns if case.reruns is None else case.reruns
        return not forbids_rerun and self.own_failures(case) < allowed

    def add_collection_error(self, judged: Judged) -> None:
        self.add_verdict(Case(id=judged.test, key=judged.test, node_id=judged.test), judged)

    def add_problem(self, summary: str, findings: Sequence[Finding]) -> None:
        """Record a failure that belongs to no test."""
        self._record(Problem(Outcome.FAILED, summary, tuple(findings)))


def _with_node_id(judged: Judged, case: Case) -> Judged:
    return judged if case.node_id == case.id else judged._replace(node_id=case.node_id)


def _waived(judged: Judged, rule: Rule) -> Judged:
    status = judged.status
    if status.red:
        status = Status.XFAILED
    elif status is Status.PASSED and rule.waive is Waive.XFAIL:
        status = Status.XPASSED
    return judged.waived(status, rule.waive, rule.reason, rule.origin)
