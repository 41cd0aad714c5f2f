"""The supervisor's port, on real sockets."""

import json
import socket
from contextlib import suppress

import pytest

from slurm_launch.core.wire import MAX_MESSAGE
from slurm_launch.job import messages
from slurm_launch.job.hub import Hub
from tests.cluster.harness import until


def hello(token):
    return (
        json.dumps({"type": "Hello", "token": token, "step": "s", "node": "n", "rank": 0, "size": 1}).encode() + b"\n"
    )


class Port:
    def __init__(self, patience=60):
        self.hub = Hub("127.0.0.1", "right", patience, max_strangers=8)
        self.heard = []

    def turn(self):
        self.heard += [message for _, message in self.hub.poll(0.001)]

    def call(self, data):
        caller = socket.create_connection(("127.0.0.1", self.hub.port), timeout=10)
        with suppress(ConnectionError):
            for start in range(0, len(data), 30000):
                caller.sendall(data[start : start + 30000])
                self.turn()
        caller.setblocking(False)
        return caller

    def has_closed(self, caller):
        self.turn()
        try:
            return caller.recv(4096) == b""
        except BlockingIOError:
            return False
        except ConnectionError:
            return True


@pytest.mark.parametrize(
    "data",
    [
        hello("wrong"),
        hello("r\u00efght"),
        hello("\ud800"),
        b'{"type":"Finished","status":0}\n',
        b"GET / HTTP/1.1\r\n\r\n",
        b"[" * 5000 + b"\n",
        b"\xff\n",
        b"x" * 20000,
    ],
    ids=range(8),
)
def test_a_caller_without_the_token_is_dropped_unheard(data):
    port = Port()
    with port.call(data) as caller:
        until(lambda: port.has_closed(caller))
    assert port.heard == []


def test_a_crowd_of_silent_strangers_does_not_keep_a_rank_out():
    port = Port()
    crowd = [port.call(b" ") for _ in range(30)]
    with port.call(hello("right")):
        until(lambda: port.turn() or port.heard)
    until(lambda: sum(map(port.has_closed, crowd)) >= 22)
    for stranger in crowd:
        stranger.close()


def test_even_a_rank_may_not_send_an_endless_message():
    port = Port()
    with port.call(hello("right") + b"x" * 2 * MAX_MESSAGE) as caller:
        until(lambda: port.has_closed(caller))
    assert port.heard[1:] == [messages.LOST]


def test_a_silent_rank_is_lost():
    port = Port(patience=0.2)
    with port.call(hello("right")):
        until(lambda: port.turn() or messages.LOST in port.heard)
