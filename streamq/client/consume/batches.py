"""The asynchronous iterator of batches."""

from __future__ import annotations

from types import TracebackType
from typing import TypeVar

import anyio

from streamq.client.batch.batch import Batch
from streamq.client.connection.waiting import wait_for
from streamq.client.consume.cursor import Cursor, Steps

T = TypeVar("T")


async def drive(steps: Steps[T]) -> T:
    try:
        while True:
            await wait_for(*next(steps))
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        steps.close()


class BatchStream:
    """Batches, from `consume`. Leaving `async with` cleanly acknowledges the one in hand; an error gives it back.

    It also goes back if an `async for` loop is left before the batch was looked at.
    """

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def __aiter__(self) -> BatchStream:
        self._cursor.in_loop = True
        return self

    async def __anext__(self) -> Batch:
        taken = await drive(self._cursor.next())
        if taken is None:
            raise StopAsyncIteration
        return Batch(*taken, keep_alive=self if self._cursor.manual else None)

    async def __aenter__(self) -> BatchStream:
        try:
            await drive(self._cursor.open())
        except BaseException:
            self._cursor.abandon()
            raise
        return self

    async def __aexit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with anyio.CancelScope(shield=True):
            await drive(self._cursor.close(acknowledge=kind is None, failed=kind is not None))

    async def aclose(self) -> None:
        """Give back every batch that is not acknowledged, and stop."""
        with anyio.CancelScope(shield=True):
            await drive(self._cursor.close(acknowledge=False))

    def __del__(self) -> None:
        self._cursor.abandon()
