#!/bin/bash
#SBATCH --chdir=/shared/project
#SBATCH --output=/shared/project/run/logs/job-1.log
#SBATCH --open-mode=append
#SBATCH --no-requeue
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=1:30
#SBATCH --job-name=slurm-launch-20260101-000000-abcd-1

set -e
# The supervisor starts this on every rank:
#   pytest -k 'a or b'
exec /bin/bash /shared/project/run/staged/launch.sh _supervise /shared/project/run 1
