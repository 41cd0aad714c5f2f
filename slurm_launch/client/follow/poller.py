"""Ask about a job without burdening the controller, and without waiting for it."""

from concurrent.futures import Future

from slurm_launch.backends.base import JobBackend, JobStatus
from slurm_launch.core.background import in_background
from slurm_launch.core.clock import Deadline, Stopwatch
from slurm_launch.rundir.spec import JobRef

_OPENING = (1.0, 2.0, 4.0)
_PROCESS_INTERVAL = 0.25


def pause_before(question: int, elapsed: float) -> float:
    """A few early questions catch a job that fails at once. Then at most one in 5 s, and ever fewer."""
    return _OPENING[question] if question < len(_OPENING) else min(max(5.0, elapsed / 20), 60.0)


class Poller:
    """Asks about one job, on a schedule, in the background."""

    def __init__(self, backend: JobBackend, job: JobRef) -> None:
        self._backend = backend
        self._job = job
        self._question: Future[JobStatus] | None = None
        self._reasons: set[str] = set()
        self._asked, self._age = 0, Stopwatch()
        self._next = Deadline(self._pause())

    def hurry(self, reason: str) -> None:
        """Ask now and start the schedule over, once for each reason."""
        if reason not in self._reasons:
            self._reasons.add(reason)
            self._asked, self._age, self._next = 0, Stopwatch(), Deadline(0)

    def _pause(self) -> float:
        return _PROCESS_INTERVAL if self._job.host else pause_before(self._asked, self._age.elapsed)

    def answer(self) -> JobStatus | None:
        """Each answer is returned once."""
        if self._question and self._question.done():
            question, self._question = self._question, None
            self._asked += 1
            self._next = Deadline(self._pause())
            return question.result()
        if not self._question and self._next.passed:
            self._question = in_background(lambda: self._backend.status(self._job))
        return None
