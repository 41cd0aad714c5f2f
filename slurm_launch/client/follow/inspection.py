"""Look at a run without driving it: `status` and `report`."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from slurm_launch.backends.base import JobPhase, JobStatus
from slurm_launch.backends.local import ProcessBackend
from slurm_launch.backends.pyslurm_queries import best_queries
from slurm_launch.client.follow.endings import ending_of, is_over
from slurm_launch.client.follow.finish import check_journals
from slurm_launch.core.files import is_listed, listing
from slurm_launch.core.outcome import UsageError
from slurm_launch.report.publish import publish, result_of
from slurm_launch.results.ledger import Ledger
from slurm_launch.results.verdict import Verdict, decide, merge
from slurm_launch.rundir.paths import RunDir
from slurm_launch.rundir.spec import JobRef


class RunState(StrEnum):
    """How far a run is, as `status` prints it."""

    STAGED = "staged"  # No job has been submitted.
    PENDING = "pending"
    RUNNING = "running"
    ENDING = "ending"
    UNKNOWN = "unknown"  # Its job may be at work, but nobody answers for it.
    INTERRUPTED = "interrupted"  # A retry is due, and waits for `attach`.
    FINISHED = "finished"


class RunStatus(NamedTuple):
    """A run's state, and Slurm's answer if it was asked."""

    state: RunState
    job: JobStatus | None = None


def job_status(job: JobRef) -> JobStatus:
    return (ProcessBackend() if job.is_process else best_queries()).status(job)


def look_at(ledger: Ledger) -> RunStatus:
    """Also brings the ledger up to date."""
    run = ledger.run
    ledger.read()
    if is_over(ledger):
        return RunStatus(RunState.FINISHED)
    attempt = (run.attempts() or [run.attempt(1)])[-1]
    job = attempt.job()
    if not job:
        return RunStatus(RunState.INTERRUPTED if attempt.number > 1 else RunState.STAGED)
    status = job_status(job)
    ledger.read()
    if is_over(ledger):
        return RunStatus(RunState.FINISHED)
    if status.phase is not JobPhase.ENDED:
        return RunStatus(RunState(status.phase.value), status)
    began = attempt.restarts()
    start = ledger.open_attempt(attempt.number, max(began, default=0))
    start.conclusion = ending_of(start.conclusion, bool(began), status, attempt.log_tail(), str(run.path))
    start.ended = True
    return RunStatus(RunState.FINISHED if is_over(ledger) else RunState.INTERRUPTED, status)


def status_of(run: RunDir) -> dict[str, Any]:
    ledger = Ledger(run)
    state, status = look_at(ledger)
    found = result_of(decide(ledger))
    if state is not RunState.FINISHED:
        found |= {"outcome": None, "exit_code": None, "cause": ""}
        job = run.attempts()[-1].job() if run.attempts() else None
        if not (job and job.is_process):  # For a process, the journal names the allocation that it is in.
            found["job_id"] = job.id if job else None
    running = ledger.last.oldest_running if ledger.last and state is RunState.RUNNING else ""
    waiting = {"reason": status.reason, "expected_start": status.start} if status and state is RunState.PENDING else {}
    return {"state": state.value, "running": running or None, **waiting, **found}


def finished(run: RunDir) -> Verdict:
    """The verdict on a run whose job is no longer at work."""
    ledger = Ledger(run)
    check_journals(ledger)
    # An unknown state is no obstacle: shards are merged on machines that have no Slurm.
    if look_at(ledger).state in (RunState.PENDING, RunState.RUNNING) or is_listed(run.remote_file):
        raise UsageError(f"the run in {run.path} is not over; `attach` waits for it")
    return decide(ledger)


def report(runs: Sequence[RunDir], target: RunDir | None) -> Verdict:
    verdicts = [finished(run) for run in runs]
    if len(runs) > 1 and not target:
        raise UsageError("name a directory for the merged result with --output")
    if target and "run.json" in listing(target.path):
        raise UsageError(f"--output {target.path} is a run directory; its results would be lost")
    verdict = merge(verdicts) if len(runs) > 1 else verdicts[0]
    target = target or runs[0]
    target.path.mkdir(parents=True, exist_ok=True)
    publish(verdict, target, users_junit=False)
    return verdict
