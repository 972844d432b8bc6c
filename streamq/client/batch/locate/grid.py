"""Finds the rows of all the fields that were put together, in many units at once, on arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from streamq.client.batch.locate.heads import PIECES_MIN, Heads, Numbers, numbers
from streamq.client.batch.locate.leaves import Span, Units
from streamq.errors import ProtocolError
from streamq.paths.driver import Runs, Source
from streamq.paths.runs import joined
from streamq.protocol.messages import Piece
from streamq.sizes import KiB
from streamq.units.format import Kind, Layout

_RUN_BYTES_MAX = 64 * KiB  # on average. Longer ones are worth a copy of their own, or a DMA


def _is_plain(layout: Layout, name: str) -> bool:
    """Whether the unit keeps only this field's rows' bytes, and not shapes, leaves, or that all are None."""
    kind = layout.columns[layout.values[name]].kind
    return kind != Kind.NONE and name not in layout.shapes and (name, Kind.INDEX) not in layout.apart


class Grid:
    """Its arrays have a line for each of `fields`, which are those that are plain in all the pieces' units."""

    def __init__(self, names: Sequence[str], pieces: Sequence[Piece], units: Units, heads: Heads) -> None:
        self._units, self._memory = units, heads.memory
        unit, row, count = (numbers(pieces, name) for name in ("unit", "row", "count"))
        self._unit_of = unit
        layout_of, rows = heads.layout_of[unit], heads.rows[unit]
        used = [heads.layouts[index] for index in set(layout_of.tolist())]
        plain = [name for name in names if all(_is_plain(layout, name) for layout in used)]
        self.fields = {name: line for line, name in enumerate(plain)}
        if not plain:
            return
        if ((row < 0) | (count < 1) | (count > rows - row)).any():
            raise ProtocolError("malformed unit: it has too few rows")
        columns = np.array([[layout.values.get(name, 0) for layout in heads.layouts] for name in plain])
        places = columns[:, layout_of] * (rows + 1) + (heads.tables[unit] + row)
        starts, ends = heads.words[places], heads.words[places + count]
        sizes = lengths = ends - starts
        if (total := int(count.sum())) > len(pieces):
            places = (places - (count.cumsum() - count)).repeat(count, axis=1) + np.arange(total)
            sizes = heads.words[places + 1] - heads.words[places]
        self._bounds = np.zeros((len(plain), total + 1), np.int64)
        sizes.cumsum(axis=1, out=self._bounds[:, 1:])
        self._shortest: list[int] = sizes.min(axis=1).tolist()
        if min(self._shortest) < 0 or (starts | ends | lengths | heads.nbytes[unit] - ends).min() < 0:
            raise ProtocolError("malformed unit: its table lacks a row, or points outside the unit")
        self._bits: list[int] = np.bitwise_or.reduce(sizes, axis=1).tolist()
        self.nbytes: list[int] = self._bounds[:, -1].tolist()
        self._starts, self._ranges = starts, np.stack([starts + heads.offsets[unit], lengths], axis=2)

    @classmethod
    def of(cls, names: Sequence[str], pieces: Sequence[Piece], units: Units) -> Grid | None:
        return cls(names, pieces, units, units.heads) if units.heads and len(pieces) >= PIECES_MIN else None

    def bounds(self, line: int, itemsize: int) -> Numbers | None:
        """In elements. None if some row is not whole ones."""
        return None if self._bits[line] % itemsize else self._bounds[line] // itemsize

    def all_have(self, line: int, nbytes: int) -> bool:
        return self._shortest[line] == nbytes and self.nbytes[line] == nbytes * (self._bounds.shape[1] - 1)

    def spans(self, line: int) -> list[Span]:
        if self._units.in_runs and 0 < (nbytes := self.nbytes[line]) <= _RUN_BYTES_MAX * len(self._unit_of):
            return [(Source("dram", self._memory, runs=Runs(self._ranges[line], nbytes)), 0, nbytes)]
        units = self._units.opened()
        spans = zip(self._unit_of.tolist(), self._starts[line].tolist(), self._ranges[line, :, 1].tolist(), strict=True)
        return [(units[unit][1], start, nbytes) for unit, start, nbytes in spans if nbytes]

    def joined(self, line: int) -> bytes:
        return joined(self._memory, self._ranges[line])
