"""`stats()` as lines for people: what `streamq stats` prints and `streamq top` draws."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from streamq.cli.text import Column, printable, table, wrap
from streamq.protocol.messages import nodes_in
from streamq.sizes import format_size

Stats = Mapping[str, Any]
Style = Literal["plain", "title", "notice", "fault"]
_BOTTLENECKS_SHOWN = 3
_SENTENCE_CHARS_MAX = 400


class Line(NamedTuple):
    text: str
    style: Style = "plain"


def describe(stats: Stats, width: int) -> Iterator[Line]:
    engine, activity, nodes = stats["engine"], stats["activity"], nodes_in(stats)
    uptime = datetime.timedelta(seconds=int(engine["uptime_s"]))
    facts = f"up {uptime}, cpu {activity['cpu_share']:.0%}, {engine['connections']} connections"
    yield from sentence(f"streamq at {engine['address']}: {facts}", width, "plain")
    yield Line("")
    for fault in _faults(stats, nodes):
        yield from sentence(f"Fault: {fault}", width, "fault")
    first, *others = [found["text"] for found in stats["bottlenecks"][:_BOTTLENECKS_SHOWN]] or [None]
    yield from sentence(f"Bottleneck: {first or 'none, as nothing is waiting'}", width, "notice" if first else "plain")
    for text in others:
        yield from sentence(f"Also: {text}", width, "plain")
    yield from _section(_TASK_COLUMNS, list(_tasks(stats)), width)
    yield from _section(_STREAM_COLUMNS, list(_streams(stats)), width)
    yield from _section(_NODE_COLUMNS, [_node(name, nodes[name], activity["nodes"][name]) for name in nodes], width)
    yield from _section(_PATH_COLUMNS, [_path(name, path) for name, path in activity["paths"].items()], width)
    if data := stats["data"]:
        sizes = f"{format_size(data['segment_bytes'])} of payload, {format_size(data['journal_bytes'])} of journal"
        yield Line("")
        yield from sentence(f"Durable: {sizes}", width, "plain")


def sentence(text: str, width: int, style: Style) -> Iterator[Line]:
    text = text if len(text) <= _SENTENCE_CHARS_MAX else text[:_SENTENCE_CHARS_MAX] + "..."
    return (Line(line, style) for line in wrap(printable(text), width))


def _section(columns: Sequence[Column], rows: list[list[str]], width: int) -> Iterator[Line]:
    if rows:
        title, *lines = table(columns, rows, width)
        yield from (Line(""), Line(title, "title"), *map(Line, lines))


def _faults(stats: Stats, nodes: Stats) -> Iterator[str]:
    if stats["data"] and stats["data"]["error"]:
        yield f"the journal cannot be written: {stats['data']['error']}"
    for name, node in nodes.items():
        if node["spill"]["error"]:
            yield f"node {name!r} cannot spill: {node['spill']['error']}"
        if node["hbm"]["stalled"]:
            yield f"on node {name!r}, {node['hbm']['stalled']}"
        if lost := node["spill"]["lost_units"] + node["hbm"]["lost_units"]:
            yield f"node {name!r} has lost {lost:,} units from a disk or a card"
    if (cluster := stats["cluster"]) and cluster["lost_nodes"]:
        yield f"nodes lost so far: {cluster['lost_nodes']}, with {cluster['lost_units']:,} units"
    if cluster and cluster["units_short_of_replicas"]:
        yield f"{cluster['units_short_of_replicas']:,} units are short of replicas"


def _columns(*titles_and_needs: tuple[str, int]) -> list[Column]:
    return [Column(*pair) for pair in titles_and_needs]


_TASK_COLUMNS = _columns(
    ("TASK", 0), ("CONSUMERS", 3), ("LACKING", 7), ("READY", 8), ("LEASED", 2), ("ACKED/S", 6), ("ACKED", 1),
    ("DROPPED", 5), ("STARVED", 9), ("LANDING", 4),
)  # fmt: skip
_STREAM_COLUMNS = _columns(
    ("STREAM", 0), ("STATE", 3), ("VERSION", 1), ("SAMPLES", 6), ("WRITES/S", 5), ("BYTES/S", 4), ("PACED", 2)
)
_NODE_COLUMNS = _columns(
    ("NODE", 0), ("DRAM", 6), ("HBM", 3), ("SSD", 4), ("TO SSD/S", 2), ("FROM SSD/S", 1), ("BLOCKED", 5)
)
_PATH_COLUMNS = _columns(("PATH", 0), ("READS/S", 2), ("BYTES/S", 3), ("BYTES", 1))


def _tasks(stats: Stats) -> Iterator[list[str]]:
    for name, stream in stats["streams"].items():
        for task, counts in stream["tasks"].items():
            recent = stats["activity"]["streams"][name]["tasks"][task]
            sorted_yet = counts["incomplete"] + counts["ready"] + counts["leased"] == counts["held"]
            yield [
                f"{name}/{task}",
                f"{counts['consumers']:,}",
                *(f"{counts[state]:,}" if sorted_yet else "?" for state in ("incomplete", "ready")),
                f"{counts['leased']:,}",
                _rate(recent["acked_per_s"]),
                f"{counts['acked']:,}",
                f"{sum(counts['dropped'].values()):,}",
                *(f"{recent[share]:.0%}" for share in ("sample_wait_share", "transfer_wait_share")),
            ]


def _streams(stats: Stats) -> Iterator[list[str]]:
    for name, stream in stats["streams"].items():
        recent = stats["activity"]["streams"][name]
        yield [
            name,
            stream["state"],
            str(stream["version"]),
            f"{stream['samples']:,}",
            _rate(recent["samples_written_per_s"]),
            format_size(recent["bytes_written_per_s"]),
            f"{recent['pace_wait_share']:.0%}",
        ]


def _node(name: str, node: Stats, recent: Stats) -> list[str]:
    tiers = ("memory", "budget_bytes"), ("hbm", "budget_bytes"), ("spill", "limit_bytes")
    return [
        name,
        *(_use(node[tier]["used_bytes"], node[tier][limit]) for tier, limit in tiers),
        format_size(recent["spill_written_bytes_per_s"]),
        format_size(recent["spill_read_bytes_per_s"]),
        f"{recent['room_wait_share']:.0%}",
    ]


def _path(name: str, path: Stats) -> list[str]:
    return [name, _rate(path["reads_per_s"]), format_size(path["bytes_per_s"]), format_size(path["bytes"])]


def _use(used_bytes: int, limit_bytes: int) -> str:
    return f"{used_bytes / limit_bytes:.0%} of {format_size(limit_bytes)}" if limit_bytes else "-"


def _rate(per_s: float) -> str:
    return f"{per_s:.1f}" if 0 < per_s < 10 else f"{per_s:,.0f}"
