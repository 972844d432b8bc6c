"""A consumer's state on one connection to the engine, and every change that is made to it.

Two threads meet here. The prefetcher's lands batches and puts their leases in the inbox. The user's takes them out
through the cursor, holds them, and settles them. Both do so by the methods of `ConsumerState`, which alone writes its
attributes. When the engine restarts, a new state takes over the old one's position and the leases that are still held.

Nothing here takes a lock, because a finalizer may close a consumer in the middle of any other call. What both threads
change is a deque, a dict or a list, one atomic operation at a time. A lease belongs to whoever took it from the inbox.
"""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections import deque
from concurrent.futures import Future
from typing import Any, Literal

from msgspec.structs import replace

from streamq.client.batch.contents import Contents
from streamq.client.connection.link import Link, forked_error
from streamq.client.read.slots import Claim, Slot
from streamq.errors import EngineUnavailable, LeaseExpired, StreamqError
from streamq.protocol import messages as p
from streamq.protocol.calls import Pending

_log = logging.getLogger(__name__)

Stage = Literal["running", "interrupted", "failed", "closed", "landed", "held", "acknowledged", "given back"]
Event = Literal["interrupt", "fail", "close", "take", "ack", "retry", "resume"]

_TRANSITIONS: dict[tuple[Stage, Event], Stage] = {
    # A consumer. An event that is not listed changes nothing.
    ("running", "interrupt"): "interrupted",  # the engine has stopped, and may come back
    ("running", "fail"): "failed",  # the user gets `failure`
    ("running", "close"): "closed",
    ("interrupted", "close"): "closed",
    ("failed", "close"): "closed",
    # A lease. An event that is not listed comes too late, and raises `LeaseExpired`.
    ("landed", "take"): "held",
    ("landed", "retry"): "given back",  # it was revoked, went stale, or could not be read
    ("held", "ack"): "acknowledged",
    ("held", "retry"): "given back",
    ("held", "resume"): "held",
    ("acknowledged", "resume"): "held",  # settled while the engine was away, so it is settled again
    ("given back", "resume"): "held",
}


def _promise() -> Future[Any]:
    """A future that its waiter cannot cancel under the thread that will complete it."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Lease:
    """A batch that has landed in `contents`, or the `error` that the user gets in its place."""

    def __init__(self, owner: ConsumerState, id: int, slot: Slot | None = None, step: int | None = None) -> None:
        self.owner = owner
        self.id = id
        self.slot = slot
        self.step = step
        self.began = time.monotonic()
        self.contents: Contents | None = None
        self.error: Exception | None = None
        self.alarm: int | None = None  # the number of the loss that `error` tells of
        self.stage: Stage = "landed"
        self.seen = False  # the user has looked at its samples
        self.declined = False
        self._settled: tuple[Event, Future[Any]] | None = None

    def advance(self, event: Event) -> None:
        if (stage := _TRANSITIONS.get((self.stage, event))) is None:
            raise LeaseExpired(f"this batch was already {self.stage}, so it is too late to {event} it")
        self.stage, self._settled = stage, None

    def settle(self, outcome: Literal["ack", "retry"], *also: p.Message) -> Future[Any]:
        """Repeating an outcome is harmless. `also` are sent in the same write."""
        self.owner.check_process()
        if self._settled is None or self._settled[0] != outcome:
            self._settled = outcome, self.owner.settle(self, outcome, *also)
        return self._settled[1]

    def reject(self, keys: list[str]) -> Future[Any]:
        self.owner.check_process()
        if self.stage != "held":
            raise LeaseExpired("this batch was already acknowledged or given back: reject its groups before that")
        return self.owner.call(p.Reject(0, self.id, keys))

    def decline(self) -> None:
        """It was never looked at, so giving it back costs no attempt."""
        self.declined = True
        self.mark_used(False)

    def mark_used(self, used: bool) -> None:
        """Say whether giving this batch back costs an attempt."""
        self.owner.send(p.Use(self.id, used))


class ConsumerState:
    def __init__(self, claim: Claim | None, before: ConsumerState | None) -> None:
        """`before` is the state that an engine's restart has interrupted, after its `retire`."""
        self.resumed = before is not None
        self.opened = _promise()
        self.closed = _promise()  # the engine has everything back, and the slots are left alone
        self.is_open = False  # the user's thread has seen `opened` succeed
        self.closing = False  # as `stage` is "closed", but quicker to ask
        self.parted = False  # the engine has answered the `Bye`
        self.failure: Exception | None = None
        self.held: dict[int, Lease] = {}  # by the user
        self.revocations = 0
        self._events: list[Event] = []
        self._inbox: deque[Lease | p.End] = deque()
        self._arrival = _promise()
        self._inherited: list[Lease] = before._inherited if before else []
        self._position: p.Resumed = replace(before._position) if before else p.Resumed([], 0)
        self._claim = claim
        self.card = claim and claim.card
        occupied = [lease.slot for lease in self._inherited]
        self._free_slots = deque(slot for slot in (claim.slots if claim else ()) if slot not in occupied)
        self._pid = os.getpid()
        self._link: Link | None = None
        self._pending = Pending()
        self._bye: p.Bye | None = None

    # For either thread.

    @property
    def stage(self) -> Stage:
        """Worked out from the events so far: if both threads assigned it, one could undo the other's change."""
        stage: Stage = "running"
        for event in self._events:
            stage = _TRANSITIONS.get((stage, event), stage)
        return stage

    @property
    def forked(self) -> bool:
        """Whether this is a copy in a child process, with no thread behind it."""
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise forked_error()

    def send(self, *messages: p.Message) -> None:
        if self._link is not None and not self.closing:
            self._link.send(*messages)

    def call(self, request: p.Call, *also: p.Message) -> Future[Any]:
        request.id = self._pending.expect(future := _promise())
        if self._link is not None:
            self._link.send(request, *also)
        return future

    def settle(self, lease: Lease, outcome: Literal["ack", "retry"], *also: p.Message) -> Future[Any]:
        was_held = lease.stage == "held"
        if was_held and lease.slot is not None:
            lease.slot.fence()
            if outcome == "ack" and lease.slot.card is not None:
                lease.slot.card.check()  # the user's work on the batch may never have run
        lease.advance(outcome)
        self.held.pop(lease.id, None)
        if was_held and outcome == "retry" and lease.step is not None:
            self._position.next_step = min(self._position.next_step, lease.step)
        if lease.slot is not None:
            self._free_slots.append(lease.slot)
        return self.call(p.Settle(0, lease.id, outcome), *also)

    def discard(self, lease: Lease) -> None:
        """Give back a lease that the user has not taken. Closing gives back all of them anyway."""
        if not self.closing:
            lease.settle("retry")

    # For the user's thread.

    def next_arrival(self) -> Future[None]:
        """Done when there may be news. Ask for it before `pop`, or something could arrive unnoticed between the two."""
        self._arrival = arrival = _promise()
        return arrival

    def pop(self) -> Lease | p.End | None:
        if self.failure is not None and self.stage == "failed":
            raise self.failure
        try:
            return self._inbox.popleft()
        except IndexError:
            return None

    def put_back(self, lease: Lease) -> None:
        self._inbox.appendleft(lease)

    def take(self, lease: Lease) -> Contents:
        """Give the user the batch, or raise the loss that the lease tells of."""
        if (contents := lease.contents) is None:
            assert lease.error is not None and lease.alarm is not None
            self._position.alarm = lease.alarm
            raise lease.error
        lease.advance("take")
        self.held[lease.id], lease.contents = lease, None
        if lease.step is not None:
            self._position.next_step = lease.step + 1
        return contents

    def close(self, clean: bool = False) -> None:
        """Give back whatever is held."""
        if self.closing:
            return
        self.closing = True
        self._events.append("close")
        for lease in list(self.held.values()):
            with contextlib.suppress(LeaseExpired):  # another thread has just settled it
                lease.advance("retry")
            if lease.slot is not None:
                lease.slot.fence()
        self.held.clear()
        if self._claim is not None:
            self._claim.give_up()
        self._bye = p.Bye(0, clean)
        self._say_bye()

    def retire(self) -> None:
        """Close, but keep the leases that are held for the next state."""
        self._inherited, self.held = [*self.held.values(), *self._inherited], {}
        self.close()

    def adopt(self) -> None:
        """Once open, take over the inherited leases, which the engine numbers from 1. Only a rank's are in force."""
        inherited, self._inherited, self.is_open = self._inherited, [], True
        for id, lease in enumerate(inherited, 1):
            was = lease.stage
            lease.advance("resume")
            self.held[id], lease.id, lease.owner = lease, id, self
            if was != "held":
                lease.settle("ack" if was == "acknowledged" and lease.step is not None else "retry")
        if inherited and self._link is not None:
            self._position.catalog = self._link.welcome.catalog

    # For the prefetcher's thread.

    def connected(self, link: Link, request: p.Consume) -> None:
        resumed = replace(self._position, held=[lease.step for lease in self._inherited]) if self.resumed else None
        self._position.catalog = self._position.catalog or link.welcome.catalog
        link.send(replace(request, id=self._pending.add(self._on_joined), resumed=resumed))
        self._link = link
        self._say_bye()

    def answered(self, answer: p.Reply | p.Failure) -> None:
        self._pending.answered(answer)

    def count_as_open(self) -> None:
        """A first plan comes ahead of the answer to `Consume`. If it is slow to land, the user's `timeout` must run."""
        if not self.opened.done():
            self.opened.set_result(None)

    def lease_for(self, plan: p.Plan) -> Lease:
        slot = None
        if self._claim is not None:
            slot = self._free_slots.popleft() if self._free_slots else self._claim.grow()
        return Lease(self, plan.id, slot, plan.step)

    def arrive(self, item: Lease | p.End) -> None:
        self._inbox.append(item)
        self._wake()

    def revoke(self, id: int) -> None:
        for item in self._inbox.copy():
            if isinstance(item, Lease) and item.id == id and not self.closing:
                with contextlib.suppress(ValueError, IndexError):  # the user took it first
                    self._inbox.remove(item)
                    item.settle("retry")
                    self.revocations += 1
                    self._wake()

    def end(self, error: Exception, may_resume: bool) -> None:
        """The connection is over, and nothing more will land."""
        self.failure = error
        self._events.append("interrupt" if may_resume else "fail")
        if not self.opened.done():
            self.opened.set_exception(error)
        if may_resume:
            error = LeaseExpired("the connection broke before this was confirmed: the batch may be delivered again")
        self._pending.close(error if isinstance(error, StreamqError) else EngineUnavailable(repr(error)))
        self._inbox.clear()
        self._wake()
        if self._claim is not None:
            self._claim.ended.set_result(None)
        self.closed.set_result(None)
        if self._claim is not None:
            self._claim.free()
        self._free_slots.clear()

    def _say_bye(self) -> None:
        """Called on closing and on connecting, as either may come first."""
        if self._bye is not None and self._link is not None:
            self._link.send(replace(self._bye, id=self._pending.add(self._on_bye)))

    def _on_joined(self, remark: object, error: StreamqError | None) -> None:
        if isinstance(remark, str):
            _log.warning("%s", remark)
        if not self.opened.done():
            self.opened.set_result(None) if error is None else self.opened.set_exception(error)

    def _on_bye(self, _: object, error: StreamqError | None) -> None:
        self.parted = True

    def _wake(self) -> None:
        if not (arrival := self._arrival).done():
            arrival.set_result(None)
