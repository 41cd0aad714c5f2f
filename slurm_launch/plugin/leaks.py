"""Find the processes that tests have left behind, at almost no cost for each test."""

from __future__ import annotations

import bisect
import os
import time

import pytest

from .channel import Channel, HookWrapper, read_file, real

_TICKS = os.sysconf("SC_CLK_TCK")
_SETTLE = 0.3  # For a process that was told to end, and was not waited for.
_MAX_LEAKS = 20
_STAT_START_TIME = 19  # In /proc/PID/stat, among the fields after the name.
# Libraries start these on first use, and they end with the rank.
_HELPERS = ("resource_tracker", "forkserver", "orted ", "prted ", "torch_shm_manager")


def _children(pid: int) -> list[int]:
    try:
        tasks = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for task in tasks for child in read_file(f"/proc/{pid}/task/{task}/children").split()]


class LeakWatch:
    """Finds the processes that are left, and the test that started each.

    It notes the time and the newest process id after each test. A process's start time and id then show its test.
    """

    def __init__(self, channel: Channel, parent: int) -> None:
        self._channel = channel
        self._parent = parent  # It adopts daemons.
        self._load = real.open("/proc/loadavg", os.O_RDONLY)
        self._moments: list[tuple[int, int]] = []
        self._owners: list[str] = []  # Who started the processes up to each moment. Empty for no test.
        self.test = ""
        self.note("")

    def note(self, owner: str) -> None:
        newest = int(real.pread(self._load, 128, 0).split()[-1])
        if not self._moments or newest != self._moments[-1][1]:
            self._moments.append((int(real.clock(time.CLOCK_BOOTTIME) * _TICKS), newest))
            self._owners.append(owner)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> HookWrapper:
        """What a fixture of a wider scope starts is meant to outlive the test."""
        if fixturedef.scope == "function":
            yield
            return
        self.note(self.test)
        yield
        self.note("")

    def report(self) -> None:
        """Call this once all fixtures are torn down."""
        if self._leaks():
            real.sleep(_SETTLE)
            for test, command in self._leaks()[:_MAX_LEAKS]:
                self._channel.send("LeakedProcess", test=test, command=command)
        real.close(self._load)

    def _leaks(self) -> list[tuple[str, str]]:
        found = []
        for pid in _children(os.getpid()) + _children(self._parent):
            fields = read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
            command = read_file(f"/proc/{pid}/cmdline").replace(b"\0", b" ").decode(errors="replace")
            if fields and command and not any(helper in command for helper in _HELPERS):
                position = bisect.bisect_left(self._moments, (int(fields[_STAT_START_TIME]), pid))
                if position < len(self._owners) and self._owners[position]:
                    found.append((self._owners[position], command.strip()[:200]))
        return found
