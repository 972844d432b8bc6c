"""How a job's first process starts its engine, and how the others find it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import AsyncIterator
from typing import Any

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
            client = await stack.enter_async_context(connect(settings.address, allow_pickle=True))
        elif address := os.environ.get(EMBEDDED):
            with contextlib.suppress(EngineUnavailable):  # its owner has closed it
                client = await stack.enter_async_context(connect(address, allow_pickle=True))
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
    import ray

    class Sign:
        def __init__(self, address: str) -> None:
            self._address = address

        def address(self) -> str:
            return self._address

    try:
        address = await ray.get_actor("streamq-transfer-queue").address.remote()
    except ValueError:
        if not may_start:
            return None
        client = await stack.enter_async_context(start(**options, allow_pickle=True))
        sign = ray.remote(Sign).options(name="streamq-transfer-queue", num_cpus=0).remote(client.address)
        stack.callback(ray.kill, sign)
        return client
    return await stack.enter_async_context(connect(address, allow_pickle=True))
