"""Brings other nodes' bytes into this arena: whole units to keep, and excerpts that several readers here want."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeVar

import anyio

from streamq.engine.node.tiers.copies import NO_ID, Copy
from streamq.engine.node.tiers.tiers import Tiers
from streamq.engine.pins import Pin
from streamq.errors import CapacityError, StreamqError, Timeout
from streamq.net.bulk import BulkPool, OpenGrant, Unreachable
from streamq.net.excerpts import ExcerptView
from streamq.net.frames import decode_grant
from streamq.protocol import messages as p
from streamq.protocol.cluster import CATALOG_NODE, UnitHead
from streamq.sizes import format_size
from streamq.threads import thread_pool
from streamq.tiers import diskio
from streamq.units.format import Blueprint

_THREADS = 16
_MIRROR_S = 60.0  # for a reader that never comes
T = TypeVar("T")


@dataclass(eq=False, slots=True)
class _Mirror:
    readers: int  # that have yet to ask for it
    expires: float
    copy: Copy | None = None
    hold: Pin[Copy] | None = None
    waiters: int = 0
    tried: asyncio.Event = field(default_factory=asyncio.Event)


class Fetcher:
    def __init__(self, tiers: Tiers, network: p.Network) -> None:
        self._admission = tiers.admission
        self._inventory = tiers.inventory
        self._network = network
        self._wires = BulkPool()
        self._threads = thread_pool("fetch", _THREADS)
        self._mirrors: dict[object, _Mirror] = {}
        self.fetched_bytes = 0

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._wires.close()

    async def fetch(
        self, holder: p.Holder, units: Sequence[UnitHead], patience_s: float, wanted: Callable[[], bool] = lambda: True
    ) -> None:
        """Keep a copy of each of these whole units, if they are still `wanted` when they have come."""
        copies: list[Copy] = []
        try:
            with await self._visit(holder) as visit:
                for unit, head in zip(units, visit.opened.heads, strict=True):
                    offset = await self._acquire(head.nbytes, patience_s)
                    copies.append(Copy(unit.id, unit.rows, head.nbytes, offset, head.kept))
                await self._pull(visit, [(index, 0, self._inventory.memory(copy)) for index, copy in enumerate(copies)])
                if holder.node == CATALOG_NODE:  # so that their room is free as soon as the catalog has moved them
                    with contextlib.suppress(Unreachable):  # the bytes are all here, and checked
                        await self._in_thread(lambda: visit.close(confirm=True))
            for copy in copies:
                if copy.id not in self._inventory.by_id and wanted():
                    self._inventory.keep(copy)
        finally:
            for copy in copies:
                self._inventory.drop(copy)

    async def read_aside(self, holder: p.Holder) -> tuple[memoryview, list[tuple[int, int, list[int] | None]]]:
        """Whole units, in a buffer that a disk can take; and for each its offset, its length and its rows."""
        with await self._visit(holder) as visit:
            extents, end = [], 0
            for head in visit.opened.heads:
                extents.append((end, head.nbytes, head.kept))
                end += head.nbytes
            buffer = diskio.aligned_buffer(end)
            await self._pull(visit, [(index, 0, buffer[at : at + n]) for index, (at, n, _) in enumerate(extents)])
        return buffer, extents

    async def mirror(self, plan: p.Plan) -> list[Copy]:
        """The plan's excerpts, as copies in this node's arena; or none, for want of room or of a way to a holder."""
        grants = [decode_grant(holder.grant) for holder in plan.holders]
        mirrors, missing = list[_Mirror](), dict[int, dict[int, _Mirror]]()
        for spot in plan.units:
            assert isinstance(spot, p.AtNode)
            grant = grants[spot.holder]
            excerpt = grant.excerpts[spot.excerpt]
            key = plan.holders[spot.holder].node, excerpt, frozenset(grant.fieldsets[excerpt.fieldset])
            if key not in self._mirrors:
                self._mirrors[key] = _Mirror(plan.readers, time.monotonic() + _MIRROR_S)
                missing.setdefault(spot.holder, {})[spot.excerpt] = self._mirrors[key]
            mirrors.append(mirror := self._mirrors[key])
            mirror.waiters += 1
        async with anyio.create_task_group() as tasks:
            for holder, wanted in missing.items():
                tasks.start_soon(self._fill, plan.holders[holder], wanted)
        for mirror in mirrors:
            await mirror.tried.wait()
        for mirror in mirrors:
            mirror.waiters, mirror.readers = mirror.waiters - 1, mirror.readers - 1
        copies = [mirror.copy for mirror in mirrors if mirror.copy is not None]
        return copies if len(copies) == len(mirrors) else []

    def tick(self, now: float) -> None:
        pressed = bool(self._admission.waiting)
        for key, mirror in list(self._mirrors.items()):
            if not mirror.waiters and (pressed or mirror.readers <= 0 or mirror.expires < now or mirror.copy is None):
                del self._mirrors[key]
                if mirror.hold is not None:
                    mirror.hold.release()

    async def _fill(self, holder: p.Holder, wanted: dict[int, _Mirror]) -> None:
        copies: list[Copy] = []
        try:
            with await self._visit(holder) as visit:
                ranges = []
                for index in wanted:
                    view = ExcerptView(visit.opened, index)
                    ranges += [(index, *missing) for missing in self._rebuild(view, copies)]
                await self._pull(visit, ranges)
            for mirror, copy in zip(wanted.values(), copies, strict=True):
                mirror.copy, mirror.hold = copy, self._inventory.holds.take([copy])
        except StreamqError:  # each reader goes to the holder itself, and learns why if that fails too
            for copy in copies:
                self._inventory.drop(copy)
        for mirror in wanted.values():
            mirror.tried.set()

    def _rebuild(self, view: ExcerptView, copies: list[Copy]) -> list[tuple[int, memoryview]]:
        """Make a unit of an excerpt. Returns the parts of it that are still to come, and from where."""
        rows, columns = view.stride - 1, range(len(view.layout.columns))
        sizes = [[end - start for start, end in pairwise(view.bounds(column, 0, rows))] for column in columns]
        blueprint, inventory = Blueprint(view.layout, rows, sizes), self._inventory
        roomy = inventory.used_bytes + blueprint.nbytes <= self._admission.new_key_bytes_max
        if not roomy or (offset := inventory.allocate(blueprint.nbytes)) is None:
            raise CapacityError("there is no room for a copy")
        copies.append(Copy(NO_ID, rows, blueprint.nbytes, offset))
        blueprint.write_head(memory := inventory.memory(copies[-1]))
        missing = []
        for column, (start, end) in zip(columns, blueprint.regions, strict=True):
            if view.has_cells(column):
                memory[start:end] = view.cells(column, 0, rows)
            elif end > start:
                missing.append((view.span(column)[0], memory[start:end]))
        return missing

    async def _visit(self, holder: p.Holder) -> contextlib.closing[OpenGrant]:
        return contextlib.closing(await self._in_thread(lambda: self._wires.open(self._network, holder)))

    async def _pull(self, visit: OpenGrant, ranges: list[tuple[int, int, memoryview]]) -> None:
        await self._in_thread(lambda: visit.pull(ranges))
        self.fetched_bytes += sum(len(view) for _, _, view in ranges)

    async def _acquire(self, nbytes: int, patience_s: float) -> int:
        """Raises `Timeout` if there may be room later, and `CapacityError` if there never will."""
        admission, budget_bytes = self._admission, self._inventory.budget_bytes
        no_room = f"node {self._network.node!r} has no room for {format_size(nbytes)}"
        if nbytes > budget_bytes:
            raise CapacityError(f"{no_room}, more than its whole memory={format_size(budget_bytes)}: raise that")
        with anyio.move_on_after(patience_s):
            return await admission.acquire(nbytes)
        raise Timeout(f"{no_room}: {admission.explain()}")

    async def _in_thread(self, call: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)
