"""Why a step cannot go on."""

from enum import Enum, auto
from typing import NamedTuple

from slurm_launch.supervisor.worlds.try_reports import TryReports


class Stage(Enum):
    """Where the ranks were. Each value completes a sentence."""

    STARTING = "before pytest reported"
    COLLECTING = "in import, MPI_Init or collection"
    TESTING = "in the test"
    BETWEEN_TESTS = "between two tests, in the teardown of a fixture or while it waited"
    FINISHING = "after the last test, in MPI_Finalize or other cleanup"


class Cause(Enum):
    """What happened."""

    EXITED = auto()  # A rank's command has ended.
    CONNECTION_LOST = auto()  # A rank's parent has gone, so there is no exit status.
    PYTEST_VANISHED = auto()  # pytest is gone, and the script around it has started another.
    TIMEOUT = auto()
    GRACE_EXPIRED = auto()  # A rank has failed, and the others stayed for longer than --failure-grace.
    INTERRUPTED = auto()  # pytest has stopped by itself.
    SESSION_FAILED = auto()  # pytest's exit status is one that no test explains.
    ATTEMPT_ENDING = auto()  # For a reason from outside this step.


class Incident(NamedTuple):
    """What the supervisor knows at the moment when a step cannot go on."""

    cause: Cause
    stage: Stage
    rank: int | None = None
    code: int = 0
    limit: float = 0.0
    text: str = ""
    test: TryReports | None = None
    duration: float = 0.0
    finished_ranks: frozenset[int] = frozenset()  # Those that had done their part of this stage.
    uncollectable: bool = False  # There were errors in collection.
