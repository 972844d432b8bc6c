"""Sends a connection its plans, once their units are in reach, and keeps those units pinned until it lets go."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from streamq.engine.core import Engine
from streamq.engine.planning import Read
from streamq.engine.records import NOWHERE, Tail, Unit
from streamq.errors import SampleLost, StreamqError, name_some
from streamq.protocol import Message, Reply


@dataclass(slots=True)
class _Loan:
    pinned: list[Unit] = field(default_factory=list)
    tails: list[Tail] = field(default_factory=list)


@dataclass(slots=True)
class _Queued:
    item: Read | Message
    waits: set[asyncio.Future[None]] = field(default_factory=set)
    error: StreamqError | None = None


class Outbox:
    def __init__(
        self, engine: Engine, send: Callable[[Message], None], on_failure: Callable[[int, StreamqError], None]
    ) -> None:
        self._engine = engine
        self._store = engine.store
        self._send = send
        self._on_failure = on_failure
        self.vendor: str | None = None  # whose cards' HBM the reader of the next plans can copy from
        self.reads: dict[int, _Loan] = {}
        self.queue: deque[_Queued] = deque()

    def deliver(self, read: Read) -> None:
        """Units that do not fit in the arena are left on disk, and the reader reads them from there."""
        self.reads[read.plan.id] = _Loan()
        engine = self._engine
        reachable = not engine.hbm.pools or all(engine.hbm.can_serve(unit, self.vendor) for unit in read.units)
        if reachable and not self.queue and all(unit.offset != NOWHERE for unit in read.units):
            self._pin(read)
            self._send_plan(read)
            return
        self.queue.append(entry := _Queued(read))
        if reachable:
            self._load(entry, read)
        else:
            entry.waits = {asyncio.get_running_loop().create_future()}
            self._store.hold(read.units)
            engine.tasks.start_soon(self._demote, entry, read)
        self._drain()

    def send_in_turn(self, message: Message) -> None:
        self.queue.append(_Queued(message))
        self._drain()

    def release(self, id: int) -> None:
        if (loan := self.reads.pop(id, None)) is not None:
            self._engine.hbm.give_back(loan.tails)
            self._store.unpin(loan.pinned)

    def close(self) -> None:
        self.queue.clear()
        for id in list(self.reads):
            self.release(id)

    def _pin(self, read: Read) -> None:
        self.reads[read.plan.id].pinned = read.units
        self._store.pin(read.units)

    def _load(self, entry: _Queued, read: Read) -> None:
        self._pin(read)
        entry.waits = self._engine.transfers.load(read.units, self._store.budget_bytes)
        for load in entry.waits:
            load.add_done_callback(self._progress)

    async def _demote(self, entry: _Queued, read: Read) -> None:
        """They are not pinned yet, so the first can spill to make room for the last."""
        try:
            await self._engine.hbm.demote(read.units)
        except StreamqError as error:
            entry.error = error
        entry.waits = set()
        if read.plan.id in self.reads and entry.error is None:
            self._load(entry, read)
        self._store.unhold(read.units)
        self._progress(None)

    def _progress(self, _: object) -> None:
        self._drain()
        self._engine.settle()

    def _drain(self) -> None:
        while self.queue and all(wait.done() for wait in self.queue[0].waits):
            entry = self.queue.popleft()
            if isinstance(item := entry.item, Message):
                self._send(item)
            elif item.plan.id not in self.reads:  # its reader gave up
                self._send(Reply(item.plan.id))
            elif error := entry.error or _loss(item):
                self.release(item.plan.id)
                self._on_failure(item.plan.id, error)
            else:
                self._send_plan(item)

    def _send_plan(self, read: Read) -> None:
        self._store.locate(read)
        if self._engine.hbm.pools:
            self.reads[read.plan.id].tails = self._engine.hbm.lend(read.plan, read.units)
        self._send(read.plan)


LOSS = "their only copy was on a disk that damaged it, or on the card of a producer that died"


def _loss(read: Read) -> SampleLost | None:
    lost = [piece for piece in read.plan.pieces if read.units[piece.unit].lost]
    keys = list(dict.fromkeys(key for piece in lost for key in read.plan.keys[piece.at : piece.at + piece.count]))
    return SampleLost(f"{name_some(keys)} cannot be read: {LOSS}", keys) if keys else None
