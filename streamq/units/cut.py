"""Removes rows, and values of rows, from a unit, in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

from streamq.errors import ProtocolError
from streamq.units.format import Blueprint, UnitView


def cut(memory: memoryview, rows: Sequence[int], blank: Mapping[str, Sequence[int]] | None = None) -> int:
    """Keep these rows, which ascend, and return the new length. Bytes only move down, so it needs no other space.

    `blank` has, for some fields, a mark for each of those rows whose value is to be left empty.
    """
    view = UnitView(memory)
    if rows[-1] >= view.rows:
        raise ProtocolError(f"malformed unit: it has {view.rows} rows, which is too few")
    bounds = [view.bounds(column, 0, view.rows) for column in range(len(view.layout.columns))]
    marks = [(blank or {}).get(column.name) or bytes(len(rows)) for column in view.layout.columns]
    sizes = (
        [0 if mark else ends[row + 1] - ends[row] for row, mark in zip(rows, own, strict=True)]
        for ends, own in zip(bounds, marks, strict=True)
    )
    blueprint = Blueprint(view.layout, len(rows), sizes)
    if blueprint.nbytes > len(memory):
        raise ProtocolError("malformed unit: its columns overlap, or it is cut short")
    runs = _runs(rows)
    blueprint.write_head(memory)
    for ends, own, (at, _) in zip(bounds, marks, blueprint.regions, strict=True):
        for first, last in _runs([row for row, mark in zip(rows, own, strict=True) if not mark]) if any(own) else runs:
            nbytes = ends[last] - ends[first]
            memory[at : at + nbytes] = memory[ends[first] : ends[last]]
            at += nbytes
    return blueprint.nbytes


def _runs(rows: Sequence[int]) -> list[tuple[int, int]]:
    breaks = [0, *(i for i in range(1, len(rows)) if rows[i] != rows[i - 1] + 1), len(rows)]
    return [(rows[first], rows[last - 1] + 1) for first, last in pairwise(breaks) if rows]
