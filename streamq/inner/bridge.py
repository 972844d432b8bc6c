"""One client for every thread and event loop of a process. It runs on a loop of its own."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, TypeVar

from streamq.client.connection.portal import Portal
from streamq.client.connection.waiting import outlast
from streamq.errors import EngineUnavailable, StreamqError

T = TypeVar("T")


class Bridge(Portal):
    """A portal that other event loops can await. Calls and results that come together cross together."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Coroutine[Any, Any, Any], asyncio.Future[Any]]] = []
        self._results: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Any], Any, Exception | None]]] = {}
        self._tasks: dict[asyncio.Future[Any], asyncio.Task[None]] = {}

    async def acall(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        with self._lock:
            if not self._open:
                coroutine.close()
                raise EngineUnavailable("this client is closed")
            self._calls.append((coroutine, future))
            if len(self._calls) == 1:
                self._loop.call_soon_threadsafe(self._start_calls)
        try:
            return await future
        except asyncio.CancelledError:
            with contextlib.suppress(StreamqError):  # the client is closed, or this is a fork of its process
                await outlast(self._submit(self._cancel(future)))
            raise

    def _start_calls(self) -> None:
        with self._lock:
            calls, self._calls = self._calls, []
        for coroutine, future in calls:
            self._tasks[future] = self._loop.create_task(self._run(coroutine, future))

    async def _cancel(self, future: asyncio.Future[Any]) -> None:
        """Ends once the call has let go of the caller's tensors."""
        if (task := self._tasks.get(future)) is not None:
            task.cancel()
            await asyncio.wait([task])

    async def _run(self, coroutine: Coroutine[Any, Any, Any], future: asyncio.Future[Any]) -> None:
        value = error = None
        try:
            value = await coroutine
        except Exception as caught:  # noqa: BLE001 - it is the caller's
            error = caught
        finally:
            del self._tasks[future]
        if self._tasks and not self._results:
            self._loop.call_soon(self._send_results)
        self._results.setdefault(future.get_loop(), []).append((future, value, error))
        if not self._tasks:  # no other result can join it
            self._send_results()

    def _send_results(self) -> None:
        results, self._results = self._results, {}
        for loop, some in results.items():
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(_settle, some)


def _settle(results: list[tuple[asyncio.Future[Any], Any, Exception | None]]) -> None:
    for future, value, error in results:
        if not future.done():
            future.set_result(value) if error is None else future.set_exception(error)
