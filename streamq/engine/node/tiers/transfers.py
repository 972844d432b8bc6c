"""Moves units between the arena and segment files, many at a time. Whoever asks decides which, and why."""

from __future__ import annotations

import asyncio
import errno
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import anyio
from anyio.abc import TaskGroup

from streamq.engine.node.tiers.copies import NOWHERE, Copy, Inventory
from streamq.engine.node.tiers.hbm import Hbm
from streamq.engine.pins import Pin
from streamq.errors import CapacityError, DeviceError
from streamq.sizes import MiB
from streamq.tiers import diskio
from streamq.tiers.ssd import Segments, off_loop
from streamq.tiers.turns import Turns
from streamq.units.place import Place

_GROUP_BYTES_MAX = 8 * MiB
_GROUP_UNITS_MAX = 2048
_GAP_BYTES_MAX = 2 * diskio.BLOCK
_READ_BYTES_MAX = 20 * MiB  # in flight
_READERS = 8  # the other threads stay free for writes and syncs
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


class Transfers:
    def __init__(self, inventory: Inventory, hbm: Hbm, tasks: TaskGroup) -> None:
        self._inventory = inventory
        self._hbm = hbm
        self._tasks = tasks
        self.group_bytes = min(_GROUP_BYTES_MAX, inventory.budget_bytes // 16)
        self.loading: dict[Copy, asyncio.Future[None]] = {}
        self.loads = self.read_bytes = 0
        self._loaded_at = float("-inf")
        self._readers = asyncio.Semaphore(_READERS)
        self._turns = Turns(_READ_BYTES_MAX)

    @property
    def reading(self) -> bool:
        return bool(self.loads) or time.monotonic() - self._loaded_at < _LULL_S

    def load(self, copies: Iterable[Copy], ceiling: int, loads_max: int | None = None) -> set[asyncio.Future[None]]:
        """Start reading into the arena those that are only on disk, while it has room below `ceiling`.

        Returns what to wait for. Afterwards a unit is resident, or lost, or still on disk for want of room.
        """
        absent = [copy for copy in dict.fromkeys(copies) if copy.offset == NOWHERE and copy.disk is not None]
        for group in groups(in_disk_order(copy for copy in absent if copy not in self.loading), self.group_bytes):
            if (loads_max is not None and self.loads >= loads_max) or not self._start_load(group, ceiling):
                break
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
                return [
                    Place(place.segment, place.offset, place.nbytes, place.checksum, copy.kept)
                    for place, copy in zip(places, group, strict=True)
                ]
            if not (old := places_of(group)):
                return [None]
            written = await disk.copy(inventory.segment_of(old[0]).path, old)
            for copy, place, moved in zip(group, old, written, strict=True):
                if moved is None:
                    inventory.damaged(copy, place)
            return written

    async def verify(self, path: str, place: Place) -> bool:
        """A reader could not read this copy. Returns whether the engine can; if not, the copy is given up."""
        inventory = self._inventory
        segments = [disk.all[place.segment] for disk in inventory.disks if place.segment in disk.all]
        copies = [copy for segment in segments if segment.path == path for copy in segment.copies if copy.disk == place]
        if not copies:
            return False
        known = places_of(copies)
        (intact,) = await off_loop(diskio.verify_units, path, known)
        if not intact:
            inventory.damaged(copies[0], known[0])
        return intact

    def _start_load(self, group: list[Copy], ceiling: int) -> bool:
        nbytes = diskio.cover(places_of(group))[1]
        inventory = self._inventory
        try:
            offset = inventory.allocate(nbytes, diskio.BLOCK) if inventory.used_bytes + nbytes <= ceiling else None
        except CapacityError:
            offset = None
        if offset is None:
            return False
        done = asyncio.get_running_loop().create_future()
        self.loading.update(dict.fromkeys(group, done))
        self.loads += 1
        self._tasks.start_soon(self._load, inventory.pins.take(group), places_of(group), offset, done)
        return True

    async def _load(self, pin: Pin[Copy], places: list[Place], start: int, done: asyncio.Future[None]) -> None:
        inventory, base, group = self._inventory, start, list(pin.items)
        first, nbytes = diskio.cover(places)
        verdicts: Sequence[bool | None] = [None] * len(group)
        try:
            if group[0].disk is places[0]:
                path, memory = inventory.segment_of(places[0]).path, inventory.arena.memory[base : base + nbytes]
                async with self._readers:
                    verdicts = await off_loop(diskio.salvage_units, path, places, memory, self._turns.take(nbytes))
                self.read_bytes += nbytes
        except OSError:  # the file is out of reach for now, and prefetch would try again at once
            await anyio.sleep(_RETRY_S)
        for copy, place, intact in zip(group, places, verdicts, strict=True):
            del self.loading[copy]
            if intact and copy.disk is place:
                offset = base + place.offset - first
                inventory.free(start, offset - start)
                inventory.set_offset(copy, offset)
                start = offset + place.nbytes
            elif intact is False:
                inventory.damaged(copy, place)
        inventory.free(start, base + nbytes - start)
        pin.release()
        self.loads -= 1
        self._loaded_at = time.monotonic()
        done.set_result(None)
