"""A consumer's own connection and thread. Batches land here while the user's thread is busy, or its loop is blocked."""

from __future__ import annotations

import contextlib
import itertools
import os
import select
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import Any, Literal

import msgspec

from streamq.client.batch.contents import Contents
from streamq.client.batch.padding_options import Layout
from streamq.client.connection.link import TICK_S, Disconnected, Endpoint, Hold, Link, forked_error, reconnect
from streamq.client.read.from_disk import Unreadable
from streamq.client.read.land import TRIES_PER_READ, HbmOutOfReach, Reader
from streamq.client.read.slots import Claim, Slot
from streamq.errors import EngineUnavailable, LeaseExpired, Replan, StreamqError
from streamq.net.bulk import Unreachable
from streamq.protocol import messages as p

_CLOSING_PATIENCE_S = 2.0


def promise() -> Future[Any]:
    """A future that its waiter cannot cancel under the thread that will complete it."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Lease:
    """A plan that has landed, or the `error` that the user gets in its place."""

    def __init__(self, prefetcher: Prefetcher, id: int, slot: Slot | None = None) -> None:
        self.id = id
        self.slot = slot
        self.began = time.monotonic()
        self.step: int | None = None
        self.contents: Contents | None = None
        self.error: Exception | None = None
        self.alarm: int | None = None  # the number of the loss that `error` tells of
        self.taken = False
        self.outcome: str | None = None
        self.prefetcher = prefetcher
        self._confirmation: Future[Any] | None = None

    def settle(self, outcome: Literal["ack", "retry"], *also: p.Message) -> Future[Any]:
        """Repeating an outcome is harmless. `also` are sent in the same write."""
        if self.prefetcher.forked:
            raise forked_error()
        if self.outcome == outcome and self._confirmation is not None:
            return self._confirmation
        if self.outcome is not None:
            was = "acknowledged" if self.outcome == "ack" else "given back"
            raise LeaseExpired(f"this batch was already {was}, so it is too late to {outcome} it")
        self.outcome = outcome
        self.prefetcher.held.pop(self.id, None)
        if outcome == "retry" and self.taken and self.step is not None:
            self.prefetcher.next_step = min(self.prefetcher.next_step, self.step)
        if self.slot is not None:
            if self.taken:
                self.slot.fence()
            self.prefetcher.free_slots.append(self.slot)
        self._confirmation = self.prefetcher.call(p.Settle(0, self.id, outcome), *also)
        return self._confirmation

    def reject(self, keys: list[str]) -> Future[Any]:
        if self.prefetcher.forked:
            raise forked_error()
        if self.outcome is not None:
            raise LeaseExpired("this batch was already acknowledged or given back: reject its groups before that")
        return self.prefetcher.call(p.Reject(0, self.id, keys))


class Prefetcher:
    """It takes no locks, so that it can be closed from a finalizer: what two threads share are deques and dicts."""

    def __init__(
        self,
        endpoint: Endpoint,
        reader: Reader,
        request: p.Consume,
        claim: Claim | None,
        copy: bool,
        inherited: list[Lease] | None,
        layouts: dict[str, Layout],
        before: Prefetcher | None,
    ) -> None:
        """`inherited` is None at first; after an engine's restart, it is the leases that the user still holds."""
        self.inbox: deque[Lease | p.End] = deque()
        self.held: dict[int, Lease] = {}  # by the user
        occupied = [lease.slot for lease in inherited or ()]
        self.free_slots = deque(slot for slot in (claim.slots if claim else ()) if slot not in occupied)
        self.inherited = inherited
        self.next_step: int = before.next_step if before else 0  # of a rank: the first that its user has not had
        self.alarm: int = before.alarm if before else 0  # and the last loss that it has raised
        self.revocations = 0  # each has ended any wait, as the engine sees it
        self.may_resume = False
        self.runs_ahead: bool = before is not None and before.runs_ahead  # as a loader's worker does
        self.failure: Exception | None = None
        self.closing = False
        self.opened = promise()
        self.arrival = promise()  # its waiter replaces it before looking in the inbox
        self.closed = promise()
        self._endpoint = endpoint
        self._reader = reader
        self.catalog: str = before.catalog if before else ""  # that it last consumed from
        steps = [lease.step for lease in inherited or ()]
        resumed = None if inherited is None else p.Resumed(steps, self.next_step, self.catalog, self.alarm)
        self._request = msgspec.structs.replace(request, resumed=resumed)
        self._claim = claim
        self._copy = copy
        self._layouts = layouts
        self._detour: str | None = None
        self._misses = 0
        self._bye = p.Bye(0)
        self._pid = os.getpid()
        self._link: Link | None = None
        self._ids = itertools.count(1)
        self._pending: dict[int, Future[Any]] = {}
        self._farewell: Future[Any] | None = None
        threading.Thread(target=self._run, name="streamq-prefetcher", daemon=True).start()

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a child process, with no thread behind it."""
        return os.getpid() != self._pid

    def adopt(self) -> None:
        """Once open, take over the inherited leases, which the engine numbers from 1. Only a rank's are in force."""
        for id, lease in enumerate(self.inherited or (), 1):
            outcome, lease.outcome, lease.id, lease.prefetcher = lease.outcome, None, id, self
            self.held[id] = lease
            if outcome is not None:
                lease.settle("ack" if outcome == "ack" and lease.step is not None else "retry")
        self.inherited = []
        if self._link is not None:
            self.catalog = self._link.welcome.catalog

    def send(self, *messages: p.Message) -> None:
        if self._link is not None and not self.closing:
            self._link.send(*messages)

    def call(self, request: p.Call, *also: p.Message) -> Future[Any]:
        request.id = next(self._ids)
        self._pending[request.id] = future = promise()
        if self._link is not None:
            self._link.send(request, *also)
        if self.failure is not None:
            self._fail_pending()
        return future

    def close(self, clean: bool = False) -> None:
        """Give back whatever is held. `closed` completes once the engine has it and the slots are left alone."""
        if self.closing:
            return
        self._bye = p.Bye(0, clean)
        self.closing = True
        for lease in list(self.held.values()):
            lease.outcome = "retry"
            if lease.slot is not None:
                lease.slot.fence()
        self.held.clear()
        if (claim := self._claim) is not None:
            claim.ending = True
        if self._link is not None:
            self._farewell = self.call(self._bye)

    def _run(self) -> None:
        try:
            if self._claim is not None and self._claim.predecessor is not None:
                self._claim.predecessor.result()
            link = Link(self._endpoint) if self.inherited is None else reconnect(self._endpoint, lambda: self.closing)
            with contextlib.closing(link):
                self._serve(link)
            self.failure = EngineUnavailable("this consumer is closed")
        except Exception as error:  # noqa: BLE001 - it is raised in the user's thread
            self.may_resume = isinstance(error, Disconnected) and link.welcome.may_restart
            self.failure = error
        self._fail_pending()
        if not self.opened.done():
            self.opened.set_exception(self.failure)
        self.inbox.clear()
        self._wake()
        if self._claim is not None:
            self._claim.ended.set_result(None)
        self.closed.set_result(None)
        for slot in self._claim.slots if self._claim else ():  # a slot's memory must outlive the kernels that read it
            slot.await_fence()
        if self._claim is not None:
            self._claim.slots = []
        self.free_slots.clear()

    def _serve(self, link: Link) -> None:
        self._request.id = next(self._ids)
        self._pending[self._request.id] = self.opened
        link.send(self._request)
        self._link, self.catalog = link, self.catalog or link.welcome.catalog
        poller = select.poll()
        poller.register(link.socket, select.POLLIN)
        patience_s = _CLOSING_PATIENCE_S
        try:
            while patience_s > 0 and not (self._farewell and self._farewell.done()):
                if self.closing and self._farewell is None:
                    self._farewell = self.call(self._bye)
                if poller.poll(1000 * TICK_S):
                    for notice in link.receive():
                        self._handle(link, notice)
                else:
                    link.tick()
                    patience_s -= TICK_S * self.closing
        finally:
            link.send(p.Bye(0))  # views may keep the link open, but not its leases

    def _handle(self, link: Link, notice: p.Notice) -> None:
        if isinstance(notice, p.Plan):
            if self.closing:
                link.send(p.Release(notice.id))
                return
            # A first plan comes ahead of the answer, and the user's `timeout` must run while a node or a card is slow.
            if (notice.holders or notice.pools) and self._request.id in self._pending:
                self._pending.pop(self._request.id).set_result(None)
            self._land(link, notice)
        elif isinstance(notice, p.Reply | p.Failure):
            if (future := self._pending.pop(notice.id, None)) is None:
                return
            if isinstance(notice, p.Reply):
                future.set_result(notice.value)
            else:
                future.set_exception(notice.error())
        elif isinstance(notice, p.Lost | p.Undeliverable):
            lease = Lease(self, notice.lease)
            lease.error, lease.alarm = notice.failure.error(), notice.alarm if isinstance(notice, p.Lost) else None
            if isinstance(lease.error, Replan):
                self._again(lease)
            else:
                self._arrive(lease)
        elif isinstance(notice, p.End):
            self._arrive(notice)
        elif isinstance(notice, p.Revoke):
            self._revoke(notice.lease)

    def _land(self, link: Link, plan: p.Plan) -> None:
        lease, reader = Lease(self, plan.id, self._slot()), self._reader
        hold, lease.step = Hold(link, p.Release(plan.id)), plan.step
        try:
            lease.contents = reader.land(hold, plan, lease.slot, self._copy, self._layouts)
        except (StreamqError, MemoryError, OSError, RuntimeError) as error:
            hold.end()
            lease.error = error
        if lease.contents is not None and self._detour is not None:
            lease.contents.note(self._detour)
        if isinstance(lease.error, HbmOutOfReach):
            self._detour = f"units in HBM are demoted first, as {lease.error}"
            if not self.closing:
                link.send(p.HostOnly())
                lease.settle("retry")
        elif isinstance(lease.error, Unreadable):
            self.call(p.Suspect(0, lease.error.location)).add_done_callback(lambda answer: self._judged(lease, answer))
        elif isinstance(lease.error, Unreachable):
            self.call(p.Unreachable(0, lease.error.node)).add_done_callback(lambda alive: self._rerouted(lease, alive))
        else:
            self._misses = 0
            self._arrive(lease)

    def _slot(self) -> Slot | None:
        if self._claim is None:
            return None
        return self.free_slots.popleft() if self.free_slots else self._claim.grow()

    def _judged(self, lease: Lease, readable: Future[Any]) -> None:
        """If the unit is damaged, the engine plans the batch again without it."""
        if readable.exception() or readable.result():
            self._arrive(lease)
        else:
            self._again(lease)

    def _rerouted(self, lease: Lease, alive: Future[Any]) -> None:
        """A lost node's units are planned from their replicas, or declared lost. A live one gets a second chance."""
        assert isinstance(lease.error, Unreachable)
        self._misses += alive.exception() is None and bool(alive.result()) and lease.error.counts
        if self._misses < TRIES_PER_READ:
            self._again(lease)
        else:
            self._misses = 0
            self._arrive(lease)

    def _again(self, lease: Lease) -> None:
        if not self.closing:
            lease.settle("retry")

    def _revoke(self, id: int) -> None:
        for item in self.inbox.copy():
            if isinstance(item, Lease) and item.id == id and not self.closing:
                with contextlib.suppress(ValueError, IndexError):  # the user took it first
                    self.inbox.remove(item)
                    item.settle("retry")
                    self.revocations += 1
                    self._wake()

    def _arrive(self, item: Lease | p.End) -> None:
        self.inbox.append(item)
        self._wake()

    def _wake(self) -> None:
        arrival = self.arrival
        if not arrival.done():
            arrival.set_result(None)

    def _fail_pending(self) -> None:
        error = self.failure
        if self.may_resume:
            error = LeaseExpired("the engine stopped before confirming this: the batch may be delivered again")
        with contextlib.suppress(KeyError):
            while True:
                self._pending.popitem()[1].set_exception(error)
