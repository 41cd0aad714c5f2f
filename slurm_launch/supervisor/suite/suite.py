"""For each test: whether it is waiting, running or judged, and which world gets it."""

from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Mapping
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from slurm_launch.core.outcome import Status
from slurm_launch.results.ledger import Ledger
from slurm_launch.rundir.events import Blame, Event, Finding, Judged, Widened
from slurm_launch.supervisor.scheduling.layout import WorldKind
from slurm_launch.supervisor.scheduling.scheduler import Demand
from slurm_launch.supervisor.scheduling.slots import WorldId
from slurm_launch.supervisor.suite.case import Case
from slurm_launch.supervisor.suite.dependencies import Dependencies, PlannedTest, State
from slurm_launch.supervisor.suite.queue import Queue
from slurm_launch.supervisor.suite.tries import Failure, Tries

_FAILURES = (Status.FAILED, Status.ERROR, Status.XFAILED)


class NoTest(Enum):
    """Why a world gets no test."""

    WAIT = auto()  # For its slots, for a lock, or for a test that it has.
    FINISH = auto()  # None is left for it in this session.


class Assignment(NamedTuple):
    """One try that a world is to make."""

    case: Case
    repeat_for: str = ""  # It has no say in its own verdict, and runs for the sake of the test with this id.
    met: tuple[str, ...] = ()  # The keys of the tests that it needs, and that have passed.
    execution_count: int = 1  # As pytest-rerunfailures counts: 1, and 1 more for each failure of the test's own.


class _Agenda:
    """One world's tests in one session."""

    def __init__(self) -> None:
        self.coming: deque[Assignment] = deque()
        self.running: dict[str, Assignment] = {}
        self.ran: set[str] = set()  # The keys of the tests whose work is still there to build on.
        self.module: str | None = None  # That of its last test.


class Suite:
    """Owns the state of every test. The dispatcher calls it. Verdicts of earlier attempts stand."""

    def __init__(self, ledger: Ledger, reruns: int, in_order: bool, record: Callable[[Event], None]) -> None:
        """`in_order`: there is one world at a time, so tests go out in pytest's order."""
        self.maxfail = 0
        self.failures = sum(judged.status.red for judged in ledger.judged.values())
        self._ledger = ledger
        self._reruns = reruns
        self._most_reruns: list[int | None] = []  # For all tests of a session together.
        self._reruns_made: Counter[int] = Counter()
        self._in_order = in_order
        self._record = record
        self._entries: dict[str, PlannedTest] = {}
        self._dependencies = Dependencies()
        self._queues: dict[WorldKind, dict[int, Queue]] = {}  # By session too.
        self._agendas: dict[WorldId, _Agenda] = {}
        self._timed: dict[WorldKind, tuple[int, float]] = {}  # How many tries have ended, and what they took.

    @property
    def maxfail_reached(self) -> bool:
        return 0 < self.maxfail <= self.failures

    def __contains__(self, test: str) -> bool:
        return test in self._entries

    @property
    def any_busy(self) -> bool:
        """Whether a world that was given a test is still there."""
        return bool(self._agendas)

    def tries_of(self, test: str) -> Tries:
        return self._entries[test].tries

    def is_needed(self, case: Case) -> bool:
        return case.id in self._entries and bool(self._entries[case.id].dependents)

    def demands(self) -> dict[WorldKind, Demand]:
        demands = {}
        for kind, by_session in self._queues.items():
            queues = by_session.values()
            if tests := sum(map(len, queues)):
                unknown, seconds = sum(queue.unknown for queue in queues), sum(queue.known_seconds for queue in queues)
                count, took = self._timed.get(kind, (0, 0.0))
                fresh, parallelism = (
                    sum(len(queue.fresh) for queue in queues),
                    sum(queue.parallelism for queue in queues),
                )
                estimate = None if unknown and not count else seconds + unknown * took / max(1, count)
                demands[kind] = Demand(tests, fresh, parallelism, estimate)
        return demands

    def begin_session(self, steps: Mapping[str, list[Case]], maxfail: int, most_reruns: int | None = None) -> None:
        self.maxfail = self.maxfail or maxfail
        self._most_reruns.append(most_reruns)
        self._dependencies.begin_session(steps)

    def add(self, cases: Iterable[Case]) -> None:
        waiting: dict[tuple[WorldKind, int], list[Case]] = {}
        for case in cases:
            earlier = self._ledger.retried.get(case.id, [])
            entry = self._entries[case.id] = PlannedTest(case, Tries(case, self._reruns, earlier, self._record))
            self._reruns_made[case.session] += entry.tries.own_failures
            self._dependencies.add(entry)
            entry.tries.verdict = self._ledger.judged.get(case.id)
            if not entry.tries.verdict:
                # An experiment that the last attempt did not finish has excused nothing.
                undecided = list(takewhile(lambda retried: retried.blame is not Blame.TEST, reversed(earlier)))
                held = [each.judged for each in undecided if each.blame is Blame.UNDECIDED and each.judged.status.red]
                if case.skip or held:
                    entry.tries.add(held[-1] if held else Judged(case.id, Status.SKIPPED, summary=case.skip), Failure())
                    self.failures += bool(entry.tries.verdict and entry.tries.verdict.status.red)
            if entry.tries.verdict or self.maxfail_reached:
                entry.state = State.DONE
            else:
                waiting.setdefault((case.kind, case.session), []).append(case)
        for (kind, session), tests in waiting.items():
            queues = self._queues.setdefault(kind, {})
            if session in queues:
                for case in tests:
                    queues[session].add(case)
            else:
                queues[session] = Queue(tests, self._in_order)

    def withdraw(self, case: Case) -> bool:
        """Take a test out of the run, or skip it if it has `skip`. Returns False if it is too late for that."""
        entry = self._entries.get(case.id)
        if not (entry and entry.is_idle) or entry.tries.own_failures or entry.tries.experiment:
            return False
        if case.skip:
            entry.tries.conclude(Judged(case.id, Status.SKIPPED, summary=case.skip))
        self._take_out(entry)
        self._finish(entry)
        return True

    def relink(self, case: Case) -> None:
        """A planned test builds on other tests than was thought."""
        if (entry := self._entries.get(case.id)) and entry.is_idle:
            self._take_out(entry)
            entry.case = entry.case._replace(needs=case.needs)
            self._enqueue(entry, entry.case.kind, fresh=False)
            for need in self._dependencies.needs_of(case):
                if entry not in need.dependents:
                    need.dependents.append(entry)

    def waiting(self, kind: WorldKind | None = None, from_session: int = 0) -> list[Case]:
        idle = (entry.case for entry in self._entries.values() if entry.is_idle)
        return [case for case in idle if kind in (None, case.kind) and case.session >= from_session]

    def drop(self, cases: Iterable[Case]) -> None:
        """These waiting tests will not run."""
        for entry in (self._entries[case.id] for case in cases):
            self._take_out(entry)
            self._finish(entry)

    def add_collection_error(self, judged: Judged) -> None:
        if judged.test not in self._ledger.judged:
            self.failures += 1
            self._record(judged)

    def next_for(
        self, world: WorldId, session: int, locks: Container[str], takers: int, has_slots: bool
    ) -> Assignment | NoTest:
        """`locks` are held just now, and `takers` is the number of worlds that share this kind's tests."""
        agenda = self._agendas.get(world)
        if agenda and any(each.repeat_for or self.is_needed(each.case) for each in agenda.running.values()):
            return NoTest.WAIT  # With --no-lockstep: what comes next depends on how that ends.
        while not (agenda and agenda.coming):
            queue = self._queues.get(world.kind, {}).get(session)
            if not queue or (agenda and (world.kind.isolated or len(queue) == len(queue.fresh))):
                return NoTest.FINISH
            if not has_slots:
                return NoTest.WAIT
            long_test = queue.known_seconds / (2 * max(1, takers))  # Half a world's share.
            case = queue.take(agenda.module if agenda else None, not agenda, locks, long_test)
            if not case:  # All that is left waits for a lock. Other worlds of this kind may be enough for that.
                return NoTest.FINISH if takers > queue.parallelism and not queue.fresh else NoTest.WAIT
            if self._dependencies.is_blocked(case):
                self._entries[case.id].state = State.BLOCKED
                continue
            agenda = self._agendas.setdefault(world, _Agenda())
            agenda.module = queue.module_of(case)
            if not self._in_order:
                agenda.ran.clear()  # Its class and module may have been torn down since.
            self._put_on(agenda, self._entries[case.id])
        if agenda.coming[0].case.lock in locks:
            return NoTest.WAIT
        assignment = agenda.coming.popleft()
        agenda.running[assignment.case.id] = assignment
        return assignment

    def likely_after(self, world: WorldId, assignment: Assignment) -> Case | None:
        """The test whose fixtures should stay set up."""
        agenda, case = self._agendas[world], assignment.case
        if agenda.coming:
            return agenda.coming[0].case
        if world.kind.isolated:
            return None
        if not self._in_order and (dependent := self._dependent_of(self._entries[case.id], world)):
            return dependent.case
        queue = self._queues.get(world.kind, {}).get(case.session)
        return queue.likely_next(agenda.module or "") if queue else None

    def failed_needs(self, assignment: Assignment) -> list[str]:
        """The keys of the tests that it builds on, and that have failed, whether for themselves or as a repeat."""
        case = assignment.case
        verdicts = {need.case.key: need.tries.verdict for need in self._dependencies.needs_of(case)}
        repeats = self._entries[assignment.repeat_for or case.id].unrepeatable
        failed = [key for key, verdict in verdicts.items() if verdict and verdict.status in _FAILURES]
        return failed + [key for key in case.needs if key in repeats]

    def builds_on_its_last_tests(self, world: WorldId, session: int) -> bool:
        """Whether the world's next test needs one that has run there, and so is better off in no other."""
        agenda, queue = self._agendas.get(world), self._queues.get(world.kind, {}).get(session)
        if not agenda or agenda.coming:
            return bool(agenda)
        following = queue.likely_next("") if queue and self._in_order else None
        return bool(following and not agenda.ran.isdisjoint(following.needs))

    def on_try_ended(self, world: WorldId, case: Case, judged: Judged, failure: Failure, seconds: float) -> bool:
        """Returns whether the test has its verdict."""
        entry, agenda = self._entries[case.id], self._agendas[world]
        del agenda.running[case.id]
        agenda.ran.add(case.key)
        count, took = self._timed.get(world.kind, (0, 0.0))
        self._timed[world.kind] = (count + 1, took + seconds)
        most, before = self._most_reruns[case.session], entry.tries.own_failures
        may_rerun = most is None or self._reruns_made[case.session] < most
        entry.tries.add(_after_failed_repeats(judged, entry.unrepeatable), failure, may_rerun)
        self._reruns_made[case.session] += entry.tries.own_failures - before
        if not entry.tries.verdict:
            self._enqueue_again(entry, failure)
            return False
        self.failures += entry.tries.verdict.status.red
        self._finish(entry, world)
        if self.maxfail_reached:
            self.drop(self.waiting())
            for other in self._agendas.values():
                self._give_back(other.coming)
        return True

    def _enqueue_again(self, entry: PlannedTest, failure: Failure) -> None:
        """Tests that need only a world that is wide, or alone, share a few of those."""
        kind, experiment = entry.case.kind, entry.tries.experiment
        if experiment and experiment.failure.narrow and experiment.passed:
            self._enqueue(entry, entry.planned_kind, fresh=True)
        elif experiment and experiment.failure.narrow:
            self._enqueue(entry, kind.widened(), fresh=bool(experiment.failure.suspects))
        elif failure.blame is Blame.NEIGHBOUR:
            self._enqueue(entry, kind._replace(alone=True), fresh=bool(experiment))
        else:
            self._enqueue(entry, kind, fresh=True)

    def on_repeat_ended(self, world: WorldId, assignment: Assignment, judged: Judged | None) -> None:
        """`judged` is set for a repeat that went wrong by itself. It is not made again for that test."""
        agenda, key = self._agendas[world], assignment.case.key
        del agenda.running[assignment.case.id]
        agenda.ran.add(key)
        if judged:
            self._entries[assignment.repeat_for].unrepeatable[key] = judged

    def cut_off(self, world: WorldId, case: Case, judged: Judged) -> None:
        """A verdict that no further try can change."""
        del self._agendas[world].running[case.id]
        entry = self._entries[case.id]
        entry.tries.conclude(judged)
        self.failures += judged.status.red
        self._finish(entry)

    def widen(self, case: Case, world: WorldId | None = None) -> None:
        """Move a test that waits, or that `world` has, to the worlds that see all GPUs."""
        entry = self._entries[case.id]
        if world:
            del self._agendas[world].running[case.id]
        self._take_out(entry)
        self._record(Widened(case.id))
        self._enqueue(entry, case.kind.widened(), fresh=bool(entry.tries.experiment))

    def take_back(self, world: WorldId, case: Case) -> None:
        """The world cannot run this test that it was given. A fresh one gets it."""
        del self._agendas[world].running[case.id]
        self._enqueue(self._entries[case.id], case.kind, fresh=True)

    def retire(self, world: WorldId) -> None:
        """The world runs no more tests in this session. Those that it has not finished wait for another."""
        if agenda := self._agendas.get(world):
            self._give_back(agenda.coming)
            self._give_back(deque(agenda.running.values()))
            agenda.running.clear()
            agenda.ran.clear()

    def forget(self, world: WorldId) -> None:
        """It has retired, and is now gone."""
        self._agendas.pop(world, None)

    def _give_back(self, assignments: deque[Assignment]) -> None:
        while assignments:
            assignment = assignments.pop()
            if not assignment.repeat_for:
                entry = self._entries[assignment.case.id]
                self._enqueue(entry, entry.case.kind, fresh=bool(entry.tries.experiment or entry.tries.own_failures))

    def _enqueue(self, entry: PlannedTest, kind: WorldKind, fresh: bool) -> None:
        if self.maxfail_reached:
            entry.state = State.DONE
            return
        if kind != entry.case.kind:
            entry.unrepeatable.clear()
        entry.case, entry.state = entry.case._replace(kind=kind), State.WAITING
        queues = self._queues.setdefault(kind, {})
        queues.setdefault(entry.case.session, Queue((), self._in_order)).put_back(entry.case, fresh)

    def _take_out(self, entry: PlannedTest) -> None:
        if entry.state is State.WAITING:
            self._queues[entry.case.kind][entry.case.session].remove(entry.case)
        entry.state = State.RUNNING

    def _finish(self, entry: PlannedTest, world: WorldId | None = None) -> None:
        """The tests that have waited for this one follow it in its world, where their kind allows."""
        entry.state = State.DONE
        ready = [each for each in entry.dependents if each.is_idle and not self._dependencies.is_blocked(each.case)]
        for dependent in ready:
            if world and not self._in_order and dependent.case.kind == world.kind and not world.kind.isolated:
                self._take_out(dependent)
                self._put_on(self._agendas[world], dependent)
        for dependent in reversed(ready):
            if dependent.state is State.BLOCKED:
                self._enqueue(dependent, dependent.case.kind, fresh=False)

    def _dependent_of(self, entry: PlannedTest, world: WorldId) -> PlannedTest | None:
        return next(
            (each for each in entry.dependents if each.case.kind == world.kind and each.state is not State.DONE), None
        )

    def _put_on(self, agenda: _Agenda, entry: PlannedTest) -> None:
        """The test, and before it the repeats that it needs in this world."""
        case, entry.state = entry.case, State.RUNNING
        present = agenda.ran
        if case.needs and agenda.coming:
            present = present.union(each.case.key for each in agenda.coming)
        repeats = self._dependencies.steps_before(case, present)
        repeats |= {suspect.case.key: suspect.case for suspect in entry.tries.suspects_to_replay}
        for step in sorted(repeats.values(), key=lambda step: step.position):
            if step.key not in entry.unrepeatable:
                agenda.coming.append(Assignment(step, case.id, self._dependencies.met(step)))
        agenda.coming.append(Assignment(case, "", self._dependencies.met(case), entry.tries.own_failures + 1))


def _after_failed_repeats(judged: Judged, repeats: Mapping[str, Judged]) -> Judged:
    """A skip for want of a step would hide the test."""
    if not repeats or judged.status not in (Status.SKIPPED, Status.FAILED, Status.ERROR):
        return judged
    step = next(iter(repeats.values()))
    why = f"{step.test}, which was repeated for this test, failed: {step.summary}"
    if judged.status is Status.SKIPPED:
        return judged._replace(status=Status.ERROR, summary=why, findings=step.findings)
    return judged._replace(findings=(*judged.findings, Finding(why)))
