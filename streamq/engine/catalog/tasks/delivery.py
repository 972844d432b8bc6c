"""How batches reach a task's consumers: what competing consumers (competing.py) and ranks (ranks.py) have in common.

A consumer is *starved* while its user waits, it has a free slot and no batch is on its way. It is then *served*: it
gets a batch, a loss to raise, or the reason why there will be none. Beyond that it has credit for `prefetch` batches.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from streamq.engine.catalog.effects import Deliver, Notify, Read
from streamq.engine.catalog.ledger import Loss
from streamq.engine.catalog.samples.plan import plan_read
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.tasks.backlog import Backlog
from streamq.engine.catalog.tasks.leases import Consumer, Lease
from streamq.engine.slices import Work, at_once, is_long
from streamq.engine.stopwatch import Stopwatch
from streamq.errors import ProducerFailed, SampleLost, StreamqError, Timeout, UsageError, name_some
from streamq.protocol.messages import ConsumeOptions, End, Failure, Lost, Message, Resumed, Revoke


class Offer(Struct, gc=False):
    samples: list[Sample]
    step: int | None = None
    loss: Loss | None = None


class Delivery(ABC):
    """It is replaced only while the task has no consumers. No lease that it is given has expired."""

    def __init__(self, backlog: Backlog, consumers: list[Consumer], stopwatch: Stopwatch) -> None:
        self._backlog, self._ledger, self._table = backlog, backlog.ledger, backlog.table
        self._consumers = consumers
        self._stopwatch = stopwatch
        self._waiting: dict[Consumer, float] = {}  # whose users are waiting, and since when, longest first
        self._paused = False  # for a chore, whose outcome decides what there is to deliver

    @abstractmethod
    def admit(self, options: ConsumeOptions, need: int) -> int:
        """Raise if a consumer that reads the fields `need` cannot join. Returns the fields that the task then needs."""

    @abstractmethod
    def join(self, consumer: Consumer, resumed: Resumed | None) -> None: ...

    @abstractmethod
    def leave(self, consumer: Consumer, clean: bool) -> None: ...

    @abstractmethod
    def dispatch(self, changed: Sequence[Consumer] | None = None) -> None:
        """Send all that can be sent. `changed` are the consumers whose credit or leases have changed, if known."""

    @abstractmethod
    def confirm(self, consumer: Consumer, lease: Lease) -> None:
        """The user is about to take it. It is voided if it should no longer be used."""

    @abstractmethod
    def ack(self, consumer: Consumer, lease: Lease) -> None: ...

    @abstractmethod
    def raised(self, consumer: Consumer, loss: Loss) -> None: ...

    @abstractmethod
    def give_back(self, consumer: Consumer, lease: Lease) -> None: ...

    @abstractmethod
    def recall(self) -> None:
        """Take back the prefetched batches that have gone stale, or have samples that were dropped."""

    @abstractmethod
    def leased(self, taken: bool = False) -> Iterator[Sample]:
        """The samples that are out, or only those that users have `taken`. Some may have been dropped since."""

    @abstractmethod
    def _next(self, consumer: Consumer, flush: bool) -> Offer | None:
        """A batch, or a loss to raise. With `flush`, the batch need not be full."""

    @abstractmethod
    def _may_end(self, consumer: Consumer) -> bool:
        """The stream is closed, and has nothing for this consumer: is that final?"""

    def take(self, consumer: Consumer, lease: Lease) -> None:
        lease.apply("take")

    def reject(self, samples: Sequence[Sample]) -> None:
        self._backlog.reject(samples)

    def disband(self, options: ConsumeOptions) -> None:  # noqa: B027
        """Another delivery, for these options, is about to take its place."""

    def rewind(self) -> None:  # noqa: B027
        """The job has gone back to an older version, and the newer samples that are out have been doomed."""

    def explain(self) -> list[str]:
        return []

    def invariants(self) -> dict[str, bool]:
        return {"a step's ranks are tracked": self._ledger.steps.keys() == self._ledger.standings.acked.keys()}

    def starved(self) -> list[Consumer]:
        return [consumer for consumer in self._waiting if not consumer.untaken and consumer.has_slot]

    def begin_wait(self, consumer: Consumer) -> None:
        self._waiting.setdefault(consumer, self._table.now)
        self._stopwatch.mark(consumer, "transfer" if consumer.untaken else "samples", self._table.now)

    def end_wait(self, consumer: Consumer) -> None:
        if consumer in self._waiting:
            del self._waiting[consumer]
            self._stopwatch.mark(consumer, None, self._table.now)

    def void(self, consumer: Consumer, lease: Lease) -> None:
        """End a lease whose samples are already seen to. If it is untaken, ask for its slot back."""
        if lease.untaken:
            self.end_wait(consumer)
            self._notify(consumer, Revoke(lease.id))
        lease.apply("expire")
        lease.deadline = None

    def _beside(self, consumer: Consumer) -> list[Consumer]:
        """If several consumers on its node get the same samples, all of them."""
        return []

    def _is_idle(self, consumer: Consumer) -> bool:
        return consumer in self._waiting and not consumer.untaken

    def _prefetch(self, consumer: Consumer) -> bool:
        """Returns whether it has used all its credit."""
        while consumer.untaken < consumer.options.prefetch and consumer.has_slot:
            if not self._offer(consumer):
                return False
        return True

    def _serve(self, consumer: Consumer) -> bool:
        """End a consumer's wait, with a batch or with the reason that there will be none."""
        table, max_wait = self._table, consumer.options.max_wait
        if self._offer(consumer, flush=max_wait is not None and table.now - self._waiting[consumer] >= max_wait):
            return True
        if self._paused:
            return False
        if (fault := self._backlog.ready.fault) is not None:
            self._end(consumer, UsageError(f"{self._ledger.label} cannot form a batch, and keeps its samples: {fault}"))
            return True
        if not table.closed:
            return False
        if table.failure is None and self._backlog.incomplete:
            return self._outwait(consumer)
        if not self._may_end(consumer):
            return False
        failed = table.failure is not None
        self._end(consumer, ProducerFailed(f"stream {table.name!r} failed: {table.failure}") if failed else None)
        return True

    def _outwait(self, consumer: Consumer) -> bool:
        """The stream is finished, but some samples lack fields. Wait `finish_grace` for them, then drop or raise."""
        grace, backlog, now = consumer.options.finish_grace, self._backlog, self._table.now
        if now - max(self._table.written_at, backlog.warned_at) < grace:
            return False
        if self._table.authors.some_gone and self._table.swept_at - self._table.written_at < grace:
            return False  # those that are abandoned are about to be dropped
        if consumer.options.on_incomplete == "drop":
            return self._do(backlog.drop_incomplete(), len(backlog.incomplete)) and self._serve(consumer)
        if not consumer.options.drop_last and self._offer(consumer, flush=True):
            return True
        backlog.warned_at = now
        keys = [sample.key for sample in islice(backlog.incomplete, 10_000)]
        error = Timeout(
            f"{self._ledger.label} is finished, but {len(backlog.incomplete)} samples ({name_some(keys)}) still lack "
            f"{name_some(list(backlog.lacking()))} ({', '.join(backlog.shortfalls()[:5])}), and nothing was written "
            f"for {grace:g} s: write, seal or delete them, or consume with on_incomplete='drop'",
            keys,
        )
        self._end(consumer, error)
        return True

    def _end(self, consumer: Consumer, error: StreamqError | None) -> None:
        self.end_wait(consumer)
        consumer.ended = error is None
        self._notify(consumer, End(None if error is None else Failure.of(0, error)))

    def _offer(self, consumer: Consumer, flush: bool = False) -> bool:
        table, backlog, options = self._table, self._backlog, consumer.options
        last = table.closed and (table.failure is not None or not backlog.incomplete)
        if last and table.failure is None:
            self._close_groups()
        if self._paused:
            return False
        if options.max_uses > 1 and backlog.leased:  # they may be ready again, so go short only for a user who waits
            last = last and self._is_idle(consumer) and not options.drop_last
        if (offer := self._next(consumer, flush or last)) is None:
            # Picking may have dropped the last whole groups, which were all that kept the others from closing.
            return last and table.failure is None and self._close_groups() and self._offer(consumer)
        lease = consumer.issue(offer.samples, offer.loss, offer.step)
        if (loss := offer.loss) is not None:
            error = SampleLost(f"{self._ledger.label} lost {name_some(loss.keys) or 'a group'}: {loss.why}", loss.keys)
            self._notify(consumer, Lost(lease.id, Failure.of(0, error), loss.id))
        else:
            read = plan_read(lease.id, offer.samples, options.fields, table.schema)
            if offer.step is not None or options.group_by is not None:
                beside = self._beside(consumer)
                plan = replace(read.plan, step=offer.step, group_by=options.group_by, readers=max(len(beside), 1))
                plan = replace(plan, ranged=True) if (options.cp_size or 1) > 1 else plan
                mirrored = {name for other in beside for name in other.options.fields} if len(beside) > 1 else ()
                read = Read(plan, read.units, tuple(mirrored))
            table.effects.append(Deliver(consumer.peer, read))
        if consumer in self._waiting:
            consumer.start_clock(lease, table.now)
            self._stopwatch.mark(consumer, "transfer", table.now)
        return True

    def _close_groups(self) -> bool:
        """No group can grow any more: apply the policy to the incomplete ones. Returns whether that has been done."""
        backlog, groups = self._backlog, self._backlog.ready.groups
        if self._paused or not backlog.has_groups_to_close:
            return False
        return self._do(backlog.enforcing(groups.finish()), groups.members)

    def _do(self, work: Work[None], samples: int) -> bool:
        """Returns whether it is done. If it is long, nothing is delivered until it is."""
        if is_long(samples):
            self._paused = True
            self._table.later(self._go_on_after(work))
        else:
            at_once(work)
        return not self._paused

    def _go_on_after(self, work: Work[None]) -> Work[None]:
        try:
            yield from work
        finally:
            self._paused = False
        self.dispatch()

    def _notify(self, consumer: Consumer, message: Message) -> None:
        self._table.effects.append(Notify(consumer.peer, message))
