"""Reads units straight from their segment files, when the arena has no room for a batch, or only ranges are wanted."""

from __future__ import annotations

import contextlib
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from streamq.client.batch.locate.leaves import stored_span
from streamq.client.batch.resolve import Tensors, Values
from streamq.errors import StorageError
from streamq.paths.driver import Source
from streamq.protocol import messages as p
from streamq.tiers import diskio
from streamq.tiers.sparse import Damaged, SparseUnit
from streamq.units.cut import cut
from streamq.units.private_memory import HostPool


class Unreadable(StorageError):
    """Only the engine can say whether the copy is damaged, or merely out of this process's reach."""

    def __init__(self, location: p.OnDisk, why: object) -> None:
        super().__init__(f"cannot read {os.fsdecode(location.path)} ({why}): clients need access to the engine's files")
        self.location = location


def read_spilled(plan: p.Plan, pool: HostPool) -> tuple[p.Plan, dict[int, Source]]:
    """Blocking. Reads the units that are on disk, and cuts each down to the rows that the plan needs.

    Returns a plan whose pieces count the rows that are left, and the units by their index. In a ranged plan, a large
    unit keeps all its rows, and its tensors are left for `read_blocks`.
    """
    needed = {index: set[int]() for index, unit in enumerate(plan.units) if isinstance(unit, p.OnDisk)}
    sparse = _open_sparse(plan) if plan.ranged else {}
    needed = {index: rows for index, rows in needed.items() if index not in sparse}
    for piece in plan.pieces:
        if piece.unit in needed:
            needed[piece.unit].update(range(piece.row, piece.row + piece.count))
    units, kept = {}, {index: sorted(rows) for index, rows in needed.items()}
    for index, location in enumerate(plan.units):
        if isinstance(location, p.OnDisk) and index in kept:
            unit = _read(location)
            nbytes = cut(unit, kept[index])
            if 2 * nbytes < len(unit) or nbytes < diskio.BLOCK:  # a copy lets the larger buffer go
                units[index] = pool.take(nbytes)
                units[index][:] = unit[:nbytes]
            else:
                units[index] = unit[:nbytes]
    pieces = [
        replace(piece, row=bisect_left(kept[piece.unit], piece.row)) if piece.unit in kept else piece
        for piece in plan.pieces
    ]
    return replace(plan, pieces=pieces), sparse | {index: Source("dram", unit) for index, unit in units.items()}


def read_blocks(columns: Iterable[Values | Tensors]) -> None:
    """Blocking. Reads what the columns need of the units that `read_spilled` has only opened."""
    extents: dict[SparseUnit, list[diskio.Extent]] = {}
    for column in columns:
        leaves = () if isinstance(column, Tensors) else (x for row in column.leafy.values() for x, _ in row.leaves)
        for source, offset, nbytes in map(stored_span, column.spans if isinstance(column, Tensors) else leaves):
            if source.sparse is not None:
                extents.setdefault(source.sparse, []).append((offset, nbytes))
    for unit, some in extents.items():
        with _reading(p.OnDisk(os.fsencode(unit.path), unit.place)):
            unit.read(some)


def _open_sparse(plan: p.Plan) -> dict[int, Source]:
    runs, sources = dict[int, list[tuple[int, int]]](), {}
    for piece in plan.pieces:
        runs.setdefault(piece.unit, []).append((piece.row, piece.count))
    for index, location in enumerate(plan.units):
        if isinstance(location, p.OnDisk) and location.place.by_block:
            with _reading(location):
                unit = SparseUnit(os.fsdecode(location.path), location.place)
                unit.open({name for name, _, _ in plan.columns}, runs[index])
            sources[index] = Source("dram", unit.memory, sparse=unit)
    return sources


@contextlib.contextmanager
def _reading(location: p.OnDisk) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unreadable(location, error.strerror) from None


def _read(location: p.OnDisk) -> memoryview:
    with _reading(location):
        if (unit := diskio.read_unit(os.fsdecode(location.path), location.place)) is None:
            raise Damaged
    return unit
