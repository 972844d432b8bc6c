"""Removes rows from a unit, in place."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from streamq.errors import ProtocolError
from streamq.units.format import Blueprint, UnitView


def cut(memory: memoryview, rows: Sequence[int]) -> int:
    """Keep these rows, which ascend, and return the new length. Bytes only move down, so it needs no other space."""
    view = UnitView(memory)
    if rows[-1] >= view.rows:
        raise ProtocolError(f"malformed unit: it has {view.rows} rows, which is too few")
    bounds = [view.bounds(column, 0, view.rows) for column in range(len(view.layout.columns))]
    blueprint = Blueprint(view.layout, len(rows), ([ends[row + 1] - ends[row] for row in rows] for ends in bounds))
    if blueprint.nbytes > len(memory):
        raise ProtocolError("malformed unit: its columns overlap, or it is cut short")
    breaks = [0, *(i for i in range(1, len(rows)) if rows[i] != rows[i - 1] + 1), len(rows)]
    runs = [(rows[first], rows[last - 1] + 1) for first, last in pairwise(breaks)]
    blueprint.write_head(memory)
    for ends, (at, _) in zip(bounds, blueprint.regions, strict=True):
        for first, last in runs:
            nbytes = ends[last] - ends[first]
            memory[at : at + nbytes] = memory[ends[first] : ends[last]]
            at += nbytes
    return blueprint.nbytes
