"""A client's socket to the engine. It belongs to no thread and no event loop."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from streamq.address import is_tcp, peer_uid, socket_name, split_tcp
from streamq.deadlines import Uptime
from streamq.errors import AuthError, EngineUnavailable, ProtocolError, UsageError
from streamq.protocol import messages as p
from streamq.threads import spawn

if TYPE_CHECKING:
    from streamq.client.connection.arena import ArenaMapping

TICK_S = 0.5
_RECONNECT_S = 0.05
_ATTEMPT_S_MAX = 2.0
_PING = p.Ping(1 << 62)
_READ_BYTES = 1 << 16
_links: weakref.WeakSet[Link] = weakref.WeakSet()


def forked_error() -> UsageError:
    return UsageError("this client belongs to the parent process: connect again after a fork")


class Endpoint(NamedTuple):
    address: str
    timeout_s: float  # of silence from an engine that has been asked something
    key: bytes | None = None
    local: str | None = None  # the node on this host, to go through in place of a TCP address
    maps_arena: bool = True  # False for a link that only asks questions, which then needs no torch

    def __repr__(self) -> str:
        return f"Endpoint({self.address!r})"  # the key stays out of logs


class Disconnected(EngineUnavailable):
    """The engine closed the connection, by exiting; or, in a cluster, the way to the catalog is cut."""


class Silent(EngineUnavailable):
    """The engine is paused or starved, or the way to it is cut."""


class Link:
    """It stays open until its owner has closed it and every `Hold` has ended."""

    def __init__(self, endpoint: Endpoint, patience_s: float | None = None) -> None:
        """Connects, blocking."""
        patience_s = patience_s or endpoint.timeout_s
        self.endpoint = endpoint
        self.attached = endpoint.local is not None or not is_tcp(endpoint.address)  # to a node's memory
        self.socket = socket.socket(socket.AF_UNIX) if self.attached else _dial(endpoint, patience_s)
        self.forked = False
        self._deframer = p.notice_deframer()
        self._outbox: deque[bytes | None] = deque()  # None closes the socket
        self._sending = threading.Lock()
        self.holds: set[int | None] = {None}  # the id of each `Hold`, and None for the owner
        self._silent_s = 0.0
        self._arena: ArenaMapping | None = None
        _links.add(self)
        try:
            self._handshake(patience_s)
        except BaseException:
            self.socket.close()
            raise

    def send(self, *messages: p.Message) -> None:
        """Never blocks, and is safe in a finalizer. A dead engine shows in `receive`."""
        self._outbox.append(b"".join(map(p.frame, messages)))
        self._flush()

    def receive(self) -> list[p.Notice]:
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        if not data:
            raise Disconnected(f"the engine at {self.endpoint.address} has stopped, or cannot be reached")
        self._silent_s = 0.0
        notices = list(self._deframer.feed(data))
        for notice in notices:
            if type(notice) is p.Failure and notice.id == 0:
                raise notice.error()
        return notices

    def poll(self, *, waiting: bool = True) -> bool:
        """Blocking, for `TICK_S` at most. Whether there is something to receive. Silence counts while `waiting`."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        if not (ready := bool(poller.poll(1000 * TICK_S))) and waiting:
            self.tick()
        return ready

    def ask(self, request: p.Call) -> Any:
        """Blocking, on a link that is used for nothing else. The request needs an id."""
        self.send(request)
        while True:
            for notice in self.receive() if self.poll() else ():
                if isinstance(notice, p.Failure):
                    raise notice.error()
                if isinstance(notice, p.Reply) and notice.id == request.id:
                    return notice.value

    def tick(self) -> None:
        """Call every `TICK_S` while waiting. Ticks are counted, not clocked, so a pause of this process is no fault."""
        self._silent_s += TICK_S
        if self._silent_s > self.endpoint.timeout_s + TICK_S:
            raise Silent(
                f"the engine at {self.endpoint.address} has not answered for engine_timeout="
                f"{self.endpoint.timeout_s:g} s: it may be stopped or starved of CPU"
            )
        if self._silent_s == TICK_S:
            self.send(_PING)

    @property
    def arena(self) -> ArenaMapping:
        """A closed link lets go of it, or it would keep a stopped engine's memory alive."""
        if (arena := self._arena) is None:
            raise EngineUnavailable(f"the connection to {self.endpoint.address} is closed")
        return arena

    @property
    def is_open(self) -> bool:
        return None in self.holds

    def close(self) -> None:
        self.let_go(None)

    def let_go(self, token: int | None) -> None:
        self.holds.discard(token)
        if not self.holds:
            self._outbox.append(None)
            self._flush()

    def _flush(self) -> None:
        # Whoever holds the lock sends for everyone, so a finalizer that interrupts a send cannot deadlock on it.
        while self._outbox and self._sending.acquire(blocking=False):
            rest = b""
            try:
                data = self._outbox.popleft() if self._outbox else b""
                if data is None:
                    self.socket.close()
                    self._arena = None
                else:
                    rest = data[self._send_some(data) :]
            finally:
                if not rest:
                    self._sending.release()
            if rest:
                spawn("send", self._drain, memoryview(rest))

    def _send_some(self, data: bytes | memoryview) -> int:
        try:
            return self.socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)

    def _drain(self, rest: memoryview) -> None:
        """Finish a message that is larger than the socket's buffer. Called with the lock held."""
        poller = select.poll()
        poller.register(self.socket, select.POLLOUT)
        while rest:
            poller.poll()
            rest = rest[self._send_some(rest) :]
        self._sending.release()
        self._flush()

    def _handshake(self, patience_s: float) -> None:
        address, sock = self.endpoint.address, self.socket
        sock.settimeout(patience_s)
        with contextlib.ExitStack() as descriptors:
            try:
                if self.attached:
                    sock.connect(socket_name(self.endpoint.local or address))
                if peer_uid(sock) != os.geteuid():
                    raise AuthError(f"the engine at {address} belongs to user {peer_uid(sock)}: connect as that user")
                sock.sendall(p.greeting())
                greeting = sock.recv(p.GREETING.size)
                if len(greeting) < p.GREETING.size:
                    raise ConnectionResetError("it hung up")
                p.check_greeting(greeting, f"engine at {address}")
                data, fds, _, _ = socket.recv_fds(sock, _READ_BYTES, 1)
                for fd in fds:
                    descriptors.callback(os.close, fd)
                if not data:
                    raise ConnectionResetError("it hung up")
            except PermissionError as error:
                raise AuthError(f"the engine at {address} belongs to another user: connect as that user") from error
            except OSError as error:
                raise EngineUnavailable(
                    f"no engine answers at {address} ({error}): start one with streamq.start() or `streamq serve`"
                ) from error
            welcome = next(self._deframer.feed(data), None)
            if isinstance(welcome, p.Failure):
                raise welcome.error()
            if not isinstance(welcome, p.Welcome) or (self.attached and not fds):
                raise ProtocolError(f"the engine at {address} sent no shared memory: is this process out of files?")
            self.welcome = welcome
            if self.attached and self.endpoint.maps_arena:
                from streamq.client.connection.arena import mapping_of

                self._arena = mapping_of(welcome, fds[0])
            elif not self.attached and welcome.network is not None:
                welcome.network.catalog_host = split_tcp(address)[0]
        sock.setblocking(False)


def _dial(endpoint: Endpoint, patience_s: float) -> socket.socket:
    from streamq.net.tunnel import dial  # ZeroMQ loads only for those who use it

    split_tcp(endpoint.address)
    if endpoint.key is None:
        raise AuthError(f"the engine at {endpoint.address} needs its token: give token=, or set STREAMQ_TOKEN")
    return dial(endpoint.address, endpoint.key, endpoint.timeout_s, patience_s)


def reconnect(endpoint: Endpoint, give_up: Callable[[], bool]) -> Link:
    """Blocking. Wait for a restarted engine, or for a cut to heal. A pause of this process is not counted."""
    until = (uptime := Uptime(_ATTEMPT_S_MAX)).now() + endpoint.timeout_s
    while (left_s := until - uptime.now()) > 0 and not give_up():
        try:
            return Link(endpoint, min(left_s, _ATTEMPT_S_MAX))
        except (EngineUnavailable, AuthError):  # another process may have the address for a moment
            time.sleep(_RECONNECT_S)
    raise EngineUnavailable(
        f"the engine at {endpoint.address} has stopped or is cut off, and was not back within "
        f"engine_timeout={endpoint.timeout_s:g} s"
    )


def ask_once(endpoint: Endpoint, request: p.Call) -> Any:
    with contextlib.closing(Link(endpoint)) as link:
        return link.ask(request)


class Hold:
    """Until it ends, its link stays open, so the engine keeps what the link has pinned. Then `farewell` is sent."""

    def __init__(self, link: Link, farewell: p.Message | None) -> None:
        self.link = link
        self.farewell = farewell
        link.holds.add(id(self))

    def until_collected(self, holder: object) -> None:
        """Last as long as `holder` does. The finalizer is there only to keep a reference to this hold."""
        weakref.finalize(holder, id, self).atexit = False

    def end(self) -> None:
        farewell, self.farewell = self.farewell, None
        if farewell is not None:
            self.link.send(farewell)
        self.link.let_go(id(self))

    __del__ = end


def _disown_links() -> None:
    """A forked child must not keep its parent's leases alive, nor speak in its name."""
    for link in list(_links):
        link.forked = True
        link.socket.close()
        link._arena = None


os.register_at_fork(after_in_child=_disown_links)
