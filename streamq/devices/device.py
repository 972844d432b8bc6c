"""A card: its identity, streams, events, memory and copies. Nothing here synchronises the whole device."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch

from streamq.devices.vendors import VENDORS, Vendor
from streamq.errors import CapacityError, DeviceError, StreamqError

# The vendor's own objects, opaque outside this package.
Stream: TypeAlias = Any
Event: TypeAlias = Any

_RANGES_PER_CALL = 4096  # torch_npu keeps a batch's descriptors on the stack


class DeviceFull(DeviceError, CapacityError):
    """A card is out of memory."""


class Device:
    """One card. Copies are asynchronous: keep both sides alive and unchanged until a later event is done."""

    def __init__(self, vendor: Vendor, api: Any, index: int) -> None:
        self.vendor = vendor
        self.index = index
        self.torch_device = torch.device(vendor.kind, index)
        self._api = api

    def __repr__(self) -> str:
        return f"{self.vendor.kind}:{self.index}"

    @property
    def name(self) -> str:
        return str(self._api.get_device_properties(self.index).name)

    @property
    def memory_bytes(self) -> int:
        return int(self._api.get_device_properties(self.index).total_memory)

    @functools.cached_property
    def identity(self) -> str:
        """Names the physical card alike in every process of this host, whichever cards each one sees."""
        uuid = str(getattr(self._api.get_device_properties(self.index), "uuid", ""))
        if uuid.strip("0-"):
            return f"{self.vendor.kind}-{uuid}"
        visible = os.environ.get(self.vendor.visible_variable)
        return f"{self.vendor.kind}-{visible.split(',')[self.index].strip() if visible else self.index}"

    def bind(self) -> None:
        """Make this the calling thread's card. Every worker thread does so before anything else."""
        self._api.set_device(self.index)

    def stream(self) -> Stream:
        """A side stream. They come from a small pool and can alias, so keep the few that you need."""
        return self._api.Stream(self.index)

    def on(self, stream: Stream | None) -> contextlib.AbstractContextManager[Any]:
        """Queue the block's torch calls on `stream`. The setting is per thread: never `await` inside."""
        return contextlib.nullcontext() if stream is None else self._api.stream(stream)

    def record(self, stream: Stream | None = None, *, brief: bool = False) -> Event:
        """An event behind all that is queued on `stream`, by default the calling thread's current one.

        A wait for a `brief` one spins instead of sleeping: being woken takes longer than most transfers.
        """
        event = self._api.Event(blocking=not brief)
        event.record(self._or_current(stream))
        return event

    def order_after(self, event: Event, stream: Stream | None = None) -> None:
        """Hold back later work on `stream` until `event`, which must be this card's. The host does not wait."""
        self._or_current(stream).wait_event(event)

    def wait(self, event: Event) -> None:
        """Block this thread, without the GIL, until `event`."""
        event.synchronize()

    def allocate(self, nbytes: int, stream: Stream | None = None) -> torch.Tensor:
        """Uninitialised bytes that belong to `stream`, by default the current one.

        Work queued there may still be using the memory, so another stream must first wait for an event of `stream`.
        """
        with self.failing(f"{nbytes} bytes were asked for"), self.on(stream):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.torch_device)

    @contextlib.contextmanager
    def failing(self, what: str) -> Iterator[None]:
        """Turn the runtime's errors into ours."""
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, StreamqError):
                raise
            if "out of memory" in str(error):
                raise DeviceFull(
                    f"{self} is out of memory: {what}; use smaller slots or a smaller HBM budget"
                ) from error
            raise DeviceError(f"{self} failed when {what}: {error}") from error

    def check_slot(self, tensor: torch.Tensor) -> torch.Tensor:
        """The flat uint8 view of a tensor whose bytes may be moved raw."""
        if tensor.device != self.torch_device:
            raise DeviceError(f"the tensor is on {tensor.device}, not {self}: allocate it there")
        if tensor.layout != torch.strided or tensor.is_nested or not tensor.is_contiguous():
            raise DeviceError(f"the tensor on {self} is not dense and contiguous: allocate it with torch.empty")
        if found := self.vendor.private_format(tensor):
            raise DeviceError(f"the tensor on {self} has the private format {found}: allocate it with torch.empty")
        return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)

    def copy(self, target: torch.Tensor, source: torch.Tensor, stream: Stream) -> None:
        """Queue one transfer between flat uint8 tensors. A host side must lie within one pinned range."""
        _check_bytes(target)
        _check_bytes(source)
        if target.numel() != source.numel():
            raise DeviceError(f"cannot copy {source.numel()} bytes into {target.numel()}")
        if self.torch_device not in (target.device, source.device):
            raise DeviceError(f"{self} cannot copy from {source.device} to {target.device}")
        with self.on(stream), torch.inference_mode():  # or a slot that was made in that mode could not be written
            target.copy_(source, non_blocking=True)

    def gather(self, target: torch.Tensor, pieces: Sequence[tuple[int, torch.Tensor]], stream: Stream) -> None:
        """Queue copies of `(offset in target, source)` pieces, dozens to a launch, leaving the gaps untouched.

        All tensors are flat uint8 on this card, and the pieces ascend without overlap.
        """
        sizes: list[int] = []  # of a gap, a piece, a gap, and so on
        sources, end = [], 0
        for offset, source in pieces:
            _check_bytes(source)
            if size := source.numel():
                sizes += (offset - end, size)
                sources.append(source)
                end = offset + size
        _check_bytes(target)
        sizes.append(target.numel() - end)
        if min(sizes) < 0:
            raise DeviceError(f"the pieces must ascend without overlap inside the target's {target.numel()} bytes")
        if any(tensor.device != self.torch_device for tensor in (target, *sources)):
            raise DeviceError(f"a gather on {self} takes only tensors on that card")
        targets = target.split_with_sizes(sizes)[1::2]
        with self.on(stream), torch.inference_mode():
            for start in range(0, len(sources), _RANGES_PER_CALL):
                chunk = slice(start, start + _RANGES_PER_CALL)
                torch._foreach_copy_(targets[chunk], sources[chunk], non_blocking=True)

    def _or_current(self, stream: Stream | None) -> Stream:
        return self._api.current_stream(self.index) if stream is None else stream


def _check_bytes(tensor: torch.Tensor) -> None:
    if tensor.dtype is not torch.uint8 or tensor.ndim != 1 or not tensor.is_contiguous():
        raise DeviceError(f"bytes move as flat contiguous uint8, not as {tensor.dtype} with strides {tensor.stride()}")


def open_device(device: torch.device | str) -> Device:
    """The one `Device` of a card. A name without an index means the calling thread's current card."""
    kind, colon, number = str(device).partition(":")
    if kind not in VENDORS:
        raise DeviceError(f"{str(device)!r} is not a supported accelerator: use {' or '.join(VENDORS)}")
    vendor = VENDORS[kind]
    api = vendor.load()
    count = api.device_count()
    if not count:
        raise DeviceError(f"no {kind} device is available: check {vendor.visible_variable}, or {vendor.remedy}")
    if colon and not (number.isdecimal() and int(number) < count):
        raise DeviceError(f"there is no {device}: this process sees {kind}:0 to {kind}:{count - 1}")
    return _open(vendor, api, int(number) if colon else api.current_device())


@functools.cache
def _open(vendor: Vendor, api: Any, index: int) -> Device:
    return Device(vendor, api, index)


def list_devices() -> list[Device]:
    """Every card that this process sees."""
    found: list[Device] = []
    for vendor in VENDORS.values():
        with contextlib.suppress(DeviceError):
            found += [open_device(f"{vendor.kind}:{index}") for index in range(vendor.load().device_count())]
    return found
