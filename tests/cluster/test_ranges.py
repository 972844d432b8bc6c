"""Only a range of a value crosses the network, and only its blocks leave the other node's disk."""

import pytest
import torch

import streamq
from tests.cluster.rig import KiB, MiB
from tests.support import eventually
from tests.support.ranges import FIELDS, check_ranges, put_ballast, put_long
from tests.tiers.helpers import damage_row


async def test_ranges_and_context_parallel_shares_are_all_that_is_sent(cluster, tmp_path):
    await cluster.start(stores=1, memory="6MiB", spill_dir=True)
    head, store, bare, _ = cluster.hosts

    async def counts():
        """The catalog's own node holds the samples, so these are never stale."""
        node = await cluster.counter("nodes", head.name)
        return torch.tensor([node["bulk"]["sent_bytes"], node["spill"]["read_bytes"]])

    writer, *readers = await cluster.streams(head, store, bare)
    await writer.put_many(["a", "b"], {"x": (x := torch.randn(2, 16_000))})
    before = await counts()
    options = {"cp_size": 2, "cp_split": "zigzag", "cp_fields": ["x"], "batch_size": 2, "timeout": 30}
    async with (
        readers[0].consume(["x"], cp_rank=0, **options) as first,
        readers[1].consume(["x"], cp_rank=1, **options) as second,
    ):
        assert (await anext(first))["x"][1].equal(torch.cat([x[1, :4000], x[1, 12_000:]]))
        assert (await anext(second))["x"][0].equal(x[0, 4000:12_000])
    assert x.nbytes <= (await counts() - before)[0] < x.nbytes + KiB

    writer, *readers = await cluster.streams(head, store, bare, keep=True)
    await put_ballast(writer)
    rows = await put_long(writer)

    async def has_spilled():
        return await cluster.counter("nodes", head.name, "memory", "used_bytes") <= 4.5 * MiB

    await eventually(has_spilled)
    for index, field in enumerate(FIELDS):
        before = await counts()
        await check_ranges(readers[index % 2], rows, field, slice(9000, 13_096))
        sent, read = (await counts() - before).tolist()
        stored = 256 * KiB * (1 if field in ("equal", "shared") else 2)
        assert stored <= sent < stored + 2 * KiB and stored // 2 <= read < 2 * stored, field

    assert damage_row(tmp_path, rows["plain"][1][20_000:20_010])
    with pytest.raises(streamq.SampleLost) as caught:
        await readers[1].get(["a", "b"], ["plain"], ranges={"plain": slice(15_000, None)})
    assert caught.value.keys == ["b"]
