"""What has happened lately: rates, and shares of time spent waiting, from totals that are noted once a second."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from streamq.engine.catalog.catalog import Catalog

WINDOW_S = 10
STREAM_COST = 8  # of one's stats, in samples
_PATHS_MAX = 64

Nodes = Mapping[str, Mapping[str, Any]]  # each one's stats, by name
_Totals = dict[tuple[str, ...], dict[str, float]]


class Activity:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._paths: dict[str, list[int]] = {}  # reads and bytes
        self._notes: deque[tuple[float, _Totals, dict[str, _Totals]]] = deque(maxlen=WINDOW_S)
        self._streams: dict[str, _Totals] = {}  # as they were last seen
        self._seen_at = 0  # the catalog's tick
        self._installs = catalog.installs

    @property
    def is_due(self) -> bool:
        catalog = self._catalog
        return not self._notes or catalog.clock.now >= self._notes[-1][0] + 1 or catalog.installs != self._installs

    def count_read(self, paths: Sequence[tuple[str, int]]) -> None:
        for name, nbytes in paths:
            if (counts := self._paths.get(name)) is not None:
                counts[0] += 1
                counts[1] += nbytes
            elif len(self._paths) < _PATHS_MAX:
                self._paths[name] = [1, nbytes]

    def note(self, nodes: Nodes, cpu_s: float) -> None:
        if self._installs != self._catalog.installs:  # a restore makes counters jump, which is no rate
            self._installs = self._catalog.installs
            self._notes.clear()
        catalog, streams = self._catalog, self._catalog.streams
        if len(self._streams) > 2 * len(streams):
            self._streams = {name: totals for name, totals in self._streams.items() if name in streams}
        self._streams |= {name: self._totals_of(name) for name in catalog.rota.since(self._seen_at) if name in streams}
        self._seen_at = catalog.rota.ticks
        self._notes.append((catalog.clock.now, self._totals(nodes, cpu_s), self._streams.copy()))

    def stats(self, nodes: Nodes, cpu_s: float) -> dict[str, Any]:
        """With `streams` left empty, for the caller to fill from `of_stream`."""
        if self.is_due:
            self.note(nodes, cpu_s)
        since, before, _ = self._notes[0]
        stats: dict[str, Any] = {"window_s": self._catalog.clock.now - since, "nodes": {}, "paths": {}, "streams": {}}
        for key, total in self._totals(nodes, cpu_s).items():
            rate = self._rates(total, before.get(key, {}))
            match key:
                case ("engine",):
                    stats["cpu_share"] = max(rate["cpu_s"], 0.0)
                case ("node", name):
                    stats["nodes"][name] = {
                        "room_wait_s": total["room"],
                        "room_wait_share": min(rate["room"], 1.0),
                        "spill_written_bytes_per_s": rate["written"],
                        "spill_read_bytes_per_s": rate["read"],
                    }
                case ("path", name):
                    stats["paths"][name] = {**total, "reads_per_s": rate["reads"], "bytes_per_s": rate["bytes"]}
        return stats

    def of_stream(self, name: str) -> dict[str, Any]:
        stats: dict[str, Any] = {}
        before = self._notes[0][2].get(name, {})
        for key, total in self._totals_of(name).items():
            rate = self._rates(total, before.get(key, {}))
            if key[0] == "stream":
                stats = {
                    "samples_written_per_s": rate["samples"],
                    "bytes_written_per_s": rate["bytes"],
                    "pace_wait_s": total["pace"],
                    "pace_wait_share": min(rate["pace"], 1.0),
                    "tasks": {},
                }
            else:
                stats["tasks"][key[-1]] = {
                    "acked_per_s": rate["acked"],
                    "consumer_s": total["open"],
                    "sample_wait_s": total["samples"],
                    "sample_wait_share": min(_ratio(rate["samples"], rate["open"]), 1.0),
                    "transfer_wait_s": total["transfer"],
                    "transfer_wait_share": min(_ratio(rate["transfer"], rate["open"]), 1.0),
                }
        return stats

    def _rates(self, total: dict[str, float], old: dict[str, float]) -> dict[str, float]:
        window_s = self._catalog.clock.now - self._notes[0][0]
        return {name: _ratio(value - old.get(name, 0), window_s) for name, value in total.items()}

    def _totals(self, nodes: Nodes, cpu_s: float) -> _Totals:
        totals: _Totals = {("engine",): {"cpu_s": cpu_s}}
        for name, node in nodes.items():
            totals["node", name] = {
                "room": node["memory"]["room_wait_s"],
                "written": node["spill"]["written_bytes"],
                "read": node["spill"]["read_bytes"],
            }
        for name, (reads, nbytes) in self._paths.items():
            totals["path", name] = {"reads": reads, "bytes": nbytes}
        return totals

    def _totals_of(self, name: str) -> _Totals:
        now, stream = self._catalog.clock.now, self._catalog.streams[name]
        written = {"samples": stream.samples_written, "bytes": stream.bytes_written}
        totals: _Totals = {("stream", name, stream.id): {**written, **stream.waits.stopwatch.read(now)}}
        for task in stream.tasks.values():
            totals["task", name, stream.id, task.name] = {"acked": task.ledger.acked, **task.stopwatch.read(now)}
        return totals


def _ratio(part: float, whole: float) -> float:
    """A store that has joined again counts from zero, so a difference can be negative."""
    return max(part, 0.0) / whole if whole > 1e-6 else 0.0
