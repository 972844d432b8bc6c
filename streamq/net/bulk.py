"""The reader's and the writer's end of bulk connections. All but `begin`, `send_at_once` and `poll` may block."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from typing import TypeVar, cast

import msgspec

from streamq.address import format_tcp
from streamq.errors import AuthError, PathError, ProtocolError, SampleLost, StreamqError
from streamq.net import frames as f
from streamq.net.access import SEAL_BYTES
from streamq.net.records import Garbled, Records, pump
from streamq.protocol import messages as p
from streamq.threads import thread_pool

_log = logging.getLogger(__name__)
_TRIES_MAX = 4  # in a row, on connections that each broke with nothing gained
_IDLE_PER_HOLDER_MAX = 32  # fewer than are in use at once, and the rest would each leave a port in TIME_WAIT
_IDLE_MAX = 256
_THREADS_MAX = 32
_AT_ONCE_BYTES_MAX = 8192  # of a grant. The socket of an idle connection takes that much without blocking
_RANGES_PER_PULL_MAX = 1 << 20

T = TypeVar("T")
A = TypeVar("A", bound=p.Message)
Address = tuple[str, int]
Ranges = Sequence[tuple[int, int, memoryview]]


class Unreachable(PathError):
    """Only the catalog can say whether the node is lost, or merely out of this process's reach."""

    node = 0
    counts = True  # as a failed try of the node, unless it answered that a unit is gone

    @classmethod
    def at(cls, holder: p.Holder, address: Address, why: object) -> Unreachable:
        error = cls(f"cannot move data over TCP with node {holder.name!r} at {format_tcp(*address)}: {why}")
        error.node, error.counts = holder.node, not isinstance(why, SampleLost)
        return error


class BulkConnection:
    def __init__(self, address: Address, key: bytes, timeout_s: float, encrypt: bool = True) -> None:
        self.address = address
        self.socket = socket.create_connection(address, timeout_s)
        self.timeout_s = timeout_s
        try:
            f.configure(self.socket, timeout_s, timeout_s)
            self.records = self._authenticate(key, encrypt)
        except BaseException:
            self.socket.close()
            raise

    def send(self, message: p.Message, *payload: memoryview) -> None:
        self._in_time(self.records.send(deque([memoryview(p.frame(message)), *payload])))

    def expect(self, kind: type[A]) -> A:
        while not isinstance(answer := self.poll(kind, 0), kind):
            self._in_time(answer is not None)
        return answer

    def poll(self, kind: type[A] | tuple[type[A], ...], flags: int) -> A | f.Busy | None:
        """None if no whole answer has come."""
        if (frame := self.records.receive_frame(1 << 32, flags)) is None:
            return None
        try:
            answer = f.decode_answer(frame)
        except (msgspec.DecodeError, RecursionError, ValueError) as error:
            raise ProtocolError(f"malformed bulk frame: {error}") from None
        if isinstance(answer, kind) or isinstance(answer, f.Busy):  # noqa: SIM101 - `kind` may be a tuple
            return answer
        if isinstance(answer, f.Damage):
            raise Garbled
        raise answer.error() if isinstance(answer, p.Failure) else ProtocolError("unexpected bulk frame")

    def fill(self, views: deque[memoryview]) -> None:
        self._in_time(self.records.receive(views))

    def _in_time(self, done: bool) -> None:
        if not done:
            raise TimeoutError(f"nothing moved for {self.timeout_s:g} s")

    def _authenticate(self, key: bytes, encrypt: bool) -> Records:
        from streamq.net.handshake import HELLO, OFFER_BYTES, Handshake  # cryptography loads only in a cluster

        def read(nbytes: int) -> bytes:
            self._in_time(pump(self.socket, deque([memoryview(data := bytearray(nbytes))]), False))
            return bytes(data)

        if read(len(HELLO)) != HELLO:
            raise ProtocolError("it does not speak this version of streamq's bulk protocol")
        handshake, theirs = Handshake(b"reader", key, encrypt), read(OFFER_BYTES)
        self._in_time(pump(self.socket, deque([memoryview(handshake.offer + handshake.proof(theirs))]), True))
        return handshake.finish(self.socket, theirs, read(SEAL_BYTES))


@dataclass(eq=False, repr=False)
class OpenGrant:
    """One grant, open at its holder. The units stay in place until it is closed."""

    bulk: BulkPool
    network: p.Network
    holder: p.Holder
    _connection: BulkConnection
    opened: f.Opened
    _open: bool = True

    @classmethod
    def delivered(cls, bulk: BulkPool, network: p.Network, holder: p.Holder, opened: f.Opened) -> OpenGrant:
        """It came with all its bytes, so it has no connection and is closed already."""
        return cls(bulk, network, holder, cast(BulkConnection, None), opened, False)

    def pull(self, ranges: Ranges, *, asked: bool = False) -> None:
        """Fill each view from an offset of an excerpt's unit. What is damaged on the way is fetched again."""
        left, tries = list(ranges), 0
        with self._guard():
            while some := left[:_RANGES_PER_PULL_MAX]:
                views = deque([view for _, _, view in some])
                try:
                    if not asked:
                        self._connection.send(_pull_of(some))
                    asked = False
                    self._connection.expect(f.Ready)
                    self._connection.fill(views)
                    del left[: len(some)]
                except Garbled as error:
                    index, offset, view = left[done := len(some) - len(views)]
                    gained = len(view) - len(views[0])
                    left[: done + 1] = [(index, offset + gained, views[0])]
                    tries = 1 if done or gained else tries + 1
                    if tries == _TRIES_MAX or self.opened.lent is not None:  # a loan ends with its connection
                        raise
                    warn_of_damage(self.holder, error)
                    broken, self._connection = self._connection, self._twin()._connection
                    f.hang_up(broken.socket)

    def pull_beside(self, ranges: Ranges) -> None:
        """`pull` on a connection of its own."""
        with contextlib.closing(self._twin(_pull_of(ranges[:_RANGES_PER_PULL_MAX]))) as other:
            other.pull(ranges, asked=True)

    def close(self, *, confirm: bool = False) -> None:
        """With `confirm`, raise unless the units were in place until now: a read by another path relies on that."""
        if not self._open and not confirm:
            return
        if self._open and self.opened.inline:
            self._open = False
            self.bulk.give_back(self._connection)
            return
        with contextlib.nullcontext() if confirm else contextlib.suppress(Unreachable), self._guard():
            self._connection.send(f.Done(confirm))
            if confirm:
                self._connection.expect(f.Ready)
            self._open = False
            self.bulk.give_back(self._connection)

    def _twin(self, *then: f.Pull) -> OpenGrant:
        """The grant on another connection. This one keeps the units in place, unless it has been cut unnoticed."""
        other = self.bulk.open(self.network, self.holder, *then, inline=False)
        ours, theirs = ([(head.table, head.nbytes, head.kept) for head in x.opened.heads] for x in (self, other))
        if ours != theirs:
            f.hang_up(other._connection.socket)
            raise Unreachable.at(self.holder, self._connection.address, "its units moved in the middle of a read")
        return other

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        if not self._open:
            raise Unreachable.at(self.holder, self._connection.address, "the connection is closed")
        try:
            yield
        except BaseException as error:
            self._open = False
            f.hang_up(self._connection.socket)
            if isinstance(error, OSError | StreamqError) and not isinstance(error, Unreachable):
                raise Unreachable.at(self.holder, self._connection.address, error) from None
            raise


class BulkPool:
    """A pool of connections, for any thread. It keeps a few for each holder, and drops the longest unused."""

    def __init__(self, fabric: str = "") -> None:
        self._fabric = fabric
        self._idle: dict[Address, list[BulkConnection]] = {}
        self._count = 0
        self._lock = threading.Lock()
        self._threads = thread_pool("bulk", _THREADS_MAX)
        self._closed = False

    def open(self, network: p.Network, holder: p.Holder, *then: f.Pull, inline: bool = True) -> OpenGrant:
        """`then` is sent in the same write, and its answer is the next to come."""
        request = f.Open(holder.grant, holder.seal, self._fabric, inline)
        connection, opened = self._ask(network, holder, request, [memoryview(p.frame(x)) for x in then], f.Opened)
        return OpenGrant(self, network, holder, connection, opened)

    def begin(self, network: p.Network, holder: p.Holder) -> BulkConnection | None:
        """Ask for an `Opened` on an idle connection, if there is one that works."""
        if len(holder.grant) > _AT_ONCE_BYTES_MAX:
            return None
        return self.send_at_once(address_of(network, holder), f.Open(holder.grant, holder.seal, self._fabric))

    def send_at_once(self, address: Address, request: p.Message) -> BulkConnection | None:
        """Send a short request on an idle connection, which is then the caller's."""
        if (connection := self._take(address)) is None:
            return None
        try:
            connection.send(request)
        except OSError:
            f.hang_up(connection.socket)
            return None
        return connection

    def push(self, network: p.Network, offset: int, views: Sequence[memoryview]) -> None:
        """Fill space that the catalog's own store has granted."""
        request = f.Push(network.writer, offset, sum(map(len, views)))
        holder = p.Holder(0, network.node, "", network.bulk_port, b"", b"")
        self.give_back(self._ask(network, holder, request, views, f.Ready)[0])

    def each(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Run calls at once, one for each holder. If one raises, the others have still ended."""
        others = [self._threads.submit(call) for call in calls[1:]]
        try:
            return [*(call() for call in calls[:1]), *(future.result() for future in others)]
        finally:
            wait(others)

    def give_back(self, connection: BulkConnection) -> None:
        with self._lock:
            self._idle[connection.address] = idle = [*self._idle.pop(connection.address, ()), connection]
            self._count += 1
            if len(idle) > _IDLE_PER_HOLDER_MAX or self._closed:
                self._pop(connection.address, 0).socket.close()
            elif self._count > _IDLE_MAX:
                self._pop(next(iter(self._idle)), 0).socket.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._pop(next(iter(self._idle)), 0).socket.close()
        self._threads.shutdown()

    def _take(self, address: Address) -> BulkConnection | None:
        with self._lock:
            return self._pop(address, -1) if address in self._idle else None

    def _pop(self, address: Address, index: int) -> BulkConnection:
        connection = self._idle[address].pop(index)
        self._count -= 1
        if not self._idle[address]:
            del self._idle[address]
        return connection

    def _ask(
        self, network: p.Network, holder: p.Holder, request: p.Message, payload: Sequence[memoryview], kind: type[A]
    ) -> tuple[BulkConnection, A]:
        """A connection from the pool may have been closed while it lay there, and any may be damaged: try another."""
        address, tries = address_of(network, holder), 0
        while True:
            connection = pooled = self._take(address)
            try:
                connection = connection or BulkConnection(address, network.key, network.timeout_s, network.encrypt)
                connection.send(request, *payload)
                return connection, connection.expect(kind)
            except BaseException as error:
                if connection is not None:
                    f.hang_up(connection.socket)
                if not isinstance(error, OSError | StreamqError):
                    raise
                broke = isinstance(error, ConnectionError if connection else AuthError | ProtocolError)
                if not broke or (tries := tries + (pooled is None)) == _TRIES_MAX:
                    raise Unreachable.at(holder, address, error) from None
                if isinstance(error, Garbled):
                    warn_of_damage(holder, error)
                if isinstance(request, f.Open) and tries:
                    request.inline = False


def address_of(network: p.Network, holder: p.Holder) -> Address:
    return holder.host or network.catalog_host, holder.port


def _pull_of(ranges: Ranges) -> f.Pull:
    return f.Pull([(index, offset, len(view)) for index, offset, view in ranges])


def warn_of_damage(holder: p.Holder, error: Garbled) -> None:
    _log.warning("streamq: trying node %r again, as %s", holder.name, str(error))
