"""What pytest and its plugins would do on each rank, done once for the run."""

import json
import os
import re
import shlex

from tests.site import junit_cases

PAIR = {"shape": ("-N2", "--failure-grace=1", "--test-timeout=20")}
PLAIN = {"shape": (*PAIR["shape"], "--mpi=none")}


def test_the_cache_has_every_ranks_failures_and_selects_the_same_in_every_step(any_pytest):
    any_pytest.plain_tests(
        """
        def test_a(): pass
        def test_b(): assert rank == 0 or os.path.exists("fixed")
        def test_c(): pass
        def test_d(): assert rank == 1
        """
    )

    def ran(*flags, expect=1):
        return [
            event["test"][-1]
            for event in any_pytest.run("--", "pytest", *flags, expect=expect, **PLAIN).events("Judged")
        ]

    assert ran("--sw") == ["a", "b"]
    (any_pytest.dir / "fixed").touch()
    assert ran("--sw") == ["b", "c", "d"]
    (any_pytest.dir / "fixed").unlink()
    assert ran("--ff") == ["d", "a", "b", "c"]
    assert ran("--lf") == ["b", "d"]


def test_a_cache_that_cannot_be_written_is_a_warning(local):
    local.write("test_it.py", "def test_it(cache): cache.set('key', 1)")
    run = local.run("--", "pytest", "-o", "cache_dir=/proc/none/cache", "--lf", **PLAIN)
    assert "could not write pytest's cache" in run.output


def test_yesterdays_junit_file_does_not_outlive_a_broken_conftest(local):
    local.write("test_it.py", "def test_it(): pass")
    local.write("ci.sh", "#!/bin/sh\nexec pytest --junitxml=$0.xml")
    local.run("--judge=pytest", "--", "./ci.sh", **PLAIN)
    local.write("conftest.py", "import absent")
    local.run("--judge=pytest", "--", "./ci.sh", expect=1, **PLAIN)
    assert [kind for kind, _ in junit_cases(local.dir / "ci.sh.xml").values()] == ["error"]


def test_tmp_path_follows_tmpdir_is_short_survives_a_wipe_and_is_swept(local):
    (local.dir / "scratch").mkdir()
    local.plain_tests(
        """
        import shutil
        def test_where(tmp_path):
            assert len(str(tmp_path.parent.relative_to(os.environ["TMPDIR"]))) <= len("pytest-of-a/pytest-0")
            shutil.rmtree(tmp_path.parent)
        def test_after_a_wipe(tmp_path): (tmp_path / "file").touch()
        """
    )
    local.run(f"--env=TMPDIR={local.dir}/scratch", "--", "pytest", **PLAIN)
    assert not os.listdir(local.dir / "scratch")


def test_one_seed_serves_all_ranks_steps_and_the_rerun_command(local):
    local.use("pytest-randomly", "pytest-random-order", "hypothesis")
    local.plain_tests(
        """
        import json, random
        from hypothesis import given, settings, strategies
        drawn = []
        @settings(deadline=None, max_examples=5)
        @given(strategies.integers())
        def draw(n): drawn.append(n)
        @pytest.mark.parametrize("n", range(6))
        def test_order(n): pass
        def test_seeds():
            row = [hash("x"), random.random(), draw() or drawn]
            with open("seeds", "a") as file: file.write(json.dumps(row) + "\\n")
            assert rank
        """
    )
    run = local.run("--reruns=1", "--", "pytest", "--random-order", expect=1, **PLAIN)
    assert run.counts == {"passed": 6, "failed": 1}
    local.spawn(*shlex.split(re.search("^rerun: (.*)", run.output, re.MULTILINE)[1])).wait(1)
    rows = (local.dir / "seeds").read_text().splitlines()
    assert len(rows) == 8 and len(set(rows)) == 1 and len(json.loads(rows[0])[2]) == 5


def test_pytest_timeouts_limits_become_ours(local):
    local.use("pytest-timeout")
    local.plain_tests(
        """
        @pytest.mark.timeout(30)
        def test_long(): time.sleep(1.2)
        def test_stuck(): time.sleep(500 * rank)
        @pytest.fixture
        def slow(): time.sleep(1)
        @pytest.mark.timeout(0.5, func_only=True)
        @pytest.mark.parametrize("seconds", [0, 500])
        def test_function(slow, seconds): time.sleep(seconds)
        """
    )
    run = local.run("--", "pytest", "--timeout=0.7", "--timeout-method=thread", expect=1, **PLAIN)
    assert run.counts == {"passed": 2, "failed": 2} and "timed out after 0.5s" in run.failure("test_function[500]")
    assert run.failure("test_stuck").startswith("timed out after 0.7s: rank 1") and "in test_stuck" in run.failure(
        "test_stuck"
    )


def test_pytest_rerunfailures_reruns_on_all_ranks_together_and_keeps_its_filters(local):
    local.use("pytest-rerunfailures")
    local.mpi_tests(
        """
        @pytest.mark.flaky(reruns=2)
        def test_flaky(request):
            assert comm.allreduce(1) == 2
            assert rank == 0 or request.node.execution_count == 2
        def test_other_error(): raise OSError("not worth a rerun")
        """
    )
    run = local.run("--", "pytest", "--reruns=3", "--only-rerun=AssertionError", expect=1, **PAIR)
    assert run.counts == {"passed": 1, "flaky": 1, "failed": 1} and len(run.events("Retried")) == 1
    assert "test_flaky" in local.run("--", "pytest", "-k", "flaky", "--fail-on-flaky", expect=1, **PAIR).result["cause"]
