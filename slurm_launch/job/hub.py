"""The supervisor's port. A caller is a stranger, with almost no room, until it shows the token."""

import hmac
import selectors
import socket
import time
from contextlib import suppress

from slurm_launch.core.wire import MAX_MESSAGE, Lines, line
from slurm_launch.job.messages import LOST, Hello, Message, parse

_STRANGER_BYTES = 8192
_STRANGER_SECONDS = 30.0
_MAX_UNSENT = 8 * MAX_MESSAGE
_PING = line("Ping")


class Peer:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.lines = Lines(_STRANGER_BYTES)
        self.unsent = b""
        self.backed_up = False
        self.heard = time.monotonic()
        self.hello: Hello | None = None
        self.open = True


class Hub:
    def __init__(self, host: str, token: str, patience: float, max_strangers: int) -> None:
        self._token = token.encode()
        self._patience = patience
        self._max_strangers = max_strangers
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=65535, dualstack_ipv6=both)
        self.port: int = self._listener.getsockname()[1]
        self._woken, self.waker = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        for own in (self._listener, self._woken, self.waker):
            own.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._strangers: dict[Peer, None] = {}  # Oldest first.
        self._peers: set[Peer] = set()
        self._news: list[tuple[Peer, Message]] = []
        self._last_ping = time.monotonic()

    def wake(self) -> None:
        with suppress(OSError):
            self.waker.send(b"\0")

    def poll(self, timeout: float) -> list[tuple[Peer, Message]]:
        for key, events in self._selector.select(0 if self._news else timeout):
            if key.fileobj is self._listener:
                self._accept()
            elif key.fileobj is self._woken:
                self._woken.recv(4096)
            else:
                if events & selectors.EVENT_WRITE:
                    self._flush(key.data)
                if events & selectors.EVENT_READ and key.data.open:
                    self._read(key.data)
        self._keep_in_touch()
        news, self._news = self._news, []
        return news

    def send(self, peer: Peer, data: bytes) -> None:
        peer.unsent += data
        if len(peer.unsent) > _MAX_UNSENT:
            self.drop(peer)
        elif not peer.backed_up:
            self._flush(peer)

    def drop(self, peer: Peer) -> None:
        if not peer.open:
            return
        peer.open, peer.unsent = False, b""
        self._selector.unregister(peer.socket)
        peer.socket.close()
        self._strangers.pop(peer, None)
        if peer in self._peers:
            self._peers.remove(peer)
            self._news.append((peer, LOST))

    def _flush(self, peer: Peer) -> None:
        if not peer.open:
            return
        try:
            peer.unsent = peer.unsent[peer.socket.send(peer.unsent) :]
        except BlockingIOError:
            pass
        except OSError:
            peer.unsent = b""  # Its last words may still be unread. Reading finds the end.
        if peer.backed_up != bool(peer.unsent):
            peer.backed_up = not peer.backed_up
            self._selector.modify(peer.socket, selectors.EVENT_READ | selectors.EVENT_WRITE * peer.backed_up, peer)

    def _accept(self) -> None:
        # A few at a time, so that ranks get to show their token before newcomers push them out.
        for _ in range(64):
            try:
                connection = self._listener.accept()[0]
            except (BlockingIOError, ConnectionError):
                return
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer = Peer(connection)
            self._selector.register(connection, selectors.EVENT_READ, peer)
            self._strangers[peer] = None
            if len(self._strangers) > self._max_strangers:
                self.drop(next(iter(self._strangers)))

    def _read(self, peer: Peer) -> None:
        try:
            data = peer.socket.recv(65536 if peer.hello else _STRANGER_BYTES)
            for message in map(parse, filter(None, peer.lines.feed(data))):
                if not peer.hello:
                    self._admit(peer, message)
                self._news.append((peer, message))
        except BlockingIOError:
            return
        except (OSError, ValueError):
            data = b""
        if not data:
            self.drop(peer)
        elif peer.hello:
            peer.heard = time.monotonic()

    def _admit(self, peer: Peer, message: Message) -> None:
        if not isinstance(message, Hello) or not hmac.compare_digest(message.token.encode(), self._token):
            raise ValueError("no token")
        peer.hello, peer.lines.limit = message, MAX_MESSAGE
        del self._strangers[peer]
        self._peers.add(peer)

    def _keep_in_touch(self) -> None:
        now = time.monotonic()
        interval = min(self._patience / 4, 15)
        if now - self._last_ping < interval:
            return
        # If this process was itself held up, that is not the peers' silence.
        excused = now - self._last_ping - interval
        self._last_ping = now
        for peer in [*self._strangers, *self._peers]:
            if now - peer.heard > (self._patience if peer.hello else _STRANGER_SECONDS) + excused:
                self.drop(peer)
            elif peer.hello:
                peer.heard = min(now, peer.heard + excused)
                self.send(peer, _PING)
