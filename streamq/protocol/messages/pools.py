"""A producer's pool of HBM, on a connection of its own."""

from typing import Any

from streamq.protocol.messages.base import (
    Call,
    Count,
    Message,
    Positive,
)
from streamq.protocol.messages.places import Fabric, InArena


class OfferPool(Call):
    pool: str
    vendor: str
    card: str
    nbytes: Positive
    handle: dict[str, Any] | None
    fabric: Fabric | None = None
    pid: int = 0  # for messages


class Evacuate(Call):
    """Answered when nothing in the pool is needed any more."""


class CopyOut(Message):
    """To the owner: copy a tail into the arena."""

    job: int
    offset: int
    to: InArena


class CopiedOut(Message):
    job: int
    failure: str | None


class Vacated(Message):
    """To the owner: this range is free."""

    offset: int
    nbytes: int


class SendRanges(Message):
    """From a reader, through the engine, to the owner."""

    pool: str
    link: str
    ranges: list[tuple[Count, Count]]
