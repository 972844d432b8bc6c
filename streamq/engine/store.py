"""Keeps units' bytes, and keeps them in place while someone reads them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from streamq.engine.records import Unit
from streamq.protocol import InArena, Location
from streamq.tiers.dram import Arena


class Store:
    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.budget_bytes = arena.space.budget_bytes
        self.allocate = arena.allocate
        self.free = arena.space.free

    @property
    def used_bytes(self) -> int:
        return self.arena.space.used_bytes

    def drop(self, unit: Unit) -> None:
        if not unit.pins:
            self.free(unit.offset, unit.nbytes)

    def pin(self, units: Iterable[Unit]) -> list[Location]:
        for unit in units:
            unit.pins += 1
        return [InArena(unit.offset, unit.nbytes) for unit in units]

    def unpin(self, units: Iterable[Unit]) -> None:
        for unit in units:
            unit.pins -= 1
            if not unit.live:
                self.drop(unit)

    def stats(self) -> dict[str, Any]:
        return {
            "budget_bytes": self.budget_bytes,
            "used_bytes": self.used_bytes,
            "resident_bytes": self.arena.space.resident_bytes,
            "huge_pages": self.arena.huge_pages,
        }
