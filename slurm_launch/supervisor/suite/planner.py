"""The run's plan: from each pytest session's collection to the cases that are to run."""

from collections.abc import Callable, Sequence

from slurm_launch.core.outcome import UsageError
from slurm_launch.core.protocol import Item, Settings
from slurm_launch.core.run_options import RunOptions
from slurm_launch.rundir.events import (
    Caching,
    Event,
    Notice,
    Planned,
    Summarising,
)
from slurm_launch.rundir.spec import Selection
from slurm_launch.supervisor.suite.selection import Case, Selector, keys_of


class Planner:
    """Turns each session's collection into cases, the first time that any world gets there."""

    def __init__(
        self, selection: Selection, options: RunOptions, record: Callable[[Event], None], runs_a_script: bool
    ) -> None:
        """`runs_a_script`: the command is a script, which may run pytest several times. Each is a session."""
        self.selector = Selector(selection)
        self.sessions: list[Settings] = []
        self.listings: dict[str, list[Item]] = {}  # By digest, so that later worlds need not send theirs.
        self._options = options
        self._record = record
        self._runs_a_script = runs_a_script
        self._ids: set[str] = set()
        self._positions: dict[str, dict[str, int]] = {}
        self._checked = False

    def positions(self, digest: str) -> dict[str, int]:
        """Each test's position in a collection, by its key."""
        if digest not in self._positions:
            self._positions[digest] = {key: position for position, key in enumerate(keys_of(self.listings[digest]))}
        return self._positions[digest]

    def plan(self, items: Sequence[Item], settings: Settings, pool_size: int, serial: bool) -> list[Case]:
        if settings.pytest_split_active and self._options.splits:
            raise UsageError("both slurm-launch and pytest-split are told to split the tests; choose one")
        session = len(self.sessions)
        self.sessions.append(settings)
        default_size = self._options.test_ranks or (1 if serial else pool_size)
        cases = self.selector.select(items, default_size, pool_size)
        if session:
            cases = [self._in_later_session(case, session) for case in cases]
        if not self._runs_a_script:
            self.check_selection()
        modules = {item.id for item in items if item.skip}
        self._record(self._planned(tuple(case.id for case in cases if case.id not in modules), settings, session))
        if settings.collect_only:
            return []
        self._ids.update(case.id for case in cases)
        return cases

    def _in_later_session(self, case: Case, session: int) -> Case:
        if case.id in self._ids:
            case = case._replace(id=f"{case.id} (session {session + 1})")
        return case._replace(session=session)

    def plan_nothing(self, settings: Settings) -> None:
        """Record an empty plan after errors in collection, which pytest's cache must still learn of."""
        if not self.sessions:
            self._record(self._planned((), settings, 0))

    def _planned(self, tests: tuple[str, ...], settings: Settings, session: int) -> Planned:
        return Planned(
            tests=tests,
            collect_only=settings.collect_only,
            uncaptured=settings.uncaptured,
            junit_path=settings.junit_path,
            junit_prefix=settings.junit_prefix,
            cut_from=self.selector.cut_from,
            session=session,
            rootdir=settings.rootdir,
            fail_on_flaky=settings.fail_on_flaky,
            summarising=Summarising(*(getattr(settings, name) for name in Summarising._fields)),
            caching=Caching(**vars(settings.cache)),
        )

    def check_selection(self) -> None:
        """Call this once all sessions are known."""
        if not self._checked:
            self._checked = True
            self.selector.check_all_found()
            if idle := self.selector.idle_waives():
                self._record(Notice(idle, warning=True))

    def limit_of(self, case: Case) -> float:
        """pytest-timeout's limit stands in for ours. If both are given, the shorter holds."""
        ours, theirs = self._options.test_timeout, self.sessions[case.session].timeout
        if case.timeout is not None or not theirs:
            return case.timeout or ours
        return min(ours, theirs) if self._options.was_given(RunOptions.test_timeout) else theirs
