"""One try of one test, as all ranks report it, and the verdict that follows."""

from collections.abc import Sequence

from slurm_launch.core.names import name_ranks, to_spans
from slurm_launch.core.outcome import Status
from slurm_launch.core.protocol import PhaseReport, TryFinished
from slurm_launch.rundir.events import Finding, Judged
from slurm_launch.supervisor.suite.grouping import group, grouped_findings, spans_by_state, without_addresses
from slurm_launch.supervisor.suite.selection import Case

_WORST_FIRST = (Status.FAILED, Status.ERROR, Status.XFAILED, Status.XPASSED, Status.PASSED, Status.SKIPPED)


class TestRun:
    """Collects the ranks' reports on one try, and knows how long it may still take."""

    __test__ = False  # For pytest, in this project's own tests.

    def __init__(self, case: Case, hosts: Sequence[str], command_ranks: int, limit: float, last: bool = False) -> None:
        """The first `command_ranks` ranks run pytest. Any others are workers. `last`: no other test is expected."""
        self.case = case
        self.limit = self._outer_limit = limit
        self.last = last
        self.began = self.since = 0.0  # The limit runs from `since`.
        self.grace_from: float | None = None
        self.done: dict[int, TryFinished] = {}
        self.called: set[int] = set()  # Ranks known to have passed the test's body.
        self.shared_tmp = ""  # The name of its shared_tmp_path, if it used one.
        self._longest = 0.0
        self._all_passed = True
        self._reported: list[tuple[int, PhaseReport]] = []
        self._unreported: dict[int, PhaseReport] = {}  # Exceptions on which pytest has not reported yet.
        self._swallowed = False  # A plugin has turned an exception into a pass.
        self._in_function: set[int] = set()
        self._hosts = hosts
        self._command_ranks = command_ranks

    def begin(self, now: float) -> None:
        self.began = self.since = now
        self.grace_from = now if self._reported or self._unreported else None

    def add_phase_report(self, rank: int, report: PhaseReport, now: float) -> None:
        if report.provisional:
            self._unreported.setdefault(rank, report)
        else:
            self._unreported.pop(rank, None)
            self._reported.append((rank, report))
        self.grace_from = now

    def add_finish(self, rank: int, done: TryFinished) -> None:
        self.done[rank] = done
        if done.duration > self._longest:
            self._longest = done.duration
        if done.status is not Status.PASSED:
            self._all_passed = False
        if done.shared_tmp:
            self.shared_tmp = done.shared_tmp
        if rank in self._unreported:
            del self._unreported[rank]
            self._swallowed = True

    def limit_function(self, rank: int, seconds: float, now: float) -> None:
        """pytest-timeout's func_only: the limit runs from the last rank's entry to the last rank's exit."""
        if seconds:
            self._in_function.add(rank)
        else:
            self._in_function.discard(rank)
        if seconds or not self._in_function:
            self.since, self.limit = now, seconds or self._outer_limit

    def deadline(self, grace: float) -> float:
        end = self.since + self.limit
        return end if self.grace_from is None else min(end, self.grace_from + grace)

    @property
    def phase_reports(self) -> list[tuple[int, PhaseReport]]:
        """Each failure or skip so far, with its rank."""
        return [*self._reported, *self._unreported.items()]

    def is_complete(self) -> bool:
        return len(self.done) == self._command_ranks

    @property
    def plainly_passed(self) -> bool:
        return self._all_passed and not self._reported

    @property
    def failed(self) -> bool:
        reports: list[PhaseReport | TryFinished] = [*(report for _, report in self._reported), *self.done.values()]
        return any(report.status.red for report in reports)

    @property
    def raised(self) -> bool:
        return any(report.raised for _, report in self.phase_reports)

    @property
    def even(self) -> bool:
        """Whether every rank has left the test by the same stack, so that none waits for another."""
        paths: dict[int, list[tuple[Status, str, str]]] = {}
        for rank, report in self.phase_reports:
            paths.setdefault(rank, []).append((report.status, report.phase, report.stack_digest))
        everyone = len(self._hosts) if self.raised else self._command_ranks
        return len(paths) == everyone and len(set(map(tuple, paths.values()))) == 1

    @property
    def peers_left_waiting(self) -> bool:
        """Whether a rank has failed and left its peers behind. Otherwise they get the test's whole limit."""
        if not self.raised or self.even:
            return False
        left = self.called | self.done.keys() | {rank for rank, _ in self.phase_reports}
        return self.failed or len(left) < self._command_ranks

    @property
    def needs_fresh_world(self) -> bool:
        """MPI most likely holds stray messages now, so the world must end."""
        return bool(self._reported) and any(report.raised for _, report in self._reported) and not self.even

    @property
    def suspicion(self) -> str:
        """Why this try makes its world suspect. Equal stacks prove nothing: a loop may be in different iterations."""
        if len(self._hosts) == 1 or not (self._reported or self._swallowed):
            return ""
        if self.raised or self._swallowed:
            return f"{self.case.id} raised an exception"
        return "" if self.even else f"{self.case.id} was skipped on only some ranks"

    @property
    def independent(self) -> bool:
        """Whether this failure is independent of earlier tests: no stray message could have caused it."""
        red = [report for _, report in self.phase_reports if report.status.red]
        return bool(red) and all(report.independent for report in red)

    @property
    def forbids_rerun(self) -> bool:
        return any(report.forbids_rerun for _, report in self.phase_reports)

    def statuses(self) -> dict[int, Status]:
        statuses = {rank: report.status for rank, report in self.phase_reports}
        return statuses | {rank: done.status for rank, done in self.done.items()}

    def headline(self) -> str:
        worst = [(rank, report) for rank, report in self.phase_reports if report.status.red] or self.phase_reports
        ranks, first = group(worst, lambda report: without_addresses(report.message))[0]
        others = {rank for rank, _ in worst} - set(ranks)
        also = f"; also {name_ranks(others, self._hosts)}" if others else ""
        verb = "" if first.status.red else f"{first.status.value}: "
        return f"{name_ranks(ranks, self._hosts)}: {verb}{first.message}{also}"

    def findings(self) -> list[Finding]:
        entries, outputs = [], {}
        for rank, report in self.phase_reports:
            verb = "failed" if report.status.red else report.status.value
            entries.append((rank, (f"{verb} in {report.phase}", report.text or report.message)))
            if report.output:
                outputs[rank] = ("captured output", report.output)
        return grouped_findings(entries, self._hosts) + grouped_findings(sorted(outputs.items()), self._hosts)

    def located(self, judged: Judged) -> Judged:
        """Add the line that failed, or else the line at which the test begins."""
        for _, report in self.phase_reports:
            if report.file:
                return judged._replace(file=report.file, line=report.line_number)
        return judged._replace(file=self.case.node_id.partition("::")[0], line=self.case.line)

    def verdict(self, step: str) -> Judged:
        """The verdict on a try that is complete, or that has failed whatever else happens."""
        duration = round(self._longest, 6)
        properties = self.done[min(self.done)].properties if self.done else ()
        if self.plainly_passed:
            ranks = {"passed": to_spans(self.done)}
            return Judged(self.case.id, Status.PASSED, duration, step, ranks=ranks, properties=properties)
        statuses = self.statuses()
        present = set(statuses.values())
        status = next(filter(present.__contains__, _WORST_FIRST))
        if self.failed and not status.red:
            status = Status.FAILED
        ranks = spans_by_state({rank: own.value for rank, own in statuses.items()})
        summary = self._summary(status, statuses)
        judged = Judged(self.case.id, status, duration, step, summary, ranks=ranks, properties=properties)
        return self.located(judged._replace(findings=tuple(self.findings()))) if status.red else judged

    def _summary(self, status: Status, statuses: dict[int, Status]) -> str:
        if any(report.status.red for _, report in self.phase_reports):
            return self.headline()
        if status.red:
            return f"failed on {name_ranks((rank for rank in statuses if statuses[rank].red), self._hosts)}"
        skipping = [rank for rank in sorted(statuses) if statuses[rank] is Status.SKIPPED]
        if skipping and status is not Status.SKIPPED:
            return f"skipped on {name_ranks(skipping, self._hosts)}: {self.done[skipping[0]].reason}"
        return next((done.reason for _, done in sorted(self.done.items()) if done.status is status), "")
