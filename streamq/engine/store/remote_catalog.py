"""The catalog, as a store's node sees it: by what it has lately said, and by messages."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any

import msgspec

from streamq.engine.store.uplink import Uplink
from streamq.errors import EngineUnavailable
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.units.place import Place


class RemoteCatalog:
    def __init__(self, link: Uplink) -> None:
        self.link = link
        self.joined = asyncio.Event()
        self.hints = m.Hints([], [])
        self.uses = 0
        self._counsel = m.Counsel([], "the catalog has not yet said who holds the samples", None, False, 0)
        self._known: dict[int, tuple[p.Reserve, int | p.Failure]] = {}

    def disconnect(self) -> None:
        self.joined.clear()
        self.link.close()
        self._counsel.deadlock = None

    async def ask_for_room(self, full: m.Full) -> bool:
        """The catalog says which writes complete samples. Returns whether it has moved units to another node."""
        self._counsel = counsel = msgspec.convert(await self._ask(full), m.Counsel)
        self._known = {id(write): (write, known) for write, known in zip(full.waiting, counsel.known, strict=True)}
        self.uses = counsel.uses
        return counsel.moved

    @property
    def strain(self) -> str | None:
        return self.hints.strain

    def known(self, request: p.Reserve) -> int:
        _, known = self._known.get(id(request), (request, 0))
        if isinstance(known, p.Failure):
            raise known.error()
        return known

    def holders(self) -> str:
        return self._counsel.holders

    def deadlock(self, completions_blocked: bool) -> str | None:
        return None if self._counsel.moved else self._counsel.deadlock

    def progress(self) -> object:
        return self.hints

    def upcoming(self, *, open_only: bool) -> Iterable[tuple[int, int, int]]:
        return self.hints.wanted if open_only else self.hints.upcoming

    def lost(self, id: int, rows: list[int] | None = None) -> None:
        self.link.send(m.Damaged(id, rows))

    def moved(self, id: int, place: Place) -> None:
        self.link.send(m.Moved(id, place))

    async def synced(self) -> None:
        await self._ask(m.Sync(0))

    async def _ask(self, question: p.Call) -> Any:
        """On as many connections as it takes."""
        while True:
            await self.joined.wait()
            link = self.link
            try:
                return await link.calls.ask(question)
            except EngineUnavailable:
                if link.is_open:
                    raise
                await asyncio.sleep(0)
