"""What ranks say beside their tests' results: leaks, late teardowns, the debugger, and pytest's outputs."""

from slurm_launch.core import protocol
from slurm_launch.core.names import name_ranks
from slurm_launch.core.outcome import Outcome
from slurm_launch.rundir.events import Problem
from slurm_launch.supervisor.attempt import Attempt
from slurm_launch.supervisor.steps.step import Step
from slurm_launch.supervisor.suite.grouping import group, grouped_findings
from slurm_launch.supervisor.terminal.debugger import Debugger
from slurm_launch.supervisor.worlds.outputs import Outputs


class SideMessages:
    """Handles one world's messages that are no test's result. Leaks and teardown errors wait until it closes."""

    def __init__(self, attempt: Attempt, step: Step, debugger: Debugger, outputs: Outputs) -> None:
        self._attempt = attempt
        self._step = step
        self._debugger = debugger
        self._outputs = outputs
        self._leaks: list[tuple[int, tuple[str, str]]] = []
        self._teardown_errors: dict[str, list[tuple[int, str]]] = {}  # By the test before them.

    async def handle(self, session: int, last_test: str, rank: int, message: protocol.Message) -> None:
        match message:
            case protocol.LeakedProcess(test, command):
                self._leaks.append((rank, (test, command)))
            case protocol.TeardownFinished(error) if error:
                # No fault of the cluster's excuses it: its tests have their verdicts, so it would never run again.
                self._teardown_errors.setdefault(last_test, []).append((rank, error))
            case protocol.DebuggerEntered() | protocol.TerminalOutput() | protocol.Resumed():
                self._debugger.handle(self._step, rank, message)
            case _:
                await self._outputs.handle(self._step, session, rank, message)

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
