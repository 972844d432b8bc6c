"""Removes rows and values from a unit, in place; and makes a unit of some rows of others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from operator import sub

from streamq.errors import ProtocolError
from streamq.sizes import MiB
from streamq.units.format import Blueprint, UnitView

_COPY_BYTES_MAX = 4 * MiB  # at once, since a copy holds the GIL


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


def join(runs: Sequence[tuple[UnitView, int, int]], memory: memoryview) -> int:
    """Make a unit at the front of `memory`, and return its length. Each run is a unit, a first row and a count."""
    layout = runs[0][0].layout
    if any(view.layout.encoded != layout.encoded for view, _, _ in runs):
        raise ProtocolError("malformed unit: its parts differ in their columns")
    columns = [[view.bounds(column, row, count) for view, row, count in runs] for column in range(len(layout.columns))]
    sizes = (chain.from_iterable([map(sub, ends[1:], ends) for ends in column]) for column in columns)
    blueprint = Blueprint(layout, sum([count for _, _, count in runs]), sizes)
    if blueprint.nbytes > len(memory):
        raise ProtocolError("malformed unit: its columns overlap, or it is cut short")
    blueprint.write_head(memory)
    for column, (at, _) in zip(columns, blueprint.regions, strict=True):
        for (view, _, _), ends in zip(runs, column, strict=True):
            for start in range(ends[0], ends[-1], _COPY_BYTES_MAX):
                cells = view.memory[start : min(start + _COPY_BYTES_MAX, ends[-1])]
                memory[at : (at := at + len(cells))] = cells
    return blueprint.nbytes


def _runs(rows: Sequence[int]) -> list[tuple[int, int]]:
    breaks = [0, *(i for i in range(1, len(rows)) if rows[i] != rows[i - 1] + 1), len(rows)]
    return [(rows[first], rows[last - 1] + 1) for first, last in pairwise(breaks) if rows]
