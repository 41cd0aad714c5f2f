"""Group ranks by where they are."""

import re
from collections.abc import Iterable, Mapping, Sequence

from slurm_launch.core.names import name_ranks, to_spans
from slurm_launch.core.processes import describe_exit
from slurm_launch.core.protocol import Snapshot
from slurm_launch.rundir.events import Finding
from slurm_launch.supervisor.suite.grouping import MAX_GROUPS, findings_of, group, grouped_findings

_MACHINERY = re.compile(r'[/(](_pytest|pluggy)/|slurm_launch[_/]plugin/|<frozen |pytest/__main__|/bin/pytest"')


def tidy_stack(stack: str) -> str:
    """Without what differs between ranks that are at the same place, and without pytest's own frames."""
    lines = stack.partition("\nExtension modules:")[0].splitlines()
    kept = (re.sub(r" 0x[0-9a-f]+", "", line) for line in lines if not _MACHINERY.search(line))
    return "\n".join(kept).strip()


class Stacks:
    """Where some ranks are. The smallest group comes first: the rank that is somewhere else is most often the cause."""

    def __init__(
        self, ranks: Iterable[int], snapshots: Mapping[int, Snapshot], codes: Mapping[int, int], hosts: Sequence[str]
    ) -> None:
        self._hosts = hosts
        self._snapshots = {rank: snapshots.get(rank, Snapshot()) for rank in ranks}
        places = ((rank, _place(snapshot, codes.get(rank))) for rank, snapshot in self._snapshots.items())
        self.groups = sorted(group(places, tuple), key=lambda same: len(same[0]))

    def odd_one(self) -> str:
        if len(self.groups) < 2 or len(self.groups[0][0]) == len(self.groups[1][0]):
            return ""
        return f"the odd one out is {name_ranks(self.groups[0][0], self._hosts)}"

    def native_calls(self) -> str:
        """As in "ranks 0-2 are in MPI_Barrier, rank 3 is in MPI_Recv"."""
        calls = group(((rank, seen.native_call) for rank, seen in self._snapshots.items() if seen.native_call), str)
        parts = [
            f"rank {ranks[0]} is in {call}" if len(ranks) == 1 else f"ranks {to_spans(ranks)} are in {call}"
            for ranks, call in calls[:4]
        ]
        return ", ".join(parts)

    def findings(self) -> list[Finding]:
        found = findings_of(self.groups, self._hosts)
        # Native frames differ with every turn of MPI's progress loop, so one rank stands for its group.
        samples = [(ranks[0], self._snapshots[ranks[0]].native) for ranks, _ in self.groups[:MAX_GROUPS]]
        found += grouped_findings(
            [(rank, ("native frames", tidy_stack(text))) for rank, text in samples if text], self._hosts
        )
        children = [(rank, seen.children) for rank, seen in self._snapshots.items() if seen.children]
        found += grouped_findings(
            [(rank, ("child processes", tidy_stack(text))) for rank, text in children], self._hosts
        )
        if advice := next((seen.advice for seen in self._snapshots.values() if seen.advice), ""):
            found.append(Finding("to see more", advice))
        return found


def _place(snapshot: Snapshot, code: int | None) -> tuple[str, str]:
    if code is not None:
        title = describe_exit(code)
    elif snapshot.native_call:
        title = f"stack, in {snapshot.native_call}"
    else:
        title = "stack" if snapshot.stack else "no stack"
    return title, tidy_stack(snapshot.stack)
