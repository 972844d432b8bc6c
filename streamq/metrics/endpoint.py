"""The HTTP listener. It only reads, and has no credentials, so it is on loopback unless told otherwise."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from streamq.address import format_tcp, split_tcp
from streamq.errors import UsageError

_log = logging.getLogger(__name__)
SILENCE_S_MAX = 30.0


def parse_endpoint(metrics: object) -> tuple[str, int]:
    text = str(metrics)
    try:
        return split_tcp(f"tcp://{text}" if ":" in text else f"tcp://127.0.0.1:{text}")
    except UsageError:
        raise UsageError(f"metrics={metrics!r} must be a port such as 9464, or 'host:port'") from None


@contextlib.contextmanager
def serving(host: str, port: int, stats: Callable[[], dict[str, Any]]) -> Iterator[str]:
    """Gives `host:port`. `stats` is called on the listener's threads, and may raise a `StreamqError`."""
    try:
        from prometheus_client import CollectorRegistry, start_http_server

        from streamq.metrics.collector import Collector
    except ImportError as error:
        raise UsageError("metrics need the prometheus_client package: install streamq[metrics]") from error
    registry = CollectorRegistry()
    registry.register(Collector(stats))  # type: ignore[arg-type, unused-ignore]
    try:
        server, thread = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", error)
        raise UsageError(f"cannot serve metrics at port {port} of {host!r}: {why}") from None
    # The library gives each connection a thread and waits for it for ever, and prints its errors to standard error.
    server.RequestHandlerClass = type("Handler", (server.RequestHandlerClass,), {"timeout": SILENCE_S_MAX})
    server.handle_error = lambda _, peer: _log.debug("dropped a scraper at %s: %r", peer, sys.exc_info()[1])
    try:
        yield format_tcp(host, server.server_port).removeprefix("tcp://")
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
