"""Play a suite through the scheduler alone. The benchmark uses this too."""

import heapq
import itertools

from slurm_launch.supervisor.scheduling.scheduler import LaunchRateLimiter, NoTest, Scheduler
from slurm_launch.supervisor.suite.selection import Case


def case(number, ranks, module="m", **more):
    name = f"{module}.py::t{number}"
    return Case(name, name, name, ranks, **more)


class Play:
    """`seconds` has each test's true duration. A test in `failing` ends its world, and runs once more."""

    def __init__(self, hosts, limit, cases, seconds, start=1.0, failing=()):
        self.scheduler, self.pace = Scheduler(hosts, limit), LaunchRateLimiter()
        self.cases, self.seconds, self.start, self.failing = cases, seconds, start, set(failing)
        self.now, self.agenda, self.order = 0.0, [], itertools.count()
        self.sleepers, self.worlds, self.runs = [], [], []  # Each run is a case, its seat and its start.
        self.launch(self.scheduler.initial_worlds(len(hosts), 1, 0.0))
        while self.agenda:
            self.now, _, action, arguments = heapq.heappop(self.agenda)
            action(*arguments)
            self.launch(self.scheduler.worlds_to_start(self.now))

    def later(self, seconds, action, *arguments):
        heapq.heappush(self.agenda, (self.now + seconds, next(self.order), action, arguments))

    def launch(self, worlds):
        for world in worlds:
            self.worlds.append(world)
            self.later(self.pace.wait_before_launch(self.now) + self.start, self.collected, world)

    def collected(self, world):
        if world is self.worlds[0]:
            self.scheduler.add(0, self.cases)
        self.scheduler.collected(world, 0, self.now)
        self.ask(world)

    def ask(self, world):
        answer = self.scheduler.next_test(world)
        if answer is NoTest.WAIT:
            self.sleepers.append(world)
        elif answer is NoTest.FINISH:
            self.scheduler.session_ended(world)
            self.later(self.start / 10, self.release_slots, world)
        else:
            self.scheduler.likely_next(world)
            self.runs.append((answer, world, self.now))
            self.later(self.seconds[answer.id], self.done, world, answer)

    def done(self, world, test):
        self.scheduler.test_ended(world, test, self.seconds[test.id])
        if test.id in self.failing:
            self.failing.remove(test.id)
            self.scheduler.put_back(test, fresh=True)
            self.scheduler.stop_assigning(world)
            self.later(self.start / 10, self.release_slots, world)
        else:
            self.ask(world)
        if test.lock:
            self.wake()

    def release_slots(self, world):
        self.scheduler.release_slots(world)
        self.wake()

    def wake(self):
        sleepers, self.sleepers = self.sleepers, []
        for world in sleepers:
            self.ask(world)

    @property
    def utilisation(self):
        return sum(test.ranks * self.seconds[test.id] for test, _, _ in self.runs) / (
            self.now * len(self.scheduler.hosts)
        )
