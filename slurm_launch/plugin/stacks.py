"""Let the rank's parent reach this rank's stack and last output, whatever happens to it."""

from __future__ import annotations

import faulthandler
import fcntl
import os
import signal
import tempfile

import pytest

from .channel import Channel, HookWrapper, real

STACK_SIGNAL = signal.SIGRTMAX - 7  # As in core/processes.py.


def _file_of(descriptor: int) -> tuple[int, int]:
    status = real.fstat(descriptor)
    return status.st_dev, status.st_ino


class StackFile:
    """The file that faulthandler writes to, on a crash or on our signal. A thread could not get the GIL.

    It is never closed, so that a hang in MPI_Finalize has a stack.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.log = os.dup(1)
        if hasattr(os, "memfd_create"):  # Memory stays writable when /tmp is full.
            self._descriptor = os.memfd_create("stack")
        else:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._capture_shared = False
        self.claim_signal()
        faulthandler.enable(self._descriptor)
        os.register_at_fork(after_in_child=lambda: faulthandler.enable(2))  # A child's crash is not this rank's.
        channel.share([self._descriptor])

    def claim_signal(self) -> None:
        """Again before each test, in case a library has taken it."""
        faulthandler.unregister(STACK_SIGNAL)
        faulthandler.register(STACK_SIGNAL, self._descriptor, all_threads=True)

    def share_capture(self) -> None:
        """While pytest captures, 1 and 2 are nameless files. After a crash they hold the last output."""
        if not self._capture_shared and _file_of(1) != _file_of(self.log):
            self._capture_shared = True
            self._channel.share([self._descriptor, 1, 2])

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> HookWrapper:
        self.share_capture()
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self) -> None:
        faulthandler.enable(self._descriptor)  # pytest has pointed it at stderr.

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        faulthandler.enable(self._descriptor)  # MPI_Finalize is still to come.
