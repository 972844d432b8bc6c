"""An event loop in a thread of its own, which any other thread can call into."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterator
from typing import Any, TypeVar

from streamq.client.connection.link import forked_error
from streamq.errors import EngineUnavailable

T = TypeVar("T")


class Portal:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._open = True
        self._thread = threading.Thread(target=self._loop.run_forever, name="streamq-loop", daemon=True)
        self._thread.start()

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if os.getpid() != self._pid:
            coroutine.close()
            raise forked_error()
        with self._lock:
            if not self._open:
                coroutine.close()
                raise EngineUnavailable("this client is closed")
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        except BaseException:
            if future.cancel():  # Ctrl-C: wait until the loop has let go of the caller's tensors
                self.call(asyncio.sleep(0))
            raise

    @contextlib.contextmanager
    def enter(self, manager: contextlib.AbstractAsyncContextManager[T]) -> Iterator[T]:
        value = self.call(manager.__aenter__())
        try:
            yield value
        except BaseException as error:
            # Thrown into the loop, KeyboardInterrupt or SystemExit would stop it.
            self.call(manager.__aexit__(_Interrupted, _Interrupted(repr(error)), None))
            raise
        self.call(manager.__aexit__(None, None, None))

    def iterate(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        """Dropped half-way, `items` is closed by its loop, as any asynchronous generator is."""

        async def step() -> list[T]:
            async for item in items:
                return [item]
            return []

        while found := self.call(step()):
            yield found[0]

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._open = False
        asyncio.run_coroutine_threadsafe(_last_calls(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class _Interrupted(Exception):
    pass


async def _last_calls() -> None:
    """Other threads' calls fail as their client closes; let them hear of it."""
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others)
