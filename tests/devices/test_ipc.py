import pytest
import torch

from streamq.devices import export_block, import_block, open_device
from streamq.errors import DeviceError
from tests.devices.helpers import pattern, side_stream

SIZE = 1 << 20


def exported(device):
    block = pattern(SIZE + 64).to(device.torch_device)[64:]
    return block, export_block(device, block, device.stream())


def read(device, shared):
    target = device.allocate(SIZE)
    stream = side_stream(device)
    device.copy(target, shared.tensor, stream)
    device.wait(device.record(stream))
    return target.cpu()


def owner(pipe, name):
    _block, handle = exported(open_device(name))
    pipe.send(handle)
    pipe.recv()


def importer(pipe, name, handle):
    device = open_device(name)
    for _ in range(2):
        shared = import_block(device, handle, device.stream())
        same = torch.equal(read(device, shared), pattern(SIZE + 64)[64:])
        shared.close()
        pipe.send(same)


def test_one_export_serves_many_importers_and_is_then_freed(rig, device):
    allocated = device.vendor.load().memory_allocated
    before = allocated(device.index)
    block, handle = exported(device)
    assert {type(value) for value in handle.values()} <= {str, bytes, int}
    children = [rig.spawn(importer, str(device), handle) for _ in range(2)]
    assert all(child.recv() for child in children * 2)
    del block
    assert allocated(device.index) <= before


def test_import_on_another_card(rig):
    _block, handle = exported(rig.device)
    child = rig.spawn(importer, str(rig.other), handle)
    assert child.recv() and child.recv()


def test_a_process_imports_its_own_export(device):
    block, handle = exported(device)
    assert torch.equal(read(device, import_block(device, handle, device.stream())), block.cpu())


def test_the_importer_outlives_a_killed_owner(rig, device):
    child = rig.spawn(owner, str(device))
    handle = child.recv()
    shared = import_block(device, handle, device.stream())
    assert shared.tensor.device == device.torch_device
    assert torch.equal(read(device, shared), pattern(SIZE + 64)[64:])
    with pytest.raises(DeviceError, match="cannot export"):
        export_block(device, shared.tensor, device.stream())
    child.kill()
    read(device, shared)
    shared.close()
    with pytest.raises(DeviceError, match="owner may be gone"):
        import_block(device, handle, device.stream())
    assert torch.ones(8, device=device.torch_device).sum().item() == 8


@pytest.mark.parametrize("handle", [{}, {"kind": "tpu"}])
def test_a_foreign_handle_is_refused(device, handle):
    with pytest.raises(DeviceError, match="cannot import"):
        import_block(device, handle, device.stream())


def test_a_platform_without_ipc(runtime):
    runtime.ipc = False
    with pytest.raises(DeviceError, match="cannot export"):
        exported(open_device(runtime.vendor))
