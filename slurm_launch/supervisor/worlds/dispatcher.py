"""Hands the run's tests to its worlds, and takes back those that must run again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from slurm_launch.core.outcome import Status
from slurm_launch.core.protocol import Item, Settings
from slurm_launch.rundir.events import Judged
from slurm_launch.rundir.spec import names_pytest
from slurm_launch.supervisor.attempt import Attempt
from slurm_launch.supervisor.scheduling.scheduler import ScheduledWorld, Scheduler
from slurm_launch.supervisor.steps.step import Step
from slurm_launch.supervisor.suite.planner import Planner
from slurm_launch.supervisor.suite.results import Results
from slurm_launch.supervisor.suite.selection import Case


class Dispatcher:
    """Keeps the plan, the results and the scheduler in step with each other, for all worlds of an attempt."""

    def __init__(self, attempt: Attempt, scheduler: Scheduler, start_world: Callable[[ScheduledWorld], None]) -> None:
        self.scheduler = scheduler
        self.runs_a_script = not names_pytest(attempt.spec.judged.command)
        self.planner = Planner(attempt.spec.selection, attempt.options, attempt.record, self.runs_a_script)
        self.results = Results(attempt.ledger, attempt.options.reruns, attempt.record)
        self._attempt = attempt
        self._start_world = start_world
        self._any_finished_cleanly = False
        self._sleepers: set[Step] = set()

    @property
    def can_conclude(self) -> bool:
        """A green run needs a session that ended well, and only a script's end shows all its sessions."""
        if not self.planner.sessions:
            return False
        if self._any_finished_cleanly or self.results.maxfail_reached:
            return True
        return self.results.red and not self.runs_a_script

    def plan(self, items: Sequence[Item], settings: Settings, serial: bool) -> None:
        """Turn a session's collection into waiting tests."""
        self.results.maxfail = self.results.maxfail or settings.maxfail
        for flag in settings.per_rank_report_flags:
            self._attempt.warn(
                f"the file of {flag} shows one rank of one step, and may be green; use the run's reports"
            )
        to_run = []
        for case in self.planner.plan(items, settings, len(self.scheduler.hosts), serial):
            if case.skip:
                self.results.add_verdict(case, Judged(case.id, Status.SKIPPED, summary=case.skip))
            elif not self.results.is_done(case) and not self.results.maxfail_reached:
                to_run.append(case)
        self.scheduler.add(len(self.planner.sessions) - 1, to_run)

    def test_ended(self, world: ScheduledWorld, case: Case, seconds: float | None = None) -> None:
        self.scheduler.test_ended(world, case, seconds)
        if self.results.maxfail_reached:
            self.scheduler.clear()
            self._wake_all()
        elif case.lock:
            self._wake_all()

    def put_back(self, case: Case, fresh: bool) -> None:
        if not self.results.maxfail_reached:
            self.scheduler.put_back(case, fresh)
            self._wake_all()

    def retire(self, world: ScheduledWorld, unfinished: Sequence[Case]) -> None:
        """The world takes no more tests. Those that it was given and has not finished go to another."""
        for case in reversed(unfinished):
            self.test_ended(world, case)
            self.put_back(case, fresh=False)
        self.scheduler.stop_assigning(world)
        self.start_worlds()

    def finished_cleanly(self, world: ScheduledWorld, last_session: int) -> None:
        """The world's command has run to its end."""
        self._any_finished_cleanly = True
        self.planner.check_selection()
        # A script that has left out a session here would do so in every other world of this kind.
        self.scheduler.clear(world.kind, from_session=last_session + 1)

    def free_slots(self, world: ScheduledWorld) -> None:
        self.scheduler.release_slots(world)
        self._wake_all()
        self.start_worlds()

    def start_worlds(self) -> None:
        for world in self.scheduler.worlds_to_start(self._attempt.clock.now()):
            self._start_world(world)

    @contextmanager
    def waking(self, step: Step) -> Iterator[Callable[[], bool]]:
        """Wake this step's world when slots or a lock come free. Yields a function that says whether they have."""
        self._sleepers.add(step)
        try:
            yield lambda: step not in self._sleepers
        finally:
            self._sleepers.discard(step)

    def _wake_all(self) -> None:
        sleepers, self._sleepers = self._sleepers, set()
        for step in sleepers:
            step.changes.notify()
