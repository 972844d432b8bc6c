"""What each version wrote can still be read, whole."""

import asyncio
import shutil
import typing
from pathlib import Path

import msgspec
import pytest
import torch

import streamq
from streamq import Drop
from streamq.engine.catalog.records import AnyRecord, Claimed, Needed, Removed, Unclaimed, Unseen
from streamq.engine.durable.inspection import inspect_directory
from streamq.engine.durable.journal_file import VERSION, read_records
from streamq.inner.jobs import SHARED
from streamq.inner.tables import Census, Tables
from tests.durability.fixtures.make import GROUPS, HEAVY, REPLAY, VALUES, ranks, replica
from tests.support import assert_same, task_stats

FIXTURES = Path(__file__).parent / "fixtures"


def records_of(version):
    return [record for path in FIXTURES.glob(f"v{version}/*/streamq.journal") for record in read_records(path.parent)]


@pytest.mark.parametrize(("version", "later"), [(1, {Claimed, Needed, Removed, Unclaimed, Unseen}), (VERSION, set())])
def test_the_fixture_has_every_record(version, later):
    assert set(map(type, records_of(version))) == set(typing.get_args(AnyRecord)) - later


def fields_given(value):
    """The fields, at any depth, that are neither empty nor at their defaults."""
    if isinstance(value, msgspec.Struct):
        for field in msgspec.structs.fields(value):
            if (inner := getattr(value, field.name)) and inner != field.default:
                yield f"{type(value).__name__}.{field.name}"
                yield from fields_given(inner)
    elif isinstance(value, Drop):
        yield from (f"Drop.{name}" for name, inner in value._asdict().items() if inner)
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from fields_given(inner)


def test_version_2_has_the_fields_that_it_added():
    added = "TaskImage.reasons TaskImage.unseen TaskImage.grouping ChunksImage.author SampleImage.newest Put.writer"
    added += " Put.permits Edit.restart Dealt.grouping Rejected.reason Drop.detail TaskImage.fields"
    added += " StreamImage.id StreamImage.own ChunksImage.restarted"
    added += " Put.blobs SampleImage.blobs UnitImage.digest UnitImage.put_bytes"
    added += " Put.intent Edit.prefixes Deleted.fields SampleImage.extra ChunksImage.base"
    added += " Place.sums Place.stripes"
    assert set(added.split()) <= set(fields_given(records_of(2)))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["checkpoint", "data"])
async def test_it_opens_whole(start, tmp_path, kind, version):
    directory = shutil.copytree(FIXTURES / f"v{version}" / kind, tmp_path / kind)
    report = inspect_directory(str(directory))
    assert report["intact"] and report["format_version"] == version
    sq = await start(data_dir=directory if kind == "data" else tmp_path / "new")
    if kind == "checkpoint":
        await sq.restore(directory)
    await check_values(await sq.stream("values", keep=True))
    await check_groups(sq, await sq.stream("groups"))
    await check_replay(await sq.stream("replay"))
    if version >= 2:
        assert "removed" not in (await sq.stats())["streams"]
        await check_heavy(sq, await sq.stream("heavy"))
        forks = await (await sq.stream("forked")).get(["imaged", "logged"])
        assert (forks.fields, forks["x"]) == (["x"], [[1, "imaged"], [1, "logged"]])
        await check_attempts(sq, await sq.stream("attempts"))
        await check_filtered(await sq.stream("filtered"))
        await check_striped(await sq.stream("striped", keep=True))
        await check_claimed(Tables(sq, SHARED, False, False))


@pytest.mark.parametrize("version", [1, 2])
async def test_it_has_where_ranks_stood(start, tmp_path, version):
    sq = await start(data_dir=shutil.copytree(FIXTURES / f"v{version}" / "ranks", tmp_path / "ranks"))
    first, second = ranks(await sq.stream("apart"))
    async with first, second:
        for batches, keys in (first, ["a-0", "a-1"]), (second, ["b-0", "b-1"]):
            assert (await anext(batches)).keys == keys
            with pytest.raises(streamq.SampleLost, match="out of memory"):
                await anext(batches)


async def check_claimed(tables):
    assert await tables.survey("claimed", [], "train") == Census([1, 2], {}, [True, False], 3)
    for task, ticket, key in ("train", "0/0", "a"), ("train", "0/1", "b"), ("again", "0/1", "a"):
        assert (await tables.claim("claimed", task, ticket, ["x"], 1, 1, None))[0] == [key]


async def check_striped(stream):
    batch = await stream.get(["c", "b"])
    assert_same([list(batch["x"]), batch["n"]], [[torch.full((1200,), 600.0), torch.full((3,), 1.5)], [3, 2]])
    assert_same(list((await stream.get(["a", "long"]))["x"]), [torch.full((1100,), 550.0), torch.arange(17000.0)])


async def check_heavy(sq, stream):
    batch = await stream.get(["imaged"])
    assert_same({name: batch[name][0] for name in HEAVY}, HEAVY)
    assert_same((await stream.get(["logged"]))["m"], [{"blob": HEAVY["m"]["blob"]}])
    assert (await sq.stats())["streams"]["heavy"]["bytes_held"] < 100_000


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


async def check_attempts(sq, stream):
    assert (await sq.stats())["streams"]["attempts"]["version"] == 2
    with pytest.raises(streamq.SchemaError, match="restart=True"):
        await stream.append("episode", {"x": torch.tensor([7])})
    assert (await stream.get(["episode"]))["x"][0].tolist() == [1, 2]
    await stream.advance(1, rewind=True)
    drops = (await stream.list_drops()).drops
    assert [(drop.reason, list(drop.keys)) for drop in drops] == [("rewound", ["future"]), ("rewound", ["episode"])]


async def check_filtered(stream):
    await stream.put("c-1", {"x": torch.tensor(5)}, tags={"g": "c"})
    await stream.finish()
    async with stream.consume(["x"], task="late", batch_size=2, **GROUPS) as batches:
        assert [batch.keys async for batch in batches] == [["b-0", "b-1"]]
    first, second = replica(stream)
    async with first, second:
        for batches in first, second:
            assert (await anext(batches)).keys == ["a-0", "a-1", "b-0", "b-1"]
        assert await asyncio.gather(anext(first, None), anext(second, None)) == [None, None]
    drops = (await stream.list_drops()).drops
    assert {drop.task for drop in drops if drop.reason == "too easy" and "a-0" in drop.keys} == {"default", "late"}
