"""Reads units straight from their segment files, when the arena has no room for a whole batch."""

from __future__ import annotations

import os
from bisect import bisect_left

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


def read_spilled(plan: p.Plan, pool: HostPool) -> dict[int, memoryview]:
    """Blocking. Returns the plan's units that are on disk, by index, each cut down to the rows that it needs."""
    pieces: dict[int, list[p.Piece]] = {}
    for piece in plan.pieces:
        pieces.setdefault(piece.unit, []).append(piece)
    units = {}
    for index, location in enumerate(plan.units):
        if isinstance(location, p.OnDisk):
            unit = _read(location)
            rows = sorted({row for piece in pieces[index] for row in range(piece.row, piece.row + piece.count)})
            nbytes = cut(unit, rows)
            for piece in pieces[index]:
                piece.row = bisect_left(rows, piece.row)
            if 2 * nbytes < len(unit) or nbytes < diskio.BLOCK:
                units[index] = pool.take(nbytes)
                units[index][:] = unit[:nbytes]
            else:
                units[index] = unit[:nbytes]
    return units


def _read(location: p.OnDisk) -> memoryview:
    place = location.place
    start, nbytes = diskio.cover([place])
    buffer = diskio.aligned_buffer(nbytes)
    try:
        (intact,) = diskio.read_units(os.fsdecode(location.path), [place], buffer)
    except OSError as error:
        raise Unreadable(location, error.strerror) from None
    if not intact:
        raise Unreadable(location, "its checksum is wrong")
    return buffer[place.offset - start :][: place.nbytes]
