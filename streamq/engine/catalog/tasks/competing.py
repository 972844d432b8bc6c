"""Consumers that compete: each batch goes to one of them, and starved consumers come before any prefetching."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import count

from streamq.engine.catalog.ledger import Loss
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.tasks.backlog import Backlog
from streamq.engine.catalog.tasks.delivery import Delivery, Offer
from streamq.engine.catalog.tasks.leases import Consumer, Lease, State
from streamq.engine.stopwatch import Stopwatch
from streamq.errors import SchemaError
from streamq.protocol.messages import ConsumeOptions, Resumed, Revoke


def _demand(consumer: Consumer) -> Hashable:
    """The options that competing consumers may differ in, and that decide whether there is anything for one."""
    options = consumer.options
    return options.batch_size, options.max_tokens, options.on_incomplete, options.finish_grace, options.max_wait


class WaitingList:
    """Consumers in the order that they came. If one gets nothing, later ones with the same demand are not asked."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, OrderedDict[Consumer, int]] = {}
        self.listed: dict[Consumer, Hashable] = {}  # each with its demand
        self._tickets = count()

    def mark(self, consumer: Consumer, listed: bool) -> None:
        if listed and consumer not in self.listed:
            demand = self.listed[consumer] = _demand(consumer)
            self._lanes.setdefault(demand, OrderedDict())[consumer] = next(self._tickets)
        elif not listed and (demand := self.listed.pop(consumer, None)) is not None:
            del self._lanes[demand][consumer]
            if not self._lanes[demand]:
                del self._lanes[demand]

    def serve(self, satisfy: Callable[[Consumer], bool], review: Callable[[Consumer], None]) -> Consumer | None:
        """Try to `satisfy` each; `review` then unlists it if it was. Returns the first that is left wanting."""
        wanting: dict[Hashable, Consumer] = {}
        while heads := [next(iter(lane.items())) for demand, lane in self._lanes.items() if demand not in wanting]:
            consumer, _ = min(heads, key=lambda head: head[1])
            demand = self.listed[consumer]
            if not satisfy(consumer):
                wanting[demand] = consumer
            review(consumer)
        return next(iter(wanting.values()), None)


class Competition(Delivery):
    def __init__(self, backlog: Backlog, consumers: list[Consumer], stopwatch: Stopwatch) -> None:
        """What ranks left unfinished is undone: their steps end, and their losses go to any one consumer."""
        super().__init__(backlog, consumers, stopwatch)
        self._starved, self._prefetching = WaitingList(), WaitingList()
        self._stocked: dict[Consumer, None] = {}  # they have a batch that their users have not asked for
        for step in list(self._ledger.steps):
            self._ledger.set_step(step, [])
        backlog.unoffered = list(self._ledger.losses.values())
        for loss in backlog.unoffered:
            if loss.step is not None:
                self._ledger.set_loss(loss.id, loss.why, [])

    def admit(self, options: ConsumeOptions, need: int) -> int:
        if self._consumers and need != self._backlog.need:
            raise SchemaError(
                f"{self._ledger.label} is being consumed with the fields {self._consumers[0].options.fields}, not "
                f"{options.fields}: its consumers share the work, so use the same fields or another task"
            )
        return need

    def join(self, consumer: Consumer, resumed: Resumed | None) -> None:
        for _ in resumed.held if resumed else ():  # its batches in hand went back when it was cut off
            consumer.issue([]).apply("expire")
        self.dispatch([consumer])

    def leave(self, consumer: Consumer, clean: bool) -> None:
        self._starved.mark(consumer, False)
        self._prefetching.mark(consumer, False)
        self._stocked.pop(consumer, None)
        self.dispatch(())

    def dispatch(self, changed: Sequence[Consumer] | None = None) -> None:
        for consumer in self._consumers if changed is None else changed:
            self._review(consumer)
        if self._starved.listed and (starved := self._starved.serve(self._serve, self._review)) is not None:
            self._reclaim(starved)
        elif self._prefetching.listed:
            self._prefetching.serve(self._prefetch, self._review)

    def leased(self, taken: bool = False) -> Iterator[Sample]:
        for lease in (lease for consumer in self._consumers for lease in consumer.leases.values()):
            # A confirmed batch counts as taken: taking has no answer, so the trainer's `advance` can get here first.
            if lease.state is State.TAKEN or (lease.untaken and (lease.confirmed or not taken)):
                yield from lease.samples

    def _next(self, consumer: Consumer, flush: bool) -> Offer | None:
        losses = self._backlog.unoffered
        while losses and consumer.options.on_lost == "skip":
            self.raised(consumer, losses.pop())
        if losses:
            return Offer([], loss=losses.pop(0))
        shares = self._backlog.pick(consumer.options, flush, [consumer.node])
        return Offer(shares[0]) if shares else None

    def confirm(self, consumer: Consumer, lease: Lease) -> None:
        if self._backlog.is_spoiled(lease.samples):
            self._backlog.give_back(lease.samples)
            self.void(consumer, lease)

    def ack(self, consumer: Consumer, lease: Lease) -> None:
        self._backlog.ack(lease.samples)

    def raised(self, consumer: Consumer, loss: Loss) -> None:
        self._ledger.set_loss(loss.id, None, [])

    def give_back(self, consumer: Consumer, lease: Lease) -> None:
        if lease.loss is not None:
            self._backlog.unoffered.insert(0, lease.loss)
            return
        if lease.used:
            self._backlog.charge(lease.samples, consumer.options.max_attempts)
        self._backlog.give_back(lease.samples)

    def recall(self) -> None:
        """Only a consumer with `max_staleness` asks before it takes a batch. Any other may be too quick to stop."""
        for consumer in self._consumers:
            for lease in [lease for lease in consumer.leases.values() if lease.untaken and not lease.confirmed]:
                if consumer.options.max_staleness is not None:
                    self.confirm(consumer, lease)
                elif consumer in self._stocked and self._backlog.is_spoiled(lease.samples):
                    self._revoke(consumer, lease)

    def _may_end(self, consumer: Consumer) -> bool:
        """Not while another consumer's batch may come back, unless it too waits for the end: then both would hang."""
        others = (other for other in self._consumers if not (other is consumer or other.ended or self._is_idle(other)))
        out = (lease for other in others for lease in other.leases.values() if lease.state is not State.EXPIRED)
        return not any(lease.untaken or self._table.failure is None for lease in out)

    def _review(self, consumer: Consumer) -> None:
        """Put it on the lists that it now belongs on, and take it off the others."""
        untaken, has_slot, waiting = consumer.untaken, consumer.has_slot, consumer in self._waiting
        self._starved.mark(consumer, has_slot and waiting and not untaken)
        self._prefetching.mark(consumer, has_slot and untaken < consumer.options.prefetch)
        if untaken and not waiting:
            self._stocked[consumer] = None
        else:
            self._stocked.pop(consumer, None)

    def _reclaim(self, starved: Consumer) -> None:
        """Ask for another consumer's prefetched batch, if that would end a wait."""
        spare = [(other, lease) for other in self._stocked for lease in other.leases.values() if lease.untaken]
        if not spare:
            return
        ready = self._backlog.ready.count
        places = {lease: self._backlog.ready.places(lease.samples) for _, lease in spare}
        coming = ready + sum(count for lease, count in places.items() if lease.state is State.REVOKED)
        size = starved.options.batch_size or ready + 1
        if ready + sum(places.values()) < size and not self._table.closed:
            return
        for other, lease in reversed(spare):
            if coming < size and lease.state is State.PREFETCHED:
                coming += places[lease]
                self._revoke(other, lease)

    def _revoke(self, consumer: Consumer, lease: Lease) -> None:
        if lease.state is State.PREFETCHED:
            lease.apply("revoke")
            consumer.start_clock(lease, self._table.now)
            self._notify(consumer, Revoke(lease.id))
