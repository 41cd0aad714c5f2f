"""A slow call, such as one to Slurm's controller, made while a loop keeps turning."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Background(Generic[T]):
    """One call in a daemon thread, and its result. A thread of concurrent.futures would hold up the process's exit."""

    def __init__(self, call: Callable[[], T], when_done: Callable[[], object] = lambda: None) -> None:
        self._done = threading.Event()
        self._error: Exception | None = None
        threading.Thread(target=self._run, args=(call, when_done), daemon=True).start()

    def _run(self, call: Callable[[], T], when_done: Callable[[], object]) -> None:
        try:
            self._value = call()
        except Exception as error:
            self._error = error
        self._done.set()
        when_done()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def wait(self, seconds: float) -> bool:
        return self._done.wait(seconds)

    def result(self) -> T:
        if self._error:
            raise self._error
        return self._value
