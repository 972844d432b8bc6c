"""Padded and packed batches, on cards."""

import pytest
import torch

import streamq
from tests.batches.plans import land
from tests.paths.helpers import counting, names, slot_on
from tests.support import assert_same, payload


@pytest.mark.parametrize("source", ["cpu", "hbm"])
@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize(("rows", "fields"), [(2, 1), (64, 8)])
async def test_a_layout_lands_in_the_slot_in_a_few_transfers(card, kept, shared_address, source, layout, rows, fields):
    width = (1 << 17) // rows // fields
    values = [payload(key, 8 * (width - row % 7)) for row, key in enumerate(names(rows))]
    async with streamq.connect(shared_address, hbm="32MiB") as sq:
        stream, slot = await sq.stream(kept.name), slot_on(card)
        placed = [value.to(card) if source == "hbm" else value for value in values]
        await stream.put_many(names(rows), dict.fromkeys(names(fields, "f"), placed))
        options = {"layout": layout, "pad_value": -1, "pad_multiple": 16, "into": sq.register_buffers([slot])}
        with counting() as counts:
            async with stream.consume(names(fields, "f"), batch_size=rows, timeout=30, **options) as batches:
                column = (await anext(batches))[f"f{fields - 1}"]
                assert 0 <= column.values.data_ptr() - slot.data_ptr() < len(slot)
                column = column.to("cpu")
        await stream.delete(names(rows))
    assert counts["h2d"] <= 3
    assert_same(list(column), values)
    if layout == "padded":
        assert_same(column.values, torch.nn.utils.rnn.pad_sequence(values, True, -1))
        assert_same(column.mask, column.values >= 0)
    else:
        assert column.cu_seqlens[-1] == (column.values >= 0).sum() and len(column.values) % 16 == 0


@pytest.mark.parametrize("source", ["cpu", "hbm"])
@pytest.mark.parametrize("layout", ["ragged", "padded", "packed"])
async def test_a_shared_value_crosses_to_the_card_once(card, kept, shared_address, source, layout):
    values = [payload(key, 128 << 10) for key in names(3)]
    async with streamq.connect(shared_address, hbm="32MiB") as sq:
        stream, slot = await sq.stream(kept.name), slot_on(card)
        placed = [value.to(card) if source == "hbm" else value for value in values]
        with counting() as counts:
            batch = await land(stream, placed, [0, 1, 2] * 8, shared=True, into=slot, layout=layout)
    gaps = 68 << 10  # a transfer spans a gap between two units in the arena, if that is under 64 KiB
    once = (3 * 128 << 10) + gaps + (batch["x"].mask.numel() if layout == "padded" else 0)
    assert counts["h2d"] + counts["p2p"] <= 3 and counts["h2d_bytes"] + counts["p2p_bytes"] < once
    assert sum(choice.nbytes for choice in batch.paths) < once
    assert_same([row.cpu() for row in batch["x"]], values * 8)
    assert_same(batch["x"].values.cpu().flatten(), torch.cat(values * 8))


@pytest.mark.parametrize("source", ["cpu", "hbm"])
@pytest.mark.parametrize("layout", ["ragged", "padded", "packed"])
async def test_chunks_and_empty_batches_land_on_a_card(card, kept, shared_address, source, layout):
    values = [payload(key, 256) for key in names(100)]
    async with streamq.connect(shared_address, hbm="32MiB") as sq:
        stream, options = await sq.stream(kept.name), {"into": slot_on(card), "layout": layout}
        placed = [value.to(card) if source == "hbm" else value for value in values]
        with counting() as counts:
            batch = await land(stream, placed, [0, list(range(99, 0, -1))], **options)
        assert counts["h2d"] + counts["p2p"] <= 3
        assert_same([row.cpu() for row in batch["x"]], [values[0], torch.cat(values[:0:-1])])
        assert len((await land(stream, placed[:1], [], **options))["x"].values) == 0
