"""The engine's own memory is shown, and has a limit that pushes back."""

import asyncio
import gc
from itertools import count

import pytest

import streamq
from streamq.config.options import EngineOptions
from streamq.engine import garbage
from streamq.sizes import GiB, MiB
from tests.support import eventually, until_equal

HEAVY = {"note": "x" * 60_000}


async def heap_bytes(sq):
    return (await sq.stats())["engine"]["heap_bytes"]


@pytest.mark.parametrize(("memory", "limit"), [("16MiB", GiB), ("3GiB", 3 * GiB // 2)])
def test_the_default_limit(memory, limit):
    assert EngineOptions.parse(listen=None, memory=memory).heap_limit_bytes == limit


async def test_heavy_tags_fill_the_engine_until_samples_leave(start):
    sq = await start("16MiB", heap_limit="2MiB")
    stream, keys = await sq.stream("s"), []

    async def produce():
        for key in map(str, count()):
            await stream.put(key, {"x": 1}, tags=HEAVY)
            keys.append(key)
            await asyncio.sleep(0.002)

    async def is_waiting():
        return (await sq.stats())["memory"]["waiting_writes"]

    producer = asyncio.ensure_future(produce())
    await eventually(is_waiting)
    producer.cancel()
    assert 2 * MiB <= await heap_bytes(sq) == pytest.approx(60_000 * len(keys), rel=0.1)
    with pytest.raises(streamq.Timeout, match="heap_limit=2"):
        await stream.put("new", {"x": 1}, timeout=0.01)
    await stream.put("0", {"reward": 1.0}, tags={"done": True}, timeout=30)

    with pytest.raises(streamq.CapacityError, match="put large tags as fields"):
        for number in range(10_000):
            await stream.put(keys[number % len(keys)], {"x": 2}, tags={f"note{number}": HEAVY["note"]})
            await asyncio.sleep(0.002)

    waiting = asyncio.ensure_future(stream.put("new", {"x": 1}, timeout=30))
    await stream.delete(keys)
    await waiting
    await stream.delete(["new"])
    await until_equal(lambda: heap_bytes(sq), 0)


def test_what_survives_a_slow_collection_is_not_walked_again(monkeypatch):
    calls = []
    monkeypatch.setattr(garbage, "_SLOW_S", 0.0)
    monkeypatch.setattr(gc, "freeze", lambda: calls.append("freeze"))
    garbage.spare_survivors()
    on_collection = gc.callbacks.pop()
    for generation in 0, 2:
        on_collection("start", {"generation": generation})
        on_collection("stop", {"generation": generation})
        assert calls == ["freeze"] * (generation == 2)
