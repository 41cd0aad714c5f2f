"""Durations as users write them, and deadlines on the monotonic clock."""

import re
import time
from collections.abc import Callable

LONGEST = 3650 * 86400
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_duration(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([dhms]?)", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a duration; write 90, 90s, 15m or 2h")
    seconds = float(match[1]) * _UNITS[match[2] or "s"]
    if seconds > LONGEST:
        raise ValueError(f"{text!r} is longer than ten years")
    return seconds


def format_duration(seconds: float) -> str:
    for unit in "dhm":
        if seconds >= _UNITS[unit] and seconds % _UNITS[unit] == 0:
            return f"{int(seconds) // _UNITS[unit]}{unit}"
    if seconds >= 120:
        return f"{int(seconds) // 60}m{int(seconds) % 60:02}s"
    return f"{round(seconds, 1):g}s"


def parse_slurm_time(text: str) -> float | None:
    """Seconds in a Slurm time limit, or None for no limit. `90` is minutes, but `1:30` is 90 s."""
    if text.upper() in ("UNLIMITED", "INFINITE", "NOT_SET"):
        return None
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)
    if not match:
        raise ValueError(f"{text!r} is not a Slurm time; write MINUTES, MM:SS, HH:MM:SS or DAYS-HH:MM:SS")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


class Stopwatch:
    """Measures the time since it was made."""

    def __init__(self) -> None:
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start


class Deadline(Stopwatch):
    """A time limit that runs from when it was made."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._end = self._start + seconds

    @property
    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end


def wait_until(condition: Callable[[], object], seconds: float, interval: float = 0.02) -> bool:
    deadline = Deadline(seconds)
    while not condition():
        if deadline.passed:
            return False
        time.sleep(interval)
    return True
