"""Carries a control connection to the catalog over ZeroMQ's CURVE, and hands its user one end of a socket pair.

ZeroMQ's own thread answers heartbeats, so a process whose GIL is busy does not look dead.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from functools import cache
from typing import NamedTuple, cast

import zmq
from zmq.utils.monitor import recv_monitor_message

from streamq.address import format_tcp, resolve
from streamq.errors import AuthError, EngineUnavailable
from streamq.net.access import curve_pair
from streamq.net.frames import hang_up

CHUNK_BYTES = 1 << 18
LINGER_MS = 2000
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)  # plain integers are quicker than pyzmq's enums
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


class Dealer(NamedTuple):
    socket: Socket
    events: Socket
    resources: contextlib.ExitStack


def dial(address: str, key: bytes, timeout_s: float, patience_s: float) -> socket.socket:
    """Blocking. The socket reads as closed once the catalog has gone, or has been silent for `timeout_s`."""
    dealer, events, resources = connect(address, key, timeout_s, patience_s)
    with resources:
        try:
            theirs, ours = socket.socketpair()
        except OSError as error:
            raise EngineUnavailable(f"cannot connect to {address}: {error}") from error
        resources.callback(hang_up, ours)
        ours.setblocking(False)
        arguments = (ours, dealer, events, resources.pop_all())
    threading.Thread(target=_carry, args=arguments, name="streamq-tunnel", daemon=True).start()
    return theirs


def connect(address: str, key: bytes, timeout_s: float, patience_s: float) -> Dealer:
    """Blocking."""
    with contextlib.ExitStack() as undo:
        try:
            family, host, port = resolve(address)
            dealer = undo.enter_context(_context(os.getpid()).socket(zmq.DEALER))
            tune(dealer, timeout_s)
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
    deadline = time.monotonic() + timeout_s
    while events.poll(int(1000 * max(deadline - time.monotonic(), 0))):
        event = recv_monitor_message(events)["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            return
        if event & _REJECTED:
            raise AuthError(f"{address} refused the handshake: the token is wrong, or it is not a streamq catalog")
        if event & _REFUSED:
            raise ConnectionRefusedError("the connection was refused, or there is no route")
    raise TimeoutError(f"no answer within {timeout_s:g} s")


def _carry(pipe: socket.socket, dealer: Socket, events: Socket, resources: contextlib.ExitStack) -> None:
    """An empty message is the catalog's probe, or our goodbye. One of two parts is the catalog hanging up."""
    poller, fd, inbound, connected = zmq.Poller(), pipe.fileno(), bytearray(), True
    for source in (dealer, events):
        poller.register(source, zmq.POLLIN)
    with resources, contextlib.suppress(OSError, zmq.ZMQError):
        while connected or inbound:
            poller.register(fd, zmq.POLLIN | (zmq.POLLOUT if inbound else 0))
            ready = dict(poller.poll())
            if events in ready and recv_monitor_message(events)["event"] == zmq.EVENT_DISCONNECTED:
                connected = False
            with contextlib.suppress(zmq.Again):
                while dealer in ready or not connected:
                    inbound += (data := dealer.recv(zmq.NOBLOCK))
                    connected = connected and bool(data or not dealer.rcvmore)
            with contextlib.suppress(BlockingIOError, BrokenPipeError):  # what it sent before closing still goes
                del inbound[: pipe.send(inbound, socket.MSG_NOSIGNAL) if inbound else 0]
            if ready.get(fd, 0) & ~zmq.POLLOUT:
                data = b""
                with contextlib.suppress(ConnectionResetError):
                    data = pipe.recv(CHUNK_BYTES)
                if connected:
                    dealer.send(data, zmq.NOBLOCK)
                if not data:
                    dealer.linger = LINGER_MS
                    return
