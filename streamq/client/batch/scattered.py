"""Finds a field's rows where nearly each is in a unit of its own, as after lone puts or in a shuffled order.

Visiting a piece costs microseconds for each field. Here the units' tables are gathered once, and each field is a few
operations on arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamq.errors import ProtocolError
from streamq.paths.driver import Source
from streamq.protocol.messages import Piece
from streamq.units.format import Kind, Layout, UnitView

PIECES_MIN = 32
_ENTRIES_PER_ROW_MAX = 1024  # of the tables, beyond which gathering them costs more than it saves


class Scattered:
    """The rows of some pieces, which the fields that were put together have in common."""

    def __init__(self, pieces: Sequence[Piece], units: Sequence[tuple[Any, Source]]) -> None:
        self.pieces = pieces
        self.sources: list[Source] = []
        self._layouts: dict[Layout, int] = {}
        counts = np.array([piece.count for piece in pieces])
        numbers, owners = np.unique([piece.unit for piece in pieces], return_inverse=True)
        views = [units[number][0] for number in numbers.tolist()]
        if counts.sum() >= 2 * len(pieces) or set(map(type, views)) != {UnitView}:
            return
        tables = [view.table for view in views]
        if (sizes := np.array(list(map(len, tables)))).sum() > _ENTRIES_PER_ROW_MAX * len(pieces):
            return
        owners = owners.repeat(counts)  # from here on, an array has an item for each row
        rows = (np.array([piece.row for piece in pieces]) - counts.cumsum() + counts).repeat(counts)
        rows += np.arange(len(rows))
        self._strides = np.array([view.stride for view in views])[owners]
        if (rows >= self._strides - 1).any():
            raise ProtocolError("malformed unit: it has too few rows")
        self.sources = [units[number][1] for number in numbers[owners].tolist()]
        self._tables, self._firsts = np.frombuffer(b"".join(tables), np.int64), (sizes.cumsum() - sizes)[owners] + rows
        self._limits = np.array([view.nbytes for view in views])[owners]
        self._layout_of = np.array([self._layouts.setdefault(v.layout, len(self._layouts)) for v in views])[owners]

    def find(self, name: str) -> tuple[list[int], list[int]] | None:
        """Each row's offset in its source, and its length. None unless every row is just those bytes."""
        if not self._layouts or not all(_is_plain(layout, name) for layout in self._layouts):
            return None
        columns = np.array([layout.values[name] for layout in self._layouts])[self._layout_of]
        places = self._firsts + columns * self._strides
        starts, ends = self._tables[places], self._tables[places + 1]
        if not ((starts >= 0) & (starts <= ends) & (ends <= self._limits)).all():
            raise ProtocolError("malformed unit: its table points outside the unit")
        return starts.tolist(), (ends - starts).tolist()


def _is_plain(layout: Layout, name: str) -> bool:
    has_more = name in layout.shapes or (name, Kind.INDEX) in layout.apart
    return not has_more and layout.columns[layout.values[name]].kind != Kind.NONE
