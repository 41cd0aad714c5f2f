"""One test at one shape, and how its marker and its runner's conventions give that shape."""

import json
from typing import NamedTuple

from slurm_launch.core.options import limit
from slurm_launch.core.protocol import Conventions, Item
from slurm_launch.core.testlist import Rule
from slurm_launch.supervisor.scheduling.layout import Layout, Shape, WorldKind


class Case(NamedTuple):
    """One test at one shape."""

    id: str
    key: str  # Finds its item in any world's collection.
    node_id: str
    kind: WorldKind = WorldKind(Shape(1))
    sized_by_user: bool = False  # Our marker names its slots or GPUs, so a lack of GPUs is not our doing.
    devices: int = 0  # What its class or marker asks for, where it sees all GPUs.
    needs: tuple[str, ...] = ()  # The keys of the earlier tests that it builds on.
    timeout: float | None = None  # None is the run's limit, and 0 is --test-timeout whatever pytest-timeout says.
    xfail_on_timeout: str = ""
    lock: str = ""
    waive: Rule | None = None
    skip: str = ""
    reruns: int | None = None  # None is --reruns.
    rerun_delay: float = 0.0
    rerun_backoff: float = 1.0
    seconds: float | None = None  # What it took in an earlier run.
    session: int = 0
    position: int = 0  # In pytest's order.
    line: int = 0

    @property
    def ranks(self) -> int:
        return self.kind.shape.ranks


class LaunchMarker(NamedTuple):
    """The arguments of @pytest.mark.launch."""

    ranks: tuple[int, ...] = ()
    slots: int = 0
    gpus: int = 0
    nodes: int = 0
    timeout: float = 0.0
    isolate: bool = False
    lock: str = ""


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def read_marker(text: str) -> LaunchMarker:
    """`text` is `Item.launch`. Raises ValueError."""
    arguments = {name: value for name, value in json.loads(text or "{}").items() if value is not None}
    if unknown := arguments.keys() - LaunchMarker._fields:
        raise ValueError(f"takes {'=, '.join(LaunchMarker._fields)}=, not {', '.join(sorted(unknown))}")
    for name in arguments.keys() & {"slots", "gpus", "nodes"}:
        if not _is_count(arguments[name]):
            raise ValueError(f"{name}={arguments[name]!r} is not a number above zero")
    if "lock" in arguments and not (isinstance(arguments["lock"], str) and arguments["lock"]):
        raise ValueError(f"lock={arguments['lock']!r} is not a name")
    if "timeout" in arguments:
        arguments["timeout"] = limit(str(arguments["timeout"]))
    if "ranks" in arguments:
        sizes = arguments["ranks"] if isinstance(arguments["ranks"], list) else [arguments["ranks"]]
        if not (sizes and all(map(_is_count, sizes))):
            raise ValueError(f"ranks={arguments['ranks']!r} is not a number above zero, or a list of them")
        arguments["ranks"] = tuple(dict.fromkeys(sizes))
    return LaunchMarker(**arguments)


class Shaper:
    """Gives the tests of one session their shapes."""

    def __init__(self, layout: Layout, conventions: Conventions, test_ranks: int | None) -> None:
        self._layout = layout
        self._own_ranks = conventions.own_ranks and test_ranks in (None, 1)
        self._default_ranks = test_ranks or (1 if conventions.unmarked_serial else len(layout))
        self._fits: dict[Shape, bool] = {}

    def fits(self, shape: Shape) -> bool:
        if shape not in self._fits:
            self._fits[shape] = bool(self._layout.place(WorldKind(shape), range(len(self._layout))))
        return self._fits[shape]

    def why_not(self, shape: Shape) -> str:
        """The reason for which a test of this shape is skipped, if it does not fit the run."""
        if self.fits(shape):
            return ""
        if shape.is_plain and not shape.nodes:
            return f"needs {shape}, and the run has {len(self._layout)}"
        return f"needs {shape}, and the run has {self._layout}"

    def shapes_of(self, item: Item, marker: LaunchMarker) -> list[Shape]:
        if marker.slots or marker.gpus:
            sizes = marker.ranks or (marker.nodes or 1,)
            return [Shape(size, marker.slots or 1, marker.gpus, marker.nodes, own_ranks=size == 1) for size in sizes]
        if marker.ranks:
            return [Shape(size, nodes=marker.nodes) for size in marker.ranks]
        if (item.devices or self._own_ranks) and not (item.ranks or item.min_ranks or marker.nodes):
            return [self._with_devices(item.devices)]
        size = item.ranks or max(self._default_ranks, min(item.min_ranks, len(self._layout)), marker.nodes)
        shape = Shape(size, nodes=marker.nodes, mpi_of_one=item.mpi_of_one and size == 1)
        if item.one_machine and 1 < size < len(self._layout) and not marker.nodes:
            together = shape._replace(nodes=1)
            return [together if self.fits(together) else shape]
        return [shape]

    def _with_devices(self, devices: int) -> Shape:
        """No more than a node has: plain pytest would run the test there, and let it skip itself if it must."""
        layout = self._layout
        if layout.most_gpus and (devices or layout.most_gpus == layout.most_slots):
            return Shape(1, gpus=min(devices or 1, layout.most_gpus), own_ranks=True)
        return Shape(1, slots=min(devices or 1, layout.most_slots), own_ranks=True)
