"""From one test's tries to its verdict: when a failure counts, and when the test runs again."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slurm_launch.core.names import name_some
from slurm_launch.core.outcome import Status
from slurm_launch.core.testlist import Waive
from slurm_launch.rundir.events import Blame, Event, Judged, Notice, Retried, Widened
from slurm_launch.supervisor.suite.case import Case

_CONFIRMING = "it may have met what an earlier test left behind, so it runs in a new world"
_WIDENING = "its world saw only some of the node's GPUs, so it runs in one that sees all"
_REPLAYING = "it passed there, so it runs once more as it did when it failed"


class Suspect(NamedTuple):
    """An earlier test that may have left something in its world which no check can see."""

    case: Case
    what: str  # As in "raised an exception".
    by_message: bool = True  # Only a stray message can have been left.


class Failure(NamedTuple):
    """The evidence on a try that has failed."""

    blame: Blame = Blame.TEST  # Any other is an excuse, for which `reason` is the evidence.
    reason: str = ""
    suspects: tuple[Suspect, ...] = ()
    forbids_rerun: bool = False
    narrow: bool = False  # By our doing, its world saw fewer GPUs than a plain pytest would.


class Experiment(NamedTuple):
    """A test has failed after suspects, or in a narrow world.

    That is to blame only if the test passes without it, and then fails with it again.
    """

    failed: Judged
    failure: Failure
    passed: Judged | None = None


def _what_it_shows(failure: Failure) -> tuple[Blame, str]:
    names = name_some((f"{each.case.id}, which {each.what}" for each in failure.suspects), 3)
    if not failure.narrow:
        return Blame.EARLIER_TEST, f"it passes in a new world, and fails again after {names}"
    reason = "it passes with all of a node's GPUs, and fails again with fewer; give it @pytest.mark.launch(gpus=N)"
    return Blame.NARROW_WORLD, f"{reason}. It also came after {names}" if names else reason


class Tries:
    """One test's tries. The suite tells it how each has ended, and it records that."""

    def __init__(self, case: Case, reruns: int, earlier: Sequence[Retried], record: Callable[[Event], None]) -> None:
        """`earlier`: the tries of the run's earlier attempts."""
        self.verdict: Judged | None = None
        self.experiment: Experiment | None = None
        self.own_failures = sum(retried.blame is Blame.TEST for retried in earlier)
        self.excuses: Counter[Blame] = Counter()  # In this attempt.
        self._case = case
        self._reruns = reruns if case.reruns is None else case.reruns
        self._record = record
        self._excused = [retried.reason for retried in earlier if retried.blame not in (Blame.TEST, Blame.UNDECIDED)]

    @property
    def suspects_to_replay(self) -> tuple[Suspect, ...]:
        return self.experiment.failure.suspects if self.experiment and self.experiment.passed else ()

    def add(self, judged: Judged, failure: Failure, may_rerun: bool = True) -> None:
        """Afterwards the test has its verdict, or else is to run again."""
        if not may_rerun:
            self._reruns = 0
        if self._case.node_id != self._case.id:
            judged = judged._replace(node_id=self._case.node_id)
        if judged.status.red and failure.blame is not Blame.TEST:
            self._excuse(judged, failure.blame, failure.reason)
        elif self.experiment:
            self._go_on_with(self.experiment, judged, failure)
        elif not judged.status.red:
            self.conclude(judged)
        elif (failure.suspects or failure.narrow) and not self._case.waive:  # A waive tolerates it, whatever the cause.
            self.experiment = Experiment(judged, failure)
            self._record(Retried(judged, Blame.UNDECIDED, _WIDENING if failure.narrow else _CONFIRMING))
        else:
            self._own(judged, failure)

    def _go_on_with(self, experiment: Experiment, judged: Judged, failure: Failure) -> None:
        self.experiment = None
        if not experiment.passed and judged.status.red:
            self._own(judged, failure)
        elif not experiment.passed:
            self.experiment = experiment._replace(passed=judged)
            self._record(Retried(judged, Blame.UNDECIDED, _REPLAYING))
        elif judged.status.red:
            blame, reason = _what_it_shows(experiment.failure)
            self._record(Retried(judged, blame, reason))
            self._excuse(experiment.failed, blame, reason)
            self.conclude(experiment.passed)
            if blame is Blame.NARROW_WORLD:
                self._record(Widened(self._case.id))
        else:
            self._record(Retried(judged, Blame.UNDECIDED, "it passed that way too, so its failure is its own"))
            self._own(experiment.failed, experiment.failure)

    def _excuse(self, judged: Judged, blame: Blame, reason: str) -> None:
        self.excuses[blame] += 1
        self._excused.append(reason)
        self._record(Retried(judged, blame, reason))

    def _own(self, judged: Judged, failure: Failure) -> None:
        if self._case.waive or failure.forbids_rerun or self.own_failures >= self._reruns:
            self.conclude(judged)
        else:
            self.own_failures += 1
            self._record(Retried(judged, Blame.TEST))

    def conclude(self, judged: Judged) -> None:
        """Record the verdict, as the test's waive would have it."""
        case, status = self._case, judged.status
        if case.node_id != case.id:
            judged = judged._replace(node_id=case.node_id)
        if case.waive and not judged.cut_off:
            if status.red:
                status = Status.XFAILED
            elif status is Status.PASSED and case.waive.waive is Waive.XFAIL:
                status = Status.XPASSED
            judged = judged.waived(status, case.waive.waive, case.waive.reason, case.waive.origin)
        self.verdict = judged
        self._record(judged)
        for reason in dict.fromkeys(self._excused):
            self._record(Notice(f"a failed try of {case.id} does not count: {reason}", warning=True))
