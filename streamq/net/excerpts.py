"""Cuts the head of an excerpt from a unit, and reads it at the other end as if it were a unit of its own."""

from __future__ import annotations

import sys
from collections.abc import Collection
from functools import lru_cache

from streamq.errors import ProtocolError
from streamq.net.frames import Opened
from streamq.units.format import TENSOR_KINDS, Layout, UnitView, checked_bounds, layout_of, parse_layout


@lru_cache(maxsize=1024)
def _select(layout: bytes, fields: Collection[str]) -> tuple[Layout, list[int]]:
    columns = parse_layout(layout).columns
    chosen = [index for index, column in enumerate(columns) if column.name in fields]
    return layout_of(tuple(columns[index] for index in chosen)), chosen


class Cutting:
    """Some rows of some columns of a unit, at its holder."""

    __slots__ = ("layout", "memory", "spans", "table", "tensor_bytes")

    def __init__(self, view: UnitView, fields: frozenset[str], row: int, count: int) -> None:
        if row + count > view.rows:
            raise ProtocolError("an excerpt is beyond its unit's rows")
        self.layout, chosen = _select(view.layout.encoded, fields)
        self.memory, table = view.memory, view.table
        firsts = [column * view.stride + row for column in chosen]
        self.table = b"".join([table[first : first + count + 1] for first in firsts])
        self.spans = [(table[first], table[first + count]) for first in firsts]
        pairs = zip(self.layout.columns, self.spans, strict=True)
        self.tensor_bytes: int = sum([end - start for column, (start, end) in pairs if column.kind in TENSOR_KINDS])

    def cells(self, inline: bool) -> list[memoryview]:
        pairs = zip(self.layout.columns, self.spans, strict=True)
        return [self.memory[start:end] for column, (start, end) in pairs if inline or column.kind not in TENSOR_KINDS]


class ExcerptView:
    """Like a `UnitView`. Tensors' bounds are offsets in `memory` if they came inline, and else in the holder's unit."""

    __slots__ = ("_inline", "_nbytes", "_shifts", "layout", "memory", "stride", "table")

    def __init__(self, opened: Opened, excerpt: int) -> None:
        if excerpt >= len(opened.heads) or not 0 <= (head := opened.heads[excerpt]).layout < len(opened.layouts):
            raise ProtocolError("malformed excerpt: it has no head or no layout")
        self.layout = parse_layout(opened.layouts[head.layout])
        if (columns := len(self.layout.columns)) and (not head.table or len(head.table) % (8 * columns)):
            raise ProtocolError("malformed excerpt: its table and its layout disagree")
        self._nbytes = head.nbytes if opened.lent is None else sys.maxsize  # a lent unit may go on in HBM
        self.memory = opened.cells[head.start : head.end]
        self.table = table = memoryview(head.table if columns else b"").cast("q")
        self.stride = stride = len(table) // (columns or 1)
        self._inline = opened.inline
        self._shifts, at = list[int](), 0
        for index, column in enumerate(self.layout.columns):
            start, end = table[index * stride], table[(index + 1) * stride - 1]
            if not 0 <= start <= end <= self._nbytes:
                raise ProtocolError("malformed excerpt: its table points outside the unit")
            self._shifts.append(at - start)
            at += (end - start) * (opened.inline or column.kind not in TENSOR_KINDS)
        if at != len(self.memory):
            raise ProtocolError("malformed excerpt: its table and its cells disagree")

    def span(self, column: int) -> tuple[int, int]:
        """In the holder's unit."""
        return self.table[column * self.stride], self.table[(column + 1) * self.stride - 1]

    def has_cells(self, column: int) -> bool:
        return self._inline or self.layout.columns[column].kind not in TENSOR_KINDS

    def bounds(self, column: int, row: int, count: int) -> list[int]:
        first, shift = column * self.stride + row, self._shifts[column]
        start, end = self.span(column)
        bounds = checked_bounds(self.table[first : first + count + 1].tolist(), count, end)
        if bounds[0] < start or row + count >= self.stride:
            raise ProtocolError("malformed excerpt: its table lacks a row, or points outside the column")
        return [bound + shift for bound in bounds] if self._inline else bounds

    def cells(self, column: int, row: int, count: int) -> memoryview:
        first, shift = column * self.stride + row, self._shifts[column]
        return self.memory[self.table[first] + shift : self.table[first + count] + shift]
