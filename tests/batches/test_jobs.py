"""Filtering, versions that go back, and jobs that start again. tests/catalog/test_progress.py has the pacing."""

import asyncio

import pytest
import torch

import streamq
from tests.batches.helpers import GROUPS, consume, drops, members, put, ranks, rest, take, together
from tests.support import task_stats, until_equal


async def test_a_stage_that_filters_leaves_the_trainer_full_batches(sq):
    stream = await sq.stream("s", tasks=["reward", "ref", "train"])
    async with (
        consume(stream, ["x", "reward", "ref"], task="train", batch_size=4, **GROUPS) as steps,
        consume(stream, task="reward", batch_size=6, **GROUPS) as rewards,
        consume(stream, task="ref", batch_size=6) as refs,
    ):
        await put(stream, members("abc"))
        scored, referred = await anext(rewards), await anext(refs)
        await stream.drop(["b-0", "absent"], reason="equal rewards")
        await stream.put_many(members("ac"), {"reward": torch.ones(4)}, create=False)
        await stream.put_many(referred.keys, {"ref": torch.ones(6)}, create=False)  # its batch is still its own
        assert await take(steps) == members("ac")
        await scored.ack()
        await referred.retry()
    for task in "reward", "ref", "train":
        assert await task_stats(sq, stream, "dropped", task) == {"equal rewards": 2}
    assert ("equal rewards", members("b"), "b") in await drops(stream)


@pytest.mark.parametrize("options", [{}, {"max_staleness": 0}, {"rank": 0, "world_size": 1}])
async def test_a_prefetched_batch_is_formed_again_without_what_was_dropped(client, stream, options):
    async with consume(stream, batch_size=2, **options) as batches:
        await put(stream, "a b c")
        await until_equal(lambda: task_stats(client, stream, "leased"), 2)
        await stream.drop(["a"])
        await until_equal(lambda: task_stats(client, stream, "dropped"), {"dropped": 1})
        assert await take(batches) == ["b", "c"]


@pytest.mark.parametrize("how", ["mark_failed", "drop"])
async def test_a_drop_before_the_first_consumer_is_at_once_and_still_breaks_its_group(sq, tmp_path, how):
    stream = await sq.stream("s", tasks=["default"])
    await put(stream, members("ab"))
    await (stream.drop(["a-0"]) if how == "drop" else stream.mark_failed("a-0", "sandbox timed out"))
    [drop] = (await stream.list_drops()).drops
    assert (drop.keys, drop.detail) == (["a-0"], None if how == "drop" else "sandbox timed out")
    assert (await sq.stats())["streams"]["s"]["samples"] == 3
    await sq.checkpoint(tmp_path / "saved")
    await sq.restore(tmp_path / "saved")
    async with consume(stream, **GROUPS) as batches:
        if how == "mark_failed":
            with pytest.raises(streamq.SampleLost, match="sandbox timed out"):
                await anext(batches)
        assert await take(batches) == members("b")
    assert await task_stats(sq, stream, "held") == 0


async def test_a_new_job_cannot_go_back_unless_it_rewinds(client, stream):
    async with streamq.connect(client.address) as other:
        slow_rank = await other.stream(stream.name)
        await stream.advance(50)
        for version in 1, 2, 2, 1, 50:
            await slow_rank.advance(version)
    await put(stream, "used", version=45)
    async with consume(stream) as batches:
        await anext(batches)
    await put(stream, "old new mixed", version=[39, 50, 40])
    await stream.put("mixed", {"y": 1}, version=41)
    async with streamq.connect(client.address) as other:
        again = await other.stream(stream.name)
        await again.advance(49)
        for version in 40, 0:
            with pytest.raises(streamq.UsageError, match=r"version 50.*rewind=True.*delete_stream"):
                await again.advance(version)
        for _ in range(2):
            await again.advance(40, rewind=True)
        await put(again, "used", version=40)
        await again.finish()
        async with consume(again, max_staleness=1) as batches:
            assert await rest(batches) == [["old"], ["used"]]
    assert await drops(stream) == [("rewound", ["new", "mixed"], None)]


async def test_a_consumer_of_a_stream_that_had_ended_says_so(stream, caplog):
    async with consume(stream) as batches:
        await stream.finish()
        assert await rest(batches) == [] and not caplog.text
    async with consume(stream) as batches:
        assert await rest(batches) == []
    assert "is finished, and was before this consumer began" in caplog.text


@pytest.mark.parametrize("keep", [None, True])
async def test_a_refused_consumer_declares_no_task(sq, keep):
    stream = await sq.stream("s", keep=keep)
    with pytest.raises(streamq.UsageError, match="no selector 'nope'"):
        await anext(consume(stream, task="trian", selector="nope"))
    async with consume(stream, task="train"):
        assert list((await sq.stats())["streams"]["s"]["tasks"]) == ["train"]


async def test_every_rank_gets_a_sample_though_each_is_over_its_part_of_the_budget(stream):
    await put(stream, "a b c d e", [900] * 5)
    async with ranks(stream, 4, max_tokens=1000, length_field="x") as consumers:
        assert await together(take, consumers) == [["a"], ["b"], ["c"], ["d"]]


async def test_max_wait_gives_a_short_batch(stream):
    async with consume(stream, batch_size=8, max_wait=0.05) as batches:
        assert (await asyncio.gather(take(batches), put(stream, "a b")))[0] == ["a", "b"]
    with pytest.raises(streamq.UsageError, match="max_wait"):
        stream.consume(["x"], max_wait=1, drop_last=True)


@pytest.mark.parametrize("restored", [False, True])
async def test_a_half_acknowledged_step_is_delivered_under_another_group_by(sq, tmp_path, restored):
    stream, keys = await sq.stream("s"), [str(number) for number in range(8)]
    tags = [{"g": number // 4, "h": number % 2} for number in range(8)]
    await stream.put_many(keys, {"x": torch.ones(8, 1)}, tags=tags)
    async with ranks(stream, batch_size=8, group_by="g", group_size=4) as (first, _):
        await (await anext(first)).ack()
    if restored:
        await sq.checkpoint(tmp_path / "saved")
        await sq.restore(tmp_path / "saved")
    async with ranks(stream, batch_size=8, group_by="h", group_size=4) as consumers:
        assert [batch.keys for batch in await together(anext, consumers)] == [keys[::2], keys[1::2]]
    assert await task_stats(sq, stream, "dropped") == {}


@pytest.mark.parametrize("joined", [False, True])
async def test_ranks_that_rewind_do_not_repeat_the_newer_step_that_they_failed_in(client, stream, joined):
    options = {"batch_size": 2, "max_staleness": 1}
    await stream.advance(5)
    await put(stream, "new newer", version=5)
    async with ranks(stream, **options) as consumers:
        for batch in await together(anext, consumers):
            await batch.retry()
    await put(stream, "a b", version=4)
    if not joined:
        await stream.advance(4, rewind=True)
    async with ranks(stream, **options) as consumers:
        await stream.advance(4, rewind=True)
        assert await together(take, consumers) == [["a"], ["b"]]
    assert await task_stats(client, stream, "dropped") == {"rewound": 2}
