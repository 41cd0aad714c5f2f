"""Every message between the supervisor and the plugin, a rank's parent, a node agent or a client.

A message is one line of JSON, whose first key is its type. The plugin cannot import this module, so
`tests/plugin/test_protocol.py` checks what it sends and expects against these records.

A client may belong to a later release than the supervisor that it calls. So `Visit`, `Said`, `Typed`,
`Resumed`, `Ping`, `Beat` and `End` must keep their names and fields.
"""

import json
from functools import cache

from slurm_launch.core.codec import Decoder, Record, encode, record_decoder
from slurm_launch.core.outcome import Fault, Outcome, Status

MAX_MESSAGE = 1 << 20
_from_json = json.JSONDecoder().raw_decode
_TYPE_STARTS = len('{"type":"')


class ProtocolError(ValueError):
    """What has arrived is no message, or is too long."""


class Message(Record):
    """The base of all messages."""

    def line(self) -> bytes:
        return encode(self, type=type(self).__name__)


class PluginOrder(Message):
    """From the supervisor to the plugin. The rank's parent passes it on unread."""


# Between the supervisor and any process on a node.


class Hello(Message):
    """The first message of a rank's parent or a node agent."""

    token: str
    step: str
    node: str
    rank: int
    size: int
    root: str = ""  # An agent's node directory.
    gpus: tuple[str, ...] = ()  # Those that it sees.
    slurm_step: str = ""


class Beat(Message):
    """A heartbeat."""

    stalled: bool = False  # An agent has been waiting for the shared filesystem.


class Ping(Message):
    """The supervisor's heartbeat."""


class ConnectionLost(Message):
    """Made up by the supervisor's port, for a connection that has closed or fallen silent."""


class Installed(Message):
    """This rank's node has its install."""


class Released(Message):
    """This rank has passed the barrier, or this agent is ready."""


class FatalError(Message):
    """The command cannot be run, and the attempt must end."""

    outcome: Outcome
    text: str
    fault: Fault = Fault.NONE


class Signalled(Message):
    """A parent or an agent got a signal to end, and waits for the supervisor to learn why."""

    signal: str


class End(Message):
    """End all processes of the rank, or sweep the node, and exit."""


# Between the supervisor and a rank's parent.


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


class Exited(Message):
    """The rank's command has ended."""

    code: int  # Negative for a signal.
    snapshot: Snapshot = Snapshot()
    out_of_memory: bool = False


class Terminate(Message):
    """Send SIGTERM to all processes of a service's rank."""


class AllProcessesExited(Message):
    """The rank has no process left."""


# Between the supervisor and a node agent.


class NodeCheckFailed(Message):
    """The node has failed --node-check."""

    how: str  # As in "exited with status 1".
    output: str


class RollCall(Message):
    """Answer with `CrashSnapshot` for each of these ranks that was on this node, and then with `RollCallAnswer`."""

    number: int
    step: str = ""
    lost_ranks: tuple[int, ...] = ()


class CrashSnapshot(Message):
    """What is left of a rank whose parent was killed."""

    step: str
    rank: int
    snapshot: Snapshot


class RollCallAnswer(Message):
    """The node is alive."""

    number: int
    disk_trouble: str = ""


class ForgetStep(Message):
    """This step has ended, so nothing of its ranks need be kept."""

    step: str


class SavingArtifact(Message):
    """The agent begins to copy this artifact."""

    path: str


class SweepFinished(Message):
    """The agent has saved the artifacts, and removed what the attempt left on its node."""

    warnings: tuple[str, ...]


class CrashFiles(Message):
    """From a rank's parent to its node's agent, with descriptors of the rank's stack file and captured output."""

    step: str
    rank: int
    log: str


# Between the supervisor and the plugin, in the order of a session.


class SessionStarted(Message):
    """A pytest has started, and has imported no conftest yet."""

    junit_path: str = ""


class Proceed(PluginOrder):
    """Lets a pytest go on that was started ahead of its turn."""


class CacheUse(Record):
    """How pytest uses its cache. The journal has the same fields, as `Caching`."""

    directory: str = ""
    cleared: bool = False
    stepwise: int = 0
    test_count: int | None = None


class CacheWanted(Message):
    """--lf, --ff, --nf or --sw needs the cache. Answer with `CacheFile`."""

    use: CacheUse


class CacheFile(PluginOrder):
    """The file that stands in for the cache in every step."""

    path: str


class CollectionError(Message):
    """An error during collection."""

    name: str
    text: str


class Settings(Record):
    """pytest's options that the supervisor takes over."""

    maxfail: int = 0
    collect_only: bool = False
    continue_on_collection_errors: bool = False
    uncaptured: bool = False
    pytest_split_active: bool = False
    junit_path: str = ""
    junit_prefix: str = ""
    rootdir: str = ""
    python: str = ""
    coverage: str = ""  # pytest-cov's options as JSON, which only the plugin's `combine` reads.
    timeout: float = 0.0  # pytest-timeout's, for a test with no marker.
    fail_on_flaky: bool = False
    unmarked_serial: bool = False  # The suite is written for a runner that gives an unmarked test one process.
    verbosity: int = 0
    report_chars: str = ""
    durations: int | None = None
    durations_min: float = 0.005
    warnings: bool = True
    per_rank_report_flags: tuple[str, ...] = ()  # Options for a report that each rank writes over the others'.
    cache: CacheUse = CacheUse()


class Collected(Message):
    """The rank knows its tests, and waits for orders."""

    digest: str
    mpi_size: int  # 0 if MPI is not initialised.
    settings: Settings = Settings()  # Only rank 0 sends them.


class ListItems(PluginOrder):
    """Answer with `Items`."""

    keywords: bool = False  # A test list has -k.


class Item(Record):
    """One collected test."""

    id: str
    label: str = ""  # str(item), by which pytest-split breaks ties.
    marks: tuple[str, ...] = ()
    keywords: tuple[str, ...] = ()  # What -k matches.
    launch: str = ""  # The arguments of our marker, as JSON.
    ranks: int = 0  # The size that another plugin's marker asks for.
    min_ranks: int = 0
    isolate: bool = False
    timeout: float | None = None  # From another plugin's marker. With 0, that plugin sets the test no limit.
    reruns: int | None = None  # From pytest-rerunfailures.
    rerun_delay: float = 0.0
    line_number: int = 0
    skip: str = ""  # Set for a module that skipped itself. It is no test, but is reported as one.


class Items(Message):
    """A part of the collection."""

    items: tuple[Item, ...]
    last: bool


class RunTest(PluginOrder):
    """Run the test at this place in the collection."""

    position: int
    following: int | None  # The test that will most likely come next. Its fixtures stay set up.
    waived: bool = False
    execution_count: int = 1  # As pytest-rerunfailures counts: 1, and 1 more for each failure of the test's own.


class TeardownStarted(Message):
    """The rank tears down fixtures that it had kept for a test that did not come."""


class TeardownFinished(Message):
    """That teardown is over."""

    error: str = ""


class FunctionTimeout(Message):
    """pytest-timeout limits only the test's function, which begins now. With 0 seconds, it has ended."""

    position: int
    seconds: float


class PhaseReport(Message):
    """A phase of a test has failed or skipped, so this rank may have left its peers behind."""

    position: int
    status: Status
    phase: str = "call"
    stack_digest: str = ""
    message: str = ""
    text: str = ""
    output: str = ""
    file: str = ""
    line_number: int = 0
    raised: bool = True  # False for a skip, or for a call of pytest.xfail().
    provisional: bool = False  # The bare exception, sent before any other plugin has seen it.
    independent: bool = False  # It is independent of earlier tests: no stray message could have caused it.
    forbids_rerun: bool = False  # pytest-rerunfailures is told not to rerun after this error.


class CallPassed(Message):
    """The test's function has passed, and the teardown that follows may be long."""

    position: int


class TryFinished(Message):
    """The test is torn down."""

    position: int
    status: Status
    duration: float = 0.0
    mpi_size: int = 0
    reason: str = ""
    properties: tuple[tuple[str, ...], ...] = ()
    shared_tmp: str = ""  # The name of its shared_tmp_path, if it used one.


class WarningSeen(Message):
    """For pytest's summary of warnings."""

    text: str
    test: str


class FinishSession(PluginOrder):
    """No more tests in this session. It overtakes any `RunTest` that is waiting."""

    failed: bool = False  # pytest is to exit as after a failure, on every rank.


class FixturesTornDown(Message):
    """Every fixture is torn down, so the rank has given all its evidence for this session."""


class LeakedProcess(Message):
    """A process that a test started is still there."""

    test: str
    command: str


class Interrupted(Message):
    """pytest stops for a reason of its own."""

    text: str


class SessionFinished(Message):
    """pytest's session has ended."""

    status: int


# The debugger: between the plugin, the supervisor and a client's terminal.


class DebuggerEntered(Message):
    """A rank wants the terminal. Answer with `TerminalAttached` or `TerminalDetached`."""


class TerminalAttached(PluginOrder):
    """There is a terminal, and the limits stand still."""


class TerminalDetached(PluginOrder):
    """There is no terminal, or no longer."""


class Said(Message):
    """pdb's output, or text for a client to show."""

    text: str
    prompt: bool = False  # pdb now waits for a line.


class Typed(PluginOrder):
    """A line from the terminal."""

    text: str


class Resumed(Message):
    """The rank has left the debugger."""


class Visit(Message):
    """The first message of a client. One that is no terminal gets the stacks, as `Said`, and then `End`."""

    token: str
    terminal: bool


_KINDS = {name: kind for name, kind in vars().items() if isinstance(kind, type) and issubclass(kind, Message)}


def is_for_plugin(line: bytes) -> bool:
    """For a line that the supervisor wrote. One comes for each test, so it is not parsed."""
    return issubclass(_KINDS[line[_TYPE_STARTS : line.index(b'"', _TYPE_STARTS)].decode()], PluginOrder)


@cache
def _decoder_for(name: str) -> Decoder:
    return record_decoder(_KINDS[name])


def parse(line: bytes) -> Message:
    try:
        record = _from_json(line.decode())[0]
        message: Message = _decoder_for(record["type"])(record)
        return message
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
        raise ProtocolError(f"not a message: {error}") from None


class Lines:
    """Cuts a stream into lines of bounded size."""

    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self.limit = limit
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > self.limit:
            raise ProtocolError(f"a message is longer than {self.limit} bytes")
        return lines
