"""Which streams a tick visits. Those in use come first, and the others a few at a time, so idle ones cost nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import chain, islice, takewhile

_TOUCHED_PER_TICK = 256
_IDLE_PER_TICK = 16


class Rota:
    def __init__(self) -> None:
        self.touched: dict[str, None] = {}  # since their last visit, the earliest first
        self.ticks = 0
        self._visited: dict[str, int] = {}  # and at which tick, the latest last
        self._round: list[str] = []  # that the present round of all streams has yet to reach

    def due(self, streams: Collection[str]) -> list[str]:
        self.ticks += 1
        self._round = self._round or list(streams)[::-1]
        idle = [self._round.pop() for _ in range(min(_IDLE_PER_TICK, len(self._round)))]
        names = dict.fromkeys([*islice(self.touched, _TOUCHED_PER_TICK), *idle])
        for name in names:
            self.forget(name)
        self._visited.update(dict.fromkeys(due := [name for name in names if name in streams], self.ticks))
        return due

    def since(self, tick: int) -> Iterator[str]:
        """Those that may have changed after that tick."""
        return chain(self.touched, takewhile(lambda name: self._visited[name] > tick, reversed(self._visited)))

    def forget(self, name: str) -> None:
        self.touched.pop(name, None)
        self._visited.pop(name, None)
