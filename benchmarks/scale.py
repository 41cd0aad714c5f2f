"""How costs grow with ranks and tests."""

import heapq
import json
import os
import shutil
import sys
from collections import Counter
from unittest import mock

from benchmarks.measuring import SMALL, allocate, medians, scaled, timed
from slurm_launch.node.identity import Identity
from slurm_launch.rank.barrier import Barrier, MarkerDirectory
from tests.site import TWO_BY_TWO
from tests.supplies import CHECKOUT


def _count_barrier(directory, size):
    """The real barrier on a real directory, with a fake clock. Ranks arrive over one second."""
    counts, now, hosts = Counter(), 0.0, [f"n{rank // 8}" for rank in range(size)]

    def counted(name):
        real = getattr(os, name)

        def call(*arguments, **keywords):
            counts["operations"] += 1
            result = real(*arguments, **keywords)
            counts["entries"] += len(result) if name == "listdir" else 0
            return result

        return call

    def life(rank):
        barrier = Barrier(MarkerDirectory(str(directory)), Identity(rank, 0, hosts[rank], hosts), lambda: now)
        barrier.mark("started")
        yield rank / size
        yield from barrier.wait(60, 0, print)

    queue = [(0.0, rank, life(rank)) for rank in range(size)]
    with mock.patch.multiple(
        os, **{name: counted(name) for name in ("listdir", "open", "link", "mkdir", "stat", "unlink")}
    ):
        while queue:
            now, rank, steps = heapq.heappop(queue)
            if (pause := next(steps, None)) is not None:
                heapq.heappush(queue, (now + pause, rank, steps))
    return counts


def barrier_operations(site):
    counts = {size: _count_barrier(site.dir / str(size), size) for size in (64, 256, 1024)}
    for kind in ("operations", "entries"):
        found = ", ".join(f"{counts[size][kind]:,} at {size}" for size in counts)
        yield f"{kind}: {found} ranks: {counts[1024][kind] / counts[64][kind]:.1f}x for 16x the ranks"


def _simulate_ranks(site, ranks, tests):
    """The supervisor's milliseconds a test, its megabytes up to the last test, and its CPU time."""
    site.write("bin/mpiexec", f'#!/bin/sh\nexec {sys.executable} {CHECKOUT}/benchmarks/simulated_ranks.py "$@"')
    env = {"TESTS": str(tests), "PATH": f"{site.dir}/bin:{site.env['PATH']}"}
    run = site.start("--", "pytest", shape=("-N8", f"-n{ranks}"), env=env).wait(0, timeout=900)
    assert run.counts == {"passed": tests}
    measured = json.loads((site.dir / "measured.json").read_text())
    each = 1000 * (run.events("Judged")[-1]["at"] - run.events("Running")[0]["at"]) / tests
    return each, measured["megabytes"], measured["cpu"]


def supervisor(site):
    costs = {}
    for ranks, tests in ((256, 1000), (1024, 250), (1024, 1000)):
        each, megabytes, costs[ranks, tests] = _simulate_ranks(site, ranks, scaled(tests))
        yield f"{ranks} ranks, {scaled(tests)} tests: {each:.1f} ms a test, {megabytes:.0f} MB"
    ranks, tests = (costs[1024, 1000] / costs[smaller] for smaller in ((256, 1000), (1024, 250)))
    yield f"its CPU time is {ranks:.1f}x for 4x the ranks, and {tests:.1f}x for 4x the tests"


def _against_bare(site, shape, tests):
    site.mpi_tests(SMALL.format(tests))
    job = allocate(site, *shape)

    def run():
        shutil.rmtree(site.dir / "run", ignore_errors=True)
        return timed(site, ["slurm-launch", "run", "--run-dir=run", "--in-allocation", "--", "pytest"], job)

    bare, ours = medians(3, lambda: timed(site, ["srun", "--mpi=pmix", "--wait=0", "pytest"], job), run)
    assert json.loads((site.dir / "run/result.json").read_text())["counts"]["passed"] == tests
    added = 1000 * (ours - bare) / tests
    yield f"{ours:.1f}s against bare srun's {bare:.1f}s: {ours / bare:.2f}x, or {added:+.2f} ms for each of {tests:,} tests"
    yield f"report.html has {(site.dir / 'run/report.html').stat().st_size / 1e6:.2f} MB"


def many_ranks(site):
    return _against_bare(site, (f"-N{scaled(16)}", "--ntasks-per-node=4"), 20)


def many_tests(site):
    return _against_bare(site, TWO_BY_TWO, scaled(20_000))
