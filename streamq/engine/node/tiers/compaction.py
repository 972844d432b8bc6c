"""Wins back space around long-lived samples: cuts out what is dead, closes holes in DRAM, and empties sparse segments.

A unit or a segment that is still losing rows is probably being consumed, so it is left to die by itself, unless
writers are waiting.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable

import anyio
from anyio.abc import TaskGroup

from streamq.deadlines import Deadline
from streamq.engine.node.tiers.admission import Admission
from streamq.engine.node.tiers.copies import NOWHERE, Copy, Inventory
from streamq.engine.node.tiers.data_dir import DataDir
from streamq.engine.node.tiers.transfers import Transfers, groups, in_disk_order
from streamq.errors import ProtocolError
from streamq.sizes import KiB, MiB
from streamq.tiers.ssd import Segment, Segments

_QUIET_S = 0.5
_REMOVAL_DELAY_S_MAX = 5.0
_TURN_S = 0.002  # of copying, before the loop gets a turn
_REPACK_BYTES_MAX = 4 * MiB  # a larger unit fills most of its pages, and would hold up the loop
_IDLE_CUT_BYTES_MAX = 64 * MiB  # that are moved, on the loop, for room that no write is waiting for
_REPACK_PAUSE_S = 2.0  # after a pass that did not help; longer than it takes to report a deadlock
_WASTE_BYTES_MIN = 16 * KiB


def _rows_held(copy: Copy, kept: list[int] | None) -> int:
    return copy.rows if kept is None else len(kept)


def _live_bytes(segment: Segment) -> int:
    return sum(map(_live_on_disk, segment.copies))


def _live_on_disk(copy: Copy) -> int:
    """How much of a unit its deleted fields were is not known until it has been read, so they count as all of it."""
    assert copy.disk is not None
    if copy.blank_on_disk:
        return 0 if copy.offset == NOWHERE else copy.nbytes
    return copy.disk.nbytes * copy.live // (_rows_held(copy, copy.disk.kept) or 1)


async def _in_turns(copies: Iterable[Copy]) -> AsyncIterator[Copy]:
    turn_ends = time.monotonic() + _TURN_S
    for copy in list(copies):
        yield copy
        if time.monotonic() > turn_ends:
            await anyio.sleep(0)
            turn_ends = time.monotonic() + _TURN_S


class Compaction:
    def __init__(self, inventory: Inventory, admission: Admission, transfers: Transfers, data_dir: DataDir) -> None:
        self._inventory = inventory
        self._admission = admission
        self._transfers = transfers
        self._data_dir = data_dir
        self._copies: set[Copy] = set()  # with dead rows in DRAM
        self._segments: set[Segment] = set()
        self._spared: defaultdict[Segments, set[Segment]] = defaultdict(set)  # half waste, but being consumed
        # One at a time, or thousands of segments would keep the loop polling, and then take every thread.
        self._removing: defaultdict[Segments, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._repack_after = 0.0
        self.busy = False  # making room for a write that waits

    async def run(self, tasks: TaskGroup) -> None:
        swept_at = 0.0
        while True:
            await anyio.sleep(0.02 if self._segments_may_empty() else _QUIET_S / 5)
            self._remove_empty(tasks, everything=False)
            pressed = bool(self._admission.waiting)
            if time.monotonic() - swept_at >= (_QUIET_S / 5 if pressed else _QUIET_S):
                await self._sweep(tasks, pressed)
                swept_at = time.monotonic()

    def _segments_may_empty(self) -> bool:
        stirring = self._inventory.thinned or self._segments or self._admission.waiting
        return bool(stirring) and any(disk.all for disk in self._inventory.disks)

    async def _sweep(self, tasks: TaskGroup, pressed: bool) -> None:
        inventory = self._inventory
        active, inventory.frayed = {copy for copy in inventory.frayed if copy.tail is None}, set()
        inventory.thinned.update(inventory.segment_of(copy.disk) for copy in active if copy.disk is not None)
        self._copies = {copy for copy in self._copies | active if copy.offset != NOWHERE}
        async for copy in _in_turns(self._copies if pressed else self._copies - active):
            rows = _rows_held(copy, copy.kept)
            is_quick = copy.nbytes * copy.live <= _IDLE_CUT_BYTES_MAX * rows
            if pressed or (is_quick and (copy.blank or 4 * copy.live <= 3 * rows)):
                self._cut(copy)
        if self._admission.fragmented and time.monotonic() >= self._repack_after:
            await self._repack()
        thinning, inventory.thinned = inventory.thinned, set()
        quiet, self._segments = self._segments - thinning, thinning
        for due in [disk for disk in self._spared if not self._evacuation_can_wait(disk)]:
            quiet |= self._spared.pop(due)
        for segment in quiet:
            disk = next((disk for disk in inventory.disks if segment.id in disk.all and disk.directory), None)
            if disk is not None and not await self._evacuate(disk, segment):
                self._segments.add(segment)
        self._remove_empty(tasks, everything=True)

    async def _repack(self) -> None:
        """Only whole pages can be given to a large write, so gather the small units that are spread over them."""
        inventory, started, self.busy = self._inventory, time.monotonic(), True
        async for copy in _in_turns(inventory.resident):
            if not self._admission.fragmented:
                break
            if copy in inventory.resident and copy not in inventory.pins and copy.nbytes <= _REPACK_BYTES_MAX:
                inventory.repack(copy)
        self.busy = False
        self._admission.pump()  # now, to learn whether this has helped
        if self._admission.fragmented:
            self._repack_after = time.monotonic() + max(_REPACK_PAUSE_S, 10 * (time.monotonic() - started))

    def _is_movable(self, copy: Copy) -> bool:
        return copy.offset != NOWHERE and copy.tail is None and not self._inventory.is_in_use(copy)

    def _cut(self, copy: Copy) -> None:
        if copy.dead is not None and copy.live and self._is_movable(copy):
            self._copies.discard(copy)
            with contextlib.suppress(ProtocolError):  # its writer made it badly, and its readers will say so
                self._inventory.cut(copy, copy.dead)

    async def _evacuate(self, disk: Segments, segment: Segment) -> bool:
        """Empty a segment that is mostly waste. Returns False if that should be tried again later."""
        inventory, live = self._inventory, _live_bytes(segment)
        if 2 * live > segment.nbytes or segment.nbytes - live < _WASTE_BYTES_MIN:
            return True
        absent = sum(copy.nbytes for copy in segment.copies if copy.offset == NOWHERE)
        if absent and 8 * live > segment.nbytes and self._evacuation_can_wait(disk):
            self._spared[disk].add(segment)
            return True
        if segment.writing or inventory.used_bytes + min(live, absent) > inventory.budget_bytes:
            return False
        disk.seal(segment)
        for group in groups(in_disk_order(list(segment.copies)), self._transfers.group_bytes):
            if loads := self._transfers.load(group, inventory.budget_bytes):
                await asyncio.wait(loads)
            movable = [copy for copy in group if copy in segment.copies and self._is_movable(copy)]
            for copy in movable:
                self._cut(copy)
                copy.blank_on_disk = False
            if disk is self._data_dir.disk:
                await self._data_dir.rewrite(movable)
            else:  # back in DRAM and smaller, they are spilled again if need be
                for copy in movable:
                    inventory.set_place(copy, None)
        return not segment.copies

    def _evacuation_can_wait(self, disk: Segments) -> bool:
        """A consumer of a scattered backlog thins every segment at once. To empty each at half would read it twice."""
        roomy = disk.nbytes < disk.slack_bytes and not self._admission.waiting
        return roomy and any(self._inventory.upcoming(open_only=True))

    def _remove_empty(self, tasks: TaskGroup, everything: bool) -> None:
        """An open segment is spared while it is in use, or a consumer that keeps up would cost a file per unit."""
        for disk in self._inventory.disks:
            for segment in list(disk.all.values() if everything else self._inventory.thinned):
                if segment.copies or segment.writing or segment.id not in disk.all or not disk.directory:
                    continue
                if (
                    segment in disk.open
                    and (not everything or segment in self._segments)
                    and not self._admission.waiting
                ):
                    continue
                disk.forget(segment)
                self._spared[disk].discard(segment)
                tasks.start_soon(self._remove, disk, segment)

    async def _remove(self, disk: Segments, segment: Segment) -> None:
        deadline = Deadline(_REMOVAL_DELAY_S_MAX)
        async with self._removing[disk]:
            while deadline.left_s and self._removal_can_wait(disk):
                await anyio.sleep(0.02)
            if disk is self._data_dir.disk:
                await self._data_dir.upstream.synced()  # until then, a restart would still look here
            await disk.remove(segment)
        self._inventory.changed()

    def _removal_can_wait(self, disk: Segments) -> bool:
        """A file system that trims freed blocks halves the rate of reads meanwhile, and a consumer waits for those."""
        return self._transfers.reading and disk.nbytes < disk.slack_bytes and not self._admission.waiting
