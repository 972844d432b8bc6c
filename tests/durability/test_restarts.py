"""Durable streams across `kill -9`, and the clients that go on through it."""

import asyncio
import contextlib
import random
import shutil

import pytest
import torch

import streamq
from tests.durability.server import server as server
from tests.durability.server import sq as sq
from tests.support import drain, eventually, fill, payload, task_stats, until_equal
from tests.tiers.helpers import KiB, MiB, bytes_in, check_rows, fill_up, flip_byte, put_rows, segments, small_disk


async def test_a_restart_holds_samples_options_progress_and_deletes(server, sq):
    stream = await sq.stream("s", tasks=["train", "log"])
    keys = await fill(stream, 30, 64 * KiB)  # some are in DRAM and some are spilled when it becomes durable
    await sq.stream("s", durable=True)
    await stream.put("k20", {"reward": torch.tensor(0.5)}, tags={"uid": "p7"}, version=3)
    await stream.put("k20", {}, tags={"seen": True})
    await stream.delete([keys.pop()])
    async with stream.consume(["x"], task="train", batch_size=4) as batches:
        await anext(batches)
    await stream.finish()
    for _ in range(2):  # once from the records, once from the image that replaced them
        await server.restart()
        batch = await stream.get(["k20"])
        assert (batch["reward"].item(), batch.tags, batch.versions) == (0.5, [{"uid": "p7", "seen": True}], [3])
    with pytest.raises(streamq.StreamClosed):
        await stream.put("new", {"x": payload("new")})
    assert await drain(stream, task="train") == keys[4:]
    assert await drain(stream, task="log") == keys
    await until_equal(lambda: segments(server.data), [])


@pytest.mark.parametrize("seed", range(3))
async def test_producers_and_consumers_go_on_through_kills(server, sq, seed):
    rng, stream = random.Random(seed), await sq.stream("s", tasks=["auto", "manual"], durable=True)
    written, confirmed, stopping = [], set(), False

    async def produce(name, call):
        count = 0
        while not stopping:
            key = f"{name}-{(count := count + 1)}"
            await call(key, {"x": payload(key, rng.choice([256, 8 * KiB, 80 * KiB]))})
            written.append(key)
            await (stream.flush() if count % 8 == 0 else asyncio.sleep(0))

    async def read_at_random(table, keys):
        while not stopping:
            await check_rows(table, rng.sample(keys, rng.choice([1, 30])))

    def slots():
        return sq.register_buffers([torch.empty(MiB, dtype=torch.uint8) for _ in range(2)])

    async def consume_manually():
        seen = set()
        async with stream.consume(["x"], task="manual", batch_size=4, ack="manual", into=slots()) as batches:
            async for batch in batches:
                keys = batch.keys
                assert confirmed.isdisjoint(keys)
                await asyncio.sleep(0.002)
                assert all(row.equal(payload(key, row.nbytes)) for key, row in zip(keys, batch["x"], strict=True))
                seen.update(keys)
                with contextlib.suppress(streamq.LeaseExpired):
                    await batch.ack()
                    confirmed.update(keys)
        return seen

    consumers = asyncio.gather(drain(stream, task="auto", into=slots()), consume_manually())
    table = await sq.stream("table", keep=True, durable=True)
    reader = read_at_random(table, await fill(table, 40, 48 * KiB))
    producers = asyncio.gather(produce("a", stream.put), produce("b", stream.put), produce("c", stream.submit), reader)
    for _ in range(3):
        goal = len(written) + rng.randrange(20, 120)
        await eventually(lambda goal=goal: len(written) >= goal or producers.done())
        await server.restart()
    stopping = True
    await producers
    await stream.finish()
    assert [set(keys) for keys in await consumers] == [set(written)] * 2
    stats = (await sq.stats())["streams"]["s"]
    assert stats["samples_written"] == len(written)  # so none was applied twice
    assert [task["acked"] for task in stats["tasks"].values()] == [len(written)] * 2


@pytest.mark.parametrize("seed", range(2))
async def test_a_kill_loses_no_call_that_returned_and_halves_none(server, seed):
    rng, certain, possible = random.Random(seed), {}, {}

    async def work(stream, keys):
        while True:
            edition = possible[keys] = rng.randrange(1 << 30) if rng.random() < 0.8 else None
            if edition is None:
                await stream.delete(keys)
            else:
                rows = [payload(f"{key}{edition}", 8 * KiB) for key in keys]
                await stream.put_many(keys, {"x": rows, "edition": [edition] * 3})
            certain[keys] = edition

    async def edition_of(stream, keys):
        try:
            batch = await stream.get(keys)
        except streamq.SampleNotFound as error:
            assert tuple(error.keys) == keys
            return None
        (edition,) = set(batch["edition"])
        assert all(row.equal(payload(f"{key}{edition}", 8 * KiB)) for key, row in zip(keys, batch["x"], strict=True))
        return edition

    groups = [tuple(f"k{group}-{row}" for row in range(3)) for group in range(8)]
    for life in range(4):
        async with streamq.connect(server.address) as sq:
            stream = await sq.stream("s", keep=True, durable=True)
            for keys in groups:
                found = await edition_of(stream, keys)
                assert found in (certain.get(keys), possible.get(keys))
                certain[keys] = found
            if life == 3:
                break
            workers = [asyncio.create_task(work(stream, keys)) for keys in groups]
            await asyncio.sleep(rng.uniform(0.05, 0.7))
            server.kill()
            for worker in workers:
                assert worker.cancel()
            await asyncio.wait(workers)
            await asyncio.to_thread(server.start)


def test_the_blocking_api_goes_on_after_a_restart(server):
    with streamq.sync.connect(server.address) as sq:
        stream = sq.stream("s", durable=True)
        for key in "abcd":
            stream.put(key, {"x": payload(key)})
        with stream.consume(["x"], batch_size=2, timeout=30) as batches:
            assert next(batches).keys == ["a", "b"]
            server.kill()
            server.start()
            stream.put("e", {"x": payload("e")})
            stream.finish()
            assert [key for batch in batches for key in batch.keys][-5:] == list("abcde")


async def test_a_stream_that_was_not_durable_says_so(server, sq):
    await fill(stream := await sq.stream("s"), 2)
    waiting = asyncio.create_task(drain(stream))
    await until_equal(lambda: task_stats(sq, stream, "waiting_consumers"), 1)
    await server.restart()
    for call in (waiting, stream.put("k", {"x": payload("k")}), stream.get(["k0"])):
        with pytest.raises(streamq.EngineUnavailable, match="'s' was not durable"):
            await call
    await check_rows(stream, await fill(await sq.stream("s"), 2))


async def test_a_consumer_that_opens_while_the_engine_is_away_waits_for_it(server, sq):
    stream, wiped = await sq.stream("s", durable=True), await sq.stream("wiped")
    keys = await fill(stream, 2, KiB)
    await stream.finish()
    server.kill()
    calls = drain(stream), drain(wiped), asyncio.to_thread(server.start)
    got, error, _ = await asyncio.gather(*calls, return_exceptions=True)
    assert got == keys
    assert isinstance(error, streamq.EngineUnavailable) and "not durable" in str(error)


async def test_an_engine_that_stays_away_fails_the_calls_that_wait(server):
    async with streamq.connect(server.address, engine_timeout=1) as sq:
        stream = await sq.stream("s", durable=True)
        server.kill()
        for call in (stream.put("k", {"x": payload("k")}), drain(stream)):
            with pytest.raises(streamq.EngineUnavailable):
                await call


async def test_a_key_that_was_freed_and_deleted_is_usable_after_a_restart(server, sq):
    keys = await fill(stream := await sq.stream("s", durable=True), 2)
    async with stream.consume(["x"], batch_size=2) as batches:
        await anext(batches)
    await stream.delete(keys)
    await fill(stream, 1)
    await server.restart()
    await check_rows(stream, await fill(stream, 2))


async def test_a_restore_into_a_durable_stream_is_durable(server, sq, tmp_path):
    keys = await fill(stream := await sq.stream("s", durable=True), 30, 64 * KiB)
    await sq.checkpoint(tmp_path / "saved")
    await stream.delete(keys[:20])
    await fill(stream, 3, prefix="later")
    await sq.restore(tmp_path / "saved")
    await server.restart()
    await stream.finish()
    assert await drain(stream) == keys


async def test_a_durable_restore_larger_than_memory_can_be_read_without_a_spill_dir(start, tmp_path):
    sq = await start(data_dir=tmp_path / "first")
    keys = await fill(await sq.stream("s", keep=True, durable=True), 40, 64 * KiB)
    await sq.checkpoint(tmp_path / "saved")
    await (sq := await start("1MiB", data_dir=tmp_path / "second")).restore(tmp_path / "saved")
    await check_rows(stream := await sq.stream("s"), keys)
    await stream.put("new", {"x": payload("new", 64 * KiB)}, timeout=10)


async def test_the_journal_and_the_segments_follow_the_live_data(server, sq):
    stream, survivors = await sq.stream("s", keep=True, durable=True), []
    for unit in range(60):
        await put_rows(stream, keys := [f"{unit}-{row:0100}" for row in range(100)], 512)
        survivors.append(keys.pop(unit))
        await stream.delete(keys)
    # Over 1 MiB was appended. The journal may rest anywhere below 256 KiB and three images of 57 KB.
    await eventually(lambda: (server.data / "streamq.journal").stat().st_size < 450 * KiB)
    await eventually(lambda: bytes_in(server.data) < 300 * KiB)
    await server.restart()
    await check_rows(stream, survivors)


async def test_damage_in_the_data_directory_costs_only_those_samples(server, sq):
    keys = await fill(stream := await sq.stream("s", durable=True), 8, 4 * KiB)
    server.kill()
    flip_byte(segments(server.data)[0], 1000)
    await server.restart()
    await stream.finish()
    assert await drain(stream, on_lost="skip") == keys[1:]
    assert await task_stats(sq, stream, "dropped") == {"lost": 1}


async def test_a_data_directory_has_one_user(start, server, tmp_path):
    sq = await start()
    with pytest.raises(streamq.UsageError, match="data_dir"):
        await sq.stream("s", durable=True)
    errors = await asyncio.gather(start(data_dir=server.data), sq.checkpoint(server.data), return_exceptions=True)
    assert [type(error) for error in errors] == [streamq.StorageError] * 2
    assert "in use by another engine" in str(errors[0])


async def test_a_full_data_directory_refuses_puts_and_still_drains(start, tmp_path):
    with small_disk(tmp_path, 2 * MiB) as disk:
        stream = await (await start(data_dir=disk)).stream("s", durable=True)
        keys, error = await fill_up(stream, 64 * KiB)
        assert "No space left" in str(error) and "not applied" in str(error)
        async with stream.consume(["x"], batch_size=len(keys), timeout=30) as batches:
            assert (await anext(batches)).keys == keys
        await until_equal(lambda: segments(disk), [])
        await eventually(lambda: shutil.disk_usage(disk).free > 1.5 * MiB)  # a file's blocks go after its name
        await check_rows(stream, await fill(stream, 8, 64 * KiB, "more"))


async def test_the_journal_recovers_by_itself_once_there_is_room(no_leaks, tmp_path):
    with small_disk(tmp_path, 2 * MiB) as disk:
        async with streamq.start(memory="1MiB", data_dir=disk) as sq:
            await put_rows(stream := await sq.stream("s", durable=True), keys := [f"{i:0100}" for i in range(99)], 64)
            with pytest.raises(OSError, match="No space"):
                (disk / "ballast").write_bytes(bytes(2 * MiB))
            with pytest.raises(streamq.StorageError, match="journal"):
                await stream.delete(keys[1:])
            (disk / "ballast").unlink()

            async def error():
                return (await sq.stats())["data"]["error"]

            await until_equal(error, None)
            await stream.finish()
        async with streamq.start(memory="1MiB", data_dir=disk) as sq:
            assert await drain(await sq.stream("s")) == keys[:1]


async def test_a_stream_can_be_opened_and_read_after_a_restart_on_a_full_disk(no_leaks, tmp_path):
    with small_disk(tmp_path, 2 * MiB) as disk:
        async with streamq.start(memory="1MiB", data_dir=disk) as sq:
            keys = await fill(await sq.stream("s", tasks=["train"], durable=True), 4, 4 * KiB)
        with pytest.raises(OSError, match="No space"):
            (disk / "ballast").write_bytes(bytes(2 * MiB))
        async with streamq.start(memory="1MiB", data_dir=disk) as sq:
            await check_rows(await sq.stream("s", tasks=["train"], durable=True), keys)
            for _ in range(2):  # a new option cannot be made to last, however often it is asked for
                with pytest.raises(streamq.StorageError, match="journal"):
                    await sq.stream("s", keep=True)


async def test_a_pace_block_that_outlived_the_engine_abandons_its_episode_when_it_raises(server, sq):
    stream = await sq.stream("s", durable=True)
    async with stream.consume(["x"], max_staleness=0):
        with pytest.raises(KeyError):
            async with stream.pace():
                await server.restart()
                await stream.append("e", {"x": torch.tensor([1])})
                assert await stream.list_abandoned() == {}
                raise KeyError
        assert await stream.list_abandoned() == {"e": {}}


async def test_a_cancelled_put_does_not_come_after_the_delete_that_follows_it(sq):
    stream = await sq.stream("s", durable=True)
    for key in "abc":
        await stream.put("other", {"x": 0})
        put = asyncio.ensure_future(stream.put(key, {"x": 1}))
        await asyncio.sleep(0)
        put.cancel()
        await stream.delete([key])
        await stream.put(key, {"y": 2})
        assert (await stream.get([key])).fields == ["y"]


async def test_a_rank_may_still_trail_after_it_has_reconnected(server, sq):
    stream = await sq.stream("s", durable=True)
    await stream.advance(1)
    async with streamq.connect(sq.address) as other:
        await (await other.stream("s")).advance(9)
    await server.restart()
    await stream.advance(2)
    with pytest.raises(streamq.UsageError, match="version 9"):
        await stream.advance(0)
