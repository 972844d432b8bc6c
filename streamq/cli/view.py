"""`stats()` for people: what `streamq stats` prints and `streamq top` draws."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import RenderableType, group
from rich.table import Column, Table
from rich.text import Text

from streamq.protocol.messages import nodes_in
from streamq.sizes import format_size
from streamq.terminal import printable

Stats = Mapping[str, Any]
FAULT = "bold red"
_BOTTLENECKS_SHOWN = 3
_SENTENCE_CHARS_MAX = 400
_GAP_CELLS = 2
_NAME_CELLS_MIN, _NAME_CELLS_MAX = 12, 48

# The columns after the name, each with how much it is needed. A narrow terminal drops the least needed first.
_TASK_COLUMNS = {
    "CONSUMERS": 3, "LACKING": 7, "READY": 8, "LEASED": 2, "ACKED/S": 6, "ACKED": 1, "DROPPED": 5, "STARVED": 9,
    "LANDING": 4,
}  # fmt: skip
_STREAM_COLUMNS = {"STATE": 3, "VERSION": 1, "SAMPLES": 6, "PUT": 4, "HELD": 4, "WRITES/S": 5, "BYTES/S": 4, "PACED": 2}
_NODE_COLUMNS = {"DRAM": 6, "HBM": 3, "SSD": 4, "TO SSD/S": 2, "FROM SSD/S": 1, "BLOCKED": 5}
_PATH_COLUMNS = {"READS/S": 2, "BYTES/S": 3, "BYTES": 1}


@group()
def describe(stats: Stats, width: int) -> Iterator[RenderableType]:
    engine, activity, nodes = stats["engine"], stats["activity"], nodes_in(stats)
    uptime = datetime.timedelta(seconds=int(engine["uptime_s"]))
    heap = _use(engine["heap_bytes"], engine["heap_limit_bytes"])
    facts = f"up {uptime}, cpu {activity['cpu_share']:.0%}, heap {heap}, {engine['connections']} connections"
    yield from (sentence(f"streamq at {engine['address']}: {facts}"), "")
    yield from (sentence(f"Fault: {fault}", FAULT) for fault in _faults(stats, nodes))
    first, *others = [found["text"] for found in stats["bottlenecks"][:_BOTTLENECKS_SHOWN]] or [None]
    yield sentence(f"Bottleneck: {first or 'none, as nothing is waiting'}", "bold" if first else "")
    yield from (sentence(f"Also: {text}") for text in others)
    for title, columns, rows in [
        ("TASK", _TASK_COLUMNS, list(_tasks(stats))),
        ("STREAM", _STREAM_COLUMNS, list(_streams(stats))),
        ("NODE", _NODE_COLUMNS, [_node(name, nodes[name], activity["nodes"][name]) for name in nodes]),
        ("PATH", _PATH_COLUMNS, [_path(name, path) for name, path in activity["paths"].items()]),
    ]:
        if rows:
            yield from ("", _table(title, columns, rows, width))
    if data := stats["data"]:
        sizes = f"{format_size(data['segment_bytes'])} of payload, {format_size(data['journal_bytes'])} of journal"
        yield from ("", sentence(f"Durable: {sizes}"))


def listing(streams: Stats) -> RenderableType:
    """For `streamq ls`. Names are shown whole, so that they can be copied."""
    table = Table(box=None, padding=(0, _GAP_CELLS, 0, 0), header_style="reverse")
    for heading in "STREAM", "STATE", "VERSION", "SAMPLES", "KEPT", "TASKS":
        table.add_column(
            heading, justify="right" if heading in ("VERSION", "SAMPLES", "KEPT") else "left", overflow="fold"
        )
    for name, stream in streams.items():
        tasks = ", ".join(f"{task} ({counts['held']:,} to go)" for task, counts in stream["tasks"].items())
        state = stream["state"] + ", durable" * stream["durable"]
        counts = (f"{stream[count]:,}" for count in ("samples", "samples_kept"))
        table.add_row(Text(printable(name)), state, str(stream["version"]), *counts, sentence(tasks or "-"))
    return table if streams else "There are no streams."


def sentence(text: str, style: str = "") -> Text:
    return Text(printable(text if len(text) <= _SENTENCE_CHARS_MAX else text[:_SENTENCE_CHARS_MAX] + "..."), style)


def _table(title: str, needs: Mapping[str, int], rows: Sequence[Sequence[str]], width: int) -> Table:
    """A row is a name, which may be shortened, and figures, which are shown whole or not at all."""
    names = [printable(row[0]) for row in rows]
    figures = dict(zip(needs, zip(*(row[1:] for row in rows), strict=True), strict=True))
    widths = {heading: max(map(len, (heading, *cells))) for heading, cells in figures.items()}
    name_cells = min(max(map(cell_len, (title, *names))), _NAME_CELLS_MAX)
    while (room := width - sum(widths.values()) - _GAP_CELLS * len(widths)) < min(name_cells, 2 * _NAME_CELLS_MIN):
        if not widths or (room >= _NAME_CELLS_MIN and len(widths) <= 4):
            break
        del widths[min(widths, key=needs.__getitem__)]
    name_cells = max(min(name_cells, room), 1)
    # The gap is part of each width, since rich's releases differ in how they count padding at the edges.
    columns = [Column(heading, justify="right", width=_GAP_CELLS + cells) for heading, cells in widths.items()]
    first = Column(title, width=name_cells, no_wrap=True, overflow="crop")
    table = Table(first, *columns, box=None, padding=0, header_style="reverse")
    # Each column is one cell of many lines, which rich lays out several times faster than a cell for each figure.
    shown = [[_shorten(name, name_cells) for name in names], *(figures[heading] for heading in widths)]
    table.add_row(*(Text("\n".join(cells)) for cells in shown))
    return table


def _shorten(name: str, width: int) -> str:
    """The middle goes, since names often differ only at the end."""
    if cell_len(name) <= width:
        return name
    end_cells = (width - 1) // 2
    return f"{set_cell_size(name, width - 1 - end_cells)}~{set_cell_size(name[::-1], end_cells)[::-1]}"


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
    for state in ("absent", "draining") if cluster else ():
        yield from (f"node {name!r} is {state}" for name in cluster[f"{state}_nodes"])
    if cluster and cluster["units_short_of_replicas"]:
        yield f"{cluster['units_short_of_replicas']:,} units are short of replicas"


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
            format_size(stream["bytes_put"]),
            format_size(stream["bytes_held"]),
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
