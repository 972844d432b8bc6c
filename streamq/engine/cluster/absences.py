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
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import anyio

from streamq.deadlines import Uptime
from streamq.engine.catalog.unit import Unit

_log = logging.getLogger(__name__)
_LOSSES_LISTED = 16


class Absence(NamedTuple):
    name: str
    why: str
    seats: frozenset[object]  # another process that joins with one of these has taken its place
    units: dict[int, Unit]
    until: float


class Absences:
    def __init__(self, uptime: Uptime, wait_s: float) -> None:
        self.missed: dict[int, Unit] = {}  # by id: those that a store has left with, and that have not been freed
        self.awaited: dict[Unit, float] = {}  # and until when, the soonest first
        self.lost_units = self.vacancies = 0
        self._uptime = uptime
        self._wait_s = wait_s
        self._absent: dict[str, Absence] = {}  # by process
        self._news = asyncio.Event()
        self._lost: list[str] = []
        self._lost_nodes = 0

    def begin(self, process: str, name: str, why: str, seats: frozenset[object], units: dict[int, Unit]) -> None:
        _log.warning("node %r is absent, and reads wait rejoin_timeout=%g s for it: %s", name, self._wait_s, why)
        self._absent[process] = Absence(name, why, seats, units, self._uptime.now() + self._wait_s)
        self.missed.update(units)

    def end(self, process: str, seats: frozenset[object]) -> None:
        """A store has joined, and what it brought has been taken. `seats` are those that it takes from others."""
        self.vacancies -= bool(self.vacancies and seats)
        ended = [other for other, absence in self._absent.items() if other == process or absence.seats & seats]
        for other in ended:
            absence = self._absent.pop(other)
            gone = (unit for unit in absence.units.values() if unit in self.awaited and unit.place is None)
            self._give_up([unit for unit in gone if not self.is_expected(unit)])
            if other == process:
                _log.warning("node %r is back", absence.name)
            else:
                self._lose(absence)
        self.announce()

    def is_expected(self, unit: Unit) -> bool:
        return any(unit.id in absence.units for absence in self._absent.values())

    def wait_for(self, unit: Unit) -> None:
        self.awaited.setdefault(unit, self._uptime.now() + self._wait_s)

    def forget(self, unit: Unit) -> None:
        self.missed.pop(unit.id, None)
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

    def count_lost(self, name: str, why: str, units: Iterable[Unit]) -> None:
        only = sum(bool(unit.live) and not unit.nodes for unit in units)
        _log.warning("node %r is lost, with the only copy of %d units: %s", name, only, why)
        self._lost = [*self._lost[1 - _LOSSES_LISTED :], f"{name}: {why}"]
        self._lost_nodes += 1

    def tick(self) -> None:
        now = self._uptime.now()
        if overdue := list(itertools.takewhile(lambda unit: self.awaited[unit] <= now, self.awaited)):
            self._give_up(overdue)
            self.announce()
        for process in [process for process, absence in self._absent.items() if absence.until <= now]:
            self._lose(self._absent.pop(process))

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

    def _lose(self, absence: Absence) -> None:
        self.count_lost(absence.name, absence.why, absence.units.values())

    def _give_up(self, units: list[Unit]) -> None:
        for unit in units:
            del self.awaited[unit]
        self.lost_units += len(units)
