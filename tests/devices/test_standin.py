"""The stand-in must pass for a device, and must catch the mistakes that it exists to catch."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from streamq.devices import open_device, register_host, unregister_host
from tests import standin
from tests.devices.helpers import arena, pattern, side_stream


@pytest.fixture
def card(runtime):
    return open_device(f"{runtime.vendor}:1")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_tensors_behave_as_on_a_real_card(device, mode):
    place = device.torch_device
    outside = torch.zeros(4, device=place)
    with mode():
        values = torch.arange(12, device=place)
        assert isinstance(values, torch.Tensor) and values.device == place and not values.is_cpu
        assert isinstance(values.device, torch.device) and torch.device(str(place)) == place
        assert values.reshape(3, 4).t().contiguous().clone()[1].tolist() == [1, 5, 9]
        assert values.view(torch.uint8)[8:16].view(torch.int64).item() == 1
        assert values[values > 9].tolist() == values[torch.tensor([10, 11], device=place)].tolist() == [10, 11]
        assert values[values[:2] + 1].float().to("cpu", torch.int32).tolist() == [1, 2]
        joined = torch.empty(4, dtype=torch.int64, device=place)
        torch.cat([values[:2], values[-2:]], out=joined)
        joined[0] = 7
        assert torch.equal(joined, torch.tensor([7, 1, 10, 11]).to(place))
        assert torch.stack([joined, torch.zeros_like(joined)]).cumsum(0).device == place
        assert torch.empty_like(joined, device="cpu").is_cpu and outside[1:].sum().item() == 0
        assert values.new_tensor([1]).device == values.new_zeros(2).device == place
        assert values.new_ones(2, device="cpu").is_cpu and f"{values[3]:02}" == "03"
        with pytest.raises(TypeError):
            values.numpy()
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.arange(12)


def test_reading_without_a_wait_gives_old_bytes(card):
    card.bind(own_thread=True)  # in a user's thread, that must not leave a side stream current
    slot = card.allocate(64)
    stream = side_stream(card)
    card.copy(slot, pattern(64).pin_memory(), stream)
    assert slot.tolist() == [standin.POISON] * 64
    card.order_after(card.record(stream))
    assert torch.equal(slot.cpu(), pattern(64))


def test_writing_without_a_wait_overtakes_a_kernel(card):
    slot, stream = torch.ones(64, dtype=torch.uint8).to(card.torch_device), card.stream()
    total = slot.sum()
    card.copy(slot, torch.zeros(64, dtype=torch.uint8, pin_memory=True), stream)
    card.wait(card.record(stream))
    assert total.item() == 0


def test_a_dma_reads_its_source_late_and_events_finish_out_of_step(card, runtime):
    source, streams, events = pattern(64).pin_memory(), [card.stream(), card.stream()], []
    slots = [card.allocate(64, stream) for stream in streams]
    for slot, stream in zip(slots, streams, strict=True):
        card.copy(slot, source, stream)
        events.append(card.record(stream))
    source.zero_()
    assert [events[1].query() for _ in range(3)] == [False, False, True]
    assert not events[0].query()
    assert not slots[1].cpu().any()
    assert (runtime.counts["h2d"], runtime.counts["h2d_bytes"], runtime.counts["d2h"]) == (2, 128, 1)


def unpinned(card, api):
    stream = card.stream()
    card.copy(card.allocate(8, stream), pattern(8), stream)


def early_unregister(card, api):
    memory, stream = arena(1 << 16), card.stream()
    register_host(card, memory.data_ptr(), 1 << 16)
    card.copy(card.allocate(8, stream), memory[:8], stream)
    unregister_host(card, memory.data_ptr())


def early_free(card, api):
    card.copy(card.allocate(8), pattern(8).pin_memory(), card.stream())


def unbound_thread(card, api):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(api.Stream).result()


def foreign_flags(card, api):
    if card.vendor.kind == "npu":
        ctypes.CDLL("libascendcl.so").aclrtHostRegisterV2(ctypes.c_void_p(4096), ctypes.c_uint64(4096), 1)
    else:
        api.cudart().cudaHostRegister(4096, 4096, 0x10000000)


@pytest.mark.parametrize(
    ("mistake", "rule"),
    [
        (unpinned, "pinned range"),
        (early_unregister, "pending DMA"),
        (early_free, "freed while"),
        (unbound_thread, "did not set its device"),
        (foreign_flags, "pin flags"),
        (lambda card, api: api.synchronize(), "whole device"),
        (lambda card, api: api.Event().query(), "never recorded"),
    ],
)
def test_a_broken_rule_fails_the_test(card, runtime, mistake, rule):
    mistake(card, card.vendor.load())
    with pytest.raises(AssertionError, match=rule):
        runtime.check()


@pytest.mark.parametrize("vendor", ["cuda", "npu"])
def test_uninstall_restores_torch(vendor):
    def state():
        return torch.device, torch.empty, torch.cuda, getattr(torch, "npu", None), torch.Tensor.to

    before = state()
    with standin.install(vendor):
        assert state() != before
    assert state() == before
