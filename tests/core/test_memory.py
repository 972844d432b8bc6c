"""Who owns a batch's memory, and how the engine keeps to its budget."""

import asyncio
import faulthandler
import resource
import signal

import psutil
import pytest
import torch

import streamq
from streamq import CapacityError, LeaseExpired, SampleNotFound, Timeout, UsageError
from streamq.sizes import KiB, MiB
from tests.support import assert_same, drain, eventually, fill, payload, task_stats, until_equal, used_bytes


def slots(count=2, nbytes=4096):
    return [torch.zeros(nbytes, dtype=torch.uint8) for _ in range(count)]


async def waiting_writes(sq):
    return (await sq.stats())["memory"]["waiting_writes"]


async def fill_up(stream, nbytes=64 * KiB):
    """Put until one times out, which is checked not to have been applied."""
    keys = []
    with pytest.raises(Timeout, match=r"full.*memory="):
        while key := f"k{len(keys)}":
            await stream.put(key, {"x": payload(key, nbytes)}, timeout=0.02)
            keys.append(key)
    with pytest.raises(SampleNotFound):
        await stream.get([key])
    return keys


@pytest.mark.parametrize("nbytes", [256, MiB])
async def test_private_batches_are_writable_and_outlive_everything(no_leaks, nbytes):
    async with streamq.start(memory="32MiB") as sq:
        stream = await sq.stream("s")
        keys = await fill(stream, 12, nbytes)
        (await stream.get(keys))["x"].values.zero_()
        await stream.finish()
        rows = [batch["x"][0][1:] async for batch in stream.consume(["x"], batch_size=1)]
    assert_same(rows, [payload(key, nbytes)[1:] for key in keys])


async def test_batches_land_in_the_slots_and_expire_with_their_ack(client, stream):
    mine, used = slots(), set()

    def slot_of(tensor):
        return [0 <= tensor.data_ptr() - slot.data_ptr() < slot.nbytes for slot in mine].index(True)

    await fill(stream, 12)
    await stream.finish()
    async for batch in stream.consume(["x"], batch_size=2, into=client.register_buffers(mine)):
        column = batch["x"]
        assert_same(list(column), list(map(payload, batch.keys)))
        used |= {slot_of(column.values), slot_of(column.offsets)}
    assert used == {0, 1}
    with pytest.raises(LeaseExpired, match="slot"):
        batch["x"]


async def test_one_slot_is_enough_and_buffers_serve_one_consumer_at_a_time(client, stream):
    buffers = client.register_buffers(slots(1))
    keys = await fill(stream, 10)
    await stream.finish()
    async with stream.consume(["x"], batch_size=1, into=buffers):
        with pytest.raises(UsageError, match="another open consumer"):
            await drain(stream, into=buffers)
    assert await drain(stream, into=buffers) == keys


async def test_asking_for_more_than_the_slots_hold_is_an_error(client, stream):
    await fill(stream, 3)
    async with stream.consume(["x"], batch_size=1, ack="manual", into=client.register_buffers(slots())) as batches:
        first, second = await anext(batches), await anext(batches)
        with pytest.raises(CapacityError, match="2 slots"):
            await anext(batches)
        await first.ack()
        assert_same([(await anext(batches))["x"][0], second["x"][0]], [payload("k2"), payload("k1")])


async def test_a_batch_that_cannot_fit_its_slot_is_an_error_and_costs_no_attempt(client, stream):
    keys = await fill(stream, 4, 2048)
    await stream.finish()
    with pytest.raises(CapacityError, match=r"4 samples needs 82\d\d bytes.*4096"):
        await drain(stream, into=client.register_buffers(slots()), max_attempts=1)
    with pytest.raises(CapacityError, match="4096"):
        await stream.get(keys, into=slots()[0])
    assert await drain(stream) == keys


async def test_unusable_slots_are_refused(client):
    block = torch.zeros(256, dtype=torch.uint8)
    for tensors in ([], block, [block[::2]], [block[:0]], [block[1:]], [block, block[128:]], [bytearray(64)]):
        with pytest.raises(UsageError):
            client.register_buffers(tensors)


@pytest.mark.parametrize("read", ["get", "consume"])
async def test_views_pin_their_bytes_beyond_their_client(start, read):
    sq = await start("1MiB")
    stream = await sq.stream("s")
    await stream.put("k", {"x": payload("k", 256 * KiB)})
    async with streamq.connect(sq.address) as reader:
        theirs = await reader.stream("s")
        if read == "get":
            view = (await theirs.get(["k"], copy=False))["x"][0][1:]
        else:
            async with theirs.consume(["x"], batch_size=1, copy=False) as batches:
                view = (await anext(batches))["x"][0][1:]
    await stream.delete(["k"])
    await stream.delete(await fill_up(stream))
    assert_same(view, payload("k", 256 * KiB)[1:])
    assert await used_bytes(sq) >= 256 * KiB
    del view
    await until_equal(lambda: used_bytes(sq), 0)


async def _write_to_a_view(pipe, address, name):
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    async with streamq.connect(address) as sq:
        (await (await sq.stream(name)).get(["k0"], copy=False))["x"].values.zero_()


async def test_writing_to_a_view_garbles_no_sample(stream, shared_address, spawn):
    await fill(stream, 1)
    assert spawn(_write_to_a_view, shared_address, stream.name).wait() == -signal.SIGSEGV
    assert_same((await stream.get(["k0"]))["x"][0], payload("k0"))


async def test_a_sample_over_the_budget_is_refused_and_one_just_under_fits(start):
    stream = await (await start("1MiB")).stream("s")
    await stream.delete(await fill(stream, 3))
    with pytest.raises(CapacityError, match=r"'k' of stream 's'.*1\.0 MiB.*memory="):
        await stream.put("k", {"x": payload("k", MiB)})
    await stream.put("k", {"x": payload("k", MiB - KiB)})
    await stream.finish()
    assert await drain(stream) == ["k"]


async def test_completing_writes_pass_new_keys_that_wait(start):
    sq = await start("1MiB")
    stream = await sq.stream("s")
    keys = await fill_up(stream)
    new = asyncio.ensure_future(stream.put("new", {"reward": payload("new", 64 * KiB)}))
    await asyncio.gather(*(stream.put(key, {"reward": payload(key, 4 * KiB)}) for key in keys))
    await until_equal(lambda: waiting_writes(sq), 1)
    await stream.delete(keys[:4])
    await new


async def test_a_waiting_put_ends_when_cancelled_or_when_the_stream_finishes(start):
    sq = await start("1MiB")
    stream = await sq.stream("s")
    keys = await fill_up(stream)
    cancelled = asyncio.ensure_future(stream.put("a", {"x": payload("a", 64 * KiB)}))
    await until_equal(lambda: waiting_writes(sq), 1)
    cancelled.cancel()
    await until_equal(lambda: waiting_writes(sq), 0)
    refused = asyncio.ensure_future(stream.put("b", {"x": payload("b", 64 * KiB)}))
    await until_equal(lambda: waiting_writes(sq), 1)
    await stream.finish()
    with pytest.raises(streamq.StreamClosed):
        await refused
    assert await drain(stream) == keys


async def test_writers_wait_for_a_stalled_reader(start):
    sq = await start("4MiB")
    stream = await sq.stream("s")
    writers = asyncio.gather(*(fill(stream, 4, 64 * KiB, f"w{i}-") for i in range(64)))
    async with stream.consume(["x"], batch_size=4) as stalled:
        first = await anext(stalled)
        await eventually(lambda: waiting_writes(sq))
        assert not writers.done() and await used_bytes(sq) <= 4 * MiB
    reader = asyncio.ensure_future(drain(stream))
    keys = [key for keys in await writers for key in keys]
    await stream.finish()
    assert sorted(first.keys + await reader) == sorted(keys)


async def test_a_batch_that_the_budget_can_never_hold_fails_the_puts(start):
    sq = await start("1MiB")
    stream = await sq.stream("s")
    reader = asyncio.ensure_future(drain(stream, batch_size=64))
    with pytest.raises(CapacityError, match=r"never get its batch.*of the 64.*batch_size"):
        await fill(stream, 64, 64 * KiB)
    await stream.finish()
    assert len(await reader) == await task_stats(sq, stream, "admitted") > 0


async def test_freed_space_comes_back_whatever_the_order(start):
    stream = await (await start("4MiB")).stream("s")
    keys = await fill_up(stream)
    await stream.delete([key for i, key in enumerate(keys) if i % 8])
    await stream.put("large", {"x": payload("large", 2 * MiB)}, timeout=5)
    await stream.finish()
    assert await drain(stream) == [*keys[::8], "large"]


async def _cycle(pipe):
    async with streamq.start(memory="1GiB") as sq:
        stream, column, levels = await sq.stream("s"), torch.ones(8, 32 * KiB), []
        processes = psutil.Process(), psutil.Process((await sq.stats())["engine"]["pid"])
        assert (await sq.stats())["memory"]["resident_bytes"] == 0
        for cycle in range(250):
            await stream.put_many([f"{cycle}-{i}" for i in range(8)], {"x": column})
            async with stream.consume(["x"], batch_size=8, copy=cycle % 2 == 0) as batches:
                assert (await anext(batches))["x"][7][-1] == 1
            if cycle in (49, 249):
                levels.append([(process.memory_info().rss, process.num_fds()) for process in processes])
        return levels, (await sq.stats())["memory"]["resident_bytes"]


async def test_memory_levels_off_in_every_process(spawn):
    levels, arena_bytes = await spawn(_cycle).recv()
    assert arena_bytes <= 16 * MiB  # of the 250 MiB that went through it
    for (rss, fds), (later_rss, later_fds) in zip(*levels, strict=True):
        assert later_rss - rss < 16 * MiB and later_fds - fds <= 2


async def _send_a_batch_on(pipe, address, name):
    async with streamq.connect(address) as sq:
        stream, buffers = await sq.stream(name), sq.register_buffers(slots(1, MiB))
        async for batch in stream.consume(["x"], batch_size=1, into=buffers):
            assert_same(batch["x"][0], payload(batch.keys[0]))
            batch["x"].values.share_memory_()  # as a multiprocessing queue does: it moves the tensor's storage
    return "exact"


async def test_a_batch_may_be_sent_to_another_process_from_its_slot(stream, shared_address, spawn):
    await fill(stream, 3)
    await stream.finish()
    assert await spawn(_send_a_batch_on, shared_address, stream.name).recv() == "exact"
