"""One handler for each thing that a world reports, and the orders that follow. No I/O happens here."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

from slurm_launch.core.outcome import Status
from slurm_launch.core.protocol import RunTest
from slurm_launch.rundir.events import Blame, Concluded, Judged, Problem
from slurm_launch.supervisor.attempt import Attempt, EndAttempt
from slurm_launch.supervisor.diagnosis.blame import (
    BlameDecision,
    ClusterState,
    FailedTry,
    blame,
    lacks_a_gpu,
    shortage_in,
)
from slurm_launch.supervisor.scheduling.layout import Layout, Shape, WorldKind
from slurm_launch.supervisor.scheduling.scheduler import Demand, Scheduler, WorldLimits, WorldState
from slurm_launch.supervisor.scheduling.slots import WorldId
from slurm_launch.supervisor.suite.catalogue import Listing
from slurm_launch.supervisor.suite.plan import Plan
from slurm_launch.supervisor.suite.suite import Assignment, NoTest, Suite
from slurm_launch.supervisor.suite.tries import Failure, Suspect

MAX_FAILED_STARTS = 3  # Of one kind of world, in a row.
_WORTH_A_SPARE = 1.0  # Seconds of imports.
_MANY_RESTARTS = 2


class Aftermath(Enum):
    """What a try has done to its world."""

    SOUND = auto()
    UNEVEN = auto()  # Its ranks left by different paths, so it goes on only with tests that build on its last ones.
    SPOILT = auto()


class TryEnd(NamedTuple):
    """How a try has ended."""

    assignment: Assignment
    judged: Judged
    began: float
    aftermath: Aftermath = Aftermath.SOUND
    suspect: Suspect | None = None  # What it may have left for later tests.
    errors: str = ""  # Its exceptions and last output.
    independent: bool = False  # No stray message could have caused its failure.
    forbids_rerun: bool = False
    external_kill: str = ""
    killed_for_memory: bool = False


class Order(NamedTuple):
    """A try for a world to make."""

    assignment: Assignment
    message: RunTest
    limit: float


class _Progress:
    """What the dispatcher has heard from one world."""

    def __init__(self, session: int, positions: dict[str, int], incomplete: bool) -> None:
        self.session = session
        self.incomplete = incomplete  # It has failed to collect what another world could.
        self.positions = positions
        self.suspects: list[Suspect] = []
        self.uneven = False


class _Starts:
    """How the worlds of one kind have fared in collecting one session."""

    def __init__(self) -> None:
        self.any_collected = False
        self.failures_in_a_row = 0
        self.held_failure: Concluded | None = None  # That of a narrow world, perhaps for want of GPUs.

    @property
    def is_hopeless(self) -> bool:
        return self.failures_in_a_row >= MAX_FAILED_STARTS


def _limits(attempt: Attempt) -> WorldLimits:
    """Each service, and each image's container, has one of the steps that the site allows."""
    spec, allocation = attempt.spec, attempt.allocation
    images = {role.options.container_image for role in (spec.judged, *spec.services)} - {None, ""}
    taken = len(spec.services) + len(images)
    steps, on_node = (most and max(1, most - taken) for most in (allocation.most_steps, allocation.most_steps_on_node))
    return WorldLimits(attempt.options.worlds, steps, on_node)


class Dispatcher:
    """The only caller of the suite and the scheduler. Each world reports to it, and asks it what to do."""

    def __init__(
        self, attempt: Attempt, layout: Layout, service_nodes: Collection[str], changed: Callable[[], None]
    ) -> None:
        """`changed` is called whenever a world that waits may have got slots, a lock or a test."""
        options = attempt.options
        self.scheduler = Scheduler(layout, _limits(attempt))
        self.suite = Suite(attempt.ledger, options.reruns, not options.side_by_side, attempt.record)
        self.plan = Plan(attempt, layout, self.suite)
        self.preload: tuple[str, ...] = ()  # What a world may import before it has its slots.
        self._attempt = attempt
        self._service_nodes = service_nodes
        self._changed = changed
        self._progress: dict[WorldId, _Progress] = {}
        self._starts: defaultdict[tuple[WorldKind, int], _Starts] = defaultdict(_Starts)
        self._unplanned_failure: Concluded | None = None  # A failed start, while no world has collected.
        self._excused_at: list[float] = []  # When the cluster was blamed for a failure outside any test.
        self._lacked: Counter[str] = Counter()  # By test: the worlds that failed to collect it.
        self._any_finished_cleanly = False
        self._may_have_spares = False
        self.restarts = 0

    @property
    def is_red(self) -> bool:
        return bool(self.suite.failures or self._attempt.ledger.problems)

    @property
    def can_conclude(self) -> bool:
        """A green run needs a session that ended well, and only a script's end shows all its sessions."""
        if not self.plan.sessions:
            return False
        if self._any_finished_cleanly or self.suite.maxfail_reached:
            return True
        has_given_up = any(starts.is_hopeless for starts in self._starts.values())
        return self.is_red and (has_given_up or not self.plan.runs_a_script)

    @property
    def has_work(self) -> bool:
        return bool(self._demands()) or self.suite.any_busy

    def _now(self) -> float:
        return self._attempt.clock.now()

    def _demands(self) -> dict[WorldKind, Demand]:
        to_collect = () if self.suite.maxfail_reached else self.plan.to_collect
        demands = self.suite.demands()
        # Such a kind gets one world at a time. With more, one would always be starting, and it would never be given up.
        for kind in demands.keys() & {kind for (kind, _), starts in self._starts.items() if starts.is_hopeless}:
            demands[kind] = demands[kind]._replace(fresh=0, parallelism=0)
        return demands | {kind: Demand(1, 0, 1, None) for kind in to_collect if kind not in demands}

    # Orders.

    def first_worlds(self, most: int) -> list[WorldId]:
        """Worlds to collect a suite that is not known yet, or to show that a session can end well."""
        kind = WorldKind(Shape(self._attempt.options.test_ranks or len(self.scheduler.layout)))
        worlds = [] if self.plan.sessions else self.scheduler.guess(self.plan.first_kind(kind), 1, self._now())
        return worlds + self.scheduler.guess(kind, most - len(worlds), self._now())

    def worlds_to_start(self) -> list[WorldId]:
        demands, scheduler = self._demands(), self.scheduler
        # More restarts will come, perhaps at the next test, and all ranks wait for each. Even pytest's start counts.
        early = self._may_have_spares and scheduler.one_at_a_time and self.restarts >= _MANY_RESTARTS
        # Side by side, a spare for each world is too much memory for a run that may stay green.
        keeps_spares = early or (self.preload and (scheduler.one_at_a_time or self.restarts))
        spares = scheduler.in_state(WorldState.SPARE) if keeps_spares else []
        worlds = scheduler.worlds_to_start(demands, self._now())
        for spare in spares:
            if not self.is_spare(spare):
                self._changed()
            elif spare.kind not in demands:
                self._drain(spare)
        if keeps_spares:
            worlds += scheduler.spares_to_start(demands, early)
        return worlds

    def may_import(self, world: WorldId) -> bool:
        """Whether the user's code may run there. With one world at a time, not beside another's tests."""
        if self.scheduler.one_at_a_time:
            return self.scheduler.slots.holds(world)
        return self.scheduler.state_of(world) not in (WorldState.SPARE, WorldState.DRAINING)

    def is_spare(self, world: WorldId) -> bool:
        return self.scheduler.state_of(world) is WorldState.SPARE

    def is_dismissed(self, world: WorldId) -> bool:
        return self.scheduler.state_of(world) is WorldState.DRAINING

    def next_order(self, world: WorldId) -> Order | NoTest:
        progress, scheduler = self._progress[world], self.scheduler
        has_slots = scheduler.state_of(world) is WorldState.RUNNING
        while True:
            assignment = self.suite.next_for(
                world, progress.session, scheduler.slots.locks, scheduler.takers(world.kind), has_slots
            )
            if isinstance(assignment, NoTest):
                return assignment
            scheduler.on_test_given(world)
            if assignment.case.key in progress.positions:
                return self._order(world, assignment, progress.positions)
            self._on_lacking(world, assignment)

    def _order(self, world: WorldId, assignment: Assignment, positions: dict[str, int]) -> Order:
        case, following = assignment.case, self.suite.likely_after(world, assignment)
        if case.lock and not self.scheduler.one_at_a_time:
            self.scheduler.slots.lock(case.lock, world)
        message = RunTest(
            positions[case.key],
            positions.get(following.key) if following else None,
            waived=bool(case.waive),
            execution_count=assignment.execution_count,
            repeat=bool(assignment.repeat_for),
            met=tuple(positions[key] for key in assignment.met if key in positions),
            unmet=tuple(positions[key] for key in self.suite.failed_needs(assignment) if key in positions),
            devices=case.devices if world.narrow and not (case.sized_by_user or assignment.repeat_for) else 0,
        )
        return Order(assignment, message, self.plan.limit_of(case))

    def _on_lacking(self, world: WorldId, assignment: Assignment) -> None:
        """This world has not collected the test."""
        case, suite, incomplete = assignment.case, self.suite, self._progress[world].incomplete
        if assignment.repeat_for:
            suite.on_repeat_ended(world, assignment, None)
        elif world.narrow and not (incomplete and suite.tries_of(case.id).experiment):  # That needs a narrow one.
            suite.widen(case, world)
        elif not incomplete:
            summary = "an earlier world of its size collected this test, but a later one did not"
            suite.cut_off(world, case, Judged(case.id, Status.ERROR, summary=summary))
        else:
            suite.take_back(world, case)
            self._lacked[case.id] += 1
            if self._lacked[case.id] >= MAX_FAILED_STARTS:
                suite.drop([case])
        self._changed()

    # Events, in the order of a world's life.

    def on_collecting(self, world: WorldId) -> None:
        self.scheduler.move(world, WorldState.COLLECTING, self._now())

    def on_collected(self, world: WorldId, session: int, listing: Listing) -> None:
        if not self.plan.sessions:
            self._on_first_plan(listing)
        positions = self.plan.add(session, listing)
        incomplete, starts = self.plan.sessions[session].is_incomplete(listing), self._starts[world.kind, session]
        self._progress[world] = _Progress(session, positions, incomplete)
        if starts.held_failure:
            self._record_problem(starts.held_failure)
        starts.any_collected, starts.held_failure = True, None
        starts.failures_in_a_row = starts.failures_in_a_row + 1 if incomplete else 0
        if starts.is_hopeless:
            self.plan.stop_collecting(world.kind, session)
        self.scheduler.move(world, WorldState.WAITING, self._now())
        self._changed()

    def _on_first_plan(self, listing: Listing) -> None:
        report = listing.report
        self._may_have_spares = not (self.plan.runs_a_script or self._attempt.spec.judged.options.prepare)
        if self._may_have_spares and report.preload_seconds >= _WORTH_A_SPARE:
            self.preload = report.preload
        if self._unplanned_failure:
            self._record_problem(self._unplanned_failure)

    def _record_problem(self, failure: Concluded) -> None:
        self._attempt.record(Problem(failure.outcome, failure.reason, failure.findings))

    def on_failed_start(self, world: WorldId, session: int, failure: Concluded) -> None:
        """The world could not collect, through no fault of the cluster's. The run is red, but others may do better."""
        self.on_draining(world)
        starts = self._starts[world.kind, session]
        may_lack_gpus = world.narrow and not starts.any_collected
        if session == len(self.plan.sessions) and (session or not may_lack_gpus):
            self._unplanned_failure = self._unplanned_failure or failure
            others = self.scheduler.in_state(WorldState.STARTING, WorldState.COLLECTING)
            if session or all(other.narrow for other in others):
                raise EndAttempt(self._unplanned_failure, explained=True)
            return
        starts.failures_in_a_row += 1
        if may_lack_gpus:
            starts.held_failure = starts.held_failure or failure
        elif starts.failures_in_a_row == 1:
            self._record_problem(failure)
        if starts.is_hopeless and self.plan.sessions and not self.scheduler.takers(world.kind):
            self._give_up_on(world.kind, session)

    def _give_up_on(self, kind: WorldKind, session: int) -> None:
        """If no narrow world of this kind has ever started, its tests may yet run in a wide one."""
        starts = self._starts[kind, session]
        if failure := starts.held_failure:
            starts.held_failure = None
            self._attempt.warn(f"worlds that see only some GPUs cannot start, so tests get all: {failure.reason}")
            for case in self.suite.waiting(kind, session):
                if not case.sized_by_user:
                    self.suite.widen(case)
            if self.suite.waiting(kind, session):
                self._record_problem(failure)
        self.plan.give_up_on(kind, session)

    def on_warm_start_failed(self, world: WorldId) -> None:
        """It failed before any of the user's code ran there. A cold world may do better, and must decide."""
        self.on_draining(world)
        self._go_cold()

    def _go_cold(self) -> None:
        self.preload, self._may_have_spares = (), False
        for spare in self.scheduler.in_state(WorldState.SPARE):
            self._drain(spare)

    def is_excused(self, world: WorldId, cluster: ClusterState, external_kill: str, since: float) -> str:
        """For a failure outside any test: the cluster's fault, if there is one, so that a new world may try again."""
        earlier = sum(moment <= since for moment in self._excused_at)
        decision = blame(cluster, FailedTry(self._nodes_of(world), external_kill, cluster_retries=earlier))
        if decision.blame is not Blame.CLUSTER:
            return ""
        if decision.ending:
            raise EndAttempt(decision.ending)
        if len(self._excused_at) == earlier:  # One fault counts once, however many worlds it has hit.
            self._excused_at.append(self._now())
        return decision.reason

    def on_try_ended(self, world: WorldId, end: TryEnd, decision: BlameDecision) -> bool:
        """Returns whether the world may go on. If not, it is to drain at once."""
        case, progress = end.assignment.case, self._progress[world]
        goes_on = self._settle(world, end, decision) and end.aftermath is not Aftermath.SPOILT
        if self.plan.runs_a_script and end.judged.status.red and not self._is_verdict(end):
            goes_on = False  # Its pytest would exit 1 for a failure that does not count, and a script obeys that.
        if end.suspect:
            progress.suspects.append(end.suspect)
        progress.uneven |= end.aftermath is Aftermath.UNEVEN
        if goes_on and progress.uneven:
            goes_on = self.suite.builds_on_its_last_tests(world, progress.session)
        if not goes_on:  # Its locks pass on when it is gone.
            self.restarts += 1
        elif case.lock:
            self.scheduler.slots.unlock(case.lock)
        if case.lock or case.needs or end.judged.status is not Status.PASSED or self.suite.is_needed(case):
            self._changed()
        return goes_on

    def _is_verdict(self, end: TryEnd) -> bool:
        case = end.assignment.case
        if end.assignment.repeat_for or case.waive:  # The plugin hides these from the exit status.
            return True
        verdict = self.suite.tries_of(case.id).verdict
        return bool(verdict and verdict.status.red)

    def blame_for(self, world: WorldId, end: TryEnd, cluster: ClusterState) -> BlameDecision:
        """For a try that has failed."""
        clash = "memory" if end.killed_for_memory else shortage_in(end.errors)
        crowded = not self.scheduler.one_at_a_time and self.scheduler.slots.had_neighbour(world, end.began)
        if end.killed_for_memory and self.preload:
            crowded = True  # A world that had imported ahead may have held what it needed.
            self._go_cold()
        retries = self.suite.tries_of(end.assignment.repeat_for or end.assignment.case.id).excuses[Blame.CLUSTER]
        failed = FailedTry(
            self._nodes_of(world), end.external_kill, clash if crowded and not world.kind.alone else "", retries
        )
        decision = blame(cluster, failed)
        self._attempt.debug(f"{end.judged.step}: {end.judged.test} failed; blame: {decision.blame.value}; {failed}")
        return decision

    def _settle(self, world: WorldId, end: TryEnd, decision: BlameDecision) -> bool:
        """Returns False if the test is to run again in a fresh world, so that this one must make way."""
        assignment, judged = end.assignment, end.judged
        case = assignment.case
        if assignment.repeat_for:
            if decision.blame is Blame.CLUSTER:
                self.suite.tries_of(assignment.repeat_for).excuses[Blame.CLUSTER] += 1
            went_wrong = judged.status.red and decision.blame is Blame.TEST
            self.suite.on_repeat_ended(world, assignment, judged if went_wrong else None)
            return decision.blame is Blame.TEST
        narrow = world.narrow and not case.sized_by_user
        if narrow and (judged.status is Status.SKIPPED or (judged.status.red and lacks_a_gpu(end.errors))):
            self.suite.widen(case, world)
            return True
        failure = Failure()
        if judged.status.red:
            suspects = (each for each in self._progress[world].suspects if not (each.by_message and end.independent))
            failure = Failure(decision.blame, decision.reason, tuple(suspects), end.forbids_rerun, narrow)
        is_judged = self.suite.on_try_ended(world, case, judged, failure, self._now() - end.began)
        return is_judged or decision.blame is Blame.NEIGHBOUR or failure.narrow

    def on_cut_off(self, world: WorldId, assignment: Assignment, judged: Judged) -> None:
        """The job's time limit has ended a try."""
        if not assignment.repeat_for:
            self.suite.cut_off(world, assignment.case, judged._replace(cut_off=True))

    def on_collection_errors(self, errors: Sequence[Judged]) -> None:
        for judged in errors:
            self.suite.add_collection_error(judged)

    def on_session_ending(self, world: WorldId) -> None:
        if self._progress[world].session == len(self.plan.sessions) - 1:
            self.on_draining(world)

    def on_draining(self, world: WorldId) -> None:
        """The world takes no more tests. The next may start, and gets the slots once this one is gone."""
        self.suite.retire(world)
        self._drain(world)

    def _drain(self, world: WorldId) -> None:
        self.scheduler.move(world, WorldState.DRAINING, self._now())
        self._changed()

    def on_idle(self, world: WorldId) -> None:
        """Nothing of its tests is left, though Python and MPI may take a second to exit."""
        self.scheduler.release(world, self._now())
        self._changed()

    def on_finished_cleanly(self, world: WorldId, last_session: int) -> None:
        """Its command has ended. A script that has left out a session would do so in each world of this kind."""
        self._any_finished_cleanly = True
        self.plan.give_up_on(world.kind, from_session=last_session + 1)

    def on_gone(self, world: WorldId) -> None:
        self.on_draining(world)
        self.suite.forget(world)
        self._progress.pop(world, None)
        self.scheduler.move(world, WorldState.GONE, self._now())
        self._changed()

    def _nodes_of(self, world: WorldId) -> set[str]:
        return {*self._service_nodes, *(self.scheduler.layout.hosts[own[0]] for own in world.place.ranks)}
