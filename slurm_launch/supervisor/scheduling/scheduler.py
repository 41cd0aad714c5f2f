"""Each world's state, and which worlds to start on which slots."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from slurm_launch.supervisor.scheduling.layout import Layout, Place, WorldKind
from slurm_launch.supervisor.scheduling.slots import SlotTable, WorldId

STEPS_A_SECOND = 32  # No more are launched, since a site's controller dislikes a storm of them.


class WorldState(Enum):
    """How far a world has got."""

    SPARE = auto()  # Started in case it is needed. It claims no slots, and runs none of the user's code.
    STARTING = auto()
    COLLECTING = auto()
    WAITING = auto()  # For its slots.
    RUNNING = auto()
    DRAINING = auto()  # It takes no more tests, and its processes may still be there.
    GONE = auto()


# Any world may also drain. A script's next pytest session takes its world back to COLLECTING.
_TRANSITIONS = {
    WorldState.SPARE: {WorldState.STARTING},
    WorldState.STARTING: {WorldState.COLLECTING},
    WorldState.COLLECTING: {WorldState.WAITING},
    WorldState.WAITING: {WorldState.RUNNING, WorldState.COLLECTING},
    WorldState.RUNNING: {WorldState.COLLECTING},
    WorldState.DRAINING: {WorldState.COLLECTING, WorldState.GONE},
}


class Demand(NamedTuple):
    """The work that waits for one kind of world."""

    tests: int
    fresh: int  # Of those, how many need a world that has run nothing.
    parallelism: int  # How many could run at once.
    seconds: float | None  # For all of them. None if there is nothing to go by.


class WorldLimits(NamedTuple):
    """0 is no limit."""

    at_work: int  # --worlds
    steps: int = 0  # The site's limits, which count worlds that start or end too.
    steps_on_node: int = 0


class LaunchRateLimiter:
    """Spaces the launches of steps. A second's worth may go at once."""

    def __init__(self) -> None:
        self._next = float("-inf")

    def wait_before_launch(self, now: float) -> float:
        self._next = max(self._next, now - 1) + 1 / STEPS_A_SECOND
        return max(0.0, self._next - now)


class Scheduler:
    """Owns the worlds' states and the slot table. The dispatcher calls it; one world at a time is just a limit of 1."""

    def __init__(self, layout: Layout, limits: WorldLimits) -> None:
        self.layout = layout
        self.one_at_a_time = limits.at_work == 1
        self._limits = limits._replace(at_work=limits.at_work or len(layout))
        self.slots = SlotTable(layout, self._limits.at_work)
        self._states: dict[WorldId, WorldState] = {}  # Of all that are not gone.
        self._numbers = itertools.count()
        self._launched_at: dict[WorldId, float] = {}  # Until it has first collected.
        self._start_cost: float | None = None  # The quickest start so far, in seconds.
        # Indexes into the states, by kind, so that no decision looks at every world.
        self._takers: defaultdict[WorldKind, set[WorldId]] = defaultdict(set)  # They will take more tests.
        self._unused: defaultdict[WorldKind, set[WorldId]] = defaultdict(set)  # Of those, the ones that have had none.
        self._to_offer: defaultdict[WorldKind, set[WorldId]] = defaultdict(set)  # Used, and their slots not offered.
        self._expected_through: dict[WorldKind, float] = {}  # A test that is slower than its forecast makes it wrong.

    def state_of(self, world: WorldId) -> WorldState:
        return self._states.get(world, WorldState.GONE)

    def in_state(self, *states: WorldState) -> list[WorldId]:
        return [world for world, state in self._states.items() if state in states]

    def takers(self, kind: WorldKind) -> int:
        return len(self._takers[kind])

    def move(self, world: WorldId, state: WorldState, now: float) -> None:
        """The only place where a world's state changes."""
        before = self._states[world]
        if state is before:
            return
        assert state is WorldState.DRAINING or state in _TRANSITIONS[before], (before, state)
        self._states[world] = state
        match state:
            case WorldState.STARTING:
                self.slots.claim(world)
                self._takers[world.kind].add(world)
                self._unused[world.kind].add(world)
            case WorldState.COLLECTING if before is WorldState.DRAINING and not world.kind.isolated:
                self._takers[world.kind].add(world)
            case WorldState.WAITING:
                if (launched := self._launched_at.pop(world, None)) is not None:
                    self._start_cost = min(self._start_cost or float("inf"), now - launched)
                if self.slots.holds(world):
                    self.move(world, WorldState.RUNNING, now)
            case WorldState.DRAINING:
                for index in (self._takers, self._unused, self._to_offer):
                    index[world.kind].discard(world)
                self.slots.offer(world, done=True)
            case WorldState.GONE:
                del self._states[world]
                self.release(world, now)

    def release(self, world: WorldId, now: float) -> None:
        """Call this once nothing of a world's tests runs any more, which may be before it is gone."""
        for successor in self.slots.release(world, now):
            if self._states[successor] is WorldState.WAITING:
                self.move(successor, WorldState.RUNNING, now)

    def on_test_given(self, world: WorldId) -> None:
        kind = world.kind
        if world in self._unused[kind]:
            self._unused[kind].remove(world)
            if kind.isolated:
                self._takers[kind].remove(world)
            if not kind.alone or kind.wide:  # Even a next world's imports would be a neighbour.
                self._to_offer[kind].add(world)

    def guess(self, kind: WorldKind, most: int, now: float) -> list[WorldId]:
        """Start worlds for tests that are not known yet."""
        worlds: list[WorldId] = []
        while (
            len(worlds) < most
            and self._has_room()
            and (place := self.layout.place(kind, self._usable(self.slots.free)))
        ):
            worlds.append(self._start(kind, place, now))
        return worlds

    def worlds_to_start(self, demands: Mapping[WorldKind, Demand], now: float) -> list[WorldId]:
        """`demands` has each kind that has work, in the suite's order. A spare that is put to use is not returned."""
        for kind, worlds in self._to_offer.items():
            if worlds and (kind.isolated or self._is_near_its_end(kind, demands.get(kind))):
                while worlds:
                    self.slots.offer(worlds.pop(), done=False)
        self._expected_through = {kind: end for kind, end in self._expected_through.items() if kind in demands}
        if not (self.slots.free or self.slots.soon_free):
            return []
        started = []
        for kind in self._by_priority(demands):
            while self._needs_another_world(kind, demands[kind], now):
                if spare := self._usable_spare(kind):
                    self.move(spare, WorldState.STARTING, now)
                elif self._has_room() and (place := self._place_for(kind, demands[kind])):
                    started.append(self._start(kind, place, now))
                else:
                    break
        return started

    def spares_to_start(self, demands: Mapping[WorldKind, Demand], early: bool = False) -> list[WorldId]:
        """One for each world at work that has tests left, and with one world at a time, one for the next kind.

        `early`: also for a world that is still collecting.
        """
        if self._limits.steps or self._limits.steps_on_node:
            return []
        at_work = self.in_state(WorldState.RUNNING)
        if early:
            several_left = {kind for kind, demand in demands.items() if demand.tests > 1}
            at_work += [world for world in self.in_state(WorldState.COLLECTING) if world.kind in several_left]
        wanted = [(world.kind, world.place) for world in at_work if world.kind in demands and not world.kind.alone]
        if self.one_at_a_time and at_work:
            following = next((kind for kind in self._by_priority(demands) if not self._takers[kind]), None)
            if following and (place := self.layout.place(following, range(len(self.layout)))):
                wanted.append((following, place))
        present = {(world.kind, world.place) for world in self.in_state(WorldState.SPARE, WorldState.STARTING)}
        return [self._add(kind, place) for kind, place in dict.fromkeys(wanted) if (kind, place) not in present]

    def _by_priority(self, demands: Mapping[WorldKind, Demand]) -> list[WorldKind]:
        """Large tests first, so that small ones fill the gaps. With one world there are no gaps."""
        kinds = sorted(demands, key=lambda kind: kind.isolated)
        if not self.one_at_a_time:
            kinds.sort(key=self._slots_taken_by, reverse=True)
        return kinds

    def _slots_taken_by(self, kind: WorldKind) -> float:
        shape, layout = kind.shape, self.layout
        slots = shape.ranks * max(shape.slots, shape.gpus * layout.most_slots / (layout.most_gpus or 1))
        return max(slots, layout.most_slots) if kind.alone else slots

    def _seconds_left(self, kind: WorldKind, demand: Demand) -> float | None:
        return None if demand.seconds is None else demand.seconds / max(1, self.takers(kind))

    def _is_near_its_end(self, kind: WorldKind, demand: Demand | None) -> bool:
        """Whether the worlds that are to follow must start now, to be up in time."""
        if not demand:
            return True
        if self.one_at_a_time:  # Start no other kind early: a replacement for this world would queue behind it.
            return False
        left = self._seconds_left(kind, demand)
        if demand.tests <= self.takers(kind):
            return True
        return left is not None and left <= 2 * (self._start_cost or 0) + len(self.layout) / STEPS_A_SECOND

    def _needs_another_world(self, kind: WorldKind, demand: Demand, now: float) -> bool:
        takers, unused = self.takers(kind), len(self._unused[kind])
        if self.slots.staying >= self._limits.at_work:
            return False
        if not takers or demand.fresh > unused:
            return True
        # A world that runs a test with a lock will be there to take the next with that lock.
        available = unused + min(len(self.slots.locks), takers - unused)
        if takers >= self._limits.at_work or demand.parallelism <= available:
            return False
        # A start is the cost to avoid: the worlds at hand may be through before another is up.
        left, cost = self._seconds_left(kind, demand), self._start_cost or 0
        if left is None or left > cost:
            return True
        return not unused and now > self._expected_through.setdefault(kind, now + cost)

    def _usable_spare(self, kind: WorldKind) -> WorldId | None:
        available = self.slots.free | self.slots.soon_free if self.one_at_a_time else self.slots.free
        spares = self.in_state(WorldState.SPARE) if available else []
        return next((spare for spare in spares if spare.kind == kind and available.issuperset(spare.place.held)), None)

    def _place_for(self, kind: WorldKind, demand: Demand) -> Place | None:
        free, soon_free = self._usable(self.slots.free), self._usable(self.slots.soon_free)
        if place := self.layout.place(kind, free):
            return place
        if demand.fresh <= len(self._unused[kind]):  # It would only wait for a world that takes the same tests.
            if self.takers(kind) and self._is_near_its_end(kind, demand):
                return None
            soon_free = {slot for slot in soon_free if self.slots.last_claim(slot).kind != kind}
        # Slots that are free now are left to smaller tests, if that can be.
        return self.layout.place(kind, soon_free) or self.layout.place(kind, soon_free | free)

    def _has_room(self) -> bool:
        within_steps = not self._limits.steps or len(self._states) < self._limits.steps
        return within_steps and self.slots.staying < self._limits.at_work

    def _usable(self, slots: set[int]) -> set[int]:
        """Those on nodes that can take another step."""
        if not self._limits.steps_on_node:
            return slots
        hosts = self.layout.hosts
        steps = Counter(node for world in self._states for node in {hosts[own[0]] for own in world.place.ranks})
        return {slot for slot in slots if steps[hosts[slot]] < self._limits.steps_on_node}

    def _start(self, kind: WorldKind, place: Place, now: float) -> WorldId:
        world = self._add(kind, place)
        self._launched_at[world] = now
        self.move(world, WorldState.STARTING, now)
        return world

    def _add(self, kind: WorldKind, place: Place) -> WorldId:
        narrow = kind.is_confined(not self.one_at_a_time) and self.layout.is_narrow(kind, place)
        world = WorldId(next(self._numbers), kind, place, self._worker_number(place), narrow)
        self._states[world] = WorldState.SPARE
        return world

    def _worker_number(self, place: Place) -> int:
        """Worlds that have a slot in common never run tests at once, so they may have the same number."""
        held = set(place.held)
        beside = {
            slot for machine in {self.layout.machines[own] for own in held} for slot in self.layout.slots_on[machine]
        }
        taken = {
            other.worker
            for other in self._states
            if not beside.isdisjoint(other.place.held) and held.isdisjoint(other.place.held)
        }
        return next(number for number in itertools.count() if number not in taken)
