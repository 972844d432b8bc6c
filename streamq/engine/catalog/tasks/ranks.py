"""Delivers each batch to all the ranks of a parallel trainer, as one step.

A *seat* is a data-parallel rank and a rank within its replica. A step has a share for each data-parallel rank, and
every seat gets every step, in order. Until a seat takes it, a step can be dissolved, as when it goes stale. From then
on it is *pinned* in the ledger, and is over only when all seats have acknowledged it, so a rank that restarts finds its
share again. A loss is placed before some step, and every seat raises it there.

After the engine restarts, seats that had got further than others are *doubted*, and get nothing. If any rank outlived
the engine, or the others finish a step without those that had left cleanly, the job goes on and they keep their lead.
If all come back as new consumers, all repeat the open steps. The same holds once all seats have left, if one of them
gave back a step without using it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from streamq.engine.catalog.ledger import Ledger, Loss
from streamq.engine.catalog.records import Seat
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.tasks.backlog import Backlog
from streamq.engine.catalog.tasks.delivery import Delivery, Offer
from streamq.engine.catalog.tasks.leases import Consumer, Lease, State
from streamq.engine.stopwatch import Stopwatch
from streamq.errors import SchemaError, UsageError, name_some
from streamq.protocol.messages import ConsumeOptions, Resumed


def _seat_of(options: ConsumeOptions) -> Seat:
    """To the catalog, a context-parallel rank is one more rank within its replica."""
    return options.rank or 0, (options.replica_rank or 0) * (options.cp_size or 1) + (options.cp_rank or 0)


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


def _grouping(options: ConsumeOptions) -> str:
    return repr((options.group_by, options.group_size))


def _fits(shares: list[list[Sample]], ledger: Ledger, options: ConsumeOptions) -> bool:
    """Whether ranks with these options can finish a pinned step. If not, its samples form new ones."""
    return len(shares) == (options.world_size or 1) and ledger.grouping in ("", _grouping(options))


def check_steps(backlog: Backlog, options: ConsumeOptions) -> None:
    """Raise if a pinned step, perhaps from before a restart, has samples that lack a field which is now asked for."""
    need, ledger = backlog.need_of(options), backlog.ledger
    for step, shares in ledger.steps.items():
        samples = (sample for share in shares for sample in share if sample.mask & need != need)
        lacking = [sample for sample in samples if not sample.done & ledger.bit]
        if lacking and _fits(shares, ledger, options):
            keys = [sample.key for sample in lacking]
            raise SchemaError(
                f"step {step} of {ledger.label} is not yet acknowledged by every rank, and {name_some(keys)} in it "
                f"lack {name_some(backlog.table.schema.names(need & ~lacking[0].mask))}: write that to them, delete "
                "them, or finish the step with the fields that it was formed for",
                keys,
            )


class Ranks(Delivery):
    def __init__(
        self, backlog: Backlog, consumers: list[Consumer], stopwatch: Stopwatch, options: ConsumeOptions
    ) -> None:
        """Steps that were pinned before a restart are leased again, so bind the backlog afterwards."""
        super().__init__(backlog, consumers, stopwatch)
        ledger = backlog.ledger
        self._standings = standings = ledger.standings
        self._ranks, self._parts = options.world_size or 1, options.cp_size or 1
        self._replicas = (options.replica_size or 1) * self._parts
        self._reuses = options.max_uses > 1
        self._fields: dict[int, list[str]] = {}  # by rank within the replica
        self._seats: dict[Seat, Consumer] = {}
        self._nodes: list[int | None] = [None] * self._ranks
        self._formed = 0  # steps and losses, those that were dissolved included
        self._hungry: dict[Consumer, None] = {}  # ranks with a free slot, which have been sent every step so far
        self._starved: dict[Consumer, None] = {}  # those of them whose users are waiting
        self._crashed: set[Seat] = set()
        self._declined: set[Seat] = set()  # they gave back a step that they had taken and not used, and took none since
        self._final = False  # a seat has been told that there are no more steps
        self._steps: dict[int, Step] = {}
        for id, shares in list(ledger.steps.items()):
            if not _fits(shares, ledger, options):
                ledger.set_step(id, [])
                continue
            for share in shares:
                share[:] = [sample for sample in share if not (sample.done | sample.leased) & ledger.bit]
                backlog.lease(share)
            self._steps[id] = Step(id, shares, standings.acked[id])
        self._placed = {loss: loss.step for loss in ledger.losses.values() if loss.step is not None}  # and their places
        backlog.unoffered = [loss for loss in ledger.losses.values() if loss.step is None]
        ledger.grouping = _grouping(options)
        self._doubted = standings.ahead
        if self._steps or self._placed:  # whoever does not come back went down with the engine
            self._crashed.update(set(self._all_seats()) - standings.departed)

    def admit(self, options: ConsumeOptions, need: int) -> int:
        label = self._ledger.label
        rank, replica_rank = seat = _seat_of(options)
        if seat in self._seats:
            raise UsageError(f"{label} already has a consumer as {self._name(seat)}: give each its own, or close it")
        if (other := next(iter(self._seats.values()), None)) and other.options.on_lost != options.on_lost:
            raise SchemaError(
                f"{self._name(seat)} of {label} has on_lost={options.on_lost!r}, where the others have "
                f"{other.options.on_lost!r}: ranks raise a loss together or not at all, so give all the same"
            )
        peers = any(index == replica_rank for _, index in self._seats)
        if (peers or self._steps) and set(self._fields.get(replica_rank, options.fields)) != set(options.fields):
            raise SchemaError(
                f"rank {rank} of {label} asks for the fields {options.fields}, where the others ask for "
                f"{self._fields[replica_rank]}: only ranks with another replica_rank may differ"
            )
        others = (fields for index, fields in self._fields.items() if index != replica_rank)
        return need | self._table.schema.mask_of(name for fields in others for name in fields)

    def join(self, consumer: Consumer, resumed: Resumed | None) -> None:
        self._seats[seat := _seat_of(consumer.options)] = consumer
        self._crashed.discard(seat)
        self._standings.note("returned", self._standings.departed & {seat})
        self._nodes[seat[0]] = consumer.node
        self._fields[seat[1]] = consumer.options.fields
        doubted = len(self._doubted)
        self._resolve_doubt(seat, resumed is not None)
        if consumer.options.on_lost == "skip":
            for loss in self._placed:
                self._ledger.set_loss(loss.id, None, [])
            self._placed.clear()
        if resumed is not None:
            self._resume(consumer, seat, resumed)
        self._review(None if doubted and not self._doubted else [consumer])

    def _resume(self, consumer: Consumer, seat: Seat, resumed: Resumed) -> None:
        """A rank that reconnects says where it stands. It keeps the unacknowledged batches that it has in hand."""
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

    def dispatch(self, changed: Sequence[Consumer] | None = None) -> None:
        """All hungry ranks wait for the same new step. So only one is tried until a step forms, and then all are.

        Likewise one of the starved stands for all, for what only they get: a short step, an error, or the end.
        """
        formed = self._formed
        for consumer in self._consumers if changed is None else changed:
            overtaken = [lease for lease in consumer.leases.values() if lease.overtaken and lease.untaken]
            if overtaken or _seat_of(consumer.options) in self._doubted:
                self._unlist(consumer)
            else:
                self._feed(consumer)
        while self._starved:
            self._feed(first := next(iter(self._starved)))
            if first in self._starved:
                break
        while self._hungry and not self._feed(next(iter(self._hungry))):
            pass
        while formed != (formed := self._formed):
            for consumer in list(self._hungry):
                self._feed(consumer)

    def _feed(self, consumer: Consumer) -> bool:
        """Send a rank what it is due. Returns whether it could take more."""
        starved = self._is_idle(consumer) and consumer.has_slot
        if starved and not self._serve(consumer):
            self._hungry[consumer] = self._starved[consumer] = None
        elif not self._prefetch(consumer):
            self._hungry[consumer] = None
            self._starved.pop(consumer, None)
        else:
            self._unlist(consumer)
        return consumer in self._hungry

    def _unlist(self, consumer: Consumer) -> None:
        self._hungry.pop(consumer, None)
        self._starved.pop(consumer, None)

    def leased(self, taken: bool = False) -> Iterator[Sample]:
        steps = (step for step in self._steps.values() if not taken or step.id in self._ledger.steps)
        return (sample for step in steps for share in step.shares for sample in share)

    def invariants(self) -> dict[str, bool]:
        pinned = {id: step.shares for id, step in self._steps.items() if id < self._ledger.next_step}
        return {**super().invariants(), "the ledger has the steps that were taken": pinned == self._ledger.steps}

    def _beside(self, consumer: Consumer) -> list[Consumer]:
        rank = consumer.options.rank or 0
        replica = (self._seats.get((rank, index)) for index in range(self._replicas))
        beside = [other for other in replica if other and consumer.node is not None and other.node == consumer.node]
        return beside if len(beside) >= self._parts else []  # or their own tokens are less than the whole samples

    def leave(self, consumer: Consumer, clean: bool) -> None:
        """Once every seat has crashed, the job has restarted: all repeat the open steps, even those that were ahead."""
        del self._seats[seat := _seat_of(consumer.options)]
        self._unlist(consumer)
        if clean and seat not in self._declined:
            self._standings.note("left", [seat])
        else:
            self._crashed.add(seat)
        if len(self._crashed) == self._ranks * self._replicas:
            self._final = False
            self._crashed.clear()
            self._doubted.clear()
            self._standings.rewind()
        if self._is_everyone(self._standings.departed):  # the job is over, so they show nothing about the next one
            self._standings.note("returned", self._standings.departed)
        if not self._seats:
            self._dissolve(self._ledger.next_step)
            if self._declined and self._is_everyone(self._crashed | self._standings.departed):
                self._doubted = self._standings.ahead  # the job stopped part-way through a step, which all may repeat
        self.dispatch(())

    def disband(self, options: ConsumeOptions) -> None:
        """Shares that their own ranks have acknowledged are done, unless other groups may need them to be whole."""
        regrouped = options.group_by is not None and _grouping(options) != self._ledger.grouping
        self._standings.note("rewound", self._doubted)
        for step in self._steps.values():
            self._ledger.set_step(step.id, [])
            for rank, share in enumerate(step.shares):
                if not regrouped and all((rank, index) in step.acked for index in range(self._replicas)):
                    self._backlog.ack(share)
                else:
                    self._backlog.give_back(share)
        self._steps.clear()
        self._standings.rewind()

    def _next(self, consumer: Consumer, flush: bool) -> Offer | None:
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
            if self._final or len(self._fields) < self._replicas:
                return None
            if not (shares := self._backlog.pick(consumer.options, flush, self._nodes)):
                return None
            id = self._next_id
            step = self._steps[id] = Step(id, shares)
            self._formed += 1
        return Offer(self._share(step, seat[0]), step.id)

    def confirm(self, consumer: Consumer, lease: Lease) -> None:
        """Pin its step or loss. But if an earlier lease has not landed yet, void the later ones, to keep the order."""
        untaken = [other for other in consumer.leases.values() if other.untaken]
        if lease in untaken[1:]:
            untaken[0].overtaken = True
            for later in untaken[1:]:
                self.void(consumer, later)
        elif (loss := lease.loss) is not None:
            if loss.step is None:
                self._ledger.set_loss(loss.id, loss.why, [], lease.step)
        elif (step := self._step(lease)).id not in self._ledger.steps:
            self._ledger.set_step(step.id, step.shares)
            step.acked = self._standings.acked[step.id]

    def take(self, consumer: Consumer, lease: Lease) -> None:
        if lease.untaken:
            self.confirm(consumer, lease)
        self._declined.discard(_seat_of(consumer.options))
        super().take(consumer, lease)

    def ack(self, consumer: Consumer, lease: Lease) -> None:
        self.confirm(consumer, lease)
        step = self._step(lease)
        self._standings.note("acked", [_seat_of(consumer.options)], step.id)
        self._conclude_if_acked(step)
        self._go_on_without_departed()

    def raised(self, consumer: Consumer, loss: Loss) -> None:
        self._standings.note("raised", [_seat_of(consumer.options)], loss.id)
        self._conclude_if_raised(loss)
        self._go_on_without_departed()

    def reject(self, samples: Sequence[Sample]) -> None:
        """With replicas, they are dropped only once the step is over: the other seats must get the same samples."""
        if self._replicas == 1:
            self._backlog.reject(samples)
        else:
            self._ledger.doom(samples, "rejected")

    def give_back(self, consumer: Consumer, lease: Lease) -> None:
        """A replica's seats share their attempts: samples are charged only when one gets ahead of the others."""
        if lease.used and lease.loss is None:
            step, seat = self._step(lease), _seat_of(consumer.options)
            step.tries[seat] += 1
            if all(
                step.tries[seat[0], index] < step.tries[seat] for index in range(self._replicas) if index != seat[1]
            ):
                self._backlog.charge(step.shares[seat[0]], consumer.options.max_attempts)
        elif lease.state is State.TAKEN and lease.loss is None:
            self._declined.add(_seat_of(consumer.options))
        for later in consumer.leases.values():
            if later.untaken and _turn(later.step, later.loss) > _turn(lease.step, lease.loss):
                self.void(consumer, later)

    def recall(self) -> None:
        for step in self._steps.values():
            if step.id >= self._ledger.next_step and self._backlog.is_spoiled(step.samples):
                self._dissolve(step.id)
                return

    def rewind(self) -> None:
        """Pinned steps are formed again too, if they have a newer sample and no seat has got anywhere with them."""
        leases = (lease for consumer in self._consumers for lease in consumer.leases.values())
        begun = [lease.step or 0 for lease in leases if lease.confirmed or lease.state is State.TAKEN]
        last_begun = max([*begun, *(step.id for step in self._steps.values() if step.acked)], default=-1)
        doomed, steps = self._ledger.doomed.keys(), [step for step in self._steps.values() if step.id > last_begun]
        if spoiled := [step.id for step in steps if not doomed.isdisjoint(step.samples)]:
            for id in [id for id in self._ledger.steps if id >= spoiled[0]]:
                self._ledger.set_step(id, [])
            self._dissolve(spoiled[0])

    def _may_end(self, consumer: Consumer) -> bool:
        if len(self._fields) < self._replicas:
            return False
        if self._reuses and not self._final:  # the open steps will put samples back
            awaited = (seat for step in self._steps.values() for seat in self._all_seats() if seat not in step.acked)
            if any(seat not in self._seats or not self._is_idle(self._seats[seat]) for seat in awaited):
                return False
        self._final = True
        return True

    def explain(self) -> list[str]:
        facts = []
        if absent := self._some_not_in(self._seats):
            facts.append(f"there is no consumer as {'; '.join(absent[:8])}{'; ...' * (len(absent) > 8)}")
        if (step := next(iter(self._steps.values()), None)) is not None and step.acked:
            late = self._some_not_in(step.acked)
            facts.append(f"step {step.id} is not yet acknowledged by {'; '.join(late[:8])}")
        if self._doubted:
            ahead = "; ".join(map(self._name, sorted(self._doubted)[:8]))
            unheard = self._some_not_in(self._standings.rejoined)
            facts.append(
                f"{ahead} is ahead since the engine restarted, and waits for {'; '.join(unheard[:8])} to join again "
                "or ask for a batch"
            )
        return facts

    @property
    def _next_id(self) -> int:
        return max(self._ledger.next_step, next(reversed(self._steps), -1) + 1)

    def _resolve_doubt(self, seat: Seat, resumes: bool) -> None:
        """End the doubt about the seats that are ahead, if this seat's joining shows whether the job restarted too."""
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

    def _go_on_without_departed(self) -> None:
        """A rank has finished a step while the only ones missing had left cleanly. So the job did not start again."""
        standings = self._standings
        if self._doubted and self._is_everyone(standings.rejoined | standings.departed):
            self._doubted.clear()
            standings.note("decided", standings.rejoined)
            self._review(None)

    def _review(self, changed: Sequence[Consumer] | None) -> None:
        for step in list(self._steps.values()):
            self._conclude_if_acked(step)
        for loss in list(self._placed):
            self._conclude_if_raised(loss)
        self.dispatch(changed)

    def _place_losses(self, options: ConsumeOptions) -> None:
        """New losses go after every step that is formed, since some ranks may have had those already."""
        for loss in self._backlog.unoffered:
            if options.on_lost == "skip":
                self._ledger.set_loss(loss.id, None, [])
            else:
                self._placed[loss] = self._next_id
                self._formed += 1
        self._backlog.unoffered.clear()

    def _is_everyone(self, seats: set[Seat]) -> bool:
        return len(seats) >= self._ranks * self._replicas and seats.issuperset(self._all_seats())

    def _all_seats(self) -> Iterator[Seat]:
        return ((rank, index) for rank in range(self._ranks) for index in range(self._replicas))

    def _some_not_in(self, seats: Container[Seat]) -> list[str]:
        return [self._name(seat) for seat in islice((seat for seat in self._all_seats() if seat not in seats), 9)]

    def _name(self, seat: Seat) -> str:
        replica, part = divmod(seat[1], self._parts)
        within = f", replica_rank {replica}" * (self._replicas > self._parts) + f", cp_rank {part}" * (self._parts > 1)
        return f"rank {seat[0]}{within}"

    def _step(self, lease: Lease) -> Step:
        assert lease.step is not None
        return self._steps[lease.step]

    def _share(self, step: Step, rank: int) -> list[Sample]:
        """A rank's share, without the samples that were dropped since the step formed, or the rest of their groups."""
        share = step.shares[rank]
        broken = dict.fromkeys(self._backlog.ready.broken(share))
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
            self._backlog.ack(step.samples)

    def _conclude_if_raised(self, loss: Loss) -> None:
        if self._is_everyone(self._standings.raised.get(loss.id, set())) and not self._doubted:
            del self._placed[loss]
            self._ledger.set_loss(loss.id, None, [])

    def _dissolve(self, first: int) -> None:
        """Undo the steps from `first` on, and the losses among them, which nobody has taken."""
        losses = [loss for loss, place in self._placed.items() if place >= first and loss.step is None]
        for consumer in self._seats.values():
            for lease in consumer.leases.values():
                later = lease.loss in losses if lease.loss else lease.step is not None and lease.step >= first
                if lease.untaken and later:
                    self.void(consumer, lease)
        for loss in losses:
            del self._placed[loss]
        self._backlog.unoffered[:0] = losses
        for id in [id for id in self._steps if id >= first]:
            self._backlog.give_back(self._steps.pop(id).samples)
