"""How a job's first process starts its engine, and how the others find it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import anyio

from streamq.client.client import Client, connect, start
from streamq.compat.settings import EMBEDDED, Settings
from streamq.errors import EngineUnavailable, UsageError


def on_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextlib.asynccontextmanager
async def reach_engine(settings: Settings, may_start: bool) -> AsyncIterator[Client]:
    """A client of the job's engine. One that is started here stops at the end of the block."""
    async with contextlib.AsyncExitStack() as stack:
        client = None
        if settings.address:
            client = await stack.enter_async_context(connect(settings.address, allow_pickle=True, **settings.client))
        elif address := os.environ.get(EMBEDDED):
            with contextlib.suppress(EngineUnavailable):  # its owner has closed it
                client = await stack.enter_async_context(connect(address, allow_pickle=True, **settings.client))
        if client is None and on_ray():
            client = await _reach_on_ray(stack, settings.engine, may_start)
        if client is None and may_start:
            client = await stack.enter_async_context(start(**settings.engine, allow_pickle=True))
            os.environ[EMBEDDED] = client.address
            stack.callback(os.environ.pop, EMBEDDED, None)
        if client is None:
            raise UsageError("there is no engine to attach to: call init() first")
        yield client


async def _reach_on_ray(stack: contextlib.AsyncExitStack, options: dict[str, Any], may_start: bool) -> Client | None:
    from streamq.integrations import ray

    if not (may_start or await anyio.to_thread.run_sync(ray.is_running)):
        return None
    cluster = await anyio.to_thread.run_sync(partial(ray.launch, **options))
    stack.callback(cluster.stop)
    return await stack.enter_async_context(connect(cluster.address, allow_pickle=True))
