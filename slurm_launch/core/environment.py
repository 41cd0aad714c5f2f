"""Which environment variables belong to one step, or to one job."""

from collections.abc import Mapping

NODE_ROOT = "SLURM_LAUNCH_NODE_ROOT"  # Tells a rank in a container where its host keeps installs.
PRETEND_HOSTS = "SLURM_LAUNCH_PRETEND_HOSTS"  # --local: the node of each rank.
PRETEND_RANK = "SLURM_LAUNCH_PRETEND_RANK"  # --local, with no mpiexec to number the ranks.

# MPI libraries read these, and a container must not lose them.
MPI_PREFIXES = ("PMI_", "PMIX_", "OMPI_", "OPAL_", "PRTE_", "HYDRA_", "HYDI_", "MPI_LOCAL", "I_MPI_", "UCX_")

_STEP_PREFIXES = (
    *("PMI_", "PMIX_", "HYDI_", "MPI_LOCAL", "OMPI_COMM_WORLD_", "OMPI_APP_CTX", "OMPI_UNIVERSE"),
    *("OMPI_MCA_orte_", "OMPI_MCA_ess", "OMPI_MCA_pmix", "OMPI_MCA_mpi_oversubscribe", "PRTE_LAUNCHED"),
    *("SLURM_STEP", "SLURM_PMIXP_", "SLURM_PMIX_MAPPING", "SLURM_PMI2_", "SLURM_SRUN_", "SLURM_CPU_BIND"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_TASK_PID", "SLURM_MPI_TYPE"),
    *("SLURM_DISTRIBUTION", "SLURM_PTY_", "SLURM_LAUNCH_NODE_IPADDR", "SLURM_LAUNCH_PRETEND_"),
)
# Settings of the user's or the site's, as against the shape of some other job.
_SETTINGS = (
    *("PMIX_MCA_", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_PMIX_"),
    *("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION", "SBATCH_CONSTRAINT"),
    *("SBATCH_TIMELIMIT", "SBATCH_WCKEY", "SBATCH_CLUSTERS"),
)


def outside_step(env: Mapping[str, str]) -> dict[str, str]:
    """For a process that must not take a rank's place in MPI, since a rank has one MPI_Init."""
    return {
        name: value
        for name, value in env.items()
        if name.startswith("PMIX_MCA_") or not name.startswith(_STEP_PREFIXES)
    }


def outside_job(env: Mapping[str, str]) -> dict[str, str]:
    """For Slurm's commands, so that no other job's shape and no output format leaks in."""
    slurm = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SALLOC_", "SQUEUE_", "SCANCEL_", "SINFO_")
    return {
        name: value
        for name, value in outside_step(env).items()
        if name.startswith(_SETTINGS) or not name.startswith(slurm)
    }
