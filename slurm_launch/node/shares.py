"""Narrow a rank to its step's part of the node: its GPUs and its CPUs."""

import os
from collections.abc import Mapping, MutableMapping, Sequence
from typing import TypeVar

from slurm_launch.core.environment import GPU_LISTS
from slurm_launch.core.step import Share

T = TypeVar("T")


def visible_gpus(env: Mapping[str, str]) -> tuple[str, ...]:
    listed = next(filter(None, map(env.get, GPU_LISTS)), "")
    return tuple(gpu for gpu in listed.split(",") if gpu not in ("", "NoDevFiles", "-1"))


def part_of(things: Sequence[T], slots: Sequence[int], slot_count: int) -> list[T]:
    """What these slots get when `things` are cut evenly. If there are too few, neighbouring slots share one."""
    positions: set[int] = set()
    for slot in slots:
        first = slot * len(things) // slot_count
        positions.update(range(first, max(first + 1, (slot + 1) * len(things) // slot_count)))
    return [things[position] for position in sorted(positions)]


def narrow_gpus(env: MutableMapping[str, str], share: Share, local_rank: int) -> None:
    for name in filter(env.get, GPU_LISTS):
        gpus = env[name].split(",")
        if share.gpu_count:
            gpus = gpus[share.first_gpu : share.first_gpu + share.gpu_count]
        if share.slots and gpus:
            slots = share.slots[local_rank] if share.gpus_per_task else [slot for own in share.slots for slot in own]
            gpus = part_of(gpus, slots, share.slot_count)[: share.gpus_per_rank or None]
        env[name] = ",".join(gpus)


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
