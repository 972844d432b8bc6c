"""Which units belong in a fast tier, and which should leave it. One policy serves DRAM and HBM. It does no I/O."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

HEAT_HALF_LIFE_S = 10.0
_HOT = 1.5  # more than one recent read


class Placeable(Protocol):
    nbytes: int
    was_read: bool


U = TypeVar("U", bound=Placeable)


class Heat(Generic[U]):
    """How often `get` has read each unit lately."""

    def __init__(self) -> None:
        self.of: dict[U, float] = {}
        self._cooled_at = 0.0

    def touch(self, units: Iterable[U]) -> None:
        for unit in units:
            self.of[unit] = self.of.get(unit, 0.0) + 1

    def cool(self, now: float) -> None:
        if now - self._cooled_at >= HEAT_HALF_LIFE_S:
            self.of = {unit: heat / 2 for unit, heat in self.of.items() if heat >= 1}
            self._cooled_at = now


class Placement(Generic[U]):
    """`upcoming` is always the units that tasks will read, the soonest first."""

    def __init__(self, budget_bytes: int, heat: Heat[U], size: Callable[[U], int] = attrgetter("nbytes")) -> None:
        self._heat = heat
        self._size = size
        self.resize(budget_bytes)

    def resize(self, budget_bytes: int) -> None:
        self.high_bytes = budget_bytes * 3 // 4
        self.low_bytes = budget_bytes // 2
        self.window_bytes = budget_bytes // 4

    def window(self, upcoming: Sequence[U]) -> Sequence[U]:
        """What is needed next, and so should be fetched and kept."""
        nbytes = 0
        for count, unit in enumerate(upcoming):
            nbytes += self._size(unit)
            if nbytes > self.window_bytes:
                return upcoming[:count]
        return upcoming

    def victims(self, resident: Collection[U], upcoming: Sequence[U], *, spare_window: bool) -> list[U]:
        """`resident` units, given oldest first, in the order that they should leave."""
        heat, window, known = self._heat.of, self.window(upcoming), set(upcoming)
        unknown = [unit for unit in resident if unit not in known]
        finished = [unit for unit in unknown if unit.was_read]
        distant = [unit for unit in reversed(unknown) if not unit.was_read]
        order = [*finished, *distant, *reversed(upcoming[len(window) :])]
        order.sort(key=lambda unit: max(heat.get(unit, 0.0), _HOT))
        if not spare_window:
            order += reversed(window)
        return [unit for unit in order if unit in resident]
