"""Tells the supervisor what this rank's pytest does, and does as it says.

This file is staged alone. It needs Python 3.9 and pytest 7.
"""

from __future__ import annotations

import faulthandler
import hashlib
import os
import select
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Generator
from json import dumps, loads
from typing import Any

import pytest

Wrapper = Generator[None, Any, None]

_INBOX = "SLURM_LAUNCH_INBOX"
_MAX_ID = 2000
_MAX_TRACEBACK = 16000
_MAX_OUTPUT = 4000  # For each section, in a report.
_MAX_LOGGED = 1 << 20  # For each section, in the rank's log.
_MAX_TROUBLES = 20  # For each test, which may have any number of subtests.
_CHUNK = 200_000


def _clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 4]}\n[... {len(text) - limit} characters left out ...]\n{text[limit // 4 - limit :]}"


def _short_id(text: str) -> str:
    if len(text) <= _MAX_ID:
        return text
    return f"{text[: _MAX_ID - 20]}...{hashlib.sha256(ascii(text).encode()).hexdigest()[:12]}]"


def _numbers(spans: str) -> list[int]:
    bounds = [span.split("-") for span in spans.split(",") if span]
    return [number for span in bounds for number in range(int(span[0]), int(span[-1]) + 1)]


def _live_mpi() -> Any:
    """mpi4py's module, only if the tests have initialised it. Importing it would do that."""
    mpi = sys.modules.get("mpi4py.MPI")
    alive = mpi is not None and mpi.Is_initialized() is True and not mpi.Is_finalized()
    return mpi if alive else None


def _world_size() -> int:
    mpi = _live_mpi()
    return int(mpi.COMM_WORLD.Get_size()) if mpi else 0


def _skip_reason(report: Any) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
    return _clip(str(reason).removeprefix("Skipped: "), 1000)


class Channel:
    """To the rank's parent, which relays to the supervisor."""

    def __init__(self, name: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.connect("\0" + name)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._received = b""
        self._open = True
        os.register_at_fork(after_in_child=self.close)

    def close(self) -> None:
        self._open = False
        self._socket.close()

    def send(self, kind: str, **fields: object) -> None:
        if self._open:
            self._socket.sendall(dumps({"type": kind, **fields}).encode() + b"\n")

    def share(self, descriptors: list[int]) -> None:
        socket.send_fds(self._socket, [b"\n"], descriptors)

    def receive(self, wait: bool = True) -> dict[str, Any]:
        mpi = _live_mpi()
        while b"\n" not in self._received:
            if self._poll.poll((1 if mpi else None) if wait else 0):
                data = self._socket.recv(65536)
                if not data:
                    os._exit(1)  # Nobody is left to report to, and MPI_Finalize could wait for ever.
                self._received += data
            elif not wait:
                return {"type": "Go"}
            else:
                # A peer's Bsend, Isend or RMA may need this rank to make progress.
                mpi.COMM_SELF.Iprobe()
        line, _, self._received = self._received.partition(b"\n")
        order: dict[str, Any] = loads(line.decode())
        return order


class RankPlugin:
    def __init__(self) -> None:
        self._rank = int(os.environ["SLURM_LAUNCH_RANK"])
        self._basetemp = os.environ["SLURM_LAUNCH_BASETEMP"]
        self.channel = Channel(os.environ[_INBOX])
        self._log = os.dup(1)
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115 - faulthandler writes to it until exit
        # SIGURG, because a child that inherits no handler ignores it. A thread could not get the GIL.
        faulthandler.register(signal.SIGURG, self._stack, all_threads=True)
        faulthandler.enable(self._stack)
        os.register_at_fork(after_in_child=lambda: faulthandler.enable(2))  # A child's crash is not this rank's.
        self.channel.share([self._stack.fileno()])
        self.channel.send("Opened")
        self._settings: dict[str, Any] = {}
        self._ids: dict[pytest.Item, str] = {}
        self._skipped_modules: list[dict[str, Any]] = []
        self._capture_shared = False
        self._planned = False
        self._lockstep = True
        self._waived: set[int] = set()
        self._position = -1
        self._last_of_its_scope = False
        self._start_test()

    def _start_test(self) -> None:
        self._status, self._reason, self._duration = "", "", 0.0
        self._troubles = self._sections_logged = 0

    def _share_capture(self) -> None:
        """While pytest captures, 1 and 2 are nameless files. After a crash they hold the last output."""
        if not self._capture_shared and not os.path.sameopenfile(1, self._log):
            self._capture_shared = True
            self.channel.share([self._stack.fileno(), 1, 2])

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Wrapper:
        self._take_over(config)
        yield

    def _take_over(self, config: pytest.Config) -> None:
        """Switch off what the supervisor does once for all ranks, and part what ranks would share."""
        option = config.option
        if getattr(option, "numprocesses", None) or getattr(option, "tx", None):
            self.channel.send("Refused", outcome="usage_error", text=_XDIST)
            self.channel.receive()
        junit = getattr(option, "xmlpath", None)
        self._settings = {
            "maxfail": option.maxfail or 0,
            "collect_only": bool(option.collectonly),
            "keep_going": bool(option.continue_on_collection_errors),
            "uncaptured": getattr(option, "capture", "no") in ("no", "tee-sys"),
            "splitting": bool(getattr(option, "splits", None) or getattr(option, "group", None)),
            "junit_path": os.path.abspath(os.path.expanduser(os.path.expandvars(junit))) if junit else "",
            "junit_prefix": getattr(option, "junitprefix", None) or "",
            "python": sys.executable,
            "coverage": self._take_over_coverage(config),
        }
        option.maxfail, option.xmlpath = 0, None
        if option.basetemp:
            self._basetemp = os.path.join(os.path.abspath(option.basetemp), f"rank{self._rank}")
        os.makedirs(os.path.dirname(self._basetemp), exist_ok=True)
        option.basetemp = self._basetemp
        if self._rank:
            option.cacheclear = False

    def _take_over_coverage(self, config: pytest.Config) -> str:
        """pytest-cov's reports and threshold are for the combined data, in `combine`."""
        plugin: Any = config.pluginmanager.get_plugin("_cov")
        if not getattr(plugin, "cov_controller", None):
            return ""
        options = plugin.options
        reports = options.cov_report if isinstance(options.cov_report, dict) else dict.fromkeys(options.cov_report)
        wanted = dumps(
            {
                "reports": reports,
                "fail_under": options.cov_fail_under,
                "config": options.cov_config,
                "append": options.cov_append,
            }
        )
        options.cov_report.clear()
        options.cov_fail_under = None
        return wanted

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "launch(ranks, timeout, isolate): how slurm-launch runs this test")
        faulthandler.enable(self._stack)  # pytest has pointed it at stderr.
        cache = getattr(config, "cache", None)
        if cache and self._rank:
            # Only now, so that --lf has read the same file on every rank. pytest has no public setter.
            cache._cachedir = cache.mkdir(f"rank{self._rank}")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_itemcollected(self, item: pytest.Item) -> Wrapper:
        self._ids[item] = item.nodeid  # Before a conftest can put the rank into it.
        yield

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Wrapper:
        self._share_capture()
        yield

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            text = _clip(report.longreprtext, _MAX_TRACEBACK)
            self.channel.send("Uncollectable", name=report.nodeid or ".", text=text)
        elif report.skipped:
            self._skipped_modules.append({"id": report.nodeid, "skip": _skip_reason(report) or "skipped"})

    def _id_of(self, item: pytest.Item) -> str:
        return _short_id(self._ids.get(item, item.nodeid))

    def _describe(self, item: pytest.Item) -> dict[str, Any]:
        described: dict[str, Any] = {"id": self._id_of(item), "label": _short_id(str(item))}
        if marks := list(item.iter_markers()):
            described["marks"] = sorted({mark.name for mark in marks})
        launch: dict[str, Any] = {}
        for mark in (mark for mark in reversed(marks) if mark.name == "launch"):
            launch.update(mark.kwargs, **({"a positional argument": None} if mark.args else {}))
        if launch:
            described["launch"] = dumps(launch, default=lambda v: list(v) if isinstance(v, range) else repr(v))
        return described

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Wrapper:
        ids = [*map(self._id_of, session.items), *(module["id"] for module in self._skipped_modules)]
        digest = hashlib.sha256("\0".join(ids).encode(errors="replace")).hexdigest()
        self.channel.send("Collected", digest=digest, world=_world_size(), settings=self._settings)
        while (order := self.channel.receive())["type"] != "Assign":
            if order["type"] == "List":
                self._send_items([*map(self._describe, session.items), *self._skipped_modules])
        session.items[:] = [session.items[position] for position in _numbers(order["positions"])]
        self._waived = set(_numbers(order["waived"]))
        self._lockstep, self._planned = order["lockstep"], True
        yield

    def _send_items(self, items: list[dict[str, Any]]) -> None:
        chunk, size = [], 0
        for item in items:
            chunk.append(item)
            size += len(dumps(item))
            if size > _CHUNK:
                self.channel.send("Items", items=chunk, last=False)
                chunk, size = [], 0
        self.channel.send("Items", items=chunk, last=True)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Wrapper:
        self._position += 1
        self._start_test()
        self._last_of_its_scope = nextitem is None or nextitem.parent is not item.parent
        failures = item.session.testsfailed
        outcome = yield
        if self._position in self._waived:
            item.session.testsfailed = failures  # So that the exit status, which a script obeys, agrees.
        if outcome.excinfo:
            return  # pytest is ending, and says why through another hook.
        done: dict[str, Any] = {"status": self._status or "skipped", "duration": self._duration}
        if not self._status or self._reason:
            done["reason"] = self._reason or "pytest did not call it"
        if item.user_properties:
            done["properties"] = [[_clip(str(part), 500) for part in pair] for pair in item.user_properties[:50]]
        self.channel.send("Done", position=self._position, world=_world_size(), **done)
        if self.channel.receive(wait=self._lockstep)["type"] == "Stop":
            item.session.shouldfail = "slurm-launch ends this step"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._share_capture()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        subtest = hasattr(report, "context")
        if report.sections:
            # pytest would print a failure's output once more, however long it is.
            report.sections = [(title, _clip(text, _MAX_LOGGED)) for title, text in report.sections]
            self._log_output(report, subtest)
        status = _status_of(report)
        if subtest and not report.failed:
            return
        if not subtest:
            self._duration += max(0.0, report.duration)
        if not status:
            return
        if self._status not in ("failed", "error"):
            self._status = status
            if status not in ("passed", "failed", "error"):
                self._reason = _skip_reason(report) if status == "skipped" else _clip(report.wasxfail, 1000)
        if status in ("passed", "xpassed"):
            if self._last_of_its_scope:
                self.channel.send("Called")  # The teardown to come may be long, and is not this test's.
        elif self._troubles < _MAX_TROUBLES:
            self._troubles += 1
            self._send_trouble(report, status, subtest)

    def _send_trouble(self, report: pytest.TestReport, status: str, subtest: bool) -> None:
        """At once, because the teardown may never end."""
        crash = getattr(report.longrepr, "reprcrash", None)
        message = _skip_reason(report) if status == "skipped" else getattr(crash, "message", report.longreprtext)
        sections = [f"--- {title} ---\n{_clip(text, _MAX_OUTPUT)}" for title, text in report.sections[-6:]]
        self.channel.send(
            "Trouble",
            position=self._position,
            status=status,
            phase=_clip(f"subtest {report.head_line}", 300) if subtest else report.when,
            place=f"{os.path.basename(crash.path)}:{crash.lineno}" if crash else "",
            message=(message.strip() or status).splitlines()[0][:300],
            text=_clip(report.longreprtext, _MAX_TRACEBACK) if report.failed else "",
            output="\n".join(sections) if report.failed else "",
        )

    def _log_output(self, report: pytest.TestReport, subtest: bool) -> None:
        # Each phase's report repeats the sections of those before it. A subtest's has only its own.
        fresh = report.sections if subtest else report.sections[self._sections_logged :]
        if not subtest:
            self._sections_logged = len(report.sections)
        for title, text in fresh:
            os.write(self._log, f"\n--- {report.nodeid}: {title} ---\n{text}\n".encode(errors="replace"))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if not self._planned or self._position >= 0:
            self.channel.send("Interrupted", text=_clip(excinfo.exconly(), _MAX_TRACEBACK))

    def pytest_internalerror(self, excrepr: object) -> None:
        self.channel.send("Interrupted", text=_clip(str(excrepr), _MAX_TRACEBACK))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Wrapper:
        outcome = yield
        if self._planned and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK  # That is for the supervisor to say, of the whole run.
        if not outcome.excinfo:
            self.channel.send("Finished", status=int(session.exitstatus))

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        faulthandler.enable(self._stack)  # MPI_Finalize is still to come.


_XDIST = "pytest-xdist cannot run under slurm-launch, because every rank must run every test. Add `-n 0`."


def _status_of(report: pytest.TestReport) -> str:
    expected = hasattr(report, "wasxfail")
    if report.failed:
        return "failed" if report.when == "call" else "error"
    if report.skipped:
        return "xfailed" if expected else "skipped"
    if report.passed and report.when == "call":
        return "xpassed" if expected else "passed"
    return ""


def _leave_environment(config: pytest.Config) -> None:
    """So that a pytest which a test starts is an ordinary one. The next session here gets it back."""
    before = {name: os.environ.pop(name, "") for name in (_INBOX, "PYTEST_PLUGINS", "PYTHONPATH")}
    for name, separator, ours in (
        ("PYTEST_PLUGINS", ",", "_slurm_launch_plugin"),
        ("PYTHONPATH", os.pathsep, os.path.dirname(__file__)),
    ):
        if rest := separator.join(part for part in before[name].split(separator) if part != ours):
            os.environ[name] = rest
    config.add_cleanup(lambda: os.environ.update(before))


_sessions: list[RankPlugin] = []  # Kept until exit, so that a hang in MPI_Finalize has a stack.


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Wrapper:
    """Connect before any conftest is imported, since one may call MPI_Init."""
    if _INBOX not in os.environ:
        yield
        return
    plugin = RankPlugin()
    _sessions.append(plugin)
    early_config.pluginmanager.register(plugin, "slurm-launch")
    _leave_environment(early_config)
    outcome = yield
    if outcome.excinfo and not isinstance(outcome.excinfo[1], pytest.UsageError):
        cause = outcome.excinfo[1].__cause__ or outcome.excinfo[1]
        frames = [
            frame
            for frame in traceback.extract_tb(cause.__traceback__)
            if not any(part in frame.filename for part in ("/_pytest/", "/pluggy/", "<frozen"))
        ]
        text = "".join(traceback.format_list(frames) + traceback.format_exception_only(type(cause), cause))
        plugin.channel.send("Interrupted", text=_clip(text.rstrip(), _MAX_TRACEBACK))
