"""Standard output and error that never make the engine wait, even when they are pipes that nobody reads."""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import queue
import select
import sys
from typing import Any

from streamq.threads import spawn

_BACKLOG_LINES_MAX = 4096
_EXIT_PATIENCE_S = 0.5


def never_block_on_output() -> None:
    """This replaces the streams and not only the log's handler, since warnings and tracebacks use them too."""
    for name in ("stdout", "stderr"):
        if (old := getattr(sys, name)) is not None:
            setattr(sys, name, io.TextIOWrapper(_Outlet(old.fileno()), old.encoding, "backslashreplace", None, True))


class _Outlet(io.RawIOBase):
    """A thread does the writing. Making the descriptor non-blocking would change it for all who share it."""

    name = "<output>"

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = spawn("output", self._drain)
        atexit.register(self._finish)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def write(self, data: Any) -> int:
        if self._lines.qsize() < _BACKLOG_LINES_MAX:
            self._lines.put(bytes(data))
        else:
            self._dropped += 1
        return len(data)

    def _drain(self) -> None:
        told = 0
        while (line := self._lines.get()) is not None:
            self._send(line)
            if self._lines.empty() and (count := self._dropped - told):
                told += count
                self._send(b"streamq: %d lines were left out, since this output was not being read\n" % count)

    def _send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # the reader has gone, or the disk is full
            while data:
                try:
                    data = data[os.write(self._fd, data) :]
                except BlockingIOError:
                    select.select([], [self._fd], [])

    def _finish(self) -> None:
        self._lines.put(None)
        self._thread.join(_EXIT_PATIENCE_S)
