"""Waiting for something to happen in a stream, and the listings that answer."""

from typing import Annotated, Any, NamedTuple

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
    """Answered with `TagChanges`."""

    stream: Name


class TagChanges(NamedTuple):
    """A stream's keys at one moment. To keep a copy: clear it if `whole`, forget `removed`, update with `tags`."""

    tags: dict[str, Tags]  # all the tags of each key that is new or has changed, in the order of creation
    removed: list[str]
    cursor: str
    whole: bool


class Part(Message):
    """The start of long `TagChanges`, ahead of the reply that has the rest."""

    id: int
    tags: dict[str, Tags]
    removed: list[str]


class ListDrops(Watch):
    since: Count
    wait: bool


class Drop(NamedTuple):
    """Samples that a task gave up. `group` is set on exactly one drop of each group that it gave up."""

    task: str
    reason: str
    keys: list[str]
    tags: list[Tags]
    group: Any
    detail: str | None = None  # what `mark_failed` said


class Drops(NamedTuple):
    drops: list[Drop]
    cursor: int
    missed: int  # drops after the given cursor that are no longer remembered
