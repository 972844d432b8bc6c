"""The `pace` block that a write is made in, which tells the engine whose sample it is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from streamq.client.connection.stream_channel import StreamChannel


class Permit:
    def __init__(self, channel: StreamChannel, stream: str) -> None:
        self.channel = channel
        self.stream = stream
        self.id: int | None = None  # from when it is granted, until its block ends cleanly
        self._outer: Permit | None = None
        self._void = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """To the writes of this thread or task, and of the tasks that it starts."""
        self._outer = _innermost.get()
        _innermost.set(self)
        try:
            yield
        finally:
            if _innermost.get() is self:
                _innermost.set(self._outer)
            else:  # a generator is closed out of turn or in another thread, whose own permit must stay
                self._void = True


_innermost: ContextVar[Permit | None] = ContextVar("streamq_permit", default=None)


def current_permit(channel: StreamChannel, stream: str) -> int | None:
    permit = _innermost.get()
    while permit is not None and (permit._void or permit.channel is not channel or permit.stream != stream):
        permit = permit._outer
    return None if permit is None else permit.id
