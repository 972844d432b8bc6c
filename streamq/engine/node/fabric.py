"""Opens a node's memory to the fabric: its arena piece by piece, and its producers' HBM where they have offered it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from streamq.engine.node.tiers.copies import NOWHERE, Copy
from streamq.engine.node.tiers.hbm import Hbm
from streamq.errors import SampleLost
from streamq.net import fabric
from streamq.net.frames import Lent
from streamq.protocol import messages as p
from streamq.sizes import MiB
from streamq.tiers.dram import Arena
from streamq.tiers.pages import address_of

_REGION_BYTES_MAX = 64 * MiB  # each is pinned in one go, on the loop
_start, _end = attrgetter("start"), attrgetter("end")


@dataclass(eq=False, slots=True)
class Region:
    start: int
    end: int
    loans: int = 0
    stale: bool = False  # it has lost pages, so it goes when its loans have ended


class Lender:
    """Registering pins pages. So only ranges that have pages are registered, and only until they lose some."""

    def __init__(self, transport: fabric.Transport, arena: Arena, hbm: Hbm) -> None:
        self.transport = transport
        self.arena = arena
        self.hbm = hbm
        self.base = address_of(arena.memory)
        self._regions: list[Region] = []  # in order
        self._refusals = 0
        arena.on_release = self._forget

    @classmethod
    def open(cls, spec: fabric.Spec, host: str, timeout_s: float, arena: Arena, hbm: Hbm) -> Lender:
        if spec.kind == "ascend":
            fabric.bind_first_npu()
        return cls(fabric.Transport(spec, host, timeout_s), arena, hbm)

    def pool_of(self, copy: Copy) -> p.Fabric | None:
        """Where the pool with this unit's tail is on the fabric, if it is."""
        return None if copy.tail is None else self.hbm.pools[copy.tail.pool].offer.fabric

    def cover(self, start: int, end: int) -> Iterator[Region | None]:
        """The regions over a range that is in use. A None at the end means that the rest was refused."""
        regions = self._regions
        index = bisect_right(regions, start, key=_end)
        while start < end:
            if index == len(regions) or regions[index].start > start:
                first, last = self.arena.space.backed_around(start)
                cell = start // _REGION_BYTES_MAX * _REGION_BYTES_MAX
                first = max(first, cell, *map(_end, regions[index - 1 : index] if index else ()))
                last = min(last, cell + _REGION_BYTES_MAX, *map(_start, regions[index : index + 1]))
                if not self.transport.register(self.base + first, last - first):
                    self._refusals += 1
                    yield None
                    return
                regions.insert(index, Region(first, last))
            yield regions[index]
            start, index = regions[index].end, index + 1

    def give_back(self, region: Region) -> None:
        region.loans -= 1
        self._drop_if_stale(region)

    def stats(self) -> dict[str, Any]:
        return {
            "kind": self.transport.spec.kind,
            "peer": self.transport.peer,
            "regions": len(self._regions),
            "registered_bytes": sum(region.end - region.start for region in self._regions),
            "refusals": self._refusals,
        }

    def _forget(self, start: int, end: int) -> None:
        regions = self._regions
        for region in regions[bisect_right(regions, start, key=_end) : bisect_left(regions, end, key=_start)]:
            region.stale = True
            self._drop_if_stale(region)

    def _drop_if_stale(self, region: Region) -> None:
        if region.stale and not region.loans:
            self._regions.remove(region)
            self.transport.unregister(self.base + region.start)


class Loan:
    """What one reader may be reading over the fabric, given its excerpts' pinned units. It stays until `end`."""

    def __init__(self, lender: Lender, copies: Sequence[Copy]) -> None:
        self._lender = lender
        self._regions: dict[Region, None] = {}
        self._tails = lender.hbm.pin_tails(copies)
        self._split = {index: (copy, copy.whole_bytes) for index, copy in enumerate(copies) if copy.tail is not None}
        self.terms = terms = Lent(p.Fabric(lender.transport.peer, lender.base))
        for index, copy in enumerate(copies):
            if copy.tail is not None and (pool := lender.pool_of(copy)):
                terms.tails[index] = p.Fabric(pool.peer, pool.address + copy.tail.offset)
        for copy in dict.fromkeys(copies):
            if why := self._borrow(copy):
                terms.refusal = why
        terms.regions = sorted((region.start, region.end) for region in self._regions)
        for region in self._regions:
            region.loans += 1

    async def demote(self) -> dict[int, memoryview]:
        """For a reader that wants tails over TCP after all: by excerpt, their units in one piece."""
        await self._lender.hbm.demote([copy for copy, _ in self._split.values()])
        if any(copy.offset == NOWHERE or copy.nbytes != nbytes for copy, nbytes in self._split.values()):
            raise SampleLost("a unit was in the HBM of a producer that has gone")
        memory = self._lender.arena.memory
        return {index: memory[copy.offset : copy.offset + nbytes] for index, (copy, nbytes) in self._split.items()}

    def end(self) -> None:
        self._tails.release()
        for region in self._regions:
            self._lender.give_back(region)

    def _borrow(self, copy: Copy) -> str | None:
        if copy.offset == NOWHERE:
            return "has no room in its arena for units from its disk"
        for region in self._lender.cover(copy.offset, copy.offset + copy.nbytes):
            if region is None:
                return "cannot register its arena"
            if region.stale:
                return "is replacing pages of its arena"
            self._regions[region] = None
        return None
