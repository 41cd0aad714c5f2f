"""Slurm's less usual requests, and a site's limits."""

import pytest

from slurm_launch.backends.scontrol import SiteConfig
from slurm_launch.client.doctor import mpi_check, site_checks
from slurm_launch.core.probe_result import ProbeResult

WORLDS = ("--mpi=none", "--worlds=auto", "--test-ranks=1")
# Two tests that pass only if they run at once. Each rank notes its GPUs.
MEET = """
@pytest.mark.parametrize("n", range(2))
def test_meets(n):
    pathlib.Path(f"met-{n}-{rank}").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    while f"met-{1 - n}-0" not in os.listdir(): time.sleep(0.02)
"""


@pytest.mark.parametrize("asked", ["--gpus-per-task=1", "--gpus=5"])
def test_the_node_check_sees_gpus_and_local_rank_names_one_however_they_were_asked_for(production, asked):
    check = '--node-check=test -n "$CUDA_VISIBLE_DEVICES"'
    script = 'test -n "$(echo $CUDA_VISIBLE_DEVICES, | cut -d, -f$((LOCAL_RANK + 1)))"'
    shape = ("-N2", "--ntasks-per-node=2") if "task" in asked else ("-N2",)
    production.run(asked, check, "--retries=0", "--torch-env", "--", "sh", "-c", script, shape=shape)


def test_a_jobs_gpu_binding_does_not_put_worlds_on_one_gpu(production):
    production.plain_tests(MEET)
    binding = ("--gpus-per-node=4", "--sbatch-arg=--gpu-bind=map_gpu:0,1,2,3")
    production.run(*WORLDS[:2], "--test-ranks=2", *binding, "--", "pytest", shape=("-N1", "-n4"))
    assert sorted(path.read_text() for path in production.dir.glob("met-*")) == ["0", "1", "2", "3"]


def test_an_exclusive_allocation_has_a_slot_a_node_and_slurm_exact_does_not_reach_srun(slurm):
    slurm.plain_tests(MEET + "@pytest.mark.launch(ranks=3)\ndef test_too_wide(): assert False")
    run = ("slurm-launch", "run", "--in-allocation", "--run-dir=run", *WORLDS, "--", "pytest")
    done = slurm.spawn("salloc", "-N2", "--exclusive", "env", "SLURM_EXACT=1", *run, run_dir=slurm.dir / "run")
    assert done.wait(0).counts == {"passed": 2, "skipped": 1}


def test_worlds_run_behind_a_firewall_with_few_ports_and_doctor_says_so(few_ports):
    few_ports.plain_tests(MEET)
    assert few_ports.run(*WORLDS, "--", "pytest", shape=("-N2",)).counts == {"passed": 2}
    found = few_ports.tool("doctor", "--mpi=none", expect=1).output
    assert "note  srun's ports: SrunPortRange=60001-60016 has room for 2 " in found
    assert "note  firewall: n2 cannot reach" in found and "ok    TCP: " in found


def test_ranks_find_the_supervisor_at_sruns_address_when_its_name_leads_elsewhere(disposable):
    hosts = disposable.cluster.root / "wrong-hosts"
    # Slurm's own daemons and commands read the true names.
    hosts.write_text("127.0.0.1 localhost n1")
    wrapper = f"unshare --mount sh -c 'mount --bind {hosts} /etc/hosts; exec \"$@\"' -"
    disposable.run("--wrapper", wrapper, "--mpi=none", "--heartbeat-timeout=4", "--retries=0", "--", "true")


def test_a_later_srun_that_fails_is_tried_again_and_then_in_a_new_job(slurm):
    slurm.shim(
        "srun",
        """
        [ -e armed ] || exec $REAL "$@"
        if mkdir busy 2>/dev/null; then echo "srun: error: task 0 launch failed: Error configuring interconnect"
        elif [ $SLURM_JOB_ID = $(cat armed) ]; then echo "srun: error: Application launch failed: Job credential expired"
        else exec $REAL "$@"; fi
        exit 1
        """,
    )
    slurm.plain_tests(
        "def test_first(): pathlib.Path('armed').write_text(os.environ['SLURM_JOB_ID']); os._exit(1)\ndef test_later(): pass"
    )
    run = slurm.run("--mpi=none", "--", "pytest", shape=(), expect=1)
    assert run.counts == {"passed": 1, "failed": 1} and len(run.result["attempts"]) == 2
    assert run.logs("tests-1.*[0-9].log").count("credential expired") == 3


def test_invalid_account_is_final_only_if_sbatch_agrees(slurm):
    slurm.shim("squeue", '$REAL "$@" | sed s/PartitionDown/InvalidAccount/')
    assert "still pending" in slurm.run("-p", "closed", "--queue-timeout=2", "--", "true", expect=12).result["cause"]
    refusal = "allocation failure: Invalid account or account/partition combination specified"
    slurm.shim("sbatch", f'[ $1 = --test-only ] || exec $REAL "$@"; echo {refusal} >&2; exit 1')
    assert "never start the job: InvalidAccount" in slurm.run("-p", "closed", "--", "true", expect=4).result["cause"]


@pytest.mark.parametrize("mpi", [(), ("mpich",)], ids=["Open MPI", "Hydra"])
def test_a_nested_mpiexec_stays_on_its_node_and_its_cpus(slurm, mpi):
    if mpi:
        slurm.use(*mpi)
    slurm.write(
        "inner.py",
        """
        import os
        from mpi4py import MPI
        places = MPI.COMM_WORLD.allgather((os.uname().nodename, len(os.sched_getaffinity(0))))
        assert places == [("n2", 1)] * int(os.environ["RANKS"]), places
        """,
    )
    script = "for n in 2 5; do RANKS=$n taskset -c $(awk -F'[\t,-]' '/^Cpus_allowed_list/{print $NF}' /proc/self/status) mpiexec -n $n python inner.py; done"
    env = {"HYDRA_BOOTSTRAP": "slurm", "HYDRA_LAUNCHER_EXTRA_ARGS": "--external-launcher"}
    slurm.become_user()
    slurm.run("--scrub-mpi-env", "--mpi=none", "--", "sh", "-ec", script, shape=("--nodelist=n2",), env=env)


@pytest.mark.parametrize(
    ("found", "mpi", "remedy"),
    [
        ({"vendor_mpi": "cray"}, "pmix", "Cray MPICH is loaded, and needs --mpi=cray_shasta"),
        ({"vendor_mpi": "intel", "mpi_size": 1}, "pmi2", "Intel MPI is loaded"),
        ({"vendor_mpi": "intel", "has_pmi_library": True}, "pmi2", "give doctor"),
        ({"mpi_error": "PMIX_ERR_FILE_OPEN_FAILURE in file gds_shmem2.c"}, "pmix", "PMIx's shared memory"),
    ],
)
def test_doctor_gives_the_remedy_for_the_mpi_that_is_there(found, mpi, remedy):
    assert mpi_check([ProbeResult("3.11", "/tmp", "ext4", (), **found)] * 2, mpi).remedy.startswith(remedy)


def test_doctor_notes_slingshots_limit():
    network, ports = map(str, site_checks(SiteConfig((24, 11), slingshot=True, srun_ports=range(60001, 63001))))
    assert network.startswith("note  network: Slingshot has room for 3 ") and ports.startswith("ok ")
