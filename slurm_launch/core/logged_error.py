"""An error of a process that has no connection to report it on: one line of its log, with the error's kind as data."""

import re

from slurm_launch.core.outcome import Fault, LaunchError, Outcome

_OUTCOMES = {outcome.label: outcome for outcome in Outcome}
_FAULTS = {fault.value: fault for fault in Fault}


def log_line(error: LaunchError) -> str:
    return f"slurm-launch ({error.outcome.label}, {error.fault.value}): {error}"


def last_logged_error(log: str) -> LaunchError | None:
    """Its message is only the first line of what was logged."""
    for outcome, fault, text in reversed(re.findall(r"^slurm-launch \(([\w-]+), (\w+)\): (.*)", log, re.MULTILINE)):
        if outcome in _OUTCOMES and fault in _FAULTS:
            return LaunchError(_OUTCOMES[outcome], text, _FAULTS[fault])
    return None
