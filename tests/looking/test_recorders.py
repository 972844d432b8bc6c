"""A durable stream's samples stay for its recorders once every task is done with them. Nobody else may notice."""

import shutil

import pytest

import streamq
from streamq.client.archive.calls import scanner_for
from streamq.engine.catalog import scans
from tests.durability.inprocess import engine_here
from tests.support import until_equal, used_bytes


async def recorder_of(stream):
    """It reads only when it is told to. Returns it, and the keys of its first page."""
    recorder = scanner_for(stream._channel, stream._read, None, None, order="leaving")
    return recorder, await page_of(recorder)


async def page_of(recorder):
    return [seen.found.key for seen in await recorder.next_page()]


async def take(stream, count):
    async with stream.consume(["x"], batch_size=count, ack="manual", prefetch=0, timeout=30) as batches:
        values = list((batch := await anext(batches))["x"])
        await batch.ack()
    return values


async def test_a_sample_that_only_a_recorder_needs_takes_no_write_and_its_key_is_free_after_a_rewind(tmp_path):
    async with engine_here(data_dir=tmp_path) as sq:
        stream = await sq.stream("s", tasks=["default"], durable=True)
        recorder, _ = await recorder_of(stream)
        await stream.put_many(["taken", "rewound"], {"x": [1, 2]}, version=5)
        assert await take(stream, 1) == [1]
        with pytest.raises(streamq.SampleNotFound, match="too late"):
            await stream.put("taken", {"x": 3})
        await stream.advance(4, rewind=True)
        await stream.put_many(["taken", "rewound"], {"x": [4, 5]}, version=4)
        assert await page_of(recorder) == ["taken", "rewound"]
        assert await take(stream, 2) == [4, 5]


@pytest.mark.parametrize("returns", [True, False])
async def test_each_recorder_is_waited_for_after_a_restart(tmp_path, monkeypatch, returns):
    monkeypatch.setattr(scans, "STALLED_S", 3600)
    async with engine_here(data_dir=tmp_path / "data") as sq:
        stream = await sq.stream("s", tasks=["default"], durable=True)
        for _ in range(2):
            await recorder_of(stream)
        await stream.put_many(["a", "b"], {"x": [1, 2]})
        await take(stream, 2)
        shutil.copytree(tmp_path / "data", tmp_path / "crashed")
    async with engine_here(data_dir=tmp_path / "crashed") as sq:
        stream = await sq.stream("s")
        for _ in range(1 + returns):
            recorder, keys = await recorder_of(stream)
            assert keys == ["a", "b"] and await page_of(recorder) == []
        if not returns:
            assert len((await stream.list_tags()).tags) == 2
            monkeypatch.setattr(scans, "STALLED_S", 0)
        await until_equal(lambda: used_bytes(sq), 0)
