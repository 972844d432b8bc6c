"""Deals each batch to all the ranks of a parallel trainer, as one step.

A seat is a data-parallel rank and a rank within its replica. Every seat gets every step, in order. A step is pinned
once any seat takes it, and is over only when all have acknowledged it, so a rank that restarts finds its share again.
A loss is dealt in the same way: it has a place before some step, and every seat raises it there.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product

from streamq.engine.catalog.records import Seat
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.tasks.backlog import Backlog
from streamq.engine.catalog.tasks.delivery import Offer, Void
from streamq.engine.catalog.tasks.leases import Consumer, Lease, Loss, State
from streamq.errors import SchemaError, UsageError
from streamq.protocol.messages import ConsumeOptions, Resumed


def _seat_of(options: ConsumeOptions) -> Seat:
    return options.rank or 0, options.replica_rank or 0


def _turn(step: int | None, loss: Loss | None) -> tuple[int, float]:
    """The order in which a seat gets things."""
    assert step is not None
    return step, math.inf if loss is None else loss.id


@dataclass(eq=False, slots=True)
class Step:
    id: int
    shares: list[list[Sample]]
    acked: set[Seat] = field(default_factory=set)  # once it is pinned, the standings' own set
    tries: Counter[Seat] = field(default_factory=Counter)

    @property
    def samples(self) -> list[Sample]:
        return [sample for share in self.shares for sample in share]


class Ranks:
    def __init__(self, backlog: Backlog, options: ConsumeOptions, void: Void) -> None:
        """Steps that were pinned before a restart are leased again, so bind the backlog afterwards."""
        self._backlog = backlog
        self._ledger = ledger = backlog.ledger
        self._standings = standings = ledger.standings
        self._void = void
        self._ranks, self._replicas = options.world_size or 1, options.replica_size or 1
        self._reuses = options.max_uses > 1
        self.fields: dict[int, list[str]] = {}  # by rank within the replica
        self._seats: dict[Seat, Consumer] = {}
        self._nodes: list[int | None] = [None] * self._ranks
        self.formed = 0  # steps and losses, those that were dissolved included
        self._crashed: set[Seat] = set()
        self._final = False  # a seat has been told that there are no more steps
        self._steps: dict[int, Step] = {}
        for id, shares in list(ledger.steps.items()):
            if len(shares) != self._ranks:
                ledger.set_step(id, [])
                continue
            for share in shares:
                share[:] = [sample for sample in share if not (sample.done | sample.leased) & ledger.bit]
                backlog.lease(share)
            self._steps[id] = Step(id, shares, standings.acked[id])
        self._placed = {loss: loss.step for loss in ledger.losses.values() if loss.step is not None}  # and their places
        backlog.unoffered = [loss for loss in ledger.losses.values() if loss.step is None]
        # Whether these stay ahead depends on whether any rank has outlived the engine. Until that is known, they wait.
        self._doubted = standings.ahead
        if self._steps or self._placed:  # whoever does not come back went down with the engine
            self._crashed.update(self._all_seats())

    @property
    def in_use(self) -> int:
        ledger = self._ledger
        return sum(not s.done & ledger.bit for shares in ledger.steps.values() for share in shares for s in share)

    def check(self, options: ConsumeOptions, label: str) -> None:
        """Raise if a consumer with these options cannot sit down."""
        rank, replica_rank = seat = _seat_of(options)
        if seat in self._seats:
            raise UsageError(f"{label} already has a consumer as {self._name(seat)}: give each its own, or close it")
        if (other := next(iter(self._seats.values()), None)) and other.options.on_lost != options.on_lost:
            raise SchemaError(
                f"{self._name(seat)} of {label} has on_lost={options.on_lost!r}, where the others have "
                f"{other.options.on_lost!r}: ranks raise a loss together or not at all, so give all the same"
            )
        peers = [other for (_, index), other in self._seats.items() if index == replica_rank]
        if (peers or self._steps) and set(self.fields.get(replica_rank, options.fields)) != set(options.fields):
            raise SchemaError(
                f"rank {rank} of {label} asks for the fields {options.fields}, where the others ask for "
                f"{self.fields[replica_rank]}: only ranks with another replica_rank may differ"
            )

    def join(self, consumer: Consumer, resumed: Resumed | None) -> None:
        """After the engine's restart, a rank says where it stands, and its batches in hand stay its own."""
        self._seats[seat := _seat_of(consumer.options)] = consumer
        self._crashed.discard(seat)
        self._nodes[seat[0]] = consumer.node
        self.fields[seat[1]] = consumer.options.fields
        self._weigh(seat, resumed is not None)
        if consumer.options.on_lost == "skip":
            for loss in self._placed:
                self._ledger.set_loss(loss.id, None, [])
            self._placed.clear()
        if resumed is None:
            return
        # After a mere cut, the catalog may have had an acknowledgement that the rank never saw answered.
        owed = {
            step.id: step for step in self._steps.values() if step.id in self._ledger.steps and seat not in step.acked
        }
        for id in resumed.held:
            step = None if id is None else owed.pop(id, None)
            consumer.issue(list(step.shares[seat[0]]) if step else [], step=id).apply("take" if step else "expire")
        for step in owed.values():
            if step.id < resumed.next_step:
                self._standings.note("acked", [seat], step.id)
        for loss in self._placed:
            if loss.step is not None and loss.id <= resumed.alarm:
                self._standings.note("raised", [seat], loss.id)

    def holds_back(self, consumer: Consumer) -> bool:
        """Whether it is dealt nothing for now."""
        overtaken = [lease for lease in consumer.leases.values() if lease.overtaken and lease.untaken]
        return bool(overtaken) or _seat_of(consumer.options) in self._doubted

    def beside(self, consumer: Consumer) -> list[Consumer]:
        """The consumers on its node that get the same samples as it does, itself included."""
        rank = consumer.options.rank or 0
        replica = (self._seats.get((rank, index)) for index in range(self._replicas))
        return [other for other in replica if other and consumer.node is not None and other.node == consumer.node]

    def conclude_finished(self) -> None:
        for step in list(self._steps.values()):
            self._conclude_if_acked(step)
        for loss in list(self._placed):
            self._conclude_if_raised(loss)

    def leave(self, consumer: Consumer, clean: bool) -> None:
        """If every seat has crashed, the job starts again from one step, though some ranks had got further."""
        del self._seats[seat := _seat_of(consumer.options)]
        if not clean:
            self._crashed.add(seat)
        if len(self._crashed) == self._ranks * self._replicas:
            self._final = False
            self._crashed.clear()
            self._doubted.clear()
            self._standings.rewind()
        if not self._seats:
            self._dissolve(self._ledger.next_step)

    def disband(self) -> None:
        """The task goes on with other options. Shares that their own ranks have acknowledged are done."""
        self._standings.note("rewound", self._doubted)
        for step in self._steps.values():
            self._ledger.set_step(step.id, [])
            for rank, share in enumerate(step.shares):
                if all((rank, index) in step.acked for index in range(self._replicas)):
                    self._conclude(share)
                else:
                    self._backlog.give_back(share)
        self._steps.clear()
        self._standings.rewind()

    def offer(self, consumer: Consumer, flush: bool) -> Offer | None:
        seat = _seat_of(consumer.options)
        held = {lease.loss or lease.step for lease in consumer.leases.values() if lease.state is not State.EXPIRED}
        due = (step for step in self._steps.values() if seat not in step.acked and step.id not in held)
        if (step := next(due, None)) is None:
            self._place_losses(consumer.options)
        for loss, place in self._placed.items():
            is_owed = seat not in self._standings.raised.get(loss.id, ()) and loss not in held
            if is_owed and (step is None or place <= step.id):
                return Offer([], place, loss)
        if step is None:
            if self._final or len(self.fields) < self._replicas:
                return None
            if not (shares := self._backlog.pick(consumer.options, flush, self._nodes)):
                return None
            id = self._next_id
            step = self._steps[id] = Step(id, shares)
            self.formed += 1
        return Offer(self._share(step, seat[0]), step.id)

    def confirm(self, consumer: Consumer, lease: Lease) -> None:
        """A share that cannot be read is in doubt for a while, and what was prefetched after it lands meanwhile."""
        untaken = [other for other in consumer.leases.values() if other.untaken]
        if lease in untaken[1:]:
            untaken[0].overtaken = True
            for later in untaken[1:]:
                self._void(consumer, later)
        elif (loss := lease.loss) is not None:
            if loss.step is None:
                self._ledger.set_loss(loss.id, loss.why, [], lease.step)
        elif (step := self._step(lease)).id not in self._ledger.steps:
            self._ledger.set_step(step.id, step.shares)
            step.acked = self._standings.acked[step.id]

    def ack(self, consumer: Consumer, lease: Lease) -> None:
        self.confirm(consumer, lease)
        step = self._step(lease)
        self._standings.note("acked", [_seat_of(consumer.options)], step.id)
        self._conclude_if_acked(step)

    def raised(self, consumer: Consumer, loss: Loss) -> None:
        self._standings.note("raised", [_seat_of(consumer.options)], loss.id)
        self._conclude_if_raised(loss)

    def reject(self, lease: Lease, samples: Sequence[Sample]) -> None:
        """With replicas it counts when the step is over, since their other ranks must get the same samples."""
        if self._replicas == 1:
            self._backlog.reject(samples)
        else:
            self._ledger.mark_rejected([sample for sample in samples if not sample.done & self._ledger.bit])

    def give_back(self, consumer: Consumer, lease: Lease) -> None:
        if lease.used and lease.loss is None:
            step, seat = self._step(lease), _seat_of(consumer.options)
            step.tries[seat] += 1
            if all(
                step.tries[seat[0], index] < step.tries[seat] for index in range(self._replicas) if index != seat[1]
            ):
                self._backlog.charge(step.shares[seat[0]], consumer.options.max_attempts)
        for later in consumer.leases.values():
            if later.untaken and _turn(later.step, later.loss) > _turn(lease.step, lease.loss):
                self._void(consumer, later)

    def advance(self) -> None:
        lineup = self._backlog.lineup
        for step in self._steps.values():
            if step.id >= self._ledger.next_step and lineup is not None and lineup.is_stale(step.samples):
                self._dissolve(step.id)
                return

    def may_end(self, consumer: Consumer, is_waiting: Callable[[Consumer], bool]) -> bool:
        if len(self.fields) < self._replicas:
            return False
        if self._reuses and not self._final:  # the open steps will put samples back
            awaited = {seat for step in self._steps.values() for seat in self._all_seats() if seat not in step.acked}
            if any(seat not in self._seats or not is_waiting(self._seats[seat]) for seat in awaited):
                return False
        self._final = True
        return True

    def explain(self) -> list[str]:
        facts = []
        if absent := [self._name(seat) for seat in self._all_seats() if seat not in self._seats]:
            facts.append(f"there is no consumer as {'; '.join(absent[:8])}{'; ...' * (len(absent) > 8)}")
        if (step := next(iter(self._steps.values()), None)) is not None and step.acked:
            late = [self._name(seat) for seat in self._all_seats() if seat not in step.acked]
            facts.append(f"step {step.id} is not yet acknowledged by {'; '.join(late[:8])}")
        if self._doubted:
            ahead = "; ".join(map(self._name, sorted(self._doubted)[:8]))
            unheard = [self._name(seat) for seat in self._all_seats() if seat not in self._standings.rejoined]
            facts.append(
                f"{ahead} is ahead since the engine restarted, and waits for {'; '.join(unheard[:8])} to join again "
                "or ask for a batch"
            )
        return facts

    @property
    def _next_id(self) -> int:
        return max(self._ledger.next_step, next(reversed(self._steps), -1) + 1)

    def _weigh(self, seat: Seat, resumes: bool) -> None:
        """One rank that has outlived the engine keeps all where they stood. If none has, all start from one step."""
        standings = self._standings
        if self._doubted and (not resumes or seat in standings.rejoined):
            if resumes:  # it says where it stands, but is no sign that the job outlived the earlier restart
                self._doubted.discard(seat)
            standings.note("rejoined", [seat])
            if self._doubted and not self._is_everyone(standings.rejoined):
                return
            standings.note("rewound", self._doubted)
        self._doubted.clear()
        standings.note("decided", standings.rejoined)

    def _place_losses(self, options: ConsumeOptions) -> None:
        """After the steps that are formed, some of which ranks may have taken."""
        for loss in self._backlog.unoffered:
            if options.on_lost == "skip":
                self._ledger.set_loss(loss.id, None, [])
            else:
                self._placed[loss] = self._next_id
                self.formed += 1
        self._backlog.unoffered.clear()

    def _is_everyone(self, seats: set[Seat]) -> bool:
        return len(seats) >= self._ranks * self._replicas and seats.issuperset(self._all_seats())

    def _all_seats(self) -> list[Seat]:
        return list(product(range(self._ranks), range(self._replicas)))

    def _name(self, seat: Seat) -> str:
        return f"rank {seat[0]}" + f", replica_rank {seat[1]}" * (self._replicas > 1)

    def _step(self, lease: Lease) -> Step:
        assert lease.step is not None
        return self._steps[lease.step]

    def _share(self, step: Step, rank: int) -> list[Sample]:
        """Less what has been dropped since it was dealt, and the rest of those samples' groups."""
        share, lineup = step.shares[rank], self._backlog.lineup
        broken = dict.fromkeys(lineup.broken(share) if lineup is not None else ())
        if broken or any(sample.done & self._ledger.bit for sample in share):
            share[:] = [sample for sample in share if not sample.done & self._ledger.bit and sample not in broken]
            if step.id in self._ledger.steps:
                self._ledger.set_step(step.id, step.shares)
            self._backlog.give_back(list(broken))
        return list(share)

    def _conclude_if_acked(self, step: Step) -> None:
        if self._is_everyone(step.acked) and not self._doubted:
            del self._steps[step.id]
            self._ledger.set_step(step.id, [])
            self._conclude(step.samples)

    def _conclude_if_raised(self, loss: Loss) -> None:
        if self._is_everyone(self._standings.raised.get(loss.id, set())) and not self._doubted:
            del self._placed[loss]
            self._ledger.set_loss(loss.id, None, [])

    def _conclude(self, samples: list[Sample]) -> None:
        self._backlog.reject([sample for sample in samples if sample in self._ledger.rejected])
        self._backlog.ack(samples)

    def _dissolve(self, first: int) -> None:
        """Undo the steps from `first` on, and the losses among them, which nobody has taken."""
        losses = [loss for loss, place in self._placed.items() if place >= first and loss.step is None]
        for consumer in self._seats.values():
            for lease in consumer.leases.values():
                later = lease.loss in losses if lease.loss else lease.step is not None and lease.step >= first
                if lease.untaken and later:
                    self._void(consumer, lease)
        for loss in losses:
            del self._placed[loss]
        self._backlog.unoffered[:0] = losses
        for id in [id for id in self._steps if id >= first]:
            self._backlog.give_back(self._steps.pop(id).samples)
