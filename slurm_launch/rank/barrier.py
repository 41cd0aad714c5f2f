"""The barrier's protocol. Go or abort is decided once, and every rank obeys what it reads back."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Protocol

from slurm_launch.core.clock import format_duration
from slurm_launch.core.names import name_ranks
from slurm_launch.core.outcome import LaunchError, Outcome, UsageError
from slurm_launch.node.identity import Identity
from slurm_launch.rank.markers import PHASES, Decision, Marker, RankPhase

# The first rank to be ready leads, so its time is up first. The others decide only if it has died.
_LEADER_HEAD_START = 2.0
# How long a proposal that lost may stay without a visible winner.
_VISIBILITY = 120.0
_PROGRESS = {
    RankPhase.ABSENT: "never started",
    RankPhase.STARTED: "started, but not yet installing",
    RankPhase.INSTALLING: "still installing",
    RankPhase.PREPARING: "still in --prepare",
}


Missing = dict[tuple[RankPhase, str], list[int]]  # The ranks that are not ready, by how far they got and by node.


class Store(Protocol):
    """What the ranks share."""

    def mark(self, marker: Marker) -> bool: ...
    def markers(self) -> list[Marker]: ...
    def claim_lead(self) -> bool: ...
    def propose(self, decision: Decision) -> bool: ...
    def decision(self) -> Decision | None: ...


class Aborted(LaunchError):
    """The barrier's decision is to abort. The other ranks read that too, so they need not be told."""

    def __init__(self, decision: Decision, ours: bool) -> None:
        super().__init__(Outcome(decision.code), decision.text)
        self.ours = ours


class Barrier:
    """One rank's side of the barrier."""

    def __init__(self, store: Store, identity: Identity, clock: Callable[[], float], logs: str = "") -> None:
        self._logs = logs
        self._store = store
        self._identity = identity
        self._clock = clock

    def mark(self, phase: RankPhase) -> None:
        if not self._store.mark(Marker(phase, self._identity.rank, self._identity.node)):
            raise UsageError(
                f"rank {self._identity.rank} has been at this barrier before; "
                "give each `slurm-launch exec` in one step its own --barrier-name"
            )

    def check(self) -> bool:
        """Whether the decision is to go. Raises Aborted once any rank has given up."""
        decision = self._store.decision()
        if decision and decision.code:
            raise Aborted(decision, ours=False)
        return decision is not None

    def abort(self, error: LaunchError) -> None:
        self._store.propose(Decision(error.outcome.value, str(error)))

    def wait(self, timeout: float, busy_allowance: float, say: Callable[[str], None]) -> Iterator[float]:
        """Arrive, and yield how long to sleep until all may go.

        Ranks that are known to be at work, as against absent, get `busy_allowance` more.
        """
        self.mark(RankPhase.READY)
        start = self._clock()
        leading = self._store.claim_lead()
        next_report, outbid_at = 5.0, None
        while not self.check():
            waited = self._clock() - start
            if outbid_at is not None:
                if waited > outbid_at + _VISIBILITY:
                    raise LaunchError(Outcome.BARRIER_FAILED, "the barrier's decision never became visible")
            elif leading or waited > timeout + busy_allowance + _LEADER_HEAD_START:
                missing = self._missing()
                any_absent = any(phase is RankPhase.ABSENT for phase, _ in missing)
                limit = timeout if any_absent else timeout + busy_allowance
                if not missing or waited >= limit:
                    if self._propose(self._decide(missing, timeout, leading)):
                        return
                    outbid_at = waited
                elif waited >= next_report:
                    say(f"waiting for {format_duration(int(waited))}: {self._describe(missing)}")
                    next_report += min(next_report, 60)
            yield self._poll_interval(waited, leading)

    def _propose(self, decision: Decision) -> bool:
        """Returns False if another rank's decision came first."""
        if not self._store.propose(decision):
            return False
        if decision.code:
            raise Aborted(decision, ours=True)
        return True

    def _poll_interval(self, waited: float, leading: bool) -> float:
        """Short at first, for a quick release, but never more than 10,000 listings a second in all."""
        interval = min(0.001 + waited / 10, max(0.01, waited / 100), 0.5)
        return interval if leading else max(interval, self._identity.size / 10000)

    def _decide(self, missing: Missing, timeout: float, leading: bool) -> Decision:
        if leading and not missing:
            return Decision(0, "")
        text = f"barrier timed out after {format_duration(timeout)}: {self._describe(missing)}"
        if not missing:
            text += ", but the first to arrive has died or stalled"
        return Decision(Outcome.BARRIER_FAILED.value, text)

    def _missing(self) -> Missing:
        furthest = {
            marker.rank: marker
            for marker in sorted(self._store.markers(), key=lambda marker: PHASES.index(marker.phase))
        }
        # A rank with no marker is on a node that has shown fewer ranks than Slurm gave it.
        vacancies = Counter(self._identity.hosts)
        vacancies.subtract(marker.node for marker in furthest.values())
        vacant = vacancies.elements()
        missing: Missing = {}
        for rank, host in enumerate(self._identity.hosts):
            marker = furthest.get(rank) or Marker(RankPhase.ABSENT, rank, next(vacant, host))
            if marker.phase is not RankPhase.READY:
                missing.setdefault((marker.phase, marker.node), []).append(rank)
        return missing

    def _describe(self, missing: Missing) -> str:
        size = self._identity.size
        lines = [f"{size - sum(map(len, missing.values()))} of {size} ranks ready"]
        for (phase, node), ranks in missing.items():
            log = f" ({self._logs}/install-{node}.log)" if phase is RankPhase.INSTALLING else ""
            lines.append(f"  {name_ranks(ranks, [node] * size)}: {_PROGRESS[phase]}{log}")
        return "\n".join(lines)
