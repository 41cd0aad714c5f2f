from slurm_launch.cli import program

program()
