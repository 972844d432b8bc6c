"""Jobs that share an engine: listing and deleting streams, and checkpoints that leave the others' alone."""

import asyncio
import os
import signal

import pytest
import torch

import streamq
import streamq.sync
from streamq import StreamClosed, UsageError
from tests.durability.server import server  # noqa: F401
from tests.support import eventually, freeze, until_equal, used_bytes

X = {"x": torch.ones(4)}


async def keys(stream):
    return list((await stream.list_tags()).tags)


async def assert_closed(old):
    async def consume():
        async with old.consume(["x"]) as batches:
            await anext(batches)

    async def pace():
        async with old.pace():
            pass

    async def reserve():
        async with old.reserve("late", {"x": ((4,), torch.float32)}):
            pass

    for use in (
        lambda: old.put("late", X), lambda: old.append("late", X), lambda: old.get(["new"]), old.list_tags, old.finish,
        lambda: old.delete(["new"]), lambda: old.advance(9), lambda: anext(old.follow("new", "x")), consume,
        pace, reserve,
    ):  # fmt: skip
        with pytest.raises(StreamClosed, match="was deleted"):
            await use()


async def test_streams_are_listed_attached_to_and_deleted(sq):
    with pytest.raises(UsageError, match="no stream 'b'"):
        await sq.stream("b", create=False)
    old, kept = await sq.stream("b", keep=True), await sq.stream("a")
    await old.put("big", {"y": torch.zeros(1 << 20)})
    cursor = (await old.list_tags()).cursor
    assert await sq.streams() == ["a", "b"] and await sq.stream("b", create=False) is old
    assert [await sq.delete_stream("b"), await sq.delete_stream("b")] == [True, False]
    stats = await sq.stats()
    assert await sq.streams() == list(stats["streams"]) == list(stats["activity"]["streams"]) == ["a"]
    await until_equal(lambda: used_bytes(sq), 0)
    new = await sq.stream("b", tasks=["default"])
    await new.put("new", X)
    await assert_closed(old)
    assert (await new.list_tags(cursor)).whole and await keys(new) == ["new"]
    await kept.put("k", X)


async def _wait_in_every_way(pipe, address):
    async with streamq.connect(address) as sq:
        stream = await sq.stream("s")
        async with stream.consume(["x"], batch_size=1, max_staleness=0, ack="manual") as batches:
            held = await anext(batches)

            async def pace():
                async with stream.pace(50), stream.pace(50):  # the starved consumer lets only the first through
                    pass

            cursor = (await stream.list_tags()).cursor
            waits = [anext(batches), pace(), anext(stream.follow("k", "y")), stream.wait_tags(cursor)]
            ends = asyncio.gather(*waits, stream.wait_drops(0), return_exceptions=True)
            await asyncio.sleep(0)
            await sq.stats()
            pipe.send(None)
            ends = await ends + await asyncio.gather(held.ack(), return_exceptions=True)
            return [type(end) for end in ends], held["x"][0].tolist()


async def test_whatever_waits_on_a_deleted_stream_ends(sq, spawn):
    await (await sq.stream("s")).put("k", X)
    await (child := spawn(_wait_in_every_way, sq.address)).recv()
    await sq.delete_stream("s")
    assert await child.recv() == ([StreamClosed] * 6, [1.0] * 4)
    await until_equal(lambda: used_bytes(sq), 0)


async def test_a_put_that_waits_for_room_or_is_being_written_does_not_reach_the_next_stream(start):
    sq = await start(memory="4MiB")
    old, full = await sq.stream("s"), await sq.stream("full", keep=True)
    await full.put("a", {"x": torch.zeros(600_000)})
    waiting = asyncio.ensure_future(old.put("waits", {"x": torch.zeros(600_000)}))
    with pytest.raises(StreamClosed):
        async with old.reserve("reserved", {"x": ((4,), torch.float32)}), streamq.connect(sq.address) as other:
            await other.delete_stream("s")
            new = await sq.stream("s")
    with pytest.raises(StreamClosed):
        await waiting
    assert await keys(new) == []


async def test_the_engine_refuses_a_handle_that_has_not_heard_of_the_deletion(sq):
    old = await sq.stream("s")
    with streamq.sync.connect(sq.address) as other:  # this loop is blocked meanwhile
        assert other.streams() == ["s"] and other.delete_stream("s")
        other.stream("s").put("new", X)
        assert other.stream("s", create=False).name == "s"
    await assert_closed(old)
    assert await keys(await sq.stream("s")) == ["new"]


async def _sleep_through_a_restart(pipe, address):
    async with streamq.connect(address) as sq:
        old = await sq.stream("s")
        async with old.consume(["absent"]) as batches:
            pipe.send(None)
            with pytest.raises(StreamClosed, match="was deleted"):
                await anext(batches)
        await assert_closed(old)
        new = await sq.stream("s")
        await assert_closed(old)
        return await keys(new)


async def test_a_deletion_outlasts_restarts_and_frees_the_disk(server, spawn):  # noqa: F811
    async with streamq.connect(server.address) as sq:
        for name in "s", "t":
            await (await sq.stream(name, durable=True, keep=True)).put("old", {"y": torch.ones(50_000)})
        await (child := spawn(_sleep_through_a_restart, server.address)).recv()
        freeze(child.pid)
        await server.restart()
        await sq.stats()
        await sq.delete_stream("s")
        await sq.delete_stream("t")
        await eventually(lambda: sum(path.stat().st_size for path in server.data.rglob("*")) < 50_000)
        await (new := await sq.stream("s", durable=True)).put("new", X)
        await server.restart()
        assert await sq.streams() == ["s"] and await keys(new) == ["new"]
        os.kill(child.pid, signal.SIGCONT)
        assert await child.recv() == ["new"]


async def _experiment_b(pipe, address):
    async with streamq.connect(address) as sq:
        stream, seen = await sq.stream("b"), []
        async with stream.consume(["x"], batch_size=1) as batches:
            for key in "b0", "b1", "b2":
                await stream.put(key, X)
                seen += (await anext(batches)).keys
                pipe.send(None)
                pipe.recv()
            await stream.finish()
            return seen + [key async for batch in batches for key in batch.keys]


@pytest.mark.parametrize("in_a_new_client", [False, True])
async def test_a_restore_leaves_another_experiment_alone(sq, spawn, tmp_path, caplog, in_a_new_client):
    await (b := spawn(_experiment_b, sq.address)).recv()
    await (a := await sq.stream("a")).put("a0", X)
    await sq.checkpoint(tmp_path)
    await a.put("a1", X)
    b.send()
    await b.recv()
    async with streamq.connect(sq.address) as resumed:
        await (resumed if in_a_new_client else sq).restore(tmp_path)
    assert "left stream 'b' alone" in caplog.text and await keys(a) == ["a0"]
    b.send()
    await b.recv()
    b.send()
    assert await b.recv() == ["b0", "b1", "b2"]


async def test_a_restore_refuses_where_it_is_unclear_whose_a_stream_is(sq, start, tmp_path):
    a = await sq.stream("a")
    async with streamq.connect(sq.address) as other:
        await (b := await other.stream("b")).put("b0", X)
        await sq.checkpoint(tmp_path)
        await b.put("b1", X)
    await a.put("a0", X)
    with pytest.raises(UsageError, match=r"'b'.*streams="):
        await sq.restore(tmp_path)
    assert await keys(a) == ["a0"]
    await sq.restore(tmp_path, streams=["a"])
    b = await sq.stream("b")
    assert await keys(a) == [] and await keys(b) == ["b0", "b1"]
    await sq.restore(tmp_path)
    assert await keys(b) == ["b0"]
    async with streamq.connect((fresh := await start()).address) as worker:
        early = await worker.stream("b")
        await fresh.restore(tmp_path)
        assert await fresh.streams() == ["a", "b"] and await keys(early) == ["b0"]


async def test_another_jobs_checkpoint_is_not_restored_by_mistake(sq, tmp_path):
    async with streamq.connect(sq.address) as other:
        await (b := await other.stream("b")).put("b0", X)
        await other.checkpoint(tmp_path)
        await b.put("b1", X)
        await sq.stream("a")
        with pytest.raises(UsageError, match=r"'b'.*streams="):
            await sq.restore(tmp_path)
        assert await keys(b) == ["b0", "b1"]


async def test_a_checkpoint_can_name_its_streams(sq, tmp_path):
    for name in "ab":
        await (await sq.stream(name)).put(name, X)
    for streams in ["a", "typo"], [], "a":
        with pytest.raises(ValueError, match=r"'typo'|at least one|stream name"):
            await sq.checkpoint(tmp_path / "saved", streams=streams)
    assert not (tmp_path / "saved").exists()
    await sq.checkpoint(tmp_path / "saved", streams=["a"])
    with pytest.raises(UsageError, match="no stream 'b': it has 'a'"):
        await sq.restore(tmp_path / "saved", streams=["a", "b"])
    old = await sq.stream("a")
    await asyncio.gather(sq.delete_stream("a"), sq.delete_stream("b"))
    await sq.restore(tmp_path / "saved")
    assert await sq.streams() == ["a"] and await keys(await sq.stream("a")) == ["a"]
    await assert_closed(old)
