"""Keeps track of each unit's copies, in DRAM and on disk, and keeps them in place while someone reads them."""

from __future__ import annotations

import itertools
import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable

from streamq.engine.catalog.samples.plan import Read
from streamq.engine.catalog.samples.sample import NOWHERE, Tail, Unit
from streamq.protocol.messages import InArena, InPool, Location, OnDisk
from streamq.tiers.dram import Arena
from streamq.tiers.placement import Heat
from streamq.tiers.ssd import Segment, Segments
from streamq.units.place import Place

_log = logging.getLogger(__name__)


class Inventory:
    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.allocate = arena.allocate
        self.free = arena.space.free
        self.resident: dict[Unit, None] = {}
        self.heat: Heat[Unit] = Heat()
        self.disks: list[Segments] = []
        self.disk_only_bytes: Counter[Segments] = Counter()
        self.thinned: set[Segment] = set()  # that have lost a unit lately
        self.lost_units = 0
        self.on_tail_dropped: Callable[[Unit], None] = self.disown
        self.on_dropped_away: Callable[[Unit], None] = lambda _: None
        self.numbered: dict[int, Unit] = {}
        self._numbers = itertools.count(1)

    @property
    def budget_bytes(self) -> int:
        """It is less than `memory=` while the host's other processes leave less."""
        return self.arena.space.budget_bytes

    @property
    def used_bytes(self) -> int:
        return self.arena.space.used_bytes

    def disk_of(self, place: Place) -> Segments:
        return next(disk for disk in self.disks if place.segment in disk.all)

    def segment_of(self, place: Place) -> Segment:
        return self.disk_of(place).all[place.segment]

    def adopt(self, unit: Unit) -> None:
        """Take in a unit that has just been committed."""
        if unit.tail is None and unit.offset != NOWHERE:
            self.resident[unit] = None

    def number(self, unit: Unit) -> int:
        if not unit.number:
            unit.number = next(self._numbers)
            self.numbered[unit.number] = unit
        return unit.number

    def disown(self, unit: Unit) -> None:
        """Forget a unit's extent of the arena, which someone else will free."""
        unit.offset = NOWHERE
        self._count(unit, 1)
        if unit.disk is not None:
            unit.nbytes, unit.kept = unit.disk.nbytes, unit.disk.kept

    def set_offset(self, unit: Unit, offset: int) -> None:
        """Record that a unit's disk copy has been read into the arena; or with `NOWHERE`, free its DRAM."""
        self._count(unit, -1)
        if unit.offset != NOWHERE:
            self.free(unit.offset, unit.nbytes)
            self.resident.pop(unit, None)
        unit.offset = offset
        if offset != NOWHERE:
            self.resident[unit] = None
        self._count(unit, 1)
        if unit.disk is not None:
            unit.nbytes, unit.kept = unit.disk.nbytes, unit.disk.kept

    def repack(self, unit: Unit) -> None:
        """Move a resident unit that is not pinned into the smallest hole that fits it, which may overlap its own."""
        old, nbytes, memory = unit.offset, unit.nbytes, self.arena.memory
        self.free(old, nbytes)
        new = self.allocate(nbytes)
        assert new is not None
        if new != old:
            memory[new : new + nbytes] = memory[old : old + nbytes]
            unit.offset = new

    def set_place(self, unit: Unit, place: Place | None) -> None:
        self._count(unit, -1)
        if unit.disk is not None:
            segment = self.segment_of(unit.disk)
            segment.units.remove(unit)
            self.thinned.add(segment)
        unit.disk = place
        if place is not None:
            self.segment_of(place).units.add(unit)
            if unit.offset == NOWHERE:
                unit.nbytes, unit.kept = place.nbytes, place.kept
        self._count(unit, 1)

    def damaged(self, unit: Unit, place: Place) -> None:
        """A disk copy failed its checksum. Without another, the unit is lost, and reads of it will say so."""
        if unit.disk is place:
            _log.error("a unit of %d rows in %s is damaged", unit.live, self.segment_of(place).path)
            self.set_place(unit, None)
            self.lost_units += unit.lost

    def drop(self, unit: Unit) -> None:
        """Forget a unit, unless something still needs it."""
        if not (unit.live or unit.pins or unit.holds):
            if unit.tail is not None:
                self.on_tail_dropped(unit)
            if unit.disk is not None:
                self.set_place(unit, None)
            self.set_offset(unit, NOWHERE)
            self.heat.of.pop(unit, None)
            self.numbered.pop(unit.number, None)
            if unit.away is not None:
                self.on_dropped_away(unit)

    def pin(self, units: Iterable[Unit]) -> None:
        for unit in units:
            unit.pins += 1

    def unpin(self, units: Iterable[Unit]) -> None:
        for unit in units:
            unit.pins -= 1
            self.drop(unit)

    def hold(self, units: Iterable[Unit]) -> None:
        for unit in units:
            unit.holds += 1

    def unhold(self, units: Iterable[Unit]) -> None:
        for unit in units:
            unit.holds -= 1
            self.drop(unit)

    def locate(self, read: Read) -> None:
        """Complete a plan whose units are pinned, and none of them lost."""
        read.plan.units = [*map(self._location, read.units), *read.plan.units]
        for piece in read.plan.pieces:
            if piece.unit < len(read.units) and (kept := read.units[piece.unit].kept) is not None:
                piece.row = bisect_left(kept, piece.row)

    def in_arena(self, offset: int, nbytes: int, tail: Tail | None = None) -> InArena:
        spot = None if tail is None else InPool(tail.pool, tail.offset, tail.nbytes)
        return InArena(offset, nbytes, self.arena.epoch_of(offset, nbytes), spot)

    def _location(self, unit: Unit) -> Location:
        unit.was_read = True
        if unit.offset != NOWHERE:
            return self.in_arena(unit.offset, unit.nbytes, unit.tail)
        assert unit.disk is not None
        return OnDisk(self.segment_of(unit.disk).path.encode(errors="surrogateescape"), unit.disk)

    def _count(self, unit: Unit, sign: int) -> None:
        if unit.disk is not None and unit.offset == NOWHERE:
            self.disk_only_bytes[self.disk_of(unit.disk)] += sign * unit.disk.nbytes
