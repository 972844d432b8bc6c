"""Reads a plan against its units' heads: which bytes, in what order, make up each column of a batch."""

from __future__ import annotations

import copy
import math
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any

import msgspec
import torch

from streamq.client.batch.locate.grid import Grid
from streamq.client.batch.locate.leaves import Span, Units
from streamq.client.batch.ragged import Ragged, Rows
from streamq.errors import ProtocolError, SchemaError
from streamq.paths.driver import Source
from streamq.protocol.messages import Count, Piece
from streamq.units.dtypes import dtype_named
from streamq.units.format import Column, Kind
from streamq.units.raising import Landed, Outline
from streamq.units.values import NIL, ValueCodec, tensor_bytes

TensorAt = Callable[[int, int, torch.dtype], torch.Tensor]  # of the target, from an offset and a length in bytes
_decode_shapes = msgspec.msgpack.Decoder(list[list[Count] | None]).decode


def literal(data: bytes) -> Span:
    """Bytes that the reader made up, such as offsets, travel like any others."""
    return Source("dram", memoryview(bytearray(data))), 0, len(data)


class Cutter:
    """Hands out the concatenation of some spans, so many bytes at a time."""

    def __init__(self, spans: list[Span]) -> None:
        self._spans: Iterator[Span] = iter(spans)
        self._rest: Span | None = None

    def take(self, nbytes: int) -> list[Span]:
        taken = []
        while nbytes:
            source, offset, length = self._rest or next(self._spans)
            step = min(length, nbytes)
            taken.append((source, offset, step))
            self._rest = (source, offset + step, length - step) if step < length else None
            nbytes -= step
        return taken


@dataclass(slots=True)
class LeafyRow:
    cell: bytes
    leaves: list[tuple[Span, str]]
    landed: dict[int, Landed] = field(default_factory=dict)


class Values:
    """A column of Python values, copied out of its units but still encoded. In `cells`, a `leafy` row is None."""

    __slots__ = ("cells", "leafy")
    is_blank = False  # known to be None in every row

    def __init__(self, name: str, pieces: Sequence[Piece], units: Units) -> None:
        self.cells: list[bytes] = []
        self.leafy: dict[int, LeafyRow] = {}
        for piece in pieces:
            view = units[piece.unit][0]
            column = view.layout.values[name]
            if not (units.any_leaves and (name, Kind.INDEX) in view.layout.apart):
                self.cells.append(bytes(view.cells(column, piece.row, piece.count)) or NIL * piece.count)
                continue
            for row, leaves in enumerate(units.leaves(name, piece)):
                cell = bytes(view.cells(column, piece.row + row, 1))
                self.cells.append(NIL if leaves else cell)
                if leaves:
                    self.leafy[piece.at + row] = LeafyRow(cell, leaves)

    def decode(self, codec: ValueCodec, rows: int) -> list[Any]:
        values = codec.decode_rows(self.cells, rows)
        for at, row in self.leafy.items():
            values[at] = codec.decode(row.cell, row.landed)
        return values

    def outline(self, rows: int) -> list[Any]:
        """The values as `Outline` gives them, before their leaves have landed."""
        return self.decode(_Outlining(allow_pickle=False), rows)

    def outlined_cells(self, rows: int) -> list[list[tuple[int, Any]]]:
        """For each row, the number and the outline of each cell that is a part of it."""
        return [[cell] for cell in enumerate(Values.decode(self, _Outlining(allow_pickle=False), rows))]

    def leaf_span(self, row: int, number: int) -> Span:
        return self.leafy[row].leaves[number][0]

    def twin(self) -> Values:
        """The same column, whose leaves land apart from this one's."""
        twin = copy.copy(self)
        twin.leafy = {at: LeafyRow(row.cell, row.leaves) for at, row in self.leafy.items()}
        return twin


class _Outlining(ValueCodec):
    def decode(self, cell: bytes | memoryview, leaves: Mapping[int, Landed] | None = None) -> Any:
        return Outline().decode(cell)


class Tensors:
    """A column of tensors, as the spans whose concatenation it is."""

    __slots__ = ("at", "bounds", "dtype", "nbytes", "ranges", "shapes", "spans", "tables", "tables_at")
    is_blank = False

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.spans: list[Span] = []
        self.nbytes = 0
        self.shapes: dict[int, Sequence[int] | None] = {}  # of rows that are None, or may not be 1-D
        self.bounds: list[int] | None = None  # in elements; None for 0-d tensors
        self.tables = b""  # what lands beside the values, such as their offsets
        self.ranges: list[Any] | None = None  # of each row, if it was cut
        self.at = self.tables_at = 0  # where both are in the target

    def row_shapes(self) -> list[Sequence[int] | None]:
        return [self.shapes.get(row, (end - start,)) for row, (start, end) in enumerate(pairwise(self.bounds or ()))]

    def build(self, tensor_at: TensorAt) -> torch.Tensor | Rows:
        values = tensor_at(self.at, self.nbytes, self.dtype)
        if self.bounds is None:
            return values
        return self.ragged([values], tensor_at(self.tables_at, len(self.tables), torch.int64))

    def ragged(self, segments: list[torch.Tensor], tables: torch.Tensor) -> Ragged:
        assert self.bounds is not None
        return Ragged(segments, tables, self.bounds, self.shapes)

    def row_spans(self) -> list[Span]:
        """Those whose concatenation is every row's value, shared or not."""
        return self.spans

    def add_line(self, grid: Grid, line: int, kind: int) -> bool:
        """False if some row is not whole elements, or among 0-d tensors not just one."""
        if kind == Kind.RAGGED:
            if (bounds := grid.bounds(line, self.dtype.itemsize)) is None:
                return False
            self.bounds, self.tables = bounds.tolist(), bounds.tobytes()
        elif not grid.all_have(line, self.dtype.itemsize):
            return False
        self.spans, self.nbytes = grid.spans(line), grid.nbytes[line]
        return True

    def add_ragged(self, name: str, pieces: Sequence[Piece], units: Units) -> None:
        itemsize, nbytes = self.dtype.itemsize, 0
        self.bounds = bounds = [0]
        for piece in pieces:  # runs once per unit and field of every batch, so it is kept flat
            view, source = units[piece.unit]
            layout = view.layout
            column = layout.values[name]
            first, *ends = view.bounds(column, piece.row, piece.count)
            if layout.apart and (name, Kind.INDEX) in layout.apart:
                for start, end, leaves in zip([first, *ends], ends, units.leaves(name, piece), strict=False):
                    span = leaves[0][0] if leaves else (source, start, end - start)
                    self.spans += [span] if span[2] else []
                    nbytes += span[2]
                    if nbytes % itemsize:
                        break
                    bounds.append(nbytes // itemsize)
            else:
                shift = nbytes - first
                bounds += [(end + shift) // itemsize for end in ends]
                if ends[-1] > first:
                    self.spans.append((source, first, ends[-1] - first))
                    nbytes += ends[-1] - first
                elif layout.columns[column].kind == Kind.NONE:
                    self.shapes.update(dict.fromkeys(range(piece.at, piece.at + piece.count)))
            if nbytes % itemsize:
                raise ProtocolError(f"malformed unit: field {name!r} has a part of an element")
            if name in layout.shapes:
                cells = view.cells(layout.shapes[name], piece.row, piece.count)
                self.shapes.update(enumerate(_shapes(name, cells, bounds[-piece.count - 1 :]), piece.at))
        self.nbytes, self.tables = nbytes, array("q", bounds).tobytes()

    def add_scalars(self, name: str, pieces: Sequence[Piece], units: Units) -> None:
        itemsize = self.dtype.itemsize
        for piece in pieces:
            view, source = units[piece.unit]
            bounds = view.bounds(view.layout.values[name], piece.row, piece.count)
            self.nbytes += itemsize * piece.count
            if bounds[-1] - bounds[0] == itemsize * piece.count:
                self.spans.append((source, bounds[0], itemsize * piece.count))
                continue
            for row in range(piece.count):
                if bounds[row] < bounds[row + 1]:
                    if bounds[row + 1] - bounds[row] != itemsize:
                        raise ProtocolError(f"malformed unit: a 0-d tensor of field {name!r} is not one element")
                    self.spans.append((source, bounds[row], itemsize))
                else:
                    self.spans.append(filler(self.dtype))
                    self.shapes[piece.at + row] = None


def _shapes(name: str, cells: memoryview, bounds: list[int]) -> list[list[int] | None]:
    try:
        shapes = _decode_shapes(b"\xdd" + (len(bounds) - 1).to_bytes(4, "big") + cells)
    except msgspec.DecodeError as error:
        raise ProtocolError(f"malformed unit: the shapes of field {name!r}: {error}") from None
    if [0 if shape is None else math.prod(shape) for shape in shapes] != [b - a for a, b in pairwise(bounds)]:
        raise ProtocolError(f"malformed unit: the shapes of field {name!r} do not fit its rows")
    return shapes


@cache
def filler(dtype: torch.dtype) -> Span:
    """What stands for None among 0-d tensors."""
    value = torch.tensor([float("nan") if dtype.is_floating_point else 0], device="cpu").to(dtype)
    return literal(tensor_bytes(value).numpy().tobytes())


class MixedField(SchemaError):
    """A field of a loose stream whose rows differ in type. Each of `groups` is rows that can be read together."""

    def __init__(self, name: str, groups: list[list[int]]) -> None:
        super().__init__(f"the rows of field {name!r} differ in kind or dtype: get them separately")
        self.name, self.groups = name, groups


def written_type(name: str, pieces: Sequence[Piece], units: Units) -> tuple[int, str]:
    """The kind and dtype that the rows have. In a loose stream, the plan's may be those of other rows."""
    rows: dict[Column, list[int]] = {}
    for piece in pieces:
        layout = units[piece.unit][0].layout
        rows.setdefault(layout.columns[layout.values[name]], []).extend(range(piece.at, piece.at + piece.count))
    typed = list({(c.kind, "" if c.kind == Kind.OBJECT else c.dtype) for c in rows if c.kind != Kind.NONE})
    if len(typed) > 1:
        raise MixedField(name, list(rows.values()))
    return typed[0] if typed else (Kind.NONE, "")


def read_column(
    name: str, kind: int, dtype: str, pieces: Sequence[Piece], units: Units, grid: Grid | None = None
) -> Values | Tensors:
    """`grid` is that of the pieces."""
    line = grid.fields.get(name) if grid else None
    if kind not in (Kind.RAGGED, Kind.SCALAR):
        if grid is None or line is None:
            return Values(name, pieces, units.opened())
        (values := Values(name, (), units)).cells.append(grid.joined(line))
        return values
    column = Tensors(dtype_named(dtype))
    if grid is None or line is None or not column.add_line(grid, line, kind):
        (column.add_ragged if kind == Kind.RAGGED else column.add_scalars)(name, pieces, units.opened())
    return column
