"""What ranks say beside their tests' results: warnings, leaks, late teardowns, the cache, the debugger."""

import json
from functools import partial

from slurm_launch.core import protocol
from slurm_launch.core.files import write_once
from slurm_launch.core.names import name_ranks
from slurm_launch.core.outcome import Outcome
from slurm_launch.report.pytest_cache import merged_cache
from slurm_launch.rundir.events import Caching, JunitWanted, Problem, Warned
from slurm_launch.supervisor.attempt import Attempt
from slurm_launch.supervisor.steps.step import Step
from slurm_launch.supervisor.suite.grouping import group, grouped_findings, without_addresses
from slurm_launch.supervisor.tasks import in_thread
from slurm_launch.supervisor.terminal.debugger import Debugger
from slurm_launch.supervisor.worlds.judge import Judge

MAX_WARNINGS = 1000


class RecordedOnce:
    """What every rank of every world may say, and the journal needs only once: warnings and --junitxml paths."""

    def __init__(self, attempt: Attempt) -> None:
        self._record = attempt.record
        self._warnings: set[str] = set()
        self._junit_paths: set[str] = set()

    def add_warning(self, warned: Warned) -> None:
        key = without_addresses(warned.text)
        if key not in self._warnings and len(self._warnings) < MAX_WARNINGS:
            self._warnings.add(key)
            self._record(warned)

    def add_junit_path(self, path: str) -> None:
        if path not in self._junit_paths:
            self._junit_paths.add(path)
            self._record(JunitWanted(path))


class SideMessages:
    """Handles one world's messages that are no test's result. Leaks and teardown errors wait until it closes."""

    def __init__(self, attempt: Attempt, step: Step, judge: Judge, debugger: Debugger, once: RecordedOnce) -> None:
        self._attempt = attempt
        self._step = step
        self._judge = judge
        self._debugger = debugger
        self._once = once
        self._cached_sessions: set[int] = set()
        self._sessions: dict[int, int] = {}  # Each rank's.
        self._leaks: list[tuple[int, tuple[str, str]]] = []
        self._teardown_errors: dict[str, list[tuple[int, str]]] = {}  # By the test before them.

    async def handle(self, rank: int, message: protocol.Message) -> None:
        match message:
            case protocol.SessionStarted(junit_path):
                self._sessions[rank] = self._sessions.get(rank, -1) + 1
                if junit_path:
                    self._once.add_junit_path(junit_path)
            case protocol.CacheWanted(use):
                await self._send_cache(rank, Caching(**vars(use)))
            case protocol.WarningSeen(text, test):
                self._once.add_warning(Warned(text, test, self._step.name_of(rank)))
            case protocol.LeakedProcess(test, command):
                self._leaks.append((rank, (test, command)))
            case protocol.TeardownFinished(error) if error:
                # No fault of the cluster's excuses it: its tests have their verdicts, so it would never run again.
                self._teardown_errors.setdefault(self._judge.last_test, []).append((rank, error))
                self._judge.suspect = f"a teardown after {self._judge.last_test} failed"
            case protocol.DebuggerEntered() | protocol.TerminalOutput() | protocol.Resumed():
                self._debugger.handle(self._step, rank, message)

    async def _send_cache(self, rank: int, caching: Caching) -> None:
        """Whoever asks first fixes it for all steps and attempts, so that they all select the same tests."""
        session = self._sessions[rank]
        path = self._attempt.run.cache_snapshot(session)
        if session not in self._cached_sessions:
            self._cached_sessions.add(session)
            merged = {} if caching.cleared else await in_thread(partial(merged_cache, self._attempt.ledger, caching))
            await in_thread(partial(write_once, path, json.dumps(merged).encode()))
        self._step.send(protocol.CacheFile(str(path)), [rank])

    def close(self) -> None:
        hosts = self._step.hosts
        self._debugger.forget(self._step)
        for ranks, (test, command) in group(self._leaks, tuple):
            self._attempt.warn(f"{test} left a process behind on {name_ranks(ranks, hosts)}: {command}")
        for test, errors in self._teardown_errors.items():
            who = name_ranks({rank for rank, _ in errors}, hosts)
            last_line = errors[0][1].rpartition("\n")[2]
            findings = grouped_findings(((rank, ("failed in teardown", error)) for rank, error in errors), hosts)
            summary = f"a fixture's teardown after {test} failed: {who}: {last_line}"
            self._attempt.record(Problem(Outcome.FAILED, summary, tuple(findings)))
