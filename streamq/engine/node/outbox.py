"""Sends a connection its plans, once their units are in reach, and keeps those units pinned until it lets go."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from streamq.engine.catalog.samples.plan import Read
from streamq.engine.catalog.samples.sample import NOWHERE, Tail, Unit
from streamq.errors import SampleLost, StreamqError, name_some
from streamq.protocol.messages import Message, Reply

if TYPE_CHECKING:
    from streamq.engine.cluster.grants import Reach
    from streamq.engine.node.node import Node

LOSS = "their only copy was on a node that was lost, a disk that damaged it, or the card of a producer that died"


@dataclass(slots=True)
class _Loan:
    pinned: list[Unit] = field(default_factory=list)
    tails: list[Tail] = field(default_factory=list)


@dataclass(slots=True)
class _Queued:
    item: Read | Message
    vendor: str | None = None
    waits: set[asyncio.Future[None]] = field(default_factory=set)
    error: StreamqError | None = None


Stage = Callable[[_Queued, Read], None]


class Outbox:
    """A read goes through the stages `_address`, `_mirror`, `_demote` and `_load`, any of which may have to wait."""

    def __init__(
        self,
        host: Node,
        send: Callable[[Message], None],
        on_failure: Callable[[int, StreamqError], None],
        reach: Reach | None,
        is_patient: Callable[[], bool],
    ) -> None:
        """A patient reader has a timeout of its own, so it is not failed for a producer that does not answer."""
        self._host = host
        self._inventory = host.inventory
        self._send = send
        self._on_failure = on_failure
        self._reach = reach
        self._is_patient = is_patient
        self.vendor: str | None = None  # whose cards' HBM the reader of the next plans can copy from
        self.reads: dict[int, _Loan] = {}
        self.queue: deque[_Queued] = deque()

    def deliver(self, read: Read) -> None:
        """Units that do not fit in the arena are left on disk, and the reader reads them from there."""
        self.reads[read.plan.id], reach = _Loan(), self._reach
        simple = not (self.queue or self._host.hbm.pools or read.plan.holders) and (reach is None or reach.attached)
        if simple and all(unit.offset != NOWHERE for unit in read.units):
            self._pin(read, read.units)
            self._send_plan(read)
            return
        self.queue.append(entry := _Queued(read, self.vendor))
        if reach is not None and reach.is_awaited(read.units):
            self._after(entry, read, lambda: reach.arrived(read.units), self._address)
        else:
            self._address(entry, read)
        self._drain()

    def send_in_turn(self, message: Message) -> None:
        self.queue.append(_Queued(message))
        self._drain()

    def release(self, id: int) -> None:
        if (loan := self.reads.pop(id, None)) is not None:
            self._host.hbm.give_back(loan.tails)
            self._inventory.unpin(loan.pinned)

    def close(self) -> None:
        self.queue.clear()
        for id in list(self.reads):
            self.release(id)

    def _address(self, entry: _Queued, read: Read) -> None:
        entry.error = _loss(read)
        if entry.error is None:
            if self._reach is not None:
                read, elsewhere = self._reach.address(read)
                self._pin(read, elsewhere)
            self._mirror(entry, read)

    def _mirror(self, entry: _Queued, read: Read) -> None:
        fetcher, plan = self._host.fetcher, read.plan
        if plan.readers > 1 and plan.holders and fetcher is not None and (self._reach is None or self._reach.attached):
            self._after(entry, read, lambda: fetcher.mirror(read), self._demote)
        else:
            self._demote(entry, read)

    def _demote(self, entry: _Queued, read: Read) -> None:
        """They are not pinned yet, so the first can spill to make room for the last."""
        hbm = self._host.hbm

        def wanted() -> bool:
            return self._is_patient() and read.plan.id in self.reads

        if not hbm.pools or all(hbm.can_serve(unit, entry.vendor) for unit in read.units):
            self._load(entry, read)
        else:
            self._after(entry, read, lambda: hbm.demote_patiently(read.units, wanted), self._load)

    def _load(self, entry: _Queued, read: Read) -> None:
        self._pin(read, read.units)
        entry.item, entry.waits = read, self._host.transfers.load(read.units, self._inventory.budget_bytes)
        for load in entry.waits:
            load.add_done_callback(self._progress)

    def _after(self, entry: _Queued, read: Read, work: Callable[[], Awaitable[Read | None]], then: Stage) -> None:
        async def run() -> None:
            entry.item = read
            try:
                done = await work() or read
            except StreamqError as error:
                entry.error = error
            entry.waits = set()
            if read.plan.id in self.reads and entry.error is None:
                then(entry, done)
            self._inventory.unhold(read.units)
            self._progress(None)

        entry.waits = {asyncio.get_running_loop().create_future()}
        self._inventory.hold(read.units)
        self._host.tasks.start_soon(run)

    def _pin(self, read: Read, units: list[Unit]) -> None:
        self.reads[read.plan.id].pinned += units
        self._inventory.pin(units)

    def _progress(self, _: object) -> None:
        self._drain()
        self._host.settle()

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
        self._inventory.locate(read)
        if self._host.hbm.pools:
            self.reads[read.plan.id].tails = self._host.hbm.lend(read.plan, read.units)
        self._send(read.plan)


def _loss(read: Read) -> SampleLost | None:
    if not (gone := {index for index, unit in enumerate(read.units) if unit.lost}):
        return None
    lost = [piece for piece in read.plan.pieces if piece.unit in gone]
    keys = list(dict.fromkeys(key for piece in lost for key in read.plan.keys[piece.at : piece.at + piece.count]))
    return SampleLost(f"{name_some(keys)} cannot be read: {LOSS}", keys)
