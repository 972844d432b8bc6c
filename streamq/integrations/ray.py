"""streamq on a Ray cluster: the catalog on the caller's node, and a store on every node, now and later.

Put `start` in the place of `streamq.start`. Any task or actor of the job then attaches with `streamq.connect()`.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import streamq
from streamq.config.arguments import ClientOptions, ConnectOptions
from streamq.errors import UsageError
from streamq.inner.opening import Opening

try:
    from streamq.inner.ray_cluster.launch import Cluster, is_running, join_job, launch, launched
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: install streamq[ray]", name=error.name) from None

__all__ = ["Cluster", "is_running", "launch", "start", "start_sync"]


def start(**options: Any) -> Opening[streamq.Client]:
    """As `streamq.start`, on every node. It takes the options of `launch` and of `streamq.connect`."""
    return Opening(_started(options))


@contextlib.asynccontextmanager
async def _started(options: dict[str, Any]) -> AsyncIterator[streamq.Client]:
    connecting = {name: value for name, value in options.items() if name in ConnectOptions.__annotations__}
    options = {name: value for name, value in options.items() if name not in ClientOptions.__annotations__}
    join_job()
    async with launched(options) as cluster:
        if not cluster.started_here:
            raise UsageError("this Ray job has started streamq already: attach to it with streamq.connect()")
        async with streamq.connect(cluster.address, **connecting) as client:
            yield client


def start_sync(**options: Any) -> streamq.sync.Client:
    """As `streamq.sync.start`, on every node."""
    join_job()
    return streamq.sync.blocking(start(**options))
