#!/bin/bash
#SBATCH "--chdir=/shared/my runs"
#SBATCH "--output=/shared/my runs/50%% #2 'x'/logs/job-2.log"
#SBATCH --open-mode=append
#SBATCH --no-requeue
#SBATCH --cpus-per-task=8
#SBATCH --comment "say \"hi\""
#SBATCH -x n9
#SBATCH --job-name=slurm-launch-20260101-000000-abcd-2
#SBATCH --exclude=n9,n2

set -e
# The supervisor starts this on every rank:
#   sh -c 'a
#   b'
exec /bin/bash '/shared/my runs/50% #2 '"'"'x'"'"'/staged/launch.sh' _supervise '/shared/my runs/50% #2 '"'"'x'"'"'' 2
