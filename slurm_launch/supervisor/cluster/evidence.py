"""Gather all that the ranks and the cluster have to show for an incident."""

import re

from slurm_launch.core.files import tail
from slurm_launch.core.processes import KILLED_CODES
from slurm_launch.supervisor.attempt import Attempt
from slurm_launch.supervisor.cluster.watcher import ClusterWatcher
from slurm_launch.supervisor.diagnosis.blame import ClusterState, StepEnd, external_kill
from slurm_launch.supervisor.diagnosis.diagnosis import Diagnosis, Evidence, ranks_that_aborted
from slurm_launch.supervisor.diagnosis.incident import Cause, Incident
from slurm_launch.supervisor.steps.step import Step
from slurm_launch.supervisor.tasks import in_thread

_SRUN_TIMEOUT = 10.0
_OUT_OF_MEMORY = re.compile(r"oom[-_]kill|Out Of Memory")


async def evidence_of(step: Step, thorough: bool) -> Evidence:
    snapshots = await step.dump(thorough)
    out_of_memory = any(exited.out_of_memory for exited in step.ends.exits.values())
    codes = {rank: exited.code for rank, exited in step.ends.exits.items()}
    return Evidence(step.hosts, step.command_ranks, snapshots, codes, out_of_memory)


async def examine(
    attempt: Attempt, watcher: ClusterWatcher, step: Step, incident: Incident, since: float
) -> tuple[Diagnosis, ClusterState]:
    """`since`: when the work began that the incident has ended."""
    evidence = await evidence_of(step, thorough=incident.cause in (Cause.TIMEOUT, Cause.GRACE_EXPIRED))
    silent = [rank for rank in step.links if rank not in evidence.snapshots]
    killed = incident.cause is Cause.CONNECTION_LOST or incident.code in KILLED_CODES
    cluster = await watcher.inspect(bool(silent or step.signalled or killed), since, step.name, silent)
    snapshots = {**evidence.snapshots, **watcher.agents.take_crash_snapshots(step)}
    aborted, out_of_memory = bool(ranks_that_aborted(snapshots)), evidence.out_of_memory
    if incident.cause is Cause.CONNECTION_LOST and not aborted and not cluster.dead:
        # After MPI_Abort, srun exits with the abort's code. After a signal from outside, with that signal's.
        await attempt.clock.until(lambda: step.launcher_status() is not None, step.changes, _SRUN_TIMEOUT)
        if _OUT_OF_MEMORY.search(await in_thread(tail, attempt.run.step_log(step.name))):
            out_of_memory = True
    end = StepEnd(
        step=step.name,
        launcher_status=step.launcher_status(),
        rank_killed=killed,
        aborted=aborted,
        out_of_memory=out_of_memory,
        first_lost=step.name_of(next(iter(step.ends.lost))) if step.ends.lost else "",
        first_signalled=step.signalled,
    )
    evidence = evidence._replace(snapshots=snapshots, out_of_memory=out_of_memory, external_kill=external_kill(end))
    return Diagnosis(incident, evidence), cluster
