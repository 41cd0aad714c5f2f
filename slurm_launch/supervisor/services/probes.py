"""Ask whether a service is ready."""

import os
import socket
from collections.abc import Callable

from slurm_launch.core.files import is_listed
from slurm_launch.rundir.spec import ProbeKind

_TIMEOUT = 5.0
Probe = Callable[[], str]  # Returns why not, or "" when it is ready.


def make_probe(kind: ProbeKind, target: str, directory: str) -> Probe:
    """Call this before the service starts: a file that is there already proves nothing."""
    if kind is ProbeKind.FILE:
        path = os.path.join(directory, target)
        stale = _version(path)
        return lambda: "" if _version(path) not in (None, stale) else "it has not been written"
    reach = _get if kind is ProbeKind.HTTP else _connect

    def probe() -> str:
        try:
            reach(target)
        except Exception as error:  # urllib and http.client raise many kinds, and each means "not yet".
            return str(error) or type(error).__name__
        return ""

    return probe


def _version(path: str) -> tuple[int, int] | None:
    try:
        if not is_listed(path):
            return None
        descriptor = os.open(path, os.O_RDONLY)  # Opening makes NFS fetch fresh attributes.
    except OSError:
        return None
    status = os.fstat(descriptor)
    os.close(descriptor)
    return status.st_ino, status.st_ctime_ns


def _get(url: str) -> None:
    import urllib.request

    # A site's proxy cannot reach the job's nodes.
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=_TIMEOUT).close()


def _connect(address: str) -> None:
    host, _, port = address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), _TIMEOUT).close()
