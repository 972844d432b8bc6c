"""Host memory that a card can read and write by DMA."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable

import torch

from streamq.devices.device import Device
from streamq.errors import CapacityError, DeviceError
from streamq.sizes import HUGE_PAGE_BYTES, round_up
from streamq.threads import thread_pool

PAGE_BYTES = mmap.PAGESIZE
_MAP_HUGE_PAGES = 0x40000 | 21 << 26  # MAP_HUGETLB | MAP_HUGE_2MB


def host_view(address: int, nbytes: int) -> torch.Tensor:
    """A uint8 tensor over host memory that the caller keeps mapped."""
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)


def register_host(device: Device, address: int, nbytes: int) -> bool:
    """Pin whole pages for every card of this vendor; False where the platform cannot, or they overlap pinned ones.

    This blocks for as long as it takes to fault the pages in.
    """
    if nbytes <= 0 or address % PAGE_BYTES or nbytes % PAGE_BYTES:
        raise DeviceError(f"{nbytes} bytes at {address:#x} cannot be pinned: align both to {PAGE_BYTES}")

    def register() -> bool:
        if not device.vendor.register(address, nbytes):
            return False
        # Older Ascend drivers accept the range, yet torch goes on synchronising the stream at each copy from it.
        if device.vendor.is_pinned(host_view(address, nbytes)):
            return True
        device.vendor.unregister(address)
        return False

    return _isolated(device, register)


def unregister_host(device: Device, address: int) -> None:
    """Undo `register_host`, after the last copy that touches the range is done and before it is unmapped."""
    if not _isolated(device, lambda: device.vendor.unregister(address)):
        raise DeviceError(f"no pinned range starts at {address:#x}")


def _isolated(device: Device, call: Callable[[], bool]) -> bool:
    """Run a raw runtime call in a thread of its own.

    A failure leaves a per-thread error that torch would raise from that thread's next kernel, and cannot clear.
    """

    def run() -> bool:
        device.bind()
        try:
            return call()
        except RuntimeError:
            return False

    with thread_pool("pin") as thread:
        return thread.submit(run).result()


class Staging:
    """A pinned uint8 `tensor`, on huge pages if there are any. Making one is slow, so recycle it."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device = device
        pages = _pinned_huge_pages(device, nbytes)
        self.huge = pages is not None
        self.tensor = _pinned_by_torch(device, nbytes) if pages is None else pages[:nbytes]
        self.memory = self.tensor.numpy().data

    def close(self) -> None:
        """Give the block up, once the last copy that touches it is done."""
        if self.huge:
            unregister_host(self._device, self.tensor.data_ptr())
        self.huge, self.tensor, self.memory = False, torch.empty(0, dtype=torch.uint8), memoryview(b"")


def _pinned_huge_pages(device: Device, nbytes: int) -> torch.Tensor | None:
    size = round_up(max(nbytes, 1), HUGE_PAGE_BYTES)
    try:
        pages = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_SHARED | _MAP_HUGE_PAGES), dtype=torch.uint8)
    except OSError:
        return None
    return pages if nbytes and register_host(device, pages.data_ptr(), size) else None


def _pinned_by_torch(device: Device, nbytes: int) -> torch.Tensor:
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError as error:
        raise CapacityError(f"{nbytes} bytes of pinned host memory for {device} are not to be had: {error}") from error
