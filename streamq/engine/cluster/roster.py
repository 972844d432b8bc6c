"""The nodes that have joined, and which of them has a copy of which unit."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.samples.sample import HERE, Away, Unit
from streamq.engine.node.tiers.copies import Inventory
from streamq.errors import EngineUnavailable
from streamq.net.access import seal
from streamq.net.frames import Grant
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.protocol.calls import Calls
from streamq.units.place import Place

_log = logging.getLogger(__name__)
_SUSPICION_S = 30.0
_THIN_EVERY_S = 0.25
_LOSSES_LISTED = 16


@dataclass(eq=False, slots=True)
class Member:
    number: int
    join: m.Join
    report: m.Report
    send: Callable[[p.Message], None]
    calls: Calls
    units: dict[int, Unit] = field(default_factory=dict)
    forgotten: list[int] = field(default_factory=list)
    hints: m.Hints | None = None


class Roster:
    def __init__(self, catalog: Catalog, inventory: Inventory, here: m.Join, grace_s: float) -> None:
        """A durable unit whose node is away is waited for, for `grace_s`."""
        self._catalog = catalog
        self._inventory = inventory
        self._here = here
        self._grace_s = grace_s
        self.nodes: dict[int, Member] = {}
        self.changed = True  # since the copies of replicated units were last counted
        self._numbers = itertools.count(1)
        self._placed: dict[tuple[int, int], Unit] = {}  # by segment and offset, in other nodes' data directories
        self._awaited: dict[Unit, float] = {}
        self._news = asyncio.Event()
        self._untidy: set[Member] = set()
        self._suspected: dict[int, float] = {}  # nodes that a reader could not reach, and until when that counts
        self._thin_at = self._hint_at = 0.0
        self._lost: list[str] = []
        self.lost_nodes = self.lost_units = 0
        inventory.on_dropped_away = self._drop

    # Nodes.

    def join(self, join: m.Join, send: Callable[[p.Message], None], calls: Calls) -> tuple[Member, list[m.Adoption]]:
        node = Member(next(self._numbers), join, join.report, send, calls)
        self.nodes[node.number], self.changed = node, True
        segments, adopted = set(join.segments or ()), []
        for unit in self._placed.values():
            away = unit.away
            if away is not None and away.place is not None and away.keeper is None and away.place.segment in segments:
                adopted.append(m.Adoption(unit.rows, away.place))
                self.add_home(unit, node, len(adopted))
                away.keeper = node.number
        self._announce()
        return node, adopted

    def leave(self, node: Member, fault: str | None) -> None:
        """One that was stopped has no `fault`, and counts as lost only if it had the only copy of something."""
        del self.nodes[node.number]
        why = fault or "it was stopped"
        node.calls.close(f"node {node.join.name!r} is lost: {why}")
        lost_before = self.lost_units
        self.lose(node, list(node.units), may_return=True)
        if fault is None and self.lost_units == lost_before:
            _log.info("node %r has stopped", node.join.name)
            return
        _log.warning("node %r is lost with %d units: %s", node.join.name, self.lost_units - lost_before, why)
        self._lost = [*self._lost[1 - _LOSSES_LISTED :], f"{node.join.name}: {why}"]
        self.lost_nodes += 1

    async def is_alive(self, number: int) -> bool:
        """A reader could not reach it. Other copies are preferred for a while."""
        self._suspected[number] = time.monotonic() + _SUSPICION_S
        if (node := self.nodes.get(number)) is not None:
            with contextlib.suppress(EngineUnavailable):
                await node.calls.ask(m.Probe(0))
        return number == HERE or number in self.nodes

    # Copies.

    def add_home(self, unit: Unit, node: Member, id: int) -> None:
        unit.away = unit.away or Away({})
        unit.away.homes[node.number], unit.away.awaited, node.units[id] = id, False, unit
        self._awaited.pop(unit, None)
        if unit.dead is not None:
            self._catalog.frayed_away.add(unit)

    def remove_home(self, unit: Unit, node: Member) -> None:
        assert unit.away is not None
        del node.units[id := unit.away.homes.pop(node.number)]
        node.forgotten.append(id)
        self._untidy.add(node)

    def lose(self, node: Member, ids: Iterable[int], *, may_return: bool) -> None:
        for id in ids:
            if (unit := node.units.get(id)) is None or (away := unit.away) is None:
                continue
            self.remove_home(unit, node)
            if away.keeper == node.number:
                away.keeper = None
            if may_return and unit.lost and away.place is not None:
                self.await_keeper(unit)
            self.lost_units += unit.lost
        self.changed = True

    def set_place(self, unit: Unit, place: Place | None, keeper: int | None) -> None:
        """Where another node keeps the durable copy."""
        away = unit.away = unit.away or Away({})
        if away.place is not None:
            self._placed.pop((away.place.segment, away.place.offset), None)
        away.place, away.keeper = place, keeper
        if place is not None:
            self._placed[place.segment, place.offset] = unit

    def unit_at(self, place: Place) -> Unit | None:
        return self._placed.get((place.segment, place.offset))

    def await_keeper(self, unit: Unit) -> None:
        assert unit.away is not None
        unit.away.awaited, self._awaited[unit] = True, time.monotonic() + self._grace_s

    async def arrived(self, units: Sequence[Unit]) -> None:
        """Return when none of them is awaited: its node is back, or it is lost."""
        while any(unit in self._awaited for unit in units):
            await self._news.wait()

    def source_of(self, unit: Unit, reader: int | None) -> int:
        """The node to read a unit from: the reader's own if it can be, else the least suspect."""
        homes = list(unit.away.homes) if unit.away else []
        if unit.is_here:
            homes.append(HERE)
        if len(homes) == 1 or reader in homes:
            return homes[0] if reader is None or reader not in homes else reader
        return min(homes, key=lambda number: self._suspected.get(number, 0.0))

    def number_at(self, unit: Unit, node: int) -> int:
        return self._inventory.number(unit) if node == HERE or unit.away is None else unit.away.homes[node]

    def holder(self, number: int, grant: Grant) -> p.Holder:
        join, encoded = self.nodes[number].join if number else self._here, msgspec.msgpack.encode(grant)
        return p.Holder(number, join.name, join.host, join.port, encoded, seal(join.grant_key, encoded))

    # Keeping the stores informed.

    def flush(self) -> None:
        while self._untidy:
            node = self._untidy.pop()
            node.send(m.Forget(node.forgotten))
            node.forgotten = []

    def tick(self, now: float) -> None:
        self._suspected = {number: until for number, until in self._suspected.items() if until > now}
        if overdue := list(itertools.takewhile(lambda unit: self._awaited[unit] <= now, self._awaited)):
            for unit in overdue:
                assert unit.away is not None
                del self._awaited[unit]
                unit.away.awaited = False
            self.lost_units += len(overdue)
            self._announce()
        if now >= self._thin_at:
            self._thin_at = now + _THIN_EVERY_S
            self._thin()
        if now >= self._hint_at and (nodes := [node for node in self.nodes.values() if node.report.window_bytes]):
            self._hint(nodes)
            self._hint_at = now + 10 * (time.monotonic() - now)

    def stats(self) -> dict[str, Any]:
        return {
            "lost_nodes": self.lost_nodes,
            "last_lost": self._lost,
            "lost_units": self.lost_units,
            "awaited_units": len(self._awaited),
        }

    def _thin(self) -> None:
        """A row that a plan or a snapshot still names must stay, so a unit that is in use waits."""
        frayed, thinned = self._catalog.frayed_away, dict[int, list[tuple[int, bytes]]]()
        for unit in [unit for unit in frayed if not (unit.pins or unit.holds)]:
            frayed.remove(unit)
            for number, id in unit.away.homes.items() if unit.away and unit.dead else ():
                thinned.setdefault(number, []).append((id, bytes(unit.dead or b"")))
        for number, units in thinned.items():
            self.nodes[number].send(m.Thin(units))

    def _hint(self, nodes: list[Member]) -> None:
        hints, nbytes = {node.number: m.Hints([], []) for node in nodes}, sum(n.report.window_bytes for n in nodes)
        for open_only in (True, False):
            wanted = self._catalog.upcoming(
                nbytes,
                open_only=open_only,
                where=lambda u: u.away is not None and not hints.keys().isdisjoint(u.away.homes),
            )
            for unit in wanted:
                for number, id in unit.away.homes.items() if unit.away else ():
                    if number in hints:
                        (hints[number].wanted if open_only else hints[number].upcoming).append(id)
        for node in nodes:
            if hints[node.number] != node.hints:
                node.hints = hints[node.number]
                node.send(node.hints)

    def _drop(self, unit: Unit) -> None:
        assert unit.away is not None
        for number in list(unit.away.homes):
            self.remove_home(unit, self.nodes[number])
        self.set_place(unit, None, None)
        self._awaited.pop(unit, None)
        self._catalog.frayed_away.discard(unit)
        unit.away = None

    def _announce(self) -> None:
        news, self._news = self._news, asyncio.Event()
        news.set()
