"""Signals to the client."""

import signal

from slurm_launch.core.clock import Stopwatch


class Interrupts:
    """Ctrl-C and SIGTERM ask for a cancel. A second one changes nothing: the first is being obeyed."""

    def __init__(self) -> None:
        self.since: Stopwatch | None = None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self.request())

    def request(self) -> None:
        self.since = self.since or Stopwatch()
