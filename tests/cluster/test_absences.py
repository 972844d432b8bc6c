"""The catalog or a store is paused, or loses touch, and nothing is lost."""

import asyncio
import signal

import pytest

import streamq
from streamq.protocol.messages import Ping
from tests import support
from tests.cluster.rig import BRIEF_S, BULK_PORT, PORT, KiB, MiB, checked
from tests.cluster.test_partitions import control_socket
from tests.paths.helpers import on
from tests.support import drain, fill, payload


async def test_a_pause_of_the_catalog_costs_no_sample_no_lease_and_no_patient_call(cluster):
    head, store = await cluster.start(1, node_timeout=BRIEF_S)
    hosts = store.host, (bare := cluster.hosts[3])
    hasty = await cluster.streams(*hosts, name="s", keep=True, connect={"engine_timeout": 3})
    near, far = await cluster.streams(*hosts, name="s", connect={"engine_timeout": 120})
    (resting,) = await cluster.streams(store.host, name="s", connect={"engine_timeout": BRIEF_S})
    keys = await fill(near, 4)
    options = {"batch_size": 2, "ack": "manual", "lease_timeout": 2 * BRIEF_S, "timeout": 60}
    async with (
        near.consume(["x"], task="near", **options) as near_batches,
        far.consume(["x"], task="far", **options) as far_batches,
        resting.consume(["x"], task="resting", batch_size=4, timeout=60) as in_a_long_step,
    ):
        held = [await anext(near_batches), await anext(far_batches)]
        bare.cut(port=BULK_PORT)  # so that the pause comes in the middle of this put
        calls = [asyncio.ensure_future(fill(far, 1, MiB, "far"))]
        await support.eventually(lambda: bare.tool("ss", "-tnH", "state", "syn-sent"))
        support.freeze(head.process.pid)
        bare.heal()
        calls.append(asyncio.ensure_future(fill(near, 1, MiB, "near")))
        outcomes = await asyncio.gather(*(stream.get(keys) for stream in hasty), return_exceptions=True)
        assert list(map(type, outcomes)) == [streamq.EngineUnavailable] * 2
        await asyncio.sleep(1.5 * BRIEF_S)  # past the leases' time too
        head.process.send_signal(signal.SIGCONT)
        for batch in held:
            await batch.ack()
        assert checked(await anext(in_a_long_step)) == keys
    keys += [key for call in calls for key in await call]
    assert checked(await far.get(keys)) == keys
    assert "absent" not in head.log.read_text() and "lost the catalog" not in store.log.read_text()


async def test_a_paused_store_brings_back_what_is_still_wanted_and_nothing_else(rig, cluster):
    head, store = await cluster.start(1, node_timeout=BRIEF_S / 2, rejoin_timeout=0.5, memory="4MiB", spill_dir=True)
    near, other = await cluster.streams(
        store.host, head.host, keep=True, connect={"engine_timeout": 120, "hbm": "1MiB"}
    )
    freed, replaced, *kept = await fill(near, 24, 256 * KiB)
    await near.put("on a card", {"x": on(str(rig.device), payload("on a card"))})
    kept.append("on a card")
    (viewed,) = await fill(near, 1, 256 * KiB, "viewed")
    view = await near.get([viewed], copy=False)
    await support.eventually(lambda: cluster.counter("nodes", store.name, "spill", "only_on_disk_bytes"))
    support.freeze(store.process.pid)
    with pytest.raises(streamq.SampleLost):  # the wait is over
        await other.get(kept[:1])
    with pytest.raises(streamq.SampleLost) as caught:
        await drain(other, batch_size=1, prefetch=0)
    assert list(caught.value.keys) == [freed], "the task gave up more than it had reached"
    await other.delete([freed, viewed])
    await other.put(replaced, {"x": payload("new")})
    store.process.send_signal(signal.SIGCONT)
    kept += await fill(near, 24, 256 * KiB, "later")  # which would reuse the view's memory
    assert checked(view) == [viewed]
    for stream in (near, other):
        assert checked(await stream.get(kept)) == kept
        assert (await stream.get([replaced]))["x"][0].equal(payload("new"))
        with pytest.raises(streamq.SampleNotFound):
            await stream.get([freed])
    pool, answered = near.target._coalescer._packer._pool, []  # it pings while it closes, and gives up on silence
    pool._link.send(Ping(pool._pending.add(lambda _, error: answered.append(error))))
    await support.eventually(lambda: answered == [None])
    del view
    await other.delete([replaced, *kept])
    await cluster.until_empty()
    await cluster.until("nodes", store.name, "spill", "only_on_disk_bytes", equals=0)


async def test_a_store_leaves_a_connection_that_is_stuck_and_keeps_its_durable_samples(cluster):
    head, store = await cluster.start(1, node_timeout=BRIEF_S / 2, rejoin_timeout=120, data_dir=True)
    near, other = await cluster.streams(store.host, head.host, tasks=["default"], durable=True)
    keys = await fill(near, 4, 64 * KiB)
    head.host.filter(("output", f"tcp dport {control_socket(store)[0]} meta length > 64 drop"))  # all but bare ACKs
    keys += await fill(near, 1, prefix="unanswered")
    await other.finish()
    await head.restart()
    assert await drain(other) == keys
    await support.eventually(lambda: not list(store.options["data_dir"].glob("*.seg")))


async def test_a_catalog_that_is_killed_during_the_handshake_is_unavailable(cluster):
    (head,), bare = await cluster.start(0), cluster.hosts[3]
    support.freeze(head.process.pid)
    connecting = asyncio.ensure_future(cluster.connect(bare))
    await support.eventually(lambda: bare.tool("ss", "-tnH", "state", "established", "dport", "=", str(PORT)))
    head.kill()
    with pytest.raises(streamq.EngineUnavailable, match="no engine answers"):
        await connecting
