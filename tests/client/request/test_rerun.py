"""`rerun`, and commands that must leave a finished run's results alone."""

import json
import os
import shutil

from tests.site import junit_cases

SUITE = """
def test_sound(): pass
@pytest.mark.parametrize("n", ["a b", "c"])
def test_broken(n): assert n == "c" or os.path.exists("fixed") and os.environ["TOKEN"] == "first"
def test_cut_off(): assert os.environ["SLURM_LAUNCH_WORLD_SIZE"] == "2"
"""


def test_a_rerun_takes_what_failed_or_did_not_run_with_that_runs_options(local):
    local.plain_tests(SUITE)
    first = local.run(
        "--env=TOKEN", "--mpi=none", "--", "pytest", "-x", shape=("-N2",), env={"TOKEN": "first"}, expect=1
    )
    assert f"rerun: slurm-launch rerun {first.dir} --only 'test_it.py::test_broken[a b]'\n" in first.output
    download = shutil.copytree(first.dir, local.dir / "download", ignore=shutil.ignore_patterns("private"))
    assert "TOKEN is not set here" in local.tool("rerun", download, expect=4).output
    local.write("fixed", "")
    local.write("elsewhere/keep", "")
    again = f"cd elsewhere; slurm-launch rerun {first.dir} --run-dir ../.slurm-launch/second --test-timeout=77"
    local.spawn("sh", "-c", again).wait(0)
    second = local.dir / ".slurm-launch/second"
    assert list(junit_cases(second / "junit.xml")) == ["test_broken[a b]", "test_broken[c]", "test_cut_off"]
    result = json.loads((second / "result.json").read_text())
    assert (result["hash_seed"], result["limits"]) == (first.result["hash_seed"], {"test-timeout": "77"})
    assert "nothing to run again" in local.tool("rerun").output


def test_a_run_that_broke_before_any_test_is_run_again_whole_and_leaves_no_green_junit(local):
    local.plain_tests("def test_a(): pass\ndef test_b(): pass")
    old = local.write("mine.xml", "<testsuites><testsuite><testcase name='yesterday'/></testsuite></testsuites>")
    options = ("--install=false", "--install-attempts=1", "--splits=2", "--group=2", "--mpi=none")
    local.run(*options, "--", "pytest", "--junitxml=mine.xml", shape=(), expect=10)
    assert "yesterday" not in old.read_text()
    local.tool("rerun", "--install=true")
    assert junit_cases(old) == {"test_b": ("passed", "")}


def test_a_journal_that_is_cut_short_never_replaces_good_results(local):
    local.plain_tests("def test_a(): pass")
    run = local.run("--mpi=none", "--", "pytest", shape=())
    good = [(run.dir / name).read_bytes() for name in ("result.json", "junit.xml")]
    [journal] = run.dir.glob("attempts/1/journal-*")
    os.truncate(journal, journal.stat().st_size // 2)
    for command in ("report", "attach"):
        assert "cut short" in local.tool(command, expect=12).output
        assert [(run.dir / name).read_bytes() for name in ("result.json", "junit.xml")] == good


def test_a_shard_that_is_run_again_whole_is_cut_by_the_same_durations(local):
    local.plain_tests("def test_a(): pass\ndef test_b(): pass\ndef test_c(): pass")
    local.write(
        "durations.json", json.dumps({"test_it.py::test_a": 1, "test_it.py::test_b": 9, "test_it.py::test_c": 1})
    )
    shard = ("--splits=2", "--group=2", "--durations-path=durations.json", "--mpi=none")
    local.run(*shard, "--install=false", "--install-attempts=1", "--", "pytest", shape=(), expect=10)
    local.tool("rerun", "--install=true", "--run-dir=again")
    assert list(junit_cases(local.dir / "again/junit.xml")) == ["test_a", "test_c"]
