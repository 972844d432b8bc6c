"""What the card-to-card paths share: connections to producers' pools, made on first use, bounded, and dropped."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from streamq.errors import PathError
from streamq.paths.driver import Copy, Pool
from streamq.paths.lanes import Range
from streamq.threads import spawn
from streamq.tiers.pages import memory_file

IDLE_MAX = 16
_IDLE_S = 60.0
_SWEEP_S = 0.5
_CLOSING_S = 30.0

C = TypeVar("C")


class OwnerGone(PathError):
    """The pool was closed, or its process died. That is no path's fault, and no other can do better."""


class Beacon:
    """Names a pool uniquely on the host. From the name, any process can tell whether the pool still exists."""

    def __init__(self) -> None:
        self._fd = memory_file("streamq-pool")
        parts = _pid_namespace(), os.getpid(), self._fd, os.fstat(self._fd).st_ino, time.monotonic_ns()
        self.name = "-".join(map(str, parts))

    def close(self) -> None:
        """Call this before the pool's memory is freed."""
        os.close(self._fd)


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def owner_is_alive(pool: str) -> bool | None:
    """Whether the pool exists, or None if its owner is in another PID namespace."""
    namespace, pid, fd, inode, _ = map(int, pool.split("-"))
    if namespace != _pid_namespace():
        return None
    try:
        with contextlib.suppress(PermissionError):
            if os.stat(f"/proc/{pid}/fd/{fd}").st_ino != inode:
                return False
        # A dying process gives up its address space before its cards.
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as sizes:
            return sizes.read(2) != b"0 "
    except (FileNotFoundError, ProcessLookupError):
        return False


def check_owners(copies: Sequence[Copy]) -> None:
    if any(owner_is_alive(pool) is False for pool in {source.pool.id for source, *_ in copies if source.pool}):
        raise OwnerGone("a producer has gone, so what is copied from its HBM cannot be trusted")


def by_pool(copies: Sequence[Copy]) -> list[tuple[Pool, list[Range]]]:
    found: dict[str, tuple[Pool, list[Range]]] = {}
    for source, offset, at, nbytes in copies:
        assert source.pool is not None
        found.setdefault(source.pool.id, (source.pool, []))[1].append((offset, at, nbytes))
    return list(found.values())


class _Idle(NamedTuple):
    pool: str
    card: object
    connection: object
    since: float


class Peers(Generic[C]):
    """A connection serves one move at a time, so concurrent moves from one pool spread over several."""

    def __init__(self, close: Callable[[C], None]) -> None:
        self._close = close
        self._idle: list[_Idle] = []
        self._lock = threading.Lock()
        self._dropped: list[Any] = []
        self._closed = False
        self._news = threading.Event()
        self._sweeper: threading.Thread | None = None

    def __len__(self) -> int:
        return len(self._idle)

    @contextlib.contextmanager
    def use(self, pool: str, card: object, connect: Callable[[], C]) -> Iterator[C]:
        """A connection whose move fails is closed."""
        with self._lock:
            found = next((idle for idle in reversed(self._idle) if idle[:2] == (pool, card)), None)
            self._idle = [idle for idle in self._idle if idle is not found]
        connection: C = connect() if found is None else found.connection  # type: ignore[assignment]
        try:
            yield connection
        except BaseException:
            self._put_down(None, connection)
            raise
        self._put_down(_Idle(pool, card, connection, time.monotonic()), connection)

    def close(self) -> None:
        self._closed = True
        self._news.set()
        if (sweeper := self._sweeper) is not None:
            sweeper.join(_CLOSING_S)  # on a card that hangs, it never ends

    def _put_down(self, idle: _Idle | None, connection: C) -> None:
        """Only the sweeper closes connections: closing a mapping waits for all the work on its card."""
        with self._lock:
            self._dropped.append(connection) if idle is None else self._idle.append(idle)
            self._dropped += [surplus.connection for surplus in self._idle[:-IDLE_MAX]]
            del self._idle[:-IDLE_MAX]
            if self._sweeper is None:
                self._sweeper = spawn("peers", self._keep_sweeping)
            if self._dropped:
                self._news.set()

    def _keep_sweeping(self) -> None:
        while True:
            self._news.wait(0 if self._closed else _SWEEP_S)
            self._news.clear()
            with self._lock:
                closed, before, dropped, self._dropped = self._closed, self._idle, self._dropped, []
                fresh = [idle for idle in before if not closed and time.monotonic() - idle.since < _IDLE_S]
                self._idle = kept = [idle for idle in fresh if owner_is_alive(idle.pool) is not False]
                dropped += [idle.connection for idle in before if all(idle is not other for other in kept)]
            while dropped:
                self._close(dropped.pop())
            with self._lock:
                if closed and not self._idle and not self._dropped:
                    self._sweeper = None
                    return
