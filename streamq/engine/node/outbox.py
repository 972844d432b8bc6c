"""Sends a client its plans, in order, once their units are in its reach, and keeps those pinned until it lets go."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from streamq.engine.node.fetcher import Fetcher
from streamq.engine.node.tiers.copies import NOWHERE, Copy, Stripe
from streamq.engine.node.tiers.tiers import Tiers
from streamq.engine.pins import Pin
from streamq.errors import Replan, StreamqError
from streamq.protocol.messages import Message, Plan, Reply

LocalRead = tuple[Plan, list[Copy]]  # a plan, and the copies on this node that its first units are


@dataclass(slots=True)
class _Queued:
    id: int = 0  # of a plan
    item: LocalRead | Message | StreamqError | None = None  # None while it is being prepared
    loads: Collection[asyncio.Future[None]] = ()


class Outbox:
    def __init__(
        self,
        tiers: Tiers,
        fetcher: Fetcher | None,
        send: Callable[[Message], None],
        on_failure: Callable[[int, StreamqError], None],
        is_patient: Callable[[], bool],
    ) -> None:
        """A patient reader has a timeout of its own, so it is not failed for a producer that does not answer."""
        self._tiers = tiers
        self._inventory = tiers.inventory
        self._fetcher = fetcher
        self._send = send
        self._on_failure = on_failure
        self._is_patient = is_patient
        self.vendor: str | None = None  # whose cards' HBM the reader of the next plans can copy from
        self.reads: dict[int, list[Pin[Any]]] = {}  # by plan
        self.queue: deque[_Queued] = deque()

    def deliver(self, plan: Plan, copies: list[Copy], *pins: Pin[Any]) -> None:
        """`pins` are released with the plan. What does not fit in the arena is left on disk, and read from there."""
        self.reads[plan.id] = list(pins)
        direct = not self._needs_mirror(plan) and self._tiers.hbm.can_serve(copies, self.vendor)
        if direct and not self.queue and NOWHERE not in [copy.offset for copy in copies]:
            self.reads[plan.id].append(self._inventory.pins.take(copies))
            self._send_plan(plan, copies)
            return
        self.queue.append(entry := _Queued(plan.id))
        if direct:
            self._load(entry, plan, copies)
        else:
            self.reads[plan.id].append(self._inventory.holds.take(copies))
            self._tiers.tasks.start_soon(self._prepare, entry, (plan, copies), self.vendor)

    def deliver_later(self, id: int, find: Callable[[], Awaitable[LocalRead]], pin: Pin[Any]) -> None:
        """Keep a plan's place in the order, while the catalog waits to learn where its units are."""
        self.reads[id] = [pin]
        self.queue.append(entry := _Queued(id))
        self._tiers.tasks.start_soon(self._prepare, entry, find, self.vendor)

    def send_in_turn(self, message: Message) -> None:
        self.queue.append(_Queued(item=message))
        self._drain()

    def release(self, id: int) -> None:
        for pin in self.reads.pop(id, ()):
            pin.release()

    def close(self) -> None:
        self.queue.clear()
        for id in list(self.reads):
            self.release(id)

    def _needs_mirror(self, plan: Plan) -> bool:
        return plan.readers > 1 and bool(plan.holders) and self._fetcher is not None

    async def _prepare(
        self, entry: _Queued, read: LocalRead | Callable[[], Awaitable[LocalRead]], vendor: str | None
    ) -> None:
        """Bring here what several readers on this node want, and out of HBM what this reader cannot reach there."""
        hbm = self._tiers.hbm
        try:
            plan, copies = await read() if callable(read) else read
            if self._fetcher and self._needs_mirror(plan) and (mirrors := await self._fetcher.mirror(plan)):
                plan, copies = replace(plan, units=[], holders=[]), copies + mirrors
            if entry.id in self.reads and not hbm.can_serve(copies, vendor):
                # Held and not pinned, so that the first can spill to make room for the last.
                self.reads[entry.id].append(self._inventory.holds.take(copies))
                await hbm.demote_patiently(copies, lambda: self._is_patient() and entry.id in self.reads)
        except StreamqError as error:
            entry.item = error
            self._drain()
        else:
            self._load(entry, plan, copies)

    def _load(self, entry: _Queued, plan: Plan, copies: list[Copy]) -> None:
        entry.item = plan, copies
        if entry.id in self.reads:
            inventory, transfers = self._inventory, self._tiers.transfers
            # The ranks of a step read all of it between them, so that is loaded once for all.
            left = transfers.needs.by_block(copies) if plan.ranged and plan.step is None else ()
            try:
                _, needed = entry.item = transfers.needs.narrow(plan, copies, left)
            except Replan as error:
                entry.item = error
            else:
                self.reads[entry.id].append(inventory.pin([*copies, *needed]))
                inventory.heat.touch(x for x in needed if isinstance(x, Stripe) and x.whole in inventory.heat.of)
                entry.loads = transfers.load([x for x in needed if x not in left], inventory.budget_bytes)
        for load in entry.loads:
            load.add_done_callback(lambda _: self._drain())
        self._drain()

    def _drain(self) -> None:
        while self.queue and (item := self.queue[0].item) is not None and all(f.done() for f in self.queue[0].loads):
            id = self.queue.popleft().id
            if isinstance(item, Message):
                self._send(item)
            elif id not in self.reads:  # its reader gave up
                self._send(Reply(id))
            elif isinstance(item, StreamqError):
                self._fail(id, item)
            elif any(copy.lost for copy in item[1]):  # the catalog has been told, and may know of another copy
                self._fail(id, Replan("a unit on this node is damaged"))
            else:
                self._send_plan(*item)

    def _fail(self, id: int, error: StreamqError) -> None:
        self.release(id)
        self._on_failure(id, error)

    def _send_plan(self, plan: Plan, copies: list[Copy]) -> None:
        hbm, pieces, pools = self._tiers.hbm, plan.pieces, []
        if cut := {index: copy for index, copy in enumerate(copies) if copy.kept is not None}:
            row_in = self._inventory.row_in
            try:
                pieces = [replace(x, row=row_in(cut[x.unit], x.row, x.count)) if x.unit in cut else x for x in pieces]
            except Replan as error:
                self._fail(plan.id, error)
                return
        if hbm.pools:
            self.reads[plan.id].append(tails := hbm.pin_tails(copies))
            pools = [hbm.pools[name].offer for name in {tail.pool for tail in tails.items}]
        units = self._inventory.locate(copies) + plan.units
        self._send(replace(plan, pieces=pieces, units=units, pools=pools))
