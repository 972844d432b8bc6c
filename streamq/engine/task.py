"""Hands a task's ready samples to its consumers, on credit, and takes them back."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any

from streamq.engine.backlog import Backlog
from streamq.engine.effects import Deliver, Notify
from streamq.engine.leases import Consumer, Lease, Loss, State
from streamq.engine.planning import plan_read
from streamq.engine.records import Sample
from streamq.engine.table import Table
from streamq.errors import LeaseExpired, ProducerFailed, SampleLost, SchemaError, StreamqError, Timeout, name_some
from streamq.protocol import ConsumeOptions, End, Failure, Lost, Message, Revoke


class Task:
    def __init__(self, name: str, table: Table, bit: int) -> None:
        self.name = name
        self.label = f"task {name!r} of stream {table.name!r}"
        self.backlog = Backlog(name, table, bit)
        self.consumers: list[Consumer] = []
        self.losses: list[Loss] = []
        self._table = table
        self._waiting: dict[Consumer, None] = {}  # whose users are waiting, longest first
        self._warned_at = float("-inf")

    # What consumers do.

    def join(self, peer: int, options: ConsumeOptions, now: float, void_leases: int = 0) -> Consumer:
        need = self._table.schema.mask_of(options.fields)
        if need != self.backlog.need:
            if self.consumers:
                raise SchemaError(
                    f"{self.label} is being consumed with the fields {self.consumers[0].options.fields}, not "
                    f"{options.fields}: its consumers share the work, so use the same fields or another task"
                )
            self.backlog.bind(need)
        consumer = Consumer(peer, options)
        for _ in range(void_leases):
            consumer.issue([]).apply("expire")
        self.consumers.append(consumer)
        self.dispatch(now)
        return consumer

    def leave(self, consumer: Consumer, now: float) -> None:
        self.consumers.remove(consumer)
        self._waiting.pop(consumer, None)
        for lease in consumer.leases.values():
            self._give_back(consumer, lease)
        consumer.leases.clear()
        self.dispatch(now)

    def want(self, consumer: Consumer, waiting: bool, now: float) -> None:
        if waiting:
            self._waiting[consumer] = None
        else:
            self._waiting.pop(consumer, None)
        self.dispatch(now)

    def take(self, consumer: Consumer, id: int, now: float) -> None:
        lease = consumer.lease(id)
        lease.apply("take")
        consumer.start_clock(lease, now)
        if lease.loss is not None:
            del consumer.leases[id]
        self.want(consumer, False, now)

    def settle(self, consumer: Consumer, id: int, outcome: str, now: float) -> None:
        lease = consumer.lease(id)
        del consumer.leases[id]
        if outcome == "ack" and lease.state is not State.EXPIRED:
            self.backlog.ack(lease.samples)
        else:
            self._give_back(consumer, lease)
        self.dispatch(now)
        if outcome == "ack" and lease.state is State.EXPIRED:
            late = f"it was held for longer than lease_timeout={consumer.options.lease_timeout} s"
            why = late if lease.samples else "the engine restarted"
            raise LeaseExpired(
                f"a batch of {self.label} was taken back for redelivery: {why}",
                [sample.key for sample in lease.samples],
            )

    # What happens to them.

    def spoil(self, consumer: Consumer, id: int, keys: Sequence[str], why: str, now: float) -> None:
        """A lease could not be sent, as the bytes of some of its samples are gone. The others go back."""
        lease, lost = consumer.leases.pop(id), set(keys)
        if lease.state is not State.EXPIRED:
            self.lose(self.backlog.drop([sample for sample in lease.samples if sample.key in lost], "lost"), why)
        self._give_back(consumer, lease)
        self.dispatch(now)

    def lose(self, samples: Sequence[Sample], why: str) -> None:
        """Have one consumer raise `SampleLost` for samples that were dropped."""
        if not samples:
            return
        if not self.losses or self.losses[-1].why != why:
            self.losses.append(Loss(why, []))
        self.losses[-1].keys += [sample.key for sample in samples]

    def tick(self, now: float) -> None:
        for consumer in self.consumers:
            for lease in consumer.leases.values():
                if lease.deadline is not None and lease.deadline <= now:
                    self._expire(consumer, lease)
        self.dispatch(now)

    def dispatch(self, now: float) -> None:
        """Consumers that are waiting come first. Prefetch happens only when none is left wanting."""
        starved = [consumer for consumer in self.starved() if not self._serve(consumer, now)]
        if starved:
            self._reclaim(starved[0], now)
            return
        for consumer in self.consumers:
            while consumer.untaken < consumer.options.prefetch and consumer.has_slot:
                if not self._offer(consumer, now):
                    break

    def starved(self) -> list[Consumer]:
        return [consumer for consumer in self._waiting if not consumer.untaken and consumer.has_slot]

    def explain(self, consumer: Consumer) -> str:
        backlog = self.backlog
        facts = [f"{len(backlog.ready)} of the {consumer.options.batch_size} samples of a batch are ready"]
        facts += [f"{count} lack {name!r}" for name, count in backlog.lacking().items()]
        if backlog.leased:
            facts.append(f"{backlog.leased} are leased and not yet acknowledged")
        if not backlog.admitted:
            facts.append("nothing has been put")
        return f"{self.label}: {', '.join(facts)}"

    def stats(self, now: float) -> dict[str, Any]:
        return {**self.backlog.stats(now), "consumers": len(self.consumers), "waiting_consumers": len(self.starved())}

    def _serve(self, consumer: Consumer, now: float) -> bool:
        """End a consumer's wait, with a batch or with the reason that there will be none."""
        if self._offer(consumer, now):
            return True
        table = self._table
        if not table.closed:
            return False
        if table.failure is None and self.backlog.incomplete:
            return self._outwait(consumer, now)
        if any(self._may_give_back(other) for other in self.consumers if other is not consumer):
            return False
        failed = table.failure is not None
        self._end(consumer, ProducerFailed(f"stream {table.name!r} failed: {table.failure}") if failed else None)
        return True

    def _may_give_back(self, consumer: Consumer) -> bool:
        """A consumer that holds batches while it too waits for the end would otherwise deadlock with its peers."""
        if consumer.ended or (consumer in self._waiting and not consumer.untaken):
            return False
        out = (lease for lease in consumer.leases.values() if lease.state is not State.EXPIRED)
        return any(lease.untaken or self._table.failure is None for lease in out)

    def _outwait(self, consumer: Consumer, now: float) -> bool:
        """The stream is finished, but some samples still lack fields."""
        grace, backlog = consumer.options.finish_grace, self.backlog
        if now - max(self._table.written_at, self._warned_at) < grace:
            return False
        if consumer.options.on_incomplete == "drop":
            backlog.drop(list(backlog.incomplete), "incomplete")
            return self._serve(consumer, now)
        if self._offer(consumer, now, flush=True):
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

    def _end(self, consumer: Consumer, error: StreamqError | None) -> None:
        del self._waiting[consumer]
        consumer.ended = error is None
        self._notify(consumer, End(None if error is None else Failure.of(0, error)))

    def _offer(self, consumer: Consumer, now: float, flush: bool = False) -> bool:
        table, backlog = self._table, self.backlog
        if consumer.options.on_lost == "skip":
            self.losses.clear()
        if self.losses:
            loss = self.losses.pop(0)
            error = SampleLost(f"{self.label} lost {name_some(loss.keys)}: {loss.why}", loss.keys)
            lease = consumer.issue([], loss)
            self._notify(consumer, Lost(lease.id, Failure.of(0, error)))
        else:
            last = table.closed and (table.failure is not None or not backlog.incomplete)
            samples = backlog.ready.pick(consumer.options.batch_size, flush or last)
            if not samples:
                return False
            backlog.lease(samples)
            lease = consumer.issue(samples)
            read = plan_read(lease.id, samples, consumer.options.fields, table.schema)
            table.effects.append(Deliver(consumer.peer, read))
        if consumer in self._waiting:
            consumer.start_clock(lease, now)
        return True

    def _reclaim(self, starved: Consumer, now: float) -> None:
        """Ask for another consumer's prefetched batch, if that would end a wait."""
        spare = [
            (other, lease)
            for other in self.consumers
            if other not in self._waiting
            for lease in other.leases.values()
            if lease.untaken
        ]
        coming = len(self.backlog.ready) + sum(len(lease.samples) for _, lease in spare if lease.state is State.REVOKED)
        reachable = len(self.backlog.ready) + sum(len(lease.samples) for _, lease in spare)
        size = starved.options.batch_size
        if reachable < size and not self._table.closed:
            return
        for other, lease in reversed(spare):
            if coming < size and lease.state is State.PREFETCHED:
                coming += len(lease.samples)
                lease.apply("revoke")
                other.start_clock(lease, now)
                self._notify(other, Revoke(lease.id))

    def _expire(self, consumer: Consumer, lease: Lease) -> None:
        self._give_back(consumer, lease)
        if lease.untaken:
            self._waiting.pop(consumer, None)
            self._notify(consumer, Revoke(lease.id))
        lease.apply("expire")
        lease.deadline = None

    def _give_back(self, consumer: Consumer, lease: Lease) -> None:
        if lease.state is State.EXPIRED:
            return
        if lease.loss is not None:
            self.losses.insert(0, lease.loss)
        most = consumer.options.max_attempts
        spent = self.backlog.give_back(lease.samples, most if lease.state is State.TAKEN else None)
        self.lose(spent, f"they were delivered max_attempts={most} times and never acknowledged")

    def _notify(self, consumer: Consumer, message: Message) -> None:
        self._table.effects.append(Notify(consumer.peer, message))
