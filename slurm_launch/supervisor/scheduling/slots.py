"""Who holds each slot and each lock.

A world claims its slots when it is started, and holds them once all earlier claims on them have ended. So the next
world can start and import while the last one works. Yet no slot has two holders, and no world waits for a later one.
"""

from collections.abc import Iterable
from typing import NamedTuple

from slurm_launch.supervisor.scheduling.layout import Layout, Place, WorldKind


class WorldId(NamedTuple):
    """A world, as all decisions name it. How far it has got is the scheduler's to say."""

    number: int
    kind: WorldKind
    place: Place
    worker: int  # Small, and differs between worlds that may run tests on one machine at once.
    narrow: bool  # It sees fewer GPUs than a plain pytest would.

    def __hash__(self) -> int:
        return self.number


class SlotTable:
    """The claims on each slot, in order."""

    def __init__(self, layout: Layout, most_holders: int) -> None:
        self.free = set(range(len(layout)))  # No world is going to run more tests there.
        self.soon_free: set[int] = set()  # The last world that will is near its end.
        self.locks: dict[str, WorldId] = {}
        self._layout = layout
        self._most_holders = most_holders
        self._claims: list[list[WorldId]] = [[] for _ in range(len(layout))]
        self._holders: set[WorldId] = set()
        self._in_line: dict[WorldId, None] = {}  # The oldest first.
        self._offers: dict[WorldId, bool] = {}  # Whether the world has given up its slots, or only will soon.
        self._released_at: dict[str, float] = {}  # By machine.

    def holds(self, world: WorldId) -> bool:
        return world in self._holders

    @property
    def staying(self) -> int:
        """How many worlds have claims that they have not offered."""
        return len(self._holders) + len(self._in_line) - len(self._offers)

    def last_claim(self, slot: int) -> WorldId:
        return self._claims[slot][-1]

    def claim(self, world: WorldId) -> None:
        for slot in world.place.held:
            self._claims[slot].append(world)
        self._in_line[world] = None
        self._update(world)
        self._grant([world])

    def offer(self, world: WorldId, done: bool) -> None:
        """Let a next world claim these slots. `done`: this one takes no more tests."""
        if world in self._holders or world in self._in_line:
            self._offers[world] = done
            self._update(world)

    def release(self, world: WorldId, now: float) -> list[WorldId]:
        """Nothing of its tests runs any more. Returns the worlds that get their slots by that."""
        if world in self._holders:
            self._holders.remove(world)
            self._released_at.update(dict.fromkeys(self._machines_of(world), now))
        elif world in self._in_line:
            del self._in_line[world]
        else:
            return []
        self._offers.pop(world, None)
        self.locks = {lock: holder for lock, holder in self.locks.items() if holder is not world}
        for slot in world.place.held:
            self._claims[slot].remove(world)
        self._update(world)
        return self._grant(list(self._in_line))

    def lock(self, name: str, world: WorldId) -> None:
        self.locks[name] = world

    def unlock(self, name: str) -> None:
        self.locks.pop(name, None)

    def had_neighbour(self, world: WorldId, since: float) -> bool:
        """Whether another world has held slots on one of its machines."""
        machines = self._machines_of(world)
        if any(self._released_at.get(machine, since) > since for machine in machines):
            return True
        return any(other is not world and machines & self._machines_of(other) for other in self._holders)

    def _machines_of(self, world: WorldId) -> set[str]:
        return {self._layout.machines[slot] for slot in world.place.held}

    def _grant(self, worlds: Iterable[WorldId]) -> list[WorldId]:
        granted = []
        for world in worlds:
            is_first = all(self._claims[slot][0] is world for slot in world.place.held)
            if is_first and len(self._holders) < self._most_holders:
                del self._in_line[world]
                self._holders.add(world)
                granted.append(world)
        return granted

    def _update(self, world: WorldId) -> None:
        for slot in world.place.held:
            at_work = [other for other in self._claims[slot] if not self._offers.get(other)]
            self.free.discard(slot)
            self.soon_free.discard(slot)
            if not at_work:
                self.free.add(slot)
            elif at_work[-1] in self._offers:
                self.soon_free.add(slot)
