"""Every message between the supervisor and another process. Each conversation has a module.

The plugin cannot import these, so `tests/plugin/test_protocol.py` checks what it sends and expects against them.
"""

from slurm_launch.core.protocol.base import *
from slurm_launch.core.protocol.outputs import *
from slurm_launch.core.protocol.session import *
from slurm_launch.core.protocol.steps import *
from slurm_launch.core.protocol.terminal import *
