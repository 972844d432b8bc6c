"""The adapter for `fully_async_policy`. tests/verl compares it with veRL's own queue."""

import asyncio
import pickle

import pytest

from streamq.integrations.verl.message_queue import MessageQueue, MessageQueueClient


async def test_a_waiting_reader_gets_samples_in_order_and_then_the_shutdown(tq):
    writer = MessageQueueClient(MessageQueue.remote({}, 100))
    reader, samples = pickle.loads(pickle.dumps(writer)), [b"", b"\0" * 100_000, {"a": (1,)}, None]
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(reader.get_sample(), 0.01)
    first = asyncio.ensure_future(reader.get_sample())
    assert [await writer.put_sample(sample) for sample in samples] == [True] * 4
    assert (await first)[0] == b""
    assert (await writer.get_memory_usage())["queue_samples"] == 3
    await writer.shutdown()
    assert [reader.get_sample_sync() for _ in range(4)] == [(samples[1], 2), (samples[2], 1), (None, 0), None]


async def test_a_full_queue_drops_its_oldest(tq):
    client = MessageQueueClient(MessageQueue.remote({}, 2))
    assert [await client.put_sample(number) for number in range(4)] == [True, True, False, False]
    assert await client.get_sample() == (2, 1)
    await client.clear_queue()
    counts = {"queue_size": 0, "total_produced": 4, "total_consumed": 1, "dropped_samples": 2, "max_queue_size": 2}
    assert await client.get_statistics() == counts
    with pytest.raises(ValueError, match="max_queue_size"):
        MessageQueue.remote({}, None)
