"""Decides which bytes of the arena are in use, which are free but warm, and which have no pages. It does no I/O.

The address space is several times the budget and only the pages behind it are budgeted, so a survivor in the middle
of the arena does not block a large request: warm pages elsewhere are released, and fresh ones are mapped in a row.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import NamedTuple, Protocol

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

    def find(self, nbytes: int, align: int) -> int | None:
        """The start of the smallest range that has `nbytes` at a multiple of `align`."""
        for index in range(bisect_left(self._by_size, (nbytes, 0)), len(self._by_size)):
            size, start = self._by_size[index]
            if -start % align + nbytes <= size:
                return start
        return None

    def take(self, nbytes: int, align: int = 1) -> int | None:
        """Cut them from the front of that range."""
        if (start := self.find(nbytes, align)) is None:
            return None
        first = round_up(start, align)
        self.add(first + nbytes, self.remove(start))
        self.add(start, first)
        return first

    def largest_first(self) -> Iterator[tuple[int, int]]:
        return ((start, start + size) for size, start in reversed(self._by_size))


class Growth(NamedTuple):
    """The work on pages that makes a new range usable. Until it is done, the whole range counts as in use."""

    released: list[tuple[int, int]]  # first, to stay within the budget. Each has a start and an end
    start: int
    end: int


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
        self._growths: list[Growth] = []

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

    def begin_growth(self, nbytes: int, align: int = 1) -> Growth | None:
        """For a caller that sees to the pages itself. With None, `allocate` has no new ones to wait for, or no room."""
        if self._warm.find(nbytes, align) is not None or self.used_bytes + nbytes > self.budget_bytes:
            return None
        if (released := self._room_for(nbytes)) is None:
            return None
        if (grown := self._take_cold(nbytes)) is None:
            for start, end in released:
                self._warm.add(start, end)
            return None
        self._growths.append(growth := Growth(released, *grown))
        self.used_bytes += growth.end - growth.start
        return growth

    def end_growth(self, growth: Growth, *, backed: bool) -> None:
        """If it has its pages, its range is the caller's to use or to free."""
        self._growths.remove(growth)
        for start, end in growth.released:
            self._cold.add(start, end)
        if not backed:
            self.used_bytes -= growth.end - growth.start
            self._cold.add(growth.start, growth.end)

    def free(self, start: int, nbytes: int) -> None:
        self.used_bytes -= nbytes
        self._warm.add(start, start + nbytes)

    def trim(self, most_bytes: int) -> None:
        """After the budget was lowered, release the warm pages beyond it, whole huge ones only."""
        page = max(HUGE_PAGE_BYTES, self._page_bytes)
        excess = round_up(min(self.resident_bytes - self.budget_bytes, most_bytes), page)
        while excess > 0 and (released := self._take_warm_pages(excess, page)) is None:
            excess = excess // 2 // page * page
        self._release(released if excess > 0 and released else [])

    def backed_around(self, offset: int) -> tuple[int, int]:
        """The start and the end of the run of pages that a byte in use lies in."""
        changing = (span for growth in self._growths for span in (*growth.released, growth[1:]))
        cold = [*self._cold.largest_first(), *changing]
        first = max((end for _, end in cold if end <= offset), default=0)
        return first, min((start for start, _ in cold if start > offset), default=self._end)

    def _take(self, nbytes: int, align: int) -> int | None:
        """Align a large unit to a block if possible: direct I/O can then load another into the hole it leaves."""
        start = self._warm.take(nbytes, max(align, _BLOCK)) if nbytes >= _ON_BLOCK_BYTES_MIN else None
        return self._warm.take(nbytes, align) if start is None else start

    def _grow(self, nbytes: int) -> bool:
        if (released := self._room_for(nbytes)) is None:
            return False
        self._release(released)
        if (grown := self._take_cold(nbytes)) is None:
            return False
        try:
            self._pages.back(grown[0], grown[1] - grown[0])
        except OSError:
            self._cold.add(*grown)
            raise
        self._warm.add(*grown)
        return True

    def _room_for(self, nbytes: int) -> list[tuple[int, int]] | None:
        """Take the warm pages that must be released, for the budget to allow this many new ones."""
        needed, spare = round_up(nbytes, self._page_bytes), self.budget_bytes - self.resident_bytes
        if needed <= spare:
            return []
        # Whole huge pages if possible. Splitting one slows copies and disk I/O from then on.
        huge = max(HUGE_PAGE_BYTES, self._page_bytes)
        whole = self._take_warm_pages(round_up(round_up(needed, huge) - spare, huge), huge)
        return whole or self._take_warm_pages(needed - spare, self._page_bytes)

    def _take_cold(self, nbytes: int) -> tuple[int, int] | None:
        needed, huge = round_up(nbytes, self._page_bytes), max(HUGE_PAGE_BYTES, self._page_bytes)
        grain = min(huge, self._growth_bytes) if self.gentle else self._growth_bytes
        step = min(round_up(self.resident_bytes + needed, grain), self.budget_bytes) - self.resident_bytes
        start = self._cold.take(step, huge if step >= huge else 1)
        if start is None and (start := self._cold.take(step)) is None:
            return None
        return start, start + step

    def _release(self, ranges: list[tuple[int, int]]) -> None:
        for start, end in ranges:
            self._pages.release(start, end - start)
            self._cold.add(start, end)

    def _take_warm_pages(self, excess: int, page: int) -> list[tuple[int, int]] | None:
        """`excess` bytes of whole ones, or nothing if there are not that many."""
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
            return None
        for start, first, last in chosen:
            end = self._warm.remove(start)
            self._warm.add(start, first)
            self._warm.add(last, end)
        return [(first, last) for _, first, last in chosen]
