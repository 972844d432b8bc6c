"""Delivery, acknowledgement, leases and the end of a stream."""

import asyncio

import pytest

import streamq
from streamq import LeaseExpired, ProducerFailed, SampleLost, SchemaError, Timeout, UsageError
from tests.support import assert_same, drain, eventually_sync, fill, payload, task_stats, until_equal
from tests.support.waiting import PATIENCE_S


@pytest.fixture
def counted(client, stream):
    """`await counted(name, value)` waits until a counter of the default task has that value."""
    return lambda counter, value: until_equal(lambda: task_stats(client, stream, counter), value)


async def waiting(batches, counted):
    """A task that the engine knows to be waiting for its batch."""
    task = asyncio.ensure_future(anext(batches, None))
    await counted("waiting_consumers", 1)
    return task


async def test_delivery_follows_the_order_of_readiness(stream):
    await stream.put_many(list("abcd"), {"x": [1, 2, 3, 4]})
    await stream.put_many(list("db"), {"y": [4, 2]})
    async with stream.consume(["x", "y"], batch_size=3) as batches:
        await stream.put_many(list("ca"), {"y": [3, 1]})
        await stream.finish()
        assert [(b.keys, b["x"], b["y"]) async for b in batches] == [
            (list("dbc"), [4, 2, 3], [4, 2, 3]),
            (["a"], [1], [1]),
        ]


async def test_a_clean_exit_acknowledges_one_batch_and_returns_the_prefetched(client, stream, counted):
    keys = await fill(stream, 10)
    async with stream.consume(["x"], batch_size=4, max_attempts=1) as batches:
        await anext(batches)
        await counted("leased", 8)
    stats = await task_stats(client, stream)
    assert (stats["acked"], stats["ready"], stats["redelivered"]) == (4, 6, 0)
    await stream.finish()
    assert await drain(stream) == keys[4:]


async def test_asking_for_the_next_batch_acknowledges(stream, counted):
    await fill(stream, 3)
    async with stream.consume(["x"], batch_size=1) as batches:
        first = await anext(batches)
        await counted("acked", 0)
        second = await anext(batches)
        await counted("acked", 1)
        await second.ack()
        await second.ack()
        await counted("acked", 2)
        with pytest.raises(LeaseExpired, match="already acknowledged"):
            await first.retry()


async def test_a_consumer_that_raises_gives_its_batch_back(stream, counted):
    keys = await fill(stream, 10)
    with pytest.raises(ZeroDivisionError):
        async with stream.consume(["x"], batch_size=4) as batches:
            await anext(batches)
            raise ZeroDivisionError
    await counted("redelivered", 4)
    await stream.finish()
    assert await drain(stream) == keys


async def test_an_abandoned_iterator_gives_its_batch_back_with_a_warning(stream, counted):
    keys = await fill(stream, 6)
    with pytest.warns(RuntimeWarning, match="abandoned"):
        async for _ in stream.consume(["x"], batch_size=4):
            break
    await counted("consumers", 0)
    await stream.finish()
    assert await drain(stream) == keys


async def test_manual_batches_are_held_until_ack(stream, counted):
    await fill(stream, 3)
    await stream.finish()
    async with stream.consume(["x"], batch_size=1, ack="manual") as batches:
        held = [batch async for batch in batches]
        await counted("leased", 3)
        await held[1].ack()
    assert await drain(stream) == ["k0", "k2"]


async def test_a_timed_out_or_cancelled_wait_loses_nothing(stream, counted):
    await stream.put("k", {"y": 1})
    async with stream.consume(["x"], batch_size=1, timeout=0.01) as batches:
        with pytest.raises(TimeoutError, match=rf"{stream.name}.*0 of the 1 .* 1 lack 'x'") as caught:
            await anext(batches)
        assert isinstance(caught.value, Timeout)
        await stream.put("k", {"x": payload("k")})
        assert (await anext(batches)).keys == ["k"]
    seen = []
    async with stream.consume(["x"], batch_size=1) as batches:
        for turns in range(60):
            wait = asyncio.ensure_future(anext(batches))
            await stream.submit(f"k{turns}", {"x": payload("k")})
            for _ in range(turns):
                await asyncio.sleep(0)
            wait.cancel()
            await asyncio.wait([wait])
            seen += [] if wait.cancelled() else wait.result().keys
        await stream.finish()
        seen += [batch.keys[0] async for batch in batches]
    assert seen == [f"k{i}" for i in range(60)]
    await counted("redelivered", 0)


async def test_one_iterator_serves_one_task_at_a_time(stream, counted):
    async with stream.consume(["x"], batch_size=1) as batches:
        first = await waiting(batches, counted)
        with pytest.raises(UsageError, match="own consume"):
            await anext(batches)
        with pytest.raises(SchemaError, match="same fields"):
            await anext(stream.consume(["y"], batch_size=1))
        await stream.finish()
        assert await first is None


async def test_a_waiting_consumer_comes_before_anothers_prefetch(stream, counted):
    await fill(stream, 4)
    async with stream.consume(["x"], batch_size=2, max_attempts=1) as busy:
        await anext(busy)
        await counted("leased", 4)
        async with stream.consume(["x"], batch_size=2) as idle:
            assert (await anext(idle)).keys == ["k2", "k3"]
    await counted("acked", 4)


@pytest.mark.parametrize("prefetch", [0, 1, 3])
async def test_prefetch_is_bounded_and_goes_back_in_order(client, stream, prefetch):
    keys = await fill(stream, 10)
    async with stream.consume(["x"], batch_size=2, prefetch=prefetch, max_attempts=1):
        assert await task_stats(client, stream, "leased") == 2 * prefetch
    await stream.finish()
    assert await drain(stream) == keys


async def test_a_lease_times_out_only_when_asked_to(stream, counted):
    await fill(stream, 1)
    async with stream.consume(["x"], batch_size=1, lease_timeout=0.3, prefetch=0) as slow:
        batch = await anext(slow)
        async with stream.consume(["x"], batch_size=1) as other:
            assert (await anext(other)).keys == ["k0"]
        with pytest.raises(LeaseExpired, match="lease_timeout") as caught:
            await batch.ack()
    assert caught.value.keys == ["k0"]
    await counted("acked", 1)


async def test_a_wait_survives_a_batch_that_expired_before_it_was_taken(stream, counted, shared_address):
    async with stream.consume(["x"], batch_size=1, lease_timeout=0.1, prefetch=0, timeout=PATIENCE_S) as batches:
        wait = await waiting(batches, counted)
        with streamq.sync.connect(shared_address) as other:  # it blocks this loop
            other.stream(stream.name).put("k", {"x": 1})
            eventually_sync(lambda: batches._cursor._state.revocations)
        assert (await wait).keys == ["k"]


async def test_samples_past_max_attempts_are_reported_once(stream, counted):
    await fill(stream, 1)
    async with stream.consume(["x"], batch_size=1) as batches:
        for _ in range(3):
            await (await anext(batches)).retry()
        with pytest.raises(SampleLost, match="max_attempts=3") as caught:
            await anext(batches)
        assert caught.value.keys == ["k0"]
        await fill(stream, 1, prefix="next")
        await stream.finish()
        assert [batch.keys async for batch in batches] == [["next0"]]
    await counted("dropped", {"max_attempts": 1})


async def test_attempts_are_per_sample_and_losses_can_be_skipped(stream, counted):
    await fill(stream, 2)
    await stream.finish()
    for size in (1, 2):
        async with stream.consume(["x"], batch_size=size, max_attempts=2, prefetch=0) as batches:
            await (await anext(batches)).retry()
    assert await drain(stream, on_lost="skip") == ["k1"]
    await counted("dropped", {"max_attempts": 1})


async def test_a_waiting_consumer_hears_why_the_producer_failed(stream, counted):
    await fill(stream, 1)
    await stream.put("incomplete", {"y": 1})
    async with stream.consume(["x"], batch_size=4) as batches:
        wait = await waiting(batches, counted)
        await stream.fail(MemoryError("out of KV cache"))
        assert (await wait).keys == ["k0"]
        with pytest.raises(ProducerFailed, match="out of KV cache"):
            await anext(batches)
    with pytest.raises(streamq.StreamClosed, match="out of KV cache"):
        await stream.put("new", {})


async def test_the_end_waits_for_incomplete_samples(stream, counted):
    await stream.put("late", {"y": 1})
    await stream.finish()
    consumer = asyncio.ensure_future(drain(stream))
    await counted("waiting_consumers", 1)
    await stream.put("late", {"x": payload("late")})
    assert await consumer == ["late"]


@pytest.mark.parametrize(("outcome", "left"), [("ack", []), ("retry", ["k0"])])
async def test_the_end_waits_for_other_consumers_leases(stream, counted, outcome, left):
    await fill(stream, 1)
    await stream.finish()
    async with stream.consume(["x"], batch_size=1) as holder:
        batch = await anext(holder)
        other = asyncio.ensure_future(drain(stream))
        await counted("waiting_consumers", 1)
        await getattr(batch, outcome)()
        assert await other == left


async def test_samples_that_never_complete_are_named_or_dropped(stream, counted):
    await fill(stream, 1)
    await stream.put("stuck", {"y": 1})
    await stream.finish()
    async with stream.consume(["x"], batch_size=4, finish_grace=0.01) as batches:
        assert (await anext(batches)).keys == ["k0"]
        with pytest.raises(Timeout, match=r"'stuck'.*lack 'x'"):
            await anext(batches)
    assert await drain(stream, finish_grace=0, on_incomplete="drop") == []
    await counted("dropped", {"incomplete": 1})


async def test_an_overwrite_changes_no_lease_and_causes_no_redelivery(stream, counted):
    await fill(stream, 1)
    async with stream.consume(["x"], batch_size=1, copy=False) as batches:
        await counted("leased", 1)
        await stream.put("k0", {"x": payload("other")})
        await stream.finish()
        assert_same([batch["x"][0] async for batch in batches], [payload("k0")])


async def test_an_ack_applies_to_one_life_of_a_key(stream, counted):
    await stream.put("k", {"x": payload("first life")})
    async with stream.consume(["x"], batch_size=1, copy=False, prefetch=0) as batches:
        batch = await anext(batches)
        await stream.delete(["k"])
        await stream.put("k", {"x": payload("k")})
        assert_same(batch["x"][0], payload("first life"))
    await stream.finish()
    assert await drain(stream) == ["k"]
    await counted("dropped", {"deleted": 1})


def _put_later(pipe, address, name):
    with streamq.sync.connect(address) as sq:
        stream = sq.stream(name)
        pipe.send("connected")
        pipe.recv()
        stream.put("k", {"x": payload("k")})


async def test_blocking_the_loop_past_every_timeout_is_no_failure(shared_address, stream, counted, spawn):
    producer = spawn(_put_later, shared_address, stream.name)
    await producer.recv()
    async with streamq.connect(shared_address, engine_timeout=1) as sq:
        stream = await sq.stream(stream.name)
        async with stream.consume(["x"], batch_size=1, timeout=3) as batches:
            wait = await waiting(batches, counted)
            put = asyncio.ensure_future(stream.put("large", {"y": payload("large", 8 << 20)}, timeout=0.1))
            for _ in range(2):
                await asyncio.sleep(0)
            producer.send()
            producer.recv_sync()
            loop = asyncio.get_running_loop()
            timers = [timer for timer in loop._scheduled if not timer.cancelled()]
            assert len(timers) >= 3  # the consumer's timeout, the put's, and the watch on the engine
            eventually_sync(lambda: all(timer.when() < loop.time() for timer in timers))
            await put
            assert (await wait).keys == ["k"]
    await counted("acked", 1)
    await counted("redelivered", 0)


async def test_the_next_batch_lands_while_the_loop_is_blocked(client, stream, shared_address):
    slots = [payload("empty", 4096) for _ in range(2)]
    await fill(stream, 1)
    async with stream.consume(["x"], batch_size=1, into=client.register_buffers(slots)) as batches:
        await anext(batches)
        with streamq.sync.connect(shared_address) as other:
            other.stream(stream.name).put("next", {"x": payload("next")})
        eventually_sync(lambda: any(payload("next").numpy().tobytes() in slot.numpy().tobytes() for slot in slots))


async def test_closing_the_client_does_not_look_like_the_end_of_the_stream(stream, counted, shared_address):
    async with streamq.connect(shared_address) as other:
        wait = await waiting((await other.stream(stream.name)).consume(["x"], batch_size=1), counted)
    with pytest.raises(streamq.EngineUnavailable, match="closed"):
        await wait
