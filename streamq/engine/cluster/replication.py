"""Has units copied between nodes: for replicas, for durability, to make room, and into checkpoints."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import anyio
import msgspec

from streamq.engine.catalog.records import Moved
from streamq.engine.catalog.samples.sample import HERE, NOWHERE, Unit
from streamq.engine.catalog.stream import Stream
from streamq.engine.cluster.roster import Roster
from streamq.engine.node.fetcher import Fetcher
from streamq.errors import CapacityError, EngineUnavailable, PathError, StorageError, StreamqError, Timeout
from streamq.net.frames import Excerpt, Grant
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.sizes import MiB
from streamq.tiers.ssd import Segments
from streamq.units.place import Place

if TYPE_CHECKING:
    from streamq.engine.engine import Engine

_log = logging.getLogger(__name__)
_GROUP_BYTES_MAX = 16 * MiB
_GROUP_UNITS_MAX = 2048
_SAVE_PATIENCE_S = 30.0  # for room
_BRIEF_PATIENCE_S = 1.0
_TARGETS_TRIED = 3
_REPAIR_EVERY_S = 0.5


class Replication:
    def __init__(self, engine: Engine, roster: Roster, fetcher: Fetcher) -> None:
        self._engine = engine
        self._inventory = engine.inventory
        self._roster = roster
        self._fetcher = fetcher
        self._moving: set[Unit] = set()
        self._all_replicated = True  # as of the last count
        self.overflowed_bytes = 0

    @property
    def short_of_replicas(self) -> int:
        if self._all_replicated and not self._roster.changed:
            return 0
        return sum(len(self._single_copies(stream)) for stream in self._engine.catalog.streams.values())

    async def secure(self, unit: Unit, stream: Stream, patience_s: float) -> None:
        """Make the copies of a held unit that its stream promises. After a `Timeout`, another call goes on with it."""
        if (stream.replicas or 1) > 1 and len(self._homes(unit)) == 1:
            await self._replicate([unit], patience_s)
        if stream.durable:
            await self.save([unit], patience_s)

    async def _replicate(self, units: Sequence[Unit], patience_s: float) -> None:
        """Give held units that are on one node a second. With no other node they go without, until one joins."""
        error: StreamqError | None = None
        for target in self._targets(self._homes(units[0]))[:_TARGETS_TRIED]:
            try:
                await self._copy(units, target, patience_s)
                return
            except Timeout as failure:
                error = failure
            except (CapacityError, EngineUnavailable, PathError) as failure:
                if isinstance(failure, CapacityError) or await self._roster.is_alive(target):
                    error = error if isinstance(error, Timeout) else failure
            if units[0].lost:
                break
        if error is not None:
            raise type(error)(f"a second replica cannot be made: {error}")
        self._roster.changed = True

    async def save(self, units: Iterable[Unit], patience_s: float = _SAVE_PATIENCE_S) -> None:
        """Put held units that are on other nodes in a data directory: their own node's, or else the catalog's."""
        by_node: dict[int, list[Unit]] = {}
        for unit in units:
            if not unit.is_here and unit.away is not None and unit.away.place is None and unit.away.homes:
                keepers = [number for number in unit.away.homes if self._keeps(number)]
                by_node.setdefault(keepers[0] if keepers else HERE, []).append(unit)
        for number, some in by_node.items():
            for group in self._groups(some) if number == HERE else [some]:
                if number == HERE:
                    await self._copy(group, HERE, patience_s)
                await self._save_at(group, number)

    async def export(self, units: Sequence[Unit], disk: Segments) -> list[Place | None]:
        """Write held units that are on other nodes to a checkpoint. A lost unit gets no place."""
        places: dict[Unit, Place] = {}
        for _ in range(_TARGETS_TRIED):
            await self._roster.arrived(units)
            for group in self._groups([unit for unit in units if not unit.lost and unit not in places]):
                source = self._roster.source_of(group[0], None) if self._homes(group[0]) else HERE
                try:
                    buffer, extents = await self._fetcher.read_aside(self._grant(group, source))
                except PathError as failure:
                    error = failure
                    await self._roster.is_alive(source)
                    break
                written = await disk.append(buffer, [extent[:2] for extent in extents])
                for unit, place, (_, _, kept) in zip(group, written, extents, strict=True):
                    places[unit] = msgspec.structs.replace(place, kept=kept)
            else:
                return list(map(places.get, units))
        raise StorageError(f"a node's units cannot be read: {error}")

    async def relieve(self, source: int, victims: Sequence[Unit]) -> bool:
        """Move units from a full node to the one with the most room. Returns whether any went."""
        for target in self._targets([source])[:_TARGETS_TRIED]:
            room, units = min(self._room(target), 4 * _GROUP_BYTES_MAX), []
            for unit in victims:
                homes = self._homes(unit)
                free = unit.live and not (unit.pins or unit.tail or unit in self._moving) and unit.nbytes <= room
                if (
                    free
                    and source in homes
                    and target not in homes
                    and (self._keeps(target) or not self._is_durable(unit))
                ):
                    units.append(unit)
                    room -= unit.nbytes
            if units and await self._move(units, source, target):
                return True
        return False

    async def run(self) -> None:
        """After a node has come or gone, make up the copies that streams have asked for."""
        while True:
            await anyio.sleep(_REPAIR_EVERY_S)
            if self._roster.changed:
                was_whole = self._all_replicated
                self._roster.changed = self._all_replicated = False
                for stream in list(self._engine.catalog.streams.values()):
                    await self._repair(stream)
                if (short := self.short_of_replicas) and was_whole:
                    _log.warning("%d units of streams with replicas=2 are on one node only", short)
                self._all_replicated = not short
                self._roster.changed |= bool(short and self._roster.nodes)  # such as those that were on the move
                self._engine.settle()

    def _single_copies(self, stream: Stream) -> list[Unit]:
        units = stream.table.units if (stream.replicas or 1) > 1 else ()
        return [unit for unit in units if len(self._homes(unit)) == 1]

    async def _repair(self, stream: Stream) -> None:
        for group in self._groups(self._single_copies(stream)):
            group = [unit for unit in group if unit.live and len(self._homes(unit)) == 1 and unit not in self._moving]
            with self._busy(group):
                try:
                    if orphans := [u for u in group if u.away and u.away.place and u.away.keeper is None]:
                        await self._save_again(orphans)
                    if group and self._targets(self._homes(group[0])):
                        await self._replicate(group, _BRIEF_PATIENCE_S)
                except StreamqError:
                    self._roster.changed = True
                    break

    async def _save_again(self, units: list[Unit]) -> None:
        """The node that kept their durable copy is lost."""
        if not self._keeps(number := self._homes(units[0])[0]):
            await self._copy(units, number := HERE, _BRIEF_PATIENCE_S)
        await self._save_at(units, number)

    async def _move(self, units: list[Unit], source: int, target: int) -> bool:
        moved = False
        with self._busy(units), contextlib.suppress(StreamqError):
            for group in self._groups(units):
                await self._copy(group, target, _BRIEF_PATIENCE_S)
                if durable := [unit for unit in group if self._is_durable(unit)]:
                    await self._save_at(durable, target)
                for unit in [unit for unit in group if {source, target} <= set(self._homes(unit))]:
                    if not unit.pins:
                        self._evict(unit, source)
                        self.overflowed_bytes, moved = self.overflowed_bytes + unit.nbytes, True
                    elif not durable:  # a reader has a plan with the old copy, and none can have the new one yet
                        self._evict(unit, target)
                self._engine.settle()
        return moved

    def _evict(self, unit: Unit, number: int) -> None:
        if number == HERE:
            self._inventory.set_place(unit, None)
            self._inventory.set_offset(unit, NOWHERE)
        else:
            self._roster.remove_home(unit, self._roster.nodes[number])

    async def _copy(self, units: Sequence[Unit], target: int, patience_s: float) -> None:
        """The units are held, and come from one node."""
        if any(not self._homes(unit) for unit in units) or (target and target not in self._roster.nodes):
            raise EngineUnavailable("a node was lost")
        source = self._roster.source_of(units[0], None)
        holder, rows = self._grant(units, source), [unit.rows for unit in units]
        if target == HERE:
            for unit, copy in zip(units, await self._fetcher.copy(holder, rows, patience_s), strict=True):
                if unit.is_here:
                    self._inventory.drop(copy)
                    continue
                unit.nbytes, unit.kept = copy.nbytes, copy.kept
                self._inventory.set_offset(unit, copy.offset)
            return
        node = self._roster.nodes[target]
        node.report.room_bytes -= sum(unit.nbytes for unit in units)
        ids = await node.calls.ask(m.Fetch(0, holder, rows, patience_s))
        if target not in self._roster.nodes:
            raise EngineUnavailable(f"node {node.join.name!r} was lost")
        for unit, id in zip(units, ids, strict=True):
            if target in self._homes(unit):
                node.send(m.Forget([id]))
            else:
                self._roster.add_home(unit, node, id)

    async def _save_at(self, units: list[Unit], number: int) -> None:
        """Make a node's copy the durable one, in place of any other."""
        durability = self._engine.durability
        assert durability is not None
        if number == HERE:
            await durability.save_here(units)
            places = [unit.disk for unit in units]
        else:
            if any(number not in self._homes(unit) for unit in units):
                raise EngineUnavailable("a node was lost")
            ids = [self._roster.number_at(unit, number) for unit in units]
            places = msgspec.convert(await self._roster.nodes[number].calls.ask(m.Save(0, ids)), list[Place | None])
        for unit, place in zip(units, places, strict=True):
            old = unit.away.place if unit.away and unit.away.place else unit.disk if number else None
            if place is None:
                continue
            if old is not None and self._is_durable(unit):
                durability.journal.append(Moved(old, place))
            kept = number in self._homes(unit)
            self._roster.set_place(unit, place if number else None, number if number and kept else None)
            if number and unit.lost:
                self._roster.await_keeper(unit)

    def _grant(self, units: Sequence[Unit], source: int) -> p.Holder:
        if any(source not in self._homes(unit) for unit in units):
            raise PathError("the units have moved")
        return self._roster.holder(source, Grant([], [Excerpt(self._roster.number_at(unit, source)) for unit in units]))

    def _groups(self, units: Iterable[Unit]) -> Iterator[list[Unit]]:
        """Those with the same homes, a few megabytes at a time."""
        alike: dict[tuple[int, ...], list[Unit]] = {}
        for unit in units:
            alike.setdefault(tuple(self._homes(unit)), []).append(unit)
        for some in alike.values():
            group, nbytes = list[Unit](), 0
            for unit in some:
                if group and (nbytes + unit.nbytes > _GROUP_BYTES_MAX or len(group) >= _GROUP_UNITS_MAX):
                    yield group
                    group, nbytes = [], 0
                group.append(unit)
                nbytes += unit.nbytes
            yield group

    @contextlib.contextmanager
    def _busy(self, units: list[Unit]) -> Iterator[None]:
        self._moving.update(units)
        self._inventory.hold(units)
        try:
            yield
        finally:
            self._moving.difference_update(units)
            self._inventory.unhold(units)

    def _homes(self, unit: Unit) -> list[int]:
        return [*(unit.away.homes if unit.away else ()), *[HERE] * unit.is_here]

    def _targets(self, excluded: Sequence[int]) -> list[int]:
        return sorted((n for n in (*self._roster.nodes, HERE) if n not in excluded), key=self._room, reverse=True)

    def _room(self, number: int) -> int:
        node = self._roster.nodes.get(number)
        return self._engine.room_bytes if number == HERE else node.report.room_bytes if node else 0

    def _keeps(self, number: int) -> bool:
        node = self._roster.nodes.get(number)
        return self._engine.durability is not None if number == HERE else bool(node and node.join.segments is not None)

    def _is_durable(self, unit: Unit) -> bool:
        durability = self._engine.durability
        if unit.away is not None and unit.away.place is not None:
            return True
        return durability is not None and unit.disk is not None and unit.disk.segment in durability.disk.all
