"""Data-parallel ranks, and the ranks of one replica."""

import asyncio
import contextlib
import random

import pytest
import torch

import streamq
from streamq.integrations.torch import StreamDataset
from tests.batches.helpers import (
    GROUPS,
    checked,
    consume,
    drops,
    members,
    put,
    ranks,
    rest,
    take,
    together,
    tokens,
    turn,
)
from tests.support import task_stats, until_equal

PAIR = {"world_size": 2, "batch_size": 2}


@pytest.mark.parametrize("options", [{}, {"group_by": "g", "group_size": 8}], ids=["samples", "groups"])
async def test_shares_are_disjoint_equal_in_size_and_balanced_by_tokens(stream, options):
    seeded = random.Random(0)
    lengths = {key: seeded.randint(64, 2048) for key in members(map(str, range(96)), 8)}
    await put(stream, keys := list(lengths), list(lengths.values()))
    await stream.finish()
    async with ranks(stream, 4, batch_size=256, **options) as consumers:
        steps = list(zip(*await together(rest, consumers), strict=True))
    assert len(steps) == 3
    for step, shares in enumerate(steps):
        assert sorted(key for share in shares for key in share) == sorted(keys[256 * step : 256 * (step + 1)])
        loads = [sum(map(lengths.get, share)) for share in shares]
        assert list(map(len, shares)) == [64] * 4 and max(loads) - min(loads) < 0.02 * min(loads)


@pytest.mark.parametrize("layout", ["ragged", "padded", "packed"])
@pytest.mark.parametrize("drop_last", [False, True])
async def test_every_rank_gets_the_same_number_of_batches_at_the_end(client, stream, drop_last, layout):
    await put(stream, members("abcd"))
    await stream.finish()
    async with ranks(stream, 3, drop_last=drop_last, layout=layout, **GROUPS) as consumers:
        sizes = [[len(share) for share in await rest(consumer)] for consumer in reversed(consumers)]
    assert sorted(sizes) == ([[2]] * 3 if drop_last else [[2, 0], [2, 0], [2, 2]])
    assert await drops(stream) == [("drop_last", members("d"), "d")] * drop_last
    assert await task_stats(client, stream, "held") == 0


async def test_a_replicas_ranks_get_the_same_samples_each_with_its_fields(client, stream):
    async def keys_and_fields(batches):
        async with batches:
            return [(batch.keys, batch.fields) async for batch in batches]

    def seat(rank, index, **options):
        return consume(
            stream, [["x"], ["y"], []][index], rank=rank, replica_rank=index, replica_size=3, **PAIR, **options
        )

    await put(stream, list("abcd"))
    with pytest.raises(streamq.Timeout, match="no consumer as rank 0, replica_rank 1; "):
        await keys_and_fields(seat(0, 0, timeout=0.05))
    draining = asyncio.ensure_future(together(keys_and_fields, [seat(r, i) for r in range(2) for i in range(3)]))
    for key in "dcba":
        await stream.put(key, {"y": key})
    await stream.finish()
    assert await draining == [[([key], f) for key in keys] for keys in ("db", "ca") for f in (["x"], ["y"], [])]
    assert await task_stats(client, stream, "acked") == 4


async def test_a_rejection_reaches_no_rank_of_a_replica_before_its_batch(stream):
    await put(stream, members("ab"))
    first, second = (
        consume(stream, batch_size=4, replica_rank=i, replica_size=2, prefetch=0, **GROUPS) for i in (0, 1)
    )
    async with first, second:
        await (await anext(first)).reject("a")
        assert await take(second) == members("ab")
    assert await drops(stream) == [("rejected", members("a"), "a")]


def _rank(pipe, address, name, rank):
    """Reports each batch, and is done with it when it is told."""
    options = {"rank": rank, "world_size": 2, "batch_size": 8, "max_staleness": 9, **GROUPS}
    with streamq.sync.connect(address) as sq, consume(sq.stream(name), **options) as batches:
        for batch in batches:
            pipe.send((batch.step, checked(batch)))
            pipe.recv()


async def step(*children):
    for child in children:
        child.send()
    return [await child.recv() for child in children]


async def test_a_killed_rank_resumes_in_step(client, stream, spawn):
    await put(stream, keys := members("abcdefghijklmn"), version=0)
    await stream.finish()
    first, second = (spawn(_rank, client.address, stream.name, rank) for rank in (0, 1))
    seen = [[await first.recv(), await second.recv()], await step(first, second)]
    [ahead] = await step(first)
    second.kill()
    await until_equal(lambda: task_stats(client, stream, "consumers"), 1)
    second = spawn(_rank, client.address, stream.name, 1)
    assert await second.recv() == seen[1][1]
    seen += [[ahead, *await step(second)], await step(first, second)]
    assert await step(first, second) == [None, None]
    assert [[number for number, _ in shares] for shares in seen] == [[0, 0], [1, 1], [2, 2], [3, 3]]
    assert sorted(key for shares in seen for _, share in shares for key in share) == keys
    stats = await task_stats(client, stream)
    assert (stats["acked"], stats["redelivered"]) == (28, 4)


async def test_a_killed_job_starts_again_from_one_step(client, stream, spawn):
    await put(stream, members("abcdefghijkl"))
    job = [spawn(_rank, client.address, stream.name, rank) for rank in (0, 1)]
    before = [await child.recv() for child in job]
    await step(job[0])
    for child in job:
        child.kill()
    await until_equal(lambda: task_stats(client, stream, "consumers"), 0)
    assert [await spawn(_rank, client.address, stream.name, rank).recv() for rank in (0, 1)] == before


async def test_a_job_that_fails_in_a_dataset_starts_again_from_one_step(client, stream):
    def job():
        options = {"address": client.address, "transform": lambda batch: batch.step, **PAIR}
        datasets = [StreamDataset(stream.name, ["x"], rank=rank, **options) for rank in (0, 1)]
        with contextlib.closing(datasets[0]), contextlib.closing(datasets[1]):
            first, second = map(iter, datasets)
            return [next(first), next(second), next(first)]

    await put(stream, list("abcdef"))
    assert await asyncio.to_thread(job) == await asyncio.to_thread(job) == [0, 0, 1]


@pytest.mark.parametrize("leave", ["with", "aclose"])
async def test_ranks_that_open_a_consumer_for_each_step_stay_in_step(stream, leave):
    await put(stream, list("abcdef"))
    seen = []
    for rank in [0, 1] * 3:
        batches = consume(stream, rank=rank, **PAIR)
        async with batches if leave == "with" else contextlib.aclosing(batches):
            batch = await anext(batches)
            await batch.ack()
        seen += [batch.step, *batch.keys]
    assert "".join(map(str, seen)) == "0a0b1c1d2e2f"


async def test_a_retried_share_comes_before_the_next_and_then_goes_empty(stream):
    await put(stream, list("abcd"))
    async with ranks(stream, batch_size=2, max_attempts=2, prefetch=0) as (first, second):
        for _ in range(2):
            batch = await anext(first)
            assert (batch.step, batch.keys) == (0, ["a"])
            await batch.retry()
        assert await together(take, [first, second]) == [[], ["b"]]
        for batches in first, second:
            with pytest.raises(streamq.SampleLost, match="max_attempts=2"):
                await anext(batches)
        await stream.finish()
        assert await together(rest, [first, second]) == [[["c"]], [["d"]]]


@pytest.mark.parametrize("prefetch", [0, 1, 4])
async def test_every_rank_raises_a_loss_once_and_before_the_same_step(stream, prefetch):
    seats = [{"rank": rank, "replica_rank": index} for rank in (0, 1) for index in (0, 1)]
    await put(stream, ["odd-0", *members("abcd")])
    async with contextlib.AsyncExitStack() as stack:
        options = {"world_size": 2, "replica_size": 2, "prefetch": prefetch, **GROUPS}
        job = [await stack.enter_async_context(consume(stream, **seat, **options)) for seat in seats]
        await (await anext(job[0])).ack()
        await stream.mark_failed("odd-1", "oom", tags={"g": "odd"})
        await put(stream, members("ef"))
        await stream.finish()
        for batches in job:
            assert batches is job[0] or await turn(batches) == 0
            assert [await turn(batches) for _ in range(3)] == ([1, ["odd-0"], 2] if prefetch else [["odd-0"], 1, 2])
        assert await together(rest, job) == [[]] * 4


async def test_a_loss_keeps_its_place_when_prefetched_steps_go_stale(stream):
    await put(stream, ["odd-0", *members("abcd")], version=0)
    async with ranks(stream, max_staleness=0, prefetch=4, **GROUPS) as job:
        await stream.mark_failed("odd-1", "oom", tags={"g": "odd"})
        assert await turn(job[0]) == 0
        await stream.advance(1)
        await put(stream, members("ef"), version=1)
        assert await turn(job[1]) == 0
        for batches in job:
            assert [await turn(batches), await turn(batches)] == [["odd-0"], 1]


async def test_a_job_that_a_loss_ended_raises_it_in_all_ranks_or_in_none(stream):
    await put(stream, ["odd-0", *members("ab")])
    with pytest.raises(streamq.SampleLost):
        async with ranks(stream, prefetch=0, **GROUPS) as job:
            await stream.mark_failed("odd-1", "oom", tags={"g": "odd"})
            await anext(job[0])
    with pytest.raises(RuntimeError, match="after both"):
        async with ranks(stream, **GROUPS) as job:
            assert await together(turn, job) == [["odd-0"]] * 2
            raise RuntimeError("after both had raised it")
    async with ranks(stream, **GROUPS) as job:
        assert await together(turn, job) == [0, 0]


async def test_ranks_skip_losses_together_or_not_at_all(stream):
    await put(stream, ["odd-0", *members("ab")])
    async with consume(stream, rank=0, world_size=2, prefetch=0, **GROUPS) as batches:
        await stream.mark_failed("odd-1", "oom", tags={"g": "odd"})
        assert await turn(batches) == ["odd-0"]
        with pytest.raises(streamq.SchemaError, match="on_lost='skip'"):
            await anext(consume(stream, rank=1, world_size=2, on_lost="skip", **GROUPS))
    async with ranks(stream, on_lost="skip", **GROUPS) as job:
        assert await together(turn, job) == [0, 0]


async def test_a_timeout_names_the_rank_that_is_absent_or_behind(stream):
    await put(stream, list("ab"))
    async with consume(stream, rank=0, timeout=0.1, **PAIR) as batches:
        await anext(batches)
        with pytest.raises(streamq.Timeout, match="no consumer as rank 1, step 0 is not yet acknowledged by rank 1"):
            await anext(batches)


async def test_a_failed_stream_ends_every_rank_after_the_same_batches(stream):
    await put(stream, list("abc"))
    await stream.fail("out of prompts")
    async with ranks(stream, batch_size=2) as consumers:
        for batches, shares in zip(consumers, [[["a"], ["c"]], [["b"], []]], strict=True):
            assert [await take(batches), await take(batches)] == shares
            with pytest.raises(streamq.ProducerFailed, match="out of prompts"):
                await anext(batches)


async def test_shares_land_in_each_ranks_own_slots(client, stream):
    buffers = [client.register_buffers([torch.empty(4096, dtype=torch.uint8)]) for _ in range(2)]
    for key in "abcde":
        await stream.put(key, {"x": tokens(key)})
    await stream.finish()
    consumers = [consume(stream, rank=rank, into=buffers[rank], **PAIR) for rank in (0, 1)]
    assert await together(rest, consumers) == [[["a"], ["c"], ["e"]], [["b"], ["d"], []]]
