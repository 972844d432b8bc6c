"""A card that fails: nothing wrong is stored, no wait is endless, and the user's thread hears of it."""

import asyncio
import contextlib
import gc
import threading
import types

import pytest
import torch

import streamq
from streamq.devices import cards_in_use, open_device
from streamq.devices.device import PATIENCE_S
from streamq.inner.columns import host_copy
from tests import standin, support
from tests.paths.helpers import assert_payloads, fill, names, paths_of, slot_on
from tests.standin.task_queue import ERROR


@pytest.fixture
def npu():
    with standin.install("npu") as runtime:
        yield runtime


@pytest.fixture
def impatient(monkeypatch):
    return lambda: monkeypatch.setattr("streamq.devices.device.PATIENCE_S", 0.05, raising=False)


async def stored(client, stream):
    return (await client.stats())["streams"][stream.name]["samples"]


@pytest.mark.parametrize("hbm", [0, "1MiB"])
async def test_a_put_behind_a_failed_op_is_refused_and_the_user_still_gets_torchs_error(npu, client, stream, hbm):
    async with streamq.connect(client.address, **({"hbm": hbm} if hbm else {})) as sq:
        stream, value = await sq.stream(stream.name), support.payload("k").to("npu:0")
        npu.queues[0].fail()
        with pytest.raises(streamq.DeviceError, match=r"npu:0 has failed.*discarded"):
            await stream.put("k", {"x": value + 0})
        await fill(stream, "cpu", ["host"])
    gc.collect()
    assert await stored(client, stream) == 1
    with pytest.raises(RuntimeError, match=ERROR):
        value + 0


@pytest.mark.parametrize("call", ["next", "exit", "aclose", "put"])
async def test_an_error_that_streamq_takes_from_the_queue_reaches_its_caller(npu, client, stream, call):
    async with streamq.connect(client.address) as sq:
        stream = await sq.stream(stream.name)
        await fill(stream, "cpu", names(2))
        with pytest.raises(streamq.DeviceError, match=ERROR):
            async with stream.consume(["x"], batch_size=1, device="npu:0", timeout=30) as batches:
                row = (await anext(batches))["x"][0]
                npu.queues[0].state = "failed"
                if call != "exit":
                    calls = {"next": batches.__anext__, "aclose": batches.aclose}
                    await calls.get(call, lambda: stream.put("new", {"x": row}))()
        assert npu.queues[0].told is threading.current_thread()
        assert await stored(client, stream) == 2  # the batch in hand was not acknowledged


async def test_landing_leaves_the_queues_error_to_the_user(npu, client, stream):
    async with streamq.connect(client.address) as sq:
        stream, slot = await sq.stream(stream.name), slot_on("npu:0")
        async with stream.consume(["x"], batch_size=1, into=sq.register_buffers([slot]), timeout=30) as batches:
            npu.queues[0].state = "failed"
            await fill(stream, "cpu", ["k"], 1 << 20)
            row = (await anext(batches))["x"][0]
            assert torch.equal(row.host, support.payload("k", 1 << 20))
            with pytest.raises(RuntimeError, match=ERROR):
                row + 0
            npu.queues[0].state = "running"


async def test_a_queue_that_drops_work_ends_a_put_and_a_get(npu, client, stream, impatient):
    async with streamq.connect(client.address) as sq:
        stream, slot = await sq.stream(stream.name), slot_on("npu:0")
        await fill(stream, "cpu", ["k"])
        npu.queues[0].state = "dead"
        impatient()
        with pytest.raises(streamq.DeviceError, match="an earlier op has failed"):
            await stream.put("new", {"x": slot.view(torch.int64)})
        with pytest.raises(streamq.DeviceError, match="an earlier op has failed"):
            await stream.get(["k"], into=slot)
        assert await stored(client, stream) == 1


@pytest.mark.parametrize("how", ["hung", "fault"])
async def test_a_dead_card_is_tried_by_no_other_path_and_lets_its_client_close(runtime, client, stream, impatient, how):
    card = f"{runtime.vendor}:0"
    async with contextlib.AsyncExitStack() as connected:
        sq = await connected.enter_async_context(streamq.connect(client.address, hbm="1MiB"))
        stream = await sq.stream(stream.name)
        await fill(stream, card, ["k"])
        before = (await client.stats())["hbm"]["demoted_bytes"]
        impatient()
        setattr(runtime, how, "a kernel died")
        async with stream.consume(["x"], batch_size=1, device=card, timeout=30) as batches:
            with pytest.raises(streamq.DeviceError, match=f"{card} has failed.*(not ended|a kernel died)"):
                await anext(batches)
        assert (await client.stats())["hbm"]["demoted_bytes"] == before
        with pytest.raises(streamq.StreamqError, match="has failed"):
            await connected.aclose()
    runtime.hung, runtime.fault = False, None


@pytest.mark.parametrize("obstacle", ["doctor --verify", "RANK_TABLE_FILE", "ROOTINFO_SUBCOMM_ENABLE"])
async def test_an_hccl_link_that_is_not_known_to_be_safe_is_declined(client, stream, obstacle, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if obstacle.isupper():
        monkeypatch.setenv(obstacle, "1")
    with standin.install("npu", verified=obstacle.isupper()):
        async with streamq.connect(client.address, hbm="1MiB", paths=["collective", "h2d"]) as sq:
            await fill(stream := await sq.stream(stream.name), "npu:0", ["k"])
            assert_payloads(batch := await stream.get(["k"], into=slot_on("npu:1")))
            assert paths_of(batch) == {"h2d"} and obstacle in batch.paths[0].reason


async def test_a_put_in_a_private_format_is_refused(npu, client, stream):
    import torch_npu

    async with streamq.connect(client.address) as sq:
        weight = torch_npu.npu_format_cast(torch.ones(16, 16, device="npu:0"), 29)
        with pytest.raises(streamq.DeviceError, match="private format 29"):
            await (await sq.stream(stream.name)).put("k", {"x": weight})


def test_importing_torch_npu_puts_no_card_in_use(npu):
    npu.initialised = False
    assert not cards_in_use()


async def test_a_put_in_inference_mode_leaves_the_card_usable_outside_it(npu, client, stream):
    async with streamq.connect(client.address) as sq:
        stream, value = await sq.stream(stream.name), support.payload("k").to("npu:0")
        for index in range(6):  # until its event is used again
            with torch.inference_mode(index < 3):
                await stream.put(str(index), {"x": value})
            gc.collect(0)
        assert torch.equal((await stream.get(["5"]))["x"][0], support.payload("k"))


async def put_through_the_host(stream, how, value):
    """A unit is packed on one card at most, so these copy `value` to the host at once."""
    if how == "reserve":
        async with stream.reserve("k", {"y": ((1,), torch.int64)}, {"x": {"inner": value}}):
            pass
    else:
        await stream.put("k", {"y": torch.ones(1, device="npu:1"), "x": {"inner": value}})


@pytest.mark.parametrize("how", ["reserve", "other card"])
async def test_a_tensor_that_goes_through_the_host_is_checked_too(npu, client, stream, impatient, how):
    import torch_npu

    async with streamq.connect(client.address) as sq:
        stream, value = await sq.stream(stream.name), torch.ones(16, 16, device="npu:0")
        with pytest.raises(streamq.DeviceError, match="private format 29"):
            await put_through_the_host(stream, how, torch_npu.npu_format_cast(value, 29))
        npu.queues[0].state = "dead"
        impatient()
        with pytest.raises(streamq.DeviceError, match="an earlier op has failed"):
            await put_through_the_host(stream, how, value + 1)
        assert await stored(client, stream) == 0
        for parsed in (value, {"inner": value}):  # as for the drop-in's parsers and updates
            with pytest.raises(streamq.DeviceError, match="an earlier op has failed"):
                host_copy(parsed)


def test_a_blocking_reservation_reads_after_its_callers_stream(runtime, shared_address):
    api = getattr(torch, runtime.vendor)
    with streamq.sync.connect(shared_address) as sq, api.stream(api.Stream(0)):
        stream, value = sq.stream("reserved-from-" + runtime.vendor), torch.ones(4, device=f"{runtime.vendor}:0")
        with stream.reserve("k", {"y": ((1,), torch.int64)}, {"x": {"inner": value + 1}}):
            pass
        assert stream.get(["k"])["x"][0]["inner"].tolist() == [2] * 4
        stream.delete(["k"])


def test_an_event_that_is_still_in_the_queue_is_not_used_for_a_copy(npu):
    device, busy = open_device("npu:0"), torch.ones(1, device="npu:0")
    device.record(receipt=False)  # as for a get that fails before it lands
    device.wait(device.record(device.stream()))
    assert busy.item() == 1


async def test_puts_that_wait_for_one_hung_stream_give_up_together(npu, client, stream, monkeypatch):
    async with streamq.connect(client.address) as sq:
        stream, value = await sq.stream(stream.name), torch.ones(1, device="npu:0")
        npu.queues[0].state = "dead"
        now = [0.0]
        clock = types.SimpleNamespace(monotonic=lambda: now[0], sleep=lambda _: now.append(now.pop() + 60))
        monkeypatch.setattr("streamq.devices.device.time", clock)
        puts = [stream.put(key, {"x": value}) for key in names(16)]
        errors = await asyncio.gather(*puts, return_exceptions=True)
        assert all(isinstance(error, streamq.DeviceError) for error in errors) and now[0] < 3 * PATIENCE_S
