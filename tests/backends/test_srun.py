import pytest

from slurm_launch.backends.base import LaunchRequest
from slurm_launch.backends.scontrol import parse_record
from slurm_launch.backends.srun import gpu_arguments
from slurm_launch.core.outcome import UsageError
from slurm_launch.core.run_options import RoleOptions


def test_worlds_are_refused_where_nodes_have_unequal_gpus():
    request = LaunchRequest("step", (), None, ("n1", "n2"), RoleOptions({}), all_gpus=True)
    assert gpu_arguments(request, {"n1": 4, "n2": 4}, False) == (["--overlap", "--gpus-per-node=4"], True)
    with pytest.raises(UsageError, match="--gpus-per-node"):
        gpu_arguments(request, {"n1": 4, "n2": 1}, False)


def test_a_held_jobs_layout_follows_from_its_cpus():
    record = parse_record(
        "JobId=7 JobName=x\n   ReqNodeList=(null)\n   NodeList=n[1-2]\n"
        "   NumNodes=2 NumCPUs=8 NumTasks=4 CPUs/Task=2\n   Socks/Node=* NtasksPerN:B:S:C=0:0:*:*\n"
        "     Nodes=n1 CPU_IDs=0-3,8-9 Mem=0 GRES=gpu:fake:4(IDX:0-3)\n     Nodes=n2 CPU_IDs=0-1 Mem=0 GRES=gpu:1(IDX:0)\n"
        "   TresPerJob=gres:gpu:5\n"
    )
    env = record.environment()
    assert (env["SLURM_TASKS_PER_NODE"], env["SLURM_GPUS"], record.gpus) == ("3,1", "5", {"n1": 4, "n2": 1})
