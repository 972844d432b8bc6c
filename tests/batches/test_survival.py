"""What a task knows of groups, steps, versions and reuse outlasts its engine."""

import asyncio
import itertools
from collections import Counter

import pytest

import streamq
from tests.batches.helpers import (
    GROUPS,
    checked,
    consume,
    drain,
    drops,
    members,
    permit,
    put,
    ranks,
    rest,
    take,
    together,
    tokens,
)
from tests.durability.server import server as server
from tests.durability.server import sq as sq
from tests.support import task_stats, until_equal


async def groups(sq, stream):
    await put(stream, "broken-0 half-0")
    async with consume(stream, prefetch=0, **GROUPS):
        await stream.mark_failed("broken-0", "oom")
    yield
    await put(stream, "broken-1 half-1")
    async with consume(stream, **GROUPS) as batches:
        with pytest.raises(streamq.SampleLost, match=r"group 'broken' .*oom"):
            await anext(batches)
        assert await take(batches) == members(["half"])
    assert [reason for reason, _, _ in await drops(stream)] == ["failed", "group_failed"]
    yield
    await stream.finish()
    assert await drain(stream, **GROUPS) == []  # and the alarm is not raised twice
    assert (await drops(stream))[2:] == [("group_late", ["broken-1"], None)]


async def partial_groups(sq, stream):
    options = {"group_by": "g", "group_size": 3, "group_policy": "partial", "prefetch": 0}
    async with consume(stream, **options):
        await put(stream, "a-0")
        await stream.mark_failed("a-1", "oom", tags={"g": "a"})
    yield
    await put(stream, "a-2")
    async with consume(stream, **options) as batches:
        assert await take(batches) == ["a-0", "a-2"]


async def steps(sq, stream):
    await put(stream, list("abcdef"), [1, 2, 3, 4, 5, 6])
    async with ranks(stream, batch_size=2) as (first, second):
        assert [await take(first), await take(second), await take(first)] == [["b"], ["a"], ["d"]]
    await stream.put("c", {"x": tokens("c", 9)})  # dealt again, it would go to the other rank
    yield
    await stream.finish()
    async with ranks(stream, batch_size=2) as consumers:
        batches = await together(anext, consumers)
        assert [(batch.step, batch.keys) for batch in batches] == [(1, ["d"]), (1, ["c"])]
        assert await together(rest, consumers) == [[["f"]], [["e"]]]


async def other_fields(sq, stream):
    options = {"world_size": 2, "batch_size": 2}
    await put(stream, list("ab"))
    async with consume(stream, rank=0, **options) as batches:
        await anext(batches)
    yield
    with pytest.raises(streamq.SchemaError, match=r"step 0 .* lack 'y'") as refusal:
        await anext(consume(stream, ["x", "y"], rank=0, **options))
    await stream.put_many(refusal.value.keys, {"y": [1, 2]})
    async with ranks(stream, fields=["x", "y"], **options) as consumers:
        assert await together(take, consumers) == [["a"], ["b"]]


async def namesakes(sq, stream):
    options = {"rank": 0, "world_size": 1, "ack": "manual", **GROUPS}
    await put(stream, keys := members("a", 4))
    async with consume(stream, **options) as batches:
        assert [await take(batches), await take(batches)] == [keys[:2], keys[2:]]
    yield
    async with consume(stream, **options) as batches:
        await (await anext(batches)).ack()
        assert await take(batches) == keys[2:]


async def broken_shares(sq, stream):
    options = {"rank": 0, "world_size": 1, "batch_size": 4, "ack": "manual", "group_policy": "drop", **GROUPS}
    await put(stream, members("ab"))
    async with consume(stream, **options) as batches:
        await anext(batches)
    await stream.delete(["a-1"])
    yield
    async with consume(stream, **options) as batches:
        assert await take(batches) == members("b")


async def rejections(sq, stream):
    def replica():
        return [consume(stream, batch_size=4, replica_rank=index, replica_size=2, **GROUPS) for index in (0, 1)]

    await put(stream, members("ab"))
    await stream.finish()
    first, second = replica()
    async with first, second:
        await (await anext(first)).reject("a")
    yield
    assert await together(rest, replica()) == [[members("ab")]] * 2
    assert await drops(stream) == [("rejected", members("a"), "a")]


async def versions(sq, stream):
    options = {"batch_size": 2, "max_staleness": 0}
    await put(stream, "a b c", version=6)
    async with consume(stream, **options) as batches:
        await anext(batches)
    await stream.advance(7)
    yield
    async with consume(stream, **options) as batches:
        await put(stream, "old d e", version=[6, 7, await permit(stream, 2)])
        with pytest.raises(streamq.Timeout, match="2 samples are made or being made ahead of version 7"):
            await permit(stream, 1, timeout=0)
        assert await take(batches) == ["d", "e"]
    assert await task_stats(sq, stream, "dropped") == {"stale": 2}


async def chunks(sq, stream):
    await stream.put_shared(["a", "b"], {"image": tokens("image", 500)})
    await stream.append("a", {"x": tokens("a", 5)[:2]}, version=1, seal=False)
    await stream.append("b", {"x": tokens("b", 5)}, version=1, seal=True)
    cursor = (await stream.list_tags()).cursor
    yield
    assert (await stream.list_tags(cursor)).whole
    await stream.append("a", {"x": tokens("a", 5)[:2]}, offset=0)
    await stream.append("a", {"x": tokens("a", 5)[2:]}, offset=2, version=2, seal=True)
    yield
    async with consume(stream, ["x", "image"], max_tokens=10, length_field="x") as batches:
        batch = await anext(batches)
    assert (checked(batch), batch.chunks("x")) == (["b", "a"], [[(0, 5, 1)], [(0, 2, 1), (2, 3, 2)]])
    assert batch.shared("image").rows == [0, 0] and batch["image"][1].equal(tokens("image", 500))


async def reuse(sq, stream):
    options = {"batch_size": 2, "selector": "uniform", "seed": 0, "max_uses": 3}
    await put(stream, list("abcd"))
    await stream.finish()
    async with consume(stream, **options) as batches:
        before = [await take(batches) for _ in range(3)]
    yield
    assert Counter(itertools.chain(*before, *await drain(stream, **options))) == dict.fromkeys("abcd", 3)


STORIES = groups, partial_groups, steps, other_fields, namesakes, broken_shares, rejections, versions, chunks, reuse


@pytest.mark.parametrize("way", ["checkpoint", "kill", "kill twice"])
async def test_everything_survives(server, sq, tmp_path, way):
    """Each story goes on from where it yields, with an engine that has only what was stored."""
    stories = [story(sq, await sq.stream(story.__name__, durable=way != "checkpoint")) for story in STORIES]
    while stories := [story for story in stories if await anext(story, "over") != "over"]:
        if way == "checkpoint":
            await sq.checkpoint(tmp_path / "saved")
            await sq.restore(tmp_path / "saved")
        for _ in range({"checkpoint": 0, "kill": 1, "kill twice": 2}[way]):  # the second reads an image
            await server.restart()


async def test_ranks_and_paced_producers_go_on_through_kills(server, sq):
    stream, names, barrier = await sq.stream("s", durable=True), itertools.count(), [asyncio.Queue() for _ in range(2)]

    async def produce():
        while (name := next(names)) < 48:
            async with stream.pace(2, timeout=30) as version:
                await stream.put_shared(members([name]), {"prompt": name}, tags={"g": str(name)})
                for key, index in itertools.product(members([name]), range(2)):
                    await stream.append(key, {"x": tokens(key, 2)[index:][:1]}, version=version, seal=bool(index))

    async def produce_all():
        await asyncio.gather(*(produce() for _ in range(4)))
        await stream.finish()

    async def train(rank):
        seen = []
        options = {"rank": rank, "world_size": 2, "batch_size": 8, "max_staleness": 1, "on_stale": "keep", **GROUPS}
        async with consume(stream, ["x", "prompt"], **options) as batches:
            async for batch in batches:
                seen.append((batch.step, checked(batch)))
                if rank == batch.step % 2 and batch.step in (2, 5, 8):
                    await server.restart()
                barrier[1 - rank].put_nowait(batch.step)
                assert await asyncio.wait_for(barrier[rank].get(), 30) == batch.step
                await stream.advance(batch.step + 1)
        return seen

    first, second, _ = await asyncio.gather(train(0), train(1), produce_all())
    assert [step for step, _ in first] == list(range(12))
    assert sorted(key for _, keys in first + second for key in keys) == sorted(members(range(48)))
    await until_equal(lambda: task_stats(sq, stream, "acked"), 96)


async def test_waits_go_on_through_a_kill(server, sq):
    stream = await sq.stream("s", durable=True, tasks=["default"])
    await stream.append("a", {"x": tokens("a")[:1]})
    following = stream.follow("a", "x", timeout=30)
    await anext(following)
    waits = asyncio.gather(anext(following), stream.wait_drops(0), stream.wait_tags((await stream.list_tags()).cursor))
    await sq.stats()
    await server.restart()
    await stream.append("a", {"x": tokens("a")[1:]})
    async with consume(stream):
        await stream.mark_failed("b", "oom")
        chunk, found, listing = await waits
    await following.aclose()
    assert (chunk.offset, found.drops[0].keys, listing.whole) == (1, ["b"], True)
