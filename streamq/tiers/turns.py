"""Lets large reads take turns at the disk.

A disk shares its rate among the reads in flight, so several large ones all end together, and it then stands idle while
they are checked and used. In turns, the one that is needed first ends first, and is checked during the next.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator


class Turns:
    """For worker threads, in the order of their arrival. A read larger than `bytes_max` goes alone."""

    def __init__(self, bytes_max: int) -> None:
        self._bytes_max = bytes_max
        self._in_flight_bytes = 0
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def take(self, nbytes: int) -> Iterator[None]:
        nbytes, ticket = min(nbytes, self._bytes_max), object()
        with self._changed:
            self._queue.append(ticket)
            while self._queue[0] is not ticket or self._in_flight_bytes + nbytes > self._bytes_max:
                self._changed.wait()
            self._queue.popleft()
            self._in_flight_bytes += nbytes
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._in_flight_bytes -= nbytes
                self._changed.notify_all()
