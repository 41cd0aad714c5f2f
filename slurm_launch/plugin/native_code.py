"""What an import has done below Python, as far as the kernel and the libraries' files tell."""

from __future__ import annotations

import os
import re
import resource
import struct
import threading
from contextlib import suppress

from .channel import read_file

_UNCLAIMED = ("/dev/null", "/dev/urandom", "/dev/random", "/dev/zero")


def mapped_files() -> set[str]:
    return set(re.findall(r"(?m) (/.*)$", os.fsdecode(read_file("/proc/self/maps"))))


def claims() -> set[object]:
    """Grows when this process opens a socket, a device or a file, starts a program or a thread, or joins MPI."""
    files = mapped_files()
    held: set[object] = {path for path in files if path.startswith("/dev/")}
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            held.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    held.update(threading.enumerate())
    held.update(read_file("/proc/thread-self/children").split())
    held.add(("page faults of ended children", resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt))
    held.update(("MPI", path) for path in files if _is_initialised_mpi(path))
    return held.difference(_UNCLAIMED)


def _is_initialised_mpi(path: str) -> bool:
    """Under PMI-2, MPI_Init opens nothing: it talks on a descriptor that the rank was born with."""
    if not os.path.basename(path).startswith("libmpi"):
        return False
    import ctypes

    flag = ctypes.c_int()
    with suppress(OSError, AttributeError):
        ctypes.CDLL(path, os.RTLD_NOLOAD).MPI_Initialized(ctypes.byref(flag))
    return bool(flag.value)


def may_read(library: str, variables: set[str]) -> bool:
    """A call of getenv cannot be watched, but it needs the name, or a start such as `OMPI_MCA_` to make it from."""
    names = [os.fsencode(name) for name in variables]
    starts = {name[: match.end()] for name in names for match in re.finditer(b"_", name) if match.start()}
    constants = _constants(library)
    return any(text in constants for text in [*names, *(start + end for start in starts for end in (b"\0", b"%"))])


def _constants(path: str) -> bytes:
    """An ELF file's .rodata, which is a small part of a library that holds GPU kernels."""
    with open(path, "rb") as file:
        header = file.read(64)
        if not header.startswith(b"\x7fELF\x02\x01"):
            return b""
        table, entry_size, count, index_of_names = struct.unpack_from("<Q10xHHH", header, 40)
        entries = os.pread(file.fileno(), entry_size * count, table)
        sections = [struct.unpack_from("<I20xQQ", entries, entry_size * index) for index in range(count)]
        for name, offset, size in sections:
            if os.pread(file.fileno(), 8, sections[index_of_names][1] + name) == b".rodata\0":
                return os.pread(file.fileno(), size, offset)
    return b""
