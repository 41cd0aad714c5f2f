"""Messages that show the user where ranks are: stacks, and the debugger."""

from slurm_launch.core.codec import Record
from slurm_launch.core.protocol.base import Message, PluginOrder


class ProcessGroup(Record):
    """One of torch's, as one rank's flight recorder shows it."""

    name: str
    ranks: tuple[int, ...]
    posted: int = 0  # The number of the last collective that this rank has posted.
    waits_in: str = ""  # The oldest that has not finished,
    waits_at: int = 0  # and its number.


class TorchState(Record):
    """What torch.distributed knows of a process."""

    rank: int = -1
    groups: tuple[ProcessGroup, ...] = ()


class Child(Record):
    """A process that a rank has started."""

    command: str
    parent: int = 0  # A process id, which only tells who its siblings are.
    rank: int = -1  # As torch or a launcher has numbered it.
    stack: str = ""
    native: str = ""
    native_call: str = ""
    torch: TorchState = TorchState()


class Snapshot(Record):
    """Where a rank is or was, and what it last wrote."""

    stack: str = ""
    output: str = ""
    native: str = ""  # From py-spy.
    native_call: str = ""  # The MPI or NCCL function that it is in.
    torch: TorchState = TorchState()
    failure: str = ""  # Why its test has already failed.
    children: tuple[Child, ...] = ()  # The nearest generation first, and each in the order of starting.
    advice: str = ""  # Why there are no native frames.


class DumpStack(Message):
    """Answer with `StackDump`."""

    thorough: bool = True  # There is time for py-spy.


class StackDump(Message):
    """A rank that still runs, as it is now."""

    snapshot: Snapshot


class DebuggerEntered(Message):
    """A rank wants the terminal. Answer with `TerminalAttached` or `TerminalDetached`."""


class TerminalAttached(PluginOrder):
    """There is a terminal, and the limits stand still."""


class TerminalDetached(PluginOrder):
    """There is no terminal, or no longer."""


class TerminalOutput(Message):
    """pdb's output, or text for a client to show."""

    text: str
    prompt: bool = False  # pdb now waits for a line.


class TerminalInput(PluginOrder):
    """A line from the terminal."""

    text: str


class Resumed(Message):
    """The rank has left the debugger."""


class ClientHello(Message):
    """The first message of a client. One that is no terminal gets the stacks, as `TerminalOutput`, and then `End`."""

    token: str
    terminal: bool
