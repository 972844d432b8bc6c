"""Dropping what is stale, and pacing producers so that little is."""

import asyncio
import itertools
import random

import pytest

import streamq
from tests.batches.helpers import GROUPS, consume, drain, drops, members, permit, put, ranks, take, together, tokens
from tests.support import task_stats, until_equal


async def test_starvation_is_reported_and_fresh_rows_end_it(client, stream):
    await stream.advance(13)
    await stream.advance(12)
    async with consume(stream, batch_size=2, max_staleness=0, timeout=0.1) as batches:
        await put(stream, "a b c", version=12)
        with pytest.raises(streamq.Timeout, match=r"3 were dropped as stale: .* at version 13, .* has version 12"):
            await anext(batches)
        await put(stream, "d e", version=13)
        assert await take(batches) == ["d", "e"]
    assert await task_stats(client, stream, "dropped") == {"stale": 3}


async def test_a_group_is_as_old_as_its_oldest_chunk_and_no_version_is_never_stale(stream):
    await put(stream, members("a"))
    await put(stream, ["b-0", *members("c")], version=2)
    for version in 1, 2:
        await stream.append("b-1", {"x": tokens("b-1")}, tags={"g": "b"}, version=version, seal=version == 2)
    await stream.advance(3)
    await stream.finish()
    assert await drain(stream, batch_size=6, max_staleness=1, **GROUPS) == [members("ac")]
    assert await drops(stream) == [("stale", members("b"), "b")]


@pytest.mark.parametrize("world_size", [None, 2])
async def test_a_prefetched_batch_that_goes_stale_is_formed_again(client, stream, world_size):
    options = {"batch_size": 2, "max_staleness": 0} | ({"rank": 0, "world_size": 2} if world_size else {})
    await put(stream, "a b c d", version=[0, 1, 1, 1])
    async with consume(stream, **options) as batches:
        await until_equal(lambda: task_stats(client, stream, "leased"), 2)
        await stream.advance(1)
        batch = await anext(batches)
        assert (batch.step, batch.keys) == ((0, ["b"]) if world_size else (None, ["b", "c"]))
    assert await drops(stream) == [("stale", ["a"], None)]


async def test_a_step_that_one_rank_has_taken_stays_for_the_others(stream):
    await put(stream, "a b", version=0)
    async with ranks(stream, batch_size=2, max_staleness=0) as (first, second):
        assert await take(first) == ["a"]
        await stream.advance(5)
        assert await take(second) == ["b"]


async def test_a_wait_goes_on_through_batches_that_go_stale_on_their_way(stream):
    async with consume(stream, max_staleness=0, prefetch=0) as batches:
        reading = asyncio.ensure_future(_keys(batches))
        for version in range(100):
            await asyncio.gather(put(stream, f"k{version}", version=version), stream.advance(version + 1))
        await put(stream, "last", version=100)
        await stream.finish()
        found = await reading
    assert found[-1] == "last" and len(found) + sum(len(keys) for _, keys, _ in await drops(stream)) == 101


async def _keys(batches):
    return [key async for batch in batches for key in batch.keys]


@pytest.mark.parametrize("staleness", [0, 2])
async def test_paced_producers_stay_a_bounded_distance_ahead_of_ranks(client, stream, staleness):
    names, seeded, lags = itertools.count(), random.Random(0), []

    async def produce():
        with pytest.raises(streamq.StreamClosed):
            while True:
                async with stream.pace(2, timeout=30) as version:
                    await asyncio.sleep(seeded.random() / 500)
                    await put(stream, members([next(names)]), version=version)

    producers = asyncio.gather(*(produce() for _ in range(12)))
    async with ranks(stream, batch_size=8, max_staleness=staleness, **GROUPS) as consumers:
        for step in range(10):
            shares = await together(anext, consumers)
            assert [len(share) for share in shares] == [4, 4]
            lags += [step - version for share in shares for version in share.versions]
            stats = await task_stats(client, stream)
            assert stats["admitted"] - sum(stats["dropped"].values()) <= 8 * (step + 1 + staleness)
            await stream.advance(step + 1)
    await stream.finish()
    await producers
    assert min(lags) == 0 and max(lags) == staleness


async def test_pace_says_what_it_waits_for_and_on_stale_keep_drops_nothing(stream):
    with pytest.raises(streamq.Timeout, match="no consumer with max_staleness= has joined"):
        await permit(stream, 1, timeout=0)
    async with consume(stream, batch_size=2, max_staleness=0, on_stale="keep") as batches:
        async with stream.pace(2) as version:
            with pytest.raises(streamq.Timeout, match=r"2 samples are made .* allows 2; .* advance\(\)"):
                await permit(stream, 1, timeout=0)
            await put(stream, "a b", version=version)
        await stream.advance(7)
        assert await take(batches) == ["a", "b"]
        await stream.advance(8)
        assert await permit(stream, 2) == 8


async def test_a_trainer_that_takes_several_batches_a_version_is_not_starved(stream):
    async with consume(stream, batch_size=2, max_staleness=0) as batches:
        for number in range(3):
            taking = asyncio.ensure_future(take(batches))
            await put(stream, members([number]), version=await permit(stream, 2))
            assert await taking == members([number])


async def test_broken_groups_do_not_use_up_the_distance(stream):
    async with consume(stream, batch_size=2, max_staleness=0, **GROUPS) as batches:
        taking = asyncio.ensure_future(take(batches))
        for key in "a-0", "b-0", "c-0", "c-1":
            await put(stream, key, version=await permit(stream, 1, timeout=15))
        assert await taking == members("c")


@pytest.mark.parametrize("seat", [{}, {"rank": 0, "world_size": 1}], ids=["alone", "rank"])
async def test_a_rejected_group_makes_room_once(stream, seat):
    async with consume(stream, batch_size=4, max_staleness=0, **GROUPS, **seat) as batches:
        await put(stream, members("ab"), version=0)
        await (await anext(batches)).reject("a")
        await stream.advance(1)
        await put(stream, members("cd"), version=await permit(stream, 4))
        with pytest.raises(streamq.Timeout):
            await permit(stream, 2, timeout=0)


def _hold_a_permit(pipe, address, name):
    with streamq.sync.connect(address) as sq, sq.stream(name).pace(2) as version:
        pipe.send(version)
        pipe.recv()


async def test_a_killed_producers_permit_goes_to_another(client, stream, spawn):
    async with consume(stream, batch_size=2, max_staleness=0):
        producer = spawn(_hold_a_permit, client.address, stream.name)
        assert await producer.recv() == 0
        cancelled, waiting = (asyncio.ensure_future(permit(stream, 2)) for _ in range(2))
        assert (await client.stats())["streams"][stream.name]["samples_being_made"] == 2
        cancelled.cancel()
        producer.kill()
        assert await waiting == 0
        assert (await client.stats())["streams"][stream.name]["samples_being_made"] == 0
