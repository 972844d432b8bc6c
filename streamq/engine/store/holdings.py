"""What a store knows in place of the catalog: its units, and what the catalog has lately said about them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import msgspec

from streamq.engine.catalog.effects import Effect
from streamq.engine.catalog.samples.sample import NOWHERE, Unit
from streamq.engine.node.tiers.copies import Inventory
from streamq.protocol import cluster as m
from streamq.protocol import messages as p


class Holdings:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.effects: list[Effect] = []
        self.frayed: set[Unit] = set()
        self.hints = m.Hints([], [])
        self._counsel = m.Counsel([], "the catalog has not yet said who holds the samples", None, False, 0)
        self.uses = 0
        self._known: dict[int, tuple[p.Reserve, int | p.Failure]] = {}

    def keep(self, unit: Unit) -> int:
        unit.live = unit.rows
        self._inventory.adopt(unit)
        return self._inventory.number(unit)

    def units(self, ids: Iterable[int]) -> list[Unit]:
        """One that is not here reads as lost."""
        return [self._inventory.numbered.get(id) or Unit(0, 0, NOWHERE) for id in ids]

    def forget(self, ids: Iterable[int]) -> None:
        for unit in self.units(ids):
            unit.live = 0
            self._inventory.drop(unit)

    def thin(self, message: m.Thin) -> None:
        for id, dead in message.units:
            if (unit := self._inventory.numbered.get(id)) is not None and unit.live:
                unit.dead, unit.live = bytearray(dead), dead.count(0)
                self.frayed.add(unit)

    def take_counsel(self, asked: list[p.Reserve], value: object) -> bool:
        """Returns whether units were moved to another node."""
        self._counsel = counsel = msgspec.convert(value, m.Counsel)
        self._known = {id(request): (request, known) for request, known in zip(asked, counsel.known, strict=True)}
        self.uses = counsel.uses
        return counsel.moved

    # As the tiers ask of the catalog.

    def known(self, request: p.Reserve) -> int:
        _, known = self._known.get(id(request), (request, 0))
        if isinstance(known, p.Failure):
            raise known.error()
        return known

    def holders(self) -> str:
        return self._counsel.holders

    def deadlock(self, completions_blocked: bool) -> str | None:
        return None if self._counsel.moved else self._counsel.deadlock

    def progress(self) -> object:
        return self.hints

    def upcoming(self, nbytes: int, *, open_only: bool, where: Callable[[Unit], bool] | None = None) -> list[Unit]:
        found = []
        for unit in self.units(self.hints.wanted if open_only else self.hints.upcoming):
            if nbytes > 0 and unit.live:
                found.append(unit)
                nbytes -= unit.nbytes
        return found

    def take_frayed(self) -> set[Unit]:
        frayed, self.frayed = self.frayed, set()
        return {unit for unit in frayed if unit.tail is None}
