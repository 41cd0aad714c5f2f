"""`python -m slurm_launch`."""

from slurm_launch.cli import program

program()
