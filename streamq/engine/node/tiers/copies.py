"""A node's copies of units, and where each one is: in DRAM, on disk, in both, or partly in a producer's HBM.

    commit or fetch ──► DRAM ──spill──► DRAM and disk ──evict──► disk ──load──► DRAM and disk
    commit with a tail ──► HBM ──demote──► DRAM

A copy goes when the catalog has forgotten it and its last pin and hold are released. It is lost if its only place is
damaged, or dies with a card. Only `Inventory` changes where a copy is.
"""

from __future__ import annotations

import itertools
import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable

import msgspec

from streamq.engine.node.tiers.upstream import Upstream
from streamq.engine.pins import Pins
from streamq.protocol.messages import InArena, InPool, Location, OnDisk
from streamq.tiers.dram import Arena
from streamq.tiers.placement import Heat
from streamq.tiers.ssd import Segment, Segments
from streamq.units.cut import cut
from streamq.units.place import Place

_log = logging.getLogger(__name__)
NOWHERE = -1
NO_ID = 0  # of a copy that the node has made for a moment, and that the catalog never hears of
_ID_BITS = 40  # for the units that one node takes in. The bits above are the node's number, which is never reused


class Tail(msgspec.Struct, gc=False, eq=False):
    """The part of a copy that is in HBM, and the extent of the arena that has the rest."""

    pool: str
    offset: int
    nbytes: int
    head: int
    head_bytes: int
    retired: bool = False


class Copy(msgspec.Struct, gc=False, eq=False):
    """There may be millions, so it is small and untracked by the GC. Rows keep their numbers when it is cut."""

    id: int  # its unit's
    rows: int
    nbytes: int  # that a reader would get, and likewise `kept`
    offset: int  # in the arena
    kept: list[int] | None = None  # the rows that are left, once it has been cut
    disk: Place | None = None
    tail: Tail | None = None  # while it has one, it is neither spilled nor cut
    live: int = 0  # rows that the catalog still needs
    dead: bytes | None = None  # marks the others, if there are any
    was_read: bool = False

    @property
    def lost(self) -> bool:
        return self.offset == NOWHERE and self.disk is None

    @property
    def whole_bytes(self) -> int:
        return self.nbytes + (0 if self.tail is None else self.tail.nbytes)


def unit_ids(node: int) -> itertools.count[int]:
    return itertools.count((node << _ID_BITS) + 1)


class Inventory:
    def __init__(self, arena: Arena, upstream: Upstream, changed: Callable[[], None]) -> None:
        """`changed` is called whenever there may be more room."""
        self.arena = arena
        self.allocate = arena.allocate
        self.changed = changed
        self.new_ids = unit_ids(0)
        self.by_id: dict[int, Copy] = {}
        self.resident: dict[Copy, None] = {}
        self.pins = Pins(self.drop)  # for readers: a pinned copy stays where it is
        self.holds = Pins(self.drop)  # a held copy may move, but keeps all its rows
        self.frayed: set[Copy] = set()  # that have lost rows lately
        self.heat: Heat[Copy] = Heat()
        self.disks: list[Segments] = []
        self.disk_only_bytes: Counter[Segments] = Counter()
        self.thinned: set[Segment] = set()  # that have lost a copy lately
        self.lost_units = 0
        self.on_tail_dropped: Callable[[Copy], None] = self.take_tail
        self._upstream = upstream

    @property
    def budget_bytes(self) -> int:
        """It is less than `memory=` while the host's other processes leave less."""
        return self.arena.space.budget_bytes

    @property
    def used_bytes(self) -> int:
        return self.arena.space.used_bytes

    def free(self, offset: int, nbytes: int) -> None:
        self.arena.space.free(offset, nbytes)
        self.changed()

    def memory(self, copy: Copy) -> memoryview:
        return self.arena.memory[copy.offset : copy.offset + copy.nbytes]

    def disk_of(self, place: Place) -> Segments:
        return next(disk for disk in self.disks if place.segment in disk.all)

    def segment_of(self, place: Place) -> Segment:
        return self.disk_of(place).all[place.segment]

    def is_in_use(self, copy: Copy) -> bool:
        return copy in self.pins.counts or copy in self.holds.counts

    # What the catalog knows of.

    def keep(self, copy: Copy) -> None:
        """From now on the copy stays, until the catalog forgets it."""
        if copy.id in self.by_id:
            self.forget([copy.id])
        self.by_id[copy.id], copy.live = copy, copy.rows
        if copy.tail is None and copy.offset != NOWHERE:
            self.resident[copy] = None
        self.changed()

    def keep_on_disk(self, id: int, rows: int, place: Place) -> Copy:
        self.set_place(copy := Copy(id, rows, 0, NOWHERE), place)
        self.keep(copy)
        return copy

    def find(self, ids: Iterable[int]) -> list[Copy]:
        """One that is not here reads as lost."""
        return [self.by_id.get(id) or Copy(NO_ID, 0, 0, NOWHERE) for id in ids]

    def upcoming(self, nbytes: int, *, open_only: bool) -> list[Copy]:
        """About `nbytes` of the copies that tasks will read, the soonest first."""
        found = []
        for copy in filter(None, map(self.by_id.get, self._upstream.upcoming(open_only=open_only))):
            found.append(copy)
            if (nbytes := nbytes - copy.nbytes) <= 0:
                break
        return found

    def thin(self, id: int, dead: bytes) -> None:
        if (copy := self.by_id.get(id)) is not None:
            copy.dead, copy.live = dead, dead.count(0)
            self.frayed.add(copy)

    def forget(self, ids: Iterable[int]) -> None:
        for id in ids:
            if (copy := self.by_id.pop(id, None)) is not None:
                copy.live = 0
                self.drop(copy)

    def drop(self, copy: Copy) -> None:
        """Free a copy, unless something still needs it."""
        self.changed()
        if not (copy.live or self.is_in_use(copy)):
            if copy.tail is not None:
                self.on_tail_dropped(copy)
            if copy.disk is not None:
                self.set_place(copy, None)
            self.set_offset(copy, NOWHERE)
            self.heat.of.pop(copy, None)

    def damaged(self, copy: Copy, place: Place) -> None:
        """Its bytes on disk failed their checksum."""
        if copy.disk is place:
            _log.error("a unit of %d rows in %s is damaged", copy.live, self.segment_of(place).path)
            self.set_place(copy, None)
            self.lost_units += self.report_if_lost(copy)

    def report_if_lost(self, copy: Copy) -> bool:
        if copy.lost and copy.live:
            self._upstream.lost(copy.id)
        return copy.lost

    # Where a copy is.

    def set_offset(self, copy: Copy, offset: int) -> None:
        """Record that it has been read into the arena; or with `NOWHERE`, free its DRAM."""
        self._count(copy, -1)
        if copy.offset != NOWHERE:
            self.free(copy.offset, copy.nbytes)
            self.resident.pop(copy, None)
        self._move(copy, offset)

    def take_tail(self, copy: Copy, whole: Copy | None = None) -> None:
        """Take its head and tail from it, for the caller to free. It gets the extent of `whole` in their place."""
        copy.tail, copy.nbytes = None, copy.nbytes if whole is None else whole.nbytes
        self._move(copy, NOWHERE if whole is None else whole.offset)
        if copy.dead is not None:
            self.frayed.add(copy)

    def set_place(self, copy: Copy, place: Place | None) -> None:
        self._count(copy, -1)
        if copy.disk is not None:
            segment = self.segment_of(copy.disk)
            segment.copies.remove(copy)
            self.thinned.add(segment)
        copy.disk = place
        if place is not None:
            self.segment_of(place).copies.add(copy)
            if copy.offset == NOWHERE:
                copy.nbytes, copy.kept = place.nbytes, place.kept
        self._count(copy, 1)

    def repack(self, copy: Copy) -> None:
        """Move a resident copy that is not pinned into the smallest hole that fits it, which may overlap its own."""
        old, nbytes, memory = copy.offset, copy.nbytes, self.arena.memory
        self.free(old, nbytes)
        new = self.allocate(nbytes)
        assert new is not None
        if new != old:
            memory[new : new + nbytes] = memory[old : old + nbytes]
            copy.offset = new

    def cut(self, copy: Copy, dead: bytes) -> None:
        """Remove the dead rows of a resident copy that is not in use. Raises `ProtocolError` if it is malformed."""
        before = copy.kept or range(copy.rows)
        kept = [row for row in before if not dead[row]]
        if len(kept) < len(before):
            nbytes = cut(self.memory(copy), [bisect_left(before, row) for row in kept])
            self.free(copy.offset + nbytes, copy.nbytes - nbytes)
            copy.nbytes, copy.kept = nbytes, kept

    def locate(self, copy: Copy) -> Location:
        """For a reader, who has it pinned."""
        copy.was_read = True
        if copy.offset != NOWHERE:
            return self.in_arena(copy.offset, copy.nbytes, copy.tail)
        assert copy.disk is not None
        return OnDisk(self.segment_of(copy.disk).path.encode(errors="surrogateescape"), copy.disk)

    def in_arena(self, offset: int, nbytes: int, tail: Tail | None = None) -> InArena:
        spot = None if tail is None else InPool(tail.pool, tail.offset, tail.nbytes)
        return InArena(offset, nbytes, self.arena.epoch_of(offset, nbytes), spot)

    def _move(self, copy: Copy, offset: int) -> None:
        copy.offset = offset
        if offset != NOWHERE:
            self.resident[copy] = None
        if copy.disk is not None:
            self._count(copy, 1)
            copy.nbytes, copy.kept = copy.disk.nbytes, copy.disk.kept

    def _count(self, copy: Copy, sign: int) -> None:
        if copy.disk is not None and copy.offset == NOWHERE:
            self.disk_only_bytes[self.disk_of(copy.disk)] += sign * copy.disk.nbytes
