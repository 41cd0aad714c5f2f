"""Has a test become slower than it was? A search for one step up in the logarithm of its durations."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

_LEAST_TRIES = 3  # On each side of the step.
_LEAST_RATIO = 1.25
_LEAST_SECONDS = 0.25
_LEAST_NOISE = 0.03  # Durations that happen to be equal are no proof that a test is that steady.
_SHORTEST = 0.01


class Slowdown(NamedTuple):
    """A step up that has lasted until now."""

    position: int  # Of the first slow try.
    before: float  # The median, in seconds.
    after: float


class _Steps:
    """Student's t for a step at any position, from running sums."""

    def __init__(self, seconds: Sequence[float]) -> None:
        logs = [math.log(duration + _SHORTEST) for duration in seconds]
        self._count = len(logs)
        self._sums = [0.0, *accumulate(logs)]
        self._squares = sum(log * log for log in logs)

    def score(self, position: int) -> float:
        early, late = position, self._count - position
        before = self._sums[position] / early
        after = (self._sums[-1] - self._sums[position]) / late
        variance = (self._squares - early * before**2 - late * after**2) / (self._count - 2)
        return (after - before) / math.sqrt(max(variance, _LEAST_NOISE**2) * (1 / early + 1 / late))


def find_slowdown(seconds: Sequence[float]) -> Slowdown | None:
    count = len(seconds)
    if count < 2 * _LEAST_TRIES:
        return None
    now = median(seconds[-_LEAST_TRIES:])
    if now < _LEAST_SECONDS:
        return None
    steps = _Steps(seconds)
    position = max(range(_LEAST_TRIES, count - _LEAST_TRIES + 1), key=steps.score)
    # High enough for the best of many positions, and higher with few tries, whose spread is only a guess.
    if steps.score(position) < 4 + 20 / (count - 2):
        return None
    before, after = median(seconds[:position]), median(seconds[position:])
    if after < max(_LEAST_RATIO * before, before + _LEAST_SECONDS) or now < math.sqrt(before * after):
        return None
    return Slowdown(position, before, after)
