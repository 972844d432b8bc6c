"""Stores are told to stop, and hand over what they have."""

import asyncio
import itertools
import signal

import pytest

import streamq
from tests import support
from tests.cluster.rig import KiB, checked, consume_all
from tests.support import drain, fill, payload


async def test_two_stores_hand_over_everything_at_once_while_they_are_read_and_written(cluster, tmp_path):
    head, a, b = await cluster.start(memory="4MiB", spill_dir=True, data_dir=True)
    spare = await cluster.launch(bare := cluster.hosts[3], join=cluster.address, memory="32MiB").ready()
    kinds = {"plain": {}, "durable": {"durable": True}, "twice": {"replicas": 2}}
    keys, readers = {}, {}
    for name, options in kinds.items():
        at_a, at_b, readers[name] = await cluster.streams(a.host, b.host, head.host, name=name, keep=True, **options)
        keys[name] = await fill(at_a, 12, 256 * KiB, "a") + await fill(at_b, 4, 256 * KiB, "b")
    common = payload("common", 600 * KiB)  # it is stored once on each node
    sharing, shares = await cluster.streams(a.host, head.host, keep=True, connect={"engine_timeout": 3})
    await sharing.put("0", {"common": common})
    await support.eventually(lambda: cluster.counter("nodes", a.name, "spill", "only_on_disk_bytes"))
    (writer,) = await cluster.streams(a.host, name="plain", connect={"engine_timeout": 3})
    (reader,) = await cluster.streams(bare, name="plain")
    first = list(keys["plain"])

    async def write():
        with pytest.raises(streamq.EngineUnavailable):
            for key in map("late{}".format, itertools.count()):
                await writer.put(key, {"x": payload(key)})
                keys["plain"].append(key)
                if key == "late3":
                    for store in (a, b, a):
                        store.process.send_signal(signal.SIGTERM)

    async def share():
        with pytest.raises(streamq.EngineUnavailable):
            for key in map(str, itertools.count(1)):
                await sharing.put(key, {"common": common})
        stored = list((await shares.list_tags()).tags)
        assert len(stored) >= int(key)
        assert all(value.equal(common) for value in (await shares.get(list({stored[0], *stored[-8:]})))["common"])
        await shares.delete(stored)

    async def read():
        while a.process.poll() is None:
            assert checked(await reader.get(first[::4])) == first[::4]

    await asyncio.gather(write(), share(), read())
    assert [await a.ended(), await b.ended()] == [0, 0]
    assert list((await readers["plain"].list_tags()).tags) == keys["plain"]
    assert checked(await readers["plain"].get(keys["plain"])) == keys["plain"]
    assert await cluster.counter("last_lost") == [] and "WARNING" not in head.log.read_text()
    await (sq := await cluster.connect(head.host)).checkpoint(tmp_path / "saved", streams=["plain"])
    await readers["plain"].delete(keys["plain"])
    await cluster.until("units_short_of_replicas", equals=0)
    spare.kill()
    assert checked(await readers["twice"].get(keys["twice"])) == keys["twice"]
    await asyncio.wait_for(sq.restore(tmp_path / "saved"), 60)  # it spills, with no wait for other stores to come
    await head.restart()
    assert checked(await readers["durable"].get(keys["durable"])) == keys["durable"]


async def test_a_store_keeps_its_replicas_until_there_is_room_to_make_them_again(cluster):
    head, a, b = await cluster.start(catalog={"memory": "4MiB"}, drain_timeout=120, rejoin_timeout=0)
    (ballast,) = await cluster.streams(head.host, keep=True)
    heavy = await fill(ballast, 12, 256 * KiB)
    writer, reader = await cluster.streams(a.host, head.host, replicas=2, keep=True)
    keys = await fill(writer, 4, 256 * KiB)
    a.process.send_signal(signal.SIGTERM)

    async def has_begun():
        return a.process.poll() is not None or await cluster.counter("draining_nodes")

    await support.eventually(has_begun)
    assert await cluster.counter("units_short_of_replicas") == 0
    await ballast.delete(heavy)
    assert await a.ended() == 0
    b.kill()
    assert checked(await reader.get(keys)) == keys


async def test_with_too_little_room_a_store_waits_for_readers_or_says_what_it_left(cluster):
    head, store = await cluster.start(1, drain_timeout=120, catalog={"memory": "2MiB"})
    near, other = await cluster.streams(store.host, head.host, name="read", tasks=["default"])
    keys = await fill(near, 16, 256 * KiB)
    store.process.send_signal(signal.SIGTERM)
    await cluster.until("draining_nodes", equals=[store.name])
    with pytest.raises(streamq.Timeout, match="is being drained, and takes no puts"):
        await near.put("late", {"x": payload("late")}, timeout=0.1)
    await other.finish()
    assert await drain(other) == keys
    assert await store.ended() == 0

    await store.restart(drain_timeout=2)
    near, other = await cluster.streams(store.host, head.host, name="unread", tasks=["default"])
    keys = await fill(near, 16, 256 * KiB)
    await other.finish()
    store.process.send_signal(signal.SIGTERM)
    assert await store.ended() == 1
    saved, lost = await consume_all(other)
    assert sorted(saved + lost) == sorted(keys) and len(lost) >= 8
    assert f"without handing over {len(lost)} units" in (said := store.log.read_text()) and "stream 'unread'" in said
    assert await cluster.counter("last_lost") == [f"{store.name}: it was stopped"]


async def test_a_store_whose_catalog_has_stopped_or_died_does_not_wait_for_it(cluster):
    head, store = await cluster.start(1, drain_timeout=600)
    for ending, status, words in ((signal.SIGTERM, 0, "has stopped or restarted"), (signal.SIGKILL, 1, "lost the")):
        if head.killed:
            await asyncio.gather(head.restart(), store.restart())
        await fill((await cluster.streams(store.host))[0], 2)
        await cluster.disconnect()
        head.process.send_signal(ending)
        await head.ended()
        await support.eventually(lambda words=words: words in store.log.read_text())
        store.process.send_signal(signal.SIGTERM)
        assert await store.ended() == status
    assert "without handing over up to 2 units" in store.log.read_text()
