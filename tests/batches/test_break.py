"""Leaving the loop acknowledges the batch in hand only if it was looked at."""

import pytest

from streamq import sync
from tests.batches.helpers import GROUPS, consume, drain, members, put, ranks, rest, together
from tests.support import task_stats


async def first_of(batches):
    async for batch in batches:
        return batch


async def test_a_break_at_the_top_of_the_loop_gives_the_batch_back_at_no_cost(client, stream):
    await put(stream, "a b c d")
    await stream.finish()
    trained = []
    for _ in range(3):
        async with consume(stream, batch_size=1, max_attempts=1) as batches:
            steps = 0
            async for batch in batches:
                if steps == 1 and len(batch) and "x" in batch and repr(batch):
                    break
                trained, steps = trained + batch.keys, steps + 1
    assert trained == ["a", "b", "c"] and await task_stats(client, stream, "acked") == 3
    assert await drain(stream) == [["d"]]


@pytest.mark.parametrize("look", ["keys", "tags", "versions", "groups", "valid", "chunks", "shared", "__getitem__"])
async def test_any_look_at_the_samples_is_a_use(client, stream, look):
    await put(stream, members("a"))
    async with consume(stream, **GROUPS) as batches:
        if callable(found := getattr(await first_of(batches), look)):
            found("x")
    assert await task_stats(client, stream, "acked") == 2


@pytest.mark.parametrize("in_loop", [False, True])
async def test_a_batch_that_is_read_after_the_block_never_comes_again_in_silence(client, stream, caplog, in_loop):
    await put(stream, "a")
    async with consume(stream) as batches:
        batch = await (first_of if in_loop else anext)(batches)
    assert batch.keys == ["a"] and await task_stats(client, stream, "acked") == (not in_loop)
    assert ("delivered again" in caplog.text) == in_loop


async def test_a_loop_that_runs_to_its_end_acknowledges_everything(client, stream):
    await put(stream, "a b c")
    await stream.finish()
    async with consume(stream) as batches:
        async for _ in batches:
            pass
    assert await task_stats(client, stream, "acked") == 3


def rank_of_a_job(pipe, address, name, rank, stop_at, logs):
    with sync.connect(address) as sq, sq.stream(name).consume(["x"], rank=rank, world_size=2, timeout=30) as batches:
        for batch in batches:
            if batch.step == stop_at:
                return batch.keys if logs else None
            assert len(batch["x"]) == 1


@pytest.mark.parametrize(
    "job",
    [[(1, False), (1, False)], [(1, True), (1, False)], [(1, False), (None, False)], [(3, False), (1, False)]],
    ids=["all break", "one has logged its keys", "one breaks", "at different steps"],
)
async def test_after_a_break_the_next_jobs_ranks_start_at_one_step(client, stream, spawn, job):
    await put(stream, "a b c d e f g h")
    await stream.finish()
    for child in [spawn(rank_of_a_job, client.address, stream.name, rank, *plan) for rank, plan in enumerate(job)]:
        await child.recv()
    async with ranks(stream) as consumers:
        first, second = await together(rest, consumers)
    assert list(map(sorted, map(list.__add__, first, second))) == [["c", "d"], ["e", "f"], ["g", "h"]]
    assert await task_stats(client, stream, "acked") == 8


async def test_a_rank_that_broke_off_can_finish_alone(client, stream):
    await put(stream, "a b c d")
    await stream.finish()
    async with ranks(stream) as (first, second):
        await first_of(second)
        assert len(await rest(first)) == 2
    assert len(await drain(stream, rank=1, world_size=2)) == 2
    assert await task_stats(client, stream, "acked") == 4


@pytest.mark.parametrize("looks", [False, True])
async def test_an_empty_share_goes_the_way_of_its_step(client, stream, looks):
    await put(stream, "a")
    await stream.finish()
    async with ranks(stream) as consumers:
        for batch in await together(first_of, consumers):
            if looks and len(batch):
                assert batch.keys == ["a"]
    async with ranks(stream) as consumers:
        assert sorted(await together(rest, consumers)) == ([[], []] if looks else [[[]], [["a"]]])
