"""A call that may block, such as one to Slurm's controller or to the shared filesystem, made while a loop turns."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> Future[T]:
    """Not through an executor, whose threads are joined at exit. A call that never returns would hold that up."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def is_done_within(future: Future[Any], seconds: float) -> bool:
    return bool(wait([future], seconds).done)
