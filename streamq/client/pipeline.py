"""Puts that their caller does not wait for, one by one."""

from __future__ import annotations

import asyncio
import time
from functools import partial
from typing import Any

import torch

from streamq.client.coalescer import UNIT_BYTES_MAX, UNIT_ROWS_MAX, Coalescer, Write
from streamq.errors import SchemaError, StreamqError, name_some
from streamq.units.values import PLAIN, Encoded, ValueCodec, check_dense

_BYTES_MAX = 4 * UNIT_BYTES_MAX
_WRITES_MAX = 4 * UNIT_ROWS_MAX
_YIELD_EVERY_S = 0.001


class Pipeline:
    def __init__(self, coalescer: Coalescer, codec: ValueCodec) -> None:
        self._coalescer = coalescer
        self._codec = codec
        self._pending: dict[asyncio.Future[Any], None] = {}
        self._nbytes = 0
        self._yielded_at = 0.0
        self._error: BaseException | None = None
        self._failed_keys: list[str] = []

    async def submit(self, write: Write) -> None:
        while self._nbytes > _BYTES_MAX or len(self._pending) >= _WRITES_MAX:
            await asyncio.wait([next(iter(self._pending))])
        nbytes = self._snapshot(write)
        self._nbytes += nbytes
        self._pending[write.future] = None
        write.future.add_done_callback(partial(self._done, write.keys[0], nbytes))
        self._coalescer.add(write, None)
        # A loop of submits never suspends by itself, and nothing is sent or answered until it does.
        if self._coalescer.idle or time.monotonic() - self._yielded_at > _YIELD_EVERY_S:
            await asyncio.sleep(0)
            self._yielded_at = time.monotonic()

    async def flush(self) -> None:
        if self._pending:
            await asyncio.wait(list(self._pending))
        error, keys = self._error, self._failed_keys
        self._error, self._failed_keys = None, []
        if isinstance(error, StreamqError):
            raise type(error)(f"{len(keys)} submitted puts failed ({name_some(keys)}); the first: {error}", keys)
        if error is not None:
            raise error

    def _snapshot(self, write: Write) -> int:
        """Replace the write's values by copies that the caller cannot change. Returns their size."""
        values, nbytes = [], 0
        for name, value in zip(write.names, write.values, strict=True):
            try:
                if isinstance(value, torch.Tensor):
                    check_dense(value)
                    value = (value.detach() if value.requires_grad else value).clone()
                    nbytes += value.nbytes
                elif type(value) not in PLAIN:
                    value = Encoded(self._codec.encode(value))
                    nbytes += len(value.data)
                elif type(value) in (str, bytes):
                    nbytes += len(value)
            except SchemaError as error:
                raise SchemaError(f"cannot put {write.keys[0]!r}: field {name!r}: {error}", write.keys) from None
            values.append(value)
        write.values = tuple(values)
        return nbytes

    def _done(self, key: str, nbytes: int, future: asyncio.Future[Any]) -> None:
        del self._pending[future]
        self._nbytes -= nbytes
        if (error := future.exception()) is not None:
            self._error = self._error or error
            self._failed_keys.append(key)
