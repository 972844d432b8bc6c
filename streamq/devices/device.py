"""A card: its identity, streams, events, memory and copies. Nothing here synchronises the whole device.

Work counts only once it is known to have run. Events are polled, so that every wait has an end. On an NPU, the user's
work goes through a queue that discards everything behind an op that fails to launch, calls its events done, and raises
the error once, in whichever thread uses it next. So streamq's own streams bypass that queue, and an event on the
user's stream comes with a receipt: a byte that the card writes to the host just ahead of it.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import torch

from streamq import threads
from streamq.devices.vendors import VENDORS, Vendor
from streamq.errors import CapacityError, DeviceError, StreamqError

Stream: TypeAlias = Any  # the vendor's own object, opaque outside this package

PATIENCE_S = 600.0  # torch's own for a collective, in which a healthy card may be waiting for a late rank
_POLL_S_MAX = 0.005
_POLLS_PER_WAIT = 16  # a pause is this part of the wait so far, which bounds the delay that polling adds
_RANGES_PER_CALL = 4096  # torch_npu keeps a batch's descriptors on the stack
_AS_IT_IS = contextlib.nullcontext()

_log = logging.getLogger(__name__)


class DeviceFull(DeviceError, CapacityError):
    """A card is out of memory."""


class DeviceFailed(DeviceError):
    """The card is of no more use to this process, by any path."""


class DeviceLate(DeviceError):
    """The user's own work on a card has not ended. Nothing of streamq's is in flight, so a later try is safe."""


class _Marker:
    """A vendor's event, and a receipt if it has needed one. They are recycled: destroying an event on an NPU goes
    through the task queue, and swallows the error that the user should get."""

    def __init__(self, event: Any) -> None:
        self.event = event
        self.queued = False  # its last record may be in the task queue, from where it would overwrite a newer one

    @functools.cached_property
    def receipt(self) -> tuple[torch.Tensor, memoryview]:
        with torch.inference_mode(False):  # or it could be written only in that mode
            tensor = torch.empty(1, dtype=torch.uint8, device="cpu", pin_memory=True)
        return tensor, tensor.numpy().data


class Event:
    """A point in the work of a stream, which is either the user's or streamq's own."""

    __slots__ = ("_checked", "_device", "_done", "_marker", "is_users", "recorded_at")

    def __init__(self, device: Device, marker: _Marker, is_users: bool, checked: bool) -> None:
        self._device, self._marker, self.is_users = device, marker, is_users
        self._checked, self._done = checked, False
        self.recorded_at = time.monotonic()

    def __del__(self) -> None:
        self._device._spare.append(self._marker)

    def query(self) -> bool:
        """Whether all the work before it has run. Raises `DeviceFailed` if some never will."""
        if self._done:
            return True
        device, marker = self._device, self._marker
        device.check()
        try:
            if not marker.event.query():
                return False
            if device.vendor.has_task_queue:
                marker.event.synchronize()  # it returns at once, and is what reports a kernel that died
        except RuntimeError as error:
            device.fail(str(error))
        if self._checked and not marker.receipt[1][0]:
            device.fail("an op failed to launch, and the work behind it was discarded")
        self._done, marker.queued = True, False
        return True


class _Thread(threading.local):
    card: Device | None = None  # set only in streamq's own threads


_thread = _Thread()


class Device:
    """One card. Copies are asynchronous: keep both sides alive and unchanged until a later event is done."""

    def __init__(self, vendor: Vendor, api: Any, index: int) -> None:
        self.vendor = vendor
        self.index = index
        self.torch_device = torch.device(vendor.kind, index)
        self.failure: str | None = None
        self.turn = threading.Lock()  # for links, where they must take turns
        self._api = api
        self._spare: deque[_Marker] = deque()
        self._kept: list[object] = []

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

    def check(self) -> None:
        if self.failure is not None:
            raise DeviceFailed(f"{self} has failed, so restart this process: {self.failure}")

    def fail(self, why: str) -> NoReturn:
        if self.failure is None:
            self.failure = why
            _log.error("%s has failed: %s", str(self), why)
        self.check()
        raise AssertionError

    def keep(self, thing: object) -> None:
        """Never free `thing`, which work that cannot be stopped may still be using."""
        self._kept.append(thing)

    def bind(self, *, own_thread: bool = False) -> None:
        """Make this the calling thread's card. Every worker thread does so before anything else.

        In streamq's own threads, `on` then leaves its stream current, which saves most of its cost. A user's thread,
        which may come here to close something, always gets its stream back.
        """
        if own_thread and _thread.card is self:
            return
        self._api.set_device(self.index)
        if _thread.card is not None or (own_thread and threads.current.role):
            _thread.card = self

    def stream(self) -> Stream:
        """A side stream. They come from a small pool and can alias, so keep the few that you need."""
        return self.vendor.side_stream(self.index)

    def on(self, stream: Stream | None) -> contextlib.AbstractContextManager[Any]:
        """Queue the block's torch calls on `stream`. The setting is per thread: never `await` inside."""
        if stream is None:
            return _AS_IT_IS
        if _thread.card is not None:
            self._api.set_stream(stream)
            return _AS_IT_IS
        return self._api.stream(stream)  # type: ignore[no-any-return]

    def record(self, stream: Stream | None = None, *, receipt: bool = True) -> Event:
        """An event behind all that is queued on a side `stream`, or else on the user's current one.

        With no `receipt`, the user's event says only that the work is over, and not that it ran.
        """
        self.check()
        try:
            marker = self._marker()
            marker.queued = stream is None and self.vendor.has_task_queue
            if checked := receipt and marker.queued:
                marker.receipt[1][0] = 0
                marker.receipt[0].copy_(self._one, non_blocking=True)
            marker.event.record(self._or_current(stream))
        except RuntimeError as error:
            self.fail(str(error))
        return Event(self, marker, stream is None, checked)

    def order_after(self, event: Event, stream: Stream | None = None) -> None:
        """Hold back later work on `stream` until `event`, which must be this card's."""
        if event.is_users and self.vendor.has_task_queue:  # a side stream cannot wait for what is still in the queue
            self.wait(event)
        else:
            self._or_current(stream).wait_event(event._marker.event)

    def until(self, event: Event, since: float | None = None) -> Generator[tuple[float], None, None]:
        """Ends once `event` is done. Until then it yields how many seconds to pause for. Patience runs `since`."""
        if event.query():
            return
        began = time.monotonic()
        deadline = (began if since is None else since) + PATIENCE_S
        while (now := time.monotonic()) < deadline:
            yield (min((now - began) / _POLLS_PER_WAIT, _POLL_S_MAX),)
            if event.query():
                return
        if event.is_users:
            why = "it may be hung, or an earlier op has failed"
            raise DeviceLate(f"the work on this process's stream of {self} has not ended in {PATIENCE_S:g} s: {why}")
        self.fail(f"a copy has not ended in {PATIENCE_S:g} s")

    def wait(self, event: Event) -> None:
        """Block this thread, without the GIL, until `event`. Events behind one hang all give up at about one time."""
        for (pause_s,) in self.until(event, event.recorded_at):
            time.sleep(pause_s)

    def allocate(self, nbytes: int, stream: Stream | None = None, align: int = 1) -> torch.Tensor:
        """Uninitialised bytes that belong to `stream`, by default the current one.

        Work queued there may still be using the memory, so another stream must first wait for an event of `stream`.
        """
        with self.failing(f"{nbytes} bytes were asked for"), self.on(stream):
            block = torch.empty(nbytes + align - 1, dtype=torch.uint8, device=self.torch_device)
        return block if align == 1 else block.narrow(0, -block.data_ptr() % align, nbytes)

    @contextlib.contextmanager
    def failing(self, what: str) -> Iterator[None]:
        """Turn the runtime's errors into ours."""
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, StreamqError):
                raise
            if "Inner error" in str(error):  # the task queue's, which is raised only this once
                self.fail(str(error))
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
        self.check_format(tensor)
        return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)

    def check_format(self, tensor: torch.Tensor) -> None:
        if found := self.vendor.private_format(tensor):
            remedy = "use torch.empty, or torch_npu.npu_format_cast(tensor, 2)"
            raise DeviceError(f"the tensor on {self} has the private format {found}: {remedy}")

    def copy(self, target: torch.Tensor, source: torch.Tensor, stream: Stream) -> None:
        """Queue one transfer between flat uint8 tensors. A host side must lie within one pinned range."""
        _check_bytes(target)
        _check_bytes(source)
        if target.numel() != source.numel():
            raise DeviceError(f"cannot copy {source.numel()} bytes into {target.numel()}")
        if self.torch_device not in (target.device, source.device):
            raise DeviceError(f"{self} cannot copy from {source.device} to {target.device}")
        with self.on(stream), torch.inference_mode() if target.is_inference() else _AS_IT_IS:
            target.copy_(source, non_blocking=True)

    def scatter(
        self, target: torch.Tensor, source: torch.Tensor, ranges: Sequence[tuple[int, int, int]], stream: Stream
    ) -> None:
        """Queue copies of (offset in source, offset in target, length), dozens to a launch, leaving the gaps untouched.

        Both tensors are flat uint8 on this card. Ranges may overlap in the source, but not in the target.
        """
        _check_bytes(target)
        _check_bytes(source)
        if not target.device == source.device == self.torch_device:
            raise DeviceError(f"a scatter on {self} takes only tensors on that card")
        ranges = sorted([item for item in ranges if item[2]])
        by_target = sorted(range(len(ranges)), key=lambda index: ranges[index][1])
        targets = _split(target, [ranges[index][1:] for index in by_target])
        if targets is None or (ranges and not 0 <= ranges[0][0] <= max([a + n for a, _, n in ranges]) <= len(source)):
            raise DeviceError("the ranges must lie inside both tensors, and not overlap in the target")
        sources = _split(source, [item[::2] for item in ranges]) or [source.narrow(0, *item[::2]) for item in ranges]
        sources = [sources[index] for index in by_target]
        with self.on(stream), torch.inference_mode():
            for start in range(0, len(sources), _RANGES_PER_CALL):
                chunk = slice(start, start + _RANGES_PER_CALL)
                torch._foreach_copy_(targets[chunk], sources[chunk], non_blocking=True)

    def _marker(self) -> _Marker:
        with contextlib.suppress(IndexError):
            marker = self._spare.popleft()
            if not marker.queued or marker.event.query():
                return marker
            self._spare.append(marker)
        self.keep(marker := _Marker(self._api.Event()))
        return marker

    @functools.cached_property
    def _one(self) -> torch.Tensor:
        """What receipts are copied from. A side stream makes it, so that this waits for none of the user's work."""
        with self._api.device(self.index), self._api.stream(self.stream()):
            return torch.ones(1, dtype=torch.uint8, device="cpu").to(self.torch_device)

    def _or_current(self, stream: Stream | None) -> Stream:
        return self._api.current_stream(self.index) if stream is None else stream


def _split(tensor: torch.Tensor, spans: list[tuple[int, int]]) -> list[torch.Tensor] | None:
    """Views of ascending (offset, length) spans, in one call. None if they overlap or do not fit."""
    sizes, wanted, end = list[int](), list[int](), 0
    for offset, nbytes in spans:
        if offset != end:
            sizes.append(offset - end)
        wanted.append(len(sizes))
        sizes.append(nbytes)
        end = offset + nbytes
    sizes.append(tensor.numel() - end)
    if min(sizes) < 0:
        return None
    views = tensor.split_with_sizes(sizes)
    return [views[index] for index in wanted]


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
