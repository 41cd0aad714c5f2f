"""Judge pytest: start the worlds that the scheduler asks for, until every test has its verdict."""

import asyncio
import itertools

from slurm_launch.core.outcome import LaunchError, Outcome, UsageError
from slurm_launch.core.run_options import RoleOptions
from slurm_launch.rundir.events import Concluded, Notice, SlotsFound
from slurm_launch.supervisor.attempt import Attempt, EndAttempt
from slurm_launch.supervisor.cluster.watcher import ClusterWatcher
from slurm_launch.supervisor.scheduling.scheduler import LaunchRateLimiter, ScheduledWorld, Scheduler
from slurm_launch.supervisor.services.services import Services
from slurm_launch.supervisor.steps.manager import StepManager
from slurm_launch.supervisor.steps.step import Purpose, Step, StepRequest
from slurm_launch.supervisor.suite.lockstep import Lockstep
from slurm_launch.supervisor.tasks import Notifier, cancel_all
from slurm_launch.supervisor.terminal.debugger import Debugger
from slurm_launch.supervisor.worlds.dispatcher import Dispatcher
from slurm_launch.supervisor.worlds.judge import Judge, Whereabouts
from slurm_launch.supervisor.worlds.outputs import Outputs
from slurm_launch.supervisor.worlds.side_messages import SideMessages
from slurm_launch.supervisor.worlds.world import World
from slurm_launch.supervisor.worlds.wrap_up import wrap_up


class Pool:
    """The judged role's slots, and a task for each world on them."""

    def __init__(
        self, attempt: Attempt, steps: StepManager, watcher: ClusterWatcher, services: Services, debugger: Debugger
    ) -> None:
        self._attempt = attempt
        self._steps = steps
        self._watcher = watcher
        self._services = services
        self._debugger = debugger
        self._outputs = Outputs(attempt)
        self._role = attempt.spec.judged
        self._tasks: dict[ScheduledWorld, asyncio.Task[None]] = {}
        self._worlds: dict[ScheduledWorld, World] = {}
        self._changes = Notifier()
        self._numbers = itertools.count()
        self._rate_limiter = LaunchRateLimiter()
        self._any_killed = False
        self._ending_is_explained = False  # A world has ended the attempt, and has said where it was.

    async def run(self) -> None:
        attempt, options = self._attempt, self._attempt.options
        began = attempt.clock.now()
        layout, first_step = await self._find_slots()
        attempt.record(SlotsFound(layout))
        scheduler = Scheduler(layout, options.worlds)
        self._dispatcher = dispatcher = Dispatcher(attempt, scheduler, self._start_world)
        size = options.test_ranks or len(layout)
        try:
            # They all install and import at once, but --prepare must be through before a second world starts.
            for scheduled in scheduler.initial_worlds(size, 1 if self._role.options.prepare else len(layout), began):
                self._start_world(scheduled, first_step)
            await self._wait_for_worlds()
            while not dispatcher.can_conclude:
                attempt.debug("no session has ended well yet, so one more step runs to show that it can")
                self._start_world(scheduler.initial_worlds(size, 1, attempt.clock.now())[0])
                await self._wait_for_worlds()
        finally:
            await cancel_all(list(self._tasks.values()))
        self._worlds.clear()
        if dispatcher.results.maxfail_reached:
            attempt.record(Notice(f"stopped after {dispatcher.results.failures} failures, as -x or --maxfail asks"))
        sessions = dispatcher.planner.sessions
        await wrap_up(attempt, self._steps, self._watcher, sessions, layout[0], self._any_killed)

    async def _find_slots(self) -> tuple[tuple[str, ...], Step | None]:
        """The node of each slot. With no --test-ranks, the first world has them all, and shows where Slurm put them."""
        attempt, size = self._attempt, self._attempt.options.test_ranks
        if size:
            layout = self._steps.launcher.placement.hosts_of(self._role) or attempt.allocation.layout(
                self._role.options
            )
            if size > len(layout):
                raise UsageError(f"--test-ranks is {size}, and the run has only {len(layout)} ranks")
            return layout, None
        step = await self._steps.start(StepRequest(Purpose.PYTEST, self._role, first=True))
        return step.hosts, step

    async def _wait_for_worlds(self) -> None:
        """Wait until all have ended, but for those that were started in vain."""
        dispatcher = self._dispatcher

        def ended() -> list[ScheduledWorld]:
            return [scheduled for scheduled, task in self._tasks.items() if task.done()]

        while self._tasks:
            await self._attempt.clock.until(ended, self._changes)
            for scheduled in ended():
                self._tasks.pop(scheduled).result()
            work_left = dispatcher.scheduler.waiting or any(scheduled.used for scheduled in self._tasks)
            if dispatcher.can_conclude and not work_left:
                return

    def _start_world(self, scheduled: ScheduledWorld, step: Step | None = None) -> None:
        first = next(self._numbers) == 0
        self._tasks[scheduled] = asyncio.create_task(self._run_world(scheduled, step, first))
        self._tasks[scheduled].add_done_callback(lambda _: self._changes.notify())

    async def _run_world(self, scheduled: ScheduledWorld, step: Step | None, first: bool) -> None:
        step = step or await self._start_step(scheduled, first)
        world = self._worlds[scheduled] = self._make_world(scheduled, step)
        try:
            await world.run()
        except (EndAttempt, LaunchError) as error:
            self._ending_is_explained = isinstance(error, LaunchError) or world.judge.has_ended_attempt
            raise
        del self._worlds[scheduled]
        exits = [step.exits.get(rank) for rank in range(step.command_ranks)]
        if scheduled.used and any(exited is None or exited.code < 0 for exited in exits):
            self._any_killed = True
        await self._steps.end(step)
        self._dispatcher.free_slots(scheduled)
        self._changes.notify()

    def _make_world(self, scheduled: ScheduledWorld, step: Step) -> World:
        attempt, dispatcher = self._attempt, self._dispatcher
        lockstep = Lockstep(step.hosts, step.command_ranks, dispatcher.planner.listings)
        judge = Judge(attempt, dispatcher, self._watcher, self._services, scheduled, step, lockstep)
        side_messages = SideMessages(attempt, step, judge, self._debugger, self._outputs)
        return World(attempt, dispatcher, scheduled, step, lockstep, judge, side_messages)

    async def _start_step(self, scheduled: ScheduledWorld, first: bool) -> Step:
        attempt, role, pool = self._attempt, self._role, tuple(self._dispatcher.scheduler.hosts)
        alone = not attempt.options.side_by_side
        if alone and (self._dispatcher.runs_a_script or role.options.prepare):
            # The user's own commands would run beside the last world's tests.
            await attempt.clock.until(lambda: scheduled.has_slots, self._changes)
        if not alone and not first:
            # What --prepare has made may be in use, so it runs only once.
            role = role._replace(
                raw_options={key: raw for key, raw in role.raw_options.items() if key != RoleOptions.prepare.key}
            )
        request = StepRequest(Purpose.PYTEST, role, first=first, prestarted=alone and not scheduled.has_slots)
        if len(scheduled.slots) < len(pool):
            hosts = tuple(pool[slot] for slot in scheduled.slots)
            request = request._replace(hosts=hosts, slots=scheduled.slots, pool=pool)
        await asyncio.sleep(self._rate_limiter.wait_before_launch(attempt.clock.now()))
        step = await self._steps.start(request)
        if not alone and request.slots:
            self._check_gpus(step, pool)
        return step

    def _check_gpus(self, step: Step, pool: tuple[str, ...]) -> None:
        gpus = self._attempt.ledger.last.gpus if self._attempt.ledger.last else {}
        if any(0 < gpus.get(node, 0) < pool.count(node) for node in set(step.hosts)):
            self._attempt.warn("a node has fewer GPUs than ranks, so worlds share GPUs")

    async def add_running_tests(self, conclusion: Concluded) -> Concluded:
        """Add where the worlds were to the conclusion of an attempt that ends early, unless the cluster ended it."""
        worlds = [world for world in self._worlds.values() if world.lockstep.tests] or list(self._worlds.values())[:1]
        if not worlds or conclusion.outcome is Outcome.INFRASTRUCTURE or self._ending_is_explained:
            return conclusion
        places = await asyncio.gather(*(world.judge.handle_early_end(conclusion) for world in worlds))
        reason = _with_place(conclusion, places[0])
        if len(places) > 1:
            reason += f" and {len(places) - 1} more"
        stacks = tuple(finding for place in places for finding in place.stacks)
        return conclusion._replace(reason=reason, findings=conclusion.findings + stacks)


def _with_place(conclusion: Concluded, place: Whereabouts) -> str:
    if not place.test:
        return f"{conclusion.reason}, {place.stage.value}"
    if conclusion.outcome is Outcome.TIME_LIMIT:
        return f"{conclusion.reason} in {place.test}"
    return f"{conclusion.reason}, during {place.test}"
