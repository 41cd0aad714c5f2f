"""A real Slurm cluster on one machine, and the tests that need one."""
