"""Waiting for something to happen in a stream, and the listings that answer."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec

from streamq.protocol.messages.base import (
    Call,
    Count,
    Message,
    Name,
    Positive,
    Seconds,
    Tags,
)


class Watch(Call):
    """A request that the engine answers when it can, or fails with `Timeout`."""

    stream: Name
    timeout: Seconds | None


class Follow(Watch):
    """Answered with a plan of chunks, or False at the end. `Withdraw(follower)` lets go of the sample."""

    follower: int
    key: Name
    field: Name
    offset: Count


class Pace(Watch):
    """Answered with the version. `Withdraw(id)` ends the permit."""

    samples: Positive


class ListTags(Watch):
    since: Annotated[str, msgspec.Meta(max_length=64)] | None
    wait: bool


class ListAbandoned(Call):
    """Answered with a `Listing`."""

    stream: Name


class Listing(msgspec.Struct, array_like=True):
    tags: dict[str, Tags]
    removed: list[str]
    cursor: str
    whole: bool


class Part(Message):
    """The start of a long `Listing`, ahead of the reply that has the rest."""

    id: int
    tags: dict[str, Tags]
    removed: list[str]


class ListDrops(Watch):
    since: Count
    wait: bool


class Drop(msgspec.Struct, array_like=True):
    task: str
    reason: str
    keys: list[str]
    tags: list[Tags]
    group: Any
    detail: str | None = None


class Drops(msgspec.Struct, array_like=True):
    drops: list[Drop]
    cursor: int
    missed: int
