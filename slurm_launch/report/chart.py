"""What the timelines share: one axis of time, and bars that cost few bytes."""

from collections.abc import Iterable

from slurm_launch.core.clock import format_duration
from slurm_launch.report.markup import Markup, label, tag
from slurm_launch.results.ledger import AttemptState

LEFT, RIGHT = 150, 1060  # Of the bars. Labels go to their left.
IDLE = "#eaeef2"
_QUEUE_WIDTH = 130
_TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)
Interval = tuple[float, float]


class Axis:
    """Turns an attempt's seconds into pixels."""

    def __init__(self, attempt: AttemptState) -> None:
        self.seconds = max(attempt.seconds, 0.001)
        self.queued = attempt.queued or 0.0
        # Hours in the queue would squeeze all else out of sight, so its width has a limit.
        self.queue_width = min(_QUEUE_WIDTH, (RIGHT - LEFT) * self.queued / (self.queued + self.seconds))
        self.origin = LEFT + self.queue_width
        self.width = RIGHT - self.origin
        self.pixel = self.seconds / self.width  # In seconds.

    def x(self, moment: float) -> float:
        return self.origin + moment / self.pixel

    def chart(self, parts: Iterable[Markup], height: float) -> Markup:
        """The parts, with the times below them."""
        interval = next((tick for tick in _TICKS if self.seconds / tick <= 10), self.seconds / 10)
        labels = []
        for number in range(int(self.seconds / interval) + 1):
            x = self.x(number * interval)
            anchor = "middle" if x < RIGHT - 25 else "end"
            labels.append(label(x, height + 14, format_duration(number * interval), anchor, "#57606a"))
        view = f"0 0 {RIGHT} {height + 20}"
        return tag("svg", *parts, *labels, viewBox=view, width=RIGHT, role="img", class_="chart")


def joined(intervals: Iterable[Interval], gap: float = 0.0) -> list[Interval]:
    """In order, with those made one that overlap, or are at most `gap` apart."""
    result: list[Interval] = []
    for start, end in sorted(intervals):
        if result and start - result[-1][1] <= gap:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return result


def length(intervals: Iterable[Interval]) -> float:
    """Of the time that they cover."""
    return sum(end - start for start, end in joined(intervals))


def outline(x: float, y: float, width: float, height: float) -> str:
    """One rectangle of a path."""
    return f"M{round(x, 1):g} {round(y, 1):g}h{round(width, 1):g}v{round(height, 1):g}h{-round(width, 1):g}z"


def bars(outlines: Iterable[str], colour: str, tip: str, **attributes: object) -> Markup:
    return tag("path", tag("title", tip), d="".join(outlines), fill=colour, **attributes)
