"""Splits a unit into stripes for the disk, and joins them again. A stripe is a unit of a short run of the rows."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import sub

from streamq.errors import ProtocolError
from streamq.sizes import KiB, MiB
from streamq.units.format import ALIGN, Blueprint, UnitView

IN_PLACE_BYTES_MIN = 64 * KiB  # a column's share of a stripe that is not worth copying
_STRIPE_BYTES_MIN = 4 * KiB
_COPY_BYTES_MAX = 4 * MiB  # at once, since a copy holds the GIL
_PADDING = [bytes(nbytes) for nbytes in range(ALIGN)]

Stripe = tuple[int, list[bytes | slice]]  # its count of rows, and its bytes; a slice stands for those of the unit


def growth_max(memory: memoryview) -> int:
    """By how much a unit's stripes may be longer than it. It is 0 for one that is never split."""
    try:
        view = UnitView(memory)
    except ProtocolError:
        return 0
    overhead, least = _sizes(view)
    return 0 if view.rows < 2 or len(memory) <= least else overhead * min(view.rows, 2 * len(memory) // least + 1)


def split(memory: memoryview) -> Iterator[Stripe] | None:
    """None if it would be one stripe, or is malformed, which its readers will say."""
    if not growth_max(memory):
        return None
    view = UnitView(memory)
    try:
        columns = [view.bounds(column, 0, view.rows) for column in range(len(view.layout.columns))]
    except ProtocolError:
        return None
    if Blueprint(view.layout, view.rows, ([ends[-1] - ends[0]] for ends in columns)).nbytes > len(memory):
        return None
    cuts = _cuts(columns, _sizes(view)[1]) if columns else []
    return _stripes(view, columns, cuts) if len(cuts) > 1 else None


def join(stripes: Sequence[memoryview], memory: memoryview) -> int:
    """Make one unit of them at the front of `memory`, and return its length."""
    views = list(map(UnitView, stripes))
    layout, tables = views[0].layout, [view.table.tolist() for view in views]
    if any(view.layout.encoded != layout.encoded for view in views):
        raise ProtocolError("malformed unit: its stripes differ in their columns")
    columns = [
        [table[column * view.stride : (column + 1) * view.stride] for view, table in zip(views, tables, strict=True)]
        for column in range(len(layout.columns))
    ]
    for view, table in zip(views, tables, strict=True):
        if table != sorted(table) or (table and (table[0] < 0 or table[-1] > view.nbytes)):
            raise ProtocolError("malformed unit: a stripe's table points outside it")
    sizes = (chain.from_iterable([map(sub, ends[1:], ends) for ends in column]) for column in columns)
    blueprint = Blueprint(layout, sum(view.rows for view in views), sizes)
    if blueprint.nbytes > len(memory):
        raise ProtocolError("malformed unit: its stripes are longer than it")
    blueprint.write_head(memory)
    for column, (at, _) in zip(columns, blueprint.regions, strict=True):
        for stripe, ends in zip(stripes, column, strict=True):
            start, end = ends[0], ends[-1]
            while end - start > _COPY_BYTES_MAX:
                memory[at : at + _COPY_BYTES_MAX] = stripe[start : start + _COPY_BYTES_MAX]
                at, start = at + _COPY_BYTES_MAX, start + _COPY_BYTES_MAX
            memory[at : (at := at + end - start)] = stripe[start:end]
    return blueprint.nbytes


def _sizes(view: UnitView) -> tuple[int, int]:
    """What a stripe adds to its rows at most, and the bytes of rows that make a stripe worth that."""
    overhead = len(view.layout.encoded) + (8 + ALIGN) * len(view.layout.columns) + 2 * ALIGN
    return overhead, max(_STRIPE_BYTES_MIN, 4 * overhead)


def _cuts(columns: list[list[int]], least: int) -> list[int]:
    """Where each stripe ends. A row of `least` bytes stands alone, and smaller ones gather until they are as many."""
    in_table = range(0, 8 * len(columns) * len(columns[0]), 8 * len(columns))
    totals, cuts, start = list(map(sum, zip(in_table, *columns, strict=True))), [], 0
    while start < len(totals) - 1:
        end = min(bisect_left(totals, totals[start] + least, start), len(totals) - 1)
        cuts.append(start := end - (end - start > 1 and totals[end] - totals[end - 1] >= least))
    return cuts


def _stripes(view: UnitView, columns: list[list[int]], cuts: list[int]) -> Iterator[Stripe]:
    memory, sizes, first = view.memory, [list(map(sub, ends[1:], ends)) for ends in columns], 0
    for last in cuts:
        blueprint = Blueprint(view.layout, last - first, [column[first:last] for column in sizes])
        blueprint.write_head(memoryview(head := bytearray(blueprint.regions[0][0])))
        pieces: list[bytes | slice] = []
        small: list[bytes | bytearray | memoryview] = [head]
        for ends in columns:
            start, end = ends[first], ends[last]
            if end - start >= IN_PLACE_BYTES_MIN:
                pieces += b"".join(small), slice(start, end)
                small = [_PADDING[(start - end) % ALIGN]]
            else:
                small += memory[start:end], _PADDING[(start - end) % ALIGN]
        yield last - first, [*pieces, b"".join(small)]
        first = last
