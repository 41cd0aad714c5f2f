"""Cut a suite into shards as pytest-split's `least_duration` does, so that the two can be swapped."""

import hashlib
import heapq
import zlib
from collections.abc import Mapping, Sequence

from slurm_launch.core.protocol import Item
from slurm_launch.rundir.spec import Selection
from slurm_launch.supervisor.suite.case import Case


def shard(items: Sequence[Item], durations: Mapping[str, float], splits: int, group: int) -> list[Item]:
    """Longest test first, each to the lightest shard. `group` counts from 1."""
    known = {item.id: durations[item.id] for item in items if item.id in durations}
    usual = sum(known.values()) / len(known) if known else 1
    costs = [known.get(item.id, usual) for item in items]
    loads = [(0.0, number) for number in range(1, splits + 1)]
    chosen = []
    for position in sorted(range(len(items)), key=lambda position: (-costs[position], items[position].label)):
        load, lightest = loads[0]
        heapq.heapreplace(loads, (load + costs[position], lightest))
        if lightest == group:
            chosen.append(position)
    return [items[position] for position in sorted(chosen)]


class Shard:
    """This run's part of one session's tests. Without --splits it is all of them."""

    def __init__(self, selection: Selection) -> None:
        self.cut_from = ""  # A digest of all that decides which tests the shards get.
        self._selection = selection
        self._is_whole = not selection.splits or bool(selection.only)
        self._has_first: dict[int, bool] = {}  # By size: whether the first test of that size is ours.

    def cut(self, selected: Mapping[Item, list[Case]]) -> list[Case]:
        """Our cases of the session's first collection."""
        selection, ours = self._selection, list(selected)
        if not self._is_whole:
            whole = [(item.id, item.label, selection.durations.get(item.id)) for item in selected]
            self.cut_from = hashlib.sha256(ascii(whole).encode()).hexdigest()[:16]
            ours = shard(
                [item for item in selected if not item.skip], selection.durations, selection.splits, selection.group
            )
            ours += [item for item in selected if item.skip and selection.group == 1]
            kept = set(ours)
            for item, cases in selected.items():
                for case in cases:
                    if not case.skip:
                        self._has_first.setdefault(case.ranks, item in kept)
        return [case for item in ours for case in selected[item]]

    def takes_late(self, case: Case) -> bool:
        """For a test that only a later world has collected. It goes to a shard that is sure to start such a world."""
        if self._is_whole:
            return True
        by_checksum = zlib.crc32(ascii(case.key).encode()) % self._selection.splits + 1 == self._selection.group
        return self._has_first.get(case.ranks, by_checksum)
