"""What the supervisor hands to the processes of one step. It holds the token, so it is private."""

import json
from typing import NamedTuple

from slurm_launch.core.files import read_listed
from slurm_launch.core.options import Raw


class StepSpec(NamedTuple):
    name: str
    scope: str  # Names this attempt's directory on each node.
    hosts: list[str]  # Names of the supervisor's machine, best first.
    port: int
    token: str
    patience: float  # How long the supervisor may be silent.
    given: dict[str, Raw]
    directory: str
    command: list[str]
    workers: list[str]
    env: dict[str, str]
    rank_log: str  # Ends with {}.log, where the rank goes.
    barrier: str
    plugins: str  # Empty if the command is not judged as pytest.
    coverage: str
    scrub: bool
    artifacts: list[str]
    artifacts_dir: str
    orphan_marker: str  # Tells the client at once that the supervisor is gone.

    @classmethod
    def read(cls, path: str) -> "StepSpec":
        return cls(**json.loads(read_listed(path)))
