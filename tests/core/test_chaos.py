"""Everything at once on a small budget: whatever the interleaving, each sample is acknowledged once, with its bytes."""

import asyncio
import contextlib
import random

import pytest
import torch

import streamq
from tests.support import payload, task_stats, until_equal, used_bytes


async def produce(address, name, rng):
    async with streamq.connect(address) as sq:
        stream = await sq.stream("s")

        async def write(key):
            x = payload(key, rng.choice([8, 1024, 16_384]))
            if rng.random() < 0.2:
                async with stream.reserve(key, {"x": (x.shape, x.dtype)}) as out:
                    out["x"].copy_(x)
            else:
                while True:
                    with contextlib.suppress(streamq.Timeout):
                        await stream.put(key, {"x": x}, timeout=rng.choice([0, 0.002, None]))
                        break
            await stream.put(key, {"key": key}, create=False)

        keys = [f"{name}-{i}" for i in range(160)]
        for first in range(0, len(keys), 8):
            await asyncio.gather(*map(write, keys[first : first + 8]))
        return keys


async def consume(sq, stream, task, rng):
    acked, buffers = [], sq.register_buffers([torch.empty(1 << 15) for _ in range(rng.randint(1, 3))])
    while True:
        options = rng.choice([{}, {"into": buffers}, {"copy": False}])
        options |= {"batch_size": rng.randint(1, 5), "prefetch": rng.randint(0, 2), "timeout": rng.choice([0, None])}
        async with stream.consume(["x", "key"], task=task, max_attempts=1000, ack="manual", **options) as batches:
            while rng.random() > 0.05:
                try:
                    batch = await anext(batches, None)
                except streamq.Timeout:
                    continue
                if batch is None:
                    return acked
                assert batch["key"] == batch.keys
                assert all(
                    torch.equal(x, payload(key, x.nbytes)) for key, x in zip(batch.keys, batch["x"], strict=True)
                )
                if rng.random() < 0.05:
                    break
                if rng.random() < 0.1:
                    await batch.retry()
                else:
                    await batch.ack()
                    acked += batch.keys
                del batch  # a view pins its unit
        batch = None


@pytest.mark.parametrize("seed", range(2))
async def test_retries_timeouts_and_departures_lose_and_repeat_nothing(start, seed):
    sq, rngs = await start("1MiB"), (random.Random(f"{seed}-{i}") for i in range(100))
    stream = await sq.stream("s", tasks=["a", "b"])

    async def produce_all():
        written = await asyncio.gather(*(produce(sq.address, name, next(rngs)) for name in "pqr"))
        await stream.finish()
        return [key for keys in written for key in keys]

    keys, *acked = await asyncio.gather(produce_all(), *(consume(sq, stream, task, next(rngs)) for task in "aaab"))
    assert sorted(acked[0] + acked[1] + acked[2]) == sorted(acked[3]) == sorted(keys)
    assert await task_stats(sq, stream, "acked", task="a") == len(keys)
    await until_equal(lambda: used_bytes(sq), 0)
