"""Reads the heads of many units of the arena at once, for a batch whose samples were put one by one."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamq.protocol.messages import InArena, Plan
from streamq.units.format import HEADER, MAGIC, VERSION, Layout, parse_layout

PIECES_MIN = 12  # with fewer, NumPy's fixed costs are more than a loop's
_HEADER = np.dtype("S4, <u2, <u2, <u4, <u4, <i8")  # as in HEADER

Numbers = NDArray[np.int64]
_tail = attrgetter("tail")


def numbers(items: Sequence[object], name: str) -> Numbers:
    """That attribute of each."""
    return np.fromiter(map(attrgetter(name), items), np.int64, len(items))


class Heads(NamedTuple):
    """Each array has an entry for each unit."""

    memory: memoryview
    words: Numbers  # the same memory
    layouts: list[Layout]
    layout_of: Numbers
    offsets: Numbers
    nbytes: Numbers
    rows: Numbers
    tables: Numbers  # where each begins in `words`

    @classmethod
    def of(cls, plan: Plan, memory: memoryview) -> Heads | None:
        """None unless it pays, and all is in order. Opening the units one by one then says what is not."""
        if len(plan.pieces) < PIECES_MIN:
            return None
        if set(map(type, plan.units)) != {InArena} or any(map(_tail, plan.units)):
            return None
        offsets, room = numbers(plan.units, "offset"), numbers(plan.units, "nbytes")
        if ((offsets & 7 != 0) | (offsets < 0) | (room < HEADER.size) | (room > len(memory) - offsets)).any():
            return None
        words = np.frombuffer(memory, np.int64)
        headers = words[(offsets >> 3)[:, None] + np.arange(HEADER.size // 8)].view(_HEADER)[:, 0]
        magic, version, columns, rows, layout_bytes, nbytes = (headers[name] for name in _HEADER.names or ())
        rows, ends = rows.astype(np.int64), offsets + HEADER.size + layout_bytes
        tables = ends + 7 >> 3
        fits = tables + columns * (rows + 1) <= offsets + room >> 3
        if not (fits & (magic == MAGIC) & (version > 0) & (version <= VERSION)).all():
            return None
        encoded = words[(offsets + HEADER.size >> 3)[:, None] + np.arange((layout_bytes.min() + 7) // 8)]
        encoded = encoded.view(np.uint8)[:, : layout_bytes.min()]
        if (layout_bytes == layout_bytes[0]).all() and (encoded == encoded[0]).all():
            known, layout_of = {encoded[0].tobytes(): 0}, np.zeros_like(offsets)
        else:
            known, spans = {}, zip((offsets + HEADER.size).tolist(), ends.tolist(), strict=True)
            layout_of = np.array([known.setdefault(memory[start:end].tobytes(), len(known)) for start, end in spans])
        layouts = list(map(parse_layout, known))
        if (np.array([len(layout.columns) for layout in layouts])[layout_of] != columns).any():
            return None
        return cls(memory, words, layouts, layout_of, offsets, np.minimum(nbytes, room), rows, tables)
