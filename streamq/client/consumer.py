"""The asynchronous iterator of batches."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Executor, Future
from types import TracebackType
from typing import Any, TypeVar

import anyio

from streamq.client.batch import Batch
from streamq.client.cursor import Cursor, Steps

T = TypeVar("T")


async def wait_for(future: Future[Any], timeout: float | None) -> None:
    """Return when another thread's future is done, or the time is up."""
    if future.done():
        return
    loop = asyncio.get_running_loop()
    woken: asyncio.Future[None] = loop.create_future()

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    def wake_from_thread(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(wake)

    future.add_done_callback(wake_from_thread)
    timer = None if timeout is None else loop.call_later(timeout, wake)
    try:
        await woken
    finally:
        if timer is not None:
            timer.cancel()


async def outlast(future: Future[Any]) -> None:
    """Wait through any cancellation, for a thread that is using the caller's tensors."""
    with anyio.CancelScope(shield=True):
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await wait_for(future, None)


async def in_thread(threads: Executor, call: Callable[[], T]) -> T:
    """If this is cancelled, it still returns only after the call has."""
    future = threads.submit(call)
    try:
        await wait_for(future, None)
    except asyncio.CancelledError:
        await outlast(future)
        raise
    return future.result()


async def drive(steps: Steps[T]) -> T:
    try:
        while True:
            await wait_for(*next(steps))
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        steps.close()


class BatchStream:
    """Batches, from `consume`. Leaving `async with` cleanly acknowledges the one in hand; an error gives it back."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def __aiter__(self) -> BatchStream:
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
