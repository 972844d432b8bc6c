"""A sample is never a mixture of two attempts at an episode, and one whose writer has gone can be resumed."""

import asyncio
import contextlib

import numpy as np
import pytest
import torch

import streamq
from tests.batches.helpers import GROUPS, consume, drops, members, put
from tests.support import task_stats, until_equal


async def append(stream, *chunks, offsets=None, key="e", **options):
    for index, chunk in enumerate(chunks):
        await stream.append(key, {"x": torch.tensor(chunk)}, offset=offsets and offsets[index], **options)


async def value(stream, key="e", field="x"):
    return (await stream.get([key]))[field][0].tolist()


@pytest.fixture(params=["restore", "another client", "a block that raised"])
async def second(request, sq, tmp_path):
    """The stream of a second attempt, after a first that wrote [1, 1] and [5, 5]."""
    stream = await sq.stream("s")
    if request.param == "a block that raised":
        async with consume(stream, max_staleness=0):
            with pytest.raises(KeyError):
                async with stream.pace():
                    await append(stream, [1, 1], [5, 5])
                    raise KeyError
    else:
        await append(stream, [1, 1], [5, 5])
    if request.param == "restore":
        await sq.checkpoint(tmp_path / "saved")
        await sq.restore(tmp_path / "saved")
    async with streamq.connect(sq.address) as other:
        yield await other.stream("s") if request.param == "another client" else stream


@pytest.mark.parametrize("offsets", [None, [0, 2, 4], [0, 1, 3]])
async def test_a_second_attempt_is_refused_until_it_restarts(second, offsets):
    with pytest.raises(streamq.SchemaError, match="restart=True"):
        await append(second, [1, 1], [7, 7], [8, 8], offsets=offsets)
    await append(second, [1, 1], restart=True)
    await append(second, [7, 7], [8, 8], offsets=offsets and [2, 4])
    assert await value(second) == [1, 1, 7, 7, 8, 8]


@pytest.mark.parametrize("event", ["rewind", "restore"])
async def test_a_writer_that_outlives_its_first_chunks_makes_no_episode_of_the_rest(sq, tmp_path, event):
    stream = await sq.stream("s", tasks=["default"])
    await sq.checkpoint(tmp_path / "saved")
    await append(stream, [1, 1], version=1)
    await (stream.advance(0, rewind=True) if event == "rewind" else sq.restore(tmp_path / "saved"))
    with pytest.raises(streamq.SampleNotFound, match="restart=True"):
        await append(stream, [5, 5], seal=True)
    await append(stream, [2], restart=True)
    await stream.append("e", {"x": torch.tensor([3]), "log": ["more"]})
    assert await value(stream) == [2, 3]


async def test_chunks_behind_one_that_differs_are_refused_too(second):
    calls = [append(second, chunk, offsets=[at]) for at, chunk in [(0, [1, 1]), (2, [7, 7]), (4, [8, 8])]]
    outcomes = await asyncio.gather(*calls, second.seal("e"), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [type(None), *[streamq.SchemaError] * 3]
    assert await value(second) == [1, 1, 5, 5]


async def test_a_shorter_attempt_does_not_seal_a_longer_one(second):
    with pytest.raises(streamq.SchemaError, match="restart=True"):
        await append(second, [1, 1], offsets=[0], seal=True)
    await append(second, [1, 1], offsets=[0])
    with pytest.raises(streamq.SchemaError, match="restart=True"):
        await second.seal("e")


@pytest.mark.parametrize("way", ["repeats", "offset", "get"])
async def test_a_true_repeat_and_a_deliberate_resume_go_on(second, way):
    if way == "repeats":
        await append(second, [1, 1], [5, 5], offsets=[0, 2])
    elif way == "get":
        await second.get(["e"])
    await append(second, [8], offsets=[4] if way == "offset" else None)
    await append(second, [9], seal=True)
    assert await value(second) == [1, 1, 5, 5, 8, 9]


@pytest.mark.parametrize(
    ("chunk", "other"),
    [
        (torch.tensor([float("nan")], dtype=torch.bfloat16), torch.tensor([1], dtype=torch.bfloat16)),
        (np.array([[1.0, np.nan]]), np.array([[2.0, np.nan]])),
        ([{"role": "tool", "ids": torch.ones(2)}], [{"role": "tool", "ids": torch.zeros(2)}]),
        ("ab", "ac"),
    ],
)
async def test_repeats_of_every_kind_are_compared_by_value(stream, chunk, other):
    for _ in range(2):
        await stream.append("e", {"x": chunk}, offset=0)
    with pytest.raises(streamq.SchemaError, match="other values at offset=0"):
        await stream.append("e", {"x": other}, offset=0)


async def test_a_worker_that_was_replaced_can_add_nothing(client, stream):
    await stream.append("e", {"x": torch.tensor([1, 1]), "log": ["first"]}, version=0)
    follower = stream.follow("e", "x")
    await anext(follower)
    async with streamq.connect(client.address) as other:
        retry = await other.stream(stream.name)
        await append(retry, [2, 2], restart=True, version=3)
        for late in append(stream, [5]), append(stream, [5], offsets=[2]), stream.seal("e"):
            with pytest.raises(streamq.SchemaError, match="another attempt"):
                await late
        with pytest.raises(streamq.ProducerFailed, match="started again"):
            await anext(follower)
        await append(retry, [3], seal=True, version=3)
        batch = await retry.get(["e"])
        assert (batch.fields, batch["x"][0].tolist(), batch.versions) == (["x"], [2, 2, 3], [3])
        with pytest.raises(streamq.SchemaError, match=r"sealed, .* delete\(\) the key"):
            await append(retry, [4], restart=True)


@pytest.mark.parametrize("restored", [False, True])
async def test_a_resume_that_a_restart_overtook_must_read_again(sq, tmp_path, restored):
    await append(await sq.stream("s"), [1, 1])
    async with streamq.connect(sq.address) as one, streamq.connect(sq.address) as other:
        resumer, restarter = await one.stream("s"), await other.stream("s")
        assert await value(resumer) == [1, 1]
        await append(restarter, [2, 2], restart=True)
        if restored:
            await sq.checkpoint(tmp_path / "saved")
            await sq.restore(tmp_path / "saved")
        with pytest.raises(streamq.SchemaError, match="another attempt"):
            await append(resumer, [1], offsets=[2])
        assert await value(resumer) == [2, 2]
        await append(resumer, [2], offsets=[2])


async def test_a_restart_leaves_nothing_of_the_block_that_it_replaces(client, stream):
    async with streamq.connect(client.address) as other, consume(stream, max_staleness=1):
        theirs = await other.stream(stream.name)
        async with stream.pace():
            await stream.put("e", {"prompt": 1})
            await append(stream, [1])
            await stream.append("e", {"thought": [1]}, seal=True)
            await stream.put("e", {"tool_reward": 1})
            await theirs.put("e", {"difficulty": 1})
            await append(theirs, [2], restart=True)
            await stream.get(["e"])
            late = stream.put("e", {"obs": 1}), stream.append("e", {"new": [1]}), stream.mark_failed("e", "slow")
            for write in append(stream, [1]), *late:
                with pytest.raises(streamq.SchemaError, match="another attempt"):
                    await write
        assert sorted((await stream.get(["e"])).fields) == ["difficulty", "prompt", "x"]


async def test_what_a_stage_gave_up_is_dropped_at_the_end_but_a_stage_that_is_down_is_waited_for(sq):
    stream = await sq.stream("s", tasks=["reward", "train"])
    async with consume(stream, ["x", "reward"], task="train", finish_grace=0) as steps:
        with pytest.raises(KeyError):
            async with streamq.connect(sq.address) as other:
                await put(await other.stream("s"), "poison")
                raise KeyError
        assert await stream.list_abandoned() == {}
        async with consume(stream, task="reward", max_attempts=1) as rewards:
            await (await anext(rewards)).retry()
        await stream.finish()
        assert await anext(steps, None) is None
    assert await task_stats(sq, stream, "dropped", "train") == {"abandoned": 1}


async def test_an_episode_restarts_with_its_sealed_prompt(stream):
    async with consume(stream, ["prompt", "x"]) as batches:
        for attempt in 1, 2:
            await stream.append("e", {"prompt": torch.tensor([attempt])}, seal=True, restart=True)
            await append(stream, [attempt], restart=True, seal=attempt == 2)
        batch = await anext(batches)
        assert (batch["prompt"][0].tolist(), batch["x"][0].tolist()) == ([2], [2])


def _begin_a_group_and_wait(pipe, address, name):
    with streamq.sync.connect(address) as sq, (stream := sq.stream(name)).pace(2) as version:
        for key in members("a"):
            stream.append(key, {"x": torch.tensor([1])}, tags={"g": "a"}, version=version)
        pipe.send(None)
        pipe.recv()


@pytest.mark.parametrize("end", ["resumed", "stale", "deadline", "finished"])
async def test_a_dead_workers_episodes_are_resumed_or_freed_for_every_task(client, spawn, end):
    stream = await client.stream(f"abandoned-{end}", tasks=["score", "train"])
    options = {**GROUPS, "max_staleness": 0, "finish_grace": 0}
    options |= {"group_deadline": 0.05, "group_policy": "drop"} if end == "deadline" else {}
    async with consume(stream, task="train", **options) as batches, consume(stream, task="score"):
        worker = spawn(_begin_a_group_and_wait, client.address, stream.name)
        await worker.recv()
        assert await stream.list_abandoned() == {}
        worker.kill()
        if end != "deadline":
            await until_equal(stream.list_abandoned, {key: {"g": "a"} for key in members("a")})
        if end == "resumed":
            for key in members("a"):
                await append(stream, [2], offsets=[1], key=key, seal=True)
            assert [row.tolist() for row in (await anext(batches))["x"]] == [[1, 2]] * 2
            return
        if end != "deadline":
            await (stream.finish() if end == "finished" else stream.advance(1))
        await until_equal(lambda: task_stats(client, stream, "dropped", "score"), {"abandoned": 2})
        assert (await client.stats())["streams"][stream.name]["samples"] == 0
        assert ("group_deadline" if end == "deadline" else "abandoned", members("a"), "a") in await drops(stream)
        if end == "finished":
            assert await anext(batches, None) is None


async def test_a_producer_that_has_left_cleanly_abandons_only_what_is_unsealed(client, stream):
    async with consume(stream, ["x", "reward"]):
        async with streamq.connect(client.address) as other:
            await put(theirs := await other.stream(stream.name), "whole")
            await append(theirs, [1])
        assert list(await stream.list_abandoned()) == ["e"]


@pytest.mark.parametrize("source", ["checkpoint", "data_dir"])
async def test_a_resumed_job_finds_its_abandoned_episodes_before_any_consumer_joins(start, tmp_path, source):
    async with streamq.start(memory="8MiB", data_dir=tmp_path / "data_dir") as sq:
        stream = await sq.stream("s", tasks=["score", "train"], durable=True)
        async with consume(stream, task="score"), consume(stream, ["x", "reward"], task="train"):
            await stream.put("no turn yet", {"prompt": 1})
            await append(stream, [1], key="under way")
            await append(stream, [1], key="to be scored", seal=True)
            await sq.checkpoint(tmp_path / "checkpoint")
    sq = await (start(data_dir=tmp_path / source) if source == "data_dir" else start())
    if source == "checkpoint":
        await sq.restore(tmp_path / source)
    assert list(await (await sq.stream("s")).list_abandoned()) == ["no turn yet", "under way"]


async def test_abandoned_episodes_make_way_in_a_full_engine(start):
    sq = await start(memory="4MiB")
    stream, chunk = await sq.stream("s"), torch.zeros(1 << 20, dtype=torch.uint8)
    async with consume(stream) as batches:
        async with streamq.connect(sq.address) as other:
            for key in "abc":
                await (await other.stream("s")).append(key, {"x": chunk})
        _, batch = await asyncio.gather(stream.put("new", {"x": chunk}), anext(batches))
    assert batch.keys == ["new"] and (await drops(stream))[0] == ("abandoned", ["a", "b"], None)


async def test_a_client_that_retries_by_itself_keeps_no_unsealed_field_of_its_first_attempt(stream):
    for attempt in 1, 2:
        await append(stream, [attempt], restart=True)
        await stream.append("e", {"log": torch.tensor([attempt])})
    assert (await value(stream), await value(stream, field="log")) == ([2], [2])


async def test_what_a_task_writes_after_its_block_has_raised_is_abandoned_too(stream):
    async with consume(stream, max_staleness=0):
        with pytest.raises(KeyError):
            async with stream.pace():
                sibling = asyncio.create_task(append(stream, [1], [2]))  # as `gather` leaves one running
                raise KeyError
        await sibling
        assert list(await stream.list_abandoned()) == ["e"]


async def test_a_late_write_is_abandoned_after_a_sweep_has_found_nothing(stream):
    async def late():
        await go.wait()
        await append(stream, [1], [2])

    go = asyncio.Event()
    async with consume(stream, max_staleness=0):
        with pytest.raises(KeyError):
            async with stream.pace():
                sibling = asyncio.create_task(late())
                raise KeyError
        with pytest.raises(streamq.Timeout):
            await stream.wait_drops(0, timeout=0.6)  # the engine sweeps meanwhile
        go.set()
        await sibling
        assert list(await stream.list_abandoned()) == ["e"]


@pytest.mark.parametrize("how", ["rewind", "restore"])
@pytest.mark.parametrize("granted", [0, 5])
async def test_a_block_that_the_job_went_back_on_writes_no_more(sq, tmp_path, how, granted):
    stream = await sq.stream("s")
    await sq.checkpoint(tmp_path / "saved")
    await stream.advance(granted)
    async with contextlib.AsyncExitStack() as block:
        async with consume(stream, max_staleness=0):
            await block.enter_async_context(stream.pace())
        if not granted:
            await append(stream, [1], version=5)
        await (stream.advance(0, rewind=True) if how == "rewind" else sq.restore(tmp_path / "saved"))
        with pytest.raises(streamq.SampleNotFound, match="went back"):
            await append(stream, [2], seal=True, version=5)
    await append(stream, [3], seal=True, version=0, restart=True)
    assert await value(stream) == [3]


@pytest.mark.parametrize("first", ["read its own episode", "gave up quietly"])
async def test_a_retry_in_a_new_block_is_another_attempt(stream, first):
    async with consume(stream, max_staleness=1):
        with contextlib.suppress(KeyError):
            async with stream.pace():
                await append(stream, [1])
                if first == "read its own episode":
                    await value(stream)
                    raise KeyError
        async with stream.pace():
            with pytest.raises(streamq.SchemaError, match="restart=True"):
                await append(stream, [2])
            await append(stream, await value(stream), seal=True)
    assert await value(stream) == [1, 1]
