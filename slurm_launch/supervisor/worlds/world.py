"""The life of one world, from top to bottom: start, collect, tests, end."""

import asyncio
from collections.abc import Callable

from slurm_launch.core import protocol
from slurm_launch.core.clock import format_duration
from slurm_launch.core.names import name_ranks, plural
from slurm_launch.core.outcome import LaunchError, Outcome, Status, UsageError
from slurm_launch.rundir.events import Judged, Notice, Running
from slurm_launch.supervisor.attempt import Attempt
from slurm_launch.supervisor.cluster.clock import NEVER
from slurm_launch.supervisor.diagnosis.incident import KILLED_CODES, Cause, Incident, Stage
from slurm_launch.supervisor.scheduling.scheduler import NoTest, ScheduledWorld
from slurm_launch.supervisor.steps.step import Step
from slurm_launch.supervisor.suite.lockstep import Lockstep, Session
from slurm_launch.supervisor.suite.selection import Case
from slurm_launch.supervisor.suite.test_run import TestRun
from slurm_launch.supervisor.worlds.dispatcher import Dispatcher
from slurm_launch.supervisor.worlds.judge import Judge
from slurm_launch.supervisor.worlds.side_messages import SideMessages

# A short --test-timeout is meant for tests. Starting Python and MPI takes what it takes.
MIN_SESSION_TIMEOUT = 20.0
_EXIT_TIMEOUT = 1.0  # For `coverage run` and atexit, in a world whose MPI_Finalize may never return.
_RUN_AHEAD = 64  # With --no-lockstep, how many tests a rank may be ahead of the slowest.


class WorldFailed(Exception):
    """The world cannot go on."""

    def __init__(self, incident: Incident) -> None:
        self.incident = incident


class World:
    """One step of the judged role, running tests in lockstep."""

    def __init__(
        self,
        attempt: Attempt,
        dispatcher: Dispatcher,
        scheduled: ScheduledWorld,
        step: Step,
        lockstep: Lockstep,
        judge: Judge,
        side_messages: SideMessages,
    ) -> None:
        self.lockstep = lockstep
        self.judge = judge
        self._attempt = attempt
        self._dispatcher = dispatcher
        self._scheduled = scheduled
        self._step = step
        self._side_messages = side_messages
        self._pytest_ranks = range(step.command_ranks)
        self._clock, self._options = attempt.clock, attempt.options
        self._session_limit = max(self._options.test_timeout, MIN_SESSION_TIMEOUT)

    async def run(self) -> None:
        try:
            if self._step.request.prestarted:
                await self._wait_for_its_turn()
            while True:
                session = self.lockstep.session(self.lockstep.current)
                positions = await self._collect(session)
                if positions is None:
                    self._retire()
                    return
                if not await self._run_tests(positions):
                    await self._close_early(session)
                    return
                if not await self._close(session):
                    self._dispatcher.finished_cleanly(self._scheduled, session.number)
                    return
                self.lockstep.current += 1
        except WorldFailed as failure:
            await self.judge.handle_incident(failure.incident)
            self._retire()
        finally:
            self._side_messages.close()

    def _retire(self) -> None:
        unfinished = [test.case for test in self.lockstep.tests.values()]
        self.lockstep.tests.clear()
        self._dispatcher.retire(self._scheduled, unfinished)

    async def _until(self, condition: Callable[[], object], deadline: Callable[[], float] = lambda: NEVER) -> bool:
        """Handle the ranks' messages until the condition holds. Returns False if the deadline passes first."""
        inbox, lockstep, now = self._step.inbox, self.lockstep, self._clock.now()
        while not condition():
            if inbox:
                rank, message = inbox.popleft()
                lockstep.handle(rank, message, now)
                if lockstep.incident:
                    raise WorldFailed(lockstep.incident)
                if isinstance(message, protocol.TryFinished):
                    continue
                await self._side_messages.handle(lockstep.session_of(rank), rank, message)
            elif now >= (end := deadline()):
                return False
            else:
                await self._clock.wait(self._step.changes, end)
            now = self._clock.now()
        return True

    async def _within(self, seconds: float, condition: Callable[[], object]) -> bool:
        end = self._clock.now() + seconds
        return await self._until(condition, lambda: end)

    async def _require(self, condition: Callable[[], object], session: Session) -> None:
        """Wait for a condition outside any test. The world fails if that takes longer than the session's limit."""
        end, grace = self._clock.now() + self._session_limit, self._options.failure_grace

        def deadline() -> float:
            return end if session.grace_from is None else min(end, session.grace_from + grace)

        if not await self._until(condition, deadline):
            if deadline() < end:
                raise WorldFailed(self.lockstep.describe(Cause.GRACE_EXPIRED, self._clock.now(), limit=grace))
            raise WorldFailed(self.lockstep.describe(Cause.TIMEOUT, self._clock.now(), limit=self._session_limit))

    async def _wait_for_other_worlds(self) -> None:
        """Wait until another world has let go of its slots or of a lock."""
        with self._dispatcher.waking(self._step) as woken:
            await self._until(woken)

    async def _wait_for_its_turn(self) -> None:
        """pytest has started while the last world was at work. The user's code must wait until the slots are free."""
        session = self.lockstep.session(0)
        await self._require(lambda: len(session.started) == len(self._pytest_ranks), session)
        while not self._scheduled.has_slots:
            await self._wait_for_other_worlds()
        self._step.send(protocol.Proceed(), self._pytest_ranks)

    async def _collect(self, session: Session) -> dict[str, int] | None:
        """Returns each test's position in this world's collection, or None if the cluster has spoilt that."""
        dispatcher, planner, collection = self._dispatcher, self._dispatcher.planner, session.collection
        await self._require(lambda: len(collection.reports) == len(self._pytest_ranks), session)
        session.grace_from = None
        for rank, report in collection.reports.items():
            self._check_mpi_size(rank, report.mpi_size)
        if collection.errors and await self.judge.is_cluster_to_blame_for_collection():
            return None
        first = collection.reports[0]
        self.judge.record_collection_errors(collection)
        if collection.errors and not first.settings.continue_on_collection_errors:
            planner.plan_nothing(first.settings)
            raise LaunchError(Outcome.FAILED, f"{plural(len(collection.errors), 'error')} during collection")
        if ranks := collection.to_ask():
            self._step.send(protocol.ListItems(planner.selector.needs_keywords), ranks)
            digests = [collection.reports[rank].digest for rank in ranks]
            await self._require(lambda: all(digest in planner.listings for digest in digests), session)
        items = collection.agreed()
        if session.number == len(planner.sessions):
            dispatcher.plan(items, first.settings, first.conventions.unmarked_serial)
        dispatcher.scheduler.collected(self._scheduled, session.number, self._clock.now())
        session.stage = Stage.TESTING
        return planner.positions(first.digest)

    def _check_mpi_size(self, rank: int, size: int) -> None:
        hosts = self._step.hosts
        if size in (0, len(hosts)) or (options := self._step.request.role.options).scrub_mpi_env:
            return
        raise UsageError(
            f"MPI's world has size {size} for {name_ranks([rank], hosts)}, but the step has {len(hosts)} ranks\n"
            f"{self._attempt.allocation.mpi_advice(options)}"
        )

    async def _run_tests(self, positions: dict[str, int]) -> bool:
        """Returns whether the world may go on to the end of its session."""
        tests = self.lockstep.tests
        while True:
            no_test = await self._hand_out(positions)
            self._dispatcher.start_worlds()
            if tests:
                position, test = next(iter(tests.items()))
                await self._wait_for_test(test)
                if not await self.judge.finish_try(position):
                    return False
            elif no_test is NoTest.FINISH:
                return True
            else:
                await self._wait_for_other_worlds()

    async def _hand_out(self, positions: dict[str, int]) -> NoTest | None:
        """Send the ranks as many tests as they may have at once. If the scheduler has none, returns why."""
        dispatcher, step, tests = self._dispatcher, self._step, self.lockstep.tests
        most = 1
        if self._options.no_lockstep:
            most = 2 if self._options.side_by_side else _RUN_AHEAD
        while len(tests) < most:
            case = dispatcher.scheduler.next_test(self._scheduled)
            if isinstance(case, NoTest):
                return case
            position = positions.get(case.key)
            if position is None:
                self._fail_missing(case)
                continue
            following = dispatcher.scheduler.likely_next(self._scheduled)
            limit = dispatcher.planner.limit_of(case)
            tests[position] = TestRun(case, step.hosts, len(self._pytest_ranks), limit, last=not following)
            execution_count = dispatcher.results.own_failures(case) + 1
            if execution_count > 1:
                await asyncio.sleep(case.rerun_delay)
            hint = positions.get(following.key) if following else None
            step.send(protocol.RunTest(position, hint, bool(case.waive), execution_count), self._pytest_ranks)
        return None

    def _fail_missing(self, case: Case) -> None:
        summary = "the first step collected this test, but a later one did not; its id must not vary"
        self._dispatcher.results.add_verdict(case, Judged(case.id, Status.ERROR, summary=summary))
        self._dispatcher.test_ended(self._scheduled, case)

    async def _wait_for_test(self, test: TestRun) -> None:
        attempt, grace = self._attempt, self._options.failure_grace
        attempt.record(Running(test.case.id, self._step.name))
        test.begin(self._clock.now())
        while not await self._until(test.is_complete, lambda: test.deadline(grace)):
            now = self._clock.now()
            if test.peers_left_waiting:
                raise WorldFailed(self.lockstep.describe(Cause.GRACE_EXPIRED, now, limit=min(grace, test.limit)))
            if now >= test.since + test.limit:
                raise WorldFailed(self.lockstep.describe(Cause.TIMEOUT, now, limit=test.limit))
            test.grace_from = None
            if test.phase_reports and not (test.raised or test.even):
                text = f"{test.case.id}: {test.headline()}; the other ranks have {format_duration(test.limit)} in all"
                attempt.record(Notice(text))
        for rank, done in test.done.items():
            self._check_mpi_size(rank, done.mpi_size)

    async def _close(self, session: Session) -> bool:
        """End the session, and check how each rank left it. Returns whether the command has gone on to another."""
        dispatcher, exits, hosts = self._dispatcher, self.lockstep.exits, self._step.hosts
        session.stage = Stage.FINISHING
        self._step.send(protocol.FinishSession(failed=dispatcher.results.maxfail_reached), self._pytest_ranks)
        dispatcher.scheduler.session_ended(self._scheduled)
        dispatcher.start_worlds()
        following, pending = self.lockstep.session(session.number + 1), list(self._pytest_ranks)

        def all_gone() -> bool:
            if exits and not self.judge.is_explained(*next(reversed(exits.items()))):
                return True  # The others may wait for it in MPI_Finalize.
            while pending and (pending[-1] in exits or pending[-1] in following.started):
                pending.pop()
            return not pending

        if self._may_hand_over_early():
            await self._require(lambda: len(session.torn_down) == len(self._pytest_ranks), session)
            dispatcher.free_slots(self._scheduled)
        await self._require(all_gone, session)
        if self._step.has_workers and not following.started:
            await self._within(_EXIT_TIMEOUT, lambda: len(exits) == len(hosts))
        for cause, codes in ((Cause.EXITED, exits), (Cause.SESSION_FAILED, session.statuses)):
            for rank, code in codes.items():
                if not self.judge.is_explained(rank, code):
                    raise WorldFailed(Incident(cause, Stage.FINISHING, rank, code))
        if following.started and not exits.keys().isdisjoint(self._pytest_ranks):
            again = name_ranks(following.started, hosts)
            raise LaunchError(Outcome.FAILED, f"the command ran pytest once more on {again} than on other ranks")
        return bool(following.started)

    def _may_hand_over_early(self) -> bool:
        """Whether the slots are free before Python and MPI have exited, which takes a second."""
        if not self._options.side_by_side or self._step.has_workers or self._dispatcher.runs_a_script:
            return False
        return not any(hello.gpus for hello in self._step.hellos.values())  # Only an exit frees a GPU's memory.

    async def _close_early(self, session: Session) -> None:
        """End a world that may hold stray messages, while the next one starts. Its fixtures' teardown still counts."""
        session.stage = Stage.FINISHING
        self._step.send(protocol.FinishSession(failed=True), self._pytest_ranks)
        self._retire()
        try:
            await self._wait_for_early_exit(session)
        except WorldFailed as failure:
            # MPI kills the ranks that are left once one has gone without MPI_Finalize.
            if failure.incident.code not in KILLED_CODES and failure.incident.cause is not Cause.CONNECTION_LOST:
                raise
        if len(session.torn_down) < len(self._pytest_ranks) and not self._dispatcher.results.red:
            self._attempt.warn(f"step {self._step.name} was ended before all its fixtures were torn down")

    async def _wait_for_early_exit(self, session: Session) -> None:
        """Wait for the teardown, the session's end and the exit. Any of them may hang on a stray message."""
        size, grace = len(self._pytest_ranks), self._options.failure_grace
        following = self.lockstep.session(session.number + 1)

        def all_gone() -> bool:
            return len(self.lockstep.exits) + len(following.started) >= size

        # While the run may yet be green, a failure that is slow to show must not be missed.
        teardown_limit = grace if self._dispatcher.results.red else self._session_limit
        if not await self._within(teardown_limit, lambda: len(session.torn_down) == size):
            return
        if await self._within(grace, lambda: len(session.statuses) == size or all_gone()):
            await self._within(_EXIT_TIMEOUT, all_gone)
