"""The DRAM tier: one anonymous shared-memory file that every client on the host maps.

It has no name, so it vanishes with its last user however they die, and the size of /dev/shm does not bound it.
"""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import takewhile

from streamq.errors import CapacityError
from streamq.sizes import HUGE_PAGE_BYTES, GiB, MiB, format_size, round_up
from streamq.tiers.allocator import Allocator, Growth
from streamq.tiers.host_memory import HostMemory, free_huge_bytes
from streamq.tiers.pages import MADV_COLLAPSE, advise, map_arena, memory_file, size_arena
from streamq.tiers.ssd import off_loop

_SPAN_PER_BUDGET = 8
_CHUNK_BYTES_MAX = 16 * MiB
_SPAN_BYTES_AMPLE = 1024 * GiB
_LOOK_EVERY_S = 0.25
_RETURNED_BYTES_MAX = 64 * MiB  # at a time, since the engine waits while the kernel takes pages back
_ON_LOOP_BYTES_MAX = 16 * MiB  # of fresh pages, which cost up to a few milliseconds a megabyte
_PIECE_BYTES = 8 * MiB  # that a thread sees to at a time, with the file locked
_COLLAPSE_PAUSE_S = 30.0  # a host that is short of huge pages makes each request wait while it compacts memory


def _open_huge(budget_bytes: int) -> int | None:
    # Below 32 pages, rounding to whole pages would cost too much of the budget.
    if not 32 * HUGE_PAGE_BYTES <= budget_bytes <= free_huge_bytes():
        return None
    try:
        return memory_file("streamq", hugetlb=True)
    except OSError:
        return None


def _span_bytes(budget_bytes: int) -> int:
    """A client maps the span twice, in 128 TiB of address space, so a large budget gets a smaller multiple."""
    return min(_SPAN_PER_BUDGET * budget_bytes, max(_SPAN_BYTES_AMPLE, 2 * budget_bytes))


def _pieces(start: int, end: int) -> Iterator[tuple[int, int]]:
    """They meet on the boundaries of huge pages."""
    firsts = range(start // _PIECE_BYTES * _PIECE_BYTES, end if end > start else 0, _PIECE_BYTES)
    return ((max(first, start), min(first + _PIECE_BYTES, end)) for first in firsts)


class Arena:
    def __init__(self, budget_bytes: int) -> None:
        huge = _open_huge(budget_bytes)
        self.huge_pages = huge is not None  # also set once the kernel gives any transparent ones
        self._collapse_after = math.inf if self.huge_pages else 0.0
        self.fd = memory_file("streamq") if huge is None else huge
        self.span_bytes = round_up(_span_bytes(budget_bytes), HUGE_PAGE_BYTES)
        size_arena(self.fd, self.span_bytes)
        self.memory = map_arena(self.fd, self.span_bytes)
        page_bytes = HUGE_PAGE_BYTES if self.huge_pages else mmap.PAGESIZE
        # Clients pin whole chunks for DMA, which would fault in any page that is not backed, behind the budget's back.
        self.chunk_bytes = min(max(1 << (budget_bytes // 16).bit_length() - 1, HUGE_PAGE_BYTES), _CHUNK_BYTES_MAX)
        self._backed: Counter[int] = Counter()
        self._partly_backed: set[int] = set()
        self._epoch = 1
        self.on_release: Callable[[int, int], None] = lambda start, end: None  # told before pages are released
        self.space = Allocator(self, budget_bytes, self.span_bytes, page_bytes, self.chunk_bytes)
        self.full_budget_bytes = self.space.budget_bytes
        self._host = HostMemory()
        # The hugetlb pool is not the host's to use, and a small budget is not what would exhaust the host.
        self._assured_bytes = budget_bytes if huge is not None else self._host.spared_bytes
        self._look_at = 0.0

    def follow_host(self, now: float) -> None:
        """Keep the budget within what the host's other processes leave, and hand back idle pages that they need.

        Writers then wait, or units spill, where the kernel or Ray would have killed a process of the job.
        """
        space = self.space
        if now >= self._look_at and self.full_budget_bytes > self._assured_bytes:
            self._look_at = now + _LOOK_EVERY_S
            with contextlib.suppress(OSError):  # with no descriptor to spare for a look, the budget stays as it is
                room = max(space.resident_bytes + self._host.spare_bytes(), self._assured_bytes)
                space.budget_bytes = min(round_up(room, HUGE_PAGE_BYTES), self.full_budget_bytes)
        space.trim(_RETURNED_BYTES_MAX)

    def epoch_of(self, start: int, nbytes: int) -> int:
        """0 if the range's chunks lack pages, and so must not be pinned. Else a number that each release raises."""
        chunks = range(start // self.chunk_bytes, (start + nbytes - 1) // self.chunk_bytes + 1)
        return self._epoch if all(self._backed[chunk] == self.chunk_bytes for chunk in chunks) else 0

    @property
    def common_epoch(self) -> int:
        """That of every range in use, or 0 if they may differ."""
        return 0 if self._partly_backed else self._epoch

    def allocate(self, nbytes: int, align: int = 1) -> int | None:
        try:
            return self.space.allocate(nbytes, align)
        except OSError as error:
            raise self._shortage(error) from error

    def begin_growth(self, nbytes: int, align: int = 1) -> Growth | None:
        """If that much would take long to `allocate`: a range for it, which is usable after `grow`."""
        growth = self.space.begin_growth(nbytes, align) if nbytes > _ON_LOOP_BYTES_MAX else None
        for start, end in growth.released if growth else ():
            self._forget_pages(start, end)
        return growth

    async def grow(self, growth: Growth, nbytes: int, is_wanted: Callable[[], bool] = lambda: True) -> bool:
        """See to its pages in another thread. Returns whether its first `nbytes` are now allocated."""
        start, end = growth.start, growth.end
        for released in growth.released:
            for piece in _pieces(*released):
                await off_loop(self._punch, *piece)
        shortage, backed = None, start
        try:
            for piece in takewhile(lambda _: is_wanted(), _pieces(start, end)):
                await off_loop(self._fill, *piece)
                backed = piece[1]
        except OSError as error:
            shortage = error
        for piece in _pieces(start, backed) if backed < end else ():
            await off_loop(self._punch, *piece)
        self.space.end_growth(growth, backed=backed == end)
        if shortage is not None:
            raise self._shortage(shortage) from shortage
        if backed == end:
            self._count(start, end, 1)
            self.space.free(start + nbytes, end - start - nbytes)
        return backed == end

    def back(self, start: int, nbytes: int) -> None:
        self._fill(start, start + nbytes)
        self._count(start, start + nbytes, 1)

    def release(self, start: int, nbytes: int) -> None:
        self._forget_pages(start, start + nbytes)
        self._punch(start, start + nbytes)

    def _shortage(self, error: OSError) -> CapacityError:
        return CapacityError(
            f"the host has no shared memory beyond {format_size(self.space.resident_bytes)} ({error.strerror}), "
            f"though the budget is {format_size(self.space.budget_bytes)}: lower memory="
        )

    def _fill(self, start: int, end: int) -> None:
        try:
            self._collapse(start, end)
            # Claiming the pages now makes a shortage an error here, not a SIGBUS in whoever touches them first.
            os.posix_fallocate(self.fd, start, end - start)
        except OSError:
            self._punch(start, end)
            raise

    def _punch(self, start: int, end: int) -> None:
        advise(self.memory[start:end], mmap.MADV_REMOVE)

    def _forget_pages(self, start: int, end: int) -> None:
        self.on_release(start, end)
        self._count(start, end, -1)
        self._epoch += 1

    def _collapse(self, start: int, end: int) -> None:
        """Put transparent huge pages behind the whole ones in an empty range, for as long as the kernel has them."""
        if time.monotonic() < self._collapse_after:
            return
        for first in range(round_up(start, HUGE_PAGE_BYTES), end - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES):
            os.posix_fallocate(self.fd, first, mmap.PAGESIZE)  # it needs one small page to start from, and copies each
            try:
                advise(self.memory[first : first + HUGE_PAGE_BYTES], MADV_COLLAPSE)
            except OSError as error:
                if error.errno == errno.EAGAIN:  # that page was busy
                    continue
                self._collapse_after = time.monotonic() + _COLLAPSE_PAUSE_S
                return
            self.huge_pages = True

    def _count(self, start: int, end: int, sign: int) -> None:
        step = self.chunk_bytes
        for first in range(start // step * step, end, step):
            self._backed[first // step] += sign * (min(end, first + step) - max(start, first))
            is_partial = 0 < self._backed[first // step] < step
            (self._partly_backed.add if is_partial else self._partly_backed.discard)(first // step)
