"""Carries a control connection to the catalog over ZeroMQ's CURVE.

`Dealer` speaks to the catalog. A store drives it on its event loop, as a `Tunnel`, which saves two wake-ups a round
trip. A client gets one end of a socket pair from `dial`, and a thread drives the dealer at the other end.

ZeroMQ's own thread answers heartbeats, so a process whose GIL is busy does not look dead. Only the catalog sends
them. Its peers rely on TCP's, which its kernel answers, so they keep their connections while it is paused.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable
from functools import cache
from typing import cast

import zmq
from zmq.utils.monitor import recv_monitor_message

from streamq.address import format_tcp, resolve
from streamq.deadlines import Deadline
from streamq.errors import AuthError, EngineUnavailable
from streamq.net.access import curve_pair
from streamq.net.frames import hang_up
from streamq.threads import spawn

CHUNK_BYTES = 1 << 18
_BYTES_PER_TURN = 1 << 16
_LINGER_MS = 2000
_REJECTIONS_MAX = 3
_REJECTED_PAUSE_S = 0.05
# Plain integers are quicker than pyzmq's enums.
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
_REFUSED = zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED
_REJECTED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_DISCONNECTED
)
Socket = zmq.Socket[bytes]


@cache
def _context(pid: int) -> zmq.Context[Socket]:
    context: zmq.Context[Socket] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    return context


def tune(sock: Socket, timeout_s: float) -> None:
    """With no limit on its queues, a socket goes on hearing heartbeats while its owner is busy."""
    timeout_ms = min(max(int(1000 * timeout_s), 5), 1 << 30)
    sock.sndhwm = sock.rcvhwm = sock.linger = 0
    sock.heartbeat_ivl, sock.heartbeat_timeout = min(timeout_ms // 5, 2000), timeout_ms


def has_mail(sock: Socket) -> bool:
    return bool(cast(int, sock.get(_EVENTS)) & _POLLIN)


class Dealer:
    """It never blocks. An empty message is the catalog's probe, or our goodbye. With two parts, it is a hang-up."""

    def __init__(self, sock: Socket, events: Socket, resources: contextlib.ExitStack) -> None:
        self.socket = sock
        self.events = events
        self.resources = resources
        self.connected = True

    def send(self, data: bytes | bytearray) -> None:
        """A lost catalog is no error here: it shows in `connected`."""
        try:
            for start in range(0, len(data) if self.connected else 0, CHUNK_BYTES):
                self.socket.send(data[start : start + CHUNK_BYTES], _NOBLOCK)
        except zmq.ZMQError:
            return

    def read(self) -> bytes:
        """Empty if nothing has come."""
        while has_mail(self.socket):
            if data := self.socket.recv(_NOBLOCK):
                return data
            self.connected = self.connected and not self.socket.rcvmore
        return b""

    def read_events(self) -> None:
        while self.events.poll(0):
            if recv_monitor_message(self.events)["event"] == zmq.EVENT_DISCONNECTED:
                self.connected = False

    def close(self) -> None:
        with self.resources, contextlib.suppress(zmq.ZMQError):
            if self.connected:
                self.socket.send(b"", zmq.NOBLOCK)
                self.socket.linger = _LINGER_MS


class Tunnel:
    def __init__(self, dealer: Dealer) -> None:
        self._dealer = dealer
        self._loop = asyncio.get_running_loop()
        self._listener: tuple[Callable[[bytes], bool], asyncio.Future[None]] | None = None

    def send(self, data: bytes | bytearray) -> None:
        """ZeroMQ's descriptor signals only a change, and a send may swallow that signal, so ask the socket itself."""
        self._dealer.send(data)
        if has_mail(self._dealer.socket):
            self._loop.call_soon(self._read)

    async def listen(self, hear: Callable[[bytes], bool]) -> None:
        """Until `hear` returns False; or the catalog has hung up, gone or been silent, and all its mail is heard."""
        socket_fd, events_fd = cast(int, self._dealer.socket.fd), cast(int, self._dealer.events.fd)
        self._listener = hear, (ended := self._loop.create_future())
        self._loop.add_reader(socket_fd, self._read)
        self._loop.add_reader(events_fd, self._watch)
        try:
            self._watch()
            await ended
        finally:
            self._listener = None
            self._loop.remove_reader(socket_fd)
            self._loop.remove_reader(events_fd)

    def close(self) -> None:
        self._dealer.close()

    def _read(self) -> None:
        """It calls the listener itself, since waking a task would hold up every message."""
        if self._listener is None or self._listener[1].done():
            return
        (hear, ended), nbytes = self._listener, 0
        try:
            while data := self._dealer.read():
                if not hear(data):
                    break
                if (nbytes := nbytes + len(data)) >= _BYTES_PER_TURN:  # a flood must not keep the loop
                    self._loop.call_soon(self._read)
                    return
        except Exception as error:  # noqa: BLE001 - it is raised where the listener waits
            if not ended.done():
                ended.set_exception(error)
        else:
            if (data or not self._dealer.connected) and not ended.done():  # `hear` may have cancelled the wait
                ended.set_result(None)

    def _watch(self) -> None:
        self._dealer.read_events()
        self._read()


def dial(address: str, key: bytes, timeout_s: float, patience_s: float) -> socket.socket:
    """Blocking. The socket reads as closed once the catalog has gone, or its host is silent for `timeout_s`."""
    dealer = connect(address, key, timeout_s, patience_s)
    try:
        theirs, ours = socket.socketpair()
    except OSError as error:
        dealer.resources.close()
        raise EngineUnavailable(f"cannot connect to {address}: {error}") from error
    dealer.resources.callback(hang_up, ours)
    ours.setblocking(False)
    spawn("tunnel", _carry, ours, dealer)
    return theirs


def connect(address: str, key: bytes, timeout_s: float, patience_s: float) -> Dealer:
    """Blocking. A catalog that dies in the handshake looks like one that rejects the token, but only once."""
    for _ in range(_REJECTIONS_MAX - 1):
        with contextlib.suppress(AuthError):
            return _connect(address, key, timeout_s, patience_s)
        time.sleep(_REJECTED_PAUSE_S)
    return _connect(address, key, timeout_s, patience_s)


def _connect(address: str, key: bytes, timeout_s: float, patience_s: float) -> Dealer:
    with contextlib.ExitStack() as undo:
        try:
            family, host, port = resolve(address)
            dealer = undo.enter_context(_context(os.getpid()).socket(zmq.DEALER))
            tune(dealer, timeout_s)
            dealer.tcp_keepalive, dealer.tcp_maxrt = 1, dealer.heartbeat_timeout
            dealer.tcp_keepalive_idle = dealer.tcp_keepalive_intvl = 2
            dealer.heartbeat_ivl = 0
            dealer.ipv6, dealer.reconnect_ivl, dealer.handshake_ivl = family == socket.AF_INET6, -1, 0
            dealer.curve_publickey, dealer.curve_secretkey = curve_pair(key, b"client")
            dealer.curve_serverkey = curve_pair(key, b"server")[0]
            events = undo.enter_context(dealer.get_monitor_socket(addr=f"inproc://events-{os.urandom(8).hex()}"))
            undo.callback(dealer.disable_monitor)
            dealer.connect(format_tcp(host, port))
            _await_handshake(events, address, patience_s)
        except (OSError, zmq.ZMQError) as error:
            raise EngineUnavailable(
                f"no engine answers at {address} ({error}): start one with `streamq serve --listen {address}`"
            ) from error
        return Dealer(dealer, events, undo.pop_all())


def _await_handshake(events: Socket, address: str, timeout_s: float) -> None:
    deadline = Deadline(timeout_s)
    while events.poll(int(1000 * deadline.left_s)):
        event = recv_monitor_message(events)["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            return
        if event & _REJECTED:
            raise AuthError(f"{address} refused the handshake: the token is wrong, or it is not a streamq catalog")
        if event & _REFUSED:
            raise ConnectionRefusedError("the connection was refused, or there is no route")
    raise TimeoutError(f"no answer within {timeout_s:g} s")


def _carry(pipe: socket.socket, dealer: Dealer) -> None:
    poller, fd, inbound = zmq.Poller(), pipe.fileno(), bytearray()
    for source in (dealer.socket, dealer.events):
        poller.register(source, zmq.POLLIN)
    with contextlib.closing(dealer), contextlib.suppress(OSError, zmq.ZMQError):  # a reset by the user ends it too
        while dealer.connected or inbound:
            poller.register(fd, zmq.POLLIN | (zmq.POLLOUT if inbound else 0))
            ready = dict(poller.poll())
            if dealer.events in ready:
                dealer.read_events()
            while data := dealer.read():
                inbound += data
            with contextlib.suppress(BlockingIOError, BrokenPipeError):  # what the user sent before closing still goes
                del inbound[: pipe.send(inbound, socket.MSG_NOSIGNAL) if inbound else 0]
            if ready.get(fd, 0) & ~zmq.POLLOUT:
                if not (data := pipe.recv(CHUNK_BYTES)):
                    return
                dealer.send(data)
