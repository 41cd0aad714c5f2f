"""The life of one world, from top to bottom: start, collect, tests, end."""

import asyncio
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from slurm_launch.core import protocol
from slurm_launch.core.clock import format_duration
from slurm_launch.core.names import name_ranks, plural
from slurm_launch.core.outcome import LaunchError, Outcome, UsageError
from slurm_launch.core.processes import KILLED_CODES
from slurm_launch.rundir.events import Concluded, Notice, Running
from slurm_launch.supervisor.attempt import Attempt
from slurm_launch.supervisor.cluster.watcher import ClusterWatcher
from slurm_launch.supervisor.diagnosis.incident import Cause, Incident, Stage
from slurm_launch.supervisor.scheduling.dispatcher import Dispatcher, Order
from slurm_launch.supervisor.scheduling.slots import WorldId
from slurm_launch.supervisor.services.services import Services
from slurm_launch.supervisor.steps.step import Step
from slurm_launch.supervisor.suite.catalogue import Listing
from slurm_launch.supervisor.suite.suite import Assignment, NoTest
from slurm_launch.supervisor.tasks import NEVER, Broadcast, in_thread
from slurm_launch.supervisor.terminal.debugger import Debugger
from slurm_launch.supervisor.worlds.inquiry import Inquiry
from slurm_launch.supervisor.worlds.lockstep import Lockstep, Session
from slurm_launch.supervisor.worlds.side_messages import Outputs, SideMessages
from slurm_launch.supervisor.worlds.try_reports import TryReports

# A short --test-timeout is meant for tests. Starting Python and MPI takes what it takes.
MIN_SESSION_TIMEOUT = 20.0
_EXIT_TIMEOUT = 1.0  # For `coverage run` and atexit, in a world whose MPI_Finalize may never return.
_RUN_AHEAD = 64  # With --no-lockstep, how many tests a rank may be ahead of the slowest.


class WorldFailed(Exception):
    """The world cannot go on."""

    def __init__(self, incident: Incident) -> None:
        self.incident = incident


class WorldContext(NamedTuple):
    """What all worlds of an attempt share."""

    attempt: Attempt
    dispatcher: Dispatcher
    watcher: ClusterWatcher
    services: Services
    debugger: Debugger
    outputs: Outputs
    news: Broadcast  # The dispatcher may have something for a world that waits.
    start_worlds: Callable[[], None]


class World:
    """One step of the judged role, running tests in lockstep. It reports to the dispatcher, and obeys its orders."""

    def __init__(self, context: WorldContext, world: WorldId, step: Step) -> None:
        attempt, dispatcher = context.attempt, context.dispatcher
        self.step = step
        self.lockstep = Lockstep(step.hosts, step.command_ranks, dispatcher.plan.items)
        self.inquiry = Inquiry(attempt, dispatcher, context.watcher, context.services, world, step, self.lockstep)
        self._id = world
        self._context = context
        self._attempt = attempt
        self._dispatcher = dispatcher
        self._side_messages = SideMessages(attempt, step, context.debugger, context.outputs)
        self._pytest_ranks = range(step.command_ranks)
        self._clock, self._options = attempt.clock, attempt.options
        self._session_limit = max(self._options.test_timeout, MIN_SESSION_TIMEOUT)
        self._last_assignment: Assignment | None = None

    async def run(self) -> None:
        """Returns when the step is to be ended."""
        try:
            while await self._run_session(self.lockstep.session(self.lockstep.current)):
                self.lockstep.current += 1
        except WorldFailed as failure:
            await self.inquiry.handle_incident(failure.incident)
        finally:
            if left := self.lockstep.leftovers.unreceived_message():
                self._attempt.warn(f"{self.inquiry.last_test} left {left}")
            self._side_messages.close()

    async def _run_session(self, session: Session) -> bool:
        """Returns whether the command has gone on to another."""
        if self.step.request.prestarted and not await self._wait_for_its_turn(session):
            return False
        if not await self._collect(session):
            return False
        if not await self._run_tests():
            await self._close_early(session)
            return False
        if await self._close(session):
            return True
        self._dispatcher.on_finished_cleanly(self._id, session.number)
        return False

    async def _until(self, condition: Callable[[], object], deadline: Callable[[], float] = lambda: NEVER) -> bool:
        """Handle the ranks' messages until the condition holds. Returns False if the deadline passes first."""
        inbox, lockstep, now = self.step.inbox, self.lockstep, self._clock.now()
        while not condition():
            if inbox:
                rank, message = inbox.popleft()
                lockstep.handle(rank, message, now)
                if lockstep.incident:
                    raise WorldFailed(lockstep.incident)
                await self._side_messages.handle(lockstep.session_of(rank), self.inquiry.last_test, rank, message)
            elif now >= (end := deadline()):
                return False
            else:
                await self._clock.wait(self.step.changes, end)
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

    async def _wait_for_news(self) -> None:
        with self._context.news.heard_on(self.step.changes) as heard:
            await self._until(heard)

    async def _wait_for_its_turn(self, session: Session) -> bool:
        """pytest has started early, and waits before any of the user's code. Returns False if it is not needed."""
        dispatcher = self._dispatcher
        try:
            await self._require(lambda: len(session.started) == len(self._pytest_ranks), session)
            while not session.number and not dispatcher.may_import(self._id):
                if dispatcher.is_dismissed(self._id):
                    return False
                await self._wait_for_news()
        except WorldFailed:
            if not (self.step.request.preload or dispatcher.is_spare(self._id)):
                raise
            dispatcher.on_warm_start_failed(self._id)
            return False
        self.step.send(protocol.Proceed(), self._pytest_ranks)
        return True

    async def _collect(self, session: Session) -> bool:
        """Returns whether the ranks agree on a collection that the world can go on with."""
        dispatcher, plan, collection = self._dispatcher, self._dispatcher.plan, session.collection
        dispatcher.on_collecting(self._id)
        self._context.start_worlds()
        await self._require(lambda: len(collection.reports) == len(self._pytest_ranks), session)
        session.grace_from = None
        for rank, report in collection.reports.items():
            self._check_mpi_size(rank, report.mpi_size)
        while self._id.narrow and not plan.sessions:  # The first plan is that of a world which sees all GPUs.
            await self._wait_for_news()
        first, errors = collection.reports[0], collection.error_verdicts(self.step.name)
        if errors and await self.inquiry.is_collection_excused():
            return False
        if ranks := collection.to_ask():
            self.step.send(protocol.ListItems(plan.selector.needs_keywords), ranks)
            digests = [collection.reports[rank].digest for rank in ranks]
            await self._require(lambda: all(digest in plan.items for digest in digests), session)
        failure = collection.disagreement()
        stops = session.number == len(plan.sessions) and not first.settings.continue_on_collection_errors
        if errors and (failure or (stops and not self._id.narrow)):
            failure = Concluded(Outcome.FAILED, f"{plural(len(errors), 'error')} during collection")
            plan.record_no_tests(first.settings)
        if failure or not self._id.narrow:  # For want of GPUs, a module may fail where plain pytest would not.
            dispatcher.on_collection_errors(errors)
        if errors:
            self.lockstep.ranks_with_failures.update(self._pytest_ranks)
        if failure:
            dispatcher.on_failed_start(self._id, session.number, failure)
            return False
        listing = Listing(
            first, plan.items[first.digest], len(self.step.hosts), self._id.narrow, frozenset(collection.errors)
        )
        dispatcher.on_collected(self._id, session.number, listing)
        session.stage = Stage.TESTING
        return True

    def _check_mpi_size(self, rank: int, size: int) -> None:
        hosts = self.step.hosts
        if size in (0, len(hosts)) or (options := self.step.request.role.options).scrub_mpi_env:
            return
        raise UsageError(
            f"MPI's world has size {size} for {name_ranks([rank], hosts)}, but the step has {len(hosts)} ranks\n"
            f"{self._attempt.allocation.mpi_advice(options)}"
        )

    async def _run_tests(self) -> bool:
        """Returns whether the world may go on to the end of its session."""
        tests = self.lockstep.tests
        while True:
            no_test = await self._hand_out()
            self._context.start_worlds()
            if tests:
                if not await self._see_through(next(iter(tests.values()))):
                    return False
            elif no_test is NoTest.FINISH:
                return True
            else:
                await self._wait_for_news()

    async def _hand_out(self) -> NoTest | None:
        """Send the ranks as many tests as they may have at once. If the dispatcher has none, returns why."""
        most = 1
        if self._options.no_lockstep:
            most = 2 if self._options.side_by_side else _RUN_AHEAD
        while len(self.lockstep.tests) < most:
            order = self._dispatcher.next_order(self._id)
            if isinstance(order, NoTest):
                return order
            case, reruns = order.assignment.case, order.assignment.execution_count - 1
            if reruns:
                await asyncio.sleep(case.rerun_delay * case.rerun_backoff ** (reruns - 1))
            order.message.probe = self._may_probe(order)
            self._last_assignment = order.assignment
            self.lockstep.begin_try(order)
            self.step.send(order.message, self._pytest_ranks)
        return None

    def _may_probe(self, order: Order | None) -> bool:
        """All ranks probe together, in MPI. A test that builds on the last one may be meant to receive its message."""
        if self._options.no_lockstep or not 1 < len(self.lockstep.ranks_in_mpi) == len(self.step.hosts):
            return False
        last = self._last_assignment
        return not (last and (last.repeat_for or (order and last.case.key in order.assignment.case.needs)))

    async def _see_through(self, test: TryReports) -> bool:
        """Wait for the end of a try, and have it judged. Returns whether the world may go on."""
        lockstep, leftovers, size = self.lockstep, self.lockstep.leftovers, len(self._pytest_ranks)
        if not test.assignment.repeat_for:
            self._attempt.record(Running(test.case.id, self.step.name))
        await self._wait_for_test(test, lambda: test.is_complete() or len(leftovers.messages) == size)
        if leftovers.messages:  # The test has not begun, and goes to another world.
            lockstep.end_try(test)
            return False
        for rank, done in test.done.items():
            self._check_mpi_size(rank, done.mpi_size)
        if lockstep.may_have_unjoined_collective():
            self.step.send(protocol.CountCollectives(), self._pytest_ranks)
            await self._require(lambda: len(leftovers.collectives) == size, lockstep.session(lockstep.current))
        goes_on = await self.inquiry.end_try(test, leftovers.unjoined_collective())
        if not goes_on:
            self._attempt.debug(f"{self.step.name}: restarting after {test.case.id}")
        if test.shared_tmp and not test.failed:
            await in_thread(partial(shutil.rmtree, self._attempt.run.shared_tmp / test.shared_tmp, ignore_errors=True))
        return goes_on and not (lockstep.tests and self._dispatcher.suite.maxfail_reached)

    async def _wait_for_test(self, test: TryReports, is_over: Callable[[], bool]) -> None:
        timer, grace = test.timer, self._options.failure_grace
        timer.begin(self._clock.now())
        while not await self._until(is_over, lambda: timer.deadline(grace)):
            now = self._clock.now()
            if test.peers_left_waiting or self.lockstep.may_have_unjoined_collective():
                raise WorldFailed(self.lockstep.describe(Cause.GRACE_EXPIRED, now, limit=min(grace, timer.limit)))
            if now >= timer.since + timer.limit:
                raise WorldFailed(self.lockstep.describe(Cause.TIMEOUT, now, limit=timer.limit))
            timer.grace_from = None
            if test.phase_reports and not (test.raised or test.same_on_all_ranks):
                text = f"{test.case.id}: {test.headline()}; the other ranks have {format_duration(timer.limit)} in all"
                self._attempt.record(Notice(text))

    def _is_explained(self, rank: int, code: int) -> bool:
        """Whether an exit status says no more than the verdicts do. A script may turn pytest's 1 into another."""
        if rank not in self._pytest_ranks:
            return code in (0, *KILLED_CODES)  # MPI ends the workers of a leader that has gone.
        expected = self._dispatcher.suite.maxfail_reached or rank in self.lockstep.ranks_with_failures
        return code == 0 or (expected and 0 < code < 128)

    async def _close(self, session: Session) -> bool:
        """End the session, and check how each rank left it. Returns whether the command has gone on to another."""
        dispatcher, exits, hosts = self._dispatcher, self.lockstep.exits, self.step.hosts
        session.stage = Stage.FINISHING
        self.step.send(
            protocol.FinishSession(dispatcher.suite.maxfail_reached, self._may_probe(None)), self._pytest_ranks
        )
        dispatcher.on_session_ending(self._id)
        self._context.start_worlds()
        following, pending = self.lockstep.session(session.number + 1), list(self._pytest_ranks)

        def all_gone() -> bool:
            if exits and not self._is_explained(*next(reversed(exits.items()))):
                return True  # The others may wait for it in MPI_Finalize.
            while pending and (pending[-1] in exits or pending[-1] in following.started):
                pending.pop()
            return not pending

        if self._may_hand_over_early():
            await self._require(lambda: len(session.torn_down) == len(self._pytest_ranks), session)
            if not any(torn_down.processes_left for torn_down in session.torn_down.values()):
                dispatcher.on_idle(self._id)
                self._context.start_worlds()
        await self._require(all_gone, session)
        if self.step.has_workers and not following.started:
            await self._within(_EXIT_TIMEOUT, lambda: len(exits) == len(hosts))
        for cause, codes in ((Cause.EXITED, exits), (Cause.SESSION_FAILED, session.statuses)):
            for rank, code in codes.items():
                if not self._is_explained(rank, code):
                    raise WorldFailed(Incident(cause, Stage.FINISHING, rank, code))
        if following.started and not exits.keys().isdisjoint(self._pytest_ranks):
            again = name_ranks(following.started, hosts)
            raise LaunchError(Outcome.FAILED, f"the command ran pytest once more on {again} than on other ranks")
        return bool(following.started)

    def _may_hand_over_early(self) -> bool:
        """Whether the slots are free before Python and MPI have exited, which takes a second."""
        if not self._options.side_by_side or self.step.has_workers or self._dispatcher.plan.runs_a_script:
            return False
        return not any(hello.gpus for hello in self.step.hellos)  # Only an exit frees a GPU's memory.

    async def _close_early(self, session: Session) -> None:
        """End a world that may hold stray messages, while the next one starts. Its fixtures' teardown still counts."""
        session.stage = Stage.FINISHING
        self.step.send(protocol.FinishSession(failed=True), self._pytest_ranks)
        self._dispatcher.on_draining(self._id)
        self._context.start_worlds()
        try:
            await self._wait_for_early_exit(session)
        except WorldFailed as failure:
            # MPI kills the ranks that are left once one has gone without MPI_Finalize.
            if failure.incident.code not in KILLED_CODES and failure.incident.cause is not Cause.CONNECTION_LOST:
                raise
        if len(session.torn_down) < len(self._pytest_ranks) and not self._dispatcher.is_red:
            self._attempt.warn(f"step {self.step.name} was ended before all its fixtures were torn down")

    async def _wait_for_early_exit(self, session: Session) -> None:
        """Wait for the teardown, the session's end and the exit. Any of them may hang on a stray message."""
        size, grace = len(self._pytest_ranks), self._options.failure_grace
        following = self.lockstep.session(session.number + 1)

        def all_gone() -> bool:
            return len(self.lockstep.exits) + len(following.started) >= size

        # While the run may yet be green, a failure that is slow to show must not be missed.
        teardown_limit = grace if self._dispatcher.is_red else self._session_limit
        if not await self._within(teardown_limit, lambda: len(session.torn_down) == size):
            return
        if await self._within(grace, lambda: len(session.statuses) == size or all_gone()):
            await self._within(_EXIT_TIMEOUT, all_gone)
