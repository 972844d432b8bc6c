"""Sends a connection its plans, once their units are in reach, and keeps those units pinned until it lets go."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable

from streamq.engine.core import Engine
from streamq.engine.planning import Read
from streamq.engine.records import NOWHERE, Unit
from streamq.protocol import Message, Reply


class Outbox:
    def __init__(
        self, engine: Engine, send: Callable[[Message], None], on_loss: Callable[[int, list[str]], None]
    ) -> None:
        self._engine = engine
        self._store = engine.store
        self._send = send
        self._on_loss = on_loss
        self.reads: dict[int, list[Unit]] = {}
        self.queue: deque[tuple[Read | Message, set[asyncio.Future[None]]]] = deque()

    def deliver(self, read: Read) -> None:
        """Units that do not fit in the arena are left on disk, and the reader reads them from there."""
        self.reads[read.plan.id] = read.units
        self._store.pin(read.units)
        if not self.queue and all(unit.offset != NOWHERE for unit in read.units):
            self._send_plan(read)
            return
        loads = self._engine.transfers.load(read.units, self._store.budget_bytes)
        self.queue.append((read, loads))
        for load in loads:
            load.add_done_callback(self._loaded)
        self._drain()

    def send_in_turn(self, message: Message) -> None:
        self.queue.append((message, set()))
        self._drain()

    def release(self, id: int) -> None:
        self._store.unpin(self.reads.pop(id, ()))

    def close(self) -> None:
        self.queue.clear()
        for id in list(self.reads):
            self.release(id)

    def _loaded(self, _: object) -> None:
        self._drain()
        self._engine.settle()

    def _drain(self) -> None:
        while self.queue and all(load.done() for load in self.queue[0][1]):
            item, _ = self.queue.popleft()
            if isinstance(item, Message):
                self._send(item)
            elif item.plan.id not in self.reads:  # its reader gave up
                self._send(Reply(item.plan.id))
            elif lost := _lost_keys(item):
                self.release(item.plan.id)
                self._on_loss(item.plan.id, lost)
            else:
                self._send_plan(item)

    def _send_plan(self, read: Read) -> None:
        self._store.locate(read)
        self._send(read.plan)


def _lost_keys(read: Read) -> list[str]:
    lost = [piece for piece in read.plan.pieces if read.units[piece.unit].lost]
    return list(dict.fromkeys(key for piece in lost for key in read.plan.keys[piece.at : piece.at + piece.count]))
