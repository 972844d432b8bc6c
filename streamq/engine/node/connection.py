"""A node's end of a local client's socket. The kernel closes it when the client dies, so it needs no heartbeat."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable

from streamq.address import peer_uid
from streamq.engine.node.conversation import Conversation, Handler
from streamq.engine.node.node import Node
from streamq.errors import AuthError, ProtocolError
from streamq.protocol import messages as p

_READ_BYTES = 1 << 16

OpenSession = Callable[[Callable[[p.Message], None], Callable[[], None]], Handler[p.Request]]  # of `send`, `hang_up`


class Connection(Conversation[p.Request]):
    def __init__(self, node: Node, open_session: OpenSession, sock: socket.socket) -> None:
        super().__init__(p.request_deframer(), self._write)
        self._node = node
        self._open_session = open_session
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._outbox = bytearray()
        self._corked = False  # answers to one read leave in one write, which wakes the client once
        self._blocked = False
        sock.setblocking(False)
        self._loop.add_reader(sock, self._readable)
        node.connections.add(self.hang_up)

    def greet(self, greeting: bytes) -> Handler[p.Request]:
        self._outbox += p.greeting()
        self._flush()
        if peer_uid(self._socket) != os.geteuid():
            raise AuthError(f"this engine serves user {os.geteuid()} only: run the client as that user")
        p.check_greeting(greeting, "client")
        try:
            socket.send_fds(self._socket, [p.frame(self._node.welcome)], [self._node.inventory.arena.fd])
        except ConnectionError:  # the client has gone, which the reader will notice
            pass
        except OSError as error:
            raise ProtocolError(f"the engine could not hand over its shared memory: {error}") from error
        return self._open_session(self.send, self._dismiss)

    def _dismiss(self) -> None:
        """The client reads this as a hang-up. It is still heard, and closes once it has done with the arena."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def hang_up(self) -> None:
        if self.hang_up in self._node.connections:
            self._node.connections.remove(self.hang_up)
            self.failed = True
            self._outbox.clear()
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()

    def _write(self, message: p.Message) -> None:
        self._outbox += p.frame(message)
        if not (self._corked or self._blocked):
            self._flush()

    def _readable(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._node.poller.heard()
        self._corked = True
        with self._node.turn:
            if data:
                self.receive(data)
            else:
                self.hang_up()
                self.close()
        self._corked = False
        if self._outbox:
            self._flush()
        self._node.poller.expect()

    def _flush(self) -> None:
        try:
            del self._outbox[: self._socket.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:  # the client has gone, which the reader will notice
            self._outbox.clear()
        if self._outbox and not self._blocked:
            self._loop.add_writer(self._socket, self._flush)
        elif self._blocked and not self._outbox:
            self._loop.remove_writer(self._socket)
        self._blocked = bool(self._outbox)
