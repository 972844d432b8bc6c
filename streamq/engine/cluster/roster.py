"""The nodes, and which of them has a copy of which unit. An engine with no stores is a cluster of one node."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from streamq.engine.catalog import inputs
from streamq.engine.catalog.unit import Unit
from streamq.engine.pins import Pins
from streamq.errors import EngineUnavailable
from streamq.net.access import seal
from streamq.net.frames import Grant
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.units.place import Place

_log = logging.getLogger(__name__)
_SUSPICION_S = 30.0
_LOSSES_LISTED = 16


class NodeControl(Protocol):
    """What the catalog asks of a node. Its own `Node` has these methods, and a `StoreProxy` sends them as messages."""

    @property
    def room_bytes(self) -> int: ...

    @property
    def budget_bytes(self) -> int: ...

    def stats(self) -> dict[str, Any]: ...

    def forget(self, ids: Iterable[int]) -> None: ...

    def thin(self, units: list[m.Thinned]) -> None: ...

    async def save(self, ids: list[int]) -> list[Place | None]: ...

    async def fetch(self, holder: p.Holder, units: list[m.UnitHead], patience_s: float) -> None: ...

    async def probe(self) -> None: ...


@dataclass(eq=False, slots=True)
class Member:
    number: int
    node: NodeControl
    name: str
    has_data_dir: bool
    bulk: m.BulkAddress | None = None
    units: dict[int, Unit] = field(default_factory=dict)  # by id


class Roster:
    def __init__(self, tell: Callable[[inputs.Input], None], grace_s: float) -> None:
        """`tell` reaches the catalog. A durable unit whose node is away is waited for, for `grace_s`."""
        self._tell = tell
        self._grace_s = grace_s
        self.members: dict[int, Member] = {}
        self.reads = Pins(self._unpinned)  # by plans for readers on other nodes: the unit stays on the nodes it is on
        self.holds = Pins(self._unpinned)  # the unit may move, but keeps all its rows
        self.keepers: dict[Unit, int | None] = {}  # for each durable unit, the node with that copy, if it is joined
        self.lost_rows: dict[Unit, set[int]] = {}  # of units whose only copy is damaged in part
        self.changed = True  # since the copies of replicated units were last counted
        self._numbers = itertools.count(m.CATALOG_NODE)
        self._freed: set[Unit] = set()  # but still in use
        self._frayed: set[Unit] = set()  # whose nodes have yet to be told
        self._awaited: dict[Unit, float] = {}  # and until when
        self._news = asyncio.Event()
        self._suspected: dict[int, float] = {}  # nodes that a reader could not reach, and until when that counts
        self._lost: list[str] = []
        self.lost_nodes = self.lost_units = 0

    # Nodes.

    def join(self, node: NodeControl, name: str, has_data_dir: bool, bulk: m.BulkAddress | None = None) -> Member:
        member = Member(next(self._numbers), node, name, has_data_dir, bulk)
        self.members[member.number], self.changed = member, True
        return member

    def adopt(self, member: Member, segments: Collection[int]) -> list[m.Adoption]:
        """The durable units that are in these segments of its data directory are that node's again."""
        adopted = []
        for unit, keeper in self.keepers.items():
            if keeper is None and unit.place is not None and unit.place.segment in segments:
                adopted.append(m.Adoption(unit.id, unit.rows, unit.place))
                self.add_copy(unit, member)
                self.keepers[unit] = member.number
        self._announce()
        return adopted

    def leave(self, member: Member, fault: str | None) -> None:
        """One that was stopped has no `fault`, and counts as lost only if it had the only copy of something."""
        del self.members[member.number]
        why, lost_before = fault or "it was stopped", self.lost_units
        self.lose(member, list(member.units), may_return=True)
        if fault is None and self.lost_units == lost_before:
            _log.info("node %r has stopped", member.name)
            return
        _log.warning(
            "node %r is lost, with the only copy of %d units: %s", member.name, self.lost_units - lost_before, why
        )
        self._lost = [*self._lost[1 - _LOSSES_LISTED :], f"{member.name}: {why}"]
        self.lost_nodes += 1

    async def is_alive(self, number: int) -> bool:
        """A reader could not reach it. Other copies are preferred for a while."""
        self._suspected[number] = time.monotonic() + _SUSPICION_S
        if (member := self.members.get(number)) is not None:
            with contextlib.suppress(EngineUnavailable):
                await member.node.probe()
        return number in self.members

    def node_stats(self) -> dict[str, dict[str, Any]]:
        """By name. The catalog's own node is first."""
        return {member.name: member.node.stats() for member in self.members.values()}

    def stalled_owners(self) -> dict[str, str]:
        """By node, the owner of a pool of HBM that does not answer."""
        return {name: why for name, node in self.node_stats().items() if (why := node["hbm"]["stalled"])}

    # Units.

    def admit(self, number: int, id: int, rows: int, nbytes: int) -> Unit:
        """A unit that a node has just taken in. It stays until it is freed."""
        unit = self.members[number].units[id] = Unit(id, rows, nbytes, (number,))
        return unit

    def free(self, unit: Unit) -> None:
        """Have its copies forgotten, once nothing is using them."""
        if unit in self.reads.counts or unit in self.holds.counts:
            self._freed.add(unit)
            return
        for number in unit.nodes:
            if (member := self.members.get(number)) is not None and member.units.pop(unit.id, None) is not None:
                member.node.forget((unit.id,))
        self._frayed.discard(unit)
        self.lost_rows.pop(unit, None)
        if unit.place is not None:
            self.keepers.pop(unit, None)
            if self._awaited.pop(unit, None) is not None:
                self._announce()

    def thin(self, units: Iterable[Unit]) -> None:
        self._frayed.update(units)

    def add_copy(self, unit: Unit, member: Member) -> None:
        if unit.id not in member.units:
            member.units[unit.id] = unit
            self._tell(inputs.Relocate(unit, (*unit.nodes, member.number)))
        self._awaited.pop(unit, None)
        if unit.dead is not None:
            self._frayed.add(unit)

    def remove_copy(self, unit: Unit, member: Member) -> None:
        del member.units[unit.id]
        self._tell(inputs.Relocate(unit, tuple(number for number in unit.nodes if number != member.number)))
        member.node.forget((unit.id,))
        if self.keepers.get(unit) == member.number:
            self.keepers[unit] = None

    def lose(self, member: Member, ids: Iterable[int], *, may_return: bool) -> None:
        for unit in filter(None, map(member.units.get, ids)):
            self.remove_copy(unit, member)
            if may_return and not unit.nodes and unit.place is not None:
                self.await_keeper(unit)
            self.lost_units += self.is_lost(unit)
        self.changed = True

    def damage(self, member: Member, id: int, rows: list[int] | None) -> None:
        """A copy has lost those rows, or all. It is given up if there is another, and else the other rows stay."""
        if (unit := member.units.get(id)) is None:
            return
        if rows is None:
            self.lose(member, [id], may_return=False)
        elif needed := {row for row in rows if row < unit.rows and not (unit.dead and unit.dead[row])}:
            if len(unit.nodes) > 1 and not needed <= self.lost_rows.get(unit, set()):
                self.lose(member, [id], may_return=False)
            else:
                self.lost_rows.setdefault(unit, set()).update(needed)

    def saved(self, unit: Unit, place: Place, member: Member) -> None:
        """That node has the durable copy now, in place of any other. It may have gone since it said so."""
        self._tell(inputs.Saved(unit, place))
        self.keepers[unit] = member.number if member.number in unit.nodes else None
        if not unit.nodes:
            self.await_keeper(unit)

    def moved(self, member: Member, id: int, place: Place) -> None:
        if (unit := member.units.get(id)) is not None:
            self.saved(unit, place, member)

    def await_keeper(self, unit: Unit) -> None:
        self.keepers[unit], self._awaited[unit] = None, time.monotonic() + self._grace_s

    def is_lost(self, unit: Unit) -> bool:
        return not unit.nodes and unit not in self._awaited

    async def arrived(self, units: Sequence[Unit]) -> None:
        """Return when none of them is awaited: its node is back, or it is lost."""
        while any(unit in self._awaited for unit in units):
            await self._news.wait()

    def source_of(self, unit: Unit, reader: int | None = None) -> int:
        """The node to read a unit from: the reader's own if it can be, else the least suspect."""
        if reader in unit.nodes:
            return reader
        return unit.nodes[0] if len(unit.nodes) == 1 else min(unit.nodes, key=lambda n: self._suspected.get(n, 0.0))

    def holder(self, number: int, grant: Grant) -> p.Holder:
        member, encoded = self.members[number], msgspec.msgpack.encode(grant)
        bulk = member.bulk
        assert bulk is not None
        return p.Holder(number, member.name, bulk.host, bulk.port, encoded, seal(bulk.grant_key, encoded))

    def tick(self, now: float) -> None:
        self._suspected = {number: until for number, until in self._suspected.items() if until > now}
        if overdue := list(itertools.takewhile(lambda unit: self._awaited[unit] <= now, self._awaited)):
            for unit in overdue:
                del self._awaited[unit]
            self.lost_units += len(overdue)
            self._announce()
        self._send_dead_rows()

    def stats(self) -> dict[str, Any]:
        return {
            "lost_nodes": self.lost_nodes,
            "last_lost": self._lost,
            "lost_units": self.lost_units,
            "awaited_units": len(self._awaited),
        }

    def _send_dead_rows(self) -> None:
        """A row that a plan or a snapshot still names must stay, so a unit that is in use waits."""
        thinned: dict[int, list[m.Thinned]] = {}
        for unit in [unit for unit in self._frayed if not (unit in self.reads or unit in self.holds)]:
            self._frayed.remove(unit)
            blank = {name: bytes(marks) for name, marks in (unit.blank or {}).items()}
            for number in unit.nodes:
                thinned.setdefault(number, []).append(m.Thinned(unit.id, bytes(unit.dead or b""), blank))
        for number, units in thinned.items():
            self.members[number].node.thin(units)

    def _unpinned(self, unit: Unit) -> None:
        if unit in self._freed:
            self._freed.remove(unit)
            self.free(unit)

    def _announce(self) -> None:
        news, self._news = self._news, asyncio.Event()
        news.set()
