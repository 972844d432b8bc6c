"""Samples whose key says their group ("a-0" is in "a"), and whose tokens follow from their key."""

import asyncio
import contextlib
import zlib

import torch

import streamq
from tests.support.waiting import PATIENCE_S

GROUPS = {"group_by": "g", "group_size": 2}


def tokens(key, length=3):
    return torch.arange(length) + zlib.crc32(key.encode())


def tags_of(key):
    return {"g": key.partition("-")[0]}


def members(names, size=2):
    return [f"{name}-{index}" for name in names for index in range(size)]


async def put(stream, keys, lengths=None, **options):
    keys = keys.split() if isinstance(keys, str) else keys
    rows = [tokens(*pair) for pair in zip(keys, lengths or [3] * len(keys), strict=True)]
    await stream.put_many(keys, {"x": rows}, tags=list(map(tags_of, keys)), **options)


def consume(stream, fields=("x",), **options):
    return stream.consume(fields, **{"timeout": PATIENCE_S, **options})


def checked(batch):
    """Its keys, once its rows are seen to be theirs."""
    for key, row in zip(batch.keys, batch["x"], strict=True):
        assert row.equal(tokens(key, len(row))), key
    return batch.keys


async def take(batches):
    return checked(await anext(batches))


async def rest(batches):
    return [checked(batch) async for batch in batches]


async def drain(stream, **options):
    async with consume(stream, **options) as batches:
        return await rest(batches)


@contextlib.asynccontextmanager
async def ranks(stream, world_size=2, **options):
    async with contextlib.AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(consume(stream, rank=rank, world_size=world_size, **options))
            for rank in range(world_size)
        ]


async def together(function, consumers):
    return await asyncio.gather(*map(function, consumers))


async def drops(stream):
    return [(drop.reason, drop.keys, drop.group) for drop in (await stream.list_drops()).drops]


async def permit(stream, samples, timeout=PATIENCE_S):
    async with stream.pace(samples, timeout=timeout) as version:
        return version


async def turn(batches):
    """The next step's number, or the keys that are lost."""
    try:
        return (await anext(batches)).step
    except streamq.SampleLost as error:
        return error.keys
