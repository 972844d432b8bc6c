"""Moves overlap, whether their drivers are async or not, and one that is cancelled leaves its slot alone."""

import asyncio
import contextlib
import signal
import threading
from types import SimpleNamespace

import pytest

import streamq
from streamq.paths import Offer, router
from streamq.paths.ipc import DeviceIpcPath
from streamq.paths.shm import gather
from tests import support
from tests.paths.helpers import assert_payloads, counting, fill, names, paths_of, slot_on


class Gated:
    """Each move waits for its own entry of `gates` to be set."""

    def __init__(self):
        self.gates, self.log, self.threads = [], [], set()

    def offer(self, route):
        return Offer(0.0, "it is free")

    async def move(self, copies, target):
        self.gates.append(gate := threading.Event())
        self.threads.add(threading.current_thread())
        try:
            await support.eventually(gate.is_set)
        except asyncio.CancelledError:
            await asyncio.sleep(0.02)  # as a transfer that takes time to stop
            self.log.append("stopped")
            raise
        gather(copies, target.memory)
        self.log.append(self.gates.index(gate))
        return "when it was let"

    async def close(self):
        self.log.append("closed")


class Blocking(Gated):
    def move(self, copies, target):
        self.gates.append(gate := threading.Event())
        assert gate.wait(support.waiting.PATIENCE_S)
        gather(copies, target.memory)
        self.log.append(self.gates.index(gate))


@pytest.fixture
def through(client, stream, monkeypatch):
    @contextlib.asynccontextmanager
    async def connected(driver):
        monkeypatch.setattr(router, "plugins", lambda: {"gated": SimpleNamespace(load=lambda: lambda: driver)})
        async with streamq.connect(client.address) as sq:
            yield await sq.stream(stream.name)
        assert driver.log[-1] == "closed"

    return connected


@pytest.mark.parametrize("kind", [Gated, Blocking])
async def test_the_next_batch_moves_meanwhile_and_still_comes_second(through, kind):
    async with through(driver := kind()) as stream:
        await fill(stream, "cpu", names(1))
        async with stream.consume(["x"], batch_size=1, prefetch=2, timeout=30) as batches:
            await support.eventually(lambda: len(driver.gates) == 1)
            await fill(stream, "cpu", ["second"])
            await support.eventually(lambda: len(driver.gates) == 2)
            driver.gates[1].set()
            await support.eventually(lambda: driver.log == [1])
            driver.gates[0].set()
            assert_payloads(batch := await anext(batches), ["k0"])
            assert_payloads(await anext(batches), ["second"])
        assert paths_of(batch) == {"gated"} and len(driver.threads) <= 1


async def test_cancelling_a_get_or_closing_a_consumer_ends_the_move_first(through):
    async with through(driver := Gated()) as stream:
        await fill(stream, "cpu", ["k"])
        get = asyncio.ensure_future(stream.get(["k"], into=slot_on("cpu")))
        await support.eventually(lambda: driver.gates)
        get.cancel()
        await asyncio.wait([get])
        assert get.cancelled() and driver.log == ["stopped"]
        async with stream.consume(["x"], batch_size=1):
            await support.eventually(lambda: len(driver.gates) == 2)
        assert driver.log == ["stopped"] * 2


async def test_a_plain_move_that_returns_an_awaitable_has_landed_only_once_that_has(through):
    class Decorated(Gated):
        def move(self, copies, target):
            return super().move(copies, target)

    async with through(driver := Decorated()) as stream:
        await fill(stream, "cpu", ["k"])
        get = asyncio.ensure_future(stream.get(["k"]))
        await support.eventually(lambda: driver.gates or get.done())
        assert not get.done()
        driver.gates[0].set()
        assert_payloads(await get, ["k"])


async def test_closing_the_client_cancels_the_move_of_a_get(through):
    async with through(driver := Gated()) as stream:
        await fill(stream, "cpu", ["k"])
        get = asyncio.ensure_future(stream.get(["k"]))
        await support.eventually(lambda: driver.gates)
    assert driver.log == ["stopped", "closed"]
    with pytest.raises(streamq.EngineUnavailable, match="closed"):
        await get


async def test_a_blocking_driver_leaves_the_event_loop_free(through):
    async with through(driver := Blocking()) as stream:
        await fill(stream, "cpu", ["k"])
        get = asyncio.ensure_future(stream.get(["k"]))
        await support.eventually(lambda: driver.gates)
        driver.gates[0].set()
        assert paths_of(await get) == {"gated"}


def test_ctrl_c_in_a_blocking_get_ends_the_move_first(shared_address, monkeypatch):
    class Interrupting(Gated):
        async def move(self, copies, target):
            asyncio.get_running_loop().call_later(0.02, signal.pthread_kill, main, signal.SIGINT)
            await super().move(copies, target)

    driver, main = Interrupting(), threading.get_ident()
    monkeypatch.setattr(router, "plugins", lambda: {"gated": SimpleNamespace(load=lambda: lambda: driver)})
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        sq = stack.enter_context(streamq.sync.connect(shared_address))
        stack.callback(sq.delete_stream, "interrupted-get")
        (stream := sq.stream("interrupted-get")).put("k", {"x": support.payload("k")})
        with pytest.raises(KeyboardInterrupt):
            stream.get(["k"], into=slot_on("cpu"))
        assert driver.log == ["stopped"]


@pytest.mark.parametrize("error", [OSError, SystemExit])
@pytest.mark.parametrize("blocking", [False, True])
async def test_a_driver_that_fails_gives_way(through, error, blocking):
    class Failing(Gated):
        async def move(self, copies, target):
            raise error("link down")

    class FailingInAThread(Gated):
        def move(self, copies, target):
            raise error("link down")

    async with through(FailingInAThread() if blocking else Failing()) as stream:
        await fill(stream, "cpu", ["k"])
        assert_payloads(batch := await stream.get(["k"]), ["k"])
        assert paths_of(batch) == {"shm"} and "link down" in batch.paths[0].reason


async def test_transfers_to_a_card_are_queued_one_behind_the_other(runtime, client, stream):
    async with streamq.connect(client.address) as sq:
        stream, card = await sq.stream(stream.name), f"{runtime.vendor}:0"
        into = sq.register_buffers([slot_on(card), slot_on(card)])
        async with stream.consume(["x"], batch_size=1, into=into, prefetch=2, timeout=30) as batches:
            slot_on(card).cpu()  # the slots' fences are done
            runtime.hung = True
            try:
                with counting() as counts:
                    await fill(stream, "cpu", names(2))
                    await support.eventually(lambda: counts["h2d"] == 2)
            finally:
                runtime.hung = False
            for key in names(2):
                assert_payloads(await anext(batches), [key])


async def test_the_parts_of_a_batch_move_at_once(runtime, client, stream, monkeypatch):
    move, card = DeviceIpcPath.move, f"{runtime.vendor}:0"
    async with streamq.connect(client.address, hbm="1MiB") as sq:
        await fill(stream := await sq.stream(stream.name), card, ["k"])
        with counting() as counts:
            waiting = lambda *args: (support.eventually_sync(lambda: counts["h2d"]), move(*args))  # noqa: E731
            monkeypatch.setattr(DeviceIpcPath, "move", waiting)
            assert_payloads(batch := await stream.get(["k"], into=slot_on(card)), ["k"])
        assert paths_of(batch) == {"ipc", "h2d"}


async def test_short_rows_of_many_units_reach_a_card_across_staging_blocks_and_a_plug_in(runtime, through, monkeypatch):
    class Plain(Gated):
        def offer(self, route):
            return Offer(0.0 if route.device.type == "cpu" else None, "")

        def move(self, copies, target):
            for source, offset, at, nbytes in copies:
                target.memory[at : at + nbytes] = source.memory[offset : offset + nbytes]

    monkeypatch.setattr("streamq.paths.h2d.STAGING_BYTES", 10_000)
    async with through(Plain()) as stream:
        await fill(stream, "cpu", keys := names(20))
        for device, path in [("cpu", "gated"), (f"{runtime.vendor}:0", "h2d")]:
            assert_payloads(batch := await stream.get(keys, into=slot_on(device, 1 << 20)), keys)
            assert paths_of(batch) == {path}
