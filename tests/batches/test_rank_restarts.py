"""A durable engine is killed when some ranks have got further than others. Each story has a stream of its own."""

import asyncio
import contextlib

import pytest

import streamq
from tests.batches.helpers import GROUPS, consume, members, put, rest, together, turn
from tests.durability.server import server as server
from tests.durability.server import sq as sq
from tests.support import task_stats


class Job:
    def __init__(self, sq, stream, stack):
        self.sq, self.stream, self._stack = sq, stream, stack

    async def join(self, rank, **options):
        batches = consume(self.stream, rank=rank, world_size=2, prefetch=0, **GROUPS, **options)
        return await self._stack.enter_async_context(batches)

    async def apart(self):
        """Rank 0 has acknowledged step 0, and has step 1 in hand. Rank 1 has step 0 in hand."""
        await put(self.stream, members("abcdef"))
        await self.stream.finish()
        first, second = await self.join(0), await self.join(1)
        assert [await turn(first), await turn(second), await turn(first)] == [0, 0, 1]
        return first, second

    async def ends(self, consumers, steps):
        async def steps_of(batches):
            return [batch.step async for batch in batches]

        assert await together(steps_of, consumers) == steps
        stats = await task_stats(self.sq, self.stream)
        assert (stats["acked"], stats["held"]) == (12, 0)


async def both_live(job):
    consumers = await job.apart()
    yield []
    await job.ends(consumers, [[2], [1, 2]])


async def the_rank_ahead_dies(job):
    first, second = await job.apart()
    yield [first]
    await job.ends([await job.join(0), second], [[1, 2], [1, 2]])


async def the_rank_behind_dies(job):
    """It does not wait for the other, which may be in a collective."""
    first, second = await job.apart()
    yield [second]
    second = await job.join(1)
    assert await turn(second) == 0
    await job.ends([first, second], [[2], [1, 2]])


async def both_die(job):
    yield await job.apart()
    first = await job.join(0, timeout=0.05)
    with pytest.raises(streamq.Timeout, match=r"rank 0 is ahead .* rank 1"):
        await anext(first)
    await first.aclose()
    await job.ends([await job.join(0), await job.join(1)], [[0, 1, 2]] * 2)


async def both_die_and_the_rank_behind_acknowledges_at_once(job):
    yield await job.apart()
    await (await anext(second := await job.join(1))).ack()
    await job.ends([await job.join(0), second], [[0, 1, 2], [1, 2]])


async def both_die_and_the_engine_dies_again_while_they_join(job):
    yield await job.apart()
    second = await job.join(1)
    assert await turn(second) == 0
    yield []
    assert await turn(second) == 1
    await job.ends([await job.join(0), second], [[0, 1, 2], [2]])


async def one_rank_has_ended(job):
    first, second = await job.apart()
    await rest(first)
    yield []
    await job.ends([second], [[1, 2]])


async def one_rank_has_raised_a_loss(job):
    first, second = await job.join(0), await job.join(1)
    await put(job.stream, ["odd-0", *members("abcdef")])
    await job.stream.mark_failed("odd-1", "oom", tags={"g": "odd"})
    await job.stream.finish()
    assert await turn(first) == ["odd-0"]
    yield []
    assert await turn(second) == ["odd-0"]
    await job.ends([first, second], [[0, 1, 2]] * 2)


async def both_die_when_one_has_raised_a_loss(job):
    first, second = await job.join(0), await job.join(1)
    await put(job.stream, ["odd-0", *members("abcdef")])
    assert await turn(first) == 0
    await job.stream.mark_failed("odd-1", "oom", tags={"g": "odd"})
    assert [await turn(first), await turn(first)] == [["odd-0"], 1]
    yield [first, second]
    for batches in await job.join(0), await job.join(1):
        assert [await turn(batches) for _ in range(3)] == [0, ["odd-0"], 1]


STORIES = (
    both_live,
    the_rank_ahead_dies,
    the_rank_behind_dies,
    both_die,
    both_die_and_the_rank_behind_acknowledges_at_once,
    both_die_and_the_engine_dies_again_while_they_join,
    one_rank_has_ended,
    one_rank_has_raised_a_loss,
    both_die_when_one_has_raised_a_loss,
)


@pytest.mark.parametrize("kills", [1, 2], ids=["records", "image"])
async def test_ranks_resume_in_step(server, sq, kills):
    """A story yields the ranks that die with the engine."""
    async with contextlib.AsyncExitStack() as stack:
        stories = [story(Job(sq, await sq.stream(story.__name__, durable=True), stack)) for story in STORIES]
        while dying := {story: dead for story in stories if (dead := await anext(story, None)) is not None}:
            server.kill()
            for dead in dying.values():
                await together(lambda batches: batches.aclose(), dead)
            await asyncio.to_thread(server.start)
            for _ in range(kills - 1):
                await server.restart()
