"""Empties a store that is about to go: its units move to nodes that stay, and so do the puts that it still gets."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import anyio

from streamq.deadlines import Deadline
from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.unit import Unit
from streamq.engine.cluster.replication import GROUP_BYTES_MAX, Replication, unit_groups
from streamq.engine.cluster.roster import Member, Roster
from streamq.errors import StreamqError, Timeout, name_some
from streamq.sizes import format_size

_MOVERS = 4
_PATIENCE_S = 1.0  # for room on a node that has said it has some
_REST_S = 0.05
_NO_ROOM = "no other node has room"


class Drains:
    def __init__(
        self, catalog: Catalog, roster: Roster, replication: Replication, give_way: Callable[[], bool]
    ) -> None:
        """`give_way` frees samples that are kept only while there is room."""
        self._give_way = give_way
        self.nodes: set[int] = set()  # those that are draining
        self._catalog = catalog
        self._roster = roster
        self._replication = replication
        self._incoming: Counter[int] = Counter()  # bytes on their way, by node

    def needed(self, member: Member) -> list[Unit]:
        """Its units that a sample or a checkpoint refers to. Those of commits that are not yet applied are left out."""
        holds, moving = self._roster.holds, self._replication.moving
        return [unit for unit in member.units.values() if unit.live or (unit in holds and unit not in moving)]

    def may_go(self, member: Member) -> bool:
        """A commit that came before the drain may still be held behind its stream's chores."""
        return not (self.needed(member) or (member.units and self._catalog.chores.queues))

    async def empty(self, member: Member) -> None:
        """Return when it has nothing that is needed, or has gone. Only copies go first, as room may be short."""
        while units := self.needed(member):
            started = time.monotonic()
            only = [unit for unit in units if not self._roster.staying(unit)]
            for some in only, [unit for unit in units if self._roster.staying(unit)]:
                if may_copy := not self._stranded(member):
                    member.emptied = True
                may_copy |= some is only
                budget_bytes = min(other.node.budget_bytes for other in self._roster.members.values())
                work = unit_groups(some, min(GROUP_BYTES_MAX, budget_bytes // (4 * _MOVERS)))
                async with anyio.create_task_group() as movers:
                    for _ in range(_MOVERS):
                        movers.start_soon(self._move_all, work, member, may_copy)
            if len(self.needed(member)) >= len(units) and not self._give_way():
                await anyio.sleep(_REST_S + min(time.monotonic() - started, _PATIENCE_S))
        member.emptied = True

    async def forward(self, units: Sequence[Unit], patience_s: float) -> None:
        """Take a commit's units off a node that is draining. They wait for its older ones, which need the room more."""
        deadline = Deadline(patience_s)
        while member := self._leaving_holder(units):
            if member.emptied:
                await self._move(list(units), member)
            if self._leaving_holder(units) is member:
                if not deadline.left_s:
                    raise Timeout(f"node {member.name!r} is being drained, and takes no puts: {member.obstacle}")
                await anyio.sleep(_REST_S)

    def leftovers(self, member: Member) -> str | None:
        """What no other node has, in words."""
        if not (units := self._stranded(member)):
            return None
        streams = [name for name, s in self._catalog.streams.items() if any(map(s.table.units.__contains__, units))]
        size, saved = format_size(sum(unit.nbytes for unit in units)), sum(unit.place is not None for unit in units)
        durable = f". Of those, {saved} are still in its data_dir" * bool(saved)
        return f"{len(units)} units ({size}) of stream {name_some(streams)}, as {member.obstacle}{durable}"

    def _stranded(self, member: Member) -> list[Unit]:
        return [unit for unit in member.units.values() if unit.live and not self._roster.staying(unit)]

    def _leaving_holder(self, units: Sequence[Unit]) -> Member | None:
        holders = (self._roster.members[number] for unit in units for number in unit.nodes)
        return next((member for member in holders if member.draining), None)

    async def _move_all(self, work: Iterator[list[Unit]], member: Member, may_copy: bool) -> None:
        for group in work:
            await self._move([unit for unit in group if unit.live or unit in self._roster.holds], member, may_copy)

    async def _move(self, units: list[Unit], member: Member, may_copy: bool = True) -> None:
        """Give them as many copies elsewhere as there is room for, and drop the member's if those are enough."""
        roster, replication = self._roster, self._replication
        units = [unit for unit in units if unit.id in member.units and unit not in replication.moving]
        twice = [stream.table.units for stream in self._catalog.streams.values() if stream.is_replicated]
        copies = {unit: 1 + any(unit in table for table in twice) for unit in units}
        obstacle = _NO_ROOM
        with replication.busy(units):
            for target in self._targets(any(unit.place is not None for unit in units)):
                short = [unit for unit in units if len(roster.staying(unit)) < copies[unit]]
                if not (short and may_copy):
                    break
                try:
                    await self._copy_what_fits([unit for unit in short if target.number not in unit.nodes], target)
                except StreamqError as error:
                    obstacle = str(error)
            units = [unit for unit in units if roster.staying(unit)]
            try:
                await replication.save([unit for unit in units if unit.place is not None], _PATIENCE_S)
            except StreamqError as error:
                obstacle = str(error)
            staying = max(sum(not other.draining for other in roster.members.values()), 1)
            for unit in units:
                is_safe = len(roster.staying(unit)) >= min(copies[unit], staying)
                if unit.id in member.units and is_safe and (unit.place is None or roster.is_kept(unit)):
                    roster.remove_copy(unit, member)
                    roster.changed |= len(unit.nodes) < copies.pop(unit)
        if copies and may_copy:
            member.obstacle = obstacle

    async def _copy_what_fits(self, units: list[Unit], target: Member) -> None:
        room_bytes = free_bytes = target.node.room_bytes - self._incoming[target.number]
        fitting = []
        for unit in units:
            if unit.nbytes <= free_bytes:
                fitting.append(unit)
                free_bytes -= unit.nbytes
        with self._expecting(target.number, room_bytes - free_bytes):
            for group in unit_groups(fitting):
                await self._replication.copy(group, target.number, _PATIENCE_S)

    @contextlib.contextmanager
    def _expecting(self, number: int, nbytes: int) -> Iterator[None]:
        self._incoming[number] += nbytes
        try:
            yield
        finally:
            self._incoming -= Counter({number: nbytes})

    def _targets(self, durable: bool) -> list[Member]:
        """The roomiest first; but for durable units, those with a data directory."""
        staying = [member for member in self._roster.members.values() if not member.draining]
        staying.sort(key=lambda member: self._incoming[member.number] - member.node.room_bytes)
        return sorted(staying, key=lambda member: durable and not member.has_data_dir)
