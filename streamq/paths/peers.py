"""What the card-to-card paths share: connections to producers' pools, made on first use, bounded, and dropped."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from streamq.paths.driver import Copy, Pool
from streamq.paths.lanes import Range

IDLE_MAX = 16
_IDLE_S = 60.0
_SWEEP_S = 0.5

C = TypeVar("C")


def pool_name() -> str:
    """Unique on the host, and says which process to watch."""
    return f"{os.stat('/proc/self/ns/pid').st_ino}-{os.getpid()}-{time.monotonic_ns()}"


def owner_is_alive(pool: str) -> bool | None:
    """None if it is in another PID namespace. A dying process gives up its address space before its cards."""
    namespace, pid, _ = pool.split("-")
    if int(namespace) != os.stat("/proc/self/ns/pid").st_ino:
        return None
    try:
        return not Path(f"/proc/{int(pid)}/statm").read_bytes().startswith(b"0 ")
    except (FileNotFoundError, ProcessLookupError):
        return False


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
        self._closed = threading.Event()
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
            self._close(connection)
            raise
        with self._lock:
            self._idle.append(_Idle(pool, card, connection, time.monotonic()))
            if self._sweeper is None:
                self._sweeper = threading.Thread(target=self._keep_sweeping, name="streamq-peers", daemon=True)
                self._sweeper.start()
        if len(self._idle) > IDLE_MAX or self._closed.is_set():
            self._sweep()

    def close(self) -> None:
        self._closed.set()
        if self._sweeper is not None:
            self._sweeper.join()
        self._sweep()

    def _keep_sweeping(self) -> None:
        while not self._closed.wait(_SWEEP_S):
            self._sweep()

    def _sweep(self) -> None:
        with self._lock:
            before, recent = self._idle, [] if self._closed.is_set() else self._idle[-IDLE_MAX:]
            fresh = [idle for idle in recent if time.monotonic() - idle.since < _IDLE_S]
            self._idle = kept = [idle for idle in fresh if owner_is_alive(idle.pool) is not False]
            dropped = [idle for idle in before if all(idle is not other for other in kept)]
        for idle in dropped:
            self._close(idle.connection)  # type: ignore[arg-type]
