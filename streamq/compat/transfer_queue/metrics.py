"""The Prometheus endpoint that `metrics.enabled` asks for."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from streamq.compat.attachment import Attachment
from streamq.compat.engines import on_ray
from streamq.errors import UsageError


class _Collector:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        call = self._attachment.bridge.call
        partitions, stats = call(self._attachment.tables.names()), call(self._attachment.client.stats())
        for name, meaning in (("used_bytes", "Payload in DRAM"), ("budget_bytes", "The budget for payload in DRAM")):
            yield GaugeMetricFamily(f"streamq_memory_{name}", meaning, stats["memory"][name])
        yield GaugeMetricFamily("streamq_waiting_writes", "Puts that wait for room", stats["memory"]["waiting_writes"])
        for kind, name, meaning in (
            (GaugeMetricFamily, "samples", "Keys in the partition"),
            (CounterMetricFamily, "samples_written", "Rows put"),
            (CounterMetricFamily, "bytes_written", "Bytes put"),
        ):
            family = kind(f"streamq_{name}", meaning, labels=["stream"])
            for partition in partitions:
                family.add_metric([partition], stats["streams"][partition][name])
            yield family


def serve_metrics(attachment: Attachment, port: int) -> str:
    """Until the attachment closes. Returns `host:port`: on Ray the node's address, since any node may scrape it."""
    try:
        from prometheus_client import CollectorRegistry, start_http_server
    except ImportError as error:
        raise UsageError("metrics.enabled needs the prometheus_client package: pip install 'streamq[verl]'") from error
    host = sys.modules["ray"].util.get_node_ip_address() if on_ray() else "127.0.0.1"
    registry = CollectorRegistry()
    registry.register(_Collector(attachment))  # type: ignore[arg-type, unused-ignore]
    try:
        server, thread = start_http_server(port, host, registry)
    except OSError as error:
        raise UsageError(f"cannot serve metrics at metrics.port={port} on {host}: {error.strerror}") from error
    for step in (thread.join, server.server_close, server.shutdown):
        attachment.stack.callback(step)
    return f"[{host}]:{server.server_port}" if ":" in host else f"{host}:{server.server_port}"
