"""Whole groups, and what becomes of those that cannot be whole."""

import asyncio
import random

import pytest
import torch

import streamq
from tests.batches.helpers import (
    GROUPS,
    consume,
    drain,
    drops,
    members,
    permit,
    put,
    ranks,
    rest,
    tags_of,
    take,
    together,
    tokens,
)
from tests.support import eventually, task_stats, until_equal


async def test_only_whole_groups_come_whatever_the_order_of_members_and_fields(stream):
    writes = [(key, name) for key in members(map(str, range(12)), 4) for name in ("x", "reward", "tag")]
    random.Random(0).shuffle(writes)
    async with consume(stream, ["x", "reward"], group_by="g", group_size=4, batch_size=8) as batches:
        for key, name in writes:
            fields = {"x": {"x": tokens(key)}, "reward": {"reward": 1.0}, "tag": {}}[name]
            await stream.put(key, fields, tags=tags_of(key) if name == "tag" else None)
        await stream.finish()
        found = [batch async for batch in batches]
    assert [len(batch) for batch in found] == [8] * 6 and len({key for batch in found for key in batch.keys}) == 48
    for batch in found:
        assert list(batch.groups.values()) == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert sorted(batch.keys) == sorted(members(batch.groups, 4))


async def test_a_stalled_group_holds_up_no_other_and_is_named_in_the_timeout(stream):
    await put(stream, "slow-0 a-0 b-0 b-1 a-1 c-0 c-1")
    await stream.put("d-0", {"other": 1}, tags=tags_of("d"))
    await stream.put("nameless", {"x": tokens("nameless")})
    async with consume(stream, batch_size=4, timeout=0.1, **GROUPS) as batches:
        assert await take(batches) == members("ba")
        with pytest.raises(streamq.Timeout) as caught:
            await anext(batches)
        for fact in "2 of the 4 samples", "1 lack 'x'", "1 lack 'tag g'", "'slow' has 1 of 2, 'd' has 0 of 2":
            assert fact in str(caught.value)
        await put(stream, "slow-1")
        assert await take(batches) == members(["c", "slow"])


async def _put_seven_and_wait(pipe, address, name):
    async with streamq.connect(address) as sq:
        await put(await sq.stream(name), members(["p7"], 7))
        pipe.send("written")
        await asyncio.Event().wait()


@pytest.mark.parametrize("policy", ["raise", "drop", "partial"])
async def test_a_producer_dies_after_seven_of_eight(client, stream, spawn, policy):
    producer, seven = spawn(_put_seven_and_wait, client.address, stream.name), members(["p7"], 7)
    await producer.recv()
    producer.kill()
    async with consume(stream, group_by="g", group_size=8, group_deadline=0.05, group_policy=policy) as batches:
        if policy == "raise":
            with pytest.raises(streamq.SampleLost, match=r"group 'p7' had 7 of its 8 .* group_deadline") as caught:
                await anext(batches)
            assert caught.value.keys == seven
        if policy != "partial":
            [drop] = (await stream.wait_drops(0, timeout=30)).drops
            assert drop == ("default", "group_deadline", seven, [{"g": "p7"}] * 7, "p7", None)
        await until_equal(lambda: task_stats(client, stream, "incomplete_groups"), 0)
        await put(stream, ["p7-7", *members(["next"], 8)])
        await stream.finish()
        assert await rest(batches) == [seven] * (policy == "partial") + [members(["next"], 8)]
    stats = await task_stats(client, stream)
    assert stats["broken_groups"] == {"partial" if policy == "partial" else "group_deadline": 1}
    assert stats["dropped"] == {"group_late": 1} | ({} if policy == "partial" else {"group_deadline": 7})


@pytest.mark.parametrize("policy", ["raise", "drop", "partial"])
async def test_a_failed_member_applies_the_policy_at_once(client, stream, policy):
    async with consume(stream, group_by="g", group_size=3, group_policy=policy) as batches:
        await put(stream, "a-0")
        await stream.mark_failed("a-1", "the tool crashed", tags={"g": "a"})
        await put(stream, "a-2")
        if policy == "raise":
            with pytest.raises(streamq.SampleLost, match=r"group 'a' .* failed .*the tool crashed"):
                await anext(batches)
        if policy == "partial":
            assert await take(batches) == ["a-0", "a-2"]
        await put(stream, members("b", 3))
        assert await take(batches) == members("b", 3)
        await stream.finish()
        assert await rest(batches) == []
    given_up = [("group_failed", ["a-0"], "a"), ("group_late", ["a-2"], None)]
    assert await drops(stream) == [("failed", ["a-1"], None), *given_up * (policy != "partial")]
    assert await task_stats(client, stream, "held") == 0


async def test_a_partial_group_takes_a_whole_ones_place_in_a_batch(stream):
    async with ranks(stream, batch_size=4, group_policy="partial", **GROUPS) as consumers:
        await put(stream, "a-0 a-1 b-0")
        await stream.mark_failed("b-1", "oom", tags={"g": "b"})
        assert await together(take, consumers) == [["a-0", "a-1"], ["b-0"]]


@pytest.mark.parametrize(("policy", "stragglers"), [("raise", 0), ("raise", 2), ("drop", 1)])
async def test_a_refill_may_have_a_broken_groups_name(client, stream, policy, stragglers):
    async with consume(stream, group_by="g", group_size=3, group_policy=policy) as batches:
        await stream.mark_failed("a-0", "no", tags={"g": "a"})
        keys = [*["a-1", "a-2"][:stragglers], "a-3", "a-4", "a-5"]
        for key in keys:
            await put(stream, key)
        if policy == "raise":
            with pytest.raises(streamq.SampleLost, match="group 'a'"):
                await anext(batches)
        assert await take(batches) == keys[:3]
        await stream.finish()
        assert await rest(batches) == []
    stats = await task_stats(client, stream)
    assert (stats["dropped"].get("group_late", 0), sum(stats["broken_groups"].values())) == (stragglers, 1)


async def test_stragglers_hold_no_producer_back(stream):
    async with consume(stream, group_policy="drop", max_staleness=0, **GROUPS):
        await stream.mark_failed("a-0", "no", tags={"g": "a"})
        await put(stream, "a-1")
        assert await permit(stream, 2, timeout=0) == 0


async def test_stragglers_make_way_in_a_full_engine(start):
    sq = await start(memory="1MiB")
    stream = await sq.stream("s")
    async with consume(stream, group_policy="drop", **GROUPS) as batches:
        waiting = asyncio.ensure_future(anext(batches))
        for number in range(20):
            await stream.mark_failed(f"{number}-0", "no", tags={"g": str(number)})
            await put(stream, f"{number}-1", [8192], timeout=30)
        await put(stream, members("a"), [8192] * 2, timeout=30)
        assert (await waiting).keys == members("a")


async def test_an_unfinished_group_raises_after_the_whole_ones(stream):
    await put(stream, "odd-0 a-0 a-1 b-0 b-1 c-0 c-1")
    await stream.finish()
    async with consume(stream, batch_size=4, **GROUPS) as batches:
        assert [await take(batches), await take(batches)] == [members("ab"), members("c")]
        with pytest.raises(streamq.SampleLost, match=r"'odd' had 1 of its 2 samples when the stream finished"):
            await anext(batches)
        assert await rest(batches) == []


async def test_a_deleted_member_can_be_put_again(stream):
    async with consume(stream, prefetch=0, **GROUPS) as batches:
        await put(stream, members("ab"))
        await stream.delete(["a-1"])
        assert await take(batches) == members("b")
        await put(stream, "a-1")
        assert await take(batches) == members("a")


@pytest.mark.parametrize("seat", [{}, {"rank": 0, "world_size": 1}], ids=["alone", "rank"])
async def test_a_producer_refills_what_a_trainer_rejects_while_it_accumulates(client, stream, seat):
    async def refill():
        cursor = 0
        with pytest.raises(streamq.StreamClosed):
            while True:
                found, cursor, _ = await stream.wait_drops(cursor, timeout=30)
                await put(stream, members(f"new{drop.group}" for drop in found))

    await put(stream, members("abcd"))
    refilling = asyncio.ensure_future(refill())
    async with consume(stream, batch_size=4, ack="manual", **GROUPS, **seat) as batches:
        held = [await anext(batches), await anext(batches)]
        await held[0].reject("b")
        await held[1].reject("c", "c")
        with pytest.raises(streamq.UsageError, match="no group 'a'"):
            await held[1].reject("a")
        held.append(await anext(batches))
        assert [batch.keys for batch in held] == [members("ab"), members("cd"), members(["newb", "newc"])]
        for batch in held:
            await batch.ack()
        with pytest.raises(streamq.LeaseExpired):
            await held[0].reject("a")
    await stream.finish()
    await refilling
    stats = await task_stats(client, stream)
    assert (stats["acked"], stats["dropped"], stats["broken_groups"]) == (8, {"rejected": 4}, {"rejected": 2})


async def test_a_retried_batch_comes_back_in_whole_groups_less_the_rejected(stream):
    await put(stream, members("abc"))
    async with consume(stream, batch_size=4, prefetch=0, **GROUPS) as batches:
        batch = await anext(batches)
        await batch.reject("a")
        await batch.retry()
        assert await take(batches) == members("bc")


async def test_competing_consumers_never_split_a_group(stream):
    draining = asyncio.gather(*(drain(stream, batch_size=size, **GROUPS) for size in (2, 4, 6)))
    for key in random.Random(1).sample(keys := members(map(str, range(40))), len(keys)):
        await put(stream, key)
    await stream.finish()
    found = [batch for batches in await draining for batch in batches]
    assert sorted(key for batch in found for key in batch) == sorted(keys)
    assert all(sorted(batch) == sorted(members({tags_of(key)["g"] for key in batch})) for batch in found)


@pytest.mark.parametrize("straggler", [False, True])
async def test_an_engine_that_is_full_of_incomplete_groups_says_so(start, straggler):
    sq = await start(memory="1MiB")
    stream = await sq.stream("s")
    if straggler:  # writing its field would free nothing
        await stream.put("slow-0", {"other": 1}, tags=tags_of("slow"))
    async with consume(stream, **GROUPS) as batches:
        waiting = asyncio.ensure_future(anext(batches))
        with pytest.raises(streamq.CapacityError, match=r"never get its batch .* groups are incomplete"):
            for number in range(100):
                await put(stream, f"{number}-0", [8192], timeout=15)
        await stream.delete(["1-0", "2-0"])
        await put(stream, "0-1")
        assert (await waiting).keys == members("0")


async def test_a_deadline_frees_an_engine_that_is_full_of_incomplete_groups(start):
    sq = await start(memory="1MiB")
    stream = await sq.stream("s")
    async with consume(stream, group_deadline=0.2, group_policy="drop", **GROUPS):
        for number in range(20):
            await stream.put(str(number), {"x": torch.zeros(8192, dtype=torch.int64)}, tags={"g": number}, timeout=30)
        await eventually(lambda: task_stats(sq, stream, "dropped"))
