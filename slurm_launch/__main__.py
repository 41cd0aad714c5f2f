import sys

from slurm_launch.cli import main

sys.exit(main())
