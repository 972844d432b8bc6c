"""How long the client waits, and how an event loop waits for work that another thread is doing."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

import anyio

from streamq import threads
from streamq.errors import UsageError

ANSWER_PATIENCE_S = 2.0  # for a question that a live engine answers at once
COMPLAIN_AFTER_S = 120.0  # a wait with no timeout is logged after this long, and then ever less often
_FINALIZER_PATIENCE_S = 30.0
PREFETCHER = "prefetcher"  # the role of each consumer's thread

T = TypeVar("T")

_finalizers: set[int] = set()  # the threads that are inside `finalizing`


@contextlib.contextmanager
def finalizing() -> Iterator[None]:
    """Around a finalizer that closes something. A generator that is being closed needs none."""
    _finalizers.add(threading.get_ident())
    try:
        yield
    finally:
        _finalizers.discard(threading.get_ident())


def _in_finalizer() -> bool:
    return sys.exc_info()[0] is GeneratorExit or threading.get_ident() in _finalizers


def may_block(on: threading.Thread | None = None) -> bool:
    """Whether this thread can wait for streamq's threads, or for the one given.

    The garbage collector runs the user's `with` and `finally` blocks in any thread, streamq's own included, and again
    as the interpreter exits, when no other thread runs any more.
    """
    if sys.is_finalizing() or threading.current_thread() is on or threads.current.role == PREFETCHER:
        return False
    return not (_in_finalizer() and threads.current.role)


def closing_patience(on: threading.Thread | None = None) -> float | None:
    """How long to wait for something to close. After that, it goes on closing in the background.

    A finalizer may run while its thread holds any lock at all, so that wait has a limit.
    """
    if not may_block(on):
        return 0
    return _FINALIZER_PATIENCE_S if _in_finalizer() else None


def cannot_block() -> UsageError:
    return UsageError(
        "a blocking call cannot wait for its result in streamq's own thread, or while the interpreter exits: "
        "make it outside finalizers and log handlers"
    )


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


async def in_thread(executor: Executor, call: Callable[[], T], hurry: Callable[[], None] = lambda: None) -> T:
    """If this is cancelled, it calls `hurry`, and still returns only after the call has."""
    future = executor.submit(call)
    try:
        await wait_for(future, None)
    except asyncio.CancelledError:
        hurry()
        await outlast(future)
        raise
    return future.result()
