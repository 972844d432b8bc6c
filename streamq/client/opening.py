"""What `start` and `connect` return: it is either entered, with `async with`, or awaited."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, Protocol, TypeVar

import anyio

from streamq.errors import StreamqError

_log = logging.getLogger(__name__)
_FLUSH_PATIENCE_S = 10.0
_holders: set[asyncio.Task[None]] = set()  # a loop refers to its tasks only weakly


class Closable(Protocol):
    _leave: Callable[[], Awaitable[None]] | None

    async def _flush(self) -> None: ...


C = TypeVar("C", bound=Closable)


class Opening(Generic[C]):
    def __init__(self, manager: contextlib.AbstractAsyncContextManager[C]) -> None:
        self._manager = manager
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> C:
        client = await self._stack.enter_async_context(self._manager)
        client._leave = self._stack.aclose
        return client

    async def __aexit__(self, *error: Any) -> None:
        await self._stack.__aexit__(*error)

    def __await__(self) -> Generator[Any, None, C]:
        return self._open().__await__()

    async def _open(self) -> C:
        """A task stays inside the block until `aclose`. So a loop that ends, and cancels it, closes the client too."""
        opened: asyncio.Future[C] = asyncio.get_running_loop().create_future()
        closing = asyncio.Event()

        async def hold() -> None:
            async with self as client:
                client._leave = leave
                opened.set_result(client)
                try:
                    await closing.wait()
                except asyncio.CancelledError:
                    await flush_at_exit(client)
                    raise

        async def leave() -> None:
            closing.set()
            await holder

        _holders.add(holder := asyncio.create_task(hold(), name="streamq-client"))
        holder.add_done_callback(_holders.discard)
        try:
            either: list[asyncio.Future[Any]] = [opened, holder]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            holder.cancel()
            raise
        if not opened.done():
            holder.result()
        return opened.result()


async def flush_at_exit(client: Closable) -> None:
    """For a client that was never closed. There is nobody left to raise an error to."""
    try:
        with anyio.fail_after(_FLUSH_PATIENCE_S):
            await client._flush()
    except (StreamqError, TimeoutError) as error:
        _log.warning("a client was not closed, and some of its submitted puts may be lost: %r", error)
