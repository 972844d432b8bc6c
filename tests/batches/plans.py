"""Batches from plans that are made by hand, over units that a real engine holds."""

import uuid

from streamq.client.batch.batch import Batch
from streamq.client.batch.padding_options import take_layouts
from streamq.client.connection.link import Hold
from streamq.client.stream import slot_for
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
    plan.keys, plan.versions, plan.pieces = [f"k{at}" for at in range(len(rows))], [9] * len(rows), []
    plan.tags, plan.step = options.pop("tags", [None] * len(rows)), options.pop("step", None)
    plan.group_by, plan.shared = options.pop("group_by", None), list(range(len(plan.units))) if shared else []
    for at, row in enumerate(rows):
        if isinstance(row, list):
            lengths = [0 if values[i] is None else len(values[i]) for i in row]
            plan.chunks.append(p.Chunked(at, "x", at not in unsealed, lengths, row))
        plan.pieces += [p.Piece(cells[i][0], 0, cells[i][1], at, 1) for i in (row if isinstance(row, list) else [row])]
    hold = Hold(stream._channel.link, p.Release(plan.id))
    if not rows:
        plan.units, plan.fieldsets, plan.pools = [], [], []
    try:
        return Batch(stream._context.reader.land(hold, plan, {}, slot, copy, take_layouts(["x"], options)), lease)
    finally:
        await stream.delete(keys)
