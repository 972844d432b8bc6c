"""More than one node's memory holds: overflow, spill, and checkpoints that move between clusters."""

import asyncio
import threading

import pytest
import torch

import streamq
from streamq.client.write.hbm_pool import HbmPool
from streamq.net.bulk import OpenGrant
from tests import support
from tests.cluster.rig import KiB, MiB, checked
from tests.paths.helpers import batch_or_none, times_out_with
from tests.support import drain, fill, payload
from tests.tiers.helpers import check_rows, consume_groups, damage_row, put_rows, put_scattered


async def test_a_full_node_overflows_and_puts_wait_only_when_all_are_full(cluster):
    await cluster.start(memory="8MiB")
    head, a, b, bare = cluster.hosts
    for host in (a, head, bare):
        writer, reader = await cluster.streams(host, b, tasks=["default"])
        keys, moved = [], await cluster.counter("overflowed_bytes")
        for key in (f"k{i}" for i in range(32)):
            await writer.put(key, {"x": payload(key, MiB // 2)}, timeout=30)
            keys.append(key)
        assert await cluster.counter("overflowed_bytes") - moved >= 8 * MiB
        if host is a:
            with pytest.raises(streamq.Timeout, match="is full"):
                for key in (f"more{i}" for i in range(32)):
                    await writer.put(key, {"x": payload(key, MiB // 2)}, timeout=0.5)
                    keys.append(key)
        draining = asyncio.ensure_future(drain(reader))
        keys += await fill(writer, 8, MiB // 2, "late")
        await writer.finish()
        assert await draining == keys
        await cluster.until_empty()


async def test_a_restore_makes_its_replicas_before_it_returns_also_on_small_nodes(cluster, tmp_path):
    await cluster.start(memory="2MiB", spill_dir=True)
    (writer,) = await cluster.streams(cluster.hosts[1], keep=True, replicas=2)
    await fill(writer, 64, 64 * KiB)
    sq = await cluster.connect(cluster.hosts[0])
    await sq.checkpoint(tmp_path / "saved")
    await sq.restore(tmp_path / "saved")
    assert await cluster.counter("units_short_of_replicas") == 0


async def test_replicas_flow_through_nodes_that_are_full(cluster):
    await cluster.start(memory="4MiB")
    *writers, reader = await cluster.streams(*cluster.hosts, tasks=["default"], replicas=2)
    filling = asyncio.gather(*(fill(writer, 32, 256 * KiB, f"{i}-") for i, writer in enumerate(writers)))

    async def some_wait():
        return any(node["memory"]["waiting_writes"] for node in (await cluster.counter("nodes")).values())

    await support.eventually(some_wait)
    draining = asyncio.ensure_future(drain(reader))
    keys = [key for some in await filling for key in some]
    await reader.finish()
    assert sorted(await draining) == sorted(keys)
    await cluster.until_empty()


@pytest.mark.parametrize("promise", ["replicas", "durable"])
async def test_a_put_waits_for_room_for_its_copy_until_its_timeout(cluster, promise):
    """The writer's own node has room, but no data_dir. The catalog's node is full, and has nowhere to overflow to."""
    head, store = await cluster.start(1, memory="16MiB", catalog={"memory": "4MiB", "data_dir": True})
    options = {"replicas": 2} if promise == "replicas" else {"durable": True}
    (hog,), (writer,) = await cluster.streams(head.host, keep=True), await cluster.streams(store.host, **options)
    pinning = await hog.get(hogged := await fill(hog, 3, MiB), copy=False)
    patient = asyncio.ensure_future(writer.put("patient", {"x": payload("patient", MiB)}))
    with pytest.raises(streamq.Timeout, match=f"'hasty'.*node '{head.name}' has no room"):
        await writer.put("hasty", {"x": payload("hasty", MiB)}, timeout=0.1)
    with pytest.raises(streamq.Timeout, match=f"'in place'.*node '{head.name}' has no room"):
        async with writer.reserve("in place", {"x": ((MiB,), torch.uint8)}, timeout=0.1):
            pass
    with pytest.raises(streamq.CapacityError, match="more than its whole memory"):
        await fill(writer, 1, 5 * MiB)
    assert not patient.done()
    del pinning
    await hog.delete(hogged)
    await patient
    await writer.finish()
    assert await drain(writer) == ["patient"]
    await cluster.until_empty()


async def test_a_put_that_waits_on_a_stuck_readers_pins_names_the_reader(cluster, monkeypatch):
    (head,), bare, pull = await cluster.start(0, memory="4MiB"), cluster.hosts[3], OpenGrant.pull
    writer, reader = await cluster.streams(head.host, bare, keep=True)
    keys, stuck, freed = await fill(writer, 3, MiB), threading.Event(), threading.Event()
    monkeypatch.setattr(OpenGrant, "pull", lambda *args: (stuck.set(), freed.wait(), pull(*args)))
    reading = asyncio.ensure_future(reader.get(keys))
    cause, late = f"is pinned by a reader at tcp://{bare.ip}:", {"x": payload("late", MiB)}
    try:
        await support.eventually(stuck.is_set)
        await writer.delete(keys)
        await support.eventually(lambda: times_out_with(writer.put("late", late, timeout=0.1), cause))
    finally:
        freed.set()
    assert checked(await reading) == keys
    await cluster.until_empty()


@pytest.mark.parametrize("runtime", ["cuda"], indirect=True)
@pytest.mark.parametrize("host", [0, 1], ids=["catalog", "store"])
async def test_a_hung_card_holds_up_only_its_own_samples_and_is_named(runtime, cluster, monkeypatch, host):
    node, copy_out = (await cluster.start(host, data_dir=True))[host], HbmPool._copy_out
    hung, other = await cluster.streams(node.host, node.host, connect={"hbm": "1MiB"}, keep=True, durable=True)
    (plain,), freed = await cluster.streams(node.host, connect={"hbm": "1MiB"}), threading.Event()
    (far,) = await cluster.streams(cluster.hosts[3], name=plain.name, keep=True)
    await plain.put("k", {"x": payload("k").to("cuda:0")})
    monkeypatch.setattr(HbmPool, "_copy_out", lambda *args: (freed.wait(), copy_out(*args))[1])
    putting = asyncio.ensure_future(hung.put("hung", {"x": payload("hung").to("cuda:0")}))
    try:
        await support.eventually(lambda: cluster.counter("nodes", node.name, "hbm", "stalled"))
        await fill(other, 1)
        assert not putting.done()
        async with plain.consume(["x"], timeout=0.1) as batches, far.consume(["x"], task="far", timeout=0.1) as afar:
            await support.eventually(lambda: times_out_with(anext(batches), f"on node '{node.name}', the producer"))
            with pytest.raises(streamq.Timeout, match="still landing"):
                await anext(afar)
            freed.set()
            assert checked(await support.eventually(lambda: batch_or_none(batches))) == ["k"]
            assert checked(await support.eventually(lambda: batch_or_none(afar))) == ["k"]
    finally:
        freed.set()
    await putting
    assert checked(await other.get(["hung"])) == ["hung"]


async def test_a_batch_that_no_node_has_room_for_fails_the_put(cluster):
    await cluster.start(1, memory="2MiB")
    writer, reader = await cluster.streams(*cluster.hosts[1::-1])
    async with reader.consume(["x"], batch_size=64) as batches:
        waiting = asyncio.ensure_future(anext(batches))
        with pytest.raises(streamq.CapacityError, match="can never get its batch"):
            await fill(writer, 64, 256 * KiB)
        await writer.finish()
        assert len(checked(await waiting)) > 8


async def test_replica_ranks_fetch_their_own_samples_if_their_node_has_no_room(cluster):
    head, store = await cluster.start(1, memory="2MiB", catalog={"memory": "32MiB"})
    writer, *ranks = await cluster.streams(head.host, store.host, store.host, tasks=["default"])
    keys = await fill(writer, 8, MiB)
    await writer.finish()
    options = {"batch_size": 4, "rank": 0, "world_size": 1, "replica_size": 2}
    assert await asyncio.gather(*(drain(rank, replica_rank=i, **options) for i, rank in enumerate(ranks))) == [keys] * 2
    await cluster.until_empty()


async def test_a_store_spills_and_prefetches_for_a_reader_on_another_host(cluster):
    _, store = await cluster.start(1, memory="8MiB", spill_dir=True)
    writer, reader = await cluster.streams(store.host, cluster.hosts[3], keep=True)
    crowd, keys = await fill(writer, 8, MiB, "crowd"), await fill(writer, 48, 256 * KiB)
    await writer.delete(crowd)
    assert await cluster.counter("nodes", store.name, "spill", "read_bytes") == 0
    async with reader.consume(["x"], batch_size=64, timeout=30) as batches:
        await support.eventually(lambda: cluster.counter("nodes", store.name, "spill", "read_bytes"))
        assert await cluster.counter("nodes", store.name, "bulk", "sent_bytes") == 0  # no batch is ready yet
        await writer.finish()
        assert checked(await anext(batches)) == keys  # more than the store's memory
    await writer.delete(keys)
    assert await cluster.counter("overflowed_bytes") == 0
    await cluster.until("nodes", store.name, "spill", "used_bytes", equals=0)


@pytest.mark.parametrize("host", [1, 3], ids=["beside-it", "elsewhere"])
async def test_a_damaged_spill_file_on_a_store_loses_its_samples_only(cluster, host):
    _, store = await cluster.start(1, memory="4MiB", spill_dir=True)
    writer, reader = await cluster.streams(store.host, cluster.hosts[host], tasks=["default"])
    keys = await fill(writer, 64, 256 * KiB)
    await writer.finish()
    for segment in sorted(store.options["spill_dir"].rglob("*.seg"), key=lambda path: path.stat().st_mtime)[:12]:
        segment.write_bytes(bytes(segment.stat().st_size))
    seen = await drain(reader, on_lost="skip")
    assert 0 < len(keys) - len(seen) == (await cluster.task(reader, "dropped"))["lost"] <= 48


async def test_a_checkpoint_is_restored_on_fewer_nodes_and_on_more(cluster, tmp_path):
    nodes = await cluster.start(memory="8MiB", spill_dir=True)
    streams = await cluster.streams(*cluster.hosts[:3], name="s", tasks=["default"])
    keys = [key for i, stream in enumerate(streams) for key in await fill(stream, (4, 24, 4)[i], MiB // 2, f"{i}-")]
    await streams[1].put_many(many := list("abcdef"), {"x": [payload(key) for key in many]})
    await streams[2].delete(many[::2])
    await streams[0].finish()
    async with streams[2].consume(["x"], batch_size=2) as batches:
        assert checked(await anext(batches)) == keys[:2]
    await (await cluster.connect(cluster.hosts[3])).checkpoint(tmp_path / "saved")
    for stores, memory in ((0, "32MiB"), (3, "6MiB")):
        await cluster.disconnect()
        for node in nodes:
            node.kill()
        nodes = await cluster.start(stores, memory=memory)
        sq = await cluster.connect(cluster.hosts[2])
        await sq.restore(tmp_path / "saved")
        assert await drain(await sq.stream("s")) == keys[2:] + many[1::2]
        await cluster.until_empty()


async def test_a_checkpoint_that_fits_nowhere_leaves_nothing_on_the_stores(cluster, start, tmp_path):
    single = await start()
    await fill(await single.stream("s"), 32, MiB // 2)
    await single.checkpoint(tmp_path / "saved")
    await cluster.start(1, memory="4MiB")
    with pytest.raises(streamq.CapacityError, match="no other node has room"):
        await (await cluster.connect(cluster.hosts[1])).restore(tmp_path / "saved")
    await cluster.until_empty()


async def test_a_full_store_waits_while_any_node_is_read_and_then_gives_up(cluster, caplog):
    head, store = await cluster.start(1, memory="4MiB", full_timeout=3)
    reader, writer = await cluster.streams(head.host, store.host, keep=True)
    on_head = await fill(reader, 3, MiB, "head")
    await fill(writer, 3, MiB, "store")
    put = asyncio.ensure_future(writer.put("more", {"x": payload("more", MiB)}))

    async def has_waited_long():
        await reader.get(on_head[:1])
        return put.done() or (await cluster.counter("nodes"))[store.name]["memory"]["room_wait_s"] > 5

    await support.eventually(has_waited_long)
    assert not put.done()
    with pytest.raises(streamq.CapacityError, match=r"keeps 6 samples.*full_timeout=3 s: raise memory="):
        await put
    assert caplog.text.count("puts are waiting") == 1


async def test_a_put_gives_up_when_the_node_for_its_replica_stays_full(cluster, caplog):
    head, store = await cluster.start(1, memory="16MiB", catalog={"memory": "4MiB", "full_timeout": 2})
    (hog,), (writer,) = await cluster.streams(head.host, keep=True), await cluster.streams(store.host, replicas=2)
    pinning = await hog.get(await fill(hog, 3, MiB), copy=False)
    with pytest.raises(streamq.CapacityError, match=r"second replica.*full_timeout=2 s"):
        await writer.put("k", {"x": payload("k", MiB)})
    assert caplog.text.count("puts are waiting") == 1 and f"node '{head.name}' has no room" in caplog.text
    del pinning


async def test_other_nodes_read_only_their_rows_of_spilled_units_and_lose_only_the_damaged(cluster, tmp_path):
    await cluster.start(stores=1, memory="2MiB", spill_dir=True)
    head, store, _, bare = cluster.hosts

    async def read_bytes():
        return sum(node["spill"]["read_bytes"] for node in (await cluster.counter("nodes")).values())

    writer, reader = await cluster.streams(store, bare)
    keys, nbytes = await put_scattered(writer, 20 * MiB)
    assert sorted(await consume_groups(reader)) == sorted(keys)
    await cluster.until_empty()
    assert 0.7 * nbytes < await read_bytes() < 1.5 * nbytes

    for replicas in (1, 2):
        writer, *readers = await cluster.streams(store, store, head, bare, keep=True, replicas=replicas)
        keys = [f"{replicas}-{i}" for i in range(256)]
        for first in range(0, 256, 8):
            await put_rows(writer, keys[first : first + 8], 16 * KiB)
        for reader, some in zip(readers, (keys[:80], keys[80:160], keys[160:]), strict=True):
            hit = [key for key in some[3::16] if damage_row(tmp_path, payload(key, 16 * KiB))]
            lost = []
            for first in range(0, len(some), 4):
                try:
                    await check_rows(reader, some[first : first + 4])
                except streamq.SampleLost as error:
                    lost += error.keys
                    await check_rows(reader, [key for key in some[first : first + 4] if key not in lost])
            assert set(lost) <= set(hit if replicas == 1 else ()), replicas
            assert lost or replicas == 2 or some[-1] == keys[-1]


async def test_a_stores_puts_wait_while_the_catalogs_heap_is_full(cluster):
    await cluster.start(stores=1, catalog={"heap_limit": "256KiB"})
    [stream], keys, why = await cluster.streams(cluster.hosts[1]), [], ""
    while "heap_limit" not in why:
        keys.append(str(len(keys)))
        assert len(keys) < 5000
        try:
            await stream.put(keys[-1], {"x": 1}, tags={"note": "x" * 60_000}, timeout=0.5)
        except streamq.Timeout as error:
            why = str(error)
        await asyncio.sleep(0.005)
    await stream.delete(keys)
    await stream.put("later", {"x": 1}, timeout=30)
