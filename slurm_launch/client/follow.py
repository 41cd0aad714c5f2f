"""See a run to its end: submit, watch, retry, cancel. Any number of clients may do so at once."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

from slurm_launch.backends.base import JobStatus, Phase, Scheduler
from slurm_launch.backends.local import ProcessScheduler
from slurm_launch.backends.sbatch import SlurmScheduler
from slurm_launch.client.console import Console
from slurm_launch.client.endings import Waits, ending_after_cancel, ending_of, is_over, reason_to_give_up
from slurm_launch.client.interrupts import Interrupts
from slurm_launch.client.poller import Poller
from slurm_launch.client.view import View
from slurm_launch.core.background import Background
from slurm_launch.core.clock import Deadline, wait_until
from slurm_launch.core.events import CANCELLED, Concluded
from slurm_launch.core.files import is_listed, tail, write_once
from slurm_launch.core.names import expand_hostlist, name_some
from slurm_launch.core.outcome import LaunchError, Outcome
from slurm_launch.core.run_options import RunOptions
from slurm_launch.core.rundir import AttemptDir, RunDir
from slurm_launch.core.spec import JobRef
from slurm_launch.report.ledger import Ledger, Start

T = TypeVar("T")
_LONGEST_PAUSE = 0.15  # Between two looks at the run directory.
_LAST_FILE = 5.0  # How long a job's last write may take to show.
_CANCEL_OBEYED = 5.0  # With the next, within the 10 s that a cancel may take.
_CANCEL_SENT = 3.0
_CLAIM_STALE = 75.0  # Longer than NFS caches a file's times.


class Follower:
    def __init__(self, run: RunDir, console: Console, interrupts: Interrupts) -> None:
        self.ledger = Ledger(run)
        self.view = View(self.ledger, console)
        self._run = run
        self._console = console
        self._interrupts = interrupts
        self._marked = False
        self._quiet_for = Deadline(0)
        self._told = ""
        self._job: JobRef | None = None

    @cached_property
    def _options(self) -> RunOptions:
        return self._run.spec().options

    @cached_property
    def scheduler(self) -> Scheduler:
        if self.ledger.info.backend != "slurm":
            return ProcessScheduler()
        return SlurmScheduler(self.ledger.info, self._options, self._console.say, lambda: self._marked)

    def follow(self) -> None:
        self._look()
        while not is_over(self.ledger):
            attempt = self._next_attempt()
            self._job = self.ensure_submitted(attempt)
            if self._job:
                self._watch(attempt, self._job)
            self._look()

    def abandon(self) -> None:
        """This client cannot go on, and must not leave a job burning nodes."""
        if self._job:
            self._cancel(self._job)

    def _next_attempt(self) -> AttemptDir:
        start = self.ledger.last
        if not (start and start.ended and start.conclusion):
            return self._run.attempt(start.attempt if start else 1)
        without = f", without {name_some(self._dead_nodes())}" if self._dead_nodes() else ""
        self._console.say(f"attempt {start.attempt} ended: {start.conclusion.reason}; submitting again{without}")
        return self._run.attempt(start.attempt + 1)

    def _dead_nodes(self) -> list[str]:
        conclusions = (start.conclusion for start in self.ledger.starts.values())
        return sorted({node for conclusion in conclusions if conclusion for node in conclusion.dead_nodes})

    def _look(self) -> None:
        if entries := self.ledger.read():
            self._quiet_for = Deadline(0)
        self.view.show(entries)
        if not self._marked and (self._interrupts.since or self._run.is_cancelled()):
            self._interrupts.request()
            self._marked = True
            with suppress(OSError):  # On a full disk, scancel must do it alone.
                self._run.cancel_marker.touch()

    def _within(self, call: Callable[[], T], keep_claim: Callable[[], None] | None = None) -> Background[T]:
        """Wait for a call to Slurm, but only so long once a cancel has been asked for."""
        work, waited = Background(call), Deadline(0)
        while not work.done and not (self._interrupts.since and self._interrupts.since.elapsed > _CANCEL_OBEYED):
            time.sleep(min(0.005 + waited.elapsed / 50, _LONGEST_PAUSE))
            self._look()
            if keep_claim:
                keep_claim()
        return work

    def ensure_submitted(self, attempt: AttemptDir) -> JobRef | None:
        """None if the attempt has ended without a job."""
        attempt.path.mkdir(exist_ok=True)
        self._look()
        if job := attempt.job():
            return job
        if self._marked and not is_listed(attempt.claim):
            attempt.end(CANCELLED)
            return None
        scheduler = self.scheduler
        if not write_once(attempt.claim, f"{os.uname().nodename} {os.getpid()}\n".encode()):
            return self._await_other_client(attempt)
        dead = self._dead_nodes()
        work = self._within(lambda: scheduler.submit(attempt, dead), attempt.claim.touch)
        try:
            if not work.done:
                raise LaunchError(Outcome.CANCELLED, "cancelled while sbatch gave no answer")
            job = work.result()
        except LaunchError as error:
            # The first submission was accepted, so a refusal now is about the nodes that are left.
            refused_again = attempt.number > 1 and error.outcome is Outcome.USAGE_ERROR
            outcome = Outcome.INFRASTRUCTURE if refused_again else error.outcome
            attempt.end(Concluded(outcome, " ".join(str(error).splitlines())))
            return None
        self._job = job
        if (bound := attempt.bind(job)).id != job.id or attempt.ending():
            # An earlier sbatch has landed after all, or another client has given the attempt up.
            self._cancel(job)
            return bound
        if not job.host:
            self._console.say(f"submitted job {job.id}")
        return job

    def _await_other_client(self, attempt: AttemptDir) -> JobRef | None:
        """It may have been killed just before its sbatch, or just after."""
        deadline, scheduler, touched = Deadline(_CLAIM_STALE), self.scheduler, 0

        def settled() -> bool:
            self._look()
            return bool(attempt.job() or attempt.ending() or self._marked)

        while not attempt.job() and not attempt.ending():
            wait_until(settled, 5.0)
            search = self._within(lambda: scheduler.find(attempt))
            if search.done and (job := search.result()):
                return attempt.bind(job)
            if touched != (touched := attempt.claim.stat().st_mtime_ns):  # A client at work keeps touching it.
                deadline = Deadline(_CLAIM_STALE)
            if self._marked:
                attempt.end(CANCELLED)
            elif deadline.passed:
                # Should its job turn up after all, that finds the attempt ended, and exits.
                attempt.end(
                    Concluded(Outcome.INFRASTRUCTURE, "the client that was to submit the job has not", retry=True)
                )
        return attempt.job()

    def _start_of(self, attempt: AttemptDir) -> Start | None:
        start = self.ledger.last
        return start if start and start.attempt == attempt.number else None

    def _watch(self, attempt: AttemptDir, job: JobRef) -> None:
        poller = Poller(lambda: self.scheduler, job)
        watched, self._quiet_for = Deadline(0), Deadline(0)
        queue_limit = self._options.queue_timeout or float("inf")
        while True:
            self._look()
            start = self._start_of(attempt)
            if is_over(self.ledger) or attempt.ending():
                if self._marked and not job.host:
                    self._cancel(job)
                return
            if (start and start.closed) or is_listed(attempt.orphan_marker):
                poller.hurry("the supervisor has gone")
            elif not start and watched.elapsed > queue_limit:
                poller.hurry("the queue timeout has passed")
            status = poller.answer()
            if status and status.phase is Phase.ENDED:
                return self._settle(attempt, job, status)
            if status:
                self._tell(job, status, began=bool(start))
            cancelled = self._interrupts.since
            # A queued job can only be cancelled. A supervisor gets time to end its run itself.
            obeyable = bool(start or job.host) and not (start and start.closed)
            if cancelled and (not obeyable or cancelled.elapsed > _CANCEL_OBEYED):
                ending: Concluded | None = ending_after_cancel(start.conclusion if start else None)
            else:
                waits = Waits(watched.elapsed, queue_limit, self._quiet_for.elapsed, self._options.heartbeat_timeout)
                ending = reason_to_give_up(attempt.number, start, status, waits)
            if ending:
                self._cancel(job)
                attempt.end(ending)
                return
            time.sleep(min(self._pause(start, watched), _LONGEST_PAUSE))

    def _pause(self, start: Start | None, watched: Deadline) -> float:
        """The nearer the end may be, the shorter."""
        if start and start.conclusion:
            return 0.003 + self._quiet_for.elapsed / 10
        tests_left = max(0, len(self.ledger.planned) - len(self.ledger.judged))
        return 0.02 + tests_left / 1000 + watched.elapsed / 600

    def _tell(self, job: JobRef, status: JobStatus, began: bool) -> None:
        if status.phase is Phase.PENDING or status.state in ("SUSPENDED", "STOPPED", "CONFIGURING"):
            self._quiet_for = Deadline(0)
            start = f"expected to start at {status.start}" if status.start else "with no expected start yet"
            news = f"is {status.state.lower()} ({status.reason or 'no reason given'}), {start}"
        elif status.phase is Phase.UNKNOWN:
            news = f"is in an unknown state ({status.state or status.reason}); still following it"
        else:
            news = "is still ending" if status.phase is Phase.ENDING and began else ""
        if news and news != self._told:
            self._console.say(f"job {job.id} {news}")
        self._told = news

    def _cancel(self, job: JobRef) -> None:
        scheduler = self.scheduler
        work = Background(lambda: scheduler.cancel(job))
        wait_until(lambda: work.done, _CANCEL_SENT if self._marked else 60, interval=0.005)
        if not (work.done and work.result()):
            self._console.say(
                f"warning: could not cancel job {job.id}; it will end itself when it sees the run directory"
            )

    def _settle(self, attempt: AttemptDir, job: JobRef, status: JobStatus) -> None:
        def complete() -> bool:
            self._look()
            start = self._start_of(attempt)
            return bool(start and start.closed)

        explained = status.ending() or job.host or is_listed(attempt.orphan_marker)
        wait_until(complete, 0 if explained else _LAST_FILE)
        if is_over(self.ledger):
            return
        start = self._start_of(attempt)
        log = tail(attempt.log) if is_listed(attempt.log) else None
        ending = ending_of(start.conclusion if start else None, bool(start), status, log, str(self._run.path))
        nodes = start.nodes if start and start.nodes else expand_hostlist(status.nodes)
        if ending.retry and not ending.dead_nodes and (dead := self.scheduler.dead_nodes(job, nodes)):
            ending = ending._replace(reason=f"a node failed: {name_some(dead)} is down", dead_nodes=dead)
        attempt.end(ending_after_cancel(ending) if self._marked else ending)
