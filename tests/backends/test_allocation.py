"""What the supervisor makes of a job's variables and of slurm.conf, and what it then asks of srun."""

import os

import pytest

from slurm_launch.backends import srun
from slurm_launch.backends.base import LaunchRequest
from slurm_launch.backends.scontrol import JobRecord, parse_site_config
from slurm_launch.core.run_options import RunOptions

SLINGSHOT = "SwitchType = switch/hpe_slingshot\nSLURM_VERSION = 24.11.5\n"


@pytest.fixture
def allocate(monkeypatch):
    """The allocation's `start` returns srun's arguments and environment."""

    def allocate(config="", options=None, nodes="n[1-2]", **env):
        monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": nodes, **env})
        monkeypatch.setattr(srun, "read_site_config", lambda: parse_site_config(config))
        record = JobRecord({"ResvPorts": "12000-12002,12005"}, {}, {"n1": 2, "n2": 3})
        monkeypatch.setattr(srun, "read_record", lambda job: record)
        monkeypatch.setattr(srun, "spawn", lambda argv, env, log: (argv, env))
        return srun.SlurmAllocation(RunOptions(options or {}))

    return allocate


def arguments(allocation, options, **how):
    [(argv, _)] = allocation.start(LaunchRequest("step", (), None, ("n1",), options, **how))
    return {word for word in argv if word.startswith(("--network", "--resv-ports"))}


@pytest.mark.parametrize(
    ("name", "value", "per_task"),
    [
        ("SLURM_GPUS_PER_TASK", "1", True),
        ("SLURM_TRES_PER_TASK", "cpu=2,gres/gpu=1", True),
        ("SLURM_TRES_PER_TASK", "cpu=2", False),
    ],
)
def test_gpus_for_each_task_are_known_by_either_variable(allocate, name, value, per_task):
    allocation = allocate(**{name: value})
    assert (allocation.gpus_per_task, allocation.counted_gpus) == (per_task, {"n1": 2, "n2": 3} if per_task else {})


@pytest.mark.parametrize(
    ("config", "nodes", "limits"),
    [
        ("SwitchType = (null)\nSrunPortRange = 0-0\nMpiParams = (null)", "n[1-2]", (0, 0)),
        (SLINGSHOT, "n[1-2]", (0, 3)),
        (SLINGSHOT, "n1", (0, 0)),
        (SLINGSHOT + "SwitchParameters = vnis=1-9,single_node_vni=all", "n1", (0, 3)),
        (SLINGSHOT.replace("24.11", "22.05"), "n[1-2]", (0, 2)),
        ("SrunPortRange = 60001-60101", "n[1-48]", (19, 0)),
        ("SrunPortRange = 60001-60101", "n[1-49]", (13, 0)),
        ("MpiParams = ports=12000-12999", "n[1-2]", (0, 0)),
    ],
)
def test_the_sites_limits_on_steps(allocate, config, nodes, limits):
    allocation = allocate(config, nodes=nodes)
    assert (allocation.most_steps, allocation.most_steps_on_node) == limits


def test_on_a_cray_only_ranks_take_the_network_and_ports(allocate):
    cray = {"mpi": "cray_shasta"}
    allocation = allocate(SLINGSHOT + "MpiParams = ports=12000-12999", cray)
    assert allocation.most_steps_on_node == 2
    assert arguments(allocation, None) == {"--network=no_vni", "--resv-ports=0"}
    assert arguments(allocation, RunOptions(cray)) == set()
    assert arguments(allocation, RunOptions(cray), all_cpus=True) == {"--resv-ports=2"}
    assert arguments(allocate(), None) == set()
