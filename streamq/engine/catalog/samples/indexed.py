"""Answers the drop-in's requests, which know a sample by an index as well as by its key."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter

from streamq.engine.catalog.records import Claimed, Unclaimed
from streamq.engine.catalog.samples.table import Table
from streamq.errors import SampleNotFound
from streamq.protocol import messages as p

_seq = attrgetter("seq")


def describe(table: Table, keys: Sequence[str]) -> p.Description:
    samples, masks = list(map(table.samples.get, keys)), dict[int, int]()
    fields = [None if sample is None else masks.setdefault(sample.mask, len(masks)) for sample in samples]
    tags = [None if sample is None else sample.tags for sample in samples]
    indexes = [-1 if sample is None else sample.seq - 1 for sample in samples]
    return p.Description(list(map(table.schema.names, masks)), fields, tags, indexes)


def locate(table: Table, indexes: Sequence[int]) -> list[str | None]:
    samples = list(table.samples.values())  # in the order of their indexes
    places = (bisect_left(samples, index + 1, key=_seq) for index in indexes)
    return [
        samples[at].key if at < len(samples) and samples[at].seq == index + 1 else None
        for at, index in zip(places, indexes, strict=True)
    ]


def survey(table: Table, request: p.Survey) -> p.Census | None:
    if not table.seq:
        return None
    samples, asked = table.samples.values(), {n: bit for n, bit in table.schema.bits.items() if n in request.fields}
    written = {name: [bool(sample.mask & bit) for sample in samples] for name, bit in asked.items()}
    claimed = table.claims.are_claimed(request.task)
    return p.Census([sample.seq - 1 for sample in samples], written, claimed, table.claims.created)


def claim(table: Table, request: p.Claim) -> tuple[list[str], p.Description] | None:
    """None if there is no batch yet, and the request waits for one."""
    claims, bits = table.claims, table.schema.bits
    earlier = claims.batch(request.task, request.ticket)
    keys = [sample.key for sample in earlier or ()]
    if earlier is not None and not keys:
        raise SampleNotFound(
            f"the rows that task {request.task!r} got for dp_rank/batch_index {request.ticket} have been cleared: "
            "clear rows once every rank has them, and use a batch_index again only after clear_partition()"
        )
    if not keys and all(name in bits for name in request.fields):
        need = table.schema.mask_of(request.fields)
        if samples := claims.choose(request.task, need, request.size, request.group):
            claims.take(request.task, request.ticket, samples)
            keys = [sample.key for sample in samples]
            table.log(Claimed(table.name, request.task, request.ticket, keys))
    return (keys, describe(table, keys)) if keys or not request.wait else None


def unclaim(table: Table, task: str | None) -> None:
    table.claims.reset(task)
    table.log(Unclaimed(table.name, task))
