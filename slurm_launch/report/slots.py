"""The timeline of slots: which test each one ran, and when it ran none."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from slurm_launch.core.clock import format_duration
from slurm_launch.core.names import plural
from slurm_launch.core.outcome import Status
from slurm_launch.report.grid import COLOURS as STATUS_COLOURS
from slurm_launch.report.markup import Markup, box, label, legend, tag
from slurm_launch.report.timeline import IDLE, Axis, bars, outline
from slurm_launch.report.utilisation import Busy, WorldSpan
from slurm_launch.results.ledger import AttemptState, Ledger
from slurm_launch.rundir.events import Blame

MAX_ROWS = 64  # In a larger pool, a row stands for several slots.
MAX_BARS = 4000  # With more than these, sound tests are shown as shades.
_MAX_HEIGHT, _ROW, _LABEL_HEIGHT = 448, 22, 14
_COLUMNS, _SHADES = 180, 5
_UNBLAMED, _WAITING = "cut short or not counted", "idle, with a world up"
COLOURS = {
    **{status.value: STATUS_COLOURS[status.value] for status in Status if status is not Status.NOT_RUN},
    "flaky": STATUS_COLOURS["flaky"],
    _UNBLAMED: "#424a53",
    _WAITING: "#cfe0f5",
    "idle": IDLE,
}
_ALWAYS_DRAWN = ("failed", "error", "flaky", _UNBLAMED)


class _Rows:
    """Where each slot is drawn. A node's slots are together."""

    def __init__(self, pool: Sequence[str]) -> None:
        self._pool = pool
        first_slots = {host: position for position, host in enumerate(dict.fromkeys(pool))}
        in_order = sorted(range(len(pool)), key=lambda slot: first_slots[pool[slot]])
        self.per_row = -(-len(pool) // MAX_ROWS)
        self.slots = [in_order[first : first + self.per_row] for first in range(0, len(pool), self.per_row)]
        self._row_of = {slot: row for row, slots in enumerate(self.slots) for slot in slots}
        self.height = min(_ROW, _MAX_HEIGHT // len(self.slots))

    def shares(self, world: WorldSpan) -> Counter[int]:
        """How many of each row's slots a world has."""
        return Counter(self._row_of[slot] for slot in world.slots if slot in self._row_of)

    def blocks(self, world: WorldSpan) -> list[tuple[int, int]]:
        """The top and the height of each run of rows that a world is in."""
        blocks: list[tuple[int, int]] = []
        for top in (row * self.height for row in sorted(self.shares(world))):
            if blocks and sum(blocks[-1]) == top:
                blocks[-1] = (blocks[-1][0], blocks[-1][1] + self.height)
            else:
                blocks.append((top, self.height))
        return blocks

    def labels(self, axis: Axis) -> Iterator[Markup]:
        for row in range(0, len(self.slots), -(-_LABEL_HEIGHT // self.height)):
            slot = self.slots[row][0]
            y = row * self.height + max(self.height, _LABEL_HEIGHT) // 2 + 4
            yield label(axis.origin - 8, y, f"{self._pool[slot]} slot {slot}", "end")


def _kind(busy: Busy, ledger: Ledger) -> str:
    """A key of COLOURS. A try that failed is red, even if a later one passed."""
    if not busy.ended or busy.ended.blame not in (None, Blame.TEST) or busy.ended.judged.status is Status.NOT_RUN:
        return _UNBLAMED
    return "flaky" if ledger.is_flaky(busy.ended.judged) else busy.ended.judged.status.value


def _bar(axis: Axis, blocks: list[tuple[int, int]], start: float, end: float, least: float) -> Iterator[str]:
    """A pixel short each way, so that neighbours can be told apart."""
    width = max(least, (end - start) / axis.pixel - 1)
    return (outline(axis.x(start), top, width, height - 1) for top, height in blocks)


def _shades(axis: Axis, rows: _Rows, worlds: list[WorldSpan]) -> Iterator[Markup]:
    """Each cell is the darker, the more of its slots' time went into tests."""
    seconds = axis.seconds / _COLUMNS
    cells = [[0.0] * _COLUMNS for _ in rows.slots]
    for world in worlds:
        by_column: dict[int, float] = {}
        for busy in world.busy:
            for column in range(int(busy.start / seconds), min(_COLUMNS, int(busy.end / seconds) + 1)):
                overlap = min(busy.end, (column + 1) * seconds) - max(busy.start, column * seconds)
                by_column[column] = by_column.get(column, 0.0) + overlap
        for row, slots in rows.shares(world).items():
            for column, overlap in by_column.items():
                cells[row][column] += overlap / seconds * slots / len(rows.slots[row])
    outlines: dict[int, list[str]] = {}
    width = axis.width / _COLUMNS
    for row, shares in enumerate(cells):
        x = axis.origin
        for shade, run in groupby(round(min(1.0, share) * _SHADES) for share in shares):
            length = width * len(list(run))
            if shade:
                outlines.setdefault(shade, []).append(outline(x, row * rows.height, length, rows.height))
            x += length
    for shade, found in sorted(outlines.items()):
        share = shade / _SHADES
        tip = f"about {share:.0%} busy"
        yield bars(found, COLOURS["passed"], tip, fill_opacity=share, shape_rendering="crispEdges")


def slots_html(attempt: AttemptState, worlds: list[WorldSpan], ledger: Ledger, anchors: dict[str, str]) -> Markup:
    """`anchors` has the places of the tests whose evidence is on the page."""
    axis, rows = Axis(attempt), _Rows(attempt.slots)
    height = rows.height * len(rows.slots)
    blocks = {world: rows.blocks(world) for world in worlds}
    every_test = rows.per_row == 1 and sum(len(blocks[world]) * (1 + len(world.busy)) for world in worlds) <= MAX_BARS
    parts = [box(axis.origin, 0, axis.width, height, IDLE, "idle"), *rows.labels(axis)]
    kinds = {"idle"}
    if every_test:
        words = "Each row is a slot, and each bar a test."
        kinds.add(_WAITING)
        for world in worlds:
            lifetime = _bar(axis, blocks[world], world.start, world.end, 0.0)
            parts.append(bars(lifetime, COLOURS[_WAITING], f"step {world.step.step}"))
    else:
        words = f"Each row is {plural(rows.per_row, 'slot')}: the greener, the busier. Only failures have bars."
        parts += _shades(axis, rows, worlds)
    tests = [(_kind(busy, ledger), world, busy) for world in worlds for busy in world.busy]
    # What failed is drawn last, and never thinner than can be seen.
    drawn = [test for test in tests if test[0] in _ALWAYS_DRAWN]
    if every_test:
        drawn = [test for test in tests if test[0] not in _ALWAYS_DRAWN] + drawn
    bars_left = MAX_BARS if every_test else MAX_BARS // 2
    for kind, world, busy in drawn:
        bars_left -= len(blocks[world])
        if bars_left < 0:
            words += " There are too many to draw them all."
            break
        kinds.add(kind)
        where = f"step {world.step.step}, {plural(len(world.slots), 'slot')}"
        tip = f"{busy.test}: {kind}, {format_duration(busy.end - busy.start)} ({where})"
        least = 3.0 if kind in _ALWAYS_DRAWN else 0.5
        bar = bars(_bar(axis, blocks[world], busy.start, busy.end, least), COLOURS[kind], tip)
        parts.append(tag("a", bar, href=f"#{anchors[busy.test]}") if busy.test in anchors else bar)
    key = legend({kind: colour for kind, colour in COLOURS.items() if kind in kinds})
    return tag("div", tag("p", words), axis.chart(parts, height), key)
