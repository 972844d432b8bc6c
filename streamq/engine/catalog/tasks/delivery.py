"""How a task's batches are divided among its consumers: the interface, and the way where each batch goes to one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.samples.table import Table
from streamq.engine.catalog.tasks.backlog import Backlog
from streamq.engine.catalog.tasks.leases import Consumer, Lease, Loss, State

Void = Callable[[Consumer, Lease], None]  # ends a lease whose samples are already seen to, and asks for its slot


class Offer(NamedTuple):
    samples: list[Sample]
    step: int | None = None
    loss: Loss | None = None


class Delivery(Protocol):
    """No lease that it is given has expired."""

    @property
    def in_use(self) -> int:
        """Samples that trainers have taken, and that are not yet acknowledged or dropped."""

    def offer(self, consumer: Consumer, flush: bool) -> Offer | None:
        """A batch, or a loss to raise."""

    def confirm(self, consumer: Consumer, lease: Lease) -> None:
        """The user is about to take it. It is voided if it should no longer be used."""

    def ack(self, consumer: Consumer, lease: Lease) -> None: ...

    def raised(self, consumer: Consumer, loss: Loss) -> None: ...

    def reject(self, lease: Lease, samples: Sequence[Sample]) -> None: ...

    def give_back(self, consumer: Consumer, lease: Lease) -> None: ...

    def advance(self) -> None:
        """Take back the prefetched batches that have gone stale."""

    def may_end(self, consumer: Consumer, is_waiting: Callable[[Consumer], bool]) -> bool:
        """The stream is closed, and has nothing for this consumer: is that final?"""

    def leave(self, consumer: Consumer, clean: bool) -> None: ...

    def explain(self) -> list[str]: ...


class Competition:
    def __init__(self, backlog: Backlog, table: Table, consumers: list[Consumer], void: Void) -> None:
        self._backlog = backlog
        self._table = table
        self._consumers = consumers
        self._void = void
        backlog.unoffered = list(backlog.ledger.losses.values())
        for loss in backlog.unoffered:
            if loss.step is not None:
                backlog.ledger.set_loss(loss.id, loss.why, [])

    @property
    def in_use(self) -> int:
        leases = (lease for consumer in self._consumers for lease in consumer.leases.values())
        # Taking a confirmed batch has no answer, so the trainer's `advance` can get here first.
        in_hand = (lease for lease in leases if lease.state is State.TAKEN or (lease.confirmed and lease.untaken))
        taken = (sample for lease in in_hand for sample in lease.samples)
        return sum(not sample.done & self._backlog.ledger.bit for sample in taken)

    def offer(self, consumer: Consumer, flush: bool) -> Offer | None:
        losses = self._backlog.unoffered
        while losses and consumer.options.on_lost == "skip":
            self.raised(consumer, losses.pop())
        if losses:
            return Offer([], loss=losses.pop(0))
        shares = self._backlog.pick(consumer.options, flush, [consumer.node])
        return Offer(shares[0]) if shares else None

    def confirm(self, consumer: Consumer, lease: Lease) -> None:
        if (lineup := self._backlog.lineup) is not None and lineup.is_stale(lease.samples):
            self._backlog.give_back(lease.samples)
            self._void(consumer, lease)

    def ack(self, consumer: Consumer, lease: Lease) -> None:
        self._backlog.ack(lease.samples)

    def raised(self, consumer: Consumer, loss: Loss) -> None:
        self._backlog.ledger.set_loss(loss.id, None, [])

    def reject(self, lease: Lease, samples: Sequence[Sample]) -> None:
        self._backlog.reject(samples)

    def give_back(self, consumer: Consumer, lease: Lease) -> None:
        if lease.loss is not None:
            self._backlog.unoffered.insert(0, lease.loss)
            return
        if lease.used:
            self._backlog.charge(lease.samples, consumer.options.max_attempts)
        self._backlog.give_back(lease.samples)

    def advance(self) -> None:
        for consumer in self._consumers:
            for lease in consumer.leases.values():
                if lease.untaken and not lease.confirmed:
                    self.confirm(consumer, lease)

    def may_end(self, consumer: Consumer, is_waiting: Callable[[Consumer], bool]) -> bool:
        """A consumer that holds batches while it too waits for the end would otherwise deadlock with its peers."""
        others = (
            other for other in self._consumers if other is not consumer and not (other.ended or is_waiting(other))
        )
        out = (lease for other in others for lease in other.leases.values() if lease.state is not State.EXPIRED)
        return not any(lease.untaken or self._table.failure is None for lease in out)

    def leave(self, consumer: Consumer, clean: bool) -> None:
        pass

    def explain(self) -> list[str]:
        return []
