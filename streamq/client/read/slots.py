"""Slots: the tensors that batches land in."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from itertools import pairwise

import torch

from streamq.devices import Device, DeviceFailed, Event, open_device
from streamq.errors import CapacityError, DeviceError, UsageError
from streamq.paths.driver import NO_MEMORY, Target
from streamq.paths.lanes import Lanes
from streamq.paths.steps import Steps, finish
from streamq.sizes import MiB, format_size, round_up

_ALIGN = 16  # the widest element


class Slot:
    """`card` is None in host memory."""

    card: Device | None = None

    def __init__(self) -> None:
        self._fences: list[Event] = []  # successive users may be on different streams

    def fence(self) -> None:
        """Called in the user's thread: whatever it has queued so far may still read or write the slot.

        It is part of closing, so it does not raise. The card remembers a failure, and then nothing more lands.
        """
        if self.card is not None:
            with contextlib.suppress(DeviceFailed):
                self._fences.append(self.card.record(receipt=False))

    def await_fence(self) -> Steps[None]:
        """Ends once the user's kernels are done with the batch before."""
        if self.card is not None:
            self.card.check()
            self.card.bind(own_thread=True)
            for fence in self._fences.copy():
                yield from self.card.until(fence)
                with contextlib.suppress(ValueError):  # a closing consumer may be waiting for it too
                    self._fences.remove(fence)

    def claim(self, nbytes: int, keys: list[str], lanes: Lanes) -> Target:
        """Room for a batch, after `await_fence`."""
        raise NotImplementedError


class UserSlot(Slot):
    def __init__(self, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            raise UsageError(f"a slot must be a dense tensor, not {type(tensor).__qualname__}")
        if not tensor.is_contiguous() or not tensor.numel():
            raise UsageError(f"a slot must be contiguous and not empty; this has shape {tuple(tensor.shape)}")
        if tensor.is_meta:
            raise UsageError("a slot on the meta device has no memory")
        super().__init__()
        self._tensor = tensor
        self.nbytes, self.address, self.device = tensor.nbytes, tensor.data_ptr(), tensor.device
        if self.address % _ALIGN:
            raise UsageError(f"a slot must begin on a {_ALIGN}-byte boundary: slice its tensor at a multiple of that")
        if tensor.is_cpu:
            flat = (
                tensor
                if tensor.dtype is torch.uint8 and tensor.ndim == 1
                else tensor.detach().view(-1).view(torch.uint8)
            )
            self._target = Target(self.device, flat.numpy().data)
        else:
            self.card = open_device(self.device)
            self._target = Target(self.device, NO_MEMORY, self.card.check_slot(tensor))
            self.fence()

    def claim(self, nbytes: int, keys: list[str], lanes: Lanes) -> Target:
        if nbytes > self.nbytes:
            raise CapacityError(
                f"a batch of {len(keys)} samples needs {nbytes} bytes ({format_size(nbytes)}), but its slot has "
                f"{self.nbytes}: register larger buffers, or ask for fewer samples",
                keys,
            )
        if self._tensor.data_ptr() != self.address:
            raise UsageError("a slot's tensor has been resized or moved since it was registered: register it again")
        return self._target


class _OwnSlot(Slot):
    """What `consume(device=)` uses. It grows to fit."""

    def __init__(self, card: Device) -> None:
        super().__init__()
        self.card: Device = card
        self._block: torch.Tensor | None = None

    def claim(self, nbytes: int, keys: list[str], lanes: Lanes) -> Target:
        if self._block is None or len(self._block) < nbytes:
            self._block = None
            with lanes.use(self.card) as lane:
                self._block = self.card.allocate(round_up(nbytes * 5 // 4 + 1, MiB), lane.stream)
        return Target(self.card.torch_device, NO_MEMORY, self._block)


class Buffers:
    """Slots, from `register_buffers`. Each holds one batch; they serve one open consumer at a time."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        if isinstance(tensors, torch.Tensor):
            raise UsageError("give a list of tensors, one for each slot")
        self._slots = [UserSlot(tensor) for tensor in tensors]
        if not self._slots:
            raise UsageError("give at least one tensor; with two, the next batch lands while one is in use")
        self.device: torch.device = self._slots[0].device
        if strays := [slot.device for slot in self._slots if slot.device != self.device]:
            raise DeviceError(f"one slot is on {self.device} and another on {strays[0]}: put them all on one device")
        spans = sorted((slot.address, slot.nbytes) for slot in self._slots)
        if any(one[0] + one[1] > two[0] for one, two in pairwise(spans)):
            raise UsageError("the slots overlap, so one batch would overwrite another")
        self._lock = threading.Lock()
        self._user: Claim | None = None

    def __len__(self) -> int:
        return len(self._slots)

    def _claim(self) -> Claim:
        with self._lock:
            before = self._user
            if before is not None and not before.ending:
                raise UsageError("these buffers serve another open consumer: close that, or register others")
            for slot in self._slots:
                slot.fence()
            self._user = Claim(list(self._slots), self._slots[0].card, None if before is None else before.ended)
            return self._user


class Claim:
    """One consumer's slots. It may write them once `predecessor` has ended."""

    def __init__(self, slots: list[Slot], card: Device | None, predecessor: Future[None] | None = None) -> None:
        self.slots = slots
        self.card = card
        self.predecessor = predecessor
        self.ending = False
        self.ended: Future[None] = Future()

    def give_up(self) -> None:
        """From now on another consumer may claim the slots."""
        self.ending = True

    def free(self) -> None:
        """Blocking, since a slot's memory must outlive the kernels that read it."""
        for slot in self.slots:
            try:
                finish(slot.await_fence())
            except DeviceError:
                assert slot.card is not None
                slot.card.keep(slot)
        self.slots = []

    def grow(self) -> Slot:
        """Only a consumer that registered no slots is sent more batches than it has."""
        assert self.card is not None
        self.slots.append(slot := _OwnSlot(self.card))
        return slot
