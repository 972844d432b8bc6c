"""Packets are dropped by nftables, and then flow again."""

import asyncio
import ctypes
import signal

import pytest

import streamq
from tests import support
from tests.cluster.rig import BRIEF_S, BULK_PORT, PORT, KiB, MiB, checked, consume_all
from tests.support import drain, fill, payload


async def test_a_store_that_is_cut_off_is_lost_and_returns_empty(cluster):
    _, a, b = await cluster.start(node_timeout=BRIEF_S)
    patient, other = await cluster.streams(a.host, b.host, name="s", tasks=["default"])
    hasty, bare = await cluster.streams(a.host, cluster.hosts[3], name="s", connect={"engine_timeout": 3})
    gone, kept = await fill(patient, 4, prefix="gone"), await fill(other, 4, prefix="kept")
    a.host.cut()
    cluster.hosts[3].cut()
    putting = asyncio.ensure_future(fill(patient, 1, prefix="during"))
    outcomes = await asyncio.gather(fill(hasty, 1), fill(bare, 1), other.get(gone), return_exceptions=True)
    assert list(map(type, outcomes)) == [streamq.EngineUnavailable, streamq.EngineUnavailable, streamq.SampleLost]
    a.host.heal()
    kept += await putting
    with pytest.raises(streamq.SampleLost):  # though the node that had them is back, and this reader is on it
        await patient.get(gone)
    await other.finish()
    assert await consume_all(patient) == (kept, gone)
    await cluster.until_empty()


async def test_a_frozen_store_is_fenced_and_its_consumers_batch_goes_to_another(cluster):
    head, store = await cluster.start(1, node_timeout=BRIEF_S)
    stale, other = await cluster.streams(store.host, head.host, tasks=["default"])
    keys = await fill(other, 4)
    await other.finish()
    async with stale.consume(["x"], batch_size=4, ack="manual", timeout=30) as batches:
        batch = await anext(batches)
        store.process.send_signal(signal.SIGSTOP)
        assert await drain(other) == keys
        store.process.send_signal(signal.SIGCONT)
        with pytest.raises(streamq.LeaseExpired):
            await batch.ack()
        assert [batch async for batch in batches] == []
    assert await cluster.task(other, "acked") == 4


async def test_a_consumer_that_holds_its_gil_is_alive_and_one_that_is_cut_off_is_not(cluster):
    (head,) = await cluster.start(0, node_timeout=BRIEF_S / 2)
    remote, other = await cluster.streams(bare := cluster.hosts[3], head.host, tasks=["default"])
    keys = await fill(other, 8)
    await other.finish()
    async with remote.consume(["x"], batch_size=4, ack="manual", timeout=30) as batches:
        batch = await anext(batches)
        ctypes.PyDLL(None).sleep(BRIEF_S)
        await batch.ack()
        batch = await anext(batches)
        bare.cut()
        assert await drain(other) == keys[4:]
        bare.heal()
        with pytest.raises(streamq.LeaseExpired):
            await batch.ack()
        assert [batch async for batch in batches] == []
    assert await cluster.task(other, "acked") == 8


async def test_a_frozen_catalog_gives_an_error_and_its_cluster_forms_again(cluster):
    head, store = await cluster.start(1, node_timeout=BRIEF_S)
    hasty = await cluster.streams(store.host, cluster.hosts[3], name="s", keep=True, connect={"engine_timeout": 3})
    (patient,) = await cluster.streams(store.host, name="s")
    keys = await fill(hasty[1], 2)
    support.freeze(head.process.pid)
    outcomes = await asyncio.gather(*(stream.get(keys) for stream in hasty), return_exceptions=True)
    assert list(map(type, outcomes)) == [streamq.EngineUnavailable] * 2
    await support.eventually(lambda: "lost the catalog" in store.log.read_text())
    head.process.send_signal(signal.SIGCONT)
    keys += await fill(patient, 1, prefix="after")
    assert checked(await patient.get(keys)) == keys


async def test_a_replica_goes_to_a_node_that_can_reach_the_writers(cluster):
    head, a, b = await cluster.start(catalog={"memory": "16MiB"})  # so the other store is the first choice
    writer, reader = await cluster.streams(a.host, head.host, keep=True, replicas=2)
    a.host.filter(("input", f"ip saddr {b.host.ip} meta l4proto tcp reject with tcp reset"))
    keys = await fill(writer, 2)
    a.host.filter(("input", f"ip saddr {head.host.ip} tcp sport != {PORT} reject with tcp reset"))
    with pytest.raises(streamq.PathError, match="a second replica cannot be made"):
        await fill(writer, 1, prefix="single")
    a.kill()
    assert checked(await reader.get(keys)) == keys == list((await reader.list_tags()).tags)


async def test_a_reader_that_cannot_reach_a_live_node_takes_a_replica_or_gets_a_path_error(cluster):
    _, a, _ = await cluster.start(node_timeout=BRIEF_S / 2)
    single, reader = await cluster.streams(a.host, bare := cluster.hosts[3], tasks=["default"])
    twice, twice_reader = await cluster.streams(a.host, bare, tasks=["default"], replicas=2)
    keys = await fill(single, 4)
    await fill(twice, 4)
    bare.cut(a.host)
    async with reader.consume(["x"], batch_size=4, timeout=30) as batches:
        calls = anext(batches), reader.get(keys), twice_reader.get(keys)
        *errors, batch = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(error, streamq.PathError) and a.name in str(error) for error in errors), errors
        assert checked(batch) == keys
        bare.heal()
        assert checked(await anext(batches)) == keys
    assert await cluster.task(reader, "dropped") == {} and await cluster.counter("lost_nodes") == 0


async def test_a_replica_is_read_when_the_catalogs_own_copy_is_out_of_reach(cluster):
    head, store = await cluster.start(1)
    writer, reader = await cluster.streams(store.host, bare := cluster.hosts[3], keep=True, replicas=2)
    keys = await fill(writer, 2)
    for node in (store, head, store):
        bare.heal()
        bare.filter(("output", f"ip daddr {node.host.ip} tcp dport != {PORT} reject with tcp reset"))
        assert checked(await reader.get(keys)) == keys


async def test_a_read_that_is_cut_in_the_middle_gives_the_bytes_or_an_error(cluster):
    _, store = await cluster.start(1, node_timeout=BRIEF_S / 2)
    writer, reader = await cluster.streams(store.host, bare := cluster.hosts[3], keep=True)
    keys = await fill(writer, 1, 24 * MiB)
    for verdict in ("reject with tcp reset", "drop"):
        bare.filter(("input", f"ip saddr {store.host.ip} meta l4proto tcp quota over 2 mbytes {verdict}"))
        with pytest.raises(streamq.PathError, match=store.name):
            await reader.get(keys)
        if verdict != "drop":
            bare.heal()
            assert checked(await reader.get(keys)) == keys
    await writer.delete(keys)
    await cluster.until_empty()  # though the holder never hears from that reader again


async def test_a_push_that_is_cut_in_the_middle_is_not_applied(cluster):
    (head,) = await cluster.start(0, node_timeout=BRIEF_S / 2)
    (writer,) = await cluster.streams(cluster.hosts[3], keep=True)
    head.host.filter(("input", f"tcp dport {BULK_PORT} quota over 2 mbytes drop"))
    with pytest.raises(streamq.PathError):
        await writer.put("k", {"x": payload("k", 16 * MiB)})
    head.host.heal()
    with pytest.raises(streamq.SampleNotFound):
        await writer.get(["k"])
    await cluster.until_empty()
    assert checked(await writer.get(await fill(writer, 1, 16 * MiB))) == ["k0"]


def control_socket(store):
    """Its port, and how many of the bytes that it has sent are unacknowledged."""
    _, _, unacknowledged, address, *_ = store.host.tool("ss", "-tnH", "dport", "=", str(PORT)).split()
    return address.rpartition(":")[2], int(unacknowledged)


async def test_a_put_whose_answer_is_lost_is_applied_once(cluster):
    head, store = await cluster.start(1, data_dir=True)
    writer, reader = await cluster.streams(store.host, head.host, name="s", keep=True, durable=True)

    async def written():
        return (await cluster.stats())["streams"]["s"]["units_written"]

    head.host.filter(("output", f"tcp dport {control_socket(store)[0]} meta length > 64 drop"))  # all but bare ACKs
    putting = asyncio.ensure_future(writer.put("k", {}, tags={"by": "first"}))
    await support.until_equal(written, 1)
    await reader.put("k", {}, tags={"by": "second"})
    assert not putting.done()
    await store.restart()
    await putting
    assert await written() == 2 and (await reader.list_tags()).tags == {"k": {"by": "second"}}


async def test_a_store_that_returns_before_it_is_missed_replaces_its_old_self(cluster):
    head, store = await cluster.start(1, data_dir=True)
    durable, reader = await cluster.streams(store.host, head.host, keep=True, durable=True)
    keys = await fill(durable, 4, 64 * KiB)
    store.host.cut(port=control_socket(store)[0])  # as after a loss of power, nothing says that it is closed
    await store.restart()
    assert list(await cluster.counter("nodes")) == [head.name, store.name]
    assert checked(await reader.get(keys)) == keys


async def test_a_commit_that_arrives_after_its_writer_has_moved_on_is_refused(cluster):
    head, store = await cluster.start(1)
    writer, reader = await cluster.streams(store.host, head.host, name="s", keep=True)
    head.host.cut(port=control_socket(store)[0])
    putting = asyncio.ensure_future(writer.put("k", {"x": payload("k")}, tags={"long": "a" * 60_000}))
    await support.eventually(lambda: control_socket(store)[1] > 60_000)
    await store.restart()  # the kernel goes on trying to deliver what the dead process sent
    await putting
    head.host.heal()
    await cluster.until("lost_nodes", equals=1)
    assert checked(await reader.get(["k"])) == ["k"]
    assert (await cluster.stats())["streams"]["s"]["units_written"] == 1
