"""Linux process trees. Only descendants of this process are ever signalled."""

import os
import signal
from contextlib import suppress

from slurm_launch.core.clock import wait_until

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_STAT_PARENT, _STAT_START_TIME = 1, 19  # Among the fields that `_stat` returns.
# Makes a rank dump its stack. Libraries such as PETSc claim the classic signals, but not the real-time ones.
STACK_SIGNAL = signal.SIGRTMAX - 7


def _prctl(option: int, value: int) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Keep even a daemon among our descendants."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def let_parent_trace() -> None:
    """Under Yama's ptrace_scope 1, py-spy may then read this process, since our parent starts it."""
    _prctl(_PR_SET_PTRACER, os.getppid())


def never_preempt() -> None:
    """Let this process wait for a free CPU when it wakes. Children inherit that, so call it after the fork.

    A parent that preempts the supervisor halfway through sending an order delays every rank that has yet to get it.
    """
    with suppress(OSError):  # A sandbox may forbid it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def path_for_descendants(descriptor: int) -> str:
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"


def _read(pid: int | str, name: str) -> bytes:
    """Empty for a process that is gone."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def catches(pid: int, number: int) -> bool:
    caught = _read(pid, "status").partition(b"SigCgt:")[2].split()
    return bool(caught and int(caught[0], 16) >> (number - 1) & 1)


def command_line(pid: int) -> str:
    return _read(pid, "cmdline").replace(b"\0", b" ").decode(errors="replace").strip()[:200]


def variable(pid: int, name: str) -> str:
    """As the process had it when it started."""
    return os.fsdecode(b"\0" + _read(pid, "environ")).partition(f"\0{name}=")[2].partition("\0")[0]


def ancestors(pid: int) -> list[int]:
    found = []
    while fields := _stat(pid):
        pid = int(fields[_STAT_PARENT])
        found.append(pid)
    return found


def _stat(pid: int | str) -> list[bytes]:
    """The fields after the name, for a process that still runs."""
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return [] if fields[:1] == [b"Z"] else fields


def birth(pid: int) -> str:
    """Tells a process from a later one with its id. Empty once it has ended."""
    fields = _stat(pid)
    return fields[_STAT_START_TIME].decode() if fields else ""


def descendants(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in os.listdir("/proc"):
        if name.isdecimal() and (fields := _stat(name)):
            children.setdefault(int(fields[_STAT_PARENT]), []).append(int(name))
    found = list(children.get(root, ()))
    for pid in found:
        found += children.get(pid, ())
    return found


def signal_descendants(number: int) -> bool:
    """Returns whether there were any."""
    found = descendants(os.getpid())
    for pid in found:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
    return bool(found)


def kill_descendants() -> None:
    # Again and again, because one may fork between the listing and the signal.
    wait_until(lambda: not signal_descendants(signal.SIGKILL), 5, interval=0.005)


def redirect(log: int) -> None:
    """Output goes to `log`. There is no input, so a question fails at once."""
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, target)


def restore_signals() -> None:
    """Python ignores these two, and exec would hand that on."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)


def describe_exit(code: int) -> str:
    """`code` is negative for a signal, as in subprocess."""
    names = {int(member): member.name for member in signal.Signals}
    if code < 0:
        return f"was killed by {names.get(-code, f'signal {-code}')}"
    through_shell = f" (a shell's word for {names[code - 128]})" if code - 128 in names else ""
    return f"exited with status {code}{through_shell}"
