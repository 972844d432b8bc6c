"""Turns `stats()` into series. A name that ends in `_total` is a counter, and any other is a gauge."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from streamq.errors import StreamqError
from streamq.protocol.messages import nodes_in

_log = logging.getLogger(__name__)
SERIES_MAX = 256  # of each metric, beside the one that stands for the rest
OTHER = "(other)"

Labels = tuple[str, ...]
Rows = dict[Labels, Mapping[str, Any]]


class Metric(NamedTuple):
    name: str
    key: str  # in a row of its scope, with dots between levels
    meaning: str


_ENGINE = [
    Metric("uptime_seconds", "uptime_s", "Since the engine started"),
    Metric("cpu_seconds_total", "cpu_s", "CPU time of the engine's process"),
    Metric("heap_bytes", "heap_bytes", "The engine's own memory for keys, tags and records"),
    Metric("heap_limit_bytes", "heap_limit_bytes", "At which puts of new keys wait"),
    Metric("connections", "connections", "Connections of clients and consumers"),
]
_CLUSTER = [
    Metric("lost_nodes_total", "lost_nodes", "Stores that were lost"),
    Metric("lost_node_units_total", "lost_units", "Units that were lost with their stores"),
    Metric("awaited_units", "awaited_units", "Units whose only copy is on an absent store"),
    Metric("units_short_of_replicas", "units_short_of_replicas", "Units with fewer copies than their stream asks for"),
]
_DATA = [
    Metric("data_bytes", "segment_bytes", "Payload in the catalog's data directory"),
    Metric("journal_bytes", "journal_bytes", "The size of the journal"),
    Metric("journal_syncs_total", "syncs", "Times that the journal was synced"),
    Metric("journal_failing", "error", "1 if the journal cannot be written"),
]
_NODE = [
    Metric("memory_used_bytes", "memory.used_bytes", "Payload in DRAM"),
    Metric("memory_budget_bytes", "memory.budget_bytes", "The budget for payload in DRAM"),
    Metric("waiting_writes", "memory.waiting_writes", "Samples whose puts wait for room"),
    Metric("room_wait_seconds_total", "memory.room_wait_s", "Time during which a put waited for room"),
    Metric("hbm_used_bytes", "hbm.used_bytes", "Payload on cards"),
    Metric("hbm_budget_bytes", "hbm.budget_bytes", "The budgets for payload on cards"),
    Metric("spill_used_bytes", "spill.used_bytes", "The size of the spill files"),
    Metric("spill_limit_bytes", "spill.limit_bytes", "The limit on the spill files"),
    Metric("spill_written_bytes_total", "spill.written_bytes", "Written to spill files"),
    Metric("spill_read_bytes_total", "spill.read_bytes", "Read back from disk by the node"),
    Metric("spill_failing", "spill.error", "1 if spill files cannot be written"),
]
_PATH = [
    Metric("path_reads_total", "reads", "Batches and gets that the path had a part in"),
    Metric("path_bytes_total", "bytes", "Bytes that the path landed"),
]
_STREAM = [
    Metric("samples", "samples", "Samples that the stream holds"),
    Metric("put_bytes", "bytes_put", "Bytes of those samples, as they were put"),
    Metric("held_bytes", "bytes_held", "Bytes that they take, with equal values once and integers narrow"),
    Metric("samples_written_total", "samples_written", "Rows put. A sample counts once for each write to it"),
    Metric("bytes_written_total", "bytes_written", "Bytes put"),
    Metric("pace_wait_seconds_total", "pace_wait_s", "Time during which a producer waited in pace()"),
]
_TASK = [
    Metric("task_held_samples", "held", "Samples that the task is not done with"),
    Metric("task_ready_samples", "ready", "Samples that have all the task's fields, and are on no lease"),
    Metric("task_incomplete_samples", "incomplete", "Samples that lack some of the task's fields"),
    Metric("task_leased_samples", "leased", "Samples in batches that are not yet acknowledged"),
    Metric("task_acked_samples_total", "acked", "Samples acknowledged"),
    Metric("task_consumers", "consumers", "Open consumers"),
    Metric("task_consumer_seconds_total", "consumer_s", "Time that consumers have been open, summed"),
    Metric("task_sample_wait_seconds_total", "sample_wait_s", "Time that consumers waited with no batch to give them"),
    Metric("task_transfer_wait_seconds_total", "transfer_wait_s", "Time that consumers waited for a batch to land"),
]
SCOPES: dict[str, tuple[Labels, list[Metric]]] = {
    "engine": ((), _ENGINE),
    "cluster": ((), _CLUSTER),
    "data": ((), _DATA),
    "node": (("node",), _NODE),
    "path": (("path",), _PATH),
    "stream": (("stream",), _STREAM),
    "task": (("stream", "task"), _TASK),
    "lacking": (("stream", "task", "field"), [Metric("task_lacking_samples", "count", "Samples that lack the field")]),
    "dropped": (("stream", "task", "reason"), [Metric("task_dropped_samples_total", "count", "Samples given up")]),
    "bottlenecks": (("kind",), [Metric("bottlenecks", "count", "Bottlenecks of this kind that stats() lists")]),
}


class Collector:
    def __init__(self, stats: Callable[[], dict[str, Any]]) -> None:
        self._stats = stats
        self._named: dict[str, dict[Labels, None]] = {scope: {} for scope in SCOPES}
        self._lock = threading.Lock()

    def collect(self) -> Iterator[Any]:
        try:
            stats = self._stats()
        except StreamqError as error:
            _log.info("a scrape found no engine: %s", error)
            stats = None
        yield GaugeMetricFamily("streamq_up", "1 if the engine answered this scrape", int(stats is not None))
        for scope, rows in _rows(stats).items() if stats else ():
            labels, metrics = SCOPES[scope]
            named = self._admit(scope, rows)
            for metric in metrics:
                series: dict[Labels, float] = {}
                for values, row in rows.items():
                    values = values if values in named else (OTHER,) * len(labels)
                    series[values] = series.get(values, 0) + _value(row, metric.key)
                kind = CounterMetricFamily if metric.name.endswith("_total") else GaugeMetricFamily
                family = kind(f"streamq_{metric.name}", metric.meaning, labels=labels)
                for values, value in series.items():
                    family.add_metric(values, value)
                yield family

    def _admit(self, scope: str, rows: Rows) -> dict[Labels, None]:
        """A row keeps its own series for as long as it exists, so that no counter jumps from one to another."""
        with self._lock:
            kept = dict.fromkeys([*(values for values in self._named[scope] if values in rows), *rows])
            named = self._named[scope] = dict.fromkeys(list(kept)[:SERIES_MAX])
        return named


def _value(row: Any, key: str) -> float:
    for level in key.split("."):
        row = row[level]
    return row if isinstance(row, int | float) else float(bool(row))


def _rows(stats: Mapping[str, Any]) -> dict[str, Rows]:
    activity = stats["activity"]
    rows: dict[str, Rows] = {scope: {} for scope in SCOPES}
    for scope in ("engine", "cluster", "data"):
        rows[scope] = {(): stats[scope]} if stats[scope] else {}
    rows["node"] = {(name,): node for name, node in nodes_in(stats).items()}
    rows["path"] = {(name,): path for name, path in activity["paths"].items()}
    for name, stream in stats["streams"].items():
        rows["stream"][name,] = stream | activity["streams"][name]
        for task, counts in stream["tasks"].items():
            rows["task"][name, task] = counts | activity["streams"][name]["tasks"][task]
            for scope in ("lacking", "dropped"):
                rows[scope].update({(name, task, label): {"count": count} for label, count in counts[scope].items()})
    kinds = [found["kind"] for found in stats["bottlenecks"]]
    rows["bottlenecks"] = {(kind,): {"count": kinds.count(kind)} for kind in kinds}
    return rows
