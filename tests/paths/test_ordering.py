"""Every event wait has a scenario that gives the right bytes with it, and wrong ones without."""

import asyncio
import contextlib
import sys
import threading

import pytest
import torch

import streamq
from streamq.devices import Device, open_device
from streamq.paths import pins
from tests.paths.helpers import counting, fill, names, slot_on
from tests.support import eventually_sync, payload

MiB = 1 << 20


def keep_busy(card, kernels=4):
    """Queue a long kernel. A stand-in is always as late as it may be, and needs none."""
    if open_device(card).name != "Stand-in":
        square = torch.ones(8192, 8192, device=card)
        for _ in range(kernels):
            square @ square


def intact(rows):
    return all(torch.equal(row.cpu(), payload(key, row.nbytes)) for key, row in rows.items())


async def a_slot_is_read_late(sq, stream, card):
    await fill(stream, "cpu", names(3))
    await stream.finish()
    rows, into = {}, sq.register_buffers([slot_on(card)])
    async with stream.consume(["x"], batch_size=1, into=into, timeout=30) as batches:
        async for batch in batches:
            keep_busy(card)
            rows[batch.keys[0]] = batch["x"][0].clone()
    return rows


async def a_put_is_computed_late(sq, stream, card):
    value = payload("k").to(card)
    keep_busy(card)
    await stream.put("k", {"x": value + 0})
    return {"k": (await stream.get(["k"]))["x"][0]}


async def a_batch_is_read_at_once(sq, stream, card):
    await fill(stream, "cpu", ["k"], 4 * MiB)
    return {"k": (await stream.get(["k"], into=slot_on(card)))["x"][0].cpu()}


async def a_put_changes_at_once(sq, stream, card):
    key = stream.name  # or the arena may still hold the same bytes, from another test
    await stream.put(key, {"x": (value := payload(key, MiB).to(card))})
    assert not value.zero_().cpu().any()
    return {key: (await stream.get([key]))["x"][0]}


async def staging_is_recycled(sq, stream, card):
    await fill(stream, "cpu", ["k"], 14 * MiB)
    with pytest.MonkeyPatch.context() as patch, counting() as counts:
        patch.setattr(pins, "register_host", lambda *_: False)
        batch = await stream.get(["k"], into=slot_on(card, 16 * MiB))
    assert counts["h2d"] == 4 and "staging" in batch.paths[0].reason
    return {"k": batch["x"][0]}


async def a_link_sends_what_was_just_gathered(sq, stream, card):
    try:
        other = open_device(f"{card[:-1]}{int(card[-1]) ^ 1}")
    except streamq.DeviceError:
        pytest.skip("needs two cards")
    async with streamq.connect(sq.address, hbm="1MiB") as owner:
        await fill(await owner.stream(stream.name), card, ["k"])
        batch = await stream.get(["k"], into=slot_on(str(other)))
        assert batch.paths[0].path == "collective"
        return {"k": batch["x"][0].cpu()}


WAITS = {  # each scenario, and the function whose wait it rests on
    a_slot_is_read_late: "await_fence",
    a_put_is_computed_late: "_pack",
    a_batch_is_read_at_once: "draining",
    a_put_changes_at_once: "draining",
    staging_is_recycled: "staging",
    a_link_sends_what_was_just_gathered: "_move_on_card",
}


async def play(scenario, address, name, card):
    async with streamq.connect(address, paths=["shm", "h2d", "collective"]) as sq:
        stream = await sq.stream(name)
        outcome = intact(await scenario(sq, stream, card))
        await stream.delete(["k", name, *names(3)])
    return outcome


@contextlib.contextmanager
def watching_waits(on_wait):
    """`on_wait(caller)` says whether a wait for an event, by the host or by a stream, goes ahead."""

    def watched(wait):
        def call(*args):
            caller = sys._getframe(1).f_code.co_name
            return wait(*args) if caller == "wait" or on_wait(caller) else iter(())

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("wait", "until", "order_after"):
            patch.setattr(Device, name, watched(getattr(Device, name)))
        yield


@pytest.mark.parametrize("scenario", WAITS)
async def test_the_bytes_are_right_and_the_loop_never_waits(scenario, card, shared_address, kept):
    waiters = set()
    with watching_waits(lambda caller: not waiters.add((caller, threading.current_thread()))):
        assert await play(scenario, shared_address, kept.name, card)
    assert WAITS[scenario] in dict(waiters) and threading.current_thread() not in {thread for _, thread in waiters}


@pytest.mark.parametrize("scenario", WAITS)
async def test_the_bytes_are_wrong_without_the_wait(scenario, runtime, shared_address, stream):
    with watching_waits(lambda caller: caller != WAITS[scenario]):
        assert not await play(scenario, shared_address, stream.name, f"{runtime.vendor}:0")
    runtime.violations.clear()


@pytest.mark.parametrize("prefetch", [1, 3])
async def test_the_next_batches_reach_the_card_while_the_loop_is_blocked(card, kept, prefetch):
    await fill(kept, "cpu", names(5))
    with counting() as counts:
        async with kept.consume(["x"], batch_size=1, device=card, prefetch=prefetch, timeout=30) as batches:
            first = await anext(batches)
            eventually_sync(lambda: counts["h2d"] == 1 + prefetch)
            assert intact({"k0": first["x"][0]}) and intact({"k1": (await anext(batches))["x"][0]})


@pytest.mark.parametrize("nbytes", [4096, 4 * MiB])
async def test_a_batch_lands_while_the_users_kernels_are_still_running(card, kept, client, nbytes):
    device, into = open_device(card), client.register_buffers([slot_on(card)])
    async with kept.consume(["x"], batch_size=1, into=into, timeout=30) as batches:
        torch.ones(1, device=card).add_(1)
        keep_busy(card, kernels=200)
        training = device.record()
        await fill(kept, "cpu", ["k"], nbytes)
        batch = await anext(batches)
        assert not training.query()
        assert intact({"k": batch["x"][0]})


async def test_a_cancelled_put_returns_only_once_its_tensors_have_been_read(card, kept):
    value, reached, go = payload("k").to(card), threading.Event(), threading.Event()
    with watching_waits(lambda caller: caller != "_pack" or reached.set() or go.wait()):
        put = asyncio.ensure_future(kept.put("k", {"x": value}))
        await asyncio.to_thread(reached.wait)
        put.cancel()
        assert not (await asyncio.wait([put], timeout=0.05))[0]
        go.set()
        await asyncio.wait([put])
    value.zero_()
    await kept.put("k", {"later": 1})
    assert put.cancelled() and intact({"k": (await kept.get(["k"]))["x"][0]})


async def test_a_large_put_leaves_the_card_through_recycled_staging(card, kept, monkeypatch):
    monkeypatch.setattr(pins, "register_host", lambda *_: False)
    with counting() as counts:
        await fill(kept, card, [key := kept.name], 14 * MiB)
    assert counts["d2h"] == 4 and intact({key: (await kept.get([key]))["x"][0]})
    await kept.delete([key])
