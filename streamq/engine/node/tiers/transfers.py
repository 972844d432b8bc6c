"""Moves units between the arena and segment files, many at a time. Whoever asks decides which, and why."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from streamq.engine.node.tiers.copies import NO_ID, NOWHERE, Copy, Inventory, Stripe, any_live
from streamq.engine.node.tiers.hbm import Hbm
from streamq.engine.node.tiers.needs import Needs
from streamq.engine.pins import Pin
from streamq.errors import CapacityError, DeviceError, SampleLost, StorageError
from streamq.sizes import MiB
from streamq.tiers import diskio
from streamq.tiers.allocator import Growth
from streamq.tiers.sparse import SparseUnit
from streamq.tiers.ssd import Segments, off_loop
from streamq.tiers.turns import Turns
from streamq.units.cut import join
from streamq.units.format import UnitView
from streamq.units.place import Place

_GROUP_BYTES_MAX = 8 * MiB
_GROUP_UNITS_MAX = 2048
_GAP_BYTES_MAX = 2 * diskio.BLOCK
_READ_BYTES_MAX = 20 * MiB  # in flight
_READERS = 8  # the other threads stay free for writes and syncs
_READS_PER_LOAD_MAX = 16  # short reads share a thread's turn, but leave work for the other threads
_RETRY_S = 0.1
_LULL_S = 0.1


def places_of(copies: Iterable[Copy]) -> list[Place]:
    return [copy.disk for copy in copies if copy.disk is not None]


def groups(copies: Iterable[Copy], bytes_max: int = _GROUP_BYTES_MAX) -> Iterator[list[Copy]]:
    """Split units, in order, into those that one system call can move: resident ones, or neighbours on disk."""
    group: list[Copy] = []
    nbytes = 0
    for copy in copies:
        if group and not (
            nbytes + copy.nbytes <= bytes_max and len(group) < _GROUP_UNITS_MAX and _go_together(group[-1], copy)
        ):
            yield group
            group, nbytes = [], 0
        group.append(copy)
        nbytes += copy.nbytes
    if group:
        yield group


def _go_together(first: Copy, second: Copy) -> bool:
    if first.tail is not None or second.tail is not None:
        return False
    if first.offset != NOWHERE or second.offset != NOWHERE:
        return first.offset != NOWHERE and second.offset != NOWHERE
    one, two = first.disk, second.disk
    if one is None or two is None or one.segment != two.segment:
        return False
    return 0 <= two.offset - one.offset - one.nbytes <= _GAP_BYTES_MAX


def in_disk_order(copies: Iterable[Copy]) -> list[Copy]:
    """Units that are on disk, each run of them in one segment sorted by offset."""
    runs = groupby(copies, lambda copy: copy.disk and copy.disk.segment)
    return [copy for _, run in runs for copy in sorted(run, key=lambda copy: copy.disk.offset if copy.disk else 0)]


_Landed = tuple[int, int, list[int] | None]  # a copy's offset in the arena, its length, and its rows


@dataclass(slots=True)
class _Read:
    """Whole neighbours in one file, or parts of one unit; and their room in the arena."""

    copies: list[Copy]
    places: list[Place]  # that they had when it began
    wanted: list[Place]  # the same, but for dead rows
    path: str
    offset: int
    nbytes: int
    growth: Growth | None  # if that room is yet to get its pages

    def run(self, arena: memoryview, turns: Turns) -> tuple[Sequence[_Landed | None], int]:
        """Blocking. Says where each has landed, or None if it may be damaged; and how many bytes were read."""
        try:
            if self.wanted[0].partial:
                ends = list(accumulate((place.unit_bytes for place in self.wanted), initial=self.offset))
                memories = [arena[start:end] for start, end in pairwise(ends)]
                lengths, nbytes = diskio.read_stripes(self.path, list(zip(self.wanted, memories, strict=True)))
                spots = zip(ends, lengths, self.wanted, strict=False)
                return [(at, length, place.kept) if length else None for at, length, place in spots], nbytes
            memory, shift = arena[self.offset :], self.offset - diskio.to_read(self.places)[0]
            intact = diskio.read_units(self.path, self.places, memory, turns.take(self.nbytes))
            pairs = zip(self.places, intact, strict=True)
            return [(p.offset + shift, p.nbytes, p.kept) if ok else None for p, ok in pairs], self.nbytes
        except OSError as error:
            if not diskio.is_damage(error):
                raise
            return [None] * len(self.copies), 0


def _rows_of(copy: Copy) -> set[int]:
    return set((copy.disk and copy.disk.kept) or range(copy.rows))


def _read_together(wanted: dict[Copy, Place], bytes_max: int) -> Iterator[list[Copy]]:
    """Whole neighbours, and the parts of one unit, about in their order."""
    parts: dict[tuple[int, int], list[Copy]] = {}
    for copy, place in wanted.items():
        if place.partial:
            parts.setdefault((place.segment, place.offset), []).append(copy)
    for partial, run in groupby(wanted, lambda copy: wanted[copy].partial):
        if not partial:
            yield from groups(in_disk_order(run), bytes_max)
        for copy in run if partial else ():
            some = parts.pop((wanted[copy].segment, wanted[copy].offset), [])
            step = max(min(bytes_max // copy.nbytes, _GROUP_UNITS_MAX), 1)
            yield from (some[first : first + step] for first in range(0, len(some), step))


class Transfers:
    def __init__(self, inventory: Inventory, hbm: Hbm, tasks: TaskGroup) -> None:
        self._inventory = inventory
        self._hbm = hbm
        self._tasks = tasks
        self.group_bytes = min(_GROUP_BYTES_MAX, inventory.budget_bytes // 16)
        self.loading: dict[Copy, asyncio.Future[None]] = {}
        self.needs = Needs(inventory, self.loading)
        self.loads = self.loading_bytes = self.read_bytes = 0
        self._loaded_at = float("-inf")
        self._readers = asyncio.Semaphore(_READERS)
        self._turns = Turns(_READ_BYTES_MAX)

    @property
    def reading(self) -> bool:
        return bool(self.loads) or time.monotonic() - self._loaded_at < _LULL_S

    def load(self, copies: Iterable[Copy], ceiling: int, bytes_max: int | None = None) -> set[asyncio.Future[None]]:
        """Start reading into the arena the copies and stripes that are only on disk, while it has room below `ceiling`.

        Returns what to wait for. Afterwards each is resident, or lost, or still on disk: for want of room, or because
        its read met damage. It starts no more once `bytes_max` are on their way.
        """
        absent = [copy for copy in dict.fromkeys(copies) if copy.offset == NOWHERE and copy.disk is not None]
        reads, nbytes = list[_Read](), 0
        wanted = {copy: self._wanted(copy) for copy in absent if copy not in self.loading}
        for group in _read_together(wanted, self.group_bytes):
            if bytes_max is not None and self.loading_bytes >= bytes_max:
                break
            if (read := self._plan(group, [wanted[copy] for copy in group], ceiling)) is None:
                break
            reads.append(read)
            nbytes += read.nbytes
            if 4 * nbytes >= self.group_bytes or len(reads) == _READS_PER_LOAD_MAX:
                self._start(reads)
                reads, nbytes = [], 0
        if reads:
            self._start(reads)
        return {self.loading[copy] for copy in absent if copy in self.loading}

    async def save(self, group: Sequence[Copy], disk: Segments) -> list[Place | None]:
        """Write one of `groups` to `disk`, from wherever it is. A lost unit gets no place."""
        if group[0].tail is not None:
            try:
                async with self._hbm.whole(group[0]) as whole:
                    return await self.save([whole], disk)
            except (CapacityError, DeviceError) as error:
                raise OSError(errno.EIO, str(error)) from error
        inventory = self._inventory
        with inventory.pins.take(group):
            if group[0].offset != NOWHERE:
                places = await disk.append(inventory.arena.memory, [(copy.offset, copy.nbytes) for copy in group])
                pairs = zip(places, group, strict=True)
                return [place if copy.kept is None else replace(place, kept=copy.kept) for place, copy in pairs]
            if not (old := places_of(group)):
                return [None]
            written = await disk.copy(inventory.segment_of(old[0]).path, old)
            for copy, place, pair in zip(group, old, written, strict=True):
                if pair is None or pair[0] is not place:
                    inventory.damaged(copy, place, pair and pair[0])
            return [pair and pair[1] for pair in written]

    async def gather(self, wanted: Sequence[Sequence[Copy]]) -> list[tuple[Copy, memoryview]]:
        """For each list of pinned copies, as `Needs.serve` gives them, one unit in host memory, with its `Copy`.

        What the arena has no room for is read into a buffer of its own. Raises `SampleLost` if any is damaged.
        """
        inventory, parts = self._inventory, list(dict.fromkeys(part for some in wanted for part in some))
        if loads := self.load(parts, inventory.budget_bytes):
            await asyncio.wait(loads)
        aside = {part: await self._read_aside(part) for part in parts if part.offset == NOWHERE}

        def reach(part: Copy) -> tuple[Copy, memoryview]:
            return aside.get(part) or (part, inventory.memory(part))

        joined = {}
        for some in {tuple(some) for some in wanted if len(some) > 1}:
            buffer = diskio.aligned_buffer(sum(part.nbytes for part in some))
            views = [UnitView(reach(part)[1]) for part in some]
            nbytes = await off_loop(join, [(view, 0, view.rows) for view in views], buffer)
            kept = [row for part in some for row in part.kept or ()]
            joined[some] = Copy(NO_ID, some[0].rows, nbytes, NOWHERE, kept), buffer[:nbytes]
        if any(part.offset == NOWHERE and part not in aside for part in parts):  # with its card, during a wait
            raise SampleLost("a unit here has moved")
        return [joined[tuple(some)] if len(some) > 1 else reach(some[0]) for some in wanted]

    async def _read_aside(self, copy: Copy) -> tuple[Copy, memoryview]:
        while (place := copy.disk) is not None:
            try:
                unit = await off_loop(diskio.read_unit, self._inventory.segment_of(place).path, place)
            except OSError as error:
                if not diskio.is_damage(error):
                    raise StorageError(f"a unit cannot be read from disk: {error}") from None
                unit = None
            if unit is not None:
                self.read_bytes += len(unit)
                return Copy(NO_ID, copy.rows, len(unit), NOWHERE, place.kept), unit
            if await self.check(copy):
                raise StorageError("a unit cannot be read from disk, though its checksums are right")
        raise SampleLost("a unit here is damaged, or has moved")

    async def read_blocks(self, copy: Copy, unit: SparseUnit, read: Callable[[], None]) -> None:
        """`read` is one of the unit's methods. Raises `SampleLost` if it meets damage."""
        before = unit.read_bytes
        try:
            await off_loop(read)
        except OSError as error:
            if not diskio.is_damage(error) or (await self.check(copy) and copy.disk is unit.place):
                raise StorageError(f"a unit cannot be read from disk: {error}") from None
            raise SampleLost("a unit here is damaged, or has moved") from None
        self.read_bytes += unit.read_bytes - before

    async def verify(self, path: str, place: Place) -> bool:
        """A reader could not read this copy or stripe. Returns whether the engine can."""
        segments = [disk.all[place.segment] for disk in self._inventory.disks if place.segment in disk.all]
        for copy in [copy for segment in segments if segment.path == path for copy in segment.copies]:
            if copy.disk.offset == place.offset:  # its place may have been narrowed since, by this same damage
                is_current = place == copy.disk or (place.partial and set(place.kept or ()) <= _rows_of(copy))
                return await self.check(copy) and is_current
        return False

    async def check(self, copy: Copy) -> bool:
        """Whether all that a copy has on disk is intact, or all that a stripe's unit has. The rest is given up."""
        copy = copy.whole if isinstance(copy, Stripe) else copy
        if (place := copy.disk) is None:
            return False
        (intact,) = await off_loop(diskio.verify_units, self._inventory.segment_of(place).path, [place])
        if intact is not place:
            self._inventory.damaged(copy, place, intact)
        return intact is place

    def _wanted(self, copy: Copy) -> Place:
        """A copy that is mostly dead is read without those stripes, unless a plan or a snapshot may still name them."""
        place = copy.disk
        assert place is not None
        if not copy.dead or 2 * copy.live > len(copy.kept or copy.dead) or self._inventory.is_in_use(copy):
            return place
        live = [index for index in range(place.stripe_count) if any_live(place.rows_of(index), copy.dead)]
        return place.only(live) if 0 < 2 * len(live) <= place.stripe_count else place

    def _plan(self, group: list[Copy], wanted: list[Place], ceiling: int) -> _Read | None:
        inventory, places = self._inventory, places_of(group)
        nbytes = sum(place.unit_bytes for place in wanted) if wanted[0].partial else diskio.to_read(places)[1]
        if inventory.used_bytes + nbytes > ceiling:
            return None
        try:
            growth = inventory.arena.begin_growth(nbytes, align := 1 if wanted[0].partial else diskio.BLOCK)
            offset = inventory.allocate(nbytes, align) if growth is None else growth.start
        except CapacityError:
            offset = None
        if offset is None:
            return None
        self.loading_bytes += nbytes
        return _Read(group, places, wanted, inventory.segment_of(places[0]).path, offset, nbytes, growth)

    def _start(self, reads: list[_Read]) -> None:
        pin = self._inventory.pin(copy for read in reads for copy in read.copies)
        done = asyncio.get_running_loop().create_future()
        self.loading.update(dict.fromkeys(pin.items, done))
        self.loads += 1
        self._tasks.start_soon(self._load, pin, reads, done)

    async def _has_pages(self, read: _Read) -> bool:
        try:
            return read.growth is None or await self._inventory.arena.grow(read.growth, read.nbytes)
        except CapacityError:
            self.loading_bytes -= read.nbytes
            await anyio.sleep(_RETRY_S)
            return False

    async def _load(self, pin: Pin[Copy], reads: list[_Read], done: asyncio.Future[None]) -> None:
        inventory, suspects = self._inventory, list[Copy]()
        reads = [read for read in reads if await self._has_pages(read)]
        try:
            async with self._readers:
                results = await off_loop(lambda: [read.run(inventory.arena.memory, self._turns) for read in reads])
        except OSError:  # a file is out of reach for now, and prefetch would try again at once
            results = [([], 0)] * len(reads)
            await anyio.sleep(_RETRY_S)
        for read, (landed, nbytes) in zip(reads, results, strict=True):
            start = read.offset
            for copy, place, spot in zip(read.copies, read.places, landed, strict=False):
                if copy.disk is place and spot is None:
                    suspects.append(copy.whole if isinstance(copy, Stripe) else copy)
                elif copy.disk is place and spot is not None:
                    inventory.free(start, spot[0] - start)
                    inventory.set_offset(copy, spot[0])
                    start, copy.nbytes, copy.kept = spot[0] + spot[1], spot[1], spot[2]
            inventory.free(start, read.offset + read.nbytes - start)
            self.read_bytes += nbytes
            self.loading_bytes -= read.nbytes
        for copy in dict.fromkeys(suspects):
            with contextlib.suppress(OSError):
                if await self.check(copy):  # the fault has passed, or its stripes are malformed, as readers will say
                    await anyio.sleep(_RETRY_S / len(suspects))
        for copy in pin.items:
            del self.loading[copy]
        pin.release()
        self.loads -= 1
        self._loaded_at = time.monotonic()
        done.set_result(None)
