"""Run a pytest suite on many Slurm nodes and get one true verdict.

The public Python surface is `__version__` and `slurm_launch.cli.main`. All else is internal.
"""

__version__ = "0.1.0"
