"""Submitting and following, as sites really are. Shims give only the replies that this cluster cannot."""

import re

import pytest

from tests.cluster.harness import until

SHAPE = 'echo "shape $SLURM_JOB_PARTITION $SLURM_JOB_NUM_NODES $SLURM_LAUNCH_WORLD_SIZE"'


def test_a_wrappers_chatter_and_a_clusters_name_do_not_hide_the_job_id(slurm):
    slurm.shim("sbatch", 'echo "Quota 85% used, 3 jobs queued"; echo "$($REAL "$@");cluster2"; echo "Have 1 nice day"')
    for name in ("squeue", "scancel"):
        slurm.shim(name, f'echo {name} "$1" >> calls; shift; exec $REAL "$@"')
    run = slurm.run("--queue-timeout=1", "-p", "closed", "--", "true", expect=12)
    assert run.result["job_id"].isdecimal()
    assert set((slurm.dir / "calls").read_text().splitlines()) == {
        "squeue --clusters=cluster2",
        "scancel --clusters=cluster2",
    }


def test_a_job_that_was_queued_despite_a_timeout_is_never_submitted_twice(slurm):
    slurm.shim(
        "sbatch", '$REAL "$@" >> submitted; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1'
    )
    assert (
        slurm.run("--sbatch-arg=--job-name=ci, nightly", "--", "true").result["job_id"] + "\n"
        == (slurm.dir / "submitted").read_text()
    )


def test_a_submit_limit_is_retried_but_not_for_ever(slurm):
    slurm.shim(
        "sbatch", '[ -e room ] && exec $REAL "$@"; echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1'
    )
    assert "QOSMaxSubmit" in slurm.run("--queue-timeout=1", "--", "true", expect=12).result["cause"]
    run = slurm.start("--", "true")
    run.wait_for("did not confirm")
    (slurm.dir / "room").touch()
    run.wait(0)


def test_what_can_never_work_is_exit_4_with_the_cause(slurm, tmp_path):
    """All at once, because several only wait for a last file that never comes."""
    old = slurm.write(
        "old",
        """#!/bin/bash
exec /usr/bin/python3 -c 'import runpy, sys; sys.version_info = (3, 6); runpy.run_path(sys.argv[1], run_name="__main__")' "$5"
""",
    )
    causes = {
        "--partition=absent": "invalid partition specified: absent",
        "--nodes=9": "Slurm would never start the job|node configuration is not available",
        "--srun-arg=--bogus": "unrecognized option '--bogus'",
        "--mpi=bogus": "bogus",
        "--python=/absent/python": "--python",
        "--python=false": "--python",
        f"--python={old}": "is Python 3.6; name a 3.11 or newer with --python",
        "--wrapper=absent-runtime exec": "cannot run 'absent-runtime'",
        "--node-dir=/proc/nowhere": "node directory on n",
        "--container-image=image": "needs pyxis 0.16.1",
    }
    runs = [(slurm.start(option, "--", "true", shape=()), words) for option, words in causes.items()]
    runs.append((slurm.start("--", "true", run_dir=tmp_path / "run"), "must be shared with the nodes"))
    runs.append((slurm.start("--", "true", run_dir=slurm.dir / "back\\slash"), r"back\\slash"))
    for run, words in runs:
        assert re.search(words, run.wait(4).output), run.output
    assert {len(run.result["attempts"]) for run, _ in runs[:-1]} == {1}


def test_another_jobs_shape_does_not_leak_in_but_the_profile_does(slurm):
    leaking = "SBATCH_EXCLUSIVE=1 SBATCH_ARRAY_INX=1-3 SRUN_CPUS_PER_TASK=9 SBATCH_PARTITION=urgent SQUEUE_STATES=PD"
    run = f"env {leaking} slurm-launch run -N2 -- sh -c '{SHAPE}'"
    output = slurm.srun(
        "sh", "-c", f"[ $SLURM_PROCID != 0 ] || {run} -", shape=("-N1", "-n3", "-c2", "-p", "urgent")
    ).output
    assert output.count("shape urgent 2 2") == 2
    assert "shape batch" in slurm.run("-p", "batch", "--", "sh", "-c", SHAPE, env={"SBATCH_PARTITION": "urgent"}).output


def test_following_is_sparing_and_needs_neither_sacct_nor_squeues_defaults(slurm):
    slurm.shim("sacct", "touch sacct-was-called")
    slurm.shim("squeue", '[ $(hostname) != head ] || echo >> asked; exec $REAL "$@"')
    odd = {
        "SQUEUE_STATES": "PD",
        "SQUEUE_PARTITION": "urgent",
        "SQUEUE_FORMAT2": "Name",
        "SLURM_TIME_FORMAT": "relative",
    }
    run = slurm.run("--", "sleep", "5", env=odd)
    assert 1 <= (slurm.dir / "asked").read_text().count("\n") <= 3 + run.result["attempts"][0]["seconds"] / 5
    assert not (slurm.dir / "sacct-was-called").exists()


@pytest.mark.parametrize("reply", ["echo 'error: Socket timed out' >&2; exit 1", 'echo "${3#*=}|HIBERNATING|||||||"'])
def test_no_answer_or_a_new_state_is_not_the_end(slurm, reply):
    slurm.shim("squeue", f"touch asked; {reply}")
    run = slurm.start("--", "sh", "-c", "until [ -e go ]; do sleep 0.05; done")
    run.wait_for("unknown state")
    (slurm.dir / "go").touch()
    run.wait(0)


def test_a_result_that_shows_late_or_outlives_slurms_record_stands(slurm):
    slurm.shim("squeue", "[ $(hostname) != head ] || touch go; echo 'error: Invalid job id specified' >&2; exit 1")
    run = slurm.run("--", "sh", "-c", "until [ -e go ]; do sleep 0.05; done")
    slurm.tool("attach", run.dir)


def test_ranks_that_cannot_reach_the_supervisor_say_so(slurm):
    run = slurm.run("--supervisor-host=head", "--heartbeat-timeout=1", "--", "true", expect=12)
    assert "cannot reach the supervisor" in run.result["cause"] and len(run.result["attempts"]) == 1


def test_doctor_finds_a_healthy_cluster_healthy_and_names_remedies(slurm):
    healthy = slurm.tool("doctor").output
    for name in ("Slurm", "MPI plugins", "workspace", "node directory", "Python", "TCP", "MPI"):
        assert f"ok    {name}: " in healthy
    faulty = slurm.tool("doctor", "--mpi=none", "--node-dir", slurm.dir / "shared", expect=1).output
    assert "FAULT node directory" in faulty and "FAULT MPI: " in faulty and faulty.count("remedy:") == 2
    assert "FAULT Python" in slurm.tool("doctor", "--python=/absent", expect=1).output


def test_clean_removes_what_is_old_and_idle_and_nothing_else(slurm):
    def cached():
        return sorted(slurm.cluster.path_on("n1", node_dir).glob("*/*/cached-*"))

    slurm.become_user()
    node_dir = f"/tmp/{slurm.dir.name}"
    slurm.write("key", "")
    keyed = ("--node-dir", node_dir, "--install-key=key", "--sbatch-arg=--nodelist=n1", "--install")
    finished = slurm.run(*keyed, "true", "--", "true", shape=())
    busy = slurm.start(*keyed, ":", "--", "sh", "-c", "echo up; until [ -e go ]; do sleep 0.05; done", shape=())
    busy.wait_for("] up")
    foreign = slurm.write(".slurm-launch/notes/keep.txt", "mine")
    clean = ("clean", "--node-dir", node_dir, "-N1", "--sbatch-arg=--nodelist=n1")
    assert "removed" not in slurm.tool(*clean).output
    assert slurm.tool(*clean, "--older-than=0", "--dry-run").output.count("would remove") == 2
    assert finished.dir.exists() and len(cached()) == 2
    assert f"kept .slurm-launch/{busy.dir.name}: in use" in slurm.tool(*clean, "--older-than=0").output
    assert not finished.dir.exists() and len(cached()) == 1 and foreign.exists()
    (slurm.dir / "go").touch()
    busy.wait(0)
    until(lambda: not slurm.strays())
