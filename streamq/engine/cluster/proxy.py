"""A store's node, as the catalog controls it: each call is a message."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.protocol.calls import Calls
from streamq.units.place import Place


class StoreProxy:
    def __init__(self, send: Callable[[p.Message], None], join: m.Join, changed: Callable[[], None]) -> None:
        """After `changed`, its owner must soon call `flush`."""
        self._send = send
        self._changed = changed
        self.report = join.report
        self.calls = Calls(self.send)
        self._forgotten: list[int] = []
        self._hints: m.Hints | None = None

    def send(self, message: p.Message) -> None:
        self.flush()  # a unit may be forgotten and then fetched again
        self._send(message)

    def flush(self) -> None:
        if self._forgotten:
            forgotten, self._forgotten = self._forgotten, []
            self._send(m.Forget(forgotten))

    def hint(self, hints: m.Hints) -> None:
        if hints != self._hints:
            self._hints = hints
            self.send(hints)

    @property
    def room_bytes(self) -> int:
        return self.report.room_bytes

    @property
    def budget_bytes(self) -> int:
        return int(self.report.stats["memory"]["budget_bytes"])

    def stats(self) -> dict[str, Any]:
        return self.report.stats

    def forget(self, ids: Iterable[int]) -> None:
        if not self._forgotten:
            self._changed()
        self._forgotten += ids

    def thin(self, units: list[m.Thinned]) -> None:
        self.send(m.Thin(units))

    def deliver(self, inbox: bytes, plan: p.Plan) -> None:
        self.send(m.Deliver(inbox, plan))

    async def save(self, ids: list[int]) -> list[Place | None]:
        return msgspec.convert(await self.calls.ask(m.Save(0, ids)), list[Place | None])

    async def fetch(self, holder: p.Holder, units: list[m.UnitHead], patience_s: float) -> None:
        self.report.room_bytes -= sum(unit.nbytes for unit in units)  # or a burst would all go to the same node
        await self.calls.ask(m.Fetch(0, holder, units, patience_s))

    async def probe(self) -> None:
        await self.calls.ask(m.Probe(0))
