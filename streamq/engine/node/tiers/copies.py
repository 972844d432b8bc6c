"""A node's copies of units, and where each one is: in DRAM, on disk, in both, or partly in a producer's HBM.

    commit or fetch ──► DRAM ──spill──► DRAM and disk ──evict──► disk ──load──► DRAM and disk
    commit with a tail ──► HBM ──demote──► DRAM
    disk ──load some rows──► disk, and a `Stripe` in DRAM for each

A copy goes when the catalog has forgotten it and its last pin and hold are released. It is lost if its only place is
damaged, or dies with a card; a damaged stripe takes only its own rows. Only `Inventory` changes where a copy is.
"""

from __future__ import annotations

import itertools
import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import msgspec

from streamq.engine.node.tiers.upstream import Upstream
from streamq.engine.pins import Pin, Pins
from streamq.errors import Replan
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
    nbytes: int  # of the copy that a reader would get: the one in DRAM, or else the one on disk. So is `kept`
    offset: int  # in the arena
    kept: list[int] | None = None  # the rows that are left, once it has been cut
    disk: Place | None = None
    tail: Tail | None = None  # while it has one, it is neither spilled nor cut
    live: int = 0  # rows that the catalog still needs
    dead: bytes | None = None  # marks the others, if there are any
    was_read: bool = False
    blank: dict[str, bytes] | None = None  # by field: marks the live rows whose value is dead
    blank_on_disk: bool = False  # whether `disk` still has such values
    blank_in_memory: bool = False  # whether some have yet to be cut out, so that a write to a disk takes them along

    @property
    def lost(self) -> bool:
        return self.offset == NOWHERE and self.disk is None

    @property
    def whole_bytes(self) -> int:
        return self.nbytes + (0 if self.tail is None else self.tail.nbytes)


class Stripe(Copy, kw_only=True):
    """A few rows of a copy that is only on disk. It is loaded, pinned and evicted by itself, like a small unit."""

    whole: Copy
    index: int


def any_live(rows: list[int] | None, dead: bytes | None) -> bool:
    return dead is None or any(dead[row : row + 1] != b"\1" for row in rows or ())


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
        self.stripes: dict[Copy, dict[int, Stripe]] = {}  # of each copy, by index: those that are resident or in use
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
        """An id that this node lacks gives an empty copy, which is `lost`."""
        return [self.by_id.get(id) or Copy(NO_ID, 0, 0, NOWHERE) for id in ids]

    def upcoming(self, *, open_only: bool) -> Iterator[tuple[Copy, int, int]]:
        """The runs of rows that tasks will read, the soonest first."""
        runs = self._upstream.upcoming(open_only=open_only)
        return ((copy, row, count) for id, row, count in runs if (copy := self.by_id.get(id)) is not None)

    def thin(self, id: int, dead: bytes, blank: dict[str, bytes]) -> None:
        if (copy := self.by_id.get(id)) is not None:
            if blank and blank != copy.blank:
                copy.blank, copy.blank_on_disk, copy.blank_in_memory = blank, copy.disk is not None, True
            copy.dead, copy.live = dead, dead.count(0)
            self.frayed.add(copy)
            for stripe in [s for s in self.stripes.get(copy, {}).values() if not any_live(s.kept, dead)]:
                stripe.live = 0
                self.drop(stripe)

    def forget(self, ids: Iterable[int]) -> None:
        """Copies that were put one after another mostly lie so, and their space is freed in one piece."""
        start = end = 0
        for copy in filter(None, map(self.by_id.pop, ids, itertools.repeat(None))):
            copy.live = 0
            if copy.disk is not None or copy not in self.resident or copy.tail is not None or self.is_in_use(copy):
                self.drop(copy)
                continue
            if copy.offset != end:
                self.free(start, end - start)
                start = copy.offset
            end, copy.offset = copy.offset + copy.nbytes, NOWHERE
            del self.resident[copy]
            self.heat.of.pop(copy, None)
        self.free(start, end - start)

    def drop(self, copy: Copy) -> None:
        """Free a copy, unless something still needs it."""
        self.changed()
        if type(copy) is Stripe:
            if not ((copy.live and copy.offset != NOWHERE) or self.is_in_use(copy)):
                self.set_offset(copy, NOWHERE)
        elif not (copy.live or self.is_in_use(copy)):
            if copy.tail is not None:
                self.on_tail_dropped(copy)
            if copy.disk is not None:
                self.set_place(copy, None)
            self.set_offset(copy, NOWHERE)
            self.heat.of.pop(copy, None)

    def damaged(self, copy: Copy, place: Place, intact: Place | None = None) -> None:
        """Its bytes on disk failed their check, but for the stripes in `intact`."""
        if copy.disk is place:
            _log.error("a unit of %d rows in %s is damaged", copy.live, self.segment_of(place).path)
            self.set_place(copy, intact if copy.offset == NOWHERE else None)
            if copy.disk is not None:
                had = (row for index in range(place.stripe_count) for row in place.rows_of(index))
                if rows := set(had).difference(copy.kept or ()):
                    self.lost_units += 1
                    self._report_rows(copy, rows)
            else:
                self.lost_units += self.report_if_lost(copy)

    def row_in(self, copy: Copy, row: int, count: int) -> int:
        """Where a run of the unit's rows begins in this copy. If it lacks any, the catalog is told, and must replan."""
        if copy.kept is None:
            return row
        first = bisect_left(copy.kept, row)
        if copy.kept[first + count - 1 : first + count] != [row + count - 1]:
            self._report_rows(copy, set(range(row, row + count)).difference(copy.kept))
            raise Replan("some rows of a unit on this node are damaged")
        return first

    def _report_rows(self, copy: Copy, rows: set[int]) -> None:
        if copy.live:
            self._upstream.lost(copy.id, sorted(rows))

    def report_if_lost(self, copy: Copy) -> bool:
        if copy.lost and copy.live:
            self._upstream.lost(copy.id)
        return copy.lost

    # Where a copy is.

    def stripe(self, copy: Copy, index: int) -> Stripe:
        """Of a copy on disk. A new one is forgotten again, unless it is given to `pin`."""
        if (known := self.stripes.get(copy)) and index in known:
            return known[index]
        assert copy.disk is not None
        place = copy.disk.only([index])
        return Stripe(NO_ID, copy.rows, place.unit_bytes, NOWHERE, place.kept, place, whole=copy, index=index)

    def pin(self, copies: Iterable[Copy]) -> Pin[Copy]:
        """As `pins.take`, for copies and stripes."""
        pin = self.pins.take(copies)
        for copy in pin.items:
            if isinstance(copy, Stripe):
                self.stripes.setdefault(copy.whole, {})[copy.index], copy.live = copy, 1
        return pin

    def set_offset(self, copy: Copy, offset: int) -> None:
        """Record that it has been read into the arena; or with `NOWHERE`, free its DRAM."""
        if offset != NOWHERE:
            self._retire_stripes(copy)
        elif isinstance(copy, Stripe) and (known := self.stripes.get(copy.whole, {})).get(copy.index) is copy:
            del known[copy.index]
            self.heat.of.pop(copy, None)
            if not known:
                del self.stripes[copy.whole]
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
        self._retire_stripes(copy)
        for stripe in self.stripes.pop(copy, {}).values():  # they are in use, and a reader that needs the file replans
            stripe.disk = None
        self._count(copy, -1)
        if copy.disk is not None:
            segment = self.segment_of(copy.disk)
            segment.copies.remove(copy)
            self.thinned.add(segment)
        elif place is not None and copy.blank_in_memory:
            copy.blank_on_disk = True
            self.thinned.add(self.segment_of(place))
        copy.disk = place
        if place is not None:
            self.segment_of(place).copies.add(copy)
            if copy.offset == NOWHERE:
                copy.nbytes, copy.kept = place.unit_bytes, place.kept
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
        """Remove what is dead in a resident copy that is not in use. Raises `ProtocolError` if it is malformed."""
        before, copy.blank_in_memory = copy.kept or range(copy.rows), False
        kept = [row for row in before if not dead[row]]
        if len(kept) < len(before) or copy.blank:
            blank = {name: [marks[row] for row in kept] for name, marks in (copy.blank or {}).items()}
            if (nbytes := cut(self.memory(copy), [bisect_left(before, row) for row in kept], blank)) < copy.nbytes:
                self.free(copy.offset + nbytes, copy.nbytes - nbytes)
            copy.nbytes, copy.kept = nbytes, kept if len(kept) < copy.rows else None

    def locate(self, copies: list[Copy]) -> list[Location]:
        """For a reader, who has them pinned."""
        locations, epoch = list[Location](), self.arena.common_epoch
        for copy in copies:
            copy.was_read = True
            if copy.offset == NOWHERE:
                assert copy.disk is not None
                locations.append(OnDisk(self.segment_of(copy.disk).path.encode(errors="surrogateescape"), copy.disk))
            elif epoch and copy.tail is None:
                locations.append(InArena(copy.offset, copy.nbytes, epoch))
            else:
                locations.append(self.in_arena(copy.offset, copy.nbytes, copy.tail))
        return locations

    def in_arena(self, offset: int, nbytes: int, tail: Tail | None = None) -> InArena:
        spot = None if tail is None else InPool(tail.pool, tail.offset, tail.nbytes)
        return InArena(offset, nbytes, self.arena.epoch_of(offset, nbytes), spot)

    def _retire_stripes(self, copy: Copy) -> None:
        for stripe in list(self.stripes.get(copy, {}).values()):
            stripe.live = 0
            self.drop(stripe)

    def _move(self, copy: Copy, offset: int) -> None:
        copy.offset = offset
        if offset != NOWHERE:
            self.resident[copy] = None
        elif copy.disk is not None:
            self._count(copy, 1)
            copy.nbytes, copy.kept = copy.disk.unit_bytes, copy.disk.kept

    def _count(self, copy: Copy, sign: int) -> None:
        if copy.disk is not None and copy.offset == NOWHERE and not isinstance(copy, Stripe):
            self.disk_only_bytes[self.disk_of(copy.disk)] += sign * copy.disk.nbytes
