"""How a job's first process starts its engine, and how the others find it.

The others call `init()` with no config. They must never start a second engine, whose samples nobody would read.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

import anyio

from streamq import Client, connect, start
from streamq.compat.settings import IN_WORKER, PARENTS_ENGINE, Settings
from streamq.errors import EngineUnavailable, UsageError
from streamq.inner.ray_job import announce, announced, is_forked_from_ray, on_ray


@contextlib.asynccontextmanager
async def reach_engine(settings: Settings, may_start: bool) -> AsyncIterator[Client]:
    """A client of the job's engine. One that is started here stops at the end of the block."""
    async with contextlib.AsyncExitStack() as stack:
        client, inherited = None, os.environ.get(PARENTS_ENGINE)
        if settings.address:
            client = await stack.enter_async_context(connect(settings.address, allow_pickle=True, **settings.client))
            if on_ray():
                await anyio.to_thread.run_sync(announce, stack, {"address": settings.address, **settings.client})
        elif inherited:
            with contextlib.suppress(EngineUnavailable):  # its owner has closed it, or is on another node
                client = await stack.enter_async_context(connect(inherited, allow_pickle=True, **settings.client))
        # Ray does not know of an embedded engine. A process that cannot find its job's must fail, and not start one.
        cut_off = is_cut_off() or (IN_WORKER in os.environ and bool(inherited))
        if client is None and on_ray():
            client = await _reach_on_ray(stack, settings.engine, may_start and not cut_off)
        if client is None and cut_off:
            raise UsageError(
                f"the job's engine at {inherited} does not answer here: to reach every node, call init() after ray.init"
                if inherited
                else "this process cannot find its Ray job's engine: call init() in its parent before starting it"
            )
        if client is None and may_start:
            client = await stack.enter_async_context(start(**settings.engine, allow_pickle=True))
        if client is None:
            raise UsageError("there is no engine to attach to: call init() first")
        yield client


def is_cut_off() -> bool:
    """Whether this is the child of a Ray job's process, and cannot itself ask Ray about the job."""
    return is_forked_from_ray() or (IN_WORKER in os.environ and not on_ray())


async def _reach_on_ray(stack: contextlib.AsyncExitStack, options: dict[str, Any], may_start: bool) -> Client | None:
    from streamq.inner.ray_cluster.launch import is_running, launched

    if told := await anyio.to_thread.run_sync(announced):
        return await stack.enter_async_context(connect(**told, allow_pickle=True))
    if not (may_start or await anyio.to_thread.run_sync(is_running)):
        return None
    cluster = await stack.enter_async_context(launched(options))
    return await stack.enter_async_context(connect(cluster.address, allow_pickle=True))
