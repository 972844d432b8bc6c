"""Columns whose rows and stored cells are not one to one: a row of many chunks, or one cell for many rows."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch

from streamq.client.batch.locate.grid import Grid
from streamq.client.batch.locate.leaves import Span, Units
from streamq.client.batch.ragged import Ragged, SharedRagged
from streamq.client.batch.resolve import Cutter, Tensors, Values, read_column, written_type
from streamq.errors import ProtocolError, SchemaError
from streamq.protocol.messages import Piece, Plan
from streamq.units.format import BLOB, Kind, Layout
from streamq.units.values import ValueCodec


class _Folding:
    """Row `i` has the distinct value `index[i]`. Value `v` is the cells from `cuts[v]` to `cuts[v + 1]`, joined."""

    def __init__(
        self, pieces: Sequence[Piece], keys: list[str], shared: Collection[int], chunked: Collection[int]
    ) -> None:
        self.keys = keys
        self.index: list[int] = []
        self.cuts = [0]
        self.pieces: list[Piece] = []  # each cell once, with `at` counting cells
        seen: dict[tuple[int, int], int] = {}
        for piece in pieces:
            if piece.at < len(self.index):
                self.pieces.append(Piece(piece.unit, piece.fieldset, piece.row, self.cuts[-1], 1))
                self.cuts[-1] += 1
                continue
            self._skip_to(piece.at)
            if piece.unit not in shared or piece.at in chunked:
                self._add(piece, piece.row, piece.count)
                continue
            for row in range(piece.row, piece.row + piece.count):
                if (value := seen.get((piece.unit, row))) is None:
                    seen[piece.unit, row] = len(self.cuts) - 1
                    self._add(piece, row, 1)
                else:
                    self.index.append(value)
        self._skip_to(len(keys))

    def unjoinable(self, value: int, why: object) -> SchemaError:
        key = self.keys[self.index.index(value)]
        return SchemaError(f"the chunks of {key!r} cannot be joined: {why}", [key])

    def _add(self, piece: Piece, row: int, count: int) -> None:
        cells, values = self.cuts[-1], len(self.cuts) - 1
        self.pieces.append(Piece(piece.unit, piece.fieldset, row, cells, count))
        self.index += range(values, values + count)
        self.cuts += range(cells + 1, cells + count + 1)

    def _skip_to(self, row: int) -> None:
        """A row with no piece has no chunk yet, and reads as None."""
        while len(self.index) < row:
            self.index.append(len(self.cuts) - 1)
            self.cuts.append(self.cuts[-1])


class _FoldedValues(Values):
    __slots__ = ("_folding",)

    def __init__(self, name: str, folding: _Folding, units: Units) -> None:
        super().__init__(name, folding.pieces, units)
        self._folding = folding

    def decode(self, codec: ValueCodec, rows: int) -> list[Any]:
        folding, distinct = self._folding, list[Any]()
        cells = super().decode(codec, folding.cuts[-1])
        for start, end in pairwise(folding.cuts):
            try:
                distinct.append(join([cell for cell in cells[start:end] if cell is not None]))
            except (TypeError, ValueError) as error:
                raise folding.unjoinable(len(distinct), error) from None
        return [distinct[value] for value in folding.index]

    def outlined_cells(self, rows: int) -> list[list[tuple[int, Any]]]:
        cuts, cells = self._folding.cuts, list(chain.from_iterable(super().outlined_cells(self._folding.cuts[-1])))
        return [cells[cuts[value] : cuts[value + 1]] for value in self._folding.index]

    def leaf_span(self, row: int, number: int) -> Span:
        return super().leaf_span(self._folding.cuts[self._folding.index[row]], number)


def join(chunks: list[Any]) -> Any:
    if len(chunks) < 2:
        return chunks[0] if chunks else None
    kind = type(chunks[0])
    if stray := next((type(chunk) for chunk in chunks if type(chunk) is not kind), None):
        raise TypeError(f"one is a {kind.__name__} and another a {stray.__name__}")
    if kind in (str, bytes, bytearray):
        return kind().join(chunks)
    if kind in (list, tuple):
        return kind(chain.from_iterable(chunks))
    if kind is not np.ndarray:
        raise TypeError(f"a {kind.__name__} has no first dimension")
    if len(dtypes := {chunk.dtype.kind if chunk.dtype.kind in "SU" else chunk.dtype for chunk in chunks}) > 1:
        raise TypeError(f"they have the dtypes {sorted(map(str, dtypes))}, and nothing is cast")
    return np.concatenate(chunks)


def _join_tensors(name: str, column: Tensors, folding: _Folding) -> None:
    """The chunks' bytes already lie end to end, so only the bounds and the shapes change."""
    assert column.bounds is not None
    cells, column.shapes = column.row_shapes(), {}
    for value, (start, end) in enumerate(pairwise(folding.cuts)):
        shapes = [shape for shape in cells[start:end] if shape is not None]
        if len(rests := {tuple(shape[1:]) for shape in shapes}) > 1:
            raise folding.unjoinable(value, f"past its first dimension, field {name!r} has the shapes {sorted(rests)}")
        column.shapes[value] = (sum(shape[0] for shape in shapes), *rests.pop()) if shapes else None
    column.bounds = [column.bounds[cut] for cut in folding.cuts]
    column.tables = array("q", column.bounds).tobytes()


class SharedTensors(Tensors):
    """Only the distinct values land. The tables are their offsets, and then the rows'."""

    __slots__ = ("_distinct", "_index")

    def __init__(self, distinct: Tensors, index: list[int]) -> None:
        super().__init__(distinct.dtype)
        assert distinct.bounds is not None
        self._distinct, self._index = distinct, index
        sizes, shapes = [end - start for start, end in pairwise(distinct.bounds)], distinct.row_shapes()
        self.spans, self.nbytes = distinct.spans, distinct.nbytes
        self.shapes = {row: shapes[value] for row, value in enumerate(index)}
        self.bounds = list(accumulate((sizes[value] for value in index), initial=0))
        self.tables = distinct.tables + array("q", self.bounds).tobytes()

    def row_spans(self) -> list[Span]:
        assert self._distinct.bounds is not None
        cutter, itemsize = Cutter(self.spans), self.dtype.itemsize
        spans = [cutter.take((end - start) * itemsize) for start, end in pairwise(self._distinct.bounds)]
        return [span for value in self._index for span in spans[value]]

    def ragged(self, segments: list[torch.Tensor], tables: torch.Tensor) -> Ragged:
        assert self.bounds is not None
        distinct = self._distinct.ragged(segments, tables[: -len(self.bounds)])
        return SharedRagged(distinct, self._index, tables[-len(self.bounds) :], self.bounds, self.shapes)


def read_columns(plan: Plan, units: Units) -> tuple[dict[str, Values | Tensors], dict[str, list[int]]]:
    """The columns; and for those in which rows may share a value, each row's index among the distinct ones."""
    try:
        return _read_columns(plan, units)
    except (KeyError, IndexError) as error:  # cheaper than asking each unit beforehand
        raise ProtocolError(f"malformed unit: it lacks a field or a row that it was put with ({error})") from error


@lru_cache(maxsize=256)
def _fieldsets_of(columns: int, fieldsets: tuple[tuple[int, ...], ...]) -> list[tuple[int, ...]]:
    numbers: list[tuple[int, ...]] = [()] * columns
    for number, fieldset in enumerate(fieldsets):
        for index in fieldset:
            numbers[index] += (number,)
    return numbers


@lru_cache(maxsize=256)
def _unexpected(layouts: frozenset[Layout], columns: tuple[tuple[str, int, str], ...]) -> set[str]:
    """The fields that some unit has in another type than the plan says."""
    types = {column for layout in layouts for column in layout.columns}
    return {name for name, kind, _ in types.difference(columns) if Kind.NONE < kind < Kind.SHAPES}


def _read_columns(plan: Plan, units: Units) -> tuple[dict[str, Values | Tensors], dict[str, list[int]]]:
    fieldsets_of = _fieldsets_of(len(plan.columns), tuple(map(tuple, plan.fieldsets)))
    # Fields that were put together have the same pieces.
    pieces_of = {
        some: plan.pieces if len(some) == len(plan.fieldsets) else [x for x in plan.pieces if x.fieldset in some]
        for some in set(fieldsets_of)
    }
    grids: dict[tuple[int, ...], Grid | None] = {}
    shared, chunked = set(plan.shared), dict[str, set[int]]()
    for entry in plan.chunks:
        chunked.setdefault(entry.column, set()).add(entry.at)
    columns: dict[str, Values | Tensors] = {}
    indexes: dict[str, list[int]] = {}
    unexpected = _unexpected(frozenset(units.layouts), tuple(plan.columns))
    for (name, kind, dtype), fieldsets in zip(plan.columns, fieldsets_of, strict=True):
        pieces = pieces_of[fieldsets]
        if name == BLOB:
            continue
        if name in unexpected:
            kind, dtype = written_type(name, pieces, units.opened())
        if name not in chunked and not (shared and any(piece.unit in shared for piece in pieces)):
            if units.heads and fieldsets not in grids:
                names = [
                    column[0] for column, some in zip(plan.columns, fieldsets_of, strict=True) if some == fieldsets
                ]
                grids[fieldsets] = Grid.of(names, pieces, units)
            columns[name] = read_column(name, kind, dtype, pieces, units, grids.get(fieldsets))
            continue
        folding = _Folding(pieces, plan.keys, shared, chunked.get(name, ()))
        indexes[name] = folding.index
        if kind == Kind.SCALAR:
            if name in chunked:
                raise SchemaError(f"field {name!r} holds 0-d tensors, which cannot be chunks")
            columns[name] = read_column(name, kind, dtype, pieces, units, Grid.of([name], pieces, units))
        elif kind == Kind.RAGGED:
            column = read_column(name, kind, dtype, folding.pieces, units, Grid.of([name], folding.pieces, units))
            assert isinstance(column, Tensors)
            _join_tensors(name, column, folding)
            columns[name] = SharedTensors(column, folding.index) if len(folding.cuts) <= len(plan.keys) else column
        else:
            columns[name] = _FoldedValues(name, folding, units.opened())
    return columns, indexes
