"""Forks, chunks that follow a prefix, and deleted fields."""

import asyncio
import contextlib

import numpy as np
import pytest
import torch

import streamq
import streamq.sync
from tests.support import assert_same, eventually
from tests.tiers.helpers import bytes_in

KiB = 1 << 10
FORMS = {
    "tensor": torch.tensor,
    "matrix": lambda items: torch.tensor(items, dtype=torch.bfloat16)[:, None].repeat(1, 2),
    "array": np.array,
    "list": list,
    "text": lambda items: "".join(chr(0x4E00 + item) for item in items),
}


def episode(*items):
    return {name: form(list(items)) for name, form in FORMS.items()}


def noise(nbytes, seed):
    return torch.rand(nbytes // 4, generator=torch.Generator().manual_seed(seed))


async def test_a_chunk_follows_a_whole_value_without_reading_it(start):
    sq, value = await start("16MiB"), noise(1024 * KiB, 0)
    stream = await sq.stream("s")
    await stream.put("k", {"tensor": value, "array": value.numpy()})
    await stream.append("k", {"tensor": value[:2], "array": value[:2].numpy()}, offset=len(value))
    assert 0 < sum(path["bytes"] for path in (await sq.stats())["activity"]["paths"].values()) < KiB
    batch, grown = await stream.get(["k"]), torch.cat([value, value[:2]])
    assert_same([batch["tensor"][0], batch["array"][0]], [grown, grown.numpy()])


async def has(stream, key, expected):
    batch = await stream.get([key])
    assert sorted(batch.fields) == sorted(expected)
    for name, value in expected.items():
        assert_same(batch[name][0], value)


async def used(sq):
    return (await sq.stats())["memory"]["used_bytes"]


async def until_under(sq, nbytes):
    async def is_under():
        return await used(sq) < nbytes

    await eventually(is_under)


@pytest.mark.parametrize("origin", ["unsealed", "sealed", "whole", "put_shared"])
async def test_samples_go_their_own_ways_from_one_prefix(stream, origin):
    if origin == "put_shared":
        await stream.put_shared(["a", "b"], episode(1, 2), tags={"uid": 7}, version=3)
    else:
        write = stream.put if origin == "whole" else stream.append
        await write("root", episode(1, 2), tags={"uid": 7}, version=3, **{"seal": True} if origin == "sealed" else {})
        await stream.fork("root", ["a", "b"])
        await stream.delete(["root"])
    await asyncio.gather(stream.append("a", episode(3), version=4), stream.append("b", episode(4), restart=True))
    await stream.fork("a", ["c"], ["tensor", "text"], tags={"depth": 2})
    await stream.append("a", episode(5), offset=3, seal=True)
    await stream.append("b", episode(6, 7), restart=True, offset=2)
    await stream.append("c", {"tensor": torch.tensor([8])})
    await has(stream, "a", episode(1, 2, 3, 5))
    await has(stream, "b", episode(1, 2, 6, 7))
    await has(stream, "c", {"tensor": torch.tensor([1, 2, 3, 8]), "text": episode(1, 2, 3)["text"]})
    batch = await stream.get(["a", "c"], ["tensor"])
    assert batch.chunks("tensor") == [[(0, 2, 3), (2, 1, 4), (3, 1, None)]] * 2
    assert (batch.sealed("tensor"), batch.versions) == ([True, False], [3, 3])
    assert batch.tags == [{"uid": 7}, {"uid": 7, "depth": 2}]
    with pytest.raises(streamq.SchemaError, match="is sealed"):
        await stream.append("a", episode(9))


async def test_a_whole_value_is_followed_only_by_a_chunk_that_fits_and_means_to(stream):
    await stream.put("own", {"x": torch.ones(2, 3)})
    for offset in None, 0:
        with pytest.raises(streamq.SchemaError, match="give offset= its length"):
            await stream.append("own", {"x": torch.ones(2, 3)}, offset=offset)
    with pytest.raises(streamq.SchemaError, match=r"made of tensors of shape \(\*, 3\)"):
        await stream.append("own", {"x": torch.ones(1, 4)}, offset=2)
    assert (await stream.get(["own"])).sealed("x") == [True]
    await stream.append("own", {"x": torch.zeros(1, 3)}, offset=2)
    await has(stream, "own", {"x": torch.tensor([[1.0] * 3] * 2 + [[0.0] * 3])})
    await stream.put_shared(["a"], {"x": None, "n": 5})
    with pytest.raises(streamq.SchemaError, match="no first dimension"):
        await stream.append("a", {"n": [6]})
    await stream.append("a", {"x": torch.ones(1, 3)})
    await has(stream, "a", {"x": torch.ones(1, 3), "n": 5})


async def test_a_fork_that_cannot_be_made_changes_nothing(stream):
    await stream.put_many(["root", "taken"], {"x": [1, 2]})
    await stream.mark_failed("bad", "boom")
    for error, why, *arguments in [
        (streamq.SampleNotFound, "no key 'absent'", "absent", ["a"]),
        (streamq.SampleNotFound, "no field 'y'", "root", ["a"], ["y"]),
        (streamq.SchemaError, "'taken', which exists", "root", ["a", "taken"]),
        (streamq.SchemaError, "marked failed: boom", "bad", ["a"]),
        (streamq.SchemaError, "", "root", "ab"),
    ]:
        with pytest.raises(error, match=why or None):
            await stream.fork(*arguments)
    assert list((await stream.list_tags()).tags) == ["root", "taken", "bad"]
    await stream.submit("root", {"x": 3})
    await stream.fork("root", ["a"])
    await has(stream, "a", {"x": 3})


@pytest.mark.parametrize("options", [{}, {"group_by": "uid", "group_size": 2}], ids=["plain", "groups"])
async def test_a_prefix_that_waits_for_a_batch_may_grow_and_one_in_a_batch_may_not(stream, options):
    async with stream.consume(["x"], batch_size=4, timeout=30, **options) as batches:
        waiting = asyncio.ensure_future(anext(batches))
        await stream.put_shared(["a", "b"], {"x": [1]}, tags={"uid": 0})
        await stream.append("a", {"x": [2]})
        await stream.put_shared(["c", "d"], {"x": [3]}, tags={"uid": 1})
        await stream.append("a", {"x": [4]}, seal=True)
        batch = await waiting
        assert dict(zip(batch.keys, batch["x"], strict=True)) == {"a": [1, 2, 4], "b": [1], "c": [3], "d": [3]}
        with pytest.raises(streamq.SchemaError, match="task 'default' has it in a batch"):
            await stream.append("b", {"x": [5]})


async def test_a_deleted_field_stays_for_the_tasks_that_are_yet_to_get_it(sq):
    stream = await sq.stream("s", tasks=["score", "late", "train"])
    keys, images = list("abcd"), [noise(256 * KiB, seed) for seed in range(4)]
    await stream.put_many(keys, {"image": images, "x": torch.arange(4)})
    async with stream.consume(["image"], task="score", batch_size=4, ack="manual") as batches:
        batch = await anext(batches)
        await stream.delete([*keys, "absent"], fields=["image", "unknown"])
        assert (await stream.get(keys)).fields == ["x"]
        await batch.retry()
        assert_same(list((batch := await anext(batches))["image"]), images)
        await batch.ack()
    async with stream.consume(["image"], task="late", batch_size=4) as batches:
        assert_same(list((await anext(batches))["image"]), images)
    async with stream.consume(["x"], task="train", batch_size=4) as batches:
        await until_under(sq, 64 * KiB)
        await stream.put("a", {"image": images[1]})
        await has(stream, "a", {"image": images[1], "x": torch.tensor(0)})
        assert (await anext(batches))["x"].tolist() == [0, 1, 2, 3]


async def test_large_values_inside_a_prefix_are_shared_by_forks_and_by_what_keep_last_keeps(sq):
    stream = await sq.stream("s", tasks=["train"], keep_last=2)
    turns = [{"image": noise(1024 * KiB, 1), "ids": torch.arange(16 * KiB)}, {"image": noise(32 * KiB, 2)}]
    await stream.put("root", {"turns": turns[:1], "inputs": turns[0], "x": 0})
    await stream.fork("root", ["a", "b"])
    await stream.append("a", {"turns": turns[1:]}, seal=True)
    await stream.delete(["root"])
    async with stream.consume(["turns"], task="train", batch_size=2) as batches:
        batch = await anext(batches)
        assert_same(dict(zip(batch.keys, batch["turns"], strict=True)), {"b": turns[:1], "a": turns})
    assert await used(sq) < 1280 * KiB
    await stream.delete(["a", "b"], ["inputs"])
    await stream.delete(["b"], ["turns"])
    await has(stream, "a", {"turns": turns, "x": 0})
    async with contextlib.aclosing(stream.scan(batch_size=1)) as scan:
        await anext(scan)
        await stream.delete(["a"], ["turns"])
        assert [batch["x"] async for batch in scan] == [[0]]
    await until_under(sq, 16 * KiB)
    await has(stream, "a", {"x": 0})


async def test_a_value_is_stored_once_until_its_last_sample_deletes_it_even_across_a_restart(start, tmp_path):
    small, large, rest = noise(400 * KiB, 1), noise(2048 * KiB, 2), noise(KiB, 3)
    keys = [f"fork{i}" for i in range(8)]
    async with streamq.start(memory="64MiB", data_dir=tmp_path / "data") as sq:
        stream = await sq.stream("s", keep=True, durable=True)
        await stream.put_many(["root", "other"], {"small": [small, rest], "large": [large, rest], "rest": [rest, rest]})
        before = await used(sq)
        await stream.fork("root", keys)
        await stream.append(keys[0], {"large": rest, "rest": rest}, seal=True)
        assert await used(sq) < before + 16 * KiB
        await stream.delete(["root"])
        await stream.delete(keys[1:], ["small", "large"])
        await sq.checkpoint(tmp_path / "saved")
    grown = {"small": small, "large": torch.cat([large, rest]), "rest": torch.cat([rest, rest])}
    sq = await start(data_dir=tmp_path / "data")
    stream = await sq.stream("s")
    await has(stream, keys[0], grown)
    assert_same([chunk.value async for chunk in stream.follow(keys[0], "large")], [large, rest])
    await stream.delete(keys[:1], ["small", "large"])
    await until_under(sq, 64 * KiB)
    await eventually(lambda: bytes_in(tmp_path / "data") < 128 * KiB)
    await has(stream, "other", {"small": rest, "large": rest, "rest": rest})
    await has(stream, keys[1], {"rest": rest})
    await sq.restore(tmp_path / "saved")
    await has(stream, keys[0], grown)
    await has(stream, keys[1], {"rest": rest})


async def test_fields_are_deleted_from_what_has_spilled(start, tmp_path):
    sq = await start(memory="4MiB", spill_dir=tmp_path)
    stream, keys = await sq.stream("s", keep=True), [str(number) for number in range(32)]
    for number, key in enumerate(keys):
        await stream.put(key, {"image": noise(256 * KiB, number), "inputs": {"x": noise(KiB, number)}})
    await stream.delete(keys, ["image"])
    await eventually(lambda: bytes_in(tmp_path) < 256 * KiB)
    await until_under(sq, 256 * KiB)
    assert_same((await stream.get(keys))["inputs"], [{"x": noise(KiB, number)} for number in range(32)])


async def test_fields_that_spill_just_after_they_are_deleted_leave_the_disk(start, tmp_path):
    sq = await start(memory="4MiB", spill_dir=tmp_path)
    stream, keys = await sq.stream("s", keep=True), [str(number) for number in range(32)]
    for number, key in enumerate(keys):
        await stream.put(key, {"image": noise(256 * KiB, number), "inputs": {"x": noise(KiB, number)}})
        await stream.delete([key], ["image"])
    await eventually(lambda: bytes_in(tmp_path) < 256 * KiB)
    assert_same((await stream.get(keys))["inputs"], [{"x": noise(KiB, number)} for number in range(32)])


def test_the_blocking_twins(shared_address, no_leaks):
    with streamq.sync.connect(shared_address) as sq:
        stream = sq.stream("blocking forks")
        stream.put("root", {"x": [1], "y": 2})
        stream.fork("root", ["a"])
        stream.append("a", {"x": [2]})
        stream.delete(["a"], fields=["y"])
        batch = stream.get(["a"])
        assert (batch.fields, batch["x"]) == (["x"], [[1, 2]])
        sq.delete_stream(stream.name)
