"""Private memory for batches, recycled: a fresh page costs ten times as much as the copy into it."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections import deque

import numpy as np

from streamq.errors import CapacityError
from streamq.sizes import GiB, KiB, format_size, round_up

_POOLED_BYTES_MIN = 128 * KiB  # malloc recycles smaller blocks by itself
_IDLE_BLOCKS_MAX = 8
_IDLE_BYTES_MAX = 2 * GiB


class HostPool:
    def __init__(self) -> None:
        self._idle: deque[mmap.mmap] = deque(maxlen=_IDLE_BLOCKS_MAX)

    def take(self, nbytes: int) -> memoryview:
        """The block comes back when this view is collected, so whatever uses the bytes must refer to the view."""
        if nbytes < _POOLED_BYTES_MIN:
            return memoryview(np.empty(nbytes, np.uint8))  # type: ignore[arg-type]
        block = self._reuse(nbytes) or self._map(nbytes)
        memory = memoryview(block)[:nbytes]
        weakref.finalize(memory, self._give_back, block).atexit = False
        return memory

    def clear(self) -> None:
        self._idle = deque(maxlen=0)

    def _reuse(self, nbytes: int) -> mmap.mmap | None:
        for block in sorted(self._idle.copy(), key=len):
            if nbytes <= len(block) <= 2 * nbytes:
                with contextlib.suppress(ValueError, IndexError):  # another thread was first
                    self._idle.remove(block)
                    return block
        return None

    def _map(self, nbytes: int) -> mmap.mmap:
        # The slack lets the next batch, which may be a little longer, use the same block.
        try:
            block = mmap.mmap(-1, round_up(nbytes * 9 // 8, mmap.PAGESIZE), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError):
            raise CapacityError(
                f"this process cannot get {format_size(nbytes)} of memory for one batch or put"
            ) from None
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
        return block

    def _give_back(self, block: mmap.mmap) -> None:
        self._idle.append(block)
        with contextlib.suppress(IndexError):
            while len(self._idle) > 2 and sum(map(len, self._idle.copy())) > _IDLE_BYTES_MAX:
                self._idle.popleft()
