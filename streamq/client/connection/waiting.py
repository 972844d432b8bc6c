"""How long the client waits, and how an event loop waits for work that another thread is doing."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

import anyio

ANSWER_PATIENCE_S = 2.0  # for a question that a live engine answers at once
COMPLAIN_AFTER_S = 120.0  # a wait with no timeout is logged after this long, and then ever less often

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
