"""Rows of a spilled unit are read, and lost, one by one."""

import random

import psutil
import pytest
import torch

import streamq
from streamq.engine.durable.inspection import inspect_directory
from tests.support import drain, eventually, payload, until_equal, used_bytes
from tests.tiers.helpers import (
    KiB,
    MiB,
    check_rows,
    consume_groups,
    damage_row,
    put_rows,
    put_scattered,
    segments,
    settled,
    spill_stats,
)


@pytest.mark.parametrize("durable", [False, True])
async def test_a_scattered_backlog_reads_about_its_own_bytes(start, tmp_path, durable):
    sq = await start("4MiB", spill_dir=tmp_path / "spill", data_dir=tmp_path / "data")
    stream = await sq.stream("s", durable=durable)
    keys, nbytes = await put_scattered(stream, 40 * MiB)
    await settled(sq)
    readers = psutil.Process((await sq.stats())["engine"]["pid"]), psutil.Process()
    before = sum(process.io_counters().read_chars for process in readers)
    assert sorted(await consume_groups(stream)) == sorted(keys)
    assert 0.8 * nbytes < sum(process.io_counters().read_chars for process in readers) - before < 1.5 * nbytes
    await until_equal(lambda: used_bytes(sq), 0)
    await until_equal(lambda: segments(tmp_path), [])


async def test_prefetch_brings_the_rows_that_come_next_and_not_their_units(start, tmp_path):
    sq = await start("2MiB", spill_dir=tmp_path)
    await put_scattered(stream := await sq.stream("s"), 12 * MiB)
    await settled(sq)
    async with stream.consume(["x"], group_by="g", group_size=4, batch_size=4, prefetch=0, timeout=30) as batches:
        await anext(batches)

        async def is_ahead():
            return await spill_stats(sq, "read_bytes") > 256 * KiB

        await eventually(is_ahead)
        assert (await settled(sq))["read_bytes"] < MiB


@pytest.mark.parametrize("batch_size", [3, 96])
async def test_a_bad_byte_loses_only_its_own_sample(start, tmp_path, batch_size):
    """With a batch that is larger than the memory, it is the client that meets the damage."""
    sq = await start("1MiB", spill_dir=tmp_path / "spill")
    stream, keys = await sq.stream("s", keep=True), [f"k{i}" for i in range(192)]
    for first in range(0, 192, 8):
        await put_rows(stream, keys[first : first + 8], 16 * KiB)
    await settled(sq)
    hit = [key for key in keys[3::20] if damage_row(tmp_path, payload(key, 16 * KiB))]
    assert len(hit) > 4
    await stream.finish()
    left = [key for key in keys if key not in hit]
    assert await drain(stream, batch_size=batch_size, on_lost="skip") == left
    with pytest.raises(streamq.SampleLost) as caught:
        await stream.get(keys)
    assert caught.value.keys == hit

    await sq.checkpoint(tmp_path / "saved")
    assert inspect_directory(str(tmp_path / "saved"))["streams"]["s"]["damaged_keys"] == hit
    await sq.restore(tmp_path / "saved")
    await check_rows(stream, random.Random(0).sample(left, len(left)))
    with pytest.raises(streamq.SampleLost):
        await stream.get(hit[:1])


async def test_a_checkpoint_that_lacks_a_row_sets_aside_the_one_that_has_it(start, tmp_path):
    sq, saved = await start("1MiB", spill_dir=tmp_path / "spill"), tmp_path / "saved"
    stream, keys = await sq.stream("s", keep=True), [f"k{i}" for i in range(128)]
    for first in range(0, 128, 8):
        await put_rows(stream, keys[first : first + 8], 16 * KiB)
    await settled(sq)
    await sq.checkpoint(saved)
    assert any(damage_row(tmp_path / "spill", payload(key, 16 * KiB)) for key in keys[3::8])
    await sq.checkpoint(saved)
    await sq.checkpoint(saved)
    (older,) = saved.glob("set-aside-*")
    assert inspect_directory(str(older))["intact"] and not inspect_directory(str(saved))["intact"]
    assert {path.name for path in older.glob("*.seg")}.isdisjoint(path.name for path in saved.glob("*.seg"))
    await sq.restore(older)
    await check_rows(stream, keys)


async def test_damage_in_a_checkpoint_or_a_data_directory_is_named_by_sample(no_leaks, tmp_path):
    keys = [f"k{i}" for i in range(8)]
    async with streamq.start(memory="4MiB", data_dir=tmp_path / "data") as sq:
        await put_rows(await sq.stream("s", durable=True, keep=True), keys, 8 * KiB)
        await sq.checkpoint(tmp_path / "saved")
    for name in ("data", "saved"):
        assert damage_row(tmp_path / name, payload("k5", 8 * KiB))
        assert inspect_directory(str(tmp_path / name))["streams"]["s"]["damaged_keys"] == ["k5"]
    async with streamq.start(memory="4MiB", data_dir=tmp_path / "data") as sq:
        with pytest.raises(streamq.StorageError, match="damaged"):
            await sq.restore(tmp_path / "saved", streams=["s"])
        with pytest.raises(streamq.SampleLost) as caught:
            await (stream := await sq.stream("s")).get(keys)
        assert caught.value.keys == ["k5"]
        await check_rows(stream, [key for key in keys if key != "k5"])
        await stream.put("k5", {"x": torch.arange(3)})
        assert (await stream.get(keys))["x"][5].tolist() == [0, 1, 2]


async def test_a_damaged_shared_value_loses_only_its_samples_and_is_not_shared_again(no_leaks, tmp_path):
    images = {name: payload(name, 600 * KiB) for name in "ab"}

    async def put(stream, *keys):
        await stream.put_many(keys, {"x": [images[key[0]] for key in keys], "n": [*keys]})

    async def check(stream, *keys):
        with pytest.raises(streamq.SampleLost) as caught:
            await stream.get(["a0", "b0", "a1", "b1"])
        assert caught.value.keys == ["a0", "a1"] and (await stream.get(["a0"], ["n"]))["n"] == ["a0"]
        assert all(x.equal(images[key[0]]) for key, x in zip(keys, (await stream.get(keys))["x"], strict=True))

    async with streamq.start(memory="16MiB", data_dir=tmp_path) as sq:
        await put(await sq.stream("s", durable=True, keep=True), "a0", "b0", "a1", "b1")
    assert damage_row(tmp_path, images["a"])
    async with streamq.start(memory="16MiB", data_dir=tmp_path) as sq:
        await put(stream := await sq.stream("s"), "b2")
        await check(stream, "b0", "b1", "b2")
        await put(stream, "a2")
        await check(stream, "a2")
    async with streamq.start(memory="16MiB", data_dir=tmp_path) as sq:
        await put(stream := await sq.stream("s"), "a3")
        await check(stream, "a2", "a3", "b0")
