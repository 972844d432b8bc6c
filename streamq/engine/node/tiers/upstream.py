"""The catalog, as a node sees it: in the same process, or over a store's connection. Units go by their ids."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from streamq.protocol.messages import Reserve
from streamq.units.place import Place


class Upstream(Protocol):
    uses: int  # how often samples have been read or cleared, on any node

    def known(self, request: Reserve) -> int:
        """How many of a write's keys exist. Raises if they cannot be written."""

    def holders(self) -> str:
        """Who holds the samples, for a message."""

    def deadlock(self, completions_blocked: bool) -> str | None:
        """A consumer that can never get its batch while this node stays full, if nobody else can free space."""

    def progress(self) -> object:
        """Changes whenever there may be something new to prefetch."""

    def upcoming(self, *, open_only: bool) -> Iterable[int]:
        """The units that tasks will read, the soonest first. `open_only` leaves out tasks with no consumer."""

    def lost(self, id: int) -> None:
        """This node's copy is damaged, or went with its producer's card."""

    def moved(self, id: int, place: Place) -> None:
        """The copy in this node's data directory has been written again elsewhere."""

    async def synced(self) -> None:
        """Return when the journal has everything that has happened so far."""
