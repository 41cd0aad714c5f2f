"""What a journal records. These names and fields are format 1: add to them, never change them."""

from dataclasses import dataclass, field
from enum import Enum

from slurm_launch.core.outcome import Outcome


class Status(Enum):
    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"
    SKIPPED = "skipped"
    XFAILED = "xfailed"
    XPASSED = "xpassed"
    NOT_RUN = "not_run"

    @property
    def red(self) -> bool:
        return self in (Status.FAILED, Status.ERROR)


@dataclass(frozen=True)
class Finding:
    """One piece of evidence: a traceback, a stack or the end of some output."""

    title: str
    text: str = ""
    ranks: str = ""  # Spans, as in "0-2,5".


@dataclass(frozen=True)
class Began:
    job_id: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Queued:
    seconds: float


@dataclass(frozen=True)
class Alive:
    """Tells a long test from a supervisor that has frozen."""


@dataclass(frozen=True)
class StepBegan:
    step: str
    role: str
    hosts: tuple[str, ...]  # The node of each rank.


@dataclass(frozen=True)
class NodePhase:
    """All of a step's ranks on a node have got this far: started, installed, released or ended."""

    step: str
    node: str
    phase: str


@dataclass(frozen=True)
class Planned:
    tests: tuple[str, ...]
    collect_only: bool = False
    uncaptured: bool = False  # pytest -s
    junit_path: str = ""  # The user's own --junitxml.
    junit_prefix: str = ""
    cut_from: str = ""  # For a shard: a digest of all that decides which tests the shards get.


@dataclass(frozen=True)
class Running:
    test: str


@dataclass(frozen=True)
class Judged:
    """The one verdict on a test, across all ranks."""

    test: str
    status: Status
    duration: float = 0.0
    step: str = ""  # Empty if it never ran.
    summary: str = ""
    findings: tuple[Finding, ...] = ()
    ranks: dict[str, str] = field(default_factory=dict)  # Each status, or "stuck", to spans of ranks.
    waive: str = ""
    node_id: str = ""  # pytest's, where `test` has a suffix of ours.
    properties: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True)
class Problem:
    """A fault that belongs to no test, and does not end the attempt."""

    outcome: Outcome
    summary: str
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Notice:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Concluded:
    """Why an attempt ended. PASSED means that it ran to its end; its tests may still have failed."""

    outcome: Outcome
    reason: str
    findings: tuple[Finding, ...] = ()
    retry: bool = False  # Another submission may fare better.
    dead_nodes: tuple[str, ...] = ()
    provisional: bool = False  # Slurm is ending the job, and says why only afterwards.


CANCELLED = Concluded(Outcome.CANCELLED, "the run was cancelled")


@dataclass(frozen=True)
class Closed:
    """Teardown is over. Nothing follows."""

    reported: bool


Event = (
    Began | Queued | Alive | StepBegan | NodePhase | Planned | Running | Judged | Problem | Notice | Concluded | Closed
)
