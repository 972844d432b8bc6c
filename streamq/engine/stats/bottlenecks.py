"""Says in words who waits on what. Names are quoted, so that no user's text can act on a terminal or a log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from heapq import nsmallest
from typing import Any, NamedTuple

from streamq.engine.catalog import stalls
from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.tasks.task import Task
from streamq.engine.stats.activity import Nodes
from streamq.sizes import format_size

# Causes come before their effects: a missing field fills the memory, and a slow task holds the producers back.
_KINDS = ("field", "batch", "room", "consumers", "transfer", "engine", "no_consumer", "pace", "producers")
_NOTABLE_SHARE = 0.1
_BUSY_SHARE = 0.9
_FIELDS_NAMED = 3
_LISTED_MAX = 16


class Found(NamedTuple):
    kind: str
    text: str
    share: float  # of the time that was spent waiting for it
    stream: str | None = None
    task: str | None = None


def ranked(found: Iterable[Found]) -> list[dict[str, Any]]:
    """The likeliest root cause first."""
    return [one._asdict() for one in nsmallest(_LISTED_MAX, found, lambda one: (_KINDS.index(one.kind), -one.share))]


def of_nodes(catalog: Catalog, nodes: Nodes, activity: Mapping[str, Any]) -> Iterator[Found]:
    if activity["cpu_share"] >= _BUSY_SHARE and activity["window_s"] >= 2:
        yield Found("engine", f"the engine is busy: it uses {activity['cpu_share']:.0%} of a core", 0.0)
    shares = {name: activity["nodes"][name]["room_wait_share"] for name in nodes}
    waiting = {name for name, node in nodes.items() if node["memory"]["waiting_writes"]}  # or about to be granted
    if full := [name for name, share in shares.items() if share >= _NOTABLE_SHARE or (share and name in waiting)]:
        name = max(full, key=shares.__getitem__)
        where = f" on node {name!r}" * (len(nodes) > 1) + f" and {len(full) - 1} more" * (len(full) > 1)
        text = f"puts wait for room{where}: {_fullness(nodes[name])}; {stalls.holders(catalog.streams.values())}"
        yield Found("room", text, shares[name])


def _fullness(node: Mapping[str, Any]) -> str:
    memory, spill = node["memory"], node["spill"]
    text = f"{format_size(memory['used_bytes'])} of memory={format_size(memory['budget_bytes'])} is in use"
    if spill["directory"] is None:
        return f"{text}, and there is no spill_dir"
    text += f", and {format_size(spill['used_bytes'])} of spill_limit={format_size(spill['limit_bytes'])}"
    return f"{text}, where writing fails ({spill['error']!r})" if spill["error"] else text


def of_stream(stream: Stream, activity: Mapping[str, Any]) -> Iterator[Found]:
    if (share := activity["pace_wait_share"]) >= _NOTABLE_SHARE:
        text = f"producers of stream {stream.name!r} wait in pace() for the trainer, at version {stream.table.version}"
        yield Found("pace", text, share, stream.name)
    if (held := len(stream.table.samples)) and not (stream.tasks or stream.keep):
        yield Found("no_consumer", f"stream {stream.name!r} has no task, and holds {_samples(held)}", 0.0, stream.name)
    for name, task in stream.tasks.items():
        if (found := _of_task(stream, task, activity["tasks"][name])) is not None:
            yield found._replace(text=f"{task.label} {found.text}", stream=stream.name, task=name)


def _of_task(stream: Stream, task: Task, activity: Mapping[str, float]) -> Found | None:
    if not task.consumers:
        held = task.ledger.held
        return Found("no_consumer", f"has no consumer, and holds {_samples(held)}", 0.0) if held else None
    starved, landing = activity["sample_wait_share"], activity["transfer_wait_share"]
    ready, size = len(task.backlog.ready), task.backlog.ready.batch_samples(task.consumers[0].options) or 1
    is_fed = ready >= size and not task.starved()  # whatever it waited for earlier in the window has come
    if starved >= max(landing, _NOTABLE_SHARE) and not is_fed:
        return Found(*_why_starved(stream, task, size), starved)
    if landing >= max(1 - landing - starved, _NOTABLE_SHARE):  # it spends longer on that than on its own work
        return Found("transfer", "waits on transfers: its batches are ready, and take time to land", landing)
    if is_fed:
        rate = activity["acked_per_s"]
        return Found("consumers", f"is behind: it has {_samples(ready)} ready, and takes {rate:,.1f} a second", 0.0)
    return None


def _why_starved(stream: Stream, task: Task, size: int) -> tuple[str, str]:
    """A field is to blame only if the samples that lack it would make up a batch, or no others can come."""
    backlog, consumer = task.backlog, (task.starved() or task.consumers)[0]
    counts_tokens = consumer.options.max_tokens is not None  # so `size` is only a guess
    is_short = counts_tokens or backlog.ready.count < size
    if (
        is_short
        and backlog.incomplete
        and (stream.table.closed or len(backlog.ready) + len(backlog.incomplete) >= size)
    ):
        (field, count), *others = sorted(backlog.lacking().items(), key=lambda item: -item[1])[:_FIELDS_NAMED]
        more = "".join(f", {count:,} lack {field!r}" for field, count in others)
        return "field", f"waits on {field!r}: {_samples(count)} lack{'s' * (count == 1)} it{more}"
    facts = task.explain(consumer).removeprefix(f"{task.label}: ")
    if (len(backlog.ready) >= size and not counts_tokens) or stream.table.closed:
        return "batch", f"cannot form a batch: {facts}"
    return "producers", f"waits on producers: {facts}"


def _samples(count: int) -> str:
    return f"{count:,} sample{'s' * (count != 1)}"
