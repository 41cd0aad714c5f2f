"""How much of the pool's time went into tests, and whether more worlds would have helped."""

from typing import NamedTuple

from slurm_launch.core.clock import format_duration
from slurm_launch.results.ledger import AttemptState, Ledger, Try
from slurm_launch.results.verdict import Verdict
from slurm_launch.rundir.events import NodePhase, StepBegan, StepPhase

# `--worlds auto` is suggested only if it would save both of these.
_WORTHWHILE_SECONDS = 5.0
_WORTHWHILE_SHARE = 0.2


class Busy(NamedTuple):
    """The time for which one try held its world."""

    test: str
    start: float
    end: float
    ended: Try | None  # None if the attempt ended first.


class WorldSpan:
    """One step of the judged role, on its attempt's clock."""

    def __init__(self, step: StepBegan, slots: tuple[int, ...], start: float, end: float) -> None:
        self.step = step
        self.slots = slots
        self.start = start
        self.end = end
        self.busy: list[Busy] = []  # In order, and never overlapping.

    @property
    def busy_seconds(self) -> float:
        return sum(busy.end - busy.start for busy in self.busy)

    def add(self, test: str, start: float, end: float, ended: Try | None) -> None:
        # With --no-lockstep, a test begins before the last one is judged.
        start = max(start, self.busy[-1].end if self.busy else self.start)
        self.busy.append(Busy(test, start, max(start, end), ended))


def _slots_of(step: StepBegan, pool: tuple[str, ...]) -> tuple[int, ...]:
    if step.slots:
        return step.slots
    if len(step.hosts) >= len(pool):
        return tuple(range(len(pool)))
    # An old journal does not say where a small step was, so give it the first slots of its nodes.
    free: dict[str, list[int]] = {}
    for slot, host in enumerate(pool):
        free.setdefault(host, []).append(slot)
    return tuple(free[host].pop(0) for host in step.hosts if free.get(host))


def worlds_of(start: AttemptState, judged_role: str) -> list[WorldSpan]:
    worlds: dict[str, WorldSpan] = {}
    for entry in start.timeline:
        match event := entry.event:
            case StepBegan() if event.role == judged_role:
                worlds[event.step] = WorldSpan(event, _slots_of(event, start.slots), entry.at, start.seconds)
            case NodePhase(step, _, StepPhase.ENDED) if step in worlds:
                worlds[step].end = entry.at
    for ended in start.tries:
        # A collection error has a step, but no rank ran it as a test.
        if (world := worlds.get(ended.judged.step)) and (ended.judged.ranks or ended.end > ended.start):
            world.add(ended.judged.test, ended.start, min(ended.end, start.seconds), ended)
    for test, opened in start.open_tries.items():
        # Old journals name no step here, and have one at a time.
        earlier = [world for world in worlds.values() if world.start <= opened.start]
        if earlier:
            world = worlds.get(opened.step, earlier[-1])
            world.add(test, opened.start, world.end, None)
    return list(worlds.values())


class _Pool(NamedTuple):
    """One attempt's slots, and what ran on them."""

    ledger: Ledger
    start: AttemptState
    worlds: list[WorldSpan]


def _pools(verdict: Verdict) -> list[_Pool]:
    return [
        _Pool(ledger, start, worlds_of(start, ledger.info.judged_role))
        for ledger in verdict.ledgers
        if ledger.info.judges_pytest
        for start in ledger.attempts.values()
    ]


def _share_in_tests(pools: list[_Pool]) -> float | None:
    held = sum(pool.start.seconds * len(pool.start.slots) for pool in pools)
    used = sum(world.busy_seconds * len(world.slots) for pool in pools for world in pool.worlds)
    return round(min(1.0, used / held), 3) if held else None


def utilisation_of(verdict: Verdict) -> float | None:
    """From 0 to 1. None if the run is judged by exit code, or no rank ever started."""
    return _share_in_tests(_pools(verdict))


def seconds_saved_side_by_side(start: AttemptState, worlds: list[WorldSpan]) -> float:
    """A careful guess at what `--worlds auto` would take off an attempt that had one world at a time."""
    pool = len(start.slots)
    small = [world for world in worlds if world.busy and 0 < 2 * len(world.slots) <= pool]
    if not small:
        return 0.0
    one_by_one = sum(world.busy_seconds for world in small)
    # Only worlds of one size are counted on to share the pool: mixing sizes could only do better.
    packed = sum(world.busy_seconds / (pool // len(world.slots)) for world in small)
    longest = max(busy.end - busy.start for world in small for busy in world.busy)
    quickest_start = min(world.busy[0].start - world.start for world in small)
    return one_by_one - max(packed, longest) - quickest_start


def utilisation_text(verdict: Verdict) -> str:
    """A line for the summary, or nothing if no test ran."""
    pools = _pools(verdict)
    share = _share_in_tests(pools)
    if share is None or not any(result.judged.ranks for result in verdict.results):
        return ""
    text = f"utilisation: {share:.0%} of the slots' time was spent in tests"
    saved = sum(
        seconds_saved_side_by_side(pool.start, pool.worlds) for pool in pools if not pool.ledger.info.side_by_side
    )
    if saved >= max(_WORTHWHILE_SECONDS, _WORTHWHILE_SHARE * verdict.seconds):
        about = format_duration(round(saved))
        text += f"\n--worlds auto would run the small tests side by side, and save about {about}"
    return text
