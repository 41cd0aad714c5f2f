"""Messages that show the user where ranks are: stacks, and the debugger."""

from slurm_launch.core.codec import Record
from slurm_launch.core.protocol.base import Message, PluginOrder


class Snapshot(Record):
    """Where a rank is or was, and what it last wrote."""

    stack: str = ""
    output: str = ""
    native: str = ""  # From py-spy.
    native_call: str = ""  # The MPI or NCCL function that it is in.
    children: str = ""  # The processes that it has started, with their stacks.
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
