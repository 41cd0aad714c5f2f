"""Why a step did not start, from srun's output and status: a controller that is away, the user, or the cluster."""

import re
from collections.abc import Callable

from slurm_launch.backends.slurm_commands import UNREACHABLE
from slurm_launch.core.logged_error import last_logged_error
from slurm_launch.core.outcome import Fault, LaunchError, Outcome
from slurm_launch.rundir.paths import RunDir
from slurm_launch.supervisor.diagnosis.incident import KILLED_CODES
from slurm_launch.supervisor.steps.step import Purpose, Step

CONTROLLER_TIMEOUT = 900.0
_REGISTRATION_TIMEOUT = 120.0
_MAX_KILLED_STARTS = 2
_TASK_FAILED = re.compile(r"Exited with exit code \d+")
_TASK_KILLED = re.compile(r": tasks? [\d,-]+: (Killed|Terminated)")
TASK_ENDED = re.compile(r"error: \S+: tasks? [\d,-]+: ")


class StartFailures:
    """Classifies failed starts. What has started before cannot be a mistake of the user's, so it remembers that."""

    def __init__(self, run: RunDir, warn: Callable[[str], None], now: Callable[[], float]) -> None:
        self._run = run
        self._warn = warn
        self._now = now
        self._give_up_at: float | None = None  # Set while the controller is away.
        self._recovered_by: float | None = None
        self._started: set[tuple[Purpose, str]] = set()
        self._killed_starts = 0

    def note_started(self, step: Step) -> None:
        self._started.add(_kind_of(step))
        self._give_up_at = self._recovered_by = None

    def is_transient(self, step: Step, srun_output: str) -> bool:
        """A controller that has just restarted refuses steps, with any excuse, until the nodes register."""
        now = self._now()
        if last_logged_error(srun_output) or "Step limit reached" in srun_output:
            return False
        if UNREACHABLE.search(srun_output):
            self._recovered_by = now + _REGISTRATION_TIMEOUT
        elif "Unable to create step" not in srun_output:
            return False
        elif self._recovered_by is None and _kind_of(step) in self._started:
            self._recovered_by = now + _REGISTRATION_TIMEOUT
        if self._recovered_by is None:
            return False
        if self._give_up_at is None:
            self._give_up_at = now + CONTROLLER_TIMEOUT
            self._warn("Slurm's controller does not answer, or refuses a step for now; trying again")
        return now < min(self._recovered_by, self._give_up_at)

    def was_killed(self, step: Step, srun_output: str) -> bool:
        """Whether to start the step again, because a signal from outside has ended it."""
        # srun kills the other tasks once one has failed by itself.
        task_killed = _TASK_KILLED.search(srun_output) and not _TASK_FAILED.search(srun_output)
        killed = step.launcher_status() in KILLED_CODES or step.signalled or task_killed
        if killed and self._killed_starts < _MAX_KILLED_STARTS:
            self._killed_starts += 1
            return True
        return False

    def error(self, step: Step, srun_output: str) -> LaunchError:
        if f"{self._run.launch_script.name}: No such file" in srun_output:
            text = f"the run directory {self._run.path} is not shared with every node\n{srun_output}"
            return LaunchError(Outcome.USAGE_ERROR, text, Fault.NOT_SHARED)
        error = last_logged_error(srun_output)
        if not error:
            # If every rank has connected, srun's arguments were right.
            outcome = Outcome.INFRASTRUCTURE if step.hosts else Outcome.USAGE_ERROR
            error = LaunchError(outcome, f"step {step.name} could not start")
        outcome = error.outcome
        if outcome is Outcome.USAGE_ERROR and (self._give_up_at is not None or _kind_of(step) in self._started):
            outcome = Outcome.INFRASTRUCTURE
        return LaunchError(outcome, f"{error}\n{srun_output}", error.fault)


def _kind_of(step: Step) -> tuple[Purpose, str]:
    """With the purpose, because a user's role may have the name of an internal step."""
    return step.request.purpose, step.request.role.name
