"""What a node's tiers need to know of the samples: from the catalog on its own node, else from a store's holdings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from streamq.engine.catalog.effects import Effect
from streamq.engine.catalog.samples.sample import Unit
from streamq.protocol.messages import Reserve


class Demand(Protocol):
    effects: list[Effect]
    frayed: set[Unit]
    uses: int  # how often samples have been read or cleared, on any node

    def known(self, request: Reserve) -> int:
        """How many of a write's keys exist. Raises if they cannot be written."""

    def holders(self) -> str:
        """Who holds the samples, for a message."""

    def deadlock(self, completions_blocked: bool) -> str | None:
        """A consumer that can never get its batch while this node stays full, if nobody else can free space."""

    def progress(self) -> object:
        """Changes whenever there may be something new to prefetch."""

    def upcoming(self, nbytes: int, *, open_only: bool, where: Callable[[Unit], bool] | None = None) -> list[Unit]:
        """About `nbytes` of this node's units that tasks will read, the soonest first."""

    def take_frayed(self) -> set[Unit]:
        """The units that have lost rows since the last call."""
