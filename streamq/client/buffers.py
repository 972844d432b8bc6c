"""A consumer's own tensors, as slots for batches."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from itertools import pairwise

import torch

from streamq.errors import UsageError
from streamq.paths.driver import Target

_ALIGN = 16  # the widest element


class Slot:
    def __init__(self, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            raise UsageError(f"a slot must be a dense tensor, not {type(tensor).__qualname__}")
        if not tensor.is_contiguous() or not tensor.numel():
            raise UsageError(f"a slot must be contiguous and not empty; this has shape {tuple(tensor.shape)}")
        if not tensor.is_cpu:
            raise UsageError(f"no path reaches a slot on {tensor.device}")
        if tensor.data_ptr() % _ALIGN:
            raise UsageError(f"a slot must begin on a {_ALIGN}-byte boundary: slice its tensor at a multiple of that")
        self._bytes = tensor.detach().view(-1).view(torch.uint8)
        self.nbytes = tensor.nbytes
        self.address = tensor.data_ptr()
        self.target = Target(tensor.device, self._bytes.numpy().data)

    def tensor(self, at: int, nbytes: int, dtype: torch.dtype) -> torch.Tensor:
        return self._bytes[at : at + nbytes].view(dtype)


class Buffers:
    """Slots, from `register_buffers`. Each holds one batch; they serve one open consumer at a time."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        if isinstance(tensors, torch.Tensor):
            raise UsageError("give a list of tensors, one for each slot")
        self._slots = [Slot(tensor) for tensor in tensors]
        if not self._slots:
            raise UsageError("give at least one tensor; with two, the next batch lands while one is in use")
        spans = sorted((str(slot.target.device), slot.address, slot.nbytes) for slot in self._slots)
        if any(one[0] == two[0] and one[1] + one[2] > two[1] for one, two in pairwise(spans)):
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
            self._user = Claim(self._slots, None if before is None else before.ended)
            return self._user


class Claim:
    """One consumer's use of some buffers. It may write them once `predecessor` has ended."""

    def __init__(self, slots: list[Slot], predecessor: Future[None] | None) -> None:
        self.slots = slots
        self.predecessor = predecessor
        self.ending = False
        self.ended: Future[None] = Future()
