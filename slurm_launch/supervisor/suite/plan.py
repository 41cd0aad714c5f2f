"""Keeps the suite and the journal's plan in step with what the worlds collect, in each pytest session."""

from collections.abc import Iterable

from slurm_launch.core.outcome import UsageError
from slurm_launch.core.protocol import Item, Settings
from slurm_launch.core.run_options import RunOptions
from slurm_launch.rundir.events import Planned, Replanned, Widened
from slurm_launch.rundir.spec import names_pytest
from slurm_launch.supervisor.attempt import Attempt
from slurm_launch.supervisor.scheduling.layout import Layout, Shape, WorldKind
from slurm_launch.supervisor.suite.case import Case, Shaper
from slurm_launch.supervisor.suite.catalogue import Catalogue, Listing, function_of
from slurm_launch.supervisor.suite.selection import Selector
from slurm_launch.supervisor.suite.suite import Suite


class Plan:
    """A catalogue for each session. The dispatcher calls it."""

    def __init__(self, attempt: Attempt, layout: Layout, suite: Suite) -> None:
        self.runs_a_script = not names_pytest(attempt.spec.judged.command)  # That may run pytest several times.
        self.selector = Selector(attempt.spec.selection)
        self.sessions: list[Catalogue] = []
        self.items: dict[str, list[Item]] = {}  # By digest, so that later worlds need not send theirs.
        self.to_collect: list[WorldKind] = []  # Each is needed for its collection alone, even if no test waits for it.
        self._attempt = attempt
        self._layout = layout
        self._suite = suite
        self._seeks_lost_tests = False
        self._uncollected: list[Settings] = []

    def first_kind(self, kind: WorldKind) -> WorldKind:
        """The kind of the world that is to make the first plan. Call this before any has."""
        self.to_collect = [self._seeing_all_gpus(kind)]
        return self.to_collect[0]

    def _seeing_all_gpus(self, kind: WorldKind) -> WorldKind:
        place = self._layout.place(kind, range(len(self._layout)))
        is_confined = kind.is_confined(self._attempt.options.side_by_side)
        return kind.widened() if place and is_confined and self._layout.is_narrow(kind, place) else kind

    def add(self, session: int, listing: Listing) -> dict[str, int]:
        """Take in a world's collection. Returns each test's position in it, by its key."""
        if session == len(self.sessions):
            self._begin_session(session, listing)
        elif not listing.report.settings.collect_only:
            added, withdrawn, relinked = self.sessions[session].add(listing)
            gone = tuple(
                case.id for case in map(self._as_planned, withdrawn) if self._suite.withdraw(case) and not case.skip
            )
            added = self._named(added)
            if added or gone:
                self._attempt.record(Replanned(session, tuple(case.id for case in added), gone))
                self._add_to_suite(added)
            for case in relinked:
                self._suite.relink(self._as_planned(case))
        self._plan_more_collections()
        return self.sessions[session].positions(listing)

    def _begin_session(self, session: int, listing: Listing) -> None:
        attempt, settings = self._attempt, listing.report.settings
        if settings.pytest_split_active and attempt.options.splits:
            raise UsageError("both slurm-launch and pytest-split are told to split the tests; choose one")
        shaper = Shaper(self._layout, listing.report.conventions, attempt.options.test_ranks)
        catalogue = Catalogue(session, listing, attempt.spec.selection, self.selector, shaper)
        self.sessions.append(catalogue)
        self._suite.begin_session(catalogue.cases_of, settings.maxfail, settings.max_suite_reruns)
        cases = self._named(catalogue.first_cases())
        self._withdraw_lost_tests(session, cases)
        modules = {item.id for item in listing.items if item.skip}
        tests = tuple(case.id for case in cases if case.id not in modules)
        attempt.record(_planned(tests, settings, session, catalogue.shard.cut_from))
        if not settings.collect_only:
            self._add_to_suite(cases)

    def _withdraw_lost_tests(self, session: int, cases: list[Case]) -> None:
        """An earlier attempt may have planned other parameters: drawn ones, or those of a world of another size."""
        ledger, tests = self._attempt.ledger, {case.id for case in cases}
        lost = [
            test
            for test, own in ledger.planned.items()
            if own == session and test not in tests and test not in ledger.judged
        ]
        if lost:
            self._seeks_lost_tests = True
            functions = set(map(function_of, tests))
            self._attempt.record(
                Replanned(session, withdrawn=tuple(test for test in lost if function_of(test) in functions))
            )

    def _named(self, cases: Iterable[Case]) -> list[Case]:
        return [_in_its_session(case) if case.id in self._suite else case for case in cases]

    def _as_planned(self, case: Case) -> Case:
        return _in_its_session(case) if _in_its_session(case).id in self._suite else case

    def _add_to_suite(self, cases: list[Case]) -> None:
        wide = set(self._attempt.spec.selection.wide)
        for position, case in enumerate(cases):
            if case.id in wide and not case.sized_by_user and (kind := self._seeing_all_gpus(case.kind)).wide:
                cases[position] = case._replace(kind=kind)
                self._attempt.record(Widened(case.id))
        self._suite.add(cases)

    def _plan_more_collections(self) -> None:
        unmatched = bool(self.selector.unmatched())
        sizes = {
            size
            for catalogue in self.sessions
            if not catalogue.settings.collect_only
            for size in catalogue.sizes_to_collect(unmatched or self._seeks_lost_tests)
        }
        self.to_collect = [
            self._seeing_all_gpus(WorldKind(Shape(size))) for size in sorted(sizes) if size <= len(self._layout)
        ]
        if unmatched and not (self.to_collect or self.runs_a_script):
            self.check_selection()

    def give_up_on(self, kind: WorldKind, from_session: int) -> None:
        """No world of this kind gets to these sessions, so their tests do not run."""
        if from_session < len(self.sessions):
            self._suite.drop(self._suite.waiting(kind, from_session))
            self.stop_collecting(kind, from_session)

    def stop_collecting(self, kind: WorldKind, from_session: int) -> None:
        """No world of this kind will give a whole collection, so the first one must do for its size."""
        for catalogue in self.sessions[from_session:]:
            catalogue.give_up_on(kind.shape.ranks)
        self._plan_more_collections()

    def record_no_tests(self, settings: Settings) -> None:
        """After errors in collection, which pytest's cache must still learn of."""
        if not self.sessions:
            self._uncollected = [settings]
            self._attempt.record(_planned((), settings, 0, ""))

    @property
    def settings(self) -> list[Settings]:
        """Those of each session."""
        return [catalogue.settings for catalogue in self.sessions] or self._uncollected

    def check_selection(self) -> None:
        """Call this once no further collection can come."""
        if missing := self.selector.unmatched():
            raise UsageError("\n".join(["these match no test that the command collects:", *missing]))
        if idle := self.selector.idle_waives():
            self._attempt.warn("\n".join(["these waives match no test:", *idle]))

    def limit_of(self, case: Case) -> float:
        """pytest-timeout's limit stands in for ours. If both are given, the shorter holds."""
        options = self._attempt.options
        ours, theirs = options.test_timeout, self.sessions[case.session].settings.timeout
        if case.timeout is not None or not theirs:
            return case.timeout or ours
        return min(ours, theirs) if options.was_given(RunOptions.test_timeout) else theirs


def _in_its_session(case: Case) -> Case:
    """The name of a test that an earlier session has too."""
    return case._replace(id=f"{case.id} (session {case.session + 1})")


def _planned(tests: tuple[str, ...], settings: Settings, session: int, cut_from: str) -> Planned:
    return Planned(
        tests=tests,
        collect_only=settings.collect_only,
        uncaptured=settings.uncaptured,
        junit_path=settings.junit_path,
        junit_prefix=settings.junit_prefix,
        cut_from=cut_from,
        session=session,
        rootdir=settings.rootdir,
        fail_on_flaky=settings.fail_on_flaky,
        summarising=settings.summarising,
        caching=settings.caching,
    )
