"""Gather what the ranks have to show for an incident."""

import signal

from slurm_launch.core.wire import line
from slurm_launch.job.crew import Crew
from slurm_launch.job.incident import Incident, Inquest
from slurm_launch.job.messages import Remains
from slurm_launch.job.runtime import Runtime
from slurm_launch.job.watchdog import Watchdog

FROM_OUTSIDE = (-signal.SIGTERM, -signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGKILL)
_DUMP_PATIENCE = 2.0


def dump(runtime: Runtime, crew: Crew) -> dict[int, Remains]:
    crew.tell_all(line("Dump"))
    with runtime.unguarded():
        runtime.wait(lambda: len(crew.remains.keys() | crew.lost) == len(crew.hosts), _DUMP_PATIENCE)
    return dict(crew.remains)


def hold_inquest(runtime: Runtime, watchdog: Watchdog, crew: Crew, incident: Incident) -> Inquest:
    """Raises Halt if the cluster or a service is at fault."""
    remains = dump(runtime, crew)
    silent = {rank: str(runtime.run.rank_log(crew.step, rank)) for rank in crew.peers if rank not in remains}
    suspicious = bool(silent or crew.signalled) or incident.code in FROM_OUTSIDE
    remains |= watchdog.clear_the_cluster(suspicious, silent)
    runtime.turn(0)  # A service that has died is the better explanation.
    return Inquest(incident, remains, crew.hosts, crew.testers)
