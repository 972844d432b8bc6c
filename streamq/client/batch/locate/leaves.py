"""Finds the bytes of rows' leaves, in their own units or in blobs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

import msgspec

from streamq.client.batch.locate.heads import Heads
from streamq.errors import ProtocolError
from streamq.net.excerpts import ExcerptView
from streamq.paths.driver import NO_MEMORY, Narrow, Source
from streamq.protocol.messages import Piece
from streamq.units.format import BLOB, Kind, UnitView
from streamq.units.leaves import WIDTHS, Entry, stored_bytes

Span = tuple[Source, int, int]  # an offset in the source, and a length above zero
Opened = tuple[UnitView | ExcerptView, Source]

_decode_index = msgspec.msgpack.Decoder(list[Entry]).decode


class Units(list[Opened]):
    """A plan's units. The span of a narrow leaf is in a source of its own, and counts the bytes that it will have."""

    def __init__(self, open: Callable[[], list[Opened]], heads: Heads | None = None, in_runs: bool = False) -> None:
        """With `heads`, it is empty until `opened`. With `in_runs`, a column may be one span of many runs."""
        super().__init__(() if heads else open())
        self._open, self.heads, self.in_runs = open, heads, in_runs
        self.layouts = heads.layouts if heads else {view.layout for view, _ in self}
        self.any_leaves = any(layout.apart for layout in self.layouts)

    def opened(self) -> Units:
        if not self:
            self += self._open()
        return self

    def leaves(self, name: str, piece: Piece) -> list[list[tuple[Span, str]]]:
        """With their dtypes, of each of the piece's rows, whose unit has an index for this field."""
        unit = self[piece.unit]
        return [
            [(self._blob(e) if e.digest else _span(unit, name, row, e), e.dtype) for e in entries]
            for row, entries in enumerate(_indexes(unit, name, piece.row, piece.count), piece.row)
        ]

    @cached_property
    def _blobs(self) -> dict[bytes, Span]:
        blobs = [unit for unit in self if (BLOB, Kind.INDEX) in unit[0].layout.apart]
        return {e.digest: _span(unit, BLOB, 0, e) for unit in blobs for e in _indexes(unit, BLOB, 0, 1)[0]}

    def _blob(self, entry: Entry) -> Span:
        if (span := self._blobs.get(entry.digest)) is None or span[2] != entry.nbytes:
            raise ProtocolError("malformed unit: it refers to a blob that its sample does not have")
        return span


def stored_span(span: Span) -> Span:
    """Where its bytes are, narrow or not."""
    source, offset, nbytes = span
    if source.narrow is None:
        return span
    base, start, narrow, dtype = source.narrow
    if offset % WIDTHS[dtype] or nbytes % WIDTHS[dtype]:
        raise ProtocolError("malformed unit: a narrow value is not of its field's dtype")
    return base, start + stored_bytes(offset, dtype, narrow), stored_bytes(nbytes, dtype, narrow)


def _indexes(unit: Opened, name: str, row: int, count: int) -> list[list[Entry]]:
    view, column = unit[0], unit[0].layout.apart[name, Kind.INDEX]
    bounds, cells = view.bounds(column, row, count), view.cells(column, row, count)
    try:
        return [_decode_index(cells[a - bounds[0] : b - bounds[0]]) if a < b else [] for a, b in pairwise(bounds)]
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ProtocolError(f"malformed unit: the index of field {name!r}: {error}") from None


def _span(unit: Opened, name: str, row: int, entry: Entry) -> Span:
    view, source = unit
    start, end = view.bounds(view.layout.apart[name, Kind.CARD_LEAVES if entry.from_card else Kind.LEAVES], row, 1)
    nbytes = stored_bytes(entry.nbytes, entry.dtype, entry.narrow)
    whole = not entry.narrow or not entry.nbytes % WIDTHS[entry.dtype]
    if not (whole and nbytes > 0 and 0 <= entry.offset <= end - start - nbytes):
        raise ProtocolError(f"malformed unit: a leaf of field {name!r} is not within its row")
    if not entry.narrow:
        return source, start + entry.offset, nbytes
    narrow = Narrow(source, start + entry.offset, entry.narrow, entry.dtype)
    return Source("dram", NO_MEMORY, narrow=narrow), 0, entry.nbytes
