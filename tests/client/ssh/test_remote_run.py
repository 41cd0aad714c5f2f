"""--ssh, from an agent with no Slurm and no shared disk."""

import json
import subprocess
import sys

from slurm_launch.client.ssh import transfer
from tests.site import ONE_EACH, junit_cases

SSH = ("--ssh", "cluster")
WAITS = "def test_first(): pass\ndef test_waits():\n    while not os.path.exists(os.environ['GO']): time.sleep(0.05)"


def test_the_tree_goes_out_and_the_results_come_back(agent, sshd):
    agent.mpi_tests(
        "def test_data(): assert open('data/a b.txt').read() == os.environ['V']\ndef test_fails(): assert rank != 1"
    )
    agent.write("data/a b.txt", "it's $here")
    agent.write("setup.sh", "true")
    agent.write("changed", "old")
    prepare = (
        "--prepare=echo new >changed; umask 77; mkdir made; echo key >made/key; ln made/key hard; ln -s made/key soft"
    )
    options = (
        prepare,
        "--env=V=it's $here",
        "--install=true",
        "--source",
        agent.dir / "setup.sh",
        "--artifacts=data/*",
    )
    run = agent.run(*SSH, *options, "--", "pytest", "--junitxml=out/mine.xml", expect=1, shape=ONE_EACH)
    assert run.counts == {"passed": 1, "failed": 1} and "rank 1 on n2" in run.failure("test_fails")
    assert junit_cases(agent.dir / "out/mine.xml") == run.cases
    assert run.logs("*-rank1.log") and (run.dir / "artifacts/n2/data/a b.txt").exists()
    assert [(agent.dir / name).read_text() for name in ("changed", "hard", "soft")] == ["new\n", "key\n", "key\n"]
    assert [(agent.dir / name).stat().st_mode & 0o777 for name in ("made", "made/key")] == [0o700, 0o600]
    assert "test_fails" in (agent.dir / ".pytest_cache/v/cache/lastfailed").read_text()
    assert not list((sshd.home / "far side").iterdir())
    agent.tool("attach", run.dir, expect=1)


def test_a_dropped_connection_costs_no_second_job_and_an_edit_meanwhile_is_kept(agent, sshd):
    agent.mpi_tests(WAITS)
    agent.write("notes", "old")
    run = agent.start(*SSH, f"--env=GO={sshd.home}/go", "--prepare=echo remote >notes", "--", "pytest", shape=())
    run.wait_for("PASSED")
    agent.write("notes", "mine")
    assert json.loads(agent.tool("status", "--json", run.dir).output)["state"] == "running"
    sshd.drop_connections()
    run.wait_for("lost the connection")
    (sshd.home / "go").touch()
    assert run.wait(0).counts == {"passed": 2}
    assert len(run.result["attempts"]) == run.output.count("submitted job") == 1
    assert [path.read_text() for path in (agent.dir / "notes", run.dir / "tmp/working-tree/notes")] == [
        "mine",
        "remote\n",
    ]


def test_attach_replaces_the_result_of_a_client_that_gave_up_and_what_cannot_be_read_stays_there(agent, sshd):
    agent.mpi_tests(
        """
        def test_fails(shared_tmp_path):
            (shared_tmp_path / "clue").touch()
            (shared_tmp_path / f"unreadable{rank}").touch(0)
            assert False
        """
    )
    run = agent.start(*SSH, "--detach", "--", "pytest", shape=()).wait(0)
    (run.dir / "result.json").write_text('{"exit_code": 12}')  # As after an outage that outlasts the client.
    assert "is kept" in agent.tool("attach", run.dir, expect=1).output and list(sshd.home.rglob("unreadable0"))
    assert run.result["exit_code"] == 1 and list(run.dir.glob("tmp/*/clue"))


def test_a_cancel_is_passed_on(agent):
    agent.mpi_tests(WAITS)
    run = agent.start(*SSH, "--env=GO=never", "--", "pytest", shape=())
    run.wait_for("PASSED")
    run.process.terminate()
    assert run.wait(2, timeout=10).counts == {"passed": 1, "not_run": 1}


def test_beyond_the_limit_the_largest_files_are_left_behind(tmp_path):
    for name, size in (("run/logs/log", 99), ("run/tmp/big", 9), ("tree/a", 8), ("tree/b", 4), ("tree/c", 4)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(size))
    answer = subprocess.check_output([sys.executable, "-I", transfer.__file__, "pack", tmp_path, "10"])
    assert json.loads(answer.partition(b"\n")[0]) == ["tree/a", "run/tmp/big"]


def test_a_host_that_cannot_be_used_gives_a_result_that_says_why(agent):
    assert "--python" in agent.run(*SSH, "--python=absent", "--", "true", expect=4).result["cause"]
    assert "cannot reach cluster" in agent.run(*SSH, "--ssh-arg=-p1", "--", "true", expect=12).result["cause"]
