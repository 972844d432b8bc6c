"""The HBM tier: what stays on a card, how it leaves, and what happens when its owner does."""

import asyncio
import contextlib
import os
import signal
import threading

import psutil
import pytest
import torch

import streamq
from streamq.client.write.hbm_pool import HbmPool
from streamq.engine.commits import Commits
from streamq.paths.ipc import DeviceIpcPath
from tests import support
from tests.durability.inprocess import engine_here
from tests.paths.helpers import (
    Peer,
    assert_payloads,
    batch_or_none,
    fill,
    hbm_stats,
    names,
    paths_of,
    slot_on,
    times_out_with,
)

KiB, MiB = 1 << 10, 1 << 20


async def put_together(stream, device, keys, nbytes=4096):
    """One unit for all the keys."""
    await stream.put_many(keys, {"x": [support.payload(key, nbytes).to(device) for key in keys], "key": keys})


async def test_units_stay_on_the_card_until_they_are_acknowledged(card, start):
    sq = await start(hbm="8MiB")
    stream = await sq.stream("s", tasks=["default"])
    await fill(stream, card, names(8), 256 * KiB)
    await stream.finish()
    assert await hbm_stats(sq, "used_bytes") == 2 * MiB and await support.used_bytes(sq) < 16 * KiB
    assert await support.drain(stream, device=card) == names(8)
    await support.until_equal(lambda: hbm_stats(sq, "used_bytes"), 0)
    assert await hbm_stats(sq, "demoted_bytes") == 0 and await support.used_bytes(sq) == 0


async def test_a_full_pool_demotes_to_dram_and_then_to_ssd_and_keeps_what_is_next(card, start, tmp_path):
    sq = await start(memory="8MiB", spill_dir=tmp_path, hbm="4MiB")
    stream = await sq.stream("s", tasks=["default"])
    await fill(stream, card, names(15), 256 * KiB)
    await support.eventually(lambda: hbm_stats(sq, "demoted_bytes"))
    await fill(stream, card, names(64)[15:], 256 * KiB)
    await stream.finish()
    stats = await sq.stats()
    assert stats["spill"]["written_bytes"] and 0 < stats["hbm"]["used_bytes"] <= 4 * MiB
    paths = []
    async with stream.consume(["x"], batch_size=2, device=card, timeout=30) as batches:
        async for batch in batches:
            assert_payloads(batch, names(64)[2 * len(paths) :][:2])
            paths.append(paths_of(batch))
    assert len(paths) == 32 and "ipc" in paths[0] and {"h2d"} in paths


async def test_an_owner_that_exits_cleanly_demotes_its_units_first(rig, card, sq):
    stream = await sq.stream("s", keep=True)
    peer = Peer(rig, sq, stream)
    await peer.run(fill, names(8))
    assert "ipc" in paths_of(await stream.get(names(8), into=slot_on(card)))
    await peer.leave()
    batch = await stream.get(names(8), into=slot_on(card))
    assert_payloads(batch, names(8))
    assert paths_of(batch) == {"h2d"}
    assert await hbm_stats(sq, "demoted_bytes") == 8 * 4096 and await hbm_stats(sq, "lost_units") == 0


async def test_a_killed_owners_samples_are_lost_and_counted(rig, card, sq):
    stream = await sq.stream("s", tasks=["default"])
    peer = Peer(rig, sq, stream)
    await peer.run(fill, names(3))
    await fill(stream, "cpu", ["safe"])
    await stream.finish()
    peer.child.kill()
    await support.until_equal(lambda: hbm_stats(sq, "lost_units"), 3)
    with pytest.raises(streamq.SampleLost, match="producer that died"):
        await stream.get(["k1"], into=slot_on(card))
    async with stream.consume(["x"], batch_size=4, device=card, timeout=30) as batches:
        with pytest.raises(streamq.SampleLost) as lost:
            await anext(batches)
        assert lost.value.keys == names(3)
        assert_payloads(await anext(batches), ["safe"])
    assert sum((await support.task_stats(sq, stream, "dropped")).values()) == 3
    assert await support.used_bytes(sq) == 0


@pytest.mark.parametrize("fate", ["thawed", "killed"])
async def test_whoever_waits_on_a_frozen_owner_is_told_and_nothing_is_lost(rig, card, tmp_path, monkeypatch, fate):
    async with engine_here(memory="8MiB") as sq:
        stream = await sq.stream("s", keep=True)
        peer = Peer(rig, sq, stream)
        await peer.run(fill, names(2), 256 * KiB)
        await fill(stream, "cpu", ["host"])
        support.freeze(peer.child.pid)
        cause = f"producer with pid {peer.child.pid} has not answered"
        async with stream.consume(["x"], batch_size=3, timeout=0.1, on_lost="skip") as batches:
            with monkeypatch.context() as hurried, contextlib.ExitStack() as thaw:
                thaw.callback(peer.child.kill if fate == "killed" else lambda: os.kill(peer.child.pid, signal.SIGCONT))
                hurried.setattr("streamq.engine.node.tiers.hbm._SILENCE_S_MAX", 0.1)
                hurried.setattr("streamq.engine.node.tiers.hbm._NOTABLE_SILENCE_S", 0.1)
                with pytest.raises(streamq.DeviceError, match=cause):
                    await stream.get(["k1"])
                with pytest.raises(streamq.StorageError, match=cause):
                    await sq.checkpoint(tmp_path)
                await support.eventually(lambda: times_out_with(anext(batches), cause))
                assert_payloads(await stream.get(["host"]), ["host"])
            await stream.finish()
            batch = await support.eventually(lambda: batch_or_none(batches))
            assert_payloads(batch, [*names(2), "host"] if fate == "thawed" else ["host"])
        await stream.delete([*names(2), "host"])
        await support.until_equal(lambda: support.used_bytes(sq), 0)
        assert await hbm_stats(sq, "stalled") is None
        if fate == "thawed":
            await peer.leave()


@contextlib.contextmanager
def holding_up(monkeypatch, owner, name):
    """Calls of this method wait until the block ends."""
    method, freed = getattr(owner, name), threading.Event()
    monkeypatch.setattr(owner, name, lambda *args: (freed.wait(), method(*args))[1])
    try:
        yield
    finally:
        freed.set()


async def put_and_pause(stream, device):
    """As when another thread keeps the GIL from the moment that the engine asks for the unit."""
    copy_out = HbmPool._copy_out

    def pause(*args):
        HbmPool._copy_out = copy_out
        signal.raise_signal(signal.SIGSTOP)  # at this thread: under `os.kill` it may finish the copy first
        return copy_out(*args)

    HbmPool._copy_out = pause
    await fill(stream, device, names(2))


async def test_a_durable_put_outlasts_a_pause_of_its_own_process(rig, card, tmp_path, monkeypatch):
    tries, copy = [], Commits._copy
    monkeypatch.setattr(Commits, "_copy", lambda *args: (tries.append(None), copy(*args))[1])
    monkeypatch.setattr("streamq.engine.node.tiers.hbm._SILENCE_S_MAX", 0.1)
    monkeypatch.setattr("streamq.engine.node.tiers.hbm._NOTABLE_SILENCE_S", 0.1)
    monkeypatch.setattr("streamq.engine.commits._PAUSE_S", 0)
    async with engine_here(memory="8MiB", data_dir=tmp_path) as sq:
        stream = await sq.stream("s", keep=True, durable=True)
        peer = Peer(rig, sq, stream)
        await peer.run(fill, ["first"])  # a process's first use of a card is slow
        tries.clear()
        putting = asyncio.ensure_future(peer.run(put_and_pause))
        try:
            await support.eventually(lambda: len(tries) > 1 and psutil.Process(peer.child.pid).status() == "stopped")
        finally:
            os.kill(peer.child.pid, signal.SIGCONT)
        await putting
        await peer.leave()
        assert_payloads(await stream.get(names(2)), names(2))


async def test_a_hung_card_fails_a_durable_put_and_closing_says_why_it_waits(card, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("streamq.engine.node.tiers.hbm._SILENCE_S_MAX", 0.1)
    monkeypatch.setattr("streamq.engine.node.tiers.hbm._NOTABLE_SILENCE_S", 0.1)
    monkeypatch.setattr("streamq.engine.commits._PAUSE_S", 1)
    monkeypatch.setattr("streamq.client.write.hbm_pool._COMPLAIN_AFTER_S", 0.1)
    async with engine_here(memory="8MiB", data_dir=tmp_path) as sq, contextlib.AsyncExitStack() as connected:
        owner = await connected.enter_async_context(streamq.connect(sq.address, hbm="1MiB"))
        await fill(await owner.stream("s", keep=True), card, ["kept"])
        with holding_up(monkeypatch, HbmPool, "_copy_out"):
            with pytest.raises(streamq.StorageError, match=r"has not answered.*the put was not applied"):
                await fill(await owner.stream("d", keep=True, durable=True), card, ["refused"])
            closing = asyncio.ensure_future(connected.aclose())
            await support.eventually(lambda: "its card may be hung" in caplog.text)
        await closing
        assert_payloads(await (await sq.stream("s")).get(["kept"]), ["kept"])
        assert (await sq.stats())["streams"]["d"]["samples"] == 0


async def test_a_consumers_timeout_runs_while_its_first_batch_waits_on_a_card(card, start, monkeypatch):
    stream = await (await start(hbm="1MiB")).stream("s", keep=True)
    await fill(stream, card, ["k"])
    monkeypatch.setattr("streamq.client.consume.cursor.ANSWER_PATIENCE_S", 0.1)
    async with contextlib.AsyncExitStack() as consuming:
        with holding_up(monkeypatch, DeviceIpcPath, "move"):
            opening = consuming.enter_async_context(stream.consume(["x"], batch_size=1, device=card, timeout=0.1))
            batches = await asyncio.wait_for(opening, support.waiting.PATIENCE_S)
            with pytest.raises(streamq.Timeout, match="still landing"):
                await anext(batches)
        assert_payloads(await support.eventually(lambda: batch_or_none(batches)), ["k"])


async def test_what_was_copied_while_the_owner_died_is_never_delivered(rig, card, sq, monkeypatch):
    stream, move = await sq.stream("s", keep=True), DeviceIpcPath.move
    peer = Peer(rig, sq, stream)
    await peer.run(fill, names(2))
    monkeypatch.setattr(DeviceIpcPath, "move", lambda *args: (move(*args), peer.child.kill())[0])
    with pytest.raises(streamq.SampleLost):
        await stream.get(names(2), into=slot_on(card))


async def test_a_unit_with_dead_rows_is_cut_only_once_it_has_left_the_card(rig, card, sq):
    stream, witness = await sq.stream("s", keep=True), await sq.stream("witness", keep=True)
    peer = Peer(rig, sq, stream)
    await peer.run(put_together, names(8), 64 * KiB)
    await stream.delete(names(7))
    await put_together(witness, "cpu", names(8), 64 * KiB)
    await witness.delete(names(7))

    async def at_most(nbytes):
        return await support.used_bytes(sq) <= nbytes

    await support.eventually(lambda: at_most(80 * KiB))  # the witness has been cut, so the other has had its turn
    batch = await stream.get(["k7"], into=slot_on(card))
    assert_payloads(batch, ["k7"])
    assert "ipc" in paths_of(batch) and batch["key"] == ["k7"]
    await peer.leave()
    await support.eventually(lambda: at_most(160 * KiB))
    assert_payloads(await stream.get(["k7"]), ["k7"])


async def test_a_checkpoint_includes_units_in_hbm_and_leaves_them_there(card, start, tmp_path):
    sq = await start(hbm="8MiB")
    stream = await sq.stream("s", keep=True)
    for first, device in enumerate([card, "cpu", card, card, "cpu"]):
        await put_together(stream, device, names(10)[2 * first :][:2], 300 * KiB)
    before = await sq.stats()
    await sq.checkpoint(tmp_path)
    after = await sq.stats()
    assert after["hbm"] == before["hbm"] and after["hbm"]["units"] == 3
    assert after["memory"]["used_bytes"] == before["memory"]["used_bytes"]
    await stream.delete(names(10))
    await sq.restore(tmp_path)
    batch = await stream.get(names(10))
    assert_payloads(batch, names(10))
    assert batch["key"] == names(10)


async def test_a_checkpoint_that_cannot_read_a_card_fails_and_harms_nothing(card, start, tmp_path, monkeypatch):
    sq = await start(hbm="8MiB", data_dir=tmp_path / "data")
    stream, durable = await sq.stream("s", keep=True), await sq.stream("d", keep=True, durable=True)
    await fill(stream, card, names(2))
    with monkeypatch.context() as broken:
        broken.setattr("streamq.client.write.hbm_pool.HbmPool._copy_out", lambda *_: "ECC error")
        with pytest.raises(streamq.StorageError, match="ECC error"):
            await sq.checkpoint(tmp_path / "checkpoint")
        with pytest.raises(streamq.StorageError, match="ECC error; the put was not applied"):
            await fill(durable, card, ["refused"])
    assert_payloads(await stream.get(names(2)), names(2))
    assert (await sq.stats())["streams"]["d"]["samples"] == 0


async def test_a_durable_stream_outlives_the_card_and_the_engine(rig, card, tmp_path):
    async with streamq.start(memory="64MiB", data_dir=tmp_path) as sq:
        stream = await sq.stream("s", keep=True)
        peer = Peer(rig, sq, stream)
        await peer.run(put_together, names(4), 100 * KiB)
        await sq.stream("s", durable=True)
        await peer.run(put_together, names(8)[4:], 100 * KiB)
        await peer.run(fill, ["demoted"])
        assert_payloads(await stream.get(["demoted"]), ["demoted"])
        assert "ipc" in paths_of(await stream.get(names(8), into=slot_on(card)))
        peer.child.kill()
        await support.until_equal(lambda: hbm_stats(sq, "pools"), 0)
        assert await hbm_stats(sq, "lost_units") == 0
        assert_payloads(await stream.get(names(8), into=slot_on(card)), names(8))
        support.check_accounts(await sq.stats())
    async with streamq.start(memory="64MiB", data_dir=tmp_path) as sq:
        assert_payloads(await (await sq.stream("s")).get([*names(8), "demoted"], ["x"]))


async def test_a_sparse_segment_is_emptied_around_a_unit_in_hbm(card, start, tmp_path):
    sq = await start(hbm="8MiB", data_dir=tmp_path)
    stream = await sq.stream("s", keep=True, durable=True)
    await put_together(stream, card, ["card", "dead"])
    await fill(stream, "cpu", ["host"])
    await fill(stream, "cpu", ["large"], MiB)
    written = (await sq.stats())["data"]["written_bytes"]
    await stream.delete(["large", "dead"])

    async def rewritten():
        return (await sq.stats())["data"]["written_bytes"] > written

    await support.eventually(rewritten)
    batch = await stream.get(["card", "host"], ["x"], into=slot_on(card))
    assert_payloads(batch, ["card", "host"])
    assert "ipc" in paths_of(batch)


async def test_a_reader_keeps_a_units_bytes_though_its_pool_is_being_rewritten(card, start, monkeypatch):
    sq, loop, move = await start(hbm="1MiB"), asyncio.get_running_loop(), DeviceIpcPath.move
    stream = await sq.stream("s", keep=True)
    await fill(stream, card, ["old"], 256 * KiB)

    async def replace():
        await stream.delete(["old"])
        await stream.put("new", {"x": torch.zeros(32 * KiB, dtype=torch.int64, device=card)})

    def late(*args):
        asyncio.run_coroutine_threadsafe(replace(), loop).result()
        move(*args)

    monkeypatch.setattr(DeviceIpcPath, "move", late)
    assert_payloads(await stream.get(["old"], into=slot_on(card)), ["old"])
