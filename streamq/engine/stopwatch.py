"""Adds up how long things wait. It is told the time."""

from __future__ import annotations

from collections.abc import Hashable


class Stopwatch:
    def __init__(self, *causes: str) -> None:
        self._totals_s = dict.fromkeys(causes, 0.0)
        self._running: dict[Hashable, tuple[str, float]] = {}

    def mark(self, who: Hashable, cause: str | None, now: float) -> None:
        """From now on `who` waits for `cause`, or with None does not wait."""
        if (running := self._running.pop(who, None)) is not None:
            self._totals_s[running[0]] += now - running[1]
        if cause is not None:
            self._running[who] = cause, now

    def read(self, now: float) -> dict[str, float]:
        """Seconds by cause, with the waits that are not over."""
        totals_s = self._totals_s.copy()
        for cause, since in self._running.values():
            totals_s[cause] += now - since
        return totals_s
