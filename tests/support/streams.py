"""Samples whose bytes follow from their key, and short ways to read counters."""

import zlib

import torch


def payload(key, nbytes=256):
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    return torch.randint(1 << 62, (nbytes // 8,), generator=generator)


async def fill(stream, count, nbytes=256, prefix="k"):
    """Put `count` samples, one by one, each with its `payload` as field "x". Returns their keys."""
    keys = [f"{prefix}{i}" for i in range(count)]
    for key in keys:
        await stream.put(key, {"x": payload(key, nbytes)})
    return keys


async def drain(stream, **options):
    """Consume field "x" to the end, check that each row is its key's `payload`, and return the keys."""
    keys = []
    async with stream.consume(["x"], **{"batch_size": 4, "timeout": 30, **options}) as batches:
        async for batch in batches:
            for key, row in zip(batch.keys, batch["x"], strict=True):
                assert len(row) and torch.equal(row.cpu(), payload(key, row.nbytes)), key
            keys += batch.keys
    return keys


async def task_stats(sq, stream, counter=None, task="default"):
    stats = (await sq.stats())["streams"][stream.name]["tasks"].get(task, {})
    return stats if counter is None else stats.get(counter)


async def used_bytes(sq):
    return (await sq.stats())["memory"]["used_bytes"]
