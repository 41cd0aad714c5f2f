"""A message is one line of JSON, with the name of its class as `type`."""

import json
from collections.abc import Iterator

from slurm_launch.core.codec import Record, decode, encode

MAX_MESSAGE = 1 << 20
_KINDS: dict[str, type["Message"]] = {}


class ProtocolError(ValueError):
    """What has arrived is no message, or is too long."""


class Message(Record):
    """The base of all messages."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _KINDS[cls.__name__] = cls

    def line(self) -> bytes:
        return encode(self, type=type(self).__name__)


class PluginOrder(Message):
    """From the supervisor to the plugin. The rank's parent passes it on."""


def parse(line: bytes) -> Message:
    try:
        record = json.loads(line)
        return decode(_KINDS[record["type"]], record)
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        raise ProtocolError(f"not a message: {error}") from None


class Lines:
    """Cuts a stream into lines of bounded size."""

    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self.limit = limit
        self._rest = b""

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The lines that `data` completes. One of them may give the reader cause to raise the limit."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        yield from lines
        if len(self._rest) > self.limit:
            raise ProtocolError(f"a message is longer than {self.limit} bytes")
