"""Nodes are killed at random moments while every host writes and reads, and memory is short."""

import asyncio
import collections
import itertools
import random

import pytest

import streamq
from tests import support
from tests.cluster.rig import KiB, checked
from tests.support import payload

SETTINGS = {
    "plain": ({}, {"spill_dir": True, "spill_limit": "4MiB"}),
    "replicas": ({"replicas": 2}, {}),
    "durable": ({"durable": True}, {"data_dir": True}),
}


@pytest.mark.parametrize("promise", SETTINGS)
async def test_every_sample_is_delivered_or_counted_as_lost(cluster, request, promise):
    seeds, (stream_options, node_options) = request.config.getoption("seeds"), SETTINGS[promise]
    head, *stores = await cluster.start(memory="4MiB", **node_options)
    streams = await cluster.streams(*cluster.hosts, tasks=["default"], **stream_options)
    chance, written, seen, lost = random.Random(seeds), [], collections.Counter(), []
    going, quota = True, 0

    async def write(name, stream):
        for key in (f"{name}-{number}" for number in itertools.takewhile(lambda _: going, itertools.count())):
            await stream.put(key, {"x": payload(key, chance.choice([1, 48, 400]) * KiB)}, timeout=60)
            written.append(key)
            while going and len(written) >= quota:
                await asyncio.sleep(0.05)

    async def read(stream):
        async with stream.consume(["x"], batch_size=3, max_attempts=1000, timeout=60) as batches:
            while True:
                try:
                    seen.update(checked(await anext(batches)))
                    await asyncio.sleep(0.1 * going)
                except streamq.SampleLost as error:
                    lost.extend(error.keys)
                except StopAsyncIteration:
                    return

    async def disturb():
        nonlocal going, quota
        for _ in range(seeds // 2):
            goal = len(written) + chance.randrange(30, 60)
            quota = goal + 20
            await support.eventually(lambda goal=goal: len(written) >= goal, 60)
            await chance.choice([head, *stores] if promise == "durable" else stores).restart()
            if promise == "replicas":
                await cluster.until("units_short_of_replicas", equals=0)
        going = False

    async def write_all():
        await asyncio.gather(disturb(), *itertools.starmap(write, enumerate(streams)))
        await streams[0].finish()

    await asyncio.gather(write_all(), *map(read, streams[1:]))
    dropped = (await cluster.task(streams[0], "dropped")).get("lost", 0)
    assert set(seen) | set(lost) <= set(written) and len(set(lost)) <= dropped
    assert await cluster.task(streams[0], "acked") + dropped == len(written)
    assert len(set(written) - set(seen)) <= dropped and (promise == "plain" or not dropped)
    await cluster.until_empty()
