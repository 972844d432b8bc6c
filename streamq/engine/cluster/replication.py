"""Has units copied between nodes and saved: for replicas, for durability, and to make room."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence

import anyio

from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.unit import Unit
from streamq.engine.cluster.roster import Member, Roster
from streamq.errors import CapacityError, EngineUnavailable, PathError, StorageError, StreamqError, Timeout
from streamq.net.frames import Excerpt, Grant
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.sizes import MiB

_log = logging.getLogger(__name__)
GROUP_BYTES_MAX = 16 * MiB
_GROUP_UNITS_MAX = 2048
_SAVE_PATIENCE_S = 30.0  # for room
_BRIEF_PATIENCE_S = 1.0
_TARGETS_TRIED = 3
_REPAIR_EVERY_S = 0.5
_REPAIRS_PER_TURN = 2 * _GROUP_UNITS_MAX


def unit_groups(units: Iterable[Unit], bytes_max: int = GROUP_BYTES_MAX) -> Iterator[list[Unit]]:
    """Those that are on the same nodes, a few megabytes at a time."""
    alike: dict[tuple[int, ...], list[Unit]] = {}
    for unit in units:
        alike.setdefault(unit.nodes, []).append(unit)
    for some in alike.values():
        group, nbytes = list[Unit](), 0
        for unit in some:
            if group and (nbytes + unit.nbytes > bytes_max or len(group) >= _GROUP_UNITS_MAX):
                yield group
                group, nbytes = [], 0
            group.append(unit)
            nbytes += unit.nbytes
        yield group


class Replication:
    def __init__(self, catalog: Catalog, roster: Roster) -> None:
        self._catalog = catalog
        self._roster = roster
        self._members = roster.members
        self.moving: set[Unit] = set()
        self._all_replicated = True  # as of the last count
        self.overflowed_bytes = 0

    @property
    def short_of_replicas(self) -> int:
        if self._all_replicated and not self._roster.changed:
            return 0
        return sum(len(_single_copies(s.table.units)) for s in self._catalog.streams.values() if s.is_replicated)

    async def replicate(self, units: Sequence[Unit], patience_s: float) -> None:
        """Give held units that are on one node a second. With no other node they go without, until one joins."""
        error: StreamqError | None = None
        for target in self._targets(units[0].nodes):
            try:
                await self.copy(units, target, patience_s)
                return
            except Timeout as failure:
                error = failure
            except (CapacityError, EngineUnavailable, PathError) as failure:
                if isinstance(failure, CapacityError) or await self._roster.is_alive(target):
                    error = error if isinstance(error, Timeout) else failure
            if not units[0].nodes:
                break
        if error is not None:
            raise type(error)(f"a second replica cannot be made: {error}")
        self._roster.changed = True

    async def save(self, units: Iterable[Unit], patience_s: float = _SAVE_PATIENCE_S) -> None:
        """Put held units in a data directory, unless they are in one: that of a node with them, else the catalog's."""
        # It goes round again for a unit that left its node while it was being saved there.
        while units := [unit for unit in units if unit.nodes and not self._roster.is_kept(unit)]:
            for group in unit_groups(units):
                keepers = [number for number in self._roster.staying(group[0]) if self._members[number].has_data_dir]
                if not keepers:
                    await self.copy(group, m.CATALOG_NODE, patience_s)
                await self._save_at(group, keepers[0] if keepers else m.CATALOG_NODE)

    async def relieve(self, source: int, victims: Iterable[int]) -> bool:
        """Move units, by id, from a full node to the one with the most room. Returns whether any went."""
        for target in self._targets([source]):
            if source not in self._members or target not in self._members:
                continue
            room, units = min(self._members[target].node.room_bytes, 4 * GROUP_BYTES_MAX), []
            for unit in filter(None, map(self._members[source].units.get, victims)):
                free = unit.live and not (unit in self._roster.reads or unit in self.moving) and unit.nbytes <= room
                if free and target not in unit.nodes and (unit.place is None or self._members[target].has_data_dir):
                    units.append(unit)
                    room -= unit.nbytes
            if units and await self._move(units, source, target):
                return True
        return False

    def grant(self, units: Sequence[Unit]) -> p.Holder:
        """Leave to read these units whole, from a node that has them all."""
        if not units[0].nodes:
            raise EngineUnavailable("a node was lost")
        source = self._roster.source_of(units[0])
        if any(source not in unit.nodes for unit in units):
            raise PathError("the units have moved")
        return self._roster.holder(source, Grant([], [Excerpt(unit.id) for unit in units]))

    async def run(self) -> None:
        """After a node has come or gone, make up the copies that streams have asked for."""
        while True:
            await anyio.sleep(_REPAIR_EVERY_S)
            if self._roster.changed:
                was_whole = self._all_replicated
                self._roster.changed = self._all_replicated = False
                for stream in list(self._catalog.streams.values()):
                    await self.repair(stream)
                if (short := self.short_of_replicas) and was_whole:
                    _log.warning("%d units of streams with replicas=2 are on one node only", short)
                self._all_replicated = not short
                self._roster.changed |= bool(short) and len(self._members) > 1  # such as those that were on the move

    async def repair(self, stream: Stream) -> None:
        """Make the second copies that it lacks, as far as there is room."""
        units = list(stream.table.units) if stream.is_replicated else []
        try:
            for first in range(0, len(units), _REPAIRS_PER_TURN):
                for group in unit_groups(_single_copies(units[first : first + _REPAIRS_PER_TURN])):
                    await self._repair_group(group)
                await anyio.sleep(0)
        except StreamqError:
            self._roster.changed = True

    async def _repair_group(self, group: list[Unit]) -> None:
        group = [unit for unit in group if unit.live and len(unit.nodes) == 1 and unit not in self.moving]
        with self.busy(group):  # the node that was lost may have had the durable copy too
            await self.save([unit for unit in group if unit.place is not None], _BRIEF_PATIENCE_S)
            if group and self._targets(group[0].nodes):
                await self.replicate(group, _BRIEF_PATIENCE_S)

    async def _move(self, units: list[Unit], source: int, target: int) -> bool:
        moved = False
        with self.busy(units), contextlib.suppress(StreamqError):
            for group in unit_groups(units):
                await self.copy(group, target, _BRIEF_PATIENCE_S)
                if durable := [unit for unit in group if unit.place is not None]:
                    await self._save_at(durable, target)
                for unit in [unit for unit in group if source in unit.nodes and target in unit.nodes]:
                    if unit not in self._roster.reads and self._roster.keepers.get(unit) != source:
                        self._roster.remove_copy(unit, self._members[source])
                        self.overflowed_bytes, moved = self.overflowed_bytes + unit.nbytes, True
                    elif unit.place is None:  # a reader has a plan with the old copy, and none has the new one yet
                        self._roster.remove_copy(unit, self._members[target])
        return moved

    async def copy(self, units: Sequence[Unit], target: int, patience_s: float) -> None:
        """The units are held, and come from one node."""
        if (member := self._members.get(target)) is None:
            raise EngineUnavailable("a node was lost")
        # A fetch cannot spill until it is whole, so each must fit in the target's memory beside what is there.
        for group in unit_groups(units, min(GROUP_BYTES_MAX, member.node.budget_bytes // 4)):
            await self._fetch(member, group, patience_s)
            if target not in self._members:
                raise EngineUnavailable(f"node {member.name!r} was lost")
            for unit in group:
                self._roster.add_copy(unit, member)

    async def _fetch(self, member: Member, units: list[Unit], patience_s: float) -> None:
        """One that ran out of time while this process was paused is tried again."""
        uptime, heads = self._roster.uptime, [m.UnitHead(unit.id, unit.rows, unit.nbytes) for unit in units]
        while True:
            paused_s = uptime.paused_s
            try:
                return await member.node.fetch(self.grant(units), heads, patience_s)
            except PathError:
                uptime.now()
                if uptime.paused_s == paused_s:
                    raise

    async def _save_at(self, units: list[Unit], number: int) -> None:
        """Make a node's copy the durable one, in place of any other."""
        if any(number not in unit.nodes for unit in units):
            raise EngineUnavailable("a node was lost")
        member = self._members[number]
        for unit, place in zip(units, await member.node.save([unit.id for unit in units]), strict=True):
            if place is None and number in unit.nodes:
                raise StorageError(f"node {member.name!r} does not have a unit that it was asked to save")
            if place is not None and self._roster.keepers.get(unit) != number:  # else it has told of a newer place
                self._roster.saved(unit, place, member)

    @contextlib.contextmanager
    def busy(self, units: list[Unit]) -> Iterator[None]:
        self.moving.update(units)
        try:
            with self._roster.holds.take(units):
                yield
        finally:
            self.moving.difference_update(units)

    def _targets(self, excluded: Sequence[int]) -> list[int]:
        """The few nodes with the most room. Among equals, the catalog's is last."""
        others = [member for member in self._members.values() if not (member.number in excluded or member.draining)]
        others.sort(key=lambda member: (-member.node.room_bytes, member.number == m.CATALOG_NODE))
        return [member.number for member in others[:_TARGETS_TRIED]]


def _single_copies(units: Iterable[Unit]) -> list[Unit]:
    return [unit for unit in units if len(unit.nodes) == 1]
