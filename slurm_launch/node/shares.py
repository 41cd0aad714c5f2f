"""Narrow a rank to its step's part of the node's CPUs."""

import os

from slurm_launch.core.gpus import part_of
from slurm_launch.core.step import Share


def bind_cpus(share: Share, local_rank: int) -> None:
    """With fewer CPUs than slots, the kernel balances the ranks better than a binding could."""
    cpus = os.sched_getaffinity(0)
    if share.slots and len(cpus) >= share.slot_count:
        os.sched_setaffinity(0, part_of(sorted(cpus, key=_core_of), share.slots[local_rank], share.slot_count))


def _core_of(cpu: int) -> tuple[int, int]:
    """Sorts the threads of one core together, so that slots do not share cores."""
    try:
        with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as siblings:
            return int(siblings.read().replace("-", ",").split(",")[0]), cpu
    except OSError:
        return cpu, cpu
