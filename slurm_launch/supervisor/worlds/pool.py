"""Judge pytest: start the worlds that the dispatcher asks for, until every test has its verdict."""

import asyncio

from slurm_launch.core.outcome import LaunchError, Outcome, UsageError
from slurm_launch.core.run_options import RoleOptions
from slurm_launch.rundir.events import Concluded, Notice, SlotsFound
from slurm_launch.rundir.spec import Role
from slurm_launch.supervisor.attempt import RAN_TO_ITS_END, Attempt, EndAttempt
from slurm_launch.supervisor.cluster.watcher import ClusterWatcher
from slurm_launch.supervisor.diagnosis.blame import ClusterState
from slurm_launch.supervisor.scheduling.dispatcher import Dispatcher
from slurm_launch.supervisor.scheduling.layout import Layout
from slurm_launch.supervisor.scheduling.scheduler import LaunchRateLimiter
from slurm_launch.supervisor.scheduling.slots import WorldId
from slurm_launch.supervisor.services.services import Services
from slurm_launch.supervisor.steps.manager import StepManager
from slurm_launch.supervisor.steps.step import Purpose, Step, StepRequest
from slurm_launch.supervisor.tasks import Broadcast, Notifier, cancel_all
from slurm_launch.supervisor.terminal.debugger import Debugger
from slurm_launch.supervisor.worlds.inquiry import LastSeen
from slurm_launch.supervisor.worlds.side_messages import Outputs
from slurm_launch.supervisor.worlds.world import World, WorldContext
from slurm_launch.supervisor.worlds.wrap_up import WrapUp

_FIRST_SPARE_AFTER = 0.5  # A suite that is over by then needs none.
_RECONSIDER_AFTER = 0.5  # While all worlds are in long tests, no event asks for another.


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
        self._tasks: dict[WorldId, asyncio.Task[None]] = {}
        self._worlds: dict[WorldId, World] = {}
        self._task_ends = Notifier()
        self._rate_limiter = LaunchRateLimiter()

    async def run(self, first_step: Step | None = None) -> None:
        """`first_step` has all slots, and has been started already."""
        attempt, role, news = self._attempt, self._attempt.spec.judged, Broadcast()
        if not (first_step or attempt.options.test_ranks):  # It shows where Slurm puts the slots.
            first_step = await self._steps.start(StepRequest(Purpose.PYTEST, role, first=True))
        layout = await self._layout(first_step)
        attempt.record(SlotsFound(layout.hosts))
        self._dispatcher = dispatcher = Dispatcher(attempt, layout, self._services.nodes, news.notify)
        self._context = WorldContext(
            attempt,
            dispatcher,
            self._watcher,
            self._services,
            self._debugger,
            Outputs(attempt),
            news,
            self._start_worlds,
        )
        try:
            await self._run_worlds(first_step)
        except EndAttempt as ending:
            if ending.explained and ending.conclusion.outcome is Outcome.FAILED:  # The nodes are still there.
                await self._wrap_up(await self.explain_early_end(ending.conclusion, True))
            raise
        if dispatcher.suite.maxfail_reached:
            attempt.record(Notice(f"stopped after {dispatcher.suite.failures} failures, as -x or --maxfail asks"))
        elif not dispatcher.is_red:
            dispatcher.plan.check_selection()
        await self._wrap_up(RAN_TO_ITS_END)

    async def _run_worlds(self, first_step: Step | None) -> None:
        dispatcher, has_prepare = self._dispatcher, self._attempt.spec.judged.options.prepare
        try:
            # They all install and import at once, but --prepare must be through before a second world starts.
            for world in dispatcher.first_worlds(1 if has_prepare else len(dispatcher.scheduler.layout)):
                self._start_world(world, first_step)
            await self._wait_for_worlds()
            while not dispatcher.can_conclude:
                self._attempt.debug("no session has ended well yet, so one more step runs to show that it can")
                self._start_world(dispatcher.first_worlds(1)[0])
                await self._wait_for_worlds()
        finally:
            await cancel_all(list(self._tasks.values()))
        self._worlds.clear()

    async def _wrap_up(self, conclusion: Concluded) -> None:
        self._worlds.clear()
        await self._steps.end_all(Purpose.PYTEST, Purpose.UNDECIDED)
        settings, node = self._dispatcher.plan.settings, self._dispatcher.scheduler.layout.hosts[0]
        await WrapUp(self._attempt, self._steps, self._watcher, settings, node, conclusion).run()

    async def _layout(self, first_step: Step | None) -> Layout:
        attempt, placement, role = self._attempt, self._steps.launcher.placement, self._attempt.spec.judged
        allocation, size = attempt.allocation, attempt.options.test_ranks or 0
        hosts = first_step.hosts if first_step else placement.hosts_of(role) or allocation.layout(role.options)
        if size > len(hosts):
            raise UsageError(f"--test-ranks is {size}, and the run has only {len(hosts)} ranks")
        gpus = await self._steps.gpus_by_node()
        if own := placement.own_gpus(role):
            gpus = {node: min(own, count) for node, count in gpus.items()}
        return Layout(hosts, gpus, allocation.one_machine, allocation.gpus_per_task)

    async def _wait_for_worlds(self) -> None:
        """Wait until all have ended, but for those that were started in vain."""

        def ended() -> list[WorldId]:
            return [world for world, task in self._tasks.items() if task.done()]

        while self._tasks:
            if not await self._attempt.clock.until(ended, self._task_ends, _RECONSIDER_AFTER):
                self._start_worlds()
            for world in ended():
                self._tasks.pop(world).result()
            if self._dispatcher.can_conclude and not self._dispatcher.has_work:
                return

    def _start_worlds(self) -> None:
        for world in self._dispatcher.worlds_to_start():
            self._start_world(world)

    def _start_world(self, world: WorldId, step: Step | None = None) -> None:
        self._tasks[world] = asyncio.create_task(self._run_world(world, step))
        self._tasks[world].add_done_callback(lambda _: self._task_ends.notify())

    async def _run_world(self, world: WorldId, step: Step | None) -> None:
        if step := step or await self._start_step(world):
            self._worlds[world] = World(self._context, world, step)
            await self._worlds[world].run()
            del self._worlds[world]
            self._dispatcher.on_draining(world)
            self._start_worlds()
            await self._steps.end_and_wait_until_gone(step)
        self._dispatcher.on_gone(world)
        self._start_worlds()

    async def _start_step(self, world: WorldId) -> Step | None:
        """None for a spare that is not to be had."""
        attempt, dispatcher = self._attempt, self._dispatcher
        if dispatcher.is_spare(world) and not dispatcher.restarts:
            with self._context.news.heard_on(listener := Notifier()):
                await attempt.clock.until(lambda: not dispatcher.is_spare(world), listener, _FIRST_SPARE_AFTER)
        if dispatcher.plan.runs_a_script or attempt.spec.judged.options.prepare:
            while not dispatcher.may_import(world):  # The user's own commands would run beside the last world's tests.
                with self._context.news.heard_on(listener := Notifier()) as heard:
                    await attempt.clock.until(heard, listener)
        await asyncio.sleep(self._rate_limiter.wait_before_launch(attempt.clock.now()))
        if dispatcher.is_dismissed(world):
            return None
        try:
            return await self._steps.start(self._request(world))
        except LaunchError:
            if not (dispatcher.is_spare(world) or dispatcher.is_dismissed(world)):
                raise
            dispatcher.on_warm_start_failed(world)
            return None

    def _request(self, world: WorldId) -> StepRequest:
        dispatcher, side_by_side = self._dispatcher, self._attempt.options.side_by_side
        layout, early = dispatcher.scheduler.layout, not dispatcher.may_import(world)
        request = StepRequest(Purpose.PYTEST, self._role_of(world), first=not world.number, prestarted=early)
        request = request._replace(preload=dispatcher.preload if early else (), mpi_of_one=world.kind.shape.mpi_of_one)
        if world.kind.shape.ranks < len(layout) or not world.kind.shape.is_plain or world.kind.wide:
            hosts = tuple(layout.hosts[own[0]] for own in world.place.ranks)
            request = request._replace(hosts=hosts, world=world, layout=layout)
            if side_by_side and layout.shares_gpus and not world.kind.shape.gpus:
                self._attempt.warn("a node has fewer GPUs than ranks, so worlds share GPUs")
        return request

    def _role_of(self, world: WorldId) -> Role:
        attempt, role = self._attempt, self._attempt.spec.judged
        raw_options = dict(role.raw_options)
        if world.kind.shape.own_ranks:
            raw_options |= {RoleOptions.mpi.key: "none", RoleOptions.scrub_mpi_env.key: True}
        if attempt.options.side_by_side and world.number:  # What --prepare has made may be in use.
            raw_options.pop(RoleOptions.prepare.key, None)
        return role._replace(raw_options=raw_options)

    async def explain_early_end(self, conclusion: Concluded, explained: bool) -> Concluded:
        """Keep the failures that are known already. Unless the conclusion says it, add where the worlds were."""
        worlds = [world for world in self._worlds.values() if world.lockstep.tests] or list(self._worlds.values())[:1]
        if explained or conclusion.outcome is Outcome.INFRASTRUCTURE:
            if explained or conclusion.dead_nodes:
                cluster = ClusterState(len(self._attempt.allocation.nodes), dead=conclusion.dead_nodes)
                for world in worlds:
                    world.inquiry.keep_failures(cluster)
            return conclusion
        if not worlds:
            return conclusion
        places = await asyncio.gather(*(world.inquiry.last_seen(conclusion) for world in worlds))
        reason = _with_place(conclusion, places[0])
        if len(places) > 1:
            reason += f" and {len(places) - 1} more"
        stacks = tuple(finding for place in places for finding in place.stacks)
        return conclusion._replace(reason=reason, findings=conclusion.findings + stacks)


def _with_place(conclusion: Concluded, place: LastSeen) -> str:
    if not place.test:
        return f"{conclusion.reason}, {place.stage.value}"
    if conclusion.outcome is Outcome.TIME_LIMIT:
        return f"{conclusion.reason} in {place.test}"
    return f"{conclusion.reason}, during {place.test}"
