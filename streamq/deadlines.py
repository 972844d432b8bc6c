"""The three ways in which streamq limits a wait.

- A coroutine that waits for one thing uses anyio's `move_on_after` or `fail_after`.
- Several waits that share one limit take what is left of a `Deadline`. `retry` is that for a blocking call.
- A peer's silence is timed on an `Uptime`, because a pause of this process is no fault of the peer's.
"""

import math
import time
from collections.abc import Callable
from typing import TypeVar

PREDECESSOR_S = 2.0  # an engine that was just killed needs a moment to let go of its address and its directories
T = TypeVar("T")


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds

    @property
    def left_s(self) -> float:
        """0 once it has passed."""
        return max(self._at - time.monotonic(), 0.0)


def retry(call: Callable[[], T], seconds: float, is_passing: Callable[[Exception], bool], pause_s: float = 0.02) -> T:
    """Blocking. Raises the first error that is not passing, or the last one once the time is up."""
    deadline = Deadline(seconds)
    while True:
        try:
            return call()
        except Exception as error:
            if not (is_passing(error) and deadline.left_s):
                raise
        time.sleep(pause_s)


class Uptime:
    """A clock that is read often. Of a longer gap between readings it counts `gap_s_max`, and the rest is a pause."""

    def __init__(self, gap_s_max: float = math.inf) -> None:
        self.gap_s_max = gap_s_max
        self.paused_s = self._read_at = 0.0

    def lap(self, now: float) -> float:
        """The time that counts since the last reading, for a caller that is told the time."""
        gap_s, self._read_at = now - self._read_at, now
        self.paused_s += max(gap_s - self.gap_s_max, 0.0)
        return min(gap_s, self.gap_s_max)

    def now(self) -> float:
        self.lap(now := time.monotonic())
        return now - self.paused_s
