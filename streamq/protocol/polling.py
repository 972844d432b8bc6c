"""Keeps an event loop awake for a moment, when the other process is likely to speak at once.

A core that has slept wakes late and with cold caches, which can double the cost of a short call.
"""

from __future__ import annotations

import asyncio
from time import perf_counter

_PATIENCE_S = 0.001
_CREDIT_MAX = 8
_MISS_COST = 2
_RETRY_EVERY = 64


class Poller:
    """It polls only while that pays. Where messages come late, or the peer needs this very core, it seldom tries."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._until = 0.0  # while a message is expected
        self._polling = False
        self._credit = 1
        self.idle_s = 0.0  # about how much processor time has gone on polling

    def expect(self) -> None:
        if self._credit <= 0:
            self._credit = self._credit - 1 if self._credit > -_RETRY_EVERY else 1
            return
        self._until = perf_counter() + _PATIENCE_S
        if not self._polling:
            self._polling = True
            self._loop.call_soon(self._poll)

    def heard(self) -> None:
        if self._until:
            self.idle_s += min(perf_counter() - self._until, 0) + _PATIENCE_S
            self._until, self._credit = 0.0, self._credit + (self._credit < _CREDIT_MAX)

    def _poll(self) -> None:
        if perf_counter() < self._until:
            self._loop.call_soon(self._poll)
            return
        if self._until:
            self._credit, self.idle_s = self._credit - _MISS_COST, self.idle_s + _PATIENCE_S
        self._until, self._polling = 0.0, False
