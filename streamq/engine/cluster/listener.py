"""The catalog's TCP listener: ZeroMQ with CURVE, which admits only those who have the token."""

from __future__ import annotations

import asyncio
import hmac
import socket
import time
from collections.abc import Callable, Iterable
from typing import Protocol

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from streamq.address import resolve
from streamq.deadlines import PREDECESSOR_S, Deadline, retry
from streamq.engine.turn import Turn
from streamq.errors import EngineUnavailable
from streamq.net.access import curve_pair
from streamq.net.listener import is_taken
from streamq.net.tunnel import CHUNK_BYTES, has_mail, tune
from streamq.protocol import messages as p

_READS_PER_TURN = 256
_SUSPICION_S = 1.0
_LINGER_MS = 500
_SEE_OFF_S = 2.0
# As plain integers: arithmetic on pyzmq's enums costs more than the call that they are for.
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)


class Receiver(Protocol):
    def receive(self, data: bytes) -> None: ...

    def close(self) -> None: ...


class AcceptedTunnel:
    """One peer's byte stream. What is sent in one turn of the loop leaves as one message."""

    def __init__(self, listener: TunnelListener, identity: bytes, fd: int, ip: str) -> None:
        self.identity = identity
        self.fd = fd
        self.ip = ip
        self.receiver: Receiver | None = None  # None once it has been hung up on
        self.outbox = bytearray()
        self._listener = listener

    def write(self, data: bytes) -> None:
        if self.receiver is not None:
            self.outbox += data
            self._listener.flush_soon(self)

    def send(self, message: p.Message) -> None:
        self.write(p.frame(message))

    def hang_up(self) -> None:
        receiver, self.receiver = self.receiver, None
        if receiver is not None:
            self._listener.flush_soon(self)
            receiver.close()


class TunnelListener:
    def __init__(self, address: str, key: bytes, timeout_s: float, turn: Turn) -> None:
        self._engine_turn = turn
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._client_key = z85.decode(curve_pair(key, b"client")[0])
        self._zap = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self._router = router = self._context.socket(zmq.ROUTER)
        tune(router, timeout_s)
        router.curve_server, router.curve_secretkey = True, curve_pair(key, b"server")[1]
        router.router_mandatory, router.maxmsgsize, router.backlog = True, 2 * CHUNK_BYTES, socket.SOMAXCONN
        self._events = router.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._tunnels: dict[bytes, AcceptedTunnel] = {}
        self._by_fd: dict[int, set[AcceptedTunnel]] = {}
        self._suspects: dict[AcceptedTunnel, float] = {}
        self._unflushed: dict[AcceptedTunnel, None] = {}
        self._loop = asyncio.get_running_loop()
        self._accept: Callable[[AcceptedTunnel], Receiver] | None = None
        self._due = False
        try:
            self.port = self._bind(address)
        except (OSError, zmq.ZMQError) as error:
            self._context.destroy(linger=0)
            raise EngineUnavailable(f"cannot listen at {address}: {error}") from None

    def open(self, accept: Callable[[AcceptedTunnel], Receiver]) -> None:
        self._accept = accept
        for sock, handler in ((self._router, self._turn), (self._zap, self._authorise), (self._events, self.tick)):
            self._loop.add_reader(sock.fd, handler)  # type: ignore[arg-type]
            handler()

    def see_off(self, tunnels: Iterable[AcceptedTunnel]) -> None:
        """Block for a moment, until these have hung up. If we did so first, ZeroMQ could drop their last mail."""
        self._flush()
        fds, deadline = {tunnel.fd for tunnel in tunnels}, Deadline(_SEE_OFF_S)
        while fds and self._events.poll(int(1000 * deadline.left_s)):
            fds.discard(recv_monitor_message(self._events)["value"])

    def close(self) -> None:
        self._flush()
        self._accept = None
        for sock in (self._router, self._zap, self._events):
            self._loop.remove_reader(sock.fd)  # type: ignore[arg-type]
        self._router.disable_monitor()
        self._context.destroy(linger=_LINGER_MS)

    def flush_soon(self, tunnel: AcceptedTunnel) -> None:
        self._unflushed[tunnel] = None
        self._turn_soon()

    def tick(self) -> None:
        """ZeroMQ names only the descriptor that closed, which may be in use again. A probe tells who has gone."""
        now = time.monotonic()
        while has_mail(self._events):
            tunnels = self._by_fd.get(recv_monitor_message(self._events)["value"], ())
            self._suspects.update(dict.fromkeys(tunnels, now + _SUSPICION_S))
        if self._suspects:
            self._turn()
        for tunnel, until in list(self._suspects.items()):
            if self._send(tunnel, b"") and until < now:
                del self._suspects[tunnel]
            self._turn_soon()

    def _bind(self, address: str) -> int:
        family, host, port = resolve(address)
        self._router.ipv6 = family == socket.AF_INET6
        endpoint = f"tcp://{f'[{host}]' if self._router.ipv6 else host}:{port or '*'}"
        retry(lambda: self._router.bind(endpoint), PREDECESSOR_S, is_taken)
        return int(self._router.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _authorise(self) -> None:
        while self._zap.poll(0):
            version, id, *_, key = self._zap.recv_multipart()
            status = b"200" if hmac.compare_digest(key, self._client_key) else b"400"
            self._zap.send_multipart([version, id, status, b"", b"", b""])

    def _turn_soon(self) -> None:
        if not self._due:
            self._due = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        """ZeroMQ's descriptor is edge-triggered, and a send may swallow an edge, so a turn ends by looking again."""
        if self._accept is None:
            return
        self._due = True
        if has_mail(self._router):
            with self._engine_turn:
                for _ in range(_READS_PER_TURN):
                    self._hear(self._router.recv(_NOBLOCK), self._router.recv(copy=False))
                    if not has_mail(self._router):
                        break
        self._flush()
        self._due = False
        if self._unflushed or has_mail(self._router):
            self._turn_soon()

    def _hear(self, identity: bytes, frame: zmq.Frame) -> None:
        data, more = frame.bytes, frame.more
        while more:
            data, more = b"", self._router.recv(copy=False).more
        if (tunnel := self._tunnels.get(identity)) is None:
            assert self._accept is not None
            ip = str(frame.get("Peer-Address"))
            tunnel = self._tunnels[identity] = AcceptedTunnel(self, identity, int(frame.get(zmq.SRCFD)), ip)
            self._by_fd.setdefault(tunnel.fd, set()).add(tunnel)
            self._suspects[tunnel] = 0.0  # it may have gone before it was heard
            tunnel.receiver = self._accept(tunnel)
        if not data:
            tunnel.hang_up()
        elif tunnel.receiver is not None:
            tunnel.receiver.receive(data)

    def _flush(self) -> None:
        tunnels, self._unflushed = self._unflushed, {}
        for tunnel in tunnels:
            data, tunnel.outbox = tunnel.outbox, bytearray()
            if (not data or self._send(tunnel, data)) and tunnel.receiver is None:
                self._send(tunnel, b"", b"")

    def _send(self, tunnel: AcceptedTunnel, *parts: bytes | bytearray) -> bool:
        try:
            for part in (tunnel.identity, *parts[:-1]):
                self._router.send(part, _MORE)
            self._router.send(parts[-1], _NOBLOCK)
        except zmq.ZMQError:
            if self._tunnels.get(tunnel.identity) is tunnel:
                del self._tunnels[tunnel.identity]
                self._by_fd[tunnel.fd].remove(tunnel)
                self._suspects.pop(tunnel, None)
                tunnel.hang_up()
            return False
        return True
