"""Divides a unit's rows into stripes, and gives each a checksum that needs none of the other rows' bytes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence

import xxhash

from streamq.errors import ProtocolError
from streamq.sizes import KiB, round_up
from streamq.units.format import ALIGN, Blueprint, UnitView, table_at
from streamq.units.place import STRIPE

_STRIPE_BYTES_MIN = 4 * KiB
_UNLOCKED_BYTES_MIN = 512 * KiB  # in a stripe, on average


def stripes_of(memory: memoryview) -> bytes:
    """For `Place.stripes`. None if there would be one, or if the unit is malformed, which its readers will say."""
    if len(memory) <= _STRIPE_BYTES_MIN:
        return b""
    try:
        if (view := UnitView(memory)).rows < 2 or not view.layout.columns:
            return b""
        columns = [view.bounds(column, 0, view.rows) for column in range(len(view.layout.columns))]
    except ProtocolError:
        return b""
    if Blueprint(view.layout, view.rows, ([ends[-1] - ends[0]] for ends in columns)).nbytes > len(memory):
        return b""
    in_table = range(0, 8 * len(columns) * view.stride, 8 * len(columns))
    totals = list(map(sum, zip(in_table, *columns, strict=True)))
    if len(ends := _ends(totals)) < 2:
        return b""
    firsts, overhead = [0, *ends[:-1]], table_at(memory) + (8 + ALIGN) * len(columns)
    sizes = [round_up(totals[end] - totals[first] + overhead, ALIGN) for first, end in zip(firsts, ends, strict=True)]
    return b"".join(map(STRIPE.pack, ends, firsts, sizes, checksums(view, firsts, ends)))


def checksums(view: UnitView, firsts: Sequence[int], ends: Sequence[int]) -> list[int]:
    """Each covers the header, the layout, and the stripe's part of the table and of each column. None is trusted."""
    memory, large = view.memory, len(view.memory) * (ends[0] - firsts[0]) >= _UNLOCKED_BYTES_MIN * view.rows
    digest: Callable[[memoryview, int], int] = _unlocked if large else xxhash.xxh3_64_intdigest
    sums = [xxhash.xxh3_64_intdigest(memory[: table_at(memory)])] * len(firsts)
    in_table = [slice(first, end + 1) for first, end in zip(firsts, ends, strict=True)]
    for column in range(len(view.layout.columns)):  # it runs for every cell that is spilled, so the loops are in C
        table = view.table[column * view.stride : (column + 1) * view.stride]
        cells = map(memory.__getitem__, map(slice, map(table.__getitem__, firsts), map(table.__getitem__, ends)))
        sums = list(map(digest, cells, map(xxhash.xxh3_64_intdigest, map(table.__getitem__, in_table), sums)))
    return sums


def _unlocked(data: memoryview, seed: int) -> int:
    (digest := xxhash.xxh3_64(seed=seed)).update(data)  # unlike the one-shot form, this lets go of the GIL
    return digest.intdigest()


def _ends(totals: list[int]) -> list[int]:
    """A row that is large enough stands alone, and smaller ones gather until they are as large."""
    ends, start, least = [], 0, _STRIPE_BYTES_MIN
    while start < len(totals) - 1:
        end = min(bisect_left(totals, totals[start] + least, start), len(totals) - 1)
        ends.append(start := end - (end - start > 1 and totals[end] - totals[end - 1] >= least))
    return ends
