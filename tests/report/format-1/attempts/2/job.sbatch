#!/bin/bash
#SBATCH --chdir=/shared/solver
#SBATCH --output=/shared/solver/.slurm-launch/run1/logs/job-2.log
#SBATCH --open-mode=append
#SBATCH --no-requeue
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --job-name=slurm-launch-20261225-161512-f4a7ed4a-2
#SBATCH --exclude=n2

set -e
# The supervisor starts this on every rank:
#   pytest
exec /bin/bash /shared/solver/.slurm-launch/run1/staged/launch.sh _supervise /shared/solver/.slurm-launch/run1 2
