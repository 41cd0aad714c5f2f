"""Which worlds to start on which slots, and which test each gets next.

A world claims its slots when it is started, and runs tests only once all earlier claims on them have
ended. So the next world can start and import while the last one still works, and yet two tests never
share a slot, and no world waits for a later one.

A world's life, as the scheduler is told of it:

    worlds_to_start   it claims slots
    collected         it can take tests, once `has_slots`
    next_test, test_ended, ...
                      near the end of its tests, its slots are offered to a next world
    stop_assigning    it takes no more tests
    release_slots     the next claims on its slots get them
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from slurm_launch.supervisor.suite.queue import Queue
from slurm_launch.supervisor.suite.selection import Case

STEPS_A_SECOND = 32  # No more are launched, since a site's controller dislikes a storm of them.


class NoTest(Enum):
    """Why a world gets no test."""

    WAIT = auto()  # For its slots, or for a lock.
    FINISH = auto()  # None is left for it in this session.


class WorldKind(NamedTuple):
    """Tests of one kind can share a world."""

    size: int
    isolated: bool = False


class ScheduledWorld:
    """A world, as the scheduler knows it."""

    def __init__(self, kind: WorldKind, slots: tuple[int, ...], now: float) -> None:
        self.kind = kind
        self.slots = slots
        self.started_at = now
        self.session: int | None = None  # None until it has collected.
        self.has_slots = False  # All earlier claims on them have ended.
        self.used = False  # It has been given a test.
        self.running = 0  # How many tests it has now.
        self.module: str | None = None  # That of its last test.


class LaunchRateLimiter:
    """Spaces the launches of steps. A second's worth may go at once."""

    def __init__(self) -> None:
        self._next = float("-inf")

    def wait_before_launch(self, now: float) -> float:
        self._next = max(self._next, now - 1) + 1 / STEPS_A_SECOND
        return max(0.0, self._next - now)


class _Demand:
    """The waiting tests of one kind, and the worlds that will take them."""

    def __init__(self) -> None:
        self.queues: dict[int, Queue] = {}  # By session.
        self.worlds: set[ScheduledWorld] = set()
        self.busy: set[ScheduledWorld] = set()
        self.unused: set[ScheduledWorld] = set()
        self.slots_not_offered: set[ScheduledWorld] = set()  # At work, and no next world may claim their slots yet.
        self.seconds_seen = 0.0
        self.tests_seen = 0

    @property
    def waiting(self) -> int:
        return sum(map(len, self.queues.values()))

    def seconds_left(self) -> float | None:
        """How much work is left for each of its worlds. None if there is nothing to go by."""
        unknown = sum(queue.unknown for queue in self.queues.values())
        if unknown and not self.tests_seen:
            return None
        known = sum(queue.known_seconds for queue in self.queues.values())
        guessed = unknown * self.seconds_seen / self.tests_seen if unknown else 0.0
        return (known + guessed) / max(1, len(self.worlds))


class Scheduler:
    """Maps slots, worlds and waiting tests to decisions. One world at a time is `limit` 1."""

    def __init__(self, hosts: Sequence[str], limit: int) -> None:
        """`hosts` has the node of each slot. A `limit` of 0 is as many worlds as fit."""
        self.hosts = hosts
        self._limit = limit or len(hosts)
        self._in_order = limit == 1
        self._claims: list[list[ScheduledWorld]] = [[] for _ in hosts]  # On each slot, the oldest first.
        self._free = set(range(len(hosts)))  # No world is going to run more tests there.
        self._soon_free: set[int] = set()  # Offered by a world that is near its end.
        self._demands: dict[WorldKind, _Demand] = {}
        self._by_priority: list[WorldKind] = []
        self._waiting_for_slots: dict[ScheduledWorld, None] = {}  # Oldest first.
        self._worlds_with_slots = 0
        self._not_finishing: set[ScheduledWorld] = set()  # Worlds that are not near their end.
        self._locks: set[str] = set()
        self._last_session = 0
        self._start_cost: float | None = None  # The quickest start so far, in seconds.

    @property
    def waiting(self) -> int:
        return sum(demand.waiting for demand in self._demands.values())

    def add(self, session: int, cases: Iterable[Case]) -> None:
        self._last_session = session
        by_kind: dict[WorldKind, list[Case]] = {}
        for case in cases:
            by_kind.setdefault(WorldKind(case.ranks, case.isolate), []).append(case)
        for kind, tests in by_kind.items():
            self._demand(kind).queues[session] = Queue(tests, self._in_order)

    def _demand(self, kind: WorldKind) -> _Demand:
        if kind not in self._demands:
            self._demands[kind] = _Demand()
            # Large tests first, so that small ones fill the gaps. With one world there are no gaps.
            self._by_priority = sorted(self._demands, key=lambda kind: kind.isolated)
            if not self._in_order:
                self._by_priority.sort(key=lambda kind: -kind.size)
        return self._demands[kind]

    def clear(self, kind: WorldKind | None = None, from_session: int = 0) -> None:
        """Drop the waiting tests: of one kind or of all, in this session and later ones."""
        demands = [self._demands[kind]] if kind else self._demands.values()
        for demand in demands:
            demand.queues = {session: queue for session, queue in demand.queues.items() if session < from_session}

    def initial_worlds(self, size: int, most: int, now: float) -> list[ScheduledWorld]:
        """Start worlds of a guessed size, to collect a suite that is not known yet."""
        count = min(most, self._limit, len(self._free) // size)
        return [self._add_world(WorldKind(size), self._spread(self._free, size), now) for _ in range(count)]

    def worlds_to_start(self, now: float) -> list[ScheduledWorld]:
        for demand in self._demands.values():
            if demand.slots_not_offered and self._is_near_its_end(demand):
                self._offer_slots(demand)
        if not (self._free or self._soon_free):
            return []
        worlds = []
        for kind in self._by_priority:
            while self._needs_another_world(kind) and (slots := self._slots_for(kind)):
                worlds.append(self._add_world(kind, slots, now))
        return worlds

    def _is_near_its_end(self, demand: _Demand) -> bool:
        """Whether the worlds that are to follow must start now, to be up in time."""
        if self._in_order:  # Start no other kind early: a replacement for this world would queue behind it.
            return not demand.waiting
        if demand.waiting <= len(demand.worlds):
            return True
        left = demand.seconds_left()
        return left is not None and left <= 2 * (self._start_cost or 0) + len(self.hosts) / STEPS_A_SECOND

    def _offer_slots(self, demand: _Demand) -> None:
        for world in demand.slots_not_offered:
            self._not_finishing.discard(world)
            self._soon_free.update(slot for slot in world.slots if self._claims[slot][-1] is world)
        demand.slots_not_offered.clear()

    def _needs_fresh_world(self, demand: _Demand) -> bool:
        return sum(len(queue.fresh) for queue in demand.queues.values()) > len(demand.unused)

    def _needs_another_world(self, kind: WorldKind) -> bool:
        demand = self._demands[kind]
        if len(self._not_finishing) >= self._limit or not demand.waiting:
            return False
        if not demand.worlds or self._needs_fresh_world(demand):
            return True
        parallelism = sum(queue.parallelism for queue in demand.queues.values())
        # A world that runs a test with a lock will be there to take the next with that lock.
        available = len(demand.worlds) - len(demand.busy) + min(len(self._locks), len(demand.busy))
        if len(demand.worlds) >= self._limit or parallelism <= available:
            return False
        # A start is the cost to avoid: the worlds at hand may be through before another is up.
        left = demand.seconds_left()
        return left is None or left > (self._start_cost or 0)

    def _slots_for(self, kind: WorldKind) -> tuple[int, ...]:
        if len(self._free) >= kind.size:
            return self._spread(self._free, kind.size)
        demand, soon_free = self._demands[kind], self._soon_free
        if len(self._free) + len(soon_free) < kind.size:
            return ()
        if not self._needs_fresh_world(demand):  # It would only wait for a world that takes the same tests.
            if demand.worlds and self._is_near_its_end(demand):
                return ()
            soon_free = {slot for slot in soon_free if self._claims[slot][-1].kind != kind}
        # Slots that are free now are left to smaller tests, as far as can be.
        missing = max(0, kind.size - len(soon_free))
        if missing > len(self._free):
            return ()
        return tuple(sorted(self._spread(soon_free, kind.size - missing) + self._spread(self._free, missing)))

    def _spread(self, slots: Iterable[int], size: int) -> tuple[int, ...]:
        """Pick `size` slots: one of each node in turn, the nodes with the most room first."""
        by_node: dict[str, list[int]] = {}
        for slot in sorted(slots):
            by_node.setdefault(self.hosts[slot], []).append(slot)
        roomiest = sorted(by_node.values(), key=len, reverse=True)[:size]
        turns = sorted((turn, order, slot) for order, own in enumerate(roomiest) for turn, slot in enumerate(own))
        return tuple(sorted(slot for _, _, slot in turns[:size]))

    def _add_world(self, kind: WorldKind, slots: tuple[int, ...], now: float) -> ScheduledWorld:
        world, demand = ScheduledWorld(kind, slots, now), self._demand(kind)
        for slot in slots:
            self._claims[slot].append(world)
        self._free.difference_update(slots)
        self._soon_free.difference_update(slots)
        for group in (demand.worlds, demand.unused, self._not_finishing):
            group.add(world)
        self._waiting_for_slots[world] = None
        self._grant_slots([world])
        return world

    def _grant_slots(self, worlds: Iterable[ScheduledWorld]) -> None:
        for world in worlds:
            if self._worlds_with_slots < self._limit and all(self._claims[slot][0] is world for slot in world.slots):
                del self._waiting_for_slots[world]
                world.has_slots = True
                self._worlds_with_slots += 1

    def collected(self, world: ScheduledWorld, session: int, now: float) -> None:
        if world.session is None:
            self._start_cost = min(self._start_cost or float("inf"), now - world.started_at)
        world.session = session
        if not (world.kind.isolated and world.used):
            self._demands[world.kind].worlds.add(world)  # A script has a further session.

    def next_test(self, world: ScheduledWorld) -> Case | NoTest:
        demand = self._demands[world.kind]
        queue = demand.queues.get(world.session or 0)
        if not queue or (world.used and len(queue) == len(queue.fresh)) or world not in demand.worlds:
            return NoTest.FINISH
        if not world.has_slots:
            return NoTest.WAIT
        long = queue.known_seconds / (2 * len(demand.worlds))
        case = queue.take(world.module, not world.used, self._locks, long)
        if not case:  # All that is left waits for a lock. Other worlds of this kind may be enough for that.
            return NoTest.FINISH if len(demand.worlds) > queue.parallelism and not queue.fresh else NoTest.WAIT
        if case.lock and not self._in_order:
            self._locks.add(case.lock)
        if not world.used:
            world.used = True
            demand.unused.discard(world)
            demand.slots_not_offered.add(world)
        if world.kind.isolated:
            self._offer_slots(demand)
            demand.worlds.discard(world)
        else:
            demand.busy.add(world)
        world.module = queue.module_of(case)
        world.running += 1
        return case

    def likely_next(self, world: ScheduledWorld) -> Case | None:
        queue = self._demands[world.kind].queues.get(world.session or 0)
        return queue.likely_next(world.module or "") if queue else None

    def test_ended(self, world: ScheduledWorld, case: Case, seconds: float | None = None) -> None:
        """`seconds` is None for a try that tells nothing of how long tests take."""
        demand = self._demands[world.kind]
        self._locks.discard(case.lock)
        world.running -= 1
        if not world.running:
            demand.busy.discard(world)
        if seconds is not None:
            demand.seconds_seen += seconds
            demand.tests_seen += 1

    def put_back(self, case: Case, fresh: bool) -> None:
        queues = self._demands[WorldKind(case.ranks, case.isolate)].queues
        queues.setdefault(case.session, Queue((), self._in_order)).put_back(case, fresh)

    def session_ended(self, world: ScheduledWorld) -> None:
        if world.session == self._last_session:
            self.stop_assigning(world)

    def stop_assigning(self, world: ScheduledWorld) -> None:
        """The world takes no more tests. The next may start, and gets the slots once this one has ended."""
        demand = self._demands[world.kind]
        for group in (demand.worlds, demand.busy, demand.unused, demand.slots_not_offered, self._not_finishing):
            group.discard(world)
        for slot in world.slots:
            staying = [
                other for other in self._claims[slot] if other in self._demands[other.kind].worlds or other.running
            ]
            if not staying:
                self._free.add(slot)
                self._soon_free.discard(slot)
            elif staying[-1] not in self._not_finishing:
                self._soon_free.add(slot)

    def release_slots(self, world: ScheduledWorld) -> None:
        """The world's slots go to the next claims on them."""
        if world not in self._claims[world.slots[0]]:
            return
        for slot in world.slots:
            self._claims[slot].remove(world)
        self.stop_assigning(world)
        self._waiting_for_slots.pop(world, None)
        if world.has_slots:
            self._worlds_with_slots -= 1
        self._grant_slots(list(self._waiting_for_slots))
