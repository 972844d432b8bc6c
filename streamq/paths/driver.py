"""What a path driver is given, and what it must do. Provisional: it may change between releases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch


class Route(NamedTuple):
    """A kind of move: from `tier`, to a buffer on `device`."""

    tier: str
    device: torch.device
    nbytes: int


class Offer(NamedTuple):
    """A driver's estimate for a route, in seconds, or None if it cannot serve it; and why, for people."""

    cost_s: float | None
    reason: str


class Source(NamedTuple):
    """A block to copy from. It stays in place until `move` returns, and must not be written."""

    tier: str
    memory: memoryview


class Target(NamedTuple):
    """A block to copy into."""

    device: torch.device
    memory: memoryview


Copy = tuple[Source, int, int, int]
"""A source, an offset in it, an offset in the target, and a length above zero. Copies come in target order."""


class PathDriver(Protocol):
    """Register a callable that returns one in the `streamq.paths` entry-point group; the entry's name is the path's."""

    def offer(self, route: Route) -> Offer:
        """Called for every batch, so it must be quick."""

    def move(self, copies: Sequence[Copy], target: Target) -> None:
        """Return when the bytes have landed. After raising, touch the target no more: another driver takes over.

        Several threads may call this at once, with different targets.
        """
