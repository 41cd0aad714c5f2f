"""One seeded fault at a random moment of each run. No run may hang, be falsely green, blame a sound test, or leave anything."""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tests import supplies
from tests.cluster.harness import Cluster, until
from tests.site import Site

CLUSTERS = 4
TESTS = 12
MISSED = "it found no target"
SUITE = f"""
@pytest.mark.parametrize("n", [pytest.param(n, marks=pytest.mark.launch(ranks=1 + n % 2)) for n in range({TESTS})])
def test_it(n, tmp_path):
    time.sleep(0.6)
    print("a line of output", flush=True)
    (tmp_path / "data").write_text("data")
    assert comm.allreduce(1) == comm.size and n != int(os.environ["BROKEN"])
"""


class Faults:
    """Each method is one fault. One that returns True leaves the cluster unfit for another trial."""

    def __init__(self, site, run, chance):
        self.site, self.cluster, self.run, self.chance = site, site.cluster, run, chance
        self.landed = True  # False if its target had just ended, or had yet to start.
        began = run.events("Began")[0]
        self.job, self.batch_node, self.node = began["job_id"], began["nodes"][0], chance.choice(began["nodes"])

    def _signal(self, node, words, number):
        found = [pid for pid, command in sorted(self.cluster.processes(node).items()) if words in command]
        self.landed = False
        if found:
            with suppress(ProcessLookupError):
                os.kill(self.chance.choice(found), number)
                self.landed = True

    def _slurm(self, *words):
        with suppress(AssertionError):  # The job or the step may just have ended.
            return self.cluster.check("head", *words)
        self.landed = False
        return ""

    def kill_srun(self):
        self._signal(self.batch_node, "srun --job-name=", self.chance.choice([signal.SIGKILL, signal.SIGTERM]))

    def kill_parent(self):
        self._signal(self.node, "pyz _rank", signal.SIGKILL)

    def kill_agent(self):
        self._signal(self.node, "pyz _agent", signal.SIGKILL)

    def kill_supervisor(self):
        self._signal(self.batch_node, "pyz _supervise", signal.SIGKILL)

    def cancel_step(self):
        steps = [
            step for step in self._slurm("squeue", "-h", "-s", "-j", self.job, "-o", "%i").split() if step[-1].isdigit()
        ]
        self.landed = bool(steps)
        if steps:
            self._slurm("scancel", self.chance.choice(steps))

    def suspend(self):
        self._slurm("scontrol", "suspend", self.job)
        time.sleep(self.chance.uniform(3, 12))
        self._slurm("scontrol", "resume", self.job)

    def cut_link(self):
        self.cluster.set_link(self.node, "down")
        time.sleep(self.chance.uniform(1, 12))
        self.cluster.set_link(self.node, "up")
        return True

    def power_off(self):
        self.cluster.power_off(self.node)
        return True

    def fill_tmp(self):
        self.cluster.check(self.node, "sh", "-c", "mount -o remount,size=64m /tmp; cat /dev/zero >/tmp/ballast; true")
        return True

    def wipe_tmp(self):
        for path in self.cluster.path_on(self.node, "/tmp").iterdir():
            shutil.rmtree(path, ignore_errors=True)


KINDS = [name for name in vars(Faults) if not name.startswith("_")]


def trial(site, seed):
    """Returns the fault, the outcome, and whether the cluster must be replaced."""
    chance = random.Random(seed)
    kind, broken = KINDS[seed % len(KINDS)], chance.choice([-1, -1, chance.randrange(TESTS)])
    site.mpi_tests(SUITE)
    limits = ("--test-timeout=8", "--heartbeat-timeout=8", "--failure-grace=2")
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run = site.start(
        "--worlds=auto", "--test-ranks=2", *limits, f"--env=BROKEN={broken}", "--", "pytest", env=environment
    )
    until(lambda: run.events("Began"))
    time.sleep(chance.uniform(0, 7))
    faults = Faults(site, run, chance)
    spoilt = getattr(faults, kind)()
    run.wait(timeout=240)
    blamed = {name for name, mark in run.kinds.items() if name.startswith("test_it") and mark in ("failure", "error")}
    assert blamed <= {f"test_it[{broken}]"}, f"a sound test is blamed:\n{run.output}"
    assert run.code in (0, 1, 12) and (run.code == 1) == bool(blamed), run.output
    assert run.code or (broken < 0 and run.counts == {"passed": TESTS}), f"a false green:\n{run.output}"
    # A slurmstepd that has lost its srun or its controller is Slurm's own, and takes its time.
    until(
        lambda: not [left for left in site.strays() if "slurmstepd" not in left and "COMPLETING" not in left],
        90,
        site.strays,
    )
    return kind, run.result["outcome"] if faults.landed else MISSED, spoilt or bool(site.strays() and not settles(site))


def settles(site):
    with suppress(TimeoutError):
        return until(lambda: not site.strays(), 3)
    return False


def work(product, seeds, tally):
    while seeds:
        with Cluster(3) as cluster:
            spoilt = False
            while seeds and not spoilt:
                seed = seeds.pop(0)
                site = Site(Path(tempfile.mkdtemp(dir=cluster.shared)), product, cluster)
                try:
                    kind, outcome, spoilt = trial(site, seed)
                except (AssertionError, OSError):
                    kind, outcome, spoilt = KINDS[seed % len(KINDS)], "WRONG", True
                    kept = shutil.copytree(site.dir, tempfile.mkdtemp(prefix=f"soak-{seed}-"), dirs_exist_ok=True)
                    print(f"seed {seed}, kept in {kept}:\n{traceback.format_exc()}", flush=True)
                tally[kind, outcome] += 1
                print(f"seed {seed}: {kind}: {outcome}", flush=True)


def main(trials=200, first_seed=0):
    seeds, tally = list(range(first_seed, first_seed + trials)), Counter()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch, ThreadPoolExecutor(CLUSTERS) as pool:
        product = supplies.install_product(Path(scratch))
        for worker in [pool.submit(work, product, seeds, tally) for _ in range(CLUSTERS)]:
            worker.result()
    for (kind, outcome), count in sorted(tally.items()):
        print(f"{count:4} {kind}: {outcome}")
    never_landed = {kind for kind, _ in tally} - {kind for kind, outcome in tally if outcome != MISSED}
    if never_landed:
        print(f"never landed: {', '.join(sorted(never_landed))}")
    return bool(never_landed) or any(outcome == "WRONG" for _, outcome in tally)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
