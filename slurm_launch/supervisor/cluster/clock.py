"""The one clock that measures every limit."""

import asyncio
from collections.abc import Callable

from slurm_launch.core.clock import RunningTime
from slurm_launch.supervisor.tasks import Notifier

NEVER = float("inf")
_TICK = 0.1


class Clock(RunningTime):
    """Lets tasks wait for a deadline in running time."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        super().__init__(self._loop.time)
        self._sleepers: dict[asyncio.Future[None], float] = {}
        self._loop.call_later(_TICK, self._tick)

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
