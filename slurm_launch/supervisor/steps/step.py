"""The processes of one step, as the supervisor knows them."""

import asyncio
import subprocess
from collections import Counter, deque
from collections.abc import Iterable
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from slurm_launch.core import protocol
from slurm_launch.core.run_options import RoleOptions
from slurm_launch.rundir.events import NodePhase, StepBegan, StepPhase
from slurm_launch.rundir.spec import Role
from slurm_launch.supervisor.attempt import Attempt
from slurm_launch.supervisor.steps.port import Peer
from slurm_launch.supervisor.tasks import Notifier

_QUICK_DUMP = 2.0
_THOROUGH_DUMP = 15.0


class Purpose(Enum):
    """What a step is for."""

    AGENTS = auto()
    CONTAINER = auto()  # It keeps the container that later steps run in.
    PYTEST = auto()
    COMMAND = auto()  # Judged by exit code.
    SERVICE = auto()
    COVERAGE = auto()  # It combines the ranks' coverage data.


class StepRequest(NamedTuple):
    """What a step is to be."""

    purpose: Purpose
    role: Role
    hosts: tuple[str, ...] | None = None  # The node of each rank. None takes the role's own place.
    slots: tuple[int, ...] = ()  # For a world that has a part of the pool, each rank's slot,
    pool: tuple[str, ...] = ()  # and the node of every slot.
    first: bool = False  # The attempt's first world.
    prestarted: bool = False  # It starts before its slots are free, and waits for `Proceed`.


class Step:
    """One srun: its ranks' connections, and how far each rank has got.

    Messages that it does not handle itself wait in `inbox` for the task that owns the step.
    """

    def __init__(self, name: str, request: StepRequest, attempt: Attempt) -> None:
        self.name = name
        self.request = request
        self.changes = Notifier()
        self.launchers: list[subprocess.Popen[bytes]] = []
        self.hosts: tuple[str, ...] = ()  # The node of each rank. Known once every rank has connected.
        self.hellos: dict[int, protocol.Hello] = {}
        self.peers: dict[int, Peer] = {}
        self.released: set[int] = set()
        self.without_processes: set[int] = set()  # Ranks whose command and all its children have exited.
        self.exits: dict[int, protocol.Exited] = {}  # In the order of their arrival.
        self.lost: dict[int, None] = {}  # Likewise.
        self.fatal_error: protocol.FatalError | None = None
        self.signalled = ""  # Who got a signal first.
        self.signal_examined = False  # The cluster's watcher has looked into that.
        self.inbox: deque[tuple[int, protocol.Message]] = deque()
        self._attempt = attempt
        self._installed: set[int] = set()
        self._to_come: dict[StepPhase, Counter[str]] = {}  # How many ranks of each node have yet to reach a phase.
        self._dumps: dict[int, protocol.Snapshot] = {}
        self._dumping = asyncio.Lock()

    @property
    def is_internal(self) -> bool:
        """It runs nothing of the user's, so the reports leave it out."""
        return self.request.purpose in (Purpose.AGENTS, Purpose.CONTAINER)

    @property
    def command_ranks(self) -> int:
        """How many ranks run the command. They are the first ones, and any others run --workers."""
        return 1 if RoleOptions.workers.key in self.request.role.raw_options else len(self.hosts)

    @property
    def has_workers(self) -> bool:
        return self.command_ranks < len(self.hosts)

    @property
    def all_released(self) -> bool:
        return bool(self.hosts) and len(self.released) == len(self.hosts)

    @property
    def down(self) -> set[int]:
        """The ranks whose command has exited, or whose parent is lost."""
        return self.exits.keys() | self.lost

    @property
    def failed_to_start(self) -> bool:
        return bool(self.down - self.released) or self.launcher_status() is not None

    def name_of(self, rank: int) -> str:
        node = self.hellos[rank].node
        return f"node {node}" if self.is_internal else f"rank {rank} on {node}"

    def launcher_status(self) -> int | None:
        """The exit status of srun or mpiexec, or None while it runs. With --local there may be one for each rank."""
        codes = [launcher.poll() for launcher in self.launchers]
        if failures := [code for code in codes if code]:
            return failures[0]
        return 0 if codes and None not in codes else None

    def send(self, message: protocol.Message, ranks: Iterable[int] | None = None) -> None:
        line = message.line()
        if ranks is None:
            ranks = self.peers
        for rank in ranks:
            self.peers[rank].send(line)

    def add_rank(self, peer: Peer, hello: protocol.Hello) -> None:
        if hello.rank in self.peers or self.hosts or not 0 <= hello.rank < hello.size:
            peer.drop()
            return
        self.hellos[hello.rank], self.peers[hello.rank] = hello, peer
        peer.listener = partial(self._handle, hello.rank)
        if len(self.peers) == hello.size:
            self.hosts = tuple(self.hellos[rank].node for rank in range(hello.size))
            if not self.is_internal:
                self._record_beginning()
        self.changes.notify()

    def _record_beginning(self) -> None:
        gpus = {(hello.node, gpu) for hello in self.hellos.values() for gpu in hello.gpus}
        self._attempt.record(StepBegan(self.name, self.request.role.name, self.hosts, self.request.slots, len(gpus)))
        for phase, ranks in ((StepPhase.INSTALLED, self._installed), (StepPhase.RELEASED, self.released)):
            self._to_come[phase] = Counter(self.hosts)
            for rank in ranks:
                self._count(phase, rank)

    def _count(self, phase: StepPhase, rank: int) -> None:
        if to_come := self._to_come.get(phase):
            node = self.hosts[rank]
            to_come[node] -= 1
            if not to_come[node]:
                self._attempt.record(NodePhase(self.name, node, phase))

    def _handle(self, rank: int, message: protocol.Message) -> None:
        match message:
            case protocol.TryFinished():  # The commonest by far.
                self.inbox.append((rank, message))
                if len(self.inbox) > 1:
                    return  # The world's task has been woken already.
            case protocol.Installed():
                self._installed.add(rank)
                self._count(StepPhase.INSTALLED, rank)
            case protocol.Released():
                self.released.add(rank)
                self._count(StepPhase.RELEASED, rank)
            case protocol.AllProcessesExited():
                self.without_processes.add(rank)
            case protocol.StackDump(snapshot):
                self._dumps[rank] = snapshot
            case protocol.FatalError():
                self.fatal_error = self.fatal_error or message
                self._attempt.watcher_wakeup.notify()
            case protocol.Signalled(name):
                self.signalled = self.signalled or f"{self.name_of(rank)} was the first to get {name}"
                self._attempt.watcher_wakeup.notify()
            case protocol.Exited():
                self.exits[rank] = message
                self.inbox.append((rank, message))
            case protocol.ConnectionLost():
                self.lost[rank] = None
                self.inbox.append((rank, message))
            case _:
                self.inbox.append((rank, message))
        self.changes.notify()

    async def dump(self, thorough: bool) -> dict[int, protocol.Snapshot]:
        """Where each rank is, or was when it exited. A rank that is lost or silent is left out."""
        async with self._dumping:
            self._dumps = {}
            pending = list(self.peers.keys() - self.down)
            self.send(protocol.DumpStack(thorough), pending)

            def all_answered() -> bool:
                while pending and (pending[-1] in self._dumps or pending[-1] in self.lost):
                    pending.pop()
                return not pending

            await self._attempt.clock.until(all_answered, self.changes, _THOROUGH_DUMP if thorough else _QUICK_DUMP)
            return self._dumps | {rank: exited.snapshot for rank, exited in self.exits.items()}

    def end_launchers(self) -> None:
        """SIGTERM makes srun kill its tasks. SIGKILL would leave them running."""
        for launcher in self.launchers:
            launcher.terminate()


LiveSteps = dict[str, Step]  # The steps that have not ended, by name, the oldest first.
