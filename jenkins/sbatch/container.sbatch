#!/bin/bash
# Each rank inside an Apptainer image. The install and the barrier happen inside it too.
#   sbatch --wait container.sbatch IMAGE tests/
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=1:00:00

image=$1
shift
# With pyxis, use --container-image "$image" in place of --wrapper.
exec slurm-launch run --in-allocation --run-dir "results/$SLURM_JOB_ID" \
    --wrapper "apptainer exec $(printf %q "$image")" -- pytest "$@"
