"""The real supervisor's tasks against simulated ranks, on a loop whose clock is fake."""

import asyncio
import random
import selectors
import tempfile
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

from slurm_launch.backends.local import LocalAllocation
from slurm_launch.core import protocol as p
from slurm_launch.core.outcome import LaunchError, Outcome, Status
from slurm_launch.results.ledger import Ledger
from slurm_launch.results.verdict import decide
from slurm_launch.rundir.events import Concluded
from slurm_launch.rundir.paths import RunDir
from slurm_launch.rundir.spec import Role, RunInfo, Selection, Spec
from slurm_launch.supervisor import tasks
from slurm_launch.supervisor.attempt import Attempt, EndAttempt
from slurm_launch.supervisor.cluster.watcher import ClusterWatcher
from slurm_launch.supervisor.services.services import Services
from slurm_launch.supervisor.steps.manager import StepManager
from slurm_launch.supervisor.steps.step import Purpose
from slurm_launch.supervisor.terminal.debugger import Debugger
from slurm_launch.supervisor.worlds.pool import Pool

START, END = 1.0, 0.5  # What a world takes to import, and to exit.


class FakeTimeLoop(asyncio.SelectorEventLoop):
    """Where a real loop would sleep, this one moves its clock."""

    def __init__(self):
        self.fake_time = 0.0
        selector = selectors.DefaultSelector()

        def select(timeout):
            assert self.fake_time < 5000, "it never ends"
            self.fake_time += timeout
            return []

        selector.select = select
        super().__init__(selector)

    def time(self):
        return self.fake_time


def on_fake_clock(main):
    at_once = SimpleNamespace(Thread=lambda target, daemon: SimpleNamespace(start=target))
    with mock.patch.object(tasks, "threading", at_once), asyncio.Runner(loop_factory=FakeTimeLoop) as runner:
        return runner.run(main())


@dataclass
class Suite:
    ranks: int
    tests: int
    deeds: dict = field(default_factory=dict)  # By rank and test. The rest pass.
    ends: dict = field(default_factory=dict)  # By rank.
    sizes: dict = field(default_factory=dict)  # By test.
    options: dict = field(default_factory=dict)
    maxfail: int = 0
    seed: int = 0
    disk_trouble: str = ""  # What every node agent says in a roll call.


class Link:
    """Stands in for a connection, on both sides."""

    disturbed_at = -1.0

    def __init__(self, disk_trouble):
        self.disk_trouble = disk_trouble
        self.orders = []
        self.arrived = asyncio.Event()
        self.task = None

    def send(self, line):
        match order := p.parse(line):
            case p.RollCall(number):
                self.listener(p.RollCallAnswer(number, self.disk_trouble))
            case p.DumpStack():
                self.listener(p.StackDump(p.Snapshot()))
            case p.End():
                self.drop()
                self.listener(p.ConnectionLost())
            case _:
                self.orders.append(order)
                self.arrived.set()

    def drop(self):
        if self.task:
            self.task.cancel()

    async def receive(self):
        while not self.orders:
            self.arrived.clear()
            await self.arrived.wait()
        return self.orders.pop(
            next((n for n, order in enumerate(self.orders) if isinstance(order, p.FinishSession)), 0)
        )


class Ranks:
    """Stands in for the launcher, and plays each rank of each step."""

    def __init__(self, suite, attempt):
        self.suite, self.attempt, self.chance = suite, attempt, random.Random(suite.seed)
        self.placement = SimpleNamespace(hosts_of=lambda role: None)
        self.node_root = ""
        self.agents = {}
        self.lives = {}  # For each world: when it was launched, and when its last rank exited.
        self.runs = []  # For each rank's try: its test, slot, start and end.

    def launch(self, step):
        hosts = step.request.hosts or self.attempt.allocation.layout(None)
        for rank, node in enumerate(hosts):
            link = Link(self.suite.disk_trouble)
            step.add_rank(link, p.Hello("token", step.name, node, rank, len(hosts)))
            link.listener(p.Released())
            if step.request.purpose is Purpose.AGENTS:
                self.agents[node] = link
            else:
                self.lives[step.name] = [self.attempt.clock.now(), None]
                link.task = asyncio.create_task(self.pytest(step, rank, link))

    async def pytest(self, step, rank, link):
        suite, say, end = self.suite, link.listener, self.suite.ends.get(rank)
        if end == "silent":
            return say(p.Exited(0))
        say(p.SessionStarted())
        if step.request.prestarted:
            await link.receive()
        await asyncio.sleep(9999 if end == "hang-at-start" else START)
        items = [p.Item(f"t{test}", ranks=suite.sizes.get(test, 0)) for test in range(suite.tests)]
        items += [p.Item(f"only{rank}")] * (end == "other-tests")
        cut_off = end == "collection-cut-off" and self.lives[step.name][0] < START / 2
        if cut_off:
            self.agents[step.hosts[rank]].disturbed_at = self.attempt.clock.now()
        if cut_off or end == "collection-error":
            say(p.CollectionError("test_it.py", "OSError"))
        say(p.Collected(str([item.id for item in items]), len(step.hosts), p.Settings(maxfail=suite.maxfail)))
        status, earlier = 0, []
        while not isinstance(order := await link.receive(), p.FinishSession):
            if isinstance(order, p.ListItems):
                say(p.Items(tuple(items), True))
            elif (result := await self.test(step, rank, order, say, earlier)) is None:
                return
            else:
                status |= result.red
                earlier.append(order.position)
        if end == "teardown-error":
            say(p.TeardownFinished("OSError"))
        say(p.FixturesTornDown())
        if end != "no-finish":
            say(p.SessionFinished(3 if end == "bad-session" else status))
        await asyncio.sleep(9999 if end == "hang-at-exit" else END)
        self.lives[step.name][1] = self.attempt.clock.now()
        say(p.Exited(-6 if end == "bad-exit" else status))

    async def test(self, step, rank, order, say, earlier):
        position, began = order.position, self.attempt.clock.now()
        await asyncio.sleep(self.chance.uniform(0.01, 0.3))
        deed = self.suite.deeds.get((rank, position), "pass")
        if deed == "victim":  # Of a message that the test before it has left.
            deed = "fail" if position - 1 in earlier else "pass"
        elif deed == "flaky":
            deed = "crash" if order.execution_count == 1 else "pass"
        result = {"pass": Status.PASSED, "skip": Status.SKIPPED}.get(deed, Status.FAILED)
        if deed in ("fail", "fail-and-hang", "skip"):
            say(p.PhaseReport(position, result, message=deed, raised=result.red))
        last = {
            "crash": p.Exited(-11),
            "exit-0": p.Exited(0),
            "lost": p.ConnectionLost(),
            "restart-pytest": p.SessionStarted(),
        }
        if deed in last:
            say(last[deed])
        if deed in last or "hang" in deed:
            return None
        slots = step.request.slots or range(self.suite.ranks)
        self.runs.append((position, slots[rank], began, self.attempt.clock.now()))
        say(p.TryFinished(position, result))
        return result


def new_attempt(directory, given):
    run = RunDir(directory)
    run.attempt(1).path.mkdir(parents=True)
    spec = Spec({"local": True, **given}, Role("tests", ("pytest",), {}), (), Selection(), "token")
    ledger = Ledger(run, RunInfo(1, "id", ("pytest",), str(directory), "local", "pytest", 1))
    return Attempt(run.attempt(1), 0, spec, LocalAllocation(spec.options), ledger)


def simulate(suite):
    """Returns the verdict, and the ranks' record of what happened."""

    async def main():
        attempt = new_attempt(
            directory, {"nodes": str(suite.ranks), "test-timeout": "3", "failure-grace": "1", **suite.options}
        )
        live = {}
        watcher, ranks = ClusterWatcher(attempt, live), Ranks(suite, attempt)
        steps = StepManager(attempt, live, ranks, watcher, 1024)
        pool = Pool(attempt, steps, watcher, Services(attempt, steps, watcher), Debugger(attempt))
        await steps.start_agents()
        try:
            await pool.run()
            attempt.record(Concluded(Outcome.PASSED, ""))
        except EndAttempt as ending:
            attempt.record(ending.conclusion)
        except LaunchError as error:
            attempt.record(Concluded(error.outcome, str(error)))
        return decide(attempt.ledger), ranks

    with tempfile.TemporaryDirectory() as directory:
        return on_fake_clock(main)
