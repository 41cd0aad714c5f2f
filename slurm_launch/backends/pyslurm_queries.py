"""Job queries and cancelling through pyslurm, where it is installed and matches the cluster."""

import importlib.util
import re
from datetime import datetime
from typing import Any

from slurm_launch.backends.base import JobStatus, Phase
from slurm_launch.backends.slurm_commands import CommandQueries, call, phase_of
from slurm_launch.core.spec import JobRef

_TIMEOUT = 5.0


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def _version() -> str:
    import pyslurm

    return str(pyslurm.__version__)


def _status(job_id: str) -> JobStatus:
    import pyslurm

    try:
        job = pyslurm.Job.load(int(job_id))
    except pyslurm.RPCError as error:
        if "Invalid job id" in str(error):
            return JobStatus(Phase.ENDED)
        return JobStatus(Phase.UNKNOWN, reason=str(error))
    return JobStatus(
        phase_of(job.state),
        job.state,
        "" if job.state_reason in (None, "None") else job.state_reason,
        bool(job.preempt_time),
        start=datetime.fromtimestamp(job.start_time).isoformat() if job.start_time else "",
        nodes=job.allocated_nodes or "",
    )


def _cancel(job_id: str) -> bool:
    import pyslurm

    pyslurm.Job(int(job_id)).cancel()
    return True


class PyslurmQueries(CommandQueries):
    """libslurm holds the GIL while it waits, and exits on a bad slurm.conf, so it gets a process.

    After any fault of that process, Slurm's commands take over.
    """

    def __init__(self) -> None:
        import multiprocessing

        self._pool = multiprocessing.get_context("fork").Pool(1, _ignore_ctrl_c)
        self.in_use = True
        ours = self._ask(_version)
        if not ours or _release(ours) != _release(call(["sbatch", "--version"]).stdout):
            self._retire()

    def _retire(self) -> None:
        self.in_use = False
        self._pool.terminate()

    def _ask(self, function: Any, *arguments: str) -> Any:
        try:
            return self._pool.apply_async(function, arguments).get(_TIMEOUT) if self.in_use else None
        except Exception:
            self._retire()
            return None

    def status(self, job: JobRef) -> JobStatus:
        # pyslurm speaks only to the local cluster.
        return (not job.cluster and self._ask(_status, job.id)) or super().status(job)

    def cancel(self, job: JobRef) -> bool:
        return (not job.cluster and self._ask(_cancel, job.id)) or super().cancel(job)


def _ignore_ctrl_c() -> None:
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def best_queries() -> CommandQueries:
    return PyslurmQueries() if importlib.util.find_spec("pyslurm") else CommandQueries()
