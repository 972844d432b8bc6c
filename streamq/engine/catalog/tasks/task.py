"""A task: its ledger says what it has done, its backlog what it holds, and its delivery who gets each batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from streamq.engine.catalog.batching.selector import GuardedSelector, SelectorLoader
from streamq.engine.catalog.ledger import Ledger
from streamq.engine.catalog.samples.plan import plan_read
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.samples.table import Table
from streamq.engine.catalog.tasks.backlog import Backlog
from streamq.engine.catalog.tasks.competing import Competition
from streamq.engine.catalog.tasks.delivery import Delivery
from streamq.engine.catalog.tasks.leases import Consumer, Lease, State
from streamq.engine.catalog.tasks.ranks import Ranks, check_steps
from streamq.engine.catalog.unit import Unit
from streamq.engine.slices import Work, gather, slices
from streamq.engine.stopwatch import Stopwatch
from streamq.errors import UNIT_LOST, LeaseExpired, SchemaError
from streamq.protocol.consume_options import has_ranks, terms
from streamq.protocol.messages import ConsumeOptions, Resumed


class StreamState(Protocol):
    """As much of a stream as its waits, pacing and stalls read."""

    table: Table
    tasks: dict[str, Task]
    keep: bool | None


def require(label: str, invariants: dict[str, bool]) -> None:
    if broken := [text for text, holds in invariants.items() if not holds]:
        raise AssertionError(f"{label} breaks its invariants: {'; '.join(broken)}")


class Task:
    def __init__(self, name: str, table: Table, bit: int) -> None:
        self.name = name
        self.ledger = Ledger(name, table, bit)
        self.label = self.ledger.label
        self.backlog = Backlog(self.ledger, table)
        self.consumers: list[Consumer] = []
        self.options: ConsumeOptions | None = None  # of the latest consumer
        self.stopwatch = Stopwatch("open", "samples", "transfer")  # time connected, and time spent waiting
        self._table = table
        self._paces: deque[tuple[int, int]] = deque(maxlen=2)  # of the latest advances: samples taken, versions gained
        self._delivery: Delivery = Competition(self.backlog, self.consumers, self.stopwatch)

    # What consumers do.

    def join(
        self,
        peer: int,
        options: ConsumeOptions,
        resumed: Resumed | None = None,
        node: int | None = None,
        *,
        load_selector: SelectorLoader,
    ) -> Work[Consumer]:
        consumer, backlog = Consumer(peer, options, node), self.backlog
        self._check_terms(options)
        faulty = backlog.ready.fault is not None and not self.consumers
        same = self.options is not None and terms(options) == terms(self.options)
        need = self._delivery.admit(options, backlog.need_of(options)) if same else backlog.need_of(options)
        if has_ranks(options) and (same or self.options is None):  # a change of options keeps no step
            check_steps(backlog, options)
        if faulty or not same or need != backlog.need:
            progress = self.ledger.acked + self.ledger.reused
            selector = GuardedSelector(options.selector, load_selector(options, progress)) if terms(options) else None
            if not same:
                self._delivery.disband(options)
                parts = backlog, self.consumers, self.stopwatch
                self._delivery = Ranks(*parts, options) if has_ranks(options) else Competition(*parts)
            yield from backlog.bind(need, options, selector)
        self.options = options
        self.consumers.append(consumer)
        self.stopwatch.mark(peer, "open", self._table.now)
        self._delivery.join(consumer, resumed)
        return consumer

    def leave(self, consumer: Consumer, clean: bool = False) -> None:
        self.consumers.remove(consumer)
        self.stopwatch.mark(consumer.peer, None, self._table.now)
        self._delivery.end_wait(consumer)
        leases, consumer.leases = consumer.leases, {}
        for lease in leases.values():
            self._give_back(consumer, lease)
        self._delivery.leave(consumer, clean)

    def want(self, consumer: Consumer, waiting: bool) -> None:
        if waiting:
            self._delivery.begin_wait(consumer)
        else:
            self._delivery.end_wait(consumer)
        self._delivery.dispatch([consumer])

    def confirm(self, consumer: Consumer, id: int) -> bool:
        """Whether the user may take this batch. If so, it is no longer taken back for being stale."""
        lease = consumer.lease(id)
        if lease.untaken:
            self._delivery.confirm(consumer, lease)
        lease.confirmed = True
        self._delivery.dispatch([consumer])
        return lease.state is not State.EXPIRED

    def take(self, consumer: Consumer, id: int, used: bool = True) -> None:
        lease = consumer.lease(id)
        self._delivery.take(consumer, lease)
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
        self._delivery.dispatch([consumer])
        if outcome == "ack":
            self._check_in_force(consumer, lease)

    def reject(self, consumer: Consumer, id: int, keys: Sequence[str]) -> None:
        lease, chosen = consumer.lease(id), set(keys)
        self._check_in_force(consumer, lease)
        if lease.loss is None:
            self._delivery.reject([sample for sample in lease.samples if sample.key in chosen])
        self._delivery.dispatch([consumer])

    # What happens to them.

    def spoil(self, consumer: Consumer, id: int, keys: Sequence[str], is_gone: Callable[[Unit], bool]) -> Work[None]:
        """A lease could not be sent, as the bytes of some of its samples are lost. The others go back.

        If they are gone for good, the task gives up all such samples at once, so that one error names them.
        """
        lease, lost, bit, schema = consumer.lease(id), set(keys), self.ledger.bit, self._table.schema

        def is_unreadable(sample: Sample) -> bool:
            if sample.done & bit or not any(is_gone(unit) for unit, _ in sample.rows()):
                return False
            fields = [name for name in consumer.options.fields if schema.bits[name] & sample.mask]
            return any(map(is_gone, plan_read(0, [sample], fields, schema).units))

        sweeps = any(map(is_unreadable, lease.samples))
        if lease.state is not State.EXPIRED:
            self.backlog.lose([sample for sample in lease.samples if sample.key in lost], "lost", UNIT_LOST)
        del consumer.leases[id]
        self._give_back(consumer, lease)
        for some in slices((yield from gather(self._table.samples.values() if sweeps else ())), weight=4):
            self.backlog.lose([s for s in some if not s.leased & bit and is_unreadable(s)], "lost", UNIT_LOST)
            yield 4 * len(some)
        self._delivery.dispatch()

    def advance(self, versions: int) -> None:
        taken, before = self._delivery.leased(taken=True), self.ledger.trained
        self.ledger.trained = self.ledger.acked + sum(not sample.done & self.ledger.bit for sample in taken)
        if versions > 0 and self.ledger.trained > before:
            self._paces.append((self.ledger.trained - before, versions))

    def drop_stale(self) -> Work[None]:
        yield from self.backlog.enforcing(self.backlog.ready.advance())
        self._delivery.recall()

    def dismiss(self, samples: Sequence[Sample], reason: str) -> None:
        self.backlog.dismiss(samples, reason)
        self._delivery.recall()

    def rewind(self) -> None:
        self._delivery.rewind()

    def samples_allowed(self, batch: int) -> int:
        """What `max_staleness + 1` versions take: as its consumers say, or else by the lesser of the last two."""
        assert self.options is not None
        staleness, batches = self.options.max_staleness or 0, self.options.batches_per_version
        seen = min((taken * (staleness // versions + 1) for taken, versions in self._paces), default=0)
        return (staleness + 1) * batch * batches if batches else max((staleness + 1) * batch, seen)

    def tick(self) -> Work[None]:
        now, expired = self._table.now, []
        for consumer in self.consumers:
            for lease in consumer.leases.values():
                if lease.deadline is not None and lease.deadline <= now:
                    self._give_back(consumer, lease)
                    self._delivery.void(consumer, lease)
                    expired.append(consumer)
        yield from self.backlog.enforcing(self.backlog.ready.groups.tick())
        self._delivery.dispatch(None if self._table.closed else expired)

    def dispatch(self, changed: Sequence[Consumer] | None = None) -> None:
        self._delivery.dispatch(changed)

    def starved(self) -> list[Consumer]:
        return self._delivery.starved()

    def explain(self, consumer: Consumer) -> str:
        backlog = self.backlog
        facts = backlog.ready.explain(consumer.options)
        facts[1:1] = backlog.shortfalls()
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

    def validate(self) -> None:
        """Raise `AssertionError` if its state contradicts itself. This scans the stream."""
        require(self.label, self.backlog.invariants(self._delivery.leased()) | self._delivery.invariants())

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

    def _check_in_force(self, consumer: Consumer, lease: Lease) -> None:
        if lease.state is State.EXPIRED:
            late = f"it was held for longer than lease_timeout={consumer.options.lease_timeout} s"
            raise LeaseExpired(
                f"a batch of {self.label} was taken back for redelivery: "
                f"{late if lease.samples else 'the engine restarted'}",
                [sample.key for sample in lease.samples],
            )

    def _give_back(self, consumer: Consumer, lease: Lease) -> None:
        if lease.state is not State.EXPIRED:
            self._delivery.give_back(consumer, lease)
