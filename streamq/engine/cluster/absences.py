"""Stores that are away, and the units that reads wait for meanwhile.

    joined ──its connection ends──► absent ──the wait is over, or another process has its place──► lost
       ▲──────────────────────────────┴──────────────────────── it joins again ─────────────────────┘

A unit that is on no node is awaited while a store that had it is absent. A durable one is also awaited after its store
has gone for good, since another may bring the data directory. Being lost ends only the waiting: what a store brings
back at any time is taken, unless it has been freed.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio

from streamq.deadlines import Uptime
from streamq.engine.catalog.unit import Unit
from streamq.engine.slices import Work, slices

_log = logging.getLogger(__name__)
_LOSSES_LISTED = 16
_GIVEN_UP_PER_TICK = 32_768


@dataclass(slots=True)
class Absence:
    name: str
    why: str
    seats: frozenset[object]  # another process that joins with one of these has taken its place
    units: dict[int, Unit] = field(default_factory=dict)
    until: float = math.inf


class Absences:
    def __init__(self, uptime: Uptime, wait_s: float) -> None:
        self.missed: dict[int, Unit] = {}  # by id: those that a store has left with, and that have not been freed
        self.on_silent: set[int] = set()  # those of them whose store fell silent, and so may only be paused or cut off
        self.awaited: dict[Unit, float] = {}  # and until when, the soonest first
        self.lost_units = self.vacancies = 0
        self._uptime = uptime
        self._wait_s = wait_s
        self._absent: dict[str, Absence] = {}  # by process
        self._news = asyncio.Event()
        self._lost: list[str] = []
        self._lost_nodes = 0

    def begin(self, process: str, absence: Absence) -> None:
        name, why = absence.name, absence.why
        _log.warning("node %r is absent, and reads wait rejoin_timeout=%g s for it: %s", name, self._wait_s, why)
        self._absent[process] = absence

    def miss(self, units: dict[int, Unit], silent: bool) -> None:
        self.missed.update(units)
        self.on_silent.update(units if silent else ())

    def start_clock(self, absence: Absence) -> None:
        absence.until = self._uptime.now() + self._wait_s

    def end(self, process: str, seats: frozenset[object]) -> Work[None]:
        """A store has joined, and what it brought has been taken. `seats` are those that it takes from others."""
        ended = [other for other, absence in self._absent.items() if other == process or absence.seats & seats]
        for other, absence in [(other, self._absent.pop(other)) for other in ended]:
            for some in slices(absence.units.values()):
                gone = (unit for unit in some if unit in self.awaited and unit.place is None)
                self._give_up([unit for unit in gone if not self.is_expected(unit)])
                self.on_silent.difference_update(unit.id for unit in some if not self.is_expected(unit))
                yield len(some)
            if other == process:
                _log.warning("node %r is back", absence.name)
            else:
                self.count_lost(absence)
        self.vacancies -= bool(self.vacancies and seats)
        self.announce()

    def is_expected(self, unit: Unit) -> bool:
        return any(unit.id in absence.units for absence in self._absent.values())

    def wait_for(self, unit: Unit) -> None:
        self.awaited.setdefault(unit, self._uptime.now() + self._wait_s)

    def forget(self, unit: Unit) -> None:
        self.missed.pop(unit.id, None)
        self.on_silent.discard(unit.id)
        if self.awaited.pop(unit, None) is not None:
            self.announce()

    async def arrived(self, units: Sequence[Unit]) -> None:
        """Return when none of them is awaited: its node is back, or it is lost."""
        while any(unit in self.awaited for unit in units):
            await self._news.wait()

    async def vacancy_filled(self) -> bool:
        """Whether a store has joined in the place of one that was stopped, as on Ray when room runs short."""
        vacancies = self.vacancies
        with anyio.move_on_after(self._wait_s):
            while self.vacancies >= vacancies > 0:
                await self._news.wait()
        return self.vacancies < vacancies

    def count_lost(self, absence: Absence) -> None:
        name, why = absence.name, absence.why
        only = len([unit for unit in absence.units.values() if unit.live and not unit.nodes])
        _log.warning("node %r is lost%s: %s", name, f", with the only copy of {only} units" if only else "", why)
        self._lost = [*self._lost[1 - _LOSSES_LISTED :], f"{name}: {why}"]
        self._lost_nodes += 1

    def tick(self) -> None:
        now, soonest = self._uptime.now(), itertools.islice(self.awaited, _GIVEN_UP_PER_TICK)
        if overdue := list(itertools.takewhile(lambda unit: self.awaited[unit] <= now, soonest)):
            self._give_up(overdue)
            self.announce()
        for process in [process for process, absence in self._absent.items() if absence.until <= now]:
            self.count_lost(self._absent.pop(process))

    def announce(self) -> None:
        news, self._news = self._news, asyncio.Event()
        news.set()

    def stats(self) -> dict[str, Any]:
        return {
            "absent_nodes": [absence.name for absence in self._absent.values()],
            "lost_nodes": self._lost_nodes,
            "last_lost": self._lost,
            "lost_units": self.lost_units,
            "awaited_units": len(self.awaited),
        }

    def _give_up(self, units: list[Unit]) -> None:
        for unit in units:
            del self.awaited[unit]
        self.lost_units += len(units)
