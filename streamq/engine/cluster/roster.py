"""The nodes, and which of them has a copy of which unit. An engine with no stores is a cluster of one node."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from streamq.deadlines import Uptime
from streamq.engine.catalog import inputs
from streamq.engine.catalog.unit import Unit
from streamq.engine.cluster.absences import Absence, Absences
from streamq.engine.pins import Pins
from streamq.engine.slices import Work, slices
from streamq.engine.turn import until
from streamq.errors import EngineUnavailable
from streamq.net.access import seal
from streamq.net.frames import Grant
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.units.place import Place

_log = logging.getLogger(__name__)
_SUSPICION_S = 30.0


class NodeControl(Protocol):
    """What the catalog asks of a node. Its own `Node` has these methods, and a `StoreProxy` sends them as messages."""

    @property
    def room_bytes(self) -> int: ...

    @property
    def budget_bytes(self) -> int: ...

    def stats(self) -> dict[str, Any]: ...

    def forget(self, ids: Iterable[int]) -> None: ...

    def thin(self, units: list[m.Thinned]) -> None: ...

    def deliver(self, inbox: bytes, plan: p.Plan) -> None: ...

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
    process: str = ""
    seats: frozenset[object] = frozenset()  # what tells a process that is started in its place
    draining: bool = False  # it is given no unit, and its copies are not relied on. So too while it joins or leaves
    has_left: bool = False
    emptied: bool = False  # by its drain, of what no other node has
    obstacle: str = "it is still handing over its units"


class Roster:
    def __init__(self, tell: Callable[[inputs.Input], None], rejoin_timeout_s: float) -> None:
        """`tell` reaches the catalog."""
        self._tell = tell
        self.uptime = Uptime()
        self.absences = Absences(self.uptime, rejoin_timeout_s)
        self.arrived = self.absences.arrived
        self.members: dict[int, Member] = {}
        self.reads = Pins(self._unpinned)  # by plans for readers on other nodes: the unit stays on the nodes it is on
        self.holds = Pins(self._unpinned)  # the unit may move, but keeps all its rows
        self.keepers: dict[Unit, int | None] = {}  # for each durable unit, the node with that copy, if it is joined
        self.lost_rows: dict[Unit, set[int]] = {}  # of units whose only copy is damaged in part
        self.changed = True  # since the copies of replicated units were last counted
        self._numbers = itertools.count(m.CATALOG_NODE)
        self._freed: set[Unit] = set()  # but still in use
        self._frayed: set[Unit] = set()  # whose nodes have yet to be told
        self._suspected: dict[int, float] = {}  # nodes that a reader could not reach, and until when that counts

    # Nodes.

    def join(self, node: NodeControl, name: str, has_data_dir: bool, bulk: m.BulkAddress | None = None) -> Member:
        member = Member(next(self._numbers), node, name, has_data_dir, bulk)
        self.members[member.number], self.changed = member, True
        return member

    def reconcile(self, member: Member, ids: list[int], saved: Mapping[int, Place]) -> None:
        """A store is back with these units, some `saved` in its data directory. It keeps those that are wanted."""
        for unit in filter(None, map(self.absences.missed.get, ids)):
            keeps = unit.place is not None and self.keepers.get(unit) is None and unit.id in saved
            if len(unit.nodes) < 2 or keeps:  # else its replica has been made again
                self.add_copy(unit, member)
            if keeps and saved[unit.id] == unit.place:
                self.keepers[unit] = member.number
            elif keeps:  # it has moved the durable copy, and could not say so
                self.saved(unit, saved[unit.id], member)
        self.absences.on_silent.difference_update(ids)
        member.node.forget([id for id in ids if id not in member.units])

    def orphans(self, segments: Collection[int], listed: Container[int] = ()) -> Work[dict[Unit, m.Adoption]]:
        """The durable units with no keeper that are in these segments of a data directory, but for the `listed` ids."""
        found = {}
        for some in slices(list(self.keepers) if segments else ()):
            for unit in some:
                if self._is_orphan(unit) and unit.place and unit.place.segment in segments and unit.id not in listed:
                    found[unit] = m.Adoption(unit.id, unit.rows, unit.place)
            yield len(some)
        return found

    def adopt(self, member: Member, orphans: Mapping[Unit, m.Adoption]) -> Work[None]:
        """They are that node's again, unless they have been freed or saved elsewhere since."""
        for unit, adoption in orphans.items():
            if self._is_orphan(unit) and unit.place == adoption.place:
                self.add_copy(unit, member)
                self.keepers[unit] = member.number
            else:
                member.node.forget((unit.id,))
            yield 1

    def _is_orphan(self, unit: Unit) -> bool:
        return unit in self.keepers and self.keepers[unit] is None

    def leave(self, member: Member, fault: str | None, *, silent: bool) -> Work[None]:
        """With a `fault` it is absent. With none it was stopped, and is lost if it had the only copy of something.

        It stays a member for as long as any unit is said to be on it.
        """
        absence, lost = Absence(member.name, fault or "it was stopped", member.seats), False
        if fault is not None:
            self.absences.begin(member.process, absence)
        while member.units:
            for ids in slices(list(member.units)):
                absence.units |= (units := {id: member.units[id] for id in ids if id in member.units})
                if fault is not None:
                    self.absences.miss(units, silent)
                self.lose(member, units, may_return=True)
                lost = lost or any(unit.live and self.is_lost(unit) for unit in units.values())
                yield len(ids)
        del self.members[member.number]
        self.absences.vacancies += fault is None
        self.changed = True
        if fault is not None:
            self.absences.start_clock(absence)
        elif lost:
            self.absences.count_lost(absence)
        else:
            _log.info("node %r has stopped", member.name)

    async def is_alive(self, number: int) -> bool:
        """A reader could not reach it. Other copies are preferred for a while."""
        self._suspected[number] = time.monotonic() + _SUSPICION_S
        if (member := self.members.get(number)) is not None:
            with contextlib.suppress(EngineUnavailable):
                await member.node.probe()
            await until(lambda: not (member.has_left and number in self.members))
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

    def free(self, *units: Unit) -> None:
        """Have their copies forgotten, once nothing is using them."""
        if self.reads.counts or self.holds.counts:
            self._freed.update(used := {u for u in units if u in self.reads.counts or u in self.holds.counts})
            units = tuple(unit for unit in units if unit not in used)
        forgotten = defaultdict[int, list[int]](list)
        for unit in units:
            for number in unit.nodes:
                if number in self.members and self.members[number].units.pop(unit.id, None) is not None:
                    forgotten[number].append(unit.id)
            if unit.place is not None:
                self.keepers.pop(unit, None)
        for number, ids in forgotten.items():
            self.members[number].node.forget(ids)
        self._frayed.difference_update(units)
        for unit in units if self.lost_rows or self.absences.missed or self.absences.awaited else ():
            self.lost_rows.pop(unit, None)
            self.absences.forget(unit)

    def thin(self, units: Iterable[Unit]) -> None:
        self._frayed.update(units)

    def add_copy(self, unit: Unit, member: Member) -> None:
        if unit.id not in member.units:
            member.units[unit.id] = unit
            self._tell(inputs.Relocate(unit, (*unit.nodes, member.number)))
        self.absences.awaited.pop(unit, None)
        if unit.dead is not None:
            self._frayed.add(unit)

    def remove_copy(self, unit: Unit, member: Member) -> None:
        del member.units[unit.id]
        self._tell(inputs.Relocate(unit, tuple(number for number in unit.nodes if number != member.number)))
        member.node.forget((unit.id,))
        if self.keepers.get(unit) == member.number:
            self.keepers[unit] = None

    def lose(self, member: Member, ids: Iterable[int], *, may_return: bool) -> None:
        """With `may_return`, reads wait for its durable units, since its data directory may be brought back."""
        for unit in filter(None, map(member.units.get, ids)):
            self.remove_copy(unit, member)
            if not unit.nodes and ((may_return and unit.place is not None) or self.absences.is_expected(unit)):
                self.absences.wait_for(unit)
            self.absences.lost_units += bool(unit.live) and self.is_lost(unit)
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
        self.keepers[unit] = None
        self.absences.wait_for(unit)

    def is_lost(self, unit: Unit) -> bool:
        return not unit.nodes and unit not in self.absences.awaited

    def is_gone(self, unit: Unit) -> bool:
        """Lost, and with no sign that it may come back, as it would from a data directory or a store that is paused."""
        return self.is_lost(unit) and unit.place is None and unit.id not in self.absences.on_silent

    def staying(self, unit: Unit) -> list[int]:
        """Those of its nodes that are not being drained."""
        return [number for number in unit.nodes if not self.members[number].draining]

    def is_kept(self, unit: Unit) -> bool:
        """Whether its durable copy is on a node that is staying."""
        return (keeper := self.keepers.get(unit)) is not None and not self.members[keeper].draining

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
        self.absences.tick()
        self._send_dead_rows()

    def stats(self) -> dict[str, Any]:
        draining = [member.name for member in self.members.values() if member.draining]
        return {"draining_nodes": draining, **self.absences.stats()}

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
