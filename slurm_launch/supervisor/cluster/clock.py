"""The one clock that measures every limit."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from slurm_launch.supervisor.tasks import Notifier

NEVER = float("inf")
_TICK = 0.1
_LONGEST_GAP = 1.0  # Between two readings. A longer one means that this process stood still.


class Clock:
    """The supervisor's clock. It stands still while the job is suspended, and inside `stopped`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._last_reading = self._loop.time()
        self._now = 0.0
        self._stops = 0
        self._sleepers: dict[asyncio.Future[None], float] = {}
        self._loop.call_later(_TICK, self._tick)

    def now(self) -> float:
        reading = self._loop.time()
        gap, self._last_reading = reading - self._last_reading, reading
        if not self._stops and gap < _LONGEST_GAP:
            self._now += gap
        return self._now

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self.now()
        self._stops += 1
        try:
            yield
        finally:
            self.now()
            self._stops -= 1

    def _tick(self) -> None:
        now = self.now()
        for sleeper, deadline in self._sleepers.items():
            if deadline <= now and not sleeper.done():
                sleeper.set_result(None)
        self._loop.call_later(_TICK, self._tick)

    async def wait(self, changes: Notifier, deadline: float) -> None:
        """Wait for the next change, or for the deadline."""
        sleeper: asyncio.Future[None] = self._loop.create_future()
        changes.waiters.add(sleeper)
        self._sleepers[sleeper] = deadline
        try:
            await sleeper
        finally:
            changes.waiters.remove(sleeper)
            del self._sleepers[sleeper]

    async def until(self, condition: Callable[[], object], changes: Notifier, seconds: float = NEVER) -> bool:
        """Returns whether the condition came true in time."""
        deadline = self.now() + seconds
        while not condition():
            if self.now() >= deadline:
                return False
            await self.wait(changes, deadline)
        return True
