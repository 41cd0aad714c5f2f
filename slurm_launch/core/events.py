"""What a journal records. These names and fields are format 1: add to them, never change them."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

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


class Finding(NamedTuple):
    """One piece of evidence: a traceback, a stack or the end of some output."""

    title: str
    text: str = ""
    ranks: str = ""  # Spans, as in "0-2,5".


class Began(NamedTuple):
    job_id: str
    nodes: tuple[str, ...]


class Queued(NamedTuple):
    seconds: float


class Alive(NamedTuple):
    """Tells a long test from a supervisor that has frozen."""


class StepBegan(NamedTuple):
    step: str
    role: str
    hosts: tuple[str, ...]  # The node of each rank.


class NodePhase(NamedTuple):
    """All of a step's ranks on a node have got this far: started, installed, released or ended."""

    step: str
    node: str
    phase: str


class Planned(NamedTuple):
    tests: tuple[str, ...]
    collect_only: bool = False
    uncaptured: bool = False  # pytest -s
    junit_path: str = ""  # The user's own --junitxml.
    junit_prefix: str = ""
    cut_from: str = ""  # For a shard: a digest of all that decides which tests the shards get.


class Running(NamedTuple):
    test: str


class Judged(NamedTuple):
    """The one verdict on a test, across all ranks."""

    test: str
    status: Status
    duration: float = 0.0
    step: str = ""  # Empty if it never ran.
    summary: str = ""
    findings: tuple[Finding, ...] = ()
    ranks: Mapping[str, str] = {}  # Each status, or "stuck", to spans of ranks.
    waive: str = ""
    node_id: str = ""  # pytest's, where `test` has a suffix of ours.
    properties: tuple[tuple[str, ...], ...] = ()


class Problem(NamedTuple):
    """A fault that belongs to no test, and does not end the attempt."""

    outcome: Outcome
    summary: str
    findings: tuple[Finding, ...] = ()


class Notice(NamedTuple):
    text: str
    warning: bool = False


class Concluded(NamedTuple):
    """Why an attempt ended. PASSED means that it ran to its end; its tests may still have failed."""

    outcome: Outcome
    reason: str
    findings: tuple[Finding, ...] = ()
    retry: bool = False  # Another submission may fare better.
    dead_nodes: tuple[str, ...] = ()
    provisional: bool = False  # Slurm is ending the job, and says why only afterwards.


CANCELLED = Concluded(Outcome.CANCELLED, "the run was cancelled")


class Closed(NamedTuple):
    """Teardown is over. Nothing follows."""

    reported: bool


Event = (
    Began | Queued | Alive | StepBegan | NodePhase | Planned | Running | Judged | Problem | Notice | Concluded | Closed
)
