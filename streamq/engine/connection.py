"""The engine's end of a client's socket. The kernel closes it when the client dies, so liveness needs no heartbeat."""

from __future__ import annotations

import asyncio
import logging
import os
import socket

from streamq import protocol as p
from streamq.address import peer_uid
from streamq.engine.core import Engine
from streamq.engine.session import Session
from streamq.errors import AuthError, ProtocolError, StreamqError

_log = logging.getLogger(__name__)
_READ_BYTES = 1 << 16


class Connection:
    def __init__(self, engine: Engine, peer: int, sock: socket.socket) -> None:
        self._engine = engine
        self._peer = peer
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._greeting = b""
        self._deframer = p.request_deframer()
        self._session: Session | None = None
        self._outbox = bytearray()
        self._failed = False
        self._corked = False  # answers to one read leave in one write, which wakes the client once
        self._blocked = False
        sock.setblocking(False)
        self._loop.add_reader(sock, self._read)

    def send(self, message: p.Message) -> None:
        if not self._failed:
            self._outbox += p.frame(message)
            if not (self._corked or self._blocked):
                self._flush()

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._corked = True
        if not data:
            self._close()
        elif not self._failed:
            try:
                self._receive(data)
            except StreamqError as error:
                self._fail(error)
            except Exception as error:  # noqa: BLE001 - one client's request must not stop the others' engine
                _log.exception("a request failed inside the engine")
                self._fail(ProtocolError(f"the engine could not handle a request: {error!r}"))
        self._engine.settle()
        self._corked = False
        if self._outbox:
            self._flush()

    def _receive(self, data: bytes) -> None:
        if self._session is None:
            self._greeting += data
            if len(self._greeting) < p.GREETING.size:
                return
            self._greeting, data = self._greeting[: p.GREETING.size], self._greeting[p.GREETING.size :]
            self._session = self._greet()
        for request in self._deframer.feed(data):
            self._session.handle(request)

    def _greet(self) -> Session:
        self._outbox += p.greeting()
        self._flush()
        if peer_uid(self._socket) != os.geteuid():
            raise AuthError(f"this engine serves user {os.geteuid()} only: run the client as that user")
        p.check_greeting(self._greeting, "client")
        try:
            socket.send_fds(self._socket, [p.frame(self._engine.welcome)], [self._engine.store.arena.fd])
        except OSError as error:
            raise ProtocolError(f"the engine could not hand over its shared memory: {error}") from error
        return Session(self._engine, self._peer, self.send, self._hang_up)

    def _fail(self, error: StreamqError) -> None:
        """Say why, then ignore the client. Memory that it may be using stays its own until it hangs up."""
        _log.warning("refused a client: %s", error)
        self.send(p.Failure.of(0, error))
        self._failed = True
        if self._session is not None:
            self._session.leave()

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

    def _hang_up(self) -> None:
        self._failed = True
        self._outbox.clear()
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()

    def _close(self) -> None:
        self._hang_up()
        if self._session is not None:
            self._session.close()
