"""Ranges of rows: for `get`, and for context-parallel ranks."""

import asyncio
import contextlib
import random

import numpy as np
import pytest
import torch

import streamq
from streamq import sync
from streamq.errors import CapacityError, SampleNotFound, SchemaError, UsageError
from tests.batches.helpers import consume, together
from tests.support import until_equal
from tests.support.ranges import FIELDS, check_ranges, put_long


def moved(batch):
    return sum(choice.nbytes for choice in batch.paths)


async def test_only_the_range_of_each_kind_of_value_moves(stream):
    rows = await put_long(stream)
    for field in FIELDS:
        batch, nbytes = await check_ranges(stream, rows, field, slice(-1500, -500))
        once = nbytes // 2 if field in ("equal", "shared") else nbytes
        assert once <= moved(batch) < once + 256, field


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("length", [7, 40_000])
async def test_a_range_of_an_array_of_any_size_outlasts_its_batch(stream, length, copy):
    arrays, got = {"a": np.full(length, 1.0), "b": np.full(length, 2.0)}, {}
    for key, array in arrays.items():
        await stream.put(key, {"x": array})
        got[key] = (await stream.get([key], ["x"], ranges={"x": slice(2, None)}, copy=copy))["x"][0]
    for key, array in arrays.items():
        assert np.array_equal(got[key], array[2:])


@pytest.mark.parametrize("copy", [True, False])
async def test_ranges_are_those_of_python_slices(stream, copy):
    rows, rng = await put_long(stream), random.Random(0)

    def any_slice():
        return slice(*(rng.choice([None, 0, 4096, rng.randrange(-40_000, 40_000), 1 << 70]) for _ in range(2)))

    for field in FIELDS:
        for _ in range(6):
            await check_ranges(stream, rows, field, [any_slice(), any_slice()], copy=copy)


async def test_other_values_are_cut_too_and_the_rest_is_whole(stream):
    await stream.put_many(["a", "b"], {"x": [torch.arange(9), None], "list": [[1, 2, 3], None], "n": torch.ones(2)})
    await stream.put_shared(["a", "b"], {"prompt": torch.arange(5), "words": list("abc"), "none": None})
    for key in "ab":
        for piece in ("one ", "two ", "three"):
            await stream.append(key, {"text": piece})
    ranges = dict.fromkeys(["x", "list", "none"], slice(1, 3)) | {"text": slice(5, 7)}
    batch = await stream.get(["a", "b"], ranges=ranges | dict.fromkeys(["prompt", "words"], (slice(1), slice(2, 4))))
    assert batch["x"][0].tolist() == [1, 2] and batch["x"][1] is None and batch["n"].tolist() == [1, 1]
    assert (batch["list"], batch["text"], batch["none"]) == ([[2, 3], None], ["wo", "wo"], [None, None])
    for name, wanted in ("prompt", [[0], [2, 3]]), ("words", [["a"], ["c"]]):
        values, index = batch.shared(name)
        assert [list(values[number]) for number in index] == wanted
    assert batch[1:].ranges("text") == [streamq.Ranges(13, (range(5, 7),))] and batch.chunks("x")[0][0].length == 9
    with pytest.raises(UsageError, match="read whole"):
        batch.ranges("n")
    assert len(await stream.get([], ["x"], ranges={"x": []})) == 0


async def test_bad_ranges_are_refused(stream):
    await stream.put("a", {"x": torch.arange(9), "n": torch.tensor(1), "d": {"k": 1}})
    for ranges in slice(1), {"x": 3}, {"x": slice(0, 4, 2)}, {"x": slice(0.5)}, {"x": [slice(1)] * 2}, {"n": slice(1)}:
        with pytest.raises(UsageError, match="ranges"):
            await stream.get(["a"], ["x"], ranges=ranges)
    with pytest.raises(SampleNotFound, match="'y'"):
        await stream.get(["a"], ranges={"y": slice(1)})
    for name, why in ("n", "0-d"), ("d", "no first dimension"):
        with pytest.raises(SchemaError, match=why):
            (await stream.get(["a"], ranges={name: slice(1)}))[name]


def test_the_blocking_get_takes_ranges(shared_address):
    with sync.connect(shared_address) as client:
        (stream := client.stream("ranged")).put("a", {"x": torch.arange(9)})
        slot = torch.zeros(128, dtype=torch.uint8)
        assert stream.get(["a"], ["x"], into=slot, ranges={"x": slice(7, None)})["x"][0].tolist() == [7, 8]
        stream.delete(["a"])


@contextlib.asynccontextmanager
async def parts(stream, fields, size, **options):
    async with contextlib.AsyncExitStack() as stack:
        consumers = (consume(stream, fields, cp_rank=rank, cp_size=size, **options) for rank in range(size))
        yield [await stack.enter_async_context(consumer) for consumer in consumers]


def padded(row, width, left=False):
    return torch.nn.functional.pad(row, (width - row.shape[-1], 0) if left else (0, width - row.shape[-1]), value=-1)


def share(whole, rank, size, split):
    chunks = whole.chunk(size * (1 + (split == "zigzag")), -1)
    return torch.cat([chunks[rank], chunks[-1 - rank]], -1) if split == "zigzag" else chunks[rank]


@pytest.mark.parametrize("split", ["contiguous", "zigzag"])
@pytest.mark.parametrize("layout", ["ragged", "padded", "left", "packed"])
async def test_context_parallel_ranks_get_their_share_of_the_whole_layout(stream, split, layout):
    """`positions` has its tokens in its last dimension."""
    rows, size = [torch.arange(length) + 100 * length for length in (25, 1, 12, 7)], 3
    fields = {"x": rows, "positions": [torch.stack([row, -row]) for row in rows], "image": [torch.ones(5)] * 4}
    await stream.put_many(list("abcd"), fields)
    names, options = ["x"], {}
    if layout != "ragged":
        names, left = ["x", "positions"], layout == "left"
        options = {"layout": "padded" if left else layout, "pad_value": -1, "pad_multiple": 4, "seq_dim": -1}
        options = {name: dict.fromkeys(names, value) for name, value in options.items()}
        options |= {"pad_side": dict.fromkeys(names, "left" if left else "right")}

    def expected(whole, rank):
        if layout == "ragged":
            count = size * (1 + (split == "zigzag"))
            shares = [share(padded(row, -(-len(row) // count) * count), rank, size, split) for row in whole]
            return torch.cat([row[row >= 0] for row in shares])
        if layout != "packed":
            return share(torch.stack([padded(row, 36, left) for row in whole]), rank, size, split)
        if split == "contiguous":
            return share(padded(torch.cat(whole, -1), 48), rank, size, split)
        return torch.cat([share(padded(row, -(-row.shape[-1] // 12) * 12), rank, size, split) for row in whole], -1)

    async with parts(stream, list(fields), size, cp_split=split, cp_fields=names, batch_size=4, **options) as consumers:
        for rank, batch in enumerate(await together(anext, consumers)):
            assert batch.keys == list("abcd") and batch["image"].shapes == [(5,)] * 4
            assert all(batch[name].values.equal(expected(fields[name], rank)) for name in names)
            for row, got, (length, ranges) in zip(rows, batch["x"], batch.ranges("x"), strict=True):
                assert length == len(row) and got.tolist() == [row[i] if i < length else -1 for r in ranges for i in r]
            if layout in ("padded", "left"):
                assert batch["x"].mask.equal(batch["x"].values >= 0)


async def test_a_step_is_done_when_every_part_of_every_rank_has_acknowledged_it(client, stream):
    async def acked():
        return (await client.stats())["streams"][stream.name]["tasks"]["default"]["acked"]

    await stream.put_many(["a", "b"], {"x": torch.randn(2, 8000)})
    options = {"cp_split": "zigzag", "cp_fields": ["x"], "world_size": 2, "replica_size": 2, "ack": "manual"}
    async with contextlib.AsyncExitStack() as stack:
        groups = (parts(stream, ["x"], 2, rank=seat // 2, replica_rank=seat % 2, **options) for seat in range(4))
        batches = await together(anext, [each for group in groups for each in await stack.enter_async_context(group)])
        assert [batch.keys for batch in batches] == [batches[0].keys] * 4 + [batches[4].keys] * 4
        assert batches[0].keys != batches[4].keys and all(16_000 <= moved(batch) < 16_100 for batch in batches)
        await asyncio.gather(*(batch.ack() for batch in batches[1:]))
        assert await acked() == 0
        with pytest.raises(UsageError, match="rank 1, replica_rank 0, cp_rank 1"):
            await anext(consume(stream, rank=1, replica_rank=0, cp_rank=1, cp_size=2, **options))
        with pytest.raises(SchemaError, match="cp_split"):
            other = options | {"cp_split": "contiguous"}
            await anext(consume(stream, rank=1, replica_rank=0, cp_rank=1, cp_size=2, **other))
        await batches[0].ack()
        await until_equal(acked, 2)


async def test_bad_context_parallel_options_are_refused_and_nothing_is_cut_short(stream):
    good = {"cp_rank": 0, "cp_size": 1, "cp_split": "zigzag", "cp_fields": ["x"]}
    bad = [{name: None} for name in good] + [{"cp_rank": 1}, {"cp_fields": ["y"]}, {"cp_fields": "x"}]
    for change in [*bad, {"cp_split": "ring"}, {"cp_size": 2, "layout": "padded", "pad_to": 6}]:
        with pytest.raises(UsageError, match=r"cp_|pad_to"):
            consume(stream, **good | change)
    await stream.put("a", {"x": torch.arange(9)})
    async with parts(stream, ["x"], 2, cp_split="zigzag", cp_fields=["x"], layout="padded", pad_to=8) as consumers:
        for consumer in consumers:
            with pytest.raises(CapacityError, match="pad_to=8"):
                await anext(consumer)
