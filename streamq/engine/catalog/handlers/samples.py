"""Requests about the samples of one stream, which touch nothing else in the catalog."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from streamq.engine.catalog import abandoned
from streamq.engine.catalog.samples import indexed, links
from streamq.engine.catalog.samples.changelog import list_in_parts
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.waits import parts_to
from streamq.engine.slices import Work, slices
from streamq.protocol import messages as p


class Stored(Struct, gc=False):
    """A handler's result, when the answer says that a change to this stream has been made for good."""

    stream: Stream
    value: object = None


def _clear_unlinked(stream: Stream, _: int, request: p.ClearUnlinked) -> Work[Stored]:
    stale, cleared = set(request.stale), list[str]()
    for some in slices(list(stream.table.samples)):
        stream.delete(keys := links.unlinked(stream.table, some, stale))
        cleared += keys
        yield len(some)
    return Stored(stream, sorted(cleared))


def _unclaim(stream: Stream, _: int, request: p.Unclaim) -> Stored:
    indexed.unclaim(stream.table, request.task)
    return Stored(stream)


def _list_abandoned(stream: Stream, peer: int, request: p.ListAbandoned) -> Work[p.TagChanges]:
    samples = yield from abandoned.resumable(stream)
    return p.TagChanges((yield from list_in_parts(samples, parts_to(stream.table, peer, request.id))), [], "", True)


HANDLERS: dict[type, Callable[[Stream, int, Any], object]] = {
    p.Describe: lambda stream, _, request: indexed.describe(stream.table, request.keys),
    p.Inspect: lambda stream, _, request: links.inspect(stream.table, request),
    p.Locate: lambda stream, _, request: indexed.locate(stream.table, request.indexes),
    p.Survey: lambda stream, _, request: indexed.survey(stream.table, request),
    p.ClearUnlinked: _clear_unlinked,
    p.Unclaim: _unclaim,
    p.ListAbandoned: _list_abandoned,
}
