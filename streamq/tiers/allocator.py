"""Decides which bytes of the arena are in use, which are free but warm, and which have no pages. It does no I/O.

The address space is several times the budget and only the pages behind it are budgeted, so a survivor in the middle
of the arena does not block a large request: warm pages elsewhere are released, and fresh ones are mapped in a row.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Protocol

from streamq.sizes import HUGE_PAGE_BYTES, KiB, MiB, round_up

_BLOCK = 4 * KiB
_ON_BLOCK_BYTES_MIN = 256 * KiB


class Pages(Protocol):
    def back(self, start: int, nbytes: int) -> None:
        """Put memory behind a range, or raise OSError."""

    def release(self, start: int, nbytes: int) -> None: ...


class Extents:
    """Disjoint ranges. Neighbours merge, so the order in which they were added does not matter."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []

    def add(self, start: int, end: int) -> None:
        if start == end:
            return
        if start in self._start_of:
            start = self._start_of[start]
            self.remove(start)
        if end in self._end_of:
            end = self.remove(end)
        self._end_of[start], self._start_of[end] = end, start
        insort(self._by_size, (end - start, start))
        self.nbytes += end - start

    def remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        self.nbytes -= end - start
        return end

    def take(self, nbytes: int, align: int = 1) -> int | None:
        """Cut `nbytes` from the front of the smallest range that has them at a multiple of `align`."""
        for index in range(bisect_left(self._by_size, (nbytes, 0)), len(self._by_size)):
            size, start = self._by_size[index]
            if (skip := -start % align) + nbytes <= size:
                self.add(start + skip + nbytes, self.remove(start))
                self.add(start, start + skip)
                return start + skip
        return None

    def largest_first(self) -> Iterator[tuple[int, int]]:
        return ((start, start + size) for size, start in reversed(self._by_size))


class Allocator:
    def __init__(
        self, pages: Pages, budget_bytes: int, span_bytes: int, page_bytes: int, growth_bytes: int = 2 * MiB
    ) -> None:
        self.budget_bytes = budget_bytes // page_bytes * page_bytes
        self.used_bytes = 0
        self.gentle = False  # grow by one huge page at a time, so that no single write waits long for fresh ones
        self._pages = pages
        self._page_bytes = page_bytes
        self._growth_bytes = max(growth_bytes, page_bytes)
        self._warm = Extents()
        self._cold = Extents()
        self._end = span_bytes // page_bytes * page_bytes
        self._cold.add(0, self._end)

    @property
    def resident_bytes(self) -> int:
        return self.used_bytes + self._warm.nbytes

    def allocate(self, nbytes: int, align: int = 1) -> int | None:
        """An offset, or None if the budget has no room. `align` is at most a page."""
        start = self._take(nbytes, align)
        if start is None and self.used_bytes + nbytes <= self.budget_bytes and self._grow(nbytes):
            start = self._take(nbytes, align)
        if start is not None:
            self.used_bytes += nbytes
        return start

    def free(self, start: int, nbytes: int) -> None:
        self.used_bytes -= nbytes
        self._warm.add(start, start + nbytes)

    def trim(self, most_bytes: int) -> None:
        """After the budget was lowered, release the warm pages beyond it, whole huge ones only."""
        page = max(HUGE_PAGE_BYTES, self._page_bytes)
        excess = round_up(min(self.resident_bytes - self.budget_bytes, most_bytes), page)
        while excess > 0 and not self._shrink(excess, page):
            excess = excess // 2 // page * page

    def backed_around(self, offset: int) -> tuple[int, int]:
        """The start and the end of the run of pages that a byte in use lies in."""
        cold = list(self._cold.largest_first())
        first = max((end for _, end in cold if end <= offset), default=0)
        return first, min((start for start, _ in cold if start > offset), default=self._end)

    def _take(self, nbytes: int, align: int) -> int | None:
        """Align a large unit to a block if possible: direct I/O can then load another into the hole it leaves."""
        start = self._warm.take(nbytes, max(align, _BLOCK)) if nbytes >= _ON_BLOCK_BYTES_MIN else None
        return self._warm.take(nbytes, align) if start is None else start

    def _grow(self, nbytes: int) -> bool:
        needed, spare = round_up(nbytes, self._page_bytes), self.budget_bytes - self.resident_bytes
        huge = max(HUGE_PAGE_BYTES, self._page_bytes)
        # To make room, release whole huge pages if possible. Splitting one slows copies and disk I/O from then on.
        if needed > spare and not (
            self._shrink(round_up(round_up(needed, huge) - spare, huge), huge)
            or self._shrink(needed - spare, self._page_bytes)
        ):
            return False
        grain = min(huge, self._growth_bytes) if self.gentle else self._growth_bytes
        step = min(round_up(self.resident_bytes + needed, grain), self.budget_bytes) - self.resident_bytes
        start = self._cold.take(step, huge if step >= huge else 1)
        if start is None and (start := self._cold.take(step)) is None:
            return False
        try:
            self._pages.back(start, step)
        except OSError:
            self._cold.add(start, start + step)
            raise
        self._warm.add(start, start + step)
        return True

    def _shrink(self, excess: int, page: int) -> bool:
        """Release `excess` bytes of whole warm pages, or nothing if there are not that many."""
        chosen = []
        for start, end in self._warm.largest_first():
            if excess <= 0 or end - start < page:
                break
            last = end // page * page
            first = max(round_up(start, page), last - excess)
            if first < last:
                chosen.append((start, first, last))
                excess -= last - first
        if excess > 0:
            return False
        for start, first, last in chosen:
            end = self._warm.remove(start)
            self._warm.add(start, first)
            self._warm.add(last, end)
            self._pages.release(first, last - first)
            self._cold.add(first, last)
        return True
