"""What the supervisor's tasks need beyond asyncio."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, TypeVarTuple

from slurm_launch.core.background import in_background

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Notifier:
    """Wakes the tasks that wait for some state to change."""

    def __init__(self) -> None:
        self.waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)


class Broadcast:
    """News for tasks that each wait on a `Notifier` of their own."""

    def __init__(self) -> None:
        self._listeners: set[Notifier] = set()

    def notify(self) -> None:
        listeners, self._listeners = self._listeners, set()
        for listener in listeners:
            listener.notify()

    @contextmanager
    def heard_on(self, listener: Notifier) -> Iterator[Callable[[], bool]]:
        """Yields a function that says whether there has been news."""
        self._listeners.add(listener)
        try:
            yield lambda: listener not in self._listeners
        finally:
            self._listeners.discard(listener)


async def in_thread(call: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """For whatever may block: Slurm's commands, and every use of the shared filesystem."""
    return await asyncio.wrap_future(in_background(lambda: call(*arguments)))


async def first_to_end(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run these side by side. When one returns or raises, cancel the others and do as it did."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended = next(task for task in tasks if task.done())
    finally:
        await cancel_all(tasks)
    ended.result()


async def cancel_all(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def for_ever() -> None:
    await asyncio.get_running_loop().create_future()
