"""Times the writes that wait for room: when their writers should be told, and when waiting has become hopeless.

Backpressure may hold a write for any time, as long as the samples are being used. So the clock that ends a wait runs
only while writes wait, and starts again whenever something is read, cleared or freed. It is told the time.
"""

from __future__ import annotations

from collections.abc import Collection

from streamq.deadlines import Uptime

Ticket = tuple[int, int]  # a peer, and its request

_STILL_S = 1.0  # after this long with no sign of life, a full store is worth a warning
_LONG_WAIT_S = 30.0  # and so is a wait this long in a store that is in use
_WARN_EVERY_S = 300.0
_TICK_S_MAX = 1.0  # a longer gap is this process's own pause, in which nobody could have read


class Patience:
    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._grace_s = min(_STILL_S, timeout_s / 2)
        self._uptime = Uptime(_TICK_S_MAX)
        self._still_s = 0.0
        self._since: dict[Ticket, float] = {}
        self._warned_at: dict[int, float] = {}
        self._now = 0.0
        self._uses = self._held_bytes = 0

    @property
    def is_still(self) -> bool:
        return self._still_s >= self._grace_s

    def tick(self, now: float, waiting: Collection[Ticket], uses: int, held_bytes: int) -> None:
        """`uses` counts reads and clears. `held_bytes` falls when something is freed."""
        elapsed_s = self._uptime.lap(now)
        if uses != self._uses or held_bytes < self._held_bytes:
            self._still_s = 0.0
        elif waiting:
            self._still_s += elapsed_s
        self._now, self._uses, self._held_bytes = now, uses, held_bytes
        self._since = {ticket: self._since.get(ticket, now) for ticket in waiting}

    def granted(self, ticket: Ticket) -> None:
        """A waiting write has got room. That is progress, which `tick` would miss as the room is in use again."""
        if ticket in self._since:
            self._still_s = 0.0

    def worrying(self) -> set[int]:
        """The peers whose waits are worth a warning."""
        return {peer for peer, _ in self._waited(self._grace_s if self.is_still else _LONG_WAIT_S)}

    def hopeless(self) -> list[Ticket]:
        """A write that has only just come gets a moment, in which a store hears of reads on other nodes."""
        return self._waited(self._grace_s) if self._still_s >= self.timeout_s else []

    def take_turn_to_warn(self, peer: int) -> bool:
        """One warning speaks for all of a peer's writes, and for some minutes."""
        self._warned_at = {other: at for other, at in self._warned_at.items() if self._now - at < _WARN_EVERY_S}
        if peer in self._warned_at:
            return False
        self._warned_at[peer] = self._now
        return True

    def _waited(self, seconds: float) -> list[Ticket]:
        return [ticket for ticket, since in self._since.items() if self._now - since >= seconds]
