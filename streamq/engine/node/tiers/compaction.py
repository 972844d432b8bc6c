"""Wins back the space around long-lived samples: cuts out dead rows, closes holes in DRAM, and empties sparse segments.

A unit or a segment that is still losing rows is probably being consumed, so it is left to die by itself, unless
writers are waiting.
"""

from __future__ import annotations

import asyncio
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable

import anyio
from anyio.abc import TaskGroup

from streamq.engine.catalog.samples.sample import NOWHERE, Unit
from streamq.engine.node.tiers.admission import Admission
from streamq.engine.node.tiers.copies import Inventory
from streamq.engine.node.tiers.data_dir import DataDir
from streamq.engine.node.tiers.demand import Demand
from streamq.engine.node.tiers.transfers import Transfers, groups, in_disk_order
from streamq.errors import ProtocolError
from streamq.sizes import KiB, MiB
from streamq.tiers.ssd import Segment, Segments
from streamq.units.cut import cut

_QUIET_S = 0.5
_REMOVAL_DELAY_S_MAX = 5.0
_TURN_S = 0.002  # of copying, before the loop gets a turn
_REPACK_BYTES_MAX = 4 * MiB  # a larger unit fills most of its pages, and would hold up the loop
_REPACK_PAUSE_S = 2.0  # after a pass that did not help; longer than it takes to report a deadlock
_WASTE_BYTES_MIN = 16 * KiB


def _rows_held(unit: Unit, kept: list[int] | None) -> int:
    return unit.rows if kept is None else len(kept)


def _live_bytes(segment: Segment) -> int:
    return sum(
        unit.disk.nbytes * min(unit.live, unit.rows) // (_rows_held(unit, unit.disk.kept) or 1)
        for unit in segment.units
    )


async def _in_turns(units: Iterable[Unit]) -> AsyncIterator[Unit]:
    turn_ends = time.monotonic() + _TURN_S
    for unit in list(units):
        yield unit
        if time.monotonic() > turn_ends:
            await anyio.sleep(0)
            turn_ends = time.monotonic() + _TURN_S


class Compaction:
    def __init__(
        self,
        demand: Demand,
        inventory: Inventory,
        admission: Admission,
        transfers: Transfers,
        keeper: Callable[[], DataDir | None],
        settle: Callable[[], None],
    ) -> None:
        self._demand = demand
        self._inventory = inventory
        self._admission = admission
        self._transfers = transfers
        self._keeper = keeper
        self._settle = settle
        self._units: set[Unit] = set()  # with dead rows in DRAM
        self._segments: set[Segment] = set()
        # One at a time, or thousands of segments would keep the loop polling, and then take every thread.
        self._removing: defaultdict[Segments, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._repack_after = 0.0
        self.busy = False  # making room for a write that waits

    async def run(self, tasks: TaskGroup) -> None:
        swept_at = 0.0
        while True:
            await anyio.sleep(0.02 if any(disk.all for disk in self._inventory.disks) else _QUIET_S / 5)
            self._remove_empty(tasks, everything=False)
            pressed = bool(self._admission.waiting)
            if time.monotonic() - swept_at >= (_QUIET_S / 5 if pressed else _QUIET_S):
                await self._sweep(tasks, pressed)
                swept_at = time.monotonic()

    async def _sweep(self, tasks: TaskGroup, pressed: bool) -> None:
        inventory, active = self._inventory, self._demand.take_frayed()
        inventory.thinned.update(inventory.segment_of(unit.disk) for unit in active if unit.disk is not None)
        self._units = {unit for unit in self._units | active if unit.offset != NOWHERE}
        async for unit in _in_turns(self._units if pressed else self._units - active):
            if pressed or 4 * unit.live <= 3 * _rows_held(unit, unit.kept):
                self._cut(unit)
        if self._admission.fragmented and time.monotonic() >= self._repack_after:
            await self._repack()
        thinning, inventory.thinned = inventory.thinned, set()
        quiet, self._segments = self._segments - thinning, thinning
        for segment in quiet:
            disk = next((disk for disk in inventory.disks if segment.id in disk.all and disk.directory), None)
            if disk is not None and not await self._evacuate(disk, segment):
                self._segments.add(segment)
        self._remove_empty(tasks, everything=True)
        self._settle()

    async def _repack(self) -> None:
        """Only whole pages can be given to a large write, so gather the small units that are spread over them."""
        inventory, started, self.busy = self._inventory, time.monotonic(), True
        async for unit in _in_turns(inventory.resident):
            if not self._admission.fragmented:
                break
            if unit in inventory.resident and not unit.pins and unit.nbytes <= _REPACK_BYTES_MAX:
                inventory.repack(unit)
        self.busy = False
        self._settle()
        if self._admission.fragmented:
            self._repack_after = time.monotonic() + max(_REPACK_PAUSE_S, 10 * (time.monotonic() - started))

    def _cut(self, unit: Unit) -> None:
        if unit.pins or unit.holds or unit.tail or unit.offset == NOWHERE or unit.dead is None or not unit.live:
            return
        self._units.discard(unit)
        before = unit.kept or range(unit.rows)
        kept = [row for row in before if not unit.dead[row]]
        if len(kept) < len(before):
            memory = self._inventory.arena.memory[unit.offset : unit.offset + unit.nbytes]
            try:
                nbytes = cut(memory, [bisect_left(before, row) for row in kept])
            except ProtocolError:  # its writer made it badly, and its readers will say so
                return
            self._inventory.free(unit.offset + nbytes, unit.nbytes - nbytes)
            unit.nbytes, unit.kept = nbytes, kept

    async def _evacuate(self, disk: Segments, segment: Segment) -> bool:
        """Empty a segment that is mostly waste. Returns False if that should be tried again later."""
        inventory, live = self._inventory, _live_bytes(segment)
        if 2 * live > segment.nbytes or segment.nbytes - live < _WASTE_BYTES_MIN:
            return True
        absent = sum(unit.nbytes for unit in segment.units if unit.offset == NOWHERE)
        if segment.writing or inventory.used_bytes + min(live, absent) > inventory.budget_bytes:
            return False
        disk.seal(segment)
        for group in groups(in_disk_order(list(segment.units)), self._transfers.group_bytes):
            if loads := self._transfers.load(group, inventory.budget_bytes):
                await asyncio.wait(loads)
            movable = [unit for unit in group if unit in segment.units and unit.offset != NOWHERE]
            movable = [unit for unit in movable if not (unit.pins or unit.holds or unit.tail)]
            for unit in movable:
                self._cut(unit)
            if (keeper := self._keeper()) is not None and disk is keeper.disk:
                await keeper.rewrite(movable)
            else:  # back in DRAM and smaller, they are spilled again if need be
                for unit in movable:
                    inventory.set_place(unit, None)
        return not segment.units

    def _remove_empty(self, tasks: TaskGroup, everything: bool) -> None:
        """An open segment is spared while it is in use, or a consumer that keeps up would cost a file per unit."""
        for disk in self._inventory.disks:
            for segment in list(disk.all.values() if everything else self._inventory.thinned):
                if segment.units or segment.writing or segment.id not in disk.all or not disk.directory:
                    continue
                if (
                    segment in disk.open
                    and (not everything or segment in self._segments)
                    and not self._admission.waiting
                ):
                    continue
                disk.forget(segment)
                tasks.start_soon(self._remove, disk, segment)

    async def _remove(self, disk: Segments, segment: Segment) -> None:
        deadline = time.monotonic() + _REMOVAL_DELAY_S_MAX
        async with self._removing[disk]:
            while time.monotonic() < deadline and self._removal_can_wait(disk):
                await anyio.sleep(0.02)
            if (keeper := self._keeper()) is not None and disk is keeper.disk:
                await keeper.log.caught_up()  # until then, a restart would still look here
            await disk.remove(segment)
        self._settle()

    def _removal_can_wait(self, disk: Segments) -> bool:
        """A file system that trims freed blocks halves the rate of reads meanwhile, and a consumer waits for those."""
        return self._transfers.reading and disk.nbytes < disk.slack_bytes and not self._admission.waiting
