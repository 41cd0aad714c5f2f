"""No batch job: the supervisor as a process on this machine, and --local's pretend nodes."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from slurm_launch.backends.base import JobPhase, JobStatus, LaunchRequest, spawn
from slurm_launch.core.clock import Deadline, parse_slurm_time
from slurm_launch.core.environment import PRETEND_HOSTS, PRETEND_RANK, outside_job
from slurm_launch.core.processes import birth
from slurm_launch.core.run_options import RoleOptions, RunOptions
from slurm_launch.rundir.paths import AttemptDir
from slurm_launch.rundir.spec import JobRef, block_layout

# As variables, not flags, so that another MPI's mpiexec can ignore them.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def process_ref(pid: int) -> JobRef:
    return JobRef(str(pid), host=os.uname().nodename, born=birth(pid))


class ProcessBackend:
    """For --local and --in-allocation."""

    def submit(self, attempt: AttemptDir, exclude: Sequence[str]) -> JobRef:
        run = attempt.run
        argv = ["/bin/bash", str(run.launch_script), *attempt.supervisor_arguments]
        self._process = spawn(argv, os.environ, attempt.log)
        return process_ref(self._process.pid)

    def find(self, attempt: AttemptDir) -> JobRef | None:
        return attempt.job()

    def status(self, job: JobRef) -> JobStatus:
        if job.host != os.uname().nodename:
            return JobStatus(JobPhase.UNKNOWN, reason=f"its supervisor is a process on {job.host}")
        alive = job.born and birth(int(job.id)) == job.born
        return JobStatus(JobPhase.RUNNING, "RUNNING") if alive else JobStatus(JobPhase.ENDED)

    def cancel(self, job: JobRef) -> bool:
        """The last resort: a supervisor obeys the cancel marker, and its ranks end when it does."""
        phase = self.status(job).phase
        if phase is JobPhase.RUNNING:
            with suppress(ProcessLookupError):
                os.kill(int(job.id), signal.SIGKILL)
        return phase is not JobPhase.UNKNOWN

    def dead_nodes(self, job: JobRef, nodes: Sequence[str]) -> tuple[str, ...]:
        return ()


class LocalAllocation:
    """Pretend nodes on this machine."""

    listen_on = "127.0.0.1"
    names: tuple[str, ...] = (listen_on,)
    one_machine = True
    cpus_per_task = 0
    most_steps = most_steps_on_node = 0
    gpus_per_task = False

    def __init__(self, options: RunOptions) -> None:
        self.job = JobRef("local")
        self.counted_gpus: Mapping[str, int] = {}
        self._layout = tuple(f"node{position + 1}" for position in block_layout(options))
        self.nodes = tuple(dict.fromkeys(self._layout))
        limit = parse_slurm_time(options.time) if options.time else None
        self._limit = Deadline(limit) if limit else None
        # An MPI from a wheel is beside this Python, even if its environment is not activated.
        self._mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")

    def address_of(self, node: str) -> str:
        return self.listen_on

    def layout(self, options: RoleOptions) -> tuple[str, ...]:
        return self._layout

    def start(self, request: LaunchRequest) -> list[subprocess.Popen[bytes]]:
        hosts = request.hosts or self._layout
        env = {**outside_job(os.environ), PRETEND_HOSTS: ",".join(hosts)}
        if not (self._mpiexec and request.options and request.options.mpi != "none"):
            return [spawn(request.argv, {**env, PRETEND_RANK: str(rank)}, request.log) for rank in range(len(hosts))]
        if max(len(hosts), len(self._layout)) > len(os.sched_getaffinity(0)):
            env.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
        # Called by its whole path, Open MPI's would put its own directory first on the tests' PATH.
        return [spawn(["mpiexec", "-n", str(len(hosts)), *request.argv], _OPEN_MPI | env, request.log, self._mpiexec)]

    def status(self) -> JobStatus:
        return JobStatus(JobPhase.RUNNING, "RUNNING", time_left=self._limit.left if self._limit else None)

    def mpi_advice(self, options: RoleOptions) -> str:
        if options.mpi == "none":
            return "--mpi=none starts plain processes. Leave it out, for --mpi=pmix."
        found = f"{self._mpiexec} belongs to another MPI" if self._mpiexec else "there is no mpiexec"
        return f"With --local, --mpi is left to mpiexec, and {found}. Put that of the tests' MPI on PATH."
