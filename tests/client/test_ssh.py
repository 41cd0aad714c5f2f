"""--ssh, from an agent with no Slurm and no shared disk."""

import json

from tests.cluster.harness import until
from tests.site import junit_cases

SSH = ("--ssh", "cluster")
WAITS = "def test_first(): pass\ndef test_waits():\n    while not os.path.exists(os.environ['GO']): time.sleep(0.05)"


def test_the_tree_goes_out_and_the_results_come_back(agent, sshd):
    agent.mpi_tests(
        "def test_data(): assert open('data/a b.txt').read() == os.environ['V']\ndef test_fails(): assert rank != 2"
    )
    agent.write("data/a b.txt", "it's $here")
    agent.write("setup.sh", "true")
    options = ("--env=V=it's $here", "--install=true", "--source", agent.dir / "setup.sh", "--artifacts=data/*")
    run = agent.run(*SSH, *options, "--", "pytest", "--junitxml=out/mine.xml", expect=1)
    assert run.counts == {"passed": 1, "failed": 1} and "rank 2 on n2" in run.failure("test_fails")
    assert junit_cases(agent.dir / "out/mine.xml") == run.cases
    assert run.logs("*-rank3.log") and (run.dir / "artifacts/n2/data/a b.txt").exists()
    assert not list((sshd.home / "far side").iterdir())
    agent.tool("attach", run.dir, expect=1)


def test_a_dropped_connection_costs_no_second_job(agent, sshd):
    agent.mpi_tests(WAITS)
    run = agent.start(*SSH, f"--env=GO={sshd.home}/go", "--", "pytest")
    run.wait_for("PASSED")
    sshd.drop_connections()
    run.wait_for("lost the connection")
    (sshd.home / "go").touch()
    assert run.wait(0).counts == {"passed": 2}
    assert len(run.result["attempts"]) == run.output.count("submitted job") == 1


def test_attach_replaces_the_result_of_a_client_that_gave_up_and_brings_back_shared_tmp_path(agent):
    agent.mpi_tests(
        """
        def test_fails(shared_tmp_path):
            (shared_tmp_path / "clue").touch()
            (shared_tmp_path / f"unreadable{rank}").touch(0)
            assert False
        """
    )
    run = agent.start(*SSH, "--detach", "--", "pytest").wait(0)
    (run.dir / "result.json").write_text('{"exit_code": 12}')  # As after an outage that outlasts the client.
    agent.tool("attach", run.dir, expect=1)
    assert run.result["exit_code"] == 1 and list(run.dir.glob("tmp/*/clue"))


def test_a_cancel_is_passed_on(agent):
    agent.mpi_tests(WAITS)
    run = agent.start(*SSH, "--env=GO=never", "--", "pytest")
    run.wait_for("PASSED")
    run.process.terminate()
    assert run.wait(2, timeout=10).counts == {"passed": 1, "not_run": 1}


def test_a_detached_run_can_be_asked_about_and_picked_up(agent, sshd):
    agent.mpi_tests(WAITS)
    run = agent.start(*SSH, "--detach", f"--env=GO={sshd.home}/go", "--", "pytest").wait(0)
    until(lambda: json.loads(agent.tool("status", "--json", run.dir).output)["running"] == "test_it.py::test_waits")
    (sshd.home / "go").touch()
    agent.tool("attach", run.dir)
    assert run.counts == {"passed": 2}


def test_a_host_that_cannot_be_used_gives_a_result_that_says_why(agent):
    assert "--python" in agent.run(*SSH, "--python=absent", "--", "true", expect=4).result["cause"]
    assert "cannot reach cluster" in agent.run(*SSH, "--ssh-arg=-p1", "--", "true", expect=12).result["cause"]
