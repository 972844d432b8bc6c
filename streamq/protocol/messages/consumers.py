"""One consumer, on a connection of its own."""

from typing import Annotated, Any, Literal

import msgspec

from streamq.protocol.messages.base import (
    Call,
    Count,
    Failure,
    Message,
    Name,
    Positive,
    Seconds,
)


class ConsumeOptions(msgspec.Struct, frozen=True, kw_only=True):
    fields: list[Name]
    task: Name = "default"
    batch_size: Positive | None = None
    slots: Positive | None = None
    prefetch: Count = 1
    lease_timeout: Annotated[float, msgspec.Meta(gt=0)] | None = None
    max_attempts: Positive = 3
    on_lost: Literal["raise", "skip"] = "raise"
    on_incomplete: Literal["raise", "drop"] = "raise"
    finish_grace: Seconds = 30.0
    drop_last: bool = False
    group_by: Name | None = None
    group_size: Positive | None = None
    group_deadline: Annotated[float, msgspec.Meta(gt=0)] | None = None
    group_policy: Literal["raise", "drop", "partial"] = "raise"
    max_tokens: Positive | None = None
    length_field: Name | None = None
    rank: Count | None = None
    world_size: Annotated[int, msgspec.Meta(gt=0, le=65536)] | None = None
    replica_rank: Count | None = None
    replica_size: Annotated[int, msgspec.Meta(gt=0, le=1024)] | None = None
    cp_rank: Count | None = None
    cp_size: Annotated[int, msgspec.Meta(gt=0, le=1024)] | None = None
    cp_split: Literal["contiguous", "zigzag"] | None = None
    max_staleness: Count | None = None
    on_stale: Literal["drop", "keep"] = "drop"
    selector: Name = "fifo"
    selector_options: dict[str, Any] = {}
    seed: int | None = None
    max_uses: Positive = 1
    capacity: Positive | None = None
    max_wait: Seconds | None = None
    batches_per_version: Positive | None = None


class Resumed(msgspec.Struct, array_like=True):
    """Where a consumer stood when its engine stopped."""

    held: Annotated[list[int | None], msgspec.Meta(max_length=65536)]  # the steps of what become leases 1 and up
    next_step: int  # it has acknowledged the other steps before this
    catalog: str = ""  # that it last spoke to
    alarm: int = 0  # the last that it raised


class Consume(Call):
    """Answered with a warning for the consumer's log, or None."""

    stream: Name
    options: ConsumeOptions
    vendor: str | None = None
    resumed: Resumed | None = None
    node: int | None = None  # set by the engine: the one whose memory the consumer shares
    catalog: str = ""  # that its client knew the stream in


class Want(Message):
    """The user is, or is no longer, waiting for a batch."""

    waiting: bool


class Confirm(Call):
    """Answered with whether the user may take this batch, which may have gone stale or be out of step."""

    lease: int


class Reject(Call):
    lease: int
    keys: list[Name]


class Take(Message):
    """The batch went to the user: from here on, giving it back costs an attempt."""

    lease: int
    used: bool = True  # unless a loader's worker has taken it ahead of the trainer


class Use(Message):
    """Whether giving back a batch that was taken costs an attempt."""

    lease: int
    used: bool


class Settle(Call):
    """End a lease. Its slot is a credit again."""

    lease: int
    outcome: Literal["ack", "retry"]


class HostOnly(Message):
    """This consumer cannot copy from HBM after all."""


class WhyWaiting(Call):
    pass


class Lost(Message):
    """A `SampleLost` to raise. It is leased like a batch, so that exactly one consumer raises it, or each rank once."""

    lease: int
    failure: Failure
    alarm: int = 0


class Undeliverable(Message):
    """A lease whose units cannot be brought within the consumer's reach."""

    lease: int
    failure: Failure


class End(Message):
    """The wait is over with no batch: the stream has ended, or `failure` says why not."""

    failure: Failure | None = None


class Revoke(Message):
    """Settle this lease if the user has not taken it: another consumer needs it more."""

    lease: int
