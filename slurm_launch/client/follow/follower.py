"""See a run to its end: watch each attempt, and retry. Any number of clients may do so at once."""

from slurm_launch.backends.base import JobPhase, JobStatus
from slurm_launch.backends.sbatch import SlurmBackend
from slurm_launch.backends.slurm_commands import REVOKED
from slurm_launch.client.follow.endings import (
    Waits,
    after_earlier_attempt,
    depends_on_partition,
    ending_after_cancel,
    ending_of,
    is_over,
    is_refused,
    reason_to_give_up,
    refusal,
)
from slurm_launch.client.follow.finish import check_journals
from slurm_launch.client.follow.poller import Poller
from slurm_launch.client.follow.watcher import RunDirGone, RunWatcher
from slurm_launch.client.submit.submitter import Submitter
from slurm_launch.core.clock import Stopwatch, wait_until
from slurm_launch.core.files import is_listed, listing
from slurm_launch.core.names import expand_hostlist, name_some
from slurm_launch.core.outcome import LaunchError, Outcome
from slurm_launch.results.ledger import AttemptState
from slurm_launch.rundir.events import Concluded
from slurm_launch.rundir.paths import AttemptDir
from slurm_launch.rundir.spec import JobRef

_LAST_FILE = 5.0  # How long a job's last write may take to show.


class Follower:
    """Submits and watches each attempt, until the run is over."""

    def __init__(self, watcher: RunWatcher, started: bool = False) -> None:
        """`started`: this client has made the run. One that has only attached leaves the job alone when it fails."""
        self._started = started
        self._partitions_checked = 0  # The latest attempt whose partitions Slurm was asked about.
        self._watcher = watcher
        self._ledger = watcher.ledger
        self._submitter = Submitter(watcher)
        self._told = ""

    @property
    def owns_job(self) -> bool:
        return self._started or self._submitter.submitted_first or self._watcher.cancelled

    def follow(self) -> None:
        watcher = self._watcher
        watcher.view.introduce()
        try:
            watcher.look()
            while not is_over(self._ledger):
                attempt = self._next_attempt()
                if job := self._submitter.ensure_submitted(attempt):
                    self._watch(attempt, job)
                watcher.look()
        except (LaunchError, OSError) as error:
            # A removal takes a moment, and any file may be the first to go.
            run, timeout = watcher.run, 1.0 if isinstance(error, FileNotFoundError) else 0
            gone = wait_until(lambda: not is_listed(run.info_file), timeout)
            if gone or self.owns_job:
                self._submitter.cancel()  # This client cannot go on, and must not leave a job burning nodes.
            if gone:
                raise RunDirGone(run) from None
            raise

    def _next_attempt(self) -> AttemptDir:
        start, run, dead = self._ledger.last, self._watcher.run, self._ledger.dead_nodes
        if not (start and start.ended and start.conclusion):
            return run.attempt(start.attempt if start else 1)
        again = "submitting again" + (f", without {name_some(dead)}" if dead else "")
        self._watcher.console.say(f"attempt {start.attempt} ended: {start.conclusion.reason}; {again}")
        return run.attempt(start.attempt + 1)

    def _start_of(self, attempt: AttemptDir) -> AttemptState | None:
        start = self._ledger.last
        return start if start and start.attempt == attempt.number else None

    def _watch(self, attempt: AttemptDir, job: JobRef) -> None:
        watcher, options = self._watcher, self._watcher.options
        poller = Poller(self._submitter.scheduler, job)
        watched = watcher.silent_for = Stopwatch()
        queue_limit = options.queue_timeout or float("inf")
        while True:
            watcher.look()
            start = self._start_of(attempt)
            closed = bool(start and start.closed)
            names = listing(attempt.path)
            if is_over(self._ledger) or attempt.ending_file.name in names:
                if watcher.cancelled and not job.is_process:
                    self._submitter.cancel()
                return
            if closed or attempt.orphan_marker.name in names:
                poller.hurry("the supervisor has gone")
            elif not start and watched.elapsed > queue_limit:
                poller.hurry("the queue timeout has passed")
            status = poller.answer()
            if status and status.phase is JobPhase.ENDED:
                return self._settle(attempt, job, status)
            if status:
                self._tell(job, status, began=bool(start))
            # A queued job can only be cancelled. A supervisor gets time to end its run itself.
            supervisor_can_cancel = bool(start or job.is_process) and not closed
            if watcher.cancelled and (not supervisor_can_cancel or watcher.cancel_is_overdue):
                ending: Concluded | None = ending_after_cancel(start.conclusion if start else None)
            else:
                waits = Waits(watched.elapsed, queue_limit, watcher.silent_for.elapsed, options.stall_limit)
                ending = reason_to_give_up(attempt.number, start, status, waits)
                if status and not ending:
                    ending = self._refusal_by_every_partition(attempt, job, status)
                if ending and not start:
                    ending = after_earlier_attempt(ending, self._ledger)
            if ending:
                self._submitter.cancel()
                attempt.end(ending)
                return
            watcher.pause(self._pause(start, watched))

    def _refusal_by_every_partition(self, attempt: AttemptDir, job: JobRef, status: JobStatus) -> Concluded | None:
        scheduler = self._submitter.scheduler
        if not (is_refused(status) and depends_on_partition(status) and isinstance(scheduler, SlurmBackend)):
            return None
        if self._partitions_checked == attempt.number:
            return None
        self._partitions_checked = attempt.number
        answer = self._watcher.call_while_watching(lambda: scheduler.breaks_a_limit_in_all(attempt, job, status))
        return refusal(attempt.number, status) if answer.done and answer.result() else None

    def _pause(self, start: AttemptState | None, watched: Stopwatch) -> float:
        """The nearer the end may be, the shorter."""
        if start and start.conclusion:
            return 0.003 + self._watcher.silent_for.elapsed / 10
        tests_left = max(0, len(self._ledger.planned) - len(self._ledger.judged))
        return 0.02 + tests_left / 1000 + watched.elapsed / 600

    def _tell(self, job: JobRef, status: JobStatus, began: bool) -> None:
        if status.phase is JobPhase.PENDING or status.state in ("SUSPENDED", "STOPPED", "CONFIGURING"):
            self._watcher.silent_for = Stopwatch()
            start = f"expected to start at {status.start}" if status.start else "with no expected start yet"
            news = f"is {status.state.lower()} ({status.reason or 'no reason given'}), {start}"
        elif status.state == REVOKED:
            if not began:  # It may be pending there.
                self._watcher.silent_for = Stopwatch()
            news = "has been taken by a sibling cluster; still following it"
        elif status.phase is JobPhase.UNKNOWN:
            news = f"is in an unknown state ({status.state or status.reason}); still following it"
        else:
            news = "is still ending" if status.phase is JobPhase.ENDING and began else ""
        if news and news != self._told:
            self._watcher.console.say(f"job {job.id} {news}")
        self._told = news

    def _settle(self, attempt: AttemptDir, job: JobRef, status: JobStatus) -> None:
        def closed() -> bool:
            self._watcher.look()
            start = self._start_of(attempt)
            return bool(start and start.closed)

        explained = status.ending() or job.is_process or is_listed(attempt.orphan_marker)
        wait_until(closed, 0 if explained else _LAST_FILE)
        start = self._start_of(attempt)
        if is_over(self._ledger):
            return
        check_journals(self._ledger)
        conclusion = start.conclusion if start else None
        ending = ending_of(conclusion, bool(start), status, attempt.log_tail(), str(attempt.run.path))
        nodes = start.nodes if start and start.nodes else expand_hostlist(status.nodes)
        scheduler = self._submitter.scheduler
        # A node's Prolog has run by the time that any rank has started there.
        ended_early = not (self._watcher.cancelled or (start and start.timeline)) and not ending.dead_nodes
        if ended_early and isinstance(scheduler, SlurmBackend) and (failed := scheduler.failed_prologs(job, nodes)):
            reason = f"the Prolog failed on {name_some(failed)}"
            ending = Concluded(Outcome.INFRASTRUCTURE, reason, retry=True, dead_nodes=failed)
        if ending.retry and not ending.dead_nodes and (dead := scheduler.dead_nodes(job, nodes)):
            ending = ending._replace(reason=f"a node failed: {name_some(dead)} is down", dead_nodes=dead)
        attempt.end(ending_after_cancel(ending) if self._watcher.cancelled else ending)
