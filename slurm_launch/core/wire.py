"""Framing for every socket: one JSON object per line, of bounded size."""

import json

MAX_MESSAGE = 1 << 20


def line(kind: str, **fields: object) -> bytes:
    return json.dumps({"type": kind, **fields}).encode() + b"\n"


class Lines:
    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self.limit = limit
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        """The lines that `data` completes. Raises ValueError past the limit."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > self.limit:
            raise ValueError(f"a message is longer than {self.limit} bytes")
        return lines
