"""Nodes are killed, and some come back."""

import asyncio

import pytest
import torch

import streamq
from streamq.inner import linking
from streamq.inner.jobs import PUBLIC
from streamq.inner.tables import Tables
from tests import support
from tests.cluster.rig import TOKEN, KiB, checked, consume_all
from tests.support import drain, fill
from tests.tiers.helpers import files_in, flip_byte


async def test_a_lost_nodes_samples_are_named_and_counted_and_the_rest_flow_on(cluster, caplog):
    _, a, b = await cluster.start(rejoin_timeout=0.5)
    doomed, safe, reader = await cluster.streams(a.host, b.host, cluster.hosts[3], tasks=["default"])
    gone, kept = await fill(doomed, 6, 256 * KiB, "gone"), await fill(safe, 6, 256 * KiB, "kept")
    await doomed.put(kept[0], {"unread": 1})
    await (sq := await cluster.connect(b.host)).checkpoint(saved := cluster.directory / "saved")
    async with doomed.consume(["x"], batch_size=8) as batches:  # its leases go with it
        assert checked(await anext(batches)) == gone + kept[:2]
        a.kill()
        with pytest.raises(streamq.SampleLost, match="node that was lost") as caught:
            await reader.get(["gone1", "kept1"])
        assert list(caught.value.keys) == ["gone1"]
        await sq.checkpoint(saved)
        await sq.checkpoint(saved)
        (whole,) = saved.glob("set-aside-*")
        assert f"lacks 7 samples of stream {safe.name!r}" in caplog.text and str(whole) in caplog.text
        kept += await fill(safe, 2, prefix="late")
        await safe.finish()
        assert await consume_all(reader) == (kept, gone)
    assert await cluster.task(reader, "dropped") == {"lost": 6}
    stats = await cluster.counter()
    assert (stats["lost_nodes"], stats["lost_units"]) == (1, 7) and a.name in stats["last_lost"][0]
    await cluster.until_empty()
    await sq.restore(whole)
    assert checked(await reader.get(gone, ["x"])) == gone


async def test_a_killed_stores_samples_make_one_error_and_their_groups_another(cluster, caplog):
    head, store = await cluster.start(1, rejoin_timeout=0)
    far, near = await cluster.streams(store.host, head.host, tasks=["alone", "grouped"])
    for stream, name, groups in (far, "gone", range(40)), (near, "kept", range(41)), (near, "mate", [40]):
        keys = [f"{name}{group}" for group in groups]
        await stream.put_many(keys, {"x": list(map(support.payload, keys))}, tags=[{"g": group} for group in groups])
    await far.put("kept40", {"unread": 1})
    await near.finish()
    store.kill()
    assert sum([len(batch) async for batch in near.scan(["x"])]) == 42 and caplog.text.count("leaves out") == 1
    for task, options, lost in ("alone", {}, [40]), ("grouped", {"group_by": "g", "group_size": 2}, [40, 40]):
        async with near.consume(["x"], task=task, batch_size=2, prefetch=0, timeout=30, **options) as batches:
            for count in lost:
                with pytest.raises(streamq.SampleLost) as caught:
                    await anext(batches)
                assert len(caught.value.keys) == count
            assert [key async for batch in batches for key in checked(batch)][-2:] == ["kept40", "mate40"]
    await cluster.until_empty()


async def test_a_client_outlives_its_stores_restart_or_gets_an_error(cluster):
    _, store = await cluster.start(1)
    (patient,) = await cluster.streams(store.host, name="s", tasks=["default"])
    (hasty,) = await cluster.streams(store.host, name="s", connect={"engine_timeout": 2})
    async with patient.consume(["x"], batch_size=2, timeout=30) as batches:
        store.kill()
        putting = asyncio.ensure_future(fill(patient, 2))
        with pytest.raises(streamq.EngineUnavailable, match="not back within engine_timeout"):
            await fill(hasty, 1, prefix="never")
        await store.restart()
        assert checked(await anext(batches)) == await putting


@pytest.mark.parametrize("writer", [1, 3], ids=["store", "bare"])
async def test_replicas_survive_the_loss_of_one_store_after_another(cluster, writer):
    _, *stores = await cluster.start(catalog={"memory": "32MiB"}, rejoin_timeout=0)
    writing, reader = await cluster.streams(cluster.hosts[writer], cluster.hosts[3], replicas=2, keep=True)
    keys = await fill(writing, 8, 256 * KiB)
    await writing.finish()

    for lost, store in enumerate(stores, 1):
        await cluster.until("units_short_of_replicas", equals=0)
        store.kill()
        assert await drain(reader, task=store.name) == keys
        await cluster.until("lost_nodes", equals=lost)
    assert await cluster.counter("units_short_of_replicas") == 8
    await reader.delete(keys[:2])
    assert await cluster.counter("units_short_of_replicas") == 6
    await stores[0].restart()
    await cluster.until("units_short_of_replicas", equals=0)
    assert await cluster.counter("lost_units") == 0


async def test_durable_samples_outlive_a_store_the_catalog_and_then_all(cluster):
    head, a, b = await cluster.start(data_dir=True)
    await b.restart(data_dir=None)  # its samples are kept by the catalog
    *writers, reader = await cluster.streams(*cluster.hosts, tasks=["default"], durable=True)
    keys, seen = [], []
    async with reader.consume(["x"], batch_size=3, ack="manual", timeout=30) as batches:
        for turn, victims in enumerate([[a], [b], [head], [head, a, b]]):
            for index, writer in enumerate(writers):
                keys += await fill(writer, 2, 64 * KiB, f"{turn}-{index}-")
            seen += checked(batch := await anext(batches))
            await batch.ack()
            for node in victims:
                node.kill()
            await asyncio.gather(*(node.restart() for node in victims))
        await reader.finish()
        async for batch in batches:
            seen += checked(batch)
            await batch.ack()
    assert seen == keys
    await support.eventually(lambda: not list(a.options["data_dir"].glob("*.seg")))


async def test_after_the_catalog_restarts_other_streams_give_a_clear_error(cluster):
    head, store = await cluster.start(1, catalog={"data_dir": True})
    clients = [await cluster.connect(host) for host in (store.host, cluster.hosts[3])]
    streams = [await sq.stream("s", keep=True) for sq in clients]
    await fill(streams[0], 2)
    async with streams[0].consume(["x"], batch_size=4, timeout=30) as batches:
        await head.restart()
        with pytest.raises(streamq.EngineUnavailable, match="not durable"):
            await anext(batches)
    for stream in streams:
        with pytest.raises(streamq.EngineUnavailable, match="restarted, and stream 's' was not durable"):
            await fill(stream, 1)
    assert checked(await (await clients[1].stream("s")).get(await fill(await clients[0].stream("s"), 1))) == ["k0"]
    with open(f"/proc/{store.process.pid}/maps") as maps:
        assert len({line.split()[4] for line in maps if "memfd:" in line}) == 1, "the old arena is still mapped"


async def test_durable_samples_are_lost_if_their_store_stays_away(cluster):
    _, store = await cluster.start(1, data_dir=True, rejoin_timeout=0.5)
    away, here = await cluster.streams(store.host, cluster.hosts[0], tasks=["default"], durable=True)
    keys = await fill(away, 4)
    store.kill()
    with pytest.raises(streamq.SampleLost):
        await here.get(keys[:1])
    assert await cluster.counter("awaited_units") == 0
    await store.restart()
    assert checked(await here.get(keys)) == keys


async def test_a_store_may_come_back_after_its_reader_and_the_rest_of_that_read_have_gone(cluster):
    head, a, b = await cluster.start(data_dir=True)
    at_a, at_b, here = await cluster.streams(a.host, b.host, head.host, keep=True, durable=True)
    kept, gone = await fill(at_a, 1, prefix="kept"), await fill(at_b, 1, prefix="gone")
    a.kill()
    await cluster.until("awaited_units", equals=1)
    async with cluster.on(head.host, streamq.connect(cluster.address, token=TOKEN)) as sq:
        reading = (await sq.stream(here.name)).get(kept + gone)
        await sq.stats()  # which is answered after the engine has heard of the read
        reading.cancel()
    await here.delete(gone)
    await cluster.until("nodes", b.name, "memory", "used_bytes", equals=0)
    b.kill()
    await cluster.until("absent_nodes", equals=[a.name, b.name])
    await a.restart()
    assert checked(await here.get(kept)) == kept


async def test_durable_samples_follow_an_overflow_and_a_replica(cluster):
    head, a, b = await cluster.start(memory="4MiB", data_dir=True, catalog={"memory": "2MiB"})
    plain, reader = await cluster.streams(a.host, cluster.hosts[3], tasks=["default"], durable=True)
    twice, twice_reader = await cluster.streams(a.host, cluster.hosts[3], tasks=["default"], durable=True, replicas=2)
    copied, keys = await fill(twice, 4, 16 * KiB), await fill(plain, 20, 256 * KiB)
    assert await cluster.counter("overflowed_bytes")
    await asyncio.gather(plain.finish(), twice.finish())
    for node in (head, a, b):
        node.kill()
    await asyncio.gather(*(node.restart() for node in (head, a, b)))
    assert await drain(reader) == keys
    await cluster.until("nodes", a.name, "clients", equals=2)
    await support.eventually(lambda: both_copies(cluster, 4 * 16 * KiB))
    a.kill()
    assert await drain(twice_reader) == copied


async def both_copies(cluster, nbytes):
    nodes = (await cluster.counter("nodes")).values()
    return sum(node["bulk"]["fetched_bytes"] for node in nodes) >= nbytes


async def test_a_store_keeps_its_data_from_a_catalog_that_is_not_its_own(cluster):
    head, store = await cluster.start(1, data_dir=True)
    await fill((await cluster.streams(store.host, durable=True))[0], 2)
    await cluster.disconnect()
    segments = {path: path.read_bytes() for path in store.options["data_dir"].glob("*.seg")}
    await head.restart(data_dir=None)
    await support.eventually(lambda: "durable samples of another catalog" in store.log.read_text())
    assert segments and {path: path.read_bytes() for path in segments} == segments


async def test_a_store_sets_aside_what_a_repaired_journal_may_have_named(cluster):
    head, store = await cluster.start(1, data_dir=True)
    (stream,) = await cluster.streams(store.host, durable=True)
    journal, data = head.options["data_dir"] / "streamq.journal", store.options["data_dir"]
    before = journal.stat().st_size
    await fill(stream, 2)
    await cluster.disconnect()
    head.kill()
    files = files_in(data)
    flip_byte(journal, before + 30)
    assert support.python("-m", "streamq", "repair", journal.parent).returncode == 0
    await head.restart()
    await support.eventually(lambda: not list(data.glob("*.seg")))
    (kept,) = data.glob("set-aside-*")
    assert files_in(kept) == files and list(kept.glob("*.seg"))


async def test_fifty_thousand_small_requests_and_a_restart_take_few_sockets(cluster):
    _, store = await cluster.start(1)
    writer, reader = await cluster.streams(store.host, bare := cluster.hosts[3], keep=True)
    keys = [f"k{i}" for i in range(100)]

    async def ask(key, puts):
        """Each get is a request to the store. Puts are cheaper, so they make up the number."""
        for turn in range(puts):
            await reader.target.put(key, {"y": turn})
            if turn % 24 == 0:
                assert (await reader.target.get([key], ["x"]))["x"] == [key]

    async def ask_all(puts):
        await asyncio.gather(*(ask(key, puts) for key in keys))

    for restarts, puts in enumerate((480, 1)):
        if restarts:
            await store.restart()
        await writer.put_many(keys, {"x": keys})
        await cluster.run(bare, ask_all(puts))
        assert bare.tool("ss", "-tanH").count("\n") <= 48  # those in TIME_WAIT among them


async def test_forks_and_deleted_fields_reach_every_replica(cluster):
    _, a, b = await cluster.start()
    root, other, reader = await cluster.streams(a.host, b.host, cluster.hosts[3], replicas=2, keep=True)
    image, prefix = torch.rand(100 * KiB), torch.rand(200 * KiB)
    await root.put("root", {"image": image, "x": prefix})
    await other.fork("root", ["fork"])
    await other.append("fork", {"x": torch.ones(1)}, seal=True)
    await reader.delete(["root", "fork"], ["image"])
    here, there = [Tables((await cluster.connect(host)).target, "job", True, False) for host in (a.host, b.host)]

    async def borrow():
        await linking.link(there, "train", ["k"], "prompt", ["image"])
        support.assert_same(await there.rows("train", ["k"], "image", unfinal=False), [image])
        await there.delete("train", ["k"])
        assert await linking.clear_unlinked(there, []) == ["prompt"]

    await cluster.run(a.host, here.write(PUBLIC, ["prompt"], {"image": image}))
    await cluster.run(b.host, borrow())

    async def is_cut():
        nodes = (await cluster.counter())["nodes"].values()
        return sum(node["memory"]["used_bytes"] for node in nodes) < 2 * prefix.nbytes + 64 * KiB

    await support.eventually(is_cut)
    a.kill()
    batch = await reader.get(["root", "fork"])
    assert batch.fields == ["x"]
    support.assert_same(list(batch["x"]), [prefix, torch.cat([prefix, torch.ones(1)])])
