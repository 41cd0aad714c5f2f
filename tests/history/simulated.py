"""Histories that are made up, from a seed."""

import json
import random

from slurm_launch.core.codec import encode
from slurm_launch.history.records import History, Run
from slurm_launch.report.usage import Usage
from slurm_launch.rundir.spec import RunInfo

DAY = 86400
FIRST_NIGHT = 1_780_000_000


def row(test, status="passed", seconds=1.0, nodes=("n1",), **more):
    usual = {"id": test, "status": status, "seconds": seconds, "ranks": len(nodes), "nodes": sorted(nodes), "gpus": 0}
    return usual | {"slots": 1, "attempt": 1, "try": 1} | more


def nodes_in(rows):
    return sorted({node for each in rows for node in each["nodes"]})


def history_of(nights, commits=(), lost=()):
    """Each night is a list of rows. `lost` has each night's lost nodes."""
    history, commits, lost = History(), iter(commits), iter(lost)
    for night, rows in enumerate(nights):
        nodes, started = frozenset(nodes_in(rows)), FIRST_NIGHT + night * DAY
        run = Run(
            f"run{night}", "", started, next(commits, ""), "passed", nodes, frozenset(next(lost, ())), Usage({}, {})
        )
        history.add(run, rows)
    return history


def write_run(path, night, rows, commit=""):
    """The files that `history` reads of a run, as publishing leaves them."""
    path.mkdir(parents=True)
    started, nodes = FIRST_NIGHT + night * DAY, nodes_in(rows)
    info = RunInfo(1, f"run{night}", ("pytest",), "/shared", "slurm", "pytest", 1, started=started, commit=commit)
    failed = sum(each["status"] == "failed" for each in rows)
    result = {
        "outcome": "failed" if failed else "passed",
        "counts": {"passed": len(rows) - failed, "failed": failed},
        "attempts": [{"nodes": nodes, "dead_nodes": []}],
    }
    in_tests = sum(each["seconds"] * len(each["nodes"]) for each in rows)
    node_seconds = {"queue": 100.0 * (night % 7), "install": 180.0, "idle": in_tests / 4, "tests": in_tests}
    gpus = rows[0]["gpus"] / len(rows[0]["nodes"])
    usage = Usage(node_seconds, {phase: gpus * seconds for phase, seconds in node_seconds.items()})
    (path / "run.json").write_bytes(encode(info))
    (path / "usage.json").write_bytes(encode(usage))
    (path / "result.json").write_text(json.dumps(result))
    (path / "tests.jsonl").write_text("".join(json.dumps(each, separators=(",", ":")) + "\n" for each in rows))
    return path


class Team:
    """A suite and a cluster. A tenth of the tests are flaky, a few break for a while, and some nights are bad."""

    def __init__(self, seed, nights=60, tests=40, nodes=16, layout="random", bad_node=None, bad_rate=0.2):
        self.chance = chance = random.Random(seed)
        self.nodes = [f"n{number}" for number in range(1, nodes + 1)]
        self.tests = [f"tests/test_part{number // 50}.py::test_case[{number}]" for number in range(tests)]
        self.flaky = {test: chance.uniform(0.1, 0.4) for test in self.tests[::10]}
        self.broken = {test: range(at := chance.randrange(nights), at + nights // 4) for test in self.tests[1::20]}
        self.seconds = {test: chance.lognormvariate(0.5, 1.5) for test in self.tests}
        self.noise = {test: chance.choice((0.02, 0.1, 0.3, 0.6)) for test in self.tests}
        self.count, self.layout, self.bad_node, self.bad_rate = nights, layout, bad_node, bad_rate

    @property
    def stable(self):
        return [test for test in self.tests if test not in self.flaky and test not in self.broken]

    def _allocation(self, night):
        if self.layout == "random":
            return self.chance.sample(self.nodes, 2)
        if self.layout == "drifting":  # The nodes change with time, as the broken tests do.
            first = min(len(self.nodes) - 2, night * len(self.nodes) // self.count)
            return self.nodes[first : first + 2]
        first = self.chance.randrange(len(self.nodes) - 3)
        return self.nodes[first : first + (4 if self.layout == "worlds" else 2)]

    def _world(self, test, allocation):
        if self.layout != "worlds":
            return allocation
        # The flaky tests are small, and always get the first node.
        return allocation[:1] if test in self.flaky else self.chance.sample(allocation, 2)

    def nights(self):
        chance = self.chance
        for night in range(self.count):
            allocation = self._allocation(night)
            bad_night = chance.random() < 0.15  # The filesystem is slow, and every flaky test suffers.
            rows = []
            for test in self.tests:
                nodes = self._world(test, allocation)
                rate = self.flaky.get(test, 0) * (2.4 if bad_night else 1)
                if self.bad_node in nodes:
                    rate += self.bad_rate
                failed = night in self.broken.get(test, ()) or chance.random() < rate
                seconds = self.seconds[test] * chance.lognormvariate(0, self.noise[test])
                if chance.random() < 0.03:
                    seconds *= 5
                rows.append(row(test, "failed" if failed else "passed", round(seconds, 3), nodes, gpus=4 * len(nodes)))
            yield rows
