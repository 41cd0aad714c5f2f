"""What one rank of `doctor`'s job has found. It is the last line of that rank's output."""

from typing import NamedTuple


class ProbeResult(NamedTuple):
    """One rank's findings."""

    python: str  # Its version.
    node_root: str
    filesystem: str  # That of `node_root`.
    gpus: tuple[str, ...]
    sees_first_rank: bool = False  # Its node directory shows a file that rank 0 has made in its own.
    listed_after: float | None = None  # Seconds until a file from another node showed in a listing,
    looked_up_after: float | None = None  # and until it was found by name. None if it never did.
    mpi_size: int | None = None  # The result of an allreduce. None if there is no mpi4py, or it failed.
    mpi_error: str = ""
    port_error: str = ""  # Why it could not call an ephemeral port of rank 0.
    vendor_mpi: str = ""  # "cray" or "intel", if that MPI's module is loaded.
    has_pmi_library: bool = False  # I_MPI_PMI_LIBRARY names a file.
