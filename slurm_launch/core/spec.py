"""What the client hands to the supervisor."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from slurm_launch.core.options import Raw
from slurm_launch.core.outcome import UsageError
from slurm_launch.core.run_options import MAX_RANKS, RoleOptions, RunOptions
from slurm_launch.core.testlist import Rule

FORMAT = 1


def names_pytest(words: Iterable[str]) -> bool:
    return any(os.path.basename(word) in ("pytest", "py.test", "pytest-3", "-mpytest") for word in words)


@dataclass(frozen=True)
class Readiness:
    kind: str  # http, tcp or file
    target: str
    timeout: float


@dataclass(frozen=True)
class Role:
    name: str
    command: tuple[str, ...]
    given: dict[str, Raw]
    # Each rank's node, by position in the allocation. None leaves the layout to Slurm.
    placement: tuple[int, ...] | None = None
    after: tuple[str, ...] = ()
    ready: Readiness | None = None
    stop_timeout: float = 120.0

    @cached_property
    def options(self) -> RoleOptions:
        return RoleOptions(self.given)


@dataclass(frozen=True)
class Selection:
    """All that chooses among the collected tests. Its files are read once, by the client."""

    listed: tuple[Rule, ...] | None = None
    waives: tuple[Rule, ...] = ()
    only: tuple[str, ...] = ()
    splits: int = 0
    group: int = 0
    durations: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Spec:
    """Private: it holds the token and the --env values."""

    given: dict[str, Raw]
    judged: Role
    services: tuple[Role, ...]
    selection: Selection
    token: str

    @cached_property
    def options(self) -> RunOptions:
        return RunOptions(self.given)


@dataclass(frozen=True)
class RunInfo:
    """Public: with the journals, all that a report needs."""

    format: int
    id: str
    command: tuple[str, ...]
    directory: str  # Where the command runs.
    backend: str  # slurm, allocation or local
    judge: str
    hash_seed: int
    judged_role: str = "tests"
    retries: int = 0
    min_passed: int = 0
    limits: dict[str, str] = field(default_factory=dict)  # Those that differ from their defaults.
    rerun: tuple[str, ...] = ()  # The flags that repeat this run.
    splits: int = 0
    group: int = 0


@dataclass(frozen=True)
class JobRef:
    id: str
    cluster: str = ""
    host: str = ""  # With no batch job, `id` is the supervisor's process on this host,
    born: str = ""  # and this tells it from a later process with the same id.


def block_layout(options: RoleOptions) -> tuple[int, ...]:
    """Each rank's node, by position, for a shape that we lay out ourselves."""
    ranks, per_node = options.ntasks, options.ntasks_per_node
    nodes = int(options.nodes.split("-")[0]) if options.nodes else -(-ranks // per_node) if ranks and per_node else 1
    ranks = ranks or nodes * (per_node or 1)
    if not nodes <= ranks <= min(MAX_RANKS, nodes * (per_node or ranks)):
        each = f" with {per_node} on each" if per_node else ""
        raise UsageError(f"cannot place {ranks} ranks on {nodes} nodes{each}; the limit is {MAX_RANKS} ranks")
    return tuple(sorted(rank % nodes for rank in range(ranks)))
