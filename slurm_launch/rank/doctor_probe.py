"""The command of `doctor`'s job. It prints a `ProbeResult`."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from shutil import which

from slurm_launch.core.clock import Stopwatch, wait_until
from slurm_launch.core.codec import encode
from slurm_launch.core.files import is_listed
from slurm_launch.core.gpus import visible_gpus
from slurm_launch.core.probe_result import ProbeResult
from slurm_launch.node.directory import user_root

_TIMEOUT = 70.0
_ALLREDUCE = "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))"


def _one_way(directory: Path, name: str, first: bool, seen: Callable[[Path], bool]) -> float | None:
    """Half of a round trip, so that one clock measures it."""
    ping, pong = directory / f"ping-{name}", directory / f"pong-{name}"
    awaited = pong if first else ping
    seen(awaited)  # A miss that a cache will remember.
    timer = Stopwatch()
    if first:
        ping.touch()
    arrived = wait_until(lambda: seen(awaited), _TIMEOUT, interval=0.002)
    if not first:
        pong.touch()
    if not arrived:
        return None
    return timer.elapsed / 2 if seen is is_listed else timer.elapsed


def _filesystem(path: str) -> str:
    mounts = [row.split()[1:3] for row in Path("/proc/mounts").read_text(errors="replace").splitlines()]
    holding = [
        (len(point), number, kind)
        for number, (point, kind) in enumerate(mounts)
        if Path(path).resolve().is_relative_to(point)
    ]
    return max(holding)[2]


def _allreduce() -> tuple[int | None, str]:
    """Its result, or else why it failed. Neither, if no Python here has mpi4py."""
    for python in filter(None, (which("python3"), sys.executable)):
        if subprocess.run([python, "-c", "import mpi4py"], capture_output=True).returncode:
            continue
        try:
            # MPICH's line to Slurm is an inherited descriptor.
            reply = subprocess.run(
                [python, "-c", _ALLREDUCE], capture_output=True, errors="replace", timeout=60, close_fds=False
            )
        except subprocess.TimeoutExpired:
            return None, "no answer in 60s"
        answer = reply.stdout.strip().rpartition("\n")[2]
        if reply.returncode or not answer.isdecimal():
            return None, reply.stderr.strip()[-500:] or "it crashed"
        return int(answer), ""
    return None, ""


def probe_this_rank(directory: Path, node_dir: str) -> None:
    rank, size = int(os.environ["SLURM_LAUNCH_RANK"]), int(os.environ["SLURM_LAUNCH_WORLD_SIZE"])
    root, first = user_root(node_dir, os.environ), rank == 0
    found = ProbeResult(platform.python_version(), root, _filesystem(root), visible_gpus(os.environ))
    witness = Path(root, f"doctor-{directory.parent.name}")
    if first:
        witness.touch()
    if size > 1 and rank in (0, size - 1):
        _one_way(directory, "meet", first, is_listed)
        found = found._replace(
            sees_first_rank=is_listed(witness),
            listed_after=_one_way(directory, "listed", first, is_listed),
            looked_up_after=_one_way(directory, "looked-up", first, Path.exists),
        )
    if first:
        witness.unlink()
    mpi_size, mpi_error = _allreduce()
    sys.stdout.buffer.write(encode(found._replace(mpi_size=mpi_size, mpi_error=mpi_error)))
