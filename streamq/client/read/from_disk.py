"""Reads units straight from their segment files, when the arena has no room for a whole batch."""

from __future__ import annotations

import os
from bisect import bisect_left

from msgspec.structs import replace

from streamq.errors import StorageError
from streamq.protocol import messages as p
from streamq.tiers import diskio
from streamq.units.cut import cut
from streamq.units.private_memory import HostPool


class Unreadable(StorageError):
    """Only the engine can say whether the copy is damaged, or merely out of this process's reach."""

    def __init__(self, location: p.OnDisk, why: object) -> None:
        super().__init__(f"cannot read {os.fsdecode(location.path)} ({why}): clients need access to the engine's files")
        self.location = location


def read_spilled(plan: p.Plan, pool: HostPool) -> tuple[p.Plan, dict[int, memoryview]]:
    """Blocking. Reads the units that are on disk, and cuts each down to the rows that the plan needs.

    Returns a plan whose pieces count the rows that are left, and the units by their index.
    """
    needed = {index: set[int]() for index, unit in enumerate(plan.units) if isinstance(unit, p.OnDisk)}
    for piece in plan.pieces:
        if piece.unit in needed:
            needed[piece.unit].update(range(piece.row, piece.row + piece.count))
    units, kept = {}, {index: sorted(rows) for index, rows in needed.items()}
    for index, location in enumerate(plan.units):
        if isinstance(location, p.OnDisk):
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
    return replace(plan, pieces=pieces), units


def _read(location: p.OnDisk) -> memoryview:
    try:
        unit = diskio.read_unit(os.fsdecode(location.path), location.place)
    except OSError as error:
        raise Unreadable(location, error.strerror) from None
    if unit is None:
        raise Unreadable(location, "its checksum is wrong")
    return unit
