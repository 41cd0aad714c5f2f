import collections
import heapq
import itertools

from slurm_launch.client.display.view import View
from slurm_launch.core.outcome import Outcome, Status
from slurm_launch.results.ledger import Ledger
from slurm_launch.rundir.events import (
    Began,
    Concluded,
    Finding,
    Judged,
    NodePhase,
    Planned,
    Retried,
    Running,
    SlotsFound,
    StepBegan,
    StepPhase,
)
from slurm_launch.rundir.journal import Entry
from slurm_launch.rundir.paths import RunDir
from slurm_launch.rundir.spec import RunInfo

WHOLE = Concluded(Outcome.PASSED, "it ran to its end")


def new_ledger(*attempts, **info):
    """Each attempt is a list of events, a second apart, or of entries. `info` replaces fields of run.json."""
    usual = RunInfo(1, "id", ("pytest",), "/shared", "slurm", "pytest", 1)
    ledger = Ledger(RunDir("/shared/run"), usual._replace(**info))
    for number, events in enumerate(attempts, 1):
        start = ledger.open_attempt(number, 0)
        for at, event in enumerate(events):
            ledger.add(start, event if isinstance(event, Entry) else Entry(at, event))
    return ledger


def opening(tests, hosts=("n1", "n2")):
    return [Began("1", tuple(dict.fromkeys(hosts))), StepBegan("step", "tests", hosts), Planned(tuple(tests))]


def passed(test, step="step", duration=1.0, **fields):
    return Judged(test, Status.PASSED, duration, step, ranks={"passed": "0-1"}, **fields)


def failed(test, why="it broke", step="step", status=Status.FAILED, **fields):
    finding = Finding("rank 1 on n2: failed in call", f"traceback of {why}", "1")
    return Judged(test, status, 1.0, step, f"rank 1 on n2: {why}", (finding,), {"passed": "0", "failed": "1"}, **fields)


def side_by_side(tests, slots, nodes=2, most_worlds=None, start_up=1.0, verdict=lambda test, step, seconds: None):
    """The entries of an attempt that runs (name, ranks, seconds) tests, the large first, on slots that are free soonest.

    `verdict` may give the event that ends a try. After a `Retried`, the test comes again.
    """
    hosts = tuple(f"n{1 + slot * nodes // slots}" for slot in range(slots))
    entries = [Entry(0, event) for event in (Began("1", tuple(dict.fromkeys(hosts))), SlotsFound(hosts))]
    entries.append(Entry(start_up, Planned(tuple(name for name, _, _ in tests))))
    free_at, steps = [0.0] * slots, itertools.count(1)
    for size in sorted({ranks for _, ranks, _ in tests}, reverse=True):
        waiting = collections.deque(test for test in tests if test[1] == size)
        spread = sorted(range(slots), key=lambda slot: (free_at[slot], slot % (slots // nodes)))
        if most_worlds:
            free_at = [max(free_at)] * slots
        places = [tuple(spread[first : first + size]) for first in range(0, slots - size + 1, size)][:most_worlds]
        worlds = [(max(free_at[slot] for slot in place), place, "") for place in places]
        heapq.heapify(worlds)
        while worlds:
            now, place, step = heapq.heappop(worlds)
            on = tuple(hosts[slot] for slot in place)
            if not waiting:
                entries += [Entry(now, NodePhase(step, node, StepPhase.ENDED)) for node in set(on) if step]
                continue
            if not step:
                step = f"tests-1.{next(steps)}"
                entries.append(Entry(now, StepBegan(step, "tests", on, place)))
                for phase in ("installed", "released"):
                    entries += [Entry(now + start_up / 10, NodePhase(step, node, StepPhase(phase))) for node in set(on)]
                now += start_up
            name, _, seconds = test = waiting.popleft()
            everyone = {"passed": f"0-{size - 1}"}
            ending = verdict(name, step, seconds) or Judged(name, Status.PASSED, seconds, step, ranks=everyone)
            entries += [Entry(now, Running(name, step)), Entry(now + seconds, ending)]
            for slot in place:
                free_at[slot] = now + seconds
            if isinstance(ending, Retried):
                waiting.append(test)
                entries += [Entry(now + seconds, NodePhase(step, node, StepPhase.ENDED)) for node in set(on)]
                step = ""
            heapq.heappush(worlds, (now + seconds, place, step))
    return [*sorted(entries, key=lambda entry: entry.at), Entry(max(free_at), WHOLE)]


class Screen:
    """Stands in for the console."""

    def __init__(self, terminal=False):
        self.terminal, self.lines, self.status_line = terminal, [], ""

    def line(self, text):
        self.lines += text.splitlines()

    def say(self, text):
        self.line(f"slurm-launch: {text}")

    def status(self, text):
        self.status_line = text

    def output(self, prefix, data):
        self.lines += [prefix + line for line in data.decode().splitlines()]


class Watched:
    """A view of a run to which the test adds events."""

    def __init__(self, terminal=False, run="/shared/run", **info):
        self.ledger = new_ledger(**info)
        self.ledger.run = RunDir(run)
        self.screen = Screen(terminal)
        self.view = View(self.ledger, self.screen)

    def add(self, *events):
        entries = [event if isinstance(event, Entry) else Entry(0, event) for event in events]
        for entry in entries:
            self.ledger.add(self.ledger.open_attempt(1, 0), entry)
        self.view.show(entries)
        return self.screen
