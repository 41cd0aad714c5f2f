"""What slurm-launch costs, against what people use without it."""

import shlex
import shutil
import subprocess
import time
from statistics import mean, median

from tests import supplies
from tests.site import TWO_BY_TWO

SMALL = "@pytest.mark.parametrize('n', range({}))\ndef test_it(n): assert comm.allreduce(1) == comm.size"
# As on a user's machine, which has none of the plugins that this project's tests install.
LEAN = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def timed(site, words, env=None):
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
    assert not done.returncode, done.stdout + done.stderr
    return seconds


def in_turns(site, rounds, *commands, env=None, scatter=0):
    """Each command's times. The commands take turns, after one round that warms the caches.

    Slurm starts jobs on a tick. `scatter` spreads each command's rounds evenly over that many seconds of it.
    """

    def turn(number, words):
        if scatter:
            time.sleep((number / rounds * scatter - time.time()) % scatter)
        return timed(site, words, env)

    times = [[turn(number, words) for words in commands] for number in range(rounds + 1)]
    return list(zip(*times[1:], strict=True))


def side_by_side(site, rounds, *commands, env=None):
    return list(map(median, in_turns(site, rounds, *commands, env=env)))


def allocate(site, *shape):
    """The variables of a job that stays until it is cancelled."""
    site.write("hold.sh", "#!/bin/sh\nenv | grep ^SLURM_ > job.tmp; mv job.tmp job.env; exec sleep 3600")
    site.spawn("salloc", "--kill-command", *shape, "./hold.sh")
    while not (site.dir / "job.env").exists():
        time.sleep(0.05)
    return dict(line.split("=", 1) for line in (site.dir / "job.env").read_text().splitlines())


def mpi4py_suite(site):
    shutil.copytree(supplies.mpi4py_tests(), site.dir / "test")
    return ["pytest", *(f"test/test_{name}.py" for name in ("cco_obj", "p2p_obj", "comm", "group"))]


def in_allocation(site):
    suite = mpi4py_suite(site)
    bare, ours, unforked = side_by_side(
        site,
        21,
        ["srun", "--mpi=pmix", *suite],
        ["slurm-launch", "run", "--in-allocation", "--", *suite],
        ["slurm-launch", "run", "--in-allocation", f"--python={site.bin / 'python'}", "--", *suite],
        env=allocate(site, "-N2"),
    )
    yield f"{ours:.2f}s against bare srun's {bare:.2f}s: {ours / bare:.2f}x (target: at most 1.35x)"
    yield f"{unforked:.2f}s with a supervisor that is not forked from the client: {unforked / bare:.2f}x"


def submit_to_exit(site):
    site.mpi_tests(SMALL.format(20))
    supplies.pip("--python", site.bin / "python", "install", "submitit")
    site.write(
        "with_submitit.py",
        """
        import pytest, submitit
        executor = submitit.SlurmExecutor("submitit")
        executor.update_parameters(nodes=2, ntasks_per_node=2, srun_args=["--mpi=pmix"])
        assert executor.submit(pytest.main, []).results() == [0] * 4
        """,
    )
    ours, sbatch, submitit = in_turns(
        site,
        20,
        ["slurm-launch", "run", *TWO_BY_TWO, "--", "pytest"],
        ["sbatch", "--wait", *TWO_BY_TWO, "--wrap", "srun --mpi=pmix pytest"],
        ["python", "with_submitit.py"],
        scatter=1,
    )
    # Both poll, so their times come in steps, and a median alone shows only which step is more common.
    for name, theirs in (("sbatch --wait", sbatch), ("submitit", submitit)):
        for average in (median, mean):
            us, them = average(ours), average(theirs)
            yield f"{average.__name__} {us:.2f}s against {name}'s {them:.2f}s: {us / them:.2f}x (target: below 1)"


def warm_exec(site):
    site.write("key", "")
    entry = [str(site.bin / "slurm-launch"), "exec", "--install=true", "--install-key=key", "--", "true"]
    python, ours = side_by_side(site, 60, [str(site.bin / "python"), "-c", "pass"], entry)
    yield f"{1000 * ours:.1f} ms against python -c pass's {1000 * python:.1f} ms: {ours / python:.1f}x (target: at most 5x)"


def barrier_release(site):
    arrive = "[ $SLURMD_NODENAME = n1 ] || sleep 1; date +%s.%N >> arrived"
    leave = "date +%s.%N >> released"
    polling = "touch mark.$SLURM_PROCID; until [ $(ls mark.* | wc -l) = 4 ]; do sleep 10; done"

    def delay(*words):
        for stale in site.dir.glob("[amr]*"):
            stale.unlink()
        timed(site, ["srun", "--wait=0", *TWO_BY_TWO, *words])
        arrived, released = (max(map(float, (site.dir / name).read_text().split())) for name in ("arrived", "released"))
        return released - arrived

    ours = median(delay("slurm-launch", "exec", "--install", arrive, "--", "sh", "-c", leave) for _ in range(7))
    shell = delay("sh", "-c", f"{arrive}; {polling}; {leave}")
    yield f"{ours:.3f}s against the shell's {shell:.1f}s: {shell / ours:.0f}x sooner (target: 100x)"


def lockstep(site):
    count = 1000
    site.mpi_tests(SMALL.format(count))
    run = ["slurm-launch", "run", "--in-allocation"]
    commands = (["srun", "--mpi=pmix", "pytest"], [*run, "--no-lockstep", "pytest"], [*run, "pytest"])
    bare, free, ours = side_by_side(site, 3, *commands, env=allocate(site, *TWO_BY_TWO))
    for name, other in (("--no-lockstep", free), ("bare srun", bare)):
        added = 1000 * (ours - other) / count
        yield f"{ours:.1f}s against {name}'s {other:.1f}s: {ours / other:.2f}x, or {added:.1f} ms a test (target: 3 ms)"


def reactions(site):
    """The limits that are stated in seconds."""
    site.mpi_tests(
        "@pytest.mark.parametrize('n', range(6))\ndef test_it(n):\n    if rank == 2: os._exit(1)\n    comm.Barrier()"
    )
    run = site.start("--", "pytest", env=LEAN)
    run.process.wait()
    noticed = time.time() - next(run.dir.glob("attempts/1/journal*")).stat().st_mtime
    gaps = [
        after["at"] - verdict["at"]
        for verdict, after in zip(run.events("Judged"), run.events("Running")[1:], strict=False)
    ]
    yield f"the next test starts at most {max(gaps):.2f}s after a crash's verdict (target: 3s)"
    yield f"the client exits {noticed:.2f}s after the journal's last line (target: 0.25s)"
    install = "[ $SLURMD_NODENAME = n2 ] || sleep 60; sleep 1; date +%s.%N > failed; false"
    rank = f"slurm-launch exec --install-attempts=1 --install {shlex.quote(install)} -- true; date +%s.%N >> ended"
    timed(site, ["srun", *TWO_BY_TWO, "sh", "-c", rank])
    ended = max(map(float, (site.dir / "ended").read_text().split())) - float((site.dir / "failed").read_text())
    yield f"every rank has ended {ended:.2f}s after one node's install failed (target: 2s)"


def true_verdict(site):
    site.mpi_tests(SMALL.format(200))
    site.write(
        "isolated/test_it.py",
        "import pytest\n@pytest.mark.mpi(ranks=4)\n@pytest.mark.parametrize('n', range(200))\n"
        "def test_it(mpi_ranks, comm, n): assert comm.allreduce(1) == 4",
    )
    theirs = supplies.cached(
        "isolate-mpi", lambda path: supplies.environment(path, "pytest-isolate-mpi", supplies.MPI4PY)
    )
    allow = dict.fromkeys(
        ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe"), "1"
    )
    (ours,) = side_by_side(site, 5, ["slurm-launch", "run", *TWO_BY_TWO, "--", "pytest", "test_it.py"])
    isolated = timed(site, [theirs / "bin/pytest", "isolated"], allow | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": ""})
    yield f"{ours:.2f}s against pytest-isolate-mpi's {isolated:.0f}s: {isolated / ours:.0f}x faster (target: 50x)"
