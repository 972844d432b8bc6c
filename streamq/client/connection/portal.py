"""An event loop in a thread of its own, which any other thread can call into."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from streamq.client.connection.link import forked_error
from streamq.client.connection.waiting import cannot_block, closing_patience, may_block
from streamq.errors import EngineUnavailable
from streamq.threads import spawn

T = TypeVar("T")


class Portal:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._lock = threading.RLock()  # a finalizer may interrupt its holder
        self._open = True
        self._entered: set[object] = set()  # or the collector would close them too, along with their users
        self._thread = spawn("loop", self._run_loop)

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self._submit(coroutine)
        if not may_block(self._thread):
            raise cannot_block()
        return self._result(future, coroutine)

    @contextlib.contextmanager
    def enter(self, manager: contextlib.AbstractAsyncContextManager[T]) -> Iterator[T]:
        value = self.call(manager.__aenter__())
        self._entered.add(manager)
        try:
            yield value
        except BaseException as error:
            # A stand-in, since asyncio gives KeyboardInterrupt, SystemExit and GeneratorExit meanings of its own.
            self._leave(manager, _Interrupted(repr(error)))
            raise
        self._leave(manager, None)

    def iterate(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        """Dropped half-way, `items` is closed by its loop, as any asynchronous generator is."""

        async def step() -> list[T]:
            async for item in items:
                return [item]
            return []

        while found := self.call(step()):
            yield found[0]

    def close(self) -> None:
        if os.getpid() != self._pid or sys.is_finalizing():
            return
        with self._lock:
            if self._open:
                self._open = False
                asyncio.run_coroutine_threadsafe(self._stop(), self._loop)
        if (patience := closing_patience(self._thread)) != 0:
            self._thread.join(patience)

    def _run_loop(self) -> None:
        with contextlib.closing(self._loop):
            while True:
                with contextlib.suppress(KeyboardInterrupt, SystemExit):  # a call raised it, and its caller gets it
                    return self._loop.run_forever()

    async def _stop(self) -> None:
        """Other threads' calls fail as their client closes; let them hear of it first."""
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)
        self._loop.call_soon(self._loop.stop)

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if os.getpid() != self._pid:
            coroutine.close()
            raise forked_error()
        if not sys.is_finalizing():  # by then the loop has stopped for good, and so may a thread that has the lock
            with self._lock:
                if self._open:
                    return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        coroutine.close()
        raise EngineUnavailable("this client is closed")

    def _result(self, future: Future[T], coroutine: object) -> T:
        try:
            return future.result()
        except BaseException:
            if future.cancel():  # Ctrl-C: wait until the loop has let go of the caller's tensors
                self.call(_unwound(coroutine))
            raise

    def _leave(self, manager: contextlib.AbstractAsyncContextManager[Any], error: Exception | None) -> None:
        self._entered.discard(manager)
        if sys.is_finalizing() or (error is not None and not self._open):
            return  # the engine takes back all that a connection had
        future = self._submit(leaving := manager.__aexit__(None if error is None else type(error), error, None))
        patience = closing_patience(self._thread)
        if patience is None or wait([future], patience).done:
            self._result(future, leaving)


async def _unwound(coroutine: object) -> None:
    """A cancelled call goes on until the threads and drivers that it began have stopped."""
    if tasks := [task for task in asyncio.all_tasks() if task.get_coro() is coroutine]:
        await asyncio.wait(tasks)


class _Interrupted(Exception):
    pass
