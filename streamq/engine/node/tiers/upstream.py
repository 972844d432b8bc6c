"""The catalog, as a node sees it: in the same process, or over a store's connection. Units go by their ids."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from streamq.protocol.messages import Reserve
from streamq.units.place import Place


class Upstream(Protocol):
    uses: int  # how often samples have been read or cleared, on any node

    @property
    def strain(self) -> str | None:
        """Why the catalog takes no new keys, if its own memory is full."""

    def known(self, request: Reserve) -> int:
        """How many of a write's keys exist. Raises if they cannot be written."""

    def holders(self) -> str:
        """Who holds the samples, for a message."""

    def deadlock(self, completions_blocked: bool) -> str | None:
        """A consumer that can never get its batch while this node stays full, if nobody else can free space."""

    def progress(self) -> object:
        """Changes whenever there may be something new to prefetch."""

    def upcoming(self, *, open_only: bool) -> Iterable[tuple[int, int, int]]:
        """What tasks will read, the soonest first: a unit, a row and a count. `open_only` is tasks with consumers."""

    def lost(self, id: int, rows: list[int] | None = None) -> None:
        """This node's copy is damaged, in those `rows` or in all, or went with its producer's card."""

    def moved(self, id: int, place: Place) -> None:
        """The copy in this node's data directory has been written again elsewhere."""

    async def synced(self) -> None:
        """Return when the journal has everything that has happened so far."""
