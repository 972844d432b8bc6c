"""A clock that stands still while this process is paused, so that no peer's time runs out through no fault of its."""

from __future__ import annotations

import math
import time

_GAP_S_MAX = 1.0  # a running engine reads the clock twenty times a second


class Uptime:
    def __init__(self) -> None:
        self.paused_s = 0.0
        self._gap_s_max = math.inf
        self._read_at = time.monotonic()

    def watch(self) -> None:
        """From now on it is read often, so a gap is a pause."""
        self._read_at, self._gap_s_max = time.monotonic(), _GAP_S_MAX

    def now(self) -> float:
        now = time.monotonic()
        if (gap_s := now - self._read_at) > self._gap_s_max:
            self.paused_s += gap_s - self._gap_s_max
        self._read_at = now
        return now - self.paused_s
