"""How a job and its steps are started and asked about: on Slurm, or on this machine."""
