"""Lets the threads that serve metrics ask the engine's loop for its stats."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

from streamq.engine.slices import Work
from streamq.engine.turn import in_turns
from streamq.errors import EngineUnavailable
from streamq.metrics.endpoint import serving

_log = logging.getLogger(__name__)
_PATIENCE_S = 5.0


Stats = Callable[[], Work[dict[str, Any]]]


@contextlib.contextmanager
def exporting(endpoint: tuple[str, int] | None) -> Iterator[Callable[[Stats], str | None]]:
    """It listens first, so that a taken port fails the start early. Call what it gives to get the metrics' URL."""
    if endpoint is None:
        yield lambda _: None
        return
    loop, sources = asyncio.get_running_loop(), list[Stats]()

    def stats() -> dict[str, Any]:
        for source in sources:
            with contextlib.suppress(futures.TimeoutError, futures.CancelledError):
                return asyncio.run_coroutine_threadsafe(in_turns(source()), loop).result(_PATIENCE_S)
        raise EngineUnavailable("the engine is starting, stopping or stuck")

    def export(source: Stats) -> str:
        sources.append(source)
        _log.info("metrics are at %s", url := f"http://{address}/metrics")
        return url

    with serving(*endpoint, stats) as address:
        try:
            yield export
        finally:
            sources.clear()
