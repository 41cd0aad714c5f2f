"""Why an attempt ended, from what its journal and Slurm say. Pure."""

from dataclasses import replace

from slurm_launch.backends.base import JobStatus
from slurm_launch.core.events import Concluded, Finding
from slurm_launch.core.outcome import Outcome

# A job that pends for one of these would pend for ever.
NEVER_STARTS = (
    *("PartitionNodeLimit", "PartitionTimeLimit", "PartitionConfig", "BadConstraints"),
    *("DependencyNeverSatisfied", "InvalidAccount", "InvalidQOS"),
)


def ending_of(conclusion: Concluded | None, began: bool, status: JobStatus, log: str | None, run_dir: str) -> Concluded:
    """For a job that has ended. `log` is the end of its own output, and None if it wrote none."""
    slurms = status.ending()
    if conclusion and not conclusion.provisional:
        return conclusion
    if conclusion and (not slurms or slurms.outcome is conclusion.outcome):
        return replace(conclusion, provisional=False)
    if slurms:
        return replace(slurms, provisional=False, findings=conclusion.findings if conclusion else ())
    findings = (Finding("the end of the job's log", log),) if log else ()
    state = f" (Slurm says {status.state})" if status.state else ""
    if began:
        reason = f"the job was lost: its supervisor ended without a verdict{state}"
        return Concluded(Outcome.INFRASTRUCTURE, reason, findings, retry=True)
    if log is None and status.state == "FAILED":
        reason = f"the job could not write its log: {run_dir} must be shared with the nodes, and writable there"
        return Concluded(Outcome.USAGE_ERROR, reason)
    last = (log or "").rpartition("\n")[2]
    if last.startswith("slurm-launch: "):
        outcome = Outcome.USAGE_ERROR if "--python" in last else Outcome.INFRASTRUCTURE
        return Concluded(outcome, last.removeprefix("slurm-launch: "), findings)
    if status.state == "FAILED" or (log and not status.state):
        return Concluded(Outcome.USAGE_ERROR, "the launcher could not start on the node; check --python", findings)
    return Concluded(Outcome.INFRASTRUCTURE, f"the job was lost before it began{state}", findings, retry=True)


def worth_retrying(conclusion: Concluded, attempt: int, retries: int) -> bool:
    return conclusion.retry and conclusion.outcome is Outcome.INFRASTRUCTURE and attempt <= retries
