"""--ssh: drive a run from a machine that has no Slurm."""
