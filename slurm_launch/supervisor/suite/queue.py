"""The tests that wait for one kind of world, and the order in which they are handed out."""

from collections import deque
from collections.abc import Callable, Container, Iterable

from slurm_launch.supervisor.suite.case import Case


class Queue:
    """The waiting tests of one kind and session.

    With `in_order`, they go out in pytest's order, since with one world no other order would be faster.
    """

    def __init__(self, cases: Iterable[Case], in_order: bool) -> None:
        self.fresh: deque[Case] = deque()  # Each needs a world that has run nothing.
        self.known_seconds = 0.0
        self.unknown = 0  # How many have no duration.
        self._in_order = in_order
        self._waiting: dict[str, Case] = {}  # By id. A test that is taken leaves `_modules` later, in `_head_of`.
        self._locked: dict[str, deque[Case]] = {}
        self._modules: dict[str, deque[Case]] = {}
        self._unclaimed: deque[str] = deque()  # Modules that no world has begun.
        self._longest: list[Case] = []  # The longest last.
        self._count = 0
        cases = list(cases)
        for case in cases:
            self._enqueue(case, deque.append)
        if not in_order:
            timed = (case for case in reversed(cases) if case.seconds and case.id in self._waiting)
            self._longest = sorted(timed, key=lambda case: case.seconds or 0)
            totals = {name: sum(case.seconds or 0 for case in module) for name, module in self._modules.items()}
            self._unclaimed = deque(sorted(self._modules, key=lambda name: -totals[name]))

    def __len__(self) -> int:
        return self._count

    def module_of(self, case: Case) -> str:
        return "" if self._in_order else case.node_id.partition("::")[0]

    @property
    def parallelism(self) -> int:
        """How many of these could run at once."""
        return len(self.fresh) + len(self._waiting) + len(self._locked)

    def put_back(self, case: Case, fresh: bool) -> None:
        self._enqueue(case, deque.appendleft, fresh)

    def add(self, case: Case) -> None:
        self._enqueue(case, deque.append)

    def remove(self, case: Case) -> None:
        self._tally(case, -1)
        if self._waiting.pop(case.id, None):
            return
        if case in self.fresh:
            self.fresh.remove(case)
            return
        self._locked[case.lock].remove(case)
        if not self._locked[case.lock]:
            del self._locked[case.lock]

    def _enqueue(self, case: Case, add: Callable[[deque[Case], Case], None], fresh: bool = False) -> None:
        self._tally(case, 1)
        if fresh or case.kind.isolated:
            add(self.fresh, case)
        elif case.lock and not self._in_order:
            add(self._locked.setdefault(case.lock, deque()), case)
        else:
            self._waiting[case.id] = case
            add(self._modules.setdefault(self.module_of(case), deque()), case)

    def _tally(self, case: Case, change: int) -> None:
        self._count += change
        if case.seconds is None:
            self.unknown += change
        else:
            self.known_seconds += change * case.seconds

    def take(self, module: str | None, unused: bool, busy_locks: Container[str], long: float) -> Case | None:
        """The next test for a world, or None if all that are left wait for a lock or for a fresh world.

        `module` is that of the world's last test. A test of `long` seconds or more goes first, or it would end last.
        """
        case = self._take_fresh(busy_locks) if unused else None
        if not case and self._locked:
            case = self._take_locked(busy_locks)
        if not case:
            case = self._take_plain(module, long)
        if case:
            self._tally(case, -1)
        return case

    def _take_fresh(self, busy_locks: Container[str]) -> Case | None:
        case = next((case for case in self.fresh if case.lock not in busy_locks), None)
        if case:
            self.fresh.remove(case)
        return case

    def _take_locked(self, busy_locks: Container[str]) -> Case | None:
        """These go first, since they cannot be made to overlap later."""
        lock = next((lock for lock in self._locked if lock not in busy_locks), None)
        if lock is None:
            return None
        case = self._locked[lock].popleft()
        if not self._locked[lock]:
            del self._locked[lock]
        return case

    def _take_plain(self, module: str | None, long: float) -> Case | None:
        while self._longest and self._waiting.get(self._longest[-1].id) is not self._longest[-1]:
            self._longest.pop()
        if self._longest and (self._longest[-1].seconds or 0) >= long:
            case: Case | None = self._longest.pop()
        else:
            case = self._next_plain(module, claim=True)
        if case:
            del self._waiting[case.id]
        return case

    def likely_next(self, module: str) -> Case | None:
        """What a world that is in this module would most likely get next."""
        if case := self._next_plain(module, claim=False):
            return case
        return next((tests[0] for tests in self._locked.values()), None)

    def _next_plain(self, module: str | None, claim: bool) -> Case | None:
        """From the world's own module, or else from one that nobody has begun, or else from any."""
        if not self._waiting:
            return None
        if module is not None and (case := self._head_of(module)):
            return case
        while self._unclaimed:
            case = self._head_of(self._unclaimed[0])
            if claim or not case:
                self._unclaimed.popleft()
            if case:
                return case
        while self._modules:
            name = next(iter(self._modules))
            if case := self._head_of(name):
                if claim:
                    self._modules[name] = self._modules.pop(name)  # The next world that runs dry helps with another.
                return case
        return None

    def _head_of(self, module: str) -> Case | None:
        """A module's first waiting test. A module that has none left is removed."""
        tests = self._modules.get(module)
        while tests and self._waiting.get(tests[0].id) is not tests[0]:
            tests.popleft()
        if not tests:
            self._modules.pop(module, None)
        return tests[0] if tests else None
