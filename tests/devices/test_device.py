import subprocess
import sys

import pytest
import torch

from streamq.devices import DeviceFull, Staging, list_devices, open_device
from streamq.errors import DeviceError
from tests import standin
from tests.devices.helpers import pattern, side_stream
from tests.standin.runtime import VISIBLE


def test_a_card_has_one_device(device):
    assert open_device(device.torch_device) is open_device(str(device)) is device
    assert open_device(device.vendor.kind).index == 0
    assert device in list_devices()
    assert device.name and device.memory_bytes > 0
    assert len({card.identity for card in list_devices()}) == len(list_devices())


@pytest.mark.parametrize("index", ["99", "-1", "x", ""])
def test_a_bad_index_is_refused(device, index):
    with pytest.raises(DeviceError, match="this process sees"):
        open_device(f"{device.vendor.kind}:{index}")


@pytest.mark.parametrize("name", ["cpu", "mps:0", "", torch.device("meta")])
def test_other_types_are_refused(name):
    with pytest.raises(DeviceError, match="not a supported accelerator"):
        open_device(name)


@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_a_missing_device_names_the_remedy(kind):
    if any(card.vendor.kind == kind for card in list_devices()):
        pytest.skip("the device is present")
    with pytest.raises(DeviceError, match=f"no {kind} device.*install"):
        open_device(f"{kind}:0")


def test_importing_the_package_loads_no_vendor():
    code = "import sys, torch; old = set(sys.modules); import streamq.devices; print(set(sys.modules) - old)"
    assert "torch_npu" not in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize("uuids", [True, False])
@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_identity_follows_the_physical_card(kind, uuids, monkeypatch):
    monkeypatch.delenv(VISIBLE[kind], raising=False)
    with standin.install(kind, uuids=uuids):
        first, second = (open_device(f"{kind}:{index}").identity for index in (0, 1))
    monkeypatch.setenv(VISIBLE[kind], "1")
    with standin.install(kind, uuids=uuids):
        assert open_device(f"{kind}:0").identity == second != first


def test_bytes_go_up_and_come_down(device):
    up, down, stream = Staging(device, 100_001), Staging(device, 100_001), device.stream()
    up.tensor.copy_(pattern(100_001))
    block = device.allocate(100_001, stream)
    device.copy(block, up.tensor, stream)
    device.copy(down.tensor, block, stream)
    event = device.record(stream)
    device.wait(event)
    assert event.query()
    assert torch.equal(down.tensor, pattern(100_001))
    up.close()
    down.close()


def test_events_order_a_side_stream_both_ways(device):
    slot = torch.ones(1 << 20, dtype=torch.uint8, device=device.torch_device)
    source = pattern(1 << 20).pin_memory()
    before = slot.sum()
    stream = side_stream(device)
    device.copy(slot, source, stream)
    device.order_after(device.record(stream))
    assert torch.equal(slot.cpu(), source)
    assert before.item() == 1 << 20


def test_a_copy_between_cards(rig):
    source, target = pattern(4096).to(rig.other.torch_device), rig.device.allocate(4096)
    stream = side_stream(rig.device)
    rig.device.copy(target, source, stream)
    rig.device.wait(rig.device.record(stream))
    assert torch.equal(target.cpu(), pattern(4096))


def test_nothing_is_cast_or_broadcast(device):
    block, stream = device.allocate(64), device.stream()
    for source in (block[:1], block.view(torch.int8), block.view(8, 8), device.allocate(128)[::2]):
        with pytest.raises(DeviceError):
            device.copy(block, source, stream)
    with pytest.raises(DeviceError, match="from cpu to cpu"):
        device.copy(pattern(8), pattern(8), stream)


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_scatter_places_pieces_and_leaves_gaps(rig, device, count):
    data, expected = pattern(1000), torch.zeros(count * 20 + 3, dtype=torch.uint8)
    source, target = data.to(device.torch_device), expected.to(device.torch_device)
    pieces, offset = [], 3
    for i in range(count):
        start, size = i * 7 % 900, (i + 1) % 17
        pieces.append((start, offset, size))
        expected[offset : offset + size] = data[start : start + size]
        offset += size + i % 3
    stream = side_stream(device)
    device.scatter(target, source, pieces, stream)
    device.wait(device.record(stream))
    assert torch.equal(target.cpu(), expected)
    if rig.runtime:
        assert rig.runtime.counts["kernel"] + rig.runtime.counts["d2d"] <= 1 + count // 40


def test_scatter_refuses_bad_ranges(device):
    target, source, stream = device.allocate(16), device.allocate(8), device.stream()
    for ranges in ([(0, 9, 8)], [(0, -1, 8)], [(0, 0, 8), (0, 7, 8)], [(1, 0, 8)], [(-1, 0, 1)]):
        with pytest.raises(DeviceError):
            device.scatter(target, source, ranges, stream)
    for stray in (pattern(8), source[::2]):
        with pytest.raises(DeviceError):
            device.scatter(target, stray, [(0, 0, 1)], stream)


def test_running_out_of_memory_is_survivable(rig, device):
    if rig.runtime:
        rig.runtime.memory_limit = 1 << 20
    with pytest.raises(DeviceFull, match=f"{device} is out of memory"):
        device.allocate(device.memory_bytes * 2)
    assert device.allocate(64).fill_(1).sum().item() == 64


def test_a_slot_is_viewed_as_bytes(device):
    slot = torch.zeros(4, 4, dtype=torch.int32, device=device.torch_device)
    device.check_slot(slot[1:3]).fill_(255)
    assert slot[:, 0].tolist() == [0, -1, -1, 0]
    with pytest.raises(DeviceError, match="contiguous"):
        device.check_slot(slot.t())
    with pytest.raises(DeviceError, match="is on cpu"):
        device.check_slot(torch.zeros(4))


def test_a_private_format_is_refused():
    with standin.install("npu"):
        import torch_npu

        slot = torch_npu.npu_format_cast(torch.zeros(16, 16, device="npu:0"), 29)
        with pytest.raises(DeviceError, match="private format 29"):
            open_device("npu:0").check_slot(slot)
