"""With no batch job, the supervisor can be a fork of the client, which has most of its imports done."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from slurm_launch import report
from slurm_launch.backends.local import process_ref
from slurm_launch.cli import leave, main
from slurm_launch.cli.internal import import_supervisor
from slurm_launch.core.processes import redirect
from slurm_launch.rundir.paths import AttemptDir


@contextmanager
def supervisor_on_standby(attempt: AttemptDir) -> Iterator[Callable[[], None]]:
    """Fork a supervisor, which finishes its imports while the client stages.

    Yields the function that starts it. If that is never called, the fork exits.
    """
    waiting, go = os.pipe()
    pid = os.fork()
    if not pid:
        os.close(go)
        _stand_by(attempt, waiting)
    os.close(waiting)

    def start() -> None:
        attempt.bind(process_ref(pid))
        with suppress(BrokenPipeError):  # Following the job will find that it has ended.
            os.write(go, b"\n")

    try:
        yield start
    finally:
        os.close(go)


def _stand_by(attempt: AttemptDir, waiting: int) -> NoReturn:
    try:
        os.setsid()
        os.dup2(waiting, 0)
        # A run that is detached must hold none of the pipes or locks of the client's caller.
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        _import_ahead()
        if os.read(0, 1):
            redirect(os.open(attempt.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
            # The report's modules are imported at the end, and by then the installation may have changed.
            report.__path__ = [f"{attempt.run.launcher}/slurm_launch/report"]
            leave(main(attempt.supervisor_arguments))
    finally:
        os._exit(1)


def _import_ahead() -> None:
    # The project's own html.py or resource.py must not stand in for Python's.
    projects = {sys.path[0], *map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))}
    sys.path.sort(key=projects.__contains__)
    with suppress(Exception):  # An import error recurs in `main`, when output goes to the job's log.
        import_supervisor()
