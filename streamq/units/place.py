"""Where a copy of a unit is on disk, and how its bytes are checked.

A unit of many rows is stored as *stripes*: short runs of rows, each a unit of its own. So a row is read in one piece,
and a bad byte spoils one stripe. The index is here and not in the file, where finding a row would cost a second read.
"""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec

from streamq.sizes import KiB
from streamq.units.format import ALIGN

SUMMED_BYTES = 64 * KiB  # for each of `Place.sums`
_STRIPE_ROWS_MAX = 1 << 16
_ENTRY = struct.Struct("<IIQQ")  # a stripe: the rows up to its end, the number of its first sum, its offset, its length

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Bytes = Annotated[int, msgspec.Meta(ge=0, le=1 << 56)]  # sums of these are still a file's offsets


class Place(msgspec.Struct, array_like=True, frozen=True, gc=False, omit_defaults=True):
    segment: _Count
    offset: _Bytes
    nbytes: _Bytes
    checksum: int  # XXH3-64 of all the bytes, unless there are `sums`
    kept: list[int] | None = None  # which of the unit's rows this copy has, if not all
    sums: bytes = b""  # XXH3-64 of each `SUMMED_BYTES`, of one stripe after another
    stripes: bytes = b""  # an `_ENTRY` for each; none if the unit is stored as it is in memory
    joined_bytes: _Bytes = 0  # what the stripes take at most, as one unit again

    def __post_init__(self) -> None:
        if not self.stripes:
            return
        if len(self.stripes) % _ENTRY.size or self.joined_bytes % ALIGN:
            raise ValueError("a place has a part of a stripe")
        rows = end = 0
        for rows_end, _, offset, nbytes in _ENTRY.iter_unpack(self.stripes):
            if not 0 < rows_end - rows <= _STRIPE_ROWS_MAX or offset < end or not nbytes or (offset | nbytes) % ALIGN:
                raise ValueError("a place has an impossible stripe")
            rows, end = rows_end, offset + nbytes
        if end > self.nbytes or (self.kept is not None and len(self.kept) != rows):
            raise ValueError("a place's stripes do not fit it")

    @classmethod
    def of_stripes(cls, stripes: Sequence[tuple[int, Place]], joined_bytes: int, kept: list[int] | None) -> Place:
        """From each one's count of rows, and its place. They ascend in one segment."""
        first, last, entries, rows, sums = stripes[0][1], stripes[-1][1], [], 0, 0
        for count, stripe in stripes:
            rows += count
            entries.append(_ENTRY.pack(rows, sums, stripe.offset - first.offset, stripe.nbytes))
            sums += len(stripe.sums) // 8
        nbytes, all_sums = last.offset + last.nbytes - first.offset, b"".join([stripe.sums for _, stripe in stripes])
        return cls(first.segment, first.offset, nbytes, 0, kept, all_sums, b"".join(entries), joined_bytes)

    @property
    def unit_bytes(self) -> int:
        """What it needs in memory."""
        return self.joined_bytes if self.stripes else self.nbytes

    @property
    def stripe_count(self) -> int:
        return len(self.stripes) // _ENTRY.size

    def stripe(self, index: int) -> Place:
        """Its `kept` is always given."""
        end, sum, offset, nbytes = _ENTRY.unpack_from(self.stripes, index * _ENTRY.size)
        start = _ENTRY.unpack_from(self.stripes, (index - 1) * _ENTRY.size)[0] if index else 0
        rows = list(range(start, end)) if self.kept is None else self.kept[start:end]
        sums = self.sums[8 * sum : 8 * (sum - -nbytes // SUMMED_BYTES)]
        return Place(self.segment, self.offset + offset, nbytes, 0, rows, sums)

    def parts(self) -> list[Place]:
        """What is checked, and lost, as one: each stripe, or else the unit."""
        return list(map(self.stripe, range(self.stripe_count))) or [self]

    def stripes_with(self, row: int, count: int) -> range:
        """The indexes of those that have any of these rows."""
        start, end = row, row + count
        if self.kept is not None:
            start, end = bisect_left(self.kept, start), bisect_left(self.kept, end)
        ends = memoryview(self.stripes).cast("I")[:: _ENTRY.size // 4]
        return range(bisect_right(ends, start), min(bisect_left(ends, end) + 1, len(ends)) if start < end else 0)

    def only(self, parts: Iterable[Place]) -> Place | None:
        """With just these of its `parts`: itself if they are all, and None if there are none."""
        parts = list(parts)
        if len(parts) == (self.stripe_count or 1):
            return self
        if not parts:
            return None
        kept = [row for part in parts for row in part.kept or ()]
        return Place.of_stripes([(len(part.kept or ()), part) for part in parts], self.joined_bytes, kept)
