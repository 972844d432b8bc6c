"""Side streams, each with its recycled staging and scratch memory, and the copies that every card path is made of."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from streamq.devices import Device, Event, Staging, Stream
from streamq.errors import DeviceError
from streamq.paths import pins
from streamq.paths.driver import Target
from streamq.paths.steps import Steps, finish
from streamq.sizes import KiB, MiB, round_up
from streamq.units.format import ALIGN

STAGING_BYTES = 4 * MiB
_STAGING_BLOCKS = 2
_WINDOW_BYTES_MAX = 64 * MiB
_GAP_BYTES_MAX = 64 * KiB  # moving this much waste is cheaper than starting another transfer

Range = tuple[int, int, int]  # an offset in the source, an offset in the target, a length


class Window(NamedTuple):
    """Ranges that lie close together in their source, so that one transfer moves them all."""

    start: int
    end: int
    ranges: list[Range]


def windows(ranges: Sequence[Range]) -> list[Window]:
    found, first, last, some = list[Window](), 0, 0, list[Range]()
    for item in sorted(ranges):
        start, end = item[0], max(item[0] + item[2], last)
        if some and (start - last > _GAP_BYTES_MAX or end - first > _WINDOW_BYTES_MAX):
            found.append(Window(first, last, some))
            some, end = [], start + item[2]
        first, last = first if some else start, end
        some.append(item)
    return [*found, Window(first, last, some)] if some else found


def tensor_of(target: Target) -> torch.Tensor:
    if target.tensor is None:
        raise DeviceError("the buffer is not on a card")
    return target.tensor


class Lane:
    """One thread uses it at a time. Its work is in order, so scratch memory can be reused with no wait."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._stream = device.stream()
        self._drained = True
        self._staged = False  # since it was last drained
        self._scratch: torch.Tensor | None = None
        self._staging: deque[tuple[Staging, Event | None]] = deque()

    @property
    def stream(self) -> Stream:
        """Ask again for each piece of work, so that `drain` knows of it."""
        self._drained = False
        return self._stream

    def scratch(self, nbytes: int) -> torch.Tensor:
        if self._scratch is None or len(self._scratch) < nbytes:
            self._scratch = None
            self._scratch = self.device.allocate(round_up(nbytes * 9 // 8, MiB), self.stream)
        return self._scratch[:nbytes]

    @contextlib.contextmanager
    def lending_scratch(self) -> Iterator[None]:
        """Around a receive into scratch memory. If it fails and cannot be aborted, the bytes may still come."""
        try:
            yield
        except BaseException:
            if not self.device.vendor.aborts_transfers:
                self.device.keep(self._scratch)
                self._scratch = None
            raise

    def staging(self) -> Staging:
        """The pinned block that has rested longest, once its last transfer is done. Queue its next one at once."""
        if self._staged:  # this marks the end of the transfer with the block before
            self._staging[-1] = self._staging[-1][0], self.device.record(self._stream)
        if len(self._staging) < _STAGING_BLOCKS:
            self._staging.append((Staging(self.device, STAGING_BYTES), None))
        else:
            self._staging.rotate(-1)
        block, busy = self._staging[-1]
        if busy is not None:
            self.device.wait(busy)
        self._staged = True
        return block

    def copy(self, target: torch.Tensor, source: torch.Tensor, cuts: Sequence[int] = ()) -> None:
        """One transfer, and one more for each offset in `cuts`."""
        if not cuts:
            self.device.copy(target, source, self.stream)
            return
        for into, out_of in zip(target.tensor_split(list(cuts)), source.tensor_split(list(cuts)), strict=True):
            self.device.copy(into, out_of, self.stream)

    def scatter(self, target: torch.Tensor, source: torch.Tensor, ranges: Sequence[Range]) -> None:
        """Within the card, in a few launches."""
        self.device.scatter(target, source, ranges, self.stream)

    def pull(self, target: Target, source: torch.Tensor, spans: Sequence[Window], step: int | None = None) -> None:
        """One transfer per window of another memory, cut at multiples of `step`; then scattered on the card."""
        tensor, pending, filled = tensor_of(target), list[Range](), 0
        # A window that goes in place also writes its padding, where a shorter or a bounced one may belong.
        ordered = sorted([(not _is_in_place(w, target.exclusive), w.start - w.end, w) for w in spans])
        needed = sum([round_up(-less, ALIGN) for bounced, less, _ in ordered if bounced])
        scratch = self.scratch(min(needed, _WINDOW_BYTES_MAX)) if needed else tensor
        for bounced, _, (start, end, ranges) in ordered:
            cuts = range(step - start % step, end - start, step) if step else ()
            if not bounced:
                self.copy(tensor[ranges[0][1] : ranges[0][1] + end - start], source[start:end], cuts)
                continue
            if filled + end - start > len(scratch):
                self.scatter(tensor, scratch, pending)
                pending, filled = [], 0
            self.copy(scratch[filled : filled + end - start], source[start:end], cuts)
            pending += [(filled + offset - start, at, nbytes) for offset, at, nbytes in ranges]
            filled += round_up(end - start, ALIGN)
        if pending:
            self.scatter(tensor, scratch, pending)

    def drain(self) -> None:
        if not self._drained:
            finish(self.draining())

    def draining(self) -> Steps[None]:
        yield from self.device.until(self.device.record(self._stream))
        self._drained, self._staged = True, False
        self._staging = deque([(block, None) for block, _ in self._staging])
        if self._scratch is not None and len(self._scratch) > 2 * _WINDOW_BYTES_MAX:
            self._scratch = None

    def close(self) -> None:
        if self.device.failure is not None:
            self.device.keep(self)
            return
        self.device.bind()
        while self._staging:
            self._staging.pop()[0].close()


def _is_in_place(window: Window, exclusive: bool) -> bool:
    """Whether the window already has the target's layout, with nothing between its ranges but a column's padding."""
    offset, at, _ = window.ranges[0]
    end = at
    for start, target, nbytes in window.ranges:
        if start - offset != target - at or target not in (end, round_up(end, ALIGN) if exclusive else end):
            return False
        end = target + nbytes
    return True


class Lanes:
    """A client's lanes. Concurrent moves take different ones."""

    def __init__(self) -> None:
        self._idle: dict[Device, list[Lane]] = {}
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._busy = 0
        self._closed = False

    @contextlib.contextmanager
    def use(self, device: Device) -> Iterator[Lane]:
        """For worker threads. However the block ends, what it queued is done by then, or the card has failed."""
        device.check()
        device.bind(own_thread=True)
        with self._lock:
            if self._closed:
                raise DeviceError("this client is closed")
            idle = self._idle.setdefault(device, [])
            lane = idle.pop() if idle else Lane(device)
            self._busy += 1
        try:
            yield lane
        finally:
            try:
                lane.drain()
            finally:
                with self._lock:
                    idle.append(lane)
                    self._busy -= 1
                    if self._closed:
                        self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._busy)
        for lanes in self._idle.values():
            while lanes:
                lanes.pop().close()
        pins.release(self)
