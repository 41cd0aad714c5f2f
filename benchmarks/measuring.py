"""What the benchmarks share: timing commands side by side, and holding an allocation."""

import os
import subprocess
import time
from statistics import median

from tests.cluster.harness import until

SMALL = "@pytest.mark.parametrize('n', range({}))\ndef test_it(n): assert comm.allreduce(1) == comm.size"
# As on a user's machine, which has none of the plugins that this project's tests install.
LEAN = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
# For the peers, which start mpiexec themselves and are plugins.
PEER = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "",
}


def rounds(usual):
    return max(1, min(usual, int(os.environ.get("BENCHMARK_ROUNDS", usual))))


def scaled(count):
    """A number of tests or runs. BENCHMARK_SCALE=0.1 shows that a benchmark works, and gives no figure to keep."""
    return max(1, round(count * float(os.environ.get("BENCHMARK_SCALE", 1))))


def timed(site, words, env=None, expect=0):
    argv = site.cluster.argv("head", words, site.dir, enter_pids=False) if site.cluster else words
    start = time.perf_counter()
    # No timeout= here: with one, subprocess polls, and adds up to 50 ms.
    done = subprocess.run(
        ["timeout", "1800", *argv] if site.cluster else argv,
        cwd=site.dir,
        env=site.env | LEAN | (env or {}),
        capture_output=True,
        text=True,
    )
    seconds = time.perf_counter() - start
    assert done.returncode == expect, done.stdout + done.stderr
    return seconds


def in_turns(site, usual_rounds, *commands, env=None, scatter=0):
    """Each command's times. The commands take turns, after one round that warms the caches.

    Slurm starts jobs on a tick. `scatter` spreads each command's rounds evenly over that many seconds of it.
    """
    count = rounds(usual_rounds)

    def turn(number, words):
        if scatter:
            time.sleep((number / count * scatter - time.time()) % scatter)
        return timed(site, words, env)

    times = [[turn(number, words) for words in commands] for number in range(count + 1)]
    return list(zip(*times[1:], strict=True))


def side_by_side(site, usual_rounds, *commands, env=None):
    return list(map(median, in_turns(site, usual_rounds, *commands, env=env)))


def medians(usual_rounds, *measures):
    """For long measures, which need no round to warm the caches."""
    return list(
        map(median, zip(*([measure() for measure in measures] for _ in range(rounds(usual_rounds))), strict=True))
    )


def allocate(site, *shape):
    """The variables of a job that stays until it is cancelled."""
    site.write("hold.sh", "#!/bin/sh\nenv | grep ^SLURM_ > job.tmp; mv job.tmp job.env; exec sleep 3600")
    site.spawn("salloc", "--kill-command", *shape, "./hold.sh")
    until((site.dir / "job.env").exists)
    return dict(line.split("=", 1) for line in (site.dir / "job.env").read_text().splitlines())


def wake_controller(site):
    """A controller that has just started holds its first job for 3 s."""
    timed(site, ["sbatch", "--wait", "--wrap=true"])
