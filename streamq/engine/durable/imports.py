"""Brings a checkpoint's units into the cluster: to DRAM, then to other nodes, then to the spill directory."""

from __future__ import annotations

import asyncio
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from streamq.engine.catalog import inputs
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.unit import Unit
from streamq.engine.cluster.replication import Replication
from streamq.engine.cluster.roster import Roster
from streamq.engine.node.node import Node
from streamq.engine.node.tiers.copies import NOWHERE, Copy
from streamq.engine.node.tiers.transfers import groups, places_of
from streamq.engine.slices import Work
from streamq.errors import CapacityError, StorageError
from streamq.protocol.cluster import CATALOG_NODE
from streamq.sizes import format_size
from streamq.tiers import diskio
from streamq.tiers.ssd import Segments, off_loop, segment_path
from streamq.units.place import Place


class Import:
    """After `adopt`, the catalog's node has each unit as a copy in the checkpoint's files. An error frees them all."""

    def __init__(
        self,
        path: str,
        streams: Sequence[Stream],
        submit: Callable[[inputs.Input], None],
        node: Node,
        roster: Roster,
        replication: Replication,
    ) -> None:
        self._path = path
        self._places = {unit: unit.place for stream in streams for unit in stream.table.units if unit.place}
        self._submit = submit
        self._tiers = node.tiers
        self._inventory = node.inventory
        self._roster = roster
        self._replication = replication
        self._files = Segments("", 0, sync=False)  # with no directory, they are never compacted or removed
        self._loaded: deque[Copy] = deque()
        self.in_place = False  # the node goes on reading those files

    def __enter__(self) -> Import:
        """The segments get fresh names, since the same checkpoint may have been restored before."""
        self._names = {id: secrets.randbits(63) for id in {place.segment for place in self._places.values()}}
        for old, new in self._names.items():
            self._files.add(new, path=segment_path(self._path, old))
        self._inventory.disks.append(self._files)
        return self

    def adopt(self) -> Work[None]:
        for unit, place in self._places.items():
            self._inventory.keep_on_disk(unit.id, unit.rows, replace(place, segment=self._names[place.segment]))
            self._roster.add_copy(unit, self._roster.members[CATALOG_NODE])
            self._submit(inputs.Saved(unit, None))
            yield 2

    def __exit__(self, error: object, *_: object) -> None:
        for unit in self._places if error else ():
            self._roster.free(unit)
        if error or not self.in_place:
            self._inventory.disks.remove(self._files)
            self._inventory.disk_only_bytes.pop(self._files, None)

    def check_intact(self) -> None:
        if not all(unit.nodes and unit not in self._roster.lost_rows for unit in self._places):
            raise StorageError(f"cannot restore {self._path!r}: it is damaged; `streamq inspect` says where")

    async def load(self, units: Iterable[Unit]) -> None:
        inventory, spill, transfers = self._inventory, self._tiers.spill, self._tiers.transfers
        for group in groups(inventory.find(unit.id for unit in units if unit.nodes), transfers.group_bytes):
            nbytes = diskio.cover(places_of(group))[1]
            disk = spill.segments if spill.disk_bytes + nbytes <= spill.restore_limit_bytes else None
            ceiling = inventory.budget_bytes // 2 if disk else inventory.budget_bytes
            while not (loaded := await self._load(group, ceiling)) and await self._spread(wait=disk is None):
                pass
            if loaded:
                self._loaded += group
            elif disk is None:
                raise await self._no_room(group)
            else:
                for copy, place in zip(group, await transfers.save(group, disk), strict=True):
                    inventory.set_place(copy, place)

    async def _load(self, group: list[Copy], ceiling: int) -> bool:
        with self._inventory.pins.take(group):
            places: list[Place] = []
            while places != (places := places_of(group)):  # a read that meets a bad stripe only gives that one up
                if loads := self._tiers.transfers.load(group, ceiling):
                    await asyncio.wait(loads)
            if any(copy.offset == NOWHERE and not copy.lost for copy in group):
                return False
            for copy in group:
                self._inventory.set_place(copy, None)
            return True

    async def _spread(self, *, wait: bool) -> bool:
        """Make room by moving what has been restored so far to other nodes. It may `wait` for one that is due."""
        while self._loaded and self._loaded[0].offset == NOWHERE:
            self._loaded.popleft()
        while not await self._replication.relieve(CATALOG_NODE, [copy.id for copy in self._loaded]):
            if not (wait and await self._roster.absences.vacancy_filled()):
                return False
        return True

    async def _no_room(self, group: list[Copy]) -> CapacityError:
        """A load also fails if its file cannot be opened. That is raised here, so that memory is not blamed."""
        places = places_of(group)
        await off_loop(diskio.verify_units, self._inventory.segment_of(places[0]).path, places)
        others = ", and no other node has room" * (len(self._roster.members) > 1)
        return CapacityError(
            f"the checkpoint does not fit in memory={format_size(self._inventory.budget_bytes)}, and "
            f"{self._tiers.spill.explain()}{others}: raise memory=, or give it room to spill"
        )
