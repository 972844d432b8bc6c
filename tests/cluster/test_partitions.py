"""Packets are dropped by nftables, and then flow again."""

import asyncio
import ctypes
import signal

import pytest

import streamq
from tests import support
from tests.cluster.rig import BRIEF_S, BULK_PORT, PORT, KiB, MiB, checked, consume_all
from tests.support import drain, fill, payload


async def test_reads_wait_for_a_store_that_is_cut_off_and_it_returns_with_its_samples(cluster):
    _, a, b = await cluster.start(node_timeout=BRIEF_S / 2, rejoin_timeout=120)
    patient, other = await cluster.streams(a.host, b.host, name="s", tasks=["default"])
    hasty, bare = await cluster.streams(a.host, cluster.hosts[3], name="s", connect={"engine_timeout": 3})
    keys = await fill(patient, 4, prefix="away") + await fill(other, 4, prefix="here")
    a.host.cut()
    cluster.hosts[3].cut()
    putting, reading = asyncio.ensure_future(fill(patient, 1, prefix="during")), other.get(keys)
    outcomes = await asyncio.gather(fill(hasty, 1), fill(bare, 1), return_exceptions=True)
    assert all(isinstance(outcome, streamq.EngineUnavailable) for outcome in outcomes), outcomes
    await cluster.until("absent_nodes", equals=[a.name])
    assert not reading.done()
    a.host.heal()
    assert checked(await reading) == keys
    keys += await putting
    await other.finish()
    assert await consume_all(patient) == (keys, [])
    assert await cluster.counter("lost_nodes") == 0
    await cluster.until_empty()


async def test_a_consumer_keeps_its_batch_while_it_holds_its_gil_but_not_once_it_or_its_store_is_silent(cluster):
    head, store = await cluster.start(1, node_timeout=BRIEF_S - 1)
    *streams, other = await cluster.streams(store.host, bare := cluster.hosts[3], head.host, tasks=["default"])
    keys = await fill(other, 16)
    await other.finish()
    options = {"batch_size": 2, "ack": "manual", "timeout": 30}
    async with streams[0].consume(["x"], **options) as near, streams[1].consume(["x"], **options) as far:
        used = [await anext(near), await anext(far)]
        ctypes.PyDLL(None).sleep(BRIEF_S)
        for batch in used:
            await batch.ack()
        held = [await anext(near), await anext(far)]
        store.process.send_signal(signal.SIGSTOP)
        bare.cut()
        assert sorted([*await drain(other), *used[0].keys, *used[1].keys]) == sorted(keys)
        store.process.send_signal(signal.SIGCONT)
        bare.heal()
        for batch, batches in zip(held, (near, far), strict=True):
            with pytest.raises(streamq.LeaseExpired):
                await batch.ack()
            assert [batch async for batch in batches] == []
    assert await cluster.task(other, "acked") == 16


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


async def test_a_replica_is_read_when_the_catalogs_own_copy_is_out_of_reach(cluster):
    head, store = await cluster.start(1)
    writer, reader = await cluster.streams(store.host, bare := cluster.hosts[3], keep=True, replicas=2)
    keys = await fill(writer, 2)
    for node in (store, head, store):
        bare.heal()
        bare.filter(("output", f"ip daddr {node.host.ip} tcp dport != {PORT} reject with tcp reset"))
        assert checked(await reader.get(keys)) == keys


async def test_payload_that_cannot_get_through_gives_a_path_error_and_loses_nothing(cluster):
    """The three cases run at once, as each waits for timeouts."""
    head, a, b = await cluster.start(node_timeout=BRIEF_S / 2, rejoin_timeout=120)
    bare = cluster.hosts[3]
    single, twice = [(await cluster.streams(a.host, tasks=["default"], replicas=n))[0] for n in (1, 2)]
    reader, twice_reader = [
        (await cluster.streams(b.host, name=stream.name, connect={"paths": ["tcp"]}))[0] for stream in (single, twice)
    ]
    writer, remote = await cluster.streams(a.host, bare, keep=True)
    keys, large = await fill(single, 4), await fill(writer, 1, 8 * MiB)
    await fill(twice, 4)

    async def a_live_node_is_out_of_reach():
        b.host.cut(a.host)
        async with reader.consume(["x"], batch_size=4, timeout=30) as batches:
            calls = anext(batches), reader.get(keys), twice_reader.get(keys)
            *errors, batch = await asyncio.gather(*calls, return_exceptions=True)
            assert all(isinstance(error, streamq.PathError) and a.name in str(error) for error in errors), errors
            assert checked(batch) == keys
            b.host.heal()
            assert checked(await anext(batches)) == keys
        assert await cluster.task(reader, "dropped") == {}
        await twice.delete(keys)

    async def a_read_is_cut_in_the_middle():
        for verdict in ("reject with tcp reset", "drop"):
            bare.filter(("input", f"ip saddr {a.host.ip} meta l4proto tcp quota over 1 mbytes {verdict}"))
            with pytest.raises(streamq.PathError, match=a.name):
                await remote.get(large)
            if verdict != "drop":
                bare.heal()
                assert checked(await remote.get(large)) == large
        await writer.delete(large)

    async def a_push_is_cut_in_the_middle():
        head.host.filter(("input", f"ip saddr {bare.ip} tcp dport {BULK_PORT} quota over 1 mbytes drop"))
        with pytest.raises(streamq.PathError):
            await fill(remote, 1, 8 * MiB, "pushed")
        head.host.heal()
        with pytest.raises(streamq.SampleNotFound):
            await remote.get(["pushed0"])
        assert checked(await remote.get(await fill(remote, 1, 8 * MiB, "pushed"))) == ["pushed0"]
        await remote.delete(["pushed0"])

    await asyncio.gather(a_live_node_is_out_of_reach(), a_read_is_cut_in_the_middle(), a_push_is_cut_in_the_middle())
    await cluster.until_empty()  # though the holder never hears from the reader that was cut off
    assert await cluster.counter("lost_nodes") == 0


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
    await cluster.until("absent_nodes", equals=[store.name])
    assert checked(await reader.get(["k"])) == ["k"]
    assert (await cluster.stats())["streams"]["s"]["units_written"] == 1
