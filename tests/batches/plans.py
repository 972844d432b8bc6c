"""Batches from plans that are made by hand, over units that a real engine holds."""

import uuid
from itertools import accumulate

from msgspec.structs import replace

from streamq.client.batch.batch import Batch
from streamq.client.batch.padding_options import take_layouts
from streamq.client.connection.link import Hold
from streamq.client.stream import slot_for
from streamq.paths.steps import finish
from streamq.protocol import messages as p


async def land(stream, values, rows, *, shared=False, unsealed=(), into=None, copy=True, lease=None, **options):
    """A batch with the field "x". Each of `rows` is an index into `values`, or a list of them, which are its chunks."""
    keys = [uuid.uuid4().hex for _ in values]
    await stream.put_many(keys[:2], {"x": values[:2]})
    if keys[2:]:
        await stream.put_many(keys[2:], {"x": values[2:]})
    slot = slot_for(into, copy)
    plan = await stream._channel.call(p.Get(0, stream.name, keys, ["x"], slot and slot.card and slot.card.vendor.kind))
    cells = [(piece.unit, piece.row + i) for piece in plan.pieces for i in range(piece.count)]
    pieces, chunks = [], []
    for at, row in enumerate(rows):
        if isinstance(row, list):
            lengths = [0 if values[i] is None else len(values[i]) for i in row]
            runs = [number for run in zip(accumulate(lengths), lengths, strict=True) for number in run]
            chunks.append(p.Chunked(at, "x", at not in unsealed, runs, row))
        pieces += [p.Piece(cells[i][0], 0, cells[i][1], at, 1) for i in (row if isinstance(row, list) else [row])]
    plan = replace(
        plan,
        keys=[f"k{at}" for at in range(len(rows))],
        versions=[9] * len(rows),
        pieces=pieces,
        chunks=chunks,
        tags=options.pop("tags", [None] * len(rows)),
        step=options.pop("step", None),
        group_by=options.pop("group_by", None),
        shared=list(range(len(plan.units))) if shared else [],
    )
    hold = Hold(stream._channel.link, p.Release(plan.id))
    if not rows:
        plan = replace(plan, units=[], fieldsets=[], pools=[])
    try:
        return Batch(finish(stream._context.reader.land(hold, plan, slot, copy, take_layouts(["x"], options))), lease)
    finally:
        await stream.delete(keys)
