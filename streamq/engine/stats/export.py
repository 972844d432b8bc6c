"""Lets the threads that serve metrics ask the engine's loop for its stats."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

from streamq.engine.engine import Engine
from streamq.errors import EngineUnavailable
from streamq.metrics.endpoint import serving

_log = logging.getLogger(__name__)
_PATIENCE_S = 5.0


@contextlib.contextmanager
def exporting(endpoint: tuple[str, int] | None) -> Iterator[Callable[[Engine], None]]:
    """It listens first, so that a taken port fails the start early. Call what it gives once there is an engine."""
    if endpoint is None:
        yield lambda _: None
        return
    loop, running = asyncio.get_running_loop(), list[Engine]()

    async def read(engine: Engine) -> dict[str, Any]:
        return engine.stats()

    def stats() -> dict[str, Any]:
        for engine in running:
            with contextlib.suppress(futures.TimeoutError, futures.CancelledError):
                return asyncio.run_coroutine_threadsafe(read(engine), loop).result(_PATIENCE_S)
        raise EngineUnavailable("the engine is starting, stopping or stuck")

    def export(engine: Engine) -> None:
        engine.metrics_url = f"http://{address}/metrics"
        running.append(engine)
        _log.info("metrics are at %s", engine.metrics_url)

    with serving(*endpoint, stats) as address:
        try:
            yield export
        finally:
            running.clear()
