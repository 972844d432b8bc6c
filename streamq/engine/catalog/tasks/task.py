"""Hands a task's ready samples to its consumers, on credit, and takes them back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from streamq.engine.catalog.batching.selector import GuardedSelector, SelectorLoader
from streamq.engine.catalog.effects import Deliver, Notify
from streamq.engine.catalog.ledger import Ledger
from streamq.engine.catalog.samples.plan import plan_read
from streamq.engine.catalog.samples.table import Table
from streamq.engine.catalog.tasks.backlog import Backlog
from streamq.engine.catalog.tasks.competing import WaitingLists
from streamq.engine.catalog.tasks.delivery import Competition, Delivery
from streamq.engine.catalog.tasks.leases import Consumer, Lease, State
from streamq.engine.catalog.tasks.ranks import Ranks
from streamq.engine.stopwatch import Stopwatch
from streamq.errors import (
    LeaseExpired,
    ProducerFailed,
    SampleLost,
    SchemaError,
    StreamqError,
    Timeout,
    UsageError,
    name_some,
)
from streamq.protocol.consume_options import has_ranks, terms
from streamq.protocol.messages import ConsumeOptions, End, Failure, Lost, Message, Resumed, Revoke


class Task:
    def __init__(self, name: str, table: Table, bit: int) -> None:
        self.name = name
        self.label = f"task {name!r} of stream {table.name!r}"
        self.ledger = Ledger(name, table, bit)
        self.backlog = Backlog(self.ledger, table)
        self.consumers: list[Consumer] = []
        self.options: ConsumeOptions | None = None  # of the latest consumer
        self.last_batch = 1  # samples
        self.stopwatch = Stopwatch("open", "samples", "transfer")  # a peer is open, and its consumer may wait
        self._table = table
        self._delivery: Delivery = Competition(self.backlog, table, self.consumers, self._void)
        self._waiting: dict[Consumer, None] = {}  # whose users are waiting, longest first
        self._hungry: dict[Consumer, None] = {}  # ranks with credit, that have had every step so far
        self._lists = WaitingLists()  # for consumers that compete
        self._warned_at = float("-inf")

    # What consumers do.

    def join(
        self,
        peer: int,
        options: ConsumeOptions,
        resumed: Resumed | None = None,
        node: int | None = None,
        *,
        load_selector: SelectorLoader,
    ) -> Consumer:
        consumer, backlog = Consumer(peer, options, node), self.backlog
        self._check_terms(options)
        faulty = backlog.lineup is not None and backlog.lineup.fault is not None and not self.consumers
        same = self.options is not None and terms(options) == terms(self.options)
        need, ranks = self._need(options), self._delivery if same and isinstance(self._delivery, Ranks) else None
        if ranks is not None:
            ranks.check(options, self.label)
            others = (fields for index, fields in ranks.fields.items() if index != (options.replica_rank or 0))
            need |= self._table.schema.mask_of(name for fields in others for name in fields)
        elif self.consumers and need != backlog.need:
            raise SchemaError(
                f"{self.label} is being consumed with the fields {self.consumers[0].options.fields}, not "
                f"{options.fields}: its consumers share the work, so use the same fields or another task"
            )
        if has_ranks(options) and (same or not isinstance(self._delivery, Ranks)):  # else no step is kept
            self._check_steps(options)
        if faulty or not same or need != backlog.need:
            progress = self.ledger.acked + self.ledger.reused
            selector = GuardedSelector(options.selector, load_selector(options, progress)) if terms(options) else None
            if not same:
                self._change_delivery(options)
            backlog.bind(need, options, selector)
        self.options = options
        self.consumers.append(consumer)
        self.stopwatch.mark(peer, "open", self._table.now)
        if isinstance(self._delivery, Ranks):
            self._delivery.join(consumer, resumed)
            self._delivery.conclude_finished()
            self.dispatch()
        else:
            for _ in resumed.held if resumed else ():
                consumer.issue([]).apply("expire")
            self.dispatch([consumer])
        return consumer

    def leave(self, consumer: Consumer, clean: bool = False) -> None:
        self.consumers.remove(consumer)
        self.stopwatch.mark(consumer.peer, None, self._table.now)
        self._end_wait(consumer)
        self._hungry.pop(consumer, None)
        leases, consumer.leases = consumer.leases, {}
        for lease in leases.values():
            self._give_back(consumer, lease)
        self._delivery.leave(consumer, clean)
        self._lists.remove(consumer)
        self.dispatch(None if isinstance(self._delivery, Ranks) else ())

    def want(self, consumer: Consumer, waiting: bool) -> None:
        if waiting:
            self._waiting[consumer] = None
            self.stopwatch.mark(consumer, "transfer" if consumer.untaken else "samples", self._table.now)
        else:
            self._end_wait(consumer)
        self.dispatch([consumer])

    def confirm(self, consumer: Consumer, id: int) -> bool:
        """Whether the user may take this batch. If so, it is no longer taken back for being stale."""
        lease = consumer.lease(id)
        if lease.untaken:
            self._delivery.confirm(consumer, lease)
        lease.confirmed = True
        self.dispatch([consumer])
        return lease.state is not State.EXPIRED

    def take(self, consumer: Consumer, id: int, used: bool = True) -> None:
        lease = consumer.lease(id)
        if lease.step is not None and lease.untaken:
            self._delivery.confirm(consumer, lease)
        lease.apply("take")
        lease.used = used
        consumer.start_clock(lease, self._table.now)
        if lease.loss is not None:
            del consumer.leases[id]
            if lease.state is State.TAKEN:
                self._delivery.raised(consumer, lease.loss)
        self.want(consumer, False)

    def settle(self, consumer: Consumer, id: int, outcome: str) -> None:
        lease = consumer.lease(id)
        del consumer.leases[id]
        if outcome == "ack" and lease.state is not State.EXPIRED and lease.loss is None:
            self._delivery.ack(consumer, lease)
        else:
            self._give_back(consumer, lease)
        self.dispatch([consumer])
        if outcome == "ack":
            self._check_in_force(consumer, lease)

    def reject(self, consumer: Consumer, id: int, keys: Sequence[str]) -> None:
        lease, chosen = consumer.lease(id), set(keys)
        self._check_in_force(consumer, lease)
        if lease.loss is None:
            self._delivery.reject(lease, [sample for sample in lease.samples if sample.key in chosen])
        self.dispatch([consumer])

    # What happens to them.

    def spoil(self, consumer: Consumer, id: int, keys: Sequence[str], why: str) -> None:
        """A lease could not be sent, as the bytes of some of its samples are gone. The others go back."""
        lease, lost = consumer.leases.pop(id), set(keys)
        if lease.state is not State.EXPIRED:
            self.backlog.lose([sample for sample in lease.samples if sample.key in lost], "lost", why)
        self._give_back(consumer, lease)
        self.dispatch()

    def advance(self) -> None:
        self.ledger.trained = self.ledger.acked + self._delivery.in_use
        if (lineup := self.backlog.lineup) is not None:
            lineup.advance()
            self.backlog.enforce()
            self._delivery.advance()

    def tick(self) -> None:
        now, lineup, expired = self._table.now, self.backlog.lineup, []
        for consumer in self.consumers:
            for lease in consumer.leases.values():
                if lease.deadline is not None and lease.deadline <= now:
                    self._give_back(consumer, lease)
                    self._void(consumer, lease)
                    expired.append(consumer)
        if lineup is not None and lineup.groups is not None:
            lineup.groups.tick(now)
            self.backlog.enforce()
        self.dispatch(expired)

    def dispatch(self, changed: Sequence[Consumer] | None = None) -> None:
        """`changed` are the consumers whose credit or leases have changed, if that is known."""
        lineup, delivery = self.backlog.lineup, self._delivery
        if isinstance(delivery, Ranks):
            ending = self._table.closed or (lineup is not None and lineup.fault is not None)
            self._feed_ranks(delivery, self.consumers if changed is None or ending else changed)
            return
        for consumer in self.consumers if changed is None else changed:
            self._review(consumer)
        if (starved := self._lists.starved.serve(partial(self._attend, self._serve))) is not None:
            self._reclaim(starved)  # prefetch happens only when no consumer is left wanting
        else:
            self._lists.prefetching.serve(partial(self._attend, self._prefetch))

    def starved(self) -> list[Consumer]:
        return [consumer for consumer in self._waiting if not consumer.untaken and consumer.has_slot]

    def explain(self, consumer: Consumer) -> str:
        backlog, options = self.backlog, consumer.options
        if backlog.lineup is None:
            facts = [f"{len(backlog.ready)} of the {options.batch_size} samples of a batch are ready"]
        else:
            facts = backlog.lineup.explain(options)
        facts[1:1] = [f"{count} lack {name!r}" for name, count in backlog.lacking().items()]
        if backlog.leased:
            facts.append(f"{backlog.leased} are leased and not yet acknowledged")
        if not self.ledger.admitted:
            facts.append("nothing has been put")
        return f"{self.label}: {', '.join(facts + self._delivery.explain())}"

    def stats(self) -> dict[str, Any]:
        starved = self.starved()
        return {
            **self.backlog.stats(self._table.now),
            "consumers": len(self.consumers),
            "waiting_consumers": len(starved),
            "waiting_on": self.explain(starved[0]) if starved else None,
        }

    def _need(self, options: ConsumeOptions) -> int:
        return self._table.schema.mask_of([*options.fields, *filter(None, [options.length_field])])

    def _check_terms(self, options: ConsumeOptions) -> None:
        if not self.consumers:
            return
        theirs = self.consumers[0].options
        if (new := terms(options)) != (old := terms(theirs)):
            name = next(name for name in [*old, *new] if old.get(name, ...) != new.get(name, ...))
            raise SchemaError(
                f"{self.label} is being consumed with {name}={getattr(theirs, name)!r}, not "
                f"{getattr(options, name)!r}: its consumers share the work, so use the same options or another task"
            )

    def _check_steps(self, options: ConsumeOptions) -> None:
        """Steps that outlast a restart were formed for the fields that were read before it."""
        need = self._need(options)
        for step, shares in self.ledger.steps.items():
            samples = (sample for share in shares for sample in share if sample.mask & need != need)
            lacking = [sample for sample in samples if not sample.done & self.ledger.bit]
            if lacking and len(shares) == (options.world_size or 1):
                keys = [sample.key for sample in lacking]
                raise SchemaError(
                    f"step {step} of {self.label} is not yet acknowledged by every rank, and {name_some(keys)} in it "
                    f"lack {name_some(self._table.schema.names(need & ~lacking[0].mask))}: write that to them, delete "
                    "them, or finish the step with the fields that it was formed for",
                    keys,
                )

    def _change_delivery(self, options: ConsumeOptions) -> None:
        if isinstance(self._delivery, Ranks):
            self._delivery.disband()
        if has_ranks(options):
            self._delivery = Ranks(self.backlog, options, self._void)
            return
        for step in list(self.ledger.steps):
            self.ledger.set_step(step, [])
        self._delivery = Competition(self.backlog, self._table, self.consumers, self._void)

    def _check_in_force(self, consumer: Consumer, lease: Lease) -> None:
        if lease.state is State.EXPIRED:
            late = f"it was held for longer than lease_timeout={consumer.options.lease_timeout} s"
            raise LeaseExpired(
                f"a batch of {self.label} was taken back for redelivery: "
                f"{late if lease.samples else 'the engine restarted'}",
                [sample.key for sample in lease.samples],
            )

    def _review(self, consumer: Consumer) -> None:
        self._lists.review(consumer, consumer in self._waiting)

    def _attend(self, satisfy: Callable[[Consumer], bool], consumer: Consumer) -> bool:
        satisfied = satisfy(consumer)
        self._review(consumer)
        return satisfied

    def _feed_ranks(self, ranks: Ranks, changed: Sequence[Consumer]) -> None:
        """One hungry rank stands for all until a step forms, so a step costs no more than its ranks."""
        formed = ranks.formed
        for consumer in changed:
            if ranks.holds_back(consumer):
                self._hungry.pop(consumer, None)
            else:
                self._feed(consumer)
        while self._hungry and not self._feed(next(iter(self._hungry))):
            pass
        while formed != (formed := ranks.formed):
            for consumer in list(self._hungry):
                self._feed(consumer)

    def _feed(self, consumer: Consumer) -> bool:
        """Returns whether it could take more."""
        starved = consumer in self._waiting and not consumer.untaken and consumer.has_slot
        if (starved and not self._serve(consumer)) or not self._prefetch(consumer):
            self._hungry[consumer] = None
        else:
            self._hungry.pop(consumer, None)
        return consumer in self._hungry

    def _prefetch(self, consumer: Consumer) -> bool:
        """Returns whether it has used all its credit."""
        while consumer.untaken < consumer.options.prefetch and consumer.has_slot:
            if not self._offer(consumer):
                return False
        return True

    def _serve(self, consumer: Consumer) -> bool:
        """End a consumer's wait, with a batch or with the reason that there will be none."""
        if self._offer(consumer):
            return True
        table, lineup = self._table, self.backlog.lineup
        if lineup is not None and (fault := lineup.fault) is not None:
            self._end(consumer, UsageError(f"{self.label} cannot form a batch, and keeps its samples: {fault}"))
            return True
        if not table.closed:
            return False
        if table.failure is None and self.backlog.incomplete:
            return self._outwait(consumer)
        if not self._delivery.may_end(consumer, lambda other: other in self._waiting and not other.untaken):
            return False
        failed = table.failure is not None
        self._end(consumer, ProducerFailed(f"stream {table.name!r} failed: {table.failure}") if failed else None)
        return True

    def _outwait(self, consumer: Consumer) -> bool:
        """The stream is finished, but some samples still lack fields."""
        grace, backlog, now = consumer.options.finish_grace, self.backlog, self._table.now
        if now - max(self._table.written_at, self._warned_at) < grace:
            return False
        if consumer.options.on_incomplete == "drop":
            backlog.drop(list(backlog.incomplete), "incomplete")
            return self._serve(consumer)
        if not consumer.options.drop_last and self._offer(consumer, flush=True):
            return True
        self._warned_at = now
        keys = [sample.key for sample in islice(backlog.incomplete, 10_000)]
        error = Timeout(
            f"{self.label} is finished, but {len(backlog.incomplete)} samples ({name_some(keys)}) still lack "
            f"{name_some(list(backlog.lacking()))}, and nothing was written for {grace:g} s: write or delete them, "
            "or consume with on_incomplete='drop'",
            keys,
        )
        self._end(consumer, error)
        return True

    def _end_wait(self, consumer: Consumer) -> None:
        if consumer in self._waiting:
            del self._waiting[consumer]
            self.stopwatch.mark(consumer, None, self._table.now)

    def _end(self, consumer: Consumer, error: StreamqError | None) -> None:
        self._end_wait(consumer)
        consumer.ended = error is None
        self._notify(consumer, End(None if error is None else Failure.of(0, error)))

    def _offer(self, consumer: Consumer, flush: bool = False) -> bool:
        table, backlog, options = self._table, self.backlog, consumer.options
        last = table.closed and (table.failure is not None or not backlog.incomplete)
        if last and table.failure is None:
            self._close_groups()
        if options.max_uses > 1 and backlog.leased:  # those will be ready again, so a prefetch does not go short
            last = last and consumer in self._waiting and not (consumer.untaken or options.drop_last)
        if (offer := self._delivery.offer(consumer, flush or last)) is None:
            # Dealing may have dropped the last ready samples, which were all that put off the loss.
            return last and table.failure is None and self._close_groups() and self._offer(consumer)
        lease = consumer.issue(offer.samples, offer.loss, offer.step)
        if (loss := offer.loss) is not None:
            error = SampleLost(f"{self.label} lost {name_some(loss.keys) or 'a group'}: {loss.why}", loss.keys)
            self._notify(consumer, Lost(lease.id, Failure.of(0, error), loss.id))
        else:
            self.last_batch = len(offer.samples) * (options.world_size or 1) or 1
            read = plan_read(lease.id, offer.samples, options.fields, table.schema)
            read.plan.step, read.plan.group_by = offer.step, options.group_by
            if isinstance(self._delivery, Ranks) and len(beside := self._delivery.beside(consumer)) > 1:
                read.plan.readers = len(beside)
                read = read._replace(mirrored=tuple({name for other in beside for name in other.options.fields}))
            table.effects.append(Deliver(consumer.peer, read))
        if consumer in self._waiting:
            consumer.start_clock(lease, table.now)
            self.stopwatch.mark(consumer, "transfer", table.now)
        return True

    def _close_groups(self) -> bool:
        """No group can grow any more. A loss comes after the whole groups, so that it costs the trainer none."""
        lineup = self.backlog.lineup
        if lineup is None or lineup.groups is None or not lineup.groups.forming:
            return False
        if lineup.count and lineup.options.group_policy == "raise":
            return False
        lineup.groups.finish(self._table.now)
        self.backlog.enforce()
        return True

    def _reclaim(self, starved: Consumer) -> None:
        """Ask for another consumer's prefetched batch, if that would end a wait."""
        spare = [(other, lease) for other in self._lists.stocked for lease in other.leases.values() if lease.untaken]
        if not spare:
            return
        ready = len(self.backlog.ready) if self.backlog.lineup is None else self.backlog.lineup.count
        places = {lease: self.backlog.places(lease.samples) for _, lease in spare}
        coming = ready + sum(count for lease, count in places.items() if lease.state is State.REVOKED)
        size = starved.options.batch_size or ready + 1
        if ready + sum(places.values()) < size and not self._table.closed:
            return
        for other, lease in reversed(spare):
            if coming < size and lease.state is State.PREFETCHED:
                coming += places[lease]
                lease.apply("revoke")
                other.start_clock(lease, self._table.now)
                self._notify(other, Revoke(lease.id))

    def _void(self, consumer: Consumer, lease: Lease) -> None:
        if lease.untaken:
            self._end_wait(consumer)
            self._notify(consumer, Revoke(lease.id))
        lease.apply("expire")
        lease.deadline = None

    def _give_back(self, consumer: Consumer, lease: Lease) -> None:
        if lease.state is not State.EXPIRED:
            self._delivery.give_back(consumer, lease)

    def _notify(self, consumer: Consumer, message: Message) -> None:
        self._table.effects.append(Notify(consumer.peer, message))
