"""Landing is written as generators, so that one thread keeps several transfers in flight with no event loop.

A step yields what it waits for: futures, and seconds after which to poll a card again. It may be resumed early.
Closing a generator cancels it, and returns once nothing that it began can touch the target any more.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import select
import socket
import time
import weakref
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from streamq.threads import spawn

T = TypeVar("T")
Waits = Sequence[Future[Any] | float]
Steps = Generator[Waits, None, T]


def _sorted(waits: Waits) -> tuple[list[Future[Any]], float | None]:
    futures = [wait for wait in waits if isinstance(wait, Future)]
    return futures, min([wait for wait in waits if not isinstance(wait, Future)], default=None)


def pause(waits: Waits, *more: Future[Any] | float) -> None:
    futures, pause_s = _sorted([*waits, *more])
    if futures:
        concurrent.futures.wait(futures, pause_s, "FIRST_COMPLETED")
    else:
        time.sleep(pause_s or 0)


def finish(steps: Steps[T], *stops: Future[None]) -> T:
    """Blocking. Once one of `stops` is done, it cancels the steps and raises `CancelledError`."""
    try:
        while not any(map(Future.done, stops)):
            waits = next(steps)
            pause(waits, *(stops if Future in map(type, waits) else ()))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        steps.close()
    raise concurrent.futures.CancelledError


def together(parts: Sequence[Steps[T]]) -> Steps[list[T]]:
    """The first to raise cancels the others."""
    results: dict[int, T] = {}
    with contextlib.ExitStack() as cancelling:
        for part in parts:
            cancelling.callback(part.close)
        while True:
            waits: list[Future[Any] | float] = []
            for index, part in enumerate(parts):
                try:
                    waits += () if index in results else next(part)
                except StopIteration as end:
                    results[index] = end.value
            if not waits:
                return [results[index] for index in range(len(parts))]
            yield waits


def outcome(future: Future[T], cancel: Callable[[], object]) -> Steps[T]:
    try:
        while not future.done():
            yield (future,)
    finally:
        if not future.done():
            cancel()
            with contextlib.suppress(concurrent.futures.CancelledError):
                future.exception()
    return future.result()


class Sleeper:
    """Sleeps through some steps' waits, but wakes for a socket."""

    def __init__(self, watched: socket.socket) -> None:
        self._watched = watched.fileno()
        self._poller = select.poll()
        self._poller.register(watched, select.POLLIN)
        self._bell: tuple[socket.socket, socket.socket] | None = None
        self._ringers: weakref.WeakSet[Future[Any]] = weakref.WeakSet()

    def sleep(self, waits: Waits, most_s: float) -> bool:
        """Whether the socket has something to read."""
        futures, pause_s = _sorted([*waits, most_s])
        assert pause_s is not None
        for future in futures:
            if self._bell is None:
                self._bell = socket.socketpair()
                self._poller.register(self._bell[0], select.POLLIN)
            if future not in self._ringers:
                self._ringers.add(future)
                future.add_done_callback(self._ring)
        if pause_s < 0.001:  # finer than `poll` can time
            time.sleep(pause_s)
        ready = dict(self._poller.poll(int(1000 * pause_s)))
        if self._bell is not None and self._bell[0].fileno() in ready:
            self._bell[0].recv(4096)
        return self._watched in ready

    def close(self) -> None:
        for end in self._bell or ():
            end.close()

    def _ring(self, _: object) -> None:
        assert self._bell is not None
        with contextlib.suppress(OSError):  # it has been closed
            self._bell[1].send(b"\0", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)


class DriverLoop:
    """The one event loop on which a client's async drivers run, in a thread of its own."""

    def __init__(self) -> None:
        self._loop = loop = asyncio.new_event_loop()
        self._closing: asyncio.Future[None] = loop.create_future()
        self._thread = spawn("drivers", self._serve)

    def run(self, call: Callable[[], Awaitable[T]]) -> Steps[T]:
        future: Future[T] = Future()  # done only when the task is, which `run_coroutine_threadsafe`'s is not
        tasks: list[asyncio.Task[T]] = []

        async def move() -> T:
            try:
                return await call()
            except (SystemExit, KeyboardInterrupt) as error:  # they would stop the loop, with the other moves on it
                raise RuntimeError(f"it raised {error!r}") from error

        def start() -> None:
            tasks.append(self._loop.create_task(move()))
            tasks[0].add_done_callback(report)

        def report(task: asyncio.Task[T]) -> None:
            error = RuntimeError("it was cancelled") if task.cancelled() else task.exception()
            future.set_result(task.result()) if error is None else future.set_exception(error)

        self._loop.call_soon_threadsafe(start)
        return (yield from outcome(future, lambda: self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set_result, None)
        self._thread.join()

    def _serve(self) -> None:
        with contextlib.closing(self._loop) as loop:
            loop.run_until_complete(self._closing)
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks))
            loop.run_until_complete(loop.shutdown_default_executor())
