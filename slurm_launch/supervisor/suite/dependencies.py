"""Which planned test builds on which, and what must be repeated for a test in a new world."""

from collections.abc import Container, Mapping
from enum import Enum, auto

from slurm_launch.core.outcome import Status
from slurm_launch.rundir.events import Judged
from slurm_launch.supervisor.suite.case import Case
from slurm_launch.supervisor.suite.tries import Tries

_PASSES = (Status.PASSED, Status.XPASSED)


class State(Enum):
    """Where a test is."""

    WAITING = auto()  # In its kind's queue.
    BLOCKED = auto()  # Until the tests that it needs are done.
    RUNNING = auto()  # A world has it, or is to run it next.
    DONE = auto()  # It has its verdict, or it never will.


class PlannedTest:
    """One test of the run. Only the `Suite` changes it."""

    def __init__(self, case: Case, tries: Tries) -> None:
        self.case = case
        self.tries = tries
        self.planned_kind = case.kind
        self.state = State.WAITING
        self.dependents: list[PlannedTest] = []
        self.unrepeatable: dict[str, Judged] = {}  # By key, the repeats for its sake that have failed.

    @property
    def is_idle(self) -> bool:
        return self.state in (State.WAITING, State.BLOCKED)


class Dependencies:
    """The suite's index of tests by their keys, which is how one test names another."""

    def __init__(self) -> None:
        self._by_key: dict[tuple[int, str], list[PlannedTest]] = {}  # By session too.
        self._steps: list[Mapping[str, list[Case]]] = []  # By session and key, whether they are planned or not.

    def begin_session(self, steps: Mapping[str, list[Case]]) -> None:
        self._steps.append(steps)

    def add(self, entry: PlannedTest) -> None:
        self._by_key.setdefault((entry.case.session, entry.case.key), []).append(entry)
        for need in self.needs_of(entry.case):
            need.dependents.append(entry)

    def needs_of(self, case: Case) -> list[PlannedTest]:
        """Of a test with several sizes, the one of this size is meant if it has that."""
        found = []
        for key in case.needs:
            entries = self._by_key.get((case.session, key), [])
            found += [entry for entry in entries if entry.case.ranks == case.ranks] or entries
        return found

    def is_blocked(self, case: Case) -> bool:
        return any(need.state is not State.DONE for need in self.needs_of(case))

    def _step(self, case: Case, key: str) -> Case | None:
        """The test with this key that `case` builds on, unless that has not passed. One that is not planned may."""
        entries = self.needs_of(case._replace(needs=(key,)))
        if not all(entry.tries.verdict and entry.tries.verdict.status in _PASSES for entry in entries):
            return None
        steps = [entry.case for entry in entries] or [
            step for step in self._steps[case.session].get(key, ()) if not step.skip
        ]
        return next((step for step in steps if step.ranks == case.ranks), next(iter(steps), None))

    def met(self, case: Case) -> tuple[str, ...]:
        """A step that is not planned, and is repeated here, must pass here."""
        steps = filter(None, (self._step(case, key) for key in case.needs))
        return tuple(step.key for step in steps if (case.session, step.key) in self._by_key or step.ranks != case.ranks)

    def steps_before(self, case: Case, present: Container[str]) -> dict[str, Case]:
        steps, seen, to_see = {}, set(), list(case.needs)
        while to_see:
            key = to_see.pop()
            if key not in seen and key not in present:
                seen.add(key)
                to_see += [need for step in self._steps[case.session].get(key, ()) for need in step.needs]
                if (step := self._step(case, key)) and step.ranks == case.ranks:
                    steps[key] = step
        return steps
