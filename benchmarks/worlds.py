"""How well an allocation is filled, and what a start costs."""

import random
import re
import time
from statistics import median

from benchmarks.overhead import allocate, side_by_side, timed
from tests.site import TWO_BY_TWO
from tests.supervisor.scheduling import Play, case


def mixed_tests(counts, seed=1):
    """Sizes and seconds as MPI libraries have them: mostly small, about 1.5 s each, with a long tail."""
    chance, tests = random.Random(seed), []
    for ranks, count in counts.items():
        tests += [(ranks, round(min(6, chance.lognormvariate(0.1, 0.8)), 2)) for _ in range(count)]
    chance.shuffle(tests)
    return tests


def mixed_suite(site):
    """The tests sleep, so that eight ranks on a small machine behave as they would on eight cores."""
    tests = mixed_tests({1: 48, 2: 20, 4: 8, 8: 2})
    source = "@pytest.mark.launch(ranks={0})\ndef test_{2}(): time.sleep({1}); assert comm.allreduce(1) == {0}\n"
    site.mpi_tests("".join(source.format(*test, number) for number, test in enumerate(tests)))
    ideal = sum(ranks * seconds for ranks, seconds in tests) / 8
    timed(site, ["sbatch", "--wait", "--wrap=true"])  # A controller that has just started holds its first job for 3 s.
    for known in ("no durations", "the first run's durations"):
        took = timed(site, ["slurm-launch", "run", "-N2", "--ntasks-per-node=4", "--worlds=auto", "--", "pytest"])
        yield f"with {known}: {took:.1f}s against the ideal {ideal:.1f}s: {took / ideal:.2f}x (target: 1.3x, then 1.15x)"


def restart(site):
    failures = 10
    site.mpi_tests(
        f"@pytest.mark.parametrize('n', range({failures}))\ndef test_a(n): assert rank != 1\ndef test_b(): pass"
    )
    run = "slurm-launch run --in-allocation -- pytest"
    commands = (
        ["srun", "--mpi=pmix", "pytest", "-k", "test_b"],
        ["sh", "-c", f"{run} -k test_b"],
        ["sh", "-c", f"! {run}"],
    )
    bare, plain, failing = side_by_side(site, 3, *commands, env=allocate(site, *TWO_BY_TWO))
    each = (failing - plain) / failures
    yield f"{each:.2f}s against bare srun's {bare:.2f}s for one test: {each / bare:.2f}x (target: at most 1.2x)"


def held_allocation(site):
    site.mpi_tests("def test_it():\n    if rank == 0: open('began', 'w').write(str(time.time()))")
    site.write("key", "")
    job = re.search(r"allocation (\d+)", site.spawn("salloc", "--no-shell", *TWO_BY_TWO).wait(0).output)[1]
    commands = (
        ["srun", f"--jobid={job}", *TWO_BY_TWO, "--mpi=pmix", "pytest"],
        ["slurm-launch", "run", f"--jobid={job}", "--install=true", "--install-key=key", "--", "pytest"],
    )

    def to_first_test(words):
        start = time.time()
        timed(site, words)
        return float((site.dir / "began").read_text()) - start

    bare, ours = map(median, zip(*([to_first_test(words) for words in commands] for _ in range(9)), strict=True))
    yield f"the first test begins after {ours:.2f}s against bare srun's {bare:.2f}s: {ours - bare:+.2f}s (target: 0.5s)"


def scheduler(site):
    tests = mixed_tests({1: 61_000, 2: 26_000, 4: 10_000, 8: 2_900, 64: 100})
    cases = [case(number, ranks, f"m{number // 50}") for number, (ranks, _) in enumerate(tests)]
    seconds = {one.id: duration for one, (_, duration) in zip(cases, tests, strict=True)}
    start = time.process_time()
    play = Play([f"n{slot // 8}" for slot in range(1024)], 0, cases, seconds)
    each = 1e6 * (time.process_time() - start) / len(cases)
    yield f"{len(cases):,} tests on 1,024 slots: {each:.0f} µs a test, the simulation included (target: 50 µs)"
    yield f"utilisation {play.utilisation:.1%}, in {len(play.worlds):,} worlds that take 1s to start (target: 95%)"
