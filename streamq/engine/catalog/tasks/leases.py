"""Consumers, and the batches that they hold."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from streamq.engine.catalog.ledger import Loss
from streamq.engine.catalog.samples.sample import Sample
from streamq.errors import ProtocolError
from streamq.protocol.messages import ConsumeOptions


class State(enum.Enum):
    PREFETCHED = enum.auto()
    REVOKED = enum.auto()  # asked back, though the user may take it before the request arrives
    TAKEN = enum.auto()
    EXPIRED = enum.auto()  # its samples have gone back, but it still occupies a slot


_UNTAKEN = (State.PREFETCHED, State.REVOKED)
_TRANSITIONS = {
    (State.PREFETCHED, "take"): State.TAKEN,
    (State.PREFETCHED, "revoke"): State.REVOKED,
    (State.PREFETCHED, "expire"): State.EXPIRED,
    (State.REVOKED, "take"): State.TAKEN,
    (State.REVOKED, "expire"): State.EXPIRED,
    (State.TAKEN, "expire"): State.EXPIRED,
    (State.EXPIRED, "take"): State.EXPIRED,
}


@dataclass(eq=False, slots=True)
class Lease:
    id: int
    samples: list[Sample]
    loss: Loss | None = None
    step: int | None = None  # for a loss, the step that it is raised before
    used: bool = False  # the user has looked at it, so giving it back costs an attempt
    confirmed: bool = False  # the user is about to take it
    overtaken: bool = False  # its rank asked to take a later lease before this one had landed
    state: State = State.PREFETCHED
    deadline: float | None = None

    @property
    def untaken(self) -> bool:
        return self.state in _UNTAKEN

    def apply(self, event: str) -> None:
        if (self.state, event) not in _TRANSITIONS:
            raise ProtocolError(f"cannot {event} a lease that is {self.state.name.lower()}")
        self.state = _TRANSITIONS[self.state, event]


@dataclass(eq=False, slots=True)
class Consumer:
    peer: int
    options: ConsumeOptions
    node: int | None = None
    leases: dict[int, Lease] = field(default_factory=dict)
    issued: int = 0
    ended: bool = False  # it has been told that there are no more batches

    @property
    def untaken(self) -> int:
        return len([lease for lease in self.leases.values() if lease.state in _UNTAKEN]) if self.leases else 0

    @property
    def has_slot(self) -> bool:
        return self.options.slots is None or len(self.leases) < self.options.slots

    def lease(self, id: int) -> Lease:
        if id not in self.leases:
            raise ProtocolError(f"there is no lease {id}")
        return self.leases[id]

    def issue(self, samples: list[Sample], loss: Loss | None = None, step: int | None = None) -> Lease:
        self.issued += 1
        self.ended = False
        lease = self.leases[self.issued] = Lease(self.issued, samples, loss, step)
        return lease

    def start_clock(self, lease: Lease, now: float) -> None:
        if self.options.lease_timeout is not None and lease.state is not State.EXPIRED:
            lease.deadline = now + self.options.lease_timeout
