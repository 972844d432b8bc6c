"""Puts that their caller does not wait for, one by one."""

from __future__ import annotations

import asyncio
import time
from functools import partial
from typing import Any

from streamq.client.write.coalescer import UNIT_BYTES_MAX, UNIT_ROWS_MAX, Coalescer, Write
from streamq.errors import StreamqError, name_some

_BYTES_MAX = 4 * UNIT_BYTES_MAX
_WRITES_MAX = 4 * UNIT_ROWS_MAX
_YIELD_EVERY_S = 0.001


class Submitter:
    def __init__(self, coalescer: Coalescer) -> None:
        self._coalescer = coalescer
        self._pending: dict[asyncio.Future[Any], None] = {}
        self._nbytes = 0
        self._yielded_at = 0.0
        self._error: BaseException | None = None
        self._failed_keys: list[str] = []

    async def submit(self, write: Write, nbytes: int) -> None:
        while self._nbytes > _BYTES_MAX or len(self._pending) >= _WRITES_MAX:
            await asyncio.wait([next(iter(self._pending))])
        self._nbytes += nbytes
        self._pending[write.future] = None
        write.future.add_done_callback(partial(self._done, write.keys[0], nbytes))
        self._coalescer.add(write)
        # A loop of submits never suspends by itself, and nothing is sent or answered until it does.
        if self._coalescer.idle or time.monotonic() - self._yielded_at > _YIELD_EVERY_S:
            await asyncio.sleep(0)
            self._yielded_at = time.monotonic()

    async def wait(self, timeout: float | None) -> None:
        if self._pending:
            await asyncio.wait(list(self._pending), timeout=timeout)

    async def flush(self) -> None:
        await self.wait(None)
        error, keys = self._error, self._failed_keys
        self._error, self._failed_keys = None, []
        if isinstance(error, StreamqError):
            raise type(error)(f"{len(keys)} submitted puts failed ({name_some(keys)}); the first: {error}", keys)
        if error is not None:
            raise error

    def _done(self, key: str, nbytes: int, future: asyncio.Future[Any]) -> None:
        del self._pending[future]
        self._nbytes -= nbytes
        if (error := future.exception()) is not None:
            self._error = self._error or error
            self._failed_keys.append(key)
