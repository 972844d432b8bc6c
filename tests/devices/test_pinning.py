import pytest
import torch

from streamq.devices import PAGE_BYTES, Staging, host_view, open_device, pinning, register_host, unregister_host
from streamq.errors import DeviceError
from tests import standin
from tests.devices.helpers import arena, pattern

SIZE = 16 * PAGE_BYTES


def registered(device):
    memory = arena(SIZE).copy_(pattern(SIZE))
    if not register_host(device, memory.data_ptr(), SIZE):
        assert device.name != "Stand-in"
        pytest.skip("this platform cannot register host memory")
    return memory


def test_shared_memory_is_copied_in_place(device):
    memory, stream = registered(device), device.stream()
    block = device.allocate(1000, stream)
    device.copy(block, host_view(memory.data_ptr() + 7, 1000), stream)
    device.wait(device.record(stream))
    unregister_host(device, memory.data_ptr())
    assert torch.equal(block.cpu(), memory[7:1007])
    assert not device.vendor.is_pinned(memory)


def test_failures_do_not_poison_later_kernels(device):
    memory = registered(device)
    assert not register_host(device, memory.data_ptr(), SIZE)
    unregister_host(device, memory.data_ptr())
    with pytest.raises(DeviceError, match="no pinned range"):
        unregister_host(device, memory.data_ptr())
    assert torch.ones(8, device=device.torch_device).sum().item() == 8


@pytest.mark.parametrize(("shift", "nbytes"), [(64, PAGE_BYTES), (0, 100), (0, 0)])
def test_only_whole_pages_are_registered(device, shift, nbytes):
    with pytest.raises(DeviceError, match="align"):
        register_host(device, arena(SIZE).data_ptr() + shift, nbytes)


@pytest.mark.parametrize(
    ("kind", "switches"),
    [
        ("cuda", {"host_registration": False}),
        ("npu", {"host_registration": False}),
        ("npu", {"kernel": "5.10.0-182.oe2203"}),
        ("npu", {"registered_is_pinned": False}),
    ],
)
def test_staging_works_where_registration_does_not(kind, switches, monkeypatch):
    monkeypatch.setattr(pinning, "_MAP_HUGE_PAGES", 0)
    with standin.install(kind, **switches) as runtime:
        device, memory = open_device(kind), arena(SIZE)
        assert not register_host(device, memory.data_ptr(), SIZE)
        staging = Staging(device, SIZE)
        assert staging.tensor.is_pinned() and not staging.huge and not runtime.registered


def test_staging_takes_huge_pages_and_gives_them_back(runtime, monkeypatch):
    monkeypatch.setattr(pinning, "_MAP_HUGE_PAGES", 0)  # ordinary pages, as few machines reserve huge ones
    staging = Staging(device := open_device(runtime.vendor), 1000)
    assert staging.huge and device.vendor.is_pinned(staging.tensor) and len(staging.tensor) == 1000
    staging.close()
    staging.close()
    assert not runtime.registered
