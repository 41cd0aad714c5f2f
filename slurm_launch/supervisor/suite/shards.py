"""Cut a suite into shards as pytest-split's `least_duration` does, so that the two can be swapped."""

import heapq
from collections.abc import Mapping, Sequence

from slurm_launch.core.protocol import Item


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
