"""Where a copy of a unit is on disk, and how its bytes are checked.

A unit is stored as it is in memory. Its rows are also checked by *stripe*, which is one row or a run of small ones. So
a few rows can be read without the rest, and a bad byte spoils one stripe.
"""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import Annotated

import msgspec

from streamq.sizes import KiB
from streamq.units.format import ALIGN

SUMMED_BYTES = 64 * KiB  # for each of `Place.sums`
BY_BLOCK_BYTES_MIN = 256 * KiB  # in an average stripe. Less is not worth reading a part of
STRIPE = struct.Struct("<IIQQ")  # the place's rows up to its end, its first row in the stored unit, length, checksum
_STRIPE_ROWS_MAX = 1 << 16

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Bytes = Annotated[int, msgspec.Meta(ge=0, le=1 << 56)]  # sums of these are still a file's offsets


class Place(msgspec.Struct, array_like=True, frozen=True, gc=False, omit_defaults=True):
    segment: _Count
    offset: _Bytes
    nbytes: _Bytes
    checksum: int  # XXH3-64 of all the bytes, unless there are `sums`
    kept: list[int] | None = None  # which of the unit's rows this copy has, if not all
    sums: bytes = b""  # XXH3-64 of each `SUMMED_BYTES`, for a unit of large rows
    stripes: bytes = b""  # a `STRIPE` for each
    partial: bool = False  # it stands for just those stripes: the others are damaged, or not wanted

    def __post_init__(self) -> None:
        if len(self.stripes) % STRIPE.size or (self.partial and not self.stripes):
            raise ValueError("a place has a part of a stripe")
        rows = end = 0
        for rows_end, first, nbytes, _ in STRIPE.iter_unpack(self.stripes):
            if not 0 < rows_end - rows <= _STRIPE_ROWS_MAX or first < end or not nbytes or nbytes % ALIGN:
                raise ValueError("a place has an impossible stripe")
            rows, end = rows_end, first + rows_end - rows
        if rows and self.kept is not None and len(self.kept) != rows:
            raise ValueError("a place's stripes are not its rows")

    @property
    def unit_bytes(self) -> int:
        """What it needs in memory, at most."""
        return min(sum(memoryview(self.stripes).cast("Q")[1::3]), self.nbytes) if self.partial else self.nbytes

    @property
    def by_block(self) -> bool:
        """Whether a reader of ranges gains by reading only the blocks that have them."""
        return bool(self.sums) and not self.partial and self.nbytes >= BY_BLOCK_BYTES_MIN

    @property
    def stripe_count(self) -> int:
        return len(self.stripes) // STRIPE.size

    def runs(self) -> list[tuple[int, int, int]]:
        """For each stripe: its first row in the stored unit, the row after its last, and its checksum."""
        runs, rows = [], 0
        for rows_end, first, _, checksum in STRIPE.iter_unpack(self.stripes):
            runs.append((first, first + rows_end - rows, checksum))
            rows = rows_end
        return runs

    def rows_of(self, index: int) -> list[int]:
        """The original numbers of a stripe's rows."""
        end = STRIPE.unpack_from(self.stripes, index * STRIPE.size)[0]
        start = STRIPE.unpack_from(self.stripes, (index - 1) * STRIPE.size)[0] if index else 0
        return list(range(start, end)) if self.kept is None else self.kept[start:end]

    def stripes_with(self, row: int, count: int) -> range:
        """The indexes of those that have any of these rows."""
        start, end = row, row + count
        if self.kept is not None:
            start, end = bisect_left(self.kept, start), bisect_left(self.kept, end)
        ends = memoryview(self.stripes).cast("I")[:: STRIPE.size // 4]
        return range(bisect_right(ends, start), min(bisect_left(ends, end) + 1, len(ends)) if start < end else 0)

    def only(self, indexes: Iterable[int]) -> Place:
        """With just these stripes, of which there is at least one."""
        kept, entries = list[int](), []
        for index in indexes:
            kept += self.rows_of(index)
            entries.append(STRIPE.pack(len(kept), *STRIPE.unpack_from(self.stripes, index * STRIPE.size)[1:]))
        return Place(self.segment, self.offset, self.nbytes, 0, kept, b"", b"".join(entries), True)
