#!/bin/bash
# Your own job script, with slurm-launch inside it. Arguments go to pytest:
#   sbatch --wait plain.sbatch tests/
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=1:00:00

exec slurm-launch run --in-allocation --run-dir "results/$SLURM_JOB_ID" -- pytest "$@"

# For the install and the barrier alone, with your own srun and no verdict:
#   srun --mpi=pmix slurm-launch exec --requirements requirements.txt -- pytest "$@"
