"""`scan` and `keep_last`."""

import asyncio
import uuid

import pytest
import torch

import streamq
from tests.support import drain, eventually, fill, payload, task_stats, used_bytes


async def keys_in(stream, **options):
    return [key async for batch in stream.scan(**options) for key in batch.keys]


async def test_a_field_that_a_sample_lacks_is_none_and_the_column_keeps_its_type(stream):
    await stream.put("a", {"ids": torch.arange(3), "reward": torch.tensor(0.5)}, tags={"uid": 1}, version=3)
    await stream.put("b", {"ids": torch.arange(2), "text": "hi"})
    await stream.append("c", {"ids": torch.arange(4)}, version=7)
    await stream.put("d", {}, tags={"uid": 2})
    first, last = [batch async for batch in stream.scan(batch_size=3)]
    assert (first.keys, first.versions, first.tags) == (["a", "b", "c"], [3, None, 7], [{"uid": 1}, {}, {}])
    assert first["ids"].values.tolist() == [0, 1, 2, 0, 1, 0, 1, 2, 3] and first["text"] == [None, "hi", None]
    assert first["reward"][0] == 0.5 and first.valid("reward").tolist() == [True, False, False]
    assert first.sealed("ids") == [True, True, False] and first.chunks("ids")[2] == [(0, 4, 7)]
    assert last.fields == first.fields and last["ids"].shapes == [None] and last["reward"].isnan().all()
    [named] = [batch async for batch in stream.scan(["text", "nobody"])]
    assert named.fields == ["text", "nobody"] and named["nobody"] == [None] * 4


async def test_a_scan_of_a_changing_stream_ends_and_has_each_sample_that_stayed_once(client, stream):
    keys = [f"k{i}" for i in range(3000)]
    await stream.put_many(keys, {"n": torch.arange(3000)})
    seen = []
    async for batch in stream.scan(batch_size=1100):
        assert batch["n"].tolist() == [int(key[1:]) for key in batch.keys]
        seen.append(batch.keys)
        await stream.delete(keys[1::2])
        await stream.put(f"new{len(seen)}", {"n": torch.tensor(0)})
    assert seen == [keys[:1100], keys[1100::2]]
    assert (await client.stats())["streams"][stream.name]["tasks"] == {}


async def test_scans_beside_a_trainer_never_fail_and_take_nothing_from_it(client, stream):
    async def produce():
        await fill(stream, 150)
        await stream.finish()

    work = asyncio.gather(produce(), drain(stream))
    while not work.done():
        async for batch in stream.scan(batch_size=5):
            assert all(torch.equal(row, payload(key)) for key, row in zip(batch.keys, batch["x"], strict=True))
    assert len((await work)[1]) == await task_stats(client, stream, "acked") == 150


async def test_a_scan_does_not_let_its_client_join_another_attempts_chunks(client, stream):
    async with streamq.connect(client.address) as other:
        await (await other.stream(stream.name)).append("k", {"ids": [1]})
    assert await keys_in(stream) == ["k"]
    with pytest.raises(streamq.SchemaError, match="another attempt"):
        await stream.append("k", {"ids": [2]})


async def test_the_last_samples_stay_readable_whether_acknowledged_or_dropped_but_not_if_deleted(client):
    stream = await client.stream(uuid.uuid4().hex, tasks=["default"], keep_last=3)
    keys = await fill(stream, 7)
    async with stream.consume(["x"], batch_size=4) as batches:
        await (await anext(batches)).ack()
    await stream.drop(["k4"])
    await stream.delete(["k5"])
    assert await keys_in(stream) == ["k2", "k3", "k4", "k6"]
    assert torch.equal((await stream.get(["k6", "k2"]))["x"][1], payload("k2"))
    with pytest.raises(streamq.SampleNotFound, match="too late"):
        await stream.put("k3", {"y": 1})
    with pytest.raises(streamq.SchemaError, match="keep_last=3"):
        await client.stream(stream.name, keep_last=4)
    await stream.delete(keys)
    assert await keys_in(stream) == []


async def test_kept_samples_give_way_to_writers_and_are_left_out_of_a_checkpoint(start, tmp_path):
    sq = await start(memory="4MiB", data_dir=tmp_path / "data")
    stream = await sq.stream("s", keep_last=1000, durable=True, schema={"n": torch.int8})
    draining = asyncio.ensure_future(drain(stream))
    keys = await fill(stream, 60, 200_000)
    await stream.finish()
    assert await draining == keys
    assert 5 < len(kept := await keys_in(stream)) < 21 and kept == keys[-len(kept) :]
    await sq.checkpoint(tmp_path / "saved")
    assert sum(file.stat().st_size for file in (tmp_path / "saved").iterdir()) < 100_000
    await (await sq.stream("other")).put("big", {"x": payload("big", 3_000_000)}, timeout=30)
    await sq.delete_stream("other")
    await sq.restore(tmp_path / "saved")
    assert await keys_in(stream) == []
    await eventually(lambda: _is_empty(sq))
    for option in {"keep_last": 1}, {"schema": {"n": torch.int64}}:
        with pytest.raises(streamq.SchemaError):
            await sq.stream("s", **option)


async def test_a_checkpoint_has_a_heavy_value_that_a_kept_sample_shares_with_one_that_is_held(client, tmp_path):
    stream, image = await client.stream(uuid.uuid4().hex, tasks=["default"], keep_last=4), torch.rand(300_000)
    for key in "ab":
        await stream.put(key, {"x": {"image": image}})
    await stream.drop(["a"])
    await client.checkpoint(tmp_path / "saved", streams=[stream.name])
    await client.delete_stream(stream.name)
    await client.restore(tmp_path / "saved")
    assert torch.equal((await (await client.stream(stream.name)).get(["b"]))["x"][0]["image"], image)


async def _is_empty(sq):
    return not await used_bytes(sq)
