"""What version 1 wrote can still be read, whole."""

import shutil
import typing
from pathlib import Path

import pytest
import torch

import streamq
from streamq.engine.catalog.records import AnyRecord, Needed, Removed, Unseen
from streamq.engine.durable.inspection import inspect_directory
from streamq.engine.durable.journal_file import read_records
from tests.durability.fixtures.make import REPLAY, VALUES, ranks, replica
from tests.support import assert_same, task_stats

V1 = Path(__file__).parent / "fixtures" / "v1"


def test_the_fixture_has_every_record():
    assert {type(record) for kind in ("data", "ranks") for record in read_records(V1 / kind)} == set(
        typing.get_args(AnyRecord)
    ) - {Needed, Removed, Unseen}


@pytest.mark.parametrize("kind", ["checkpoint", "data"])
async def test_version_1_opens_whole(start, tmp_path, kind):
    directory = shutil.copytree(V1 / kind, tmp_path / kind)
    assert inspect_directory(str(directory))["intact"]
    sq = await start(data_dir=directory if kind == "data" else tmp_path / "new")
    if kind == "checkpoint":
        await sq.restore(directory)
    await check_values(await sq.stream("values", keep=True))
    await check_groups(sq, await sq.stream("groups"))
    await check_replay(await sq.stream("replay"))


async def test_version_1_has_where_ranks_stood(start, tmp_path):
    sq = await start(data_dir=shutil.copytree(V1 / "ranks", tmp_path / "ranks"))
    first, second = ranks(await sq.stream("apart"))
    async with first, second:
        for batches, keys in (first, ["a-0", "a-1"]), (second, ["b-0", "b-1"]):
            assert (await anext(batches)).keys == keys
            with pytest.raises(streamq.SampleLost, match="out of memory"):
                await anext(batches)


async def check_values(stream):
    assert (await stream.list_tags()).tags == {"all": {"list": [1, "a"]}, "survivor": {}, "growing": {}}
    batch = await stream.get(["all"], list(VALUES))
    assert_same({name: batch[name][0] for name in VALUES}, VALUES)
    assert batch.versions == [3]
    batch = await stream.get(["survivor", "growing"], ["x"])
    assert_same(list(batch["x"]), [torch.ones(3), torch.tensor([0.0, 0.0, 1.0])])
    assert (batch.chunks("x")[1], batch.sealed("x")) == ([(0, 2, 1), (2, 1, 2)], [True, False])
    values, rows = (await stream.get(["all", "survivor"], ["prompt"])).shared("prompt")
    assert_same([list(values), rows], [[torch.arange(9)], [0, 0]])


async def check_groups(sq, stream):
    assert (await sq.stats())["streams"]["groups"]["version"] == 5
    await stream.put("broken-1", {"x": torch.tensor(7)}, tags={"g": "broken"})
    first, second = replica(stream)
    async with first, second:
        for batch in await anext(first), await anext(second):
            assert (batch.step, batch.keys, batch["x"].tolist()) == (0, ["a-0", "a-1", "b-0", "b-1"], [2, 3, 4, 5])
        for batches in first, second:
            with pytest.raises(streamq.SampleLost, match="out of memory"):
                await anext(batches)
        await stream.finish()
        assert await anext(first, None) is None
    stats = await task_stats(sq, stream)
    assert (stats["held"], stats["acked"]) == (0, 2)
    assert [(drop.reason, drop.group) for drop in (await stream.list_drops()).drops] == [
        ("stale", "old"),
        ("failed", None),
        ("group_failed", "broken"),
        ("rejected", "a"),
        ("group_late", None),
    ]


async def check_replay(stream):
    async with stream.consume(["x"], **REPLAY) as batches:
        assert (await anext(batches)).keys == ["used"]
        await (await anext(batches)).retry()
        with pytest.raises(streamq.SampleLost, match="'tried'"):
            await anext(batches)
        assert [batch async for batch in batches] == []
