"""This checkout against an earlier commit: $AGAINST, or else the first release.

Figures from two runs differ by more than most changes do, so here the two take turns in one run.
"""

import os
import subprocess
from statistics import mean, median

from benchmarks.overhead import SMALL, allocate, in_turns, mpi4py_suite
from benchmarks.scale import simulate_ranks
from tests import supplies
from tests.site import TWO_BY_TWO

COMMIT = os.environ.get("AGAINST", "8609ec1")


def _install_earlier(site):
    """Its checkout, and the `bin` of its environment. Neither is inside the project, where pytest would collect it."""
    home = site.dir.with_name("earlier")
    (checkout := home / "checkout").mkdir(parents=True)
    archive = subprocess.check_output(["git", "-C", supplies.CHECKOUT, "archive", COMMIT])
    subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
    return checkout, supplies.install_product(home, checkout)


def _line(what, now, then, unit):
    return f"{what}: {now:.4g} {unit} against {COMMIT}'s {then:.4g} {unit}: {now / then:.2f}x (target: at most 1.05x)"


def _comparer(site):
    _, earlier = _install_earlier(site)

    def compare(what, rounds, *words, average=median, **how):
        commands = ([str(product / "slurm-launch"), *words] for product in (site.bin, earlier))
        return _line(what, *map(average, in_turns(site, rounds, *commands, **how)), "s")

    return compare


def release_in_allocation(site):
    words = ("run", "--in-allocation", "--", *mpi4py_suite(site))
    yield _comparer(site)("in_allocation", 41, *words, env=allocate(site, "-N2"))


def release_lockstep(site):
    site.mpi_tests(SMALL.format(1000))
    yield _comparer(site)("lockstep", 15, "run", "--in-allocation", "--", "pytest", env=allocate(site, *TWO_BY_TWO))


def release_submitted(site):
    """The largest suite comes last, because its ids stay in pytest's cache."""
    compare = _comparer(site)
    for name, tests, rounds in (("submit_to_exit", 20, 20), ("true_verdict", 200, 20), ("many_tests", 20_000, 2)):
        site.mpi_tests(SMALL.format(tests))
        yield compare(name, rounds, "run", *TWO_BY_TWO, "--", "pytest", average=mean, scatter=1)


def release_exec(site):
    site.write("key", "")
    yield _comparer(site)("warm_exec", 300, "exec", "--install=true", "--install-key=key", "--", "true")


def release_many_ranks(site):
    site.mpi_tests(SMALL.format(20))
    yield _comparer(site)("many_ranks", 5, "run", "-N16", "--ntasks-per-node=4", "--", "pytest")


def release_supervisor(site):
    checkout, earlier = _install_earlier(site)
    turns = [(simulate_ranks(site, 1024, 250), simulate_ranks(site, 1024, 250, earlier, checkout)) for _ in range(9)]
    now, then = ([median(figure) for figure in zip(*runs, strict=True)] for runs in zip(*turns, strict=True))
    yield _line("a test on 1,024 ranks", now[0], then[0], "ms")
    yield _line("memory", now[1], then[1], "MB")
