"""What the drop-in for TransferQueue asks of its key-value tables."""

import msgspec

from streamq.protocol.jobs import SHARED
from streamq.protocol.messages.base import (
    Call,
    Name,
    Positive,
    Tags,
)
from streamq.protocol.messages.watches import (
    Watch,
)


class Describe(Call):
    """Answered with a `Description`."""

    stream: Name
    keys: list[Name]


class Description(msgspec.Struct, array_like=True):
    fieldsets: list[list[str]]
    fields: list[int | None]  # for each key, an index into `fieldsets`, or None if it is absent
    tags: list[Tags | None]
    indexes: list[int]  # the position of each sample's first write among its stream's writes, or -1


class Locate(Call):
    """Answered with the key of each of these indexes, or None."""

    stream: Name
    indexes: list[int]


class Survey(Call):
    """Answered with a `Census`, or None if the stream has never been written to."""

    stream: Name
    fields: list[Name]
    task: Name | None


class Census(msgspec.Struct, array_like=True):
    indexes: list[int]  # of every sample
    written: dict[str, list[bool]]  # for those of the fields that the stream knows
    claimed: list[bool]
    created: int  # samples, with those that have gone


class Claim(Watch):
    """Take a batch for one of the drop-in's tasks. Answered with its keys, if any, and their `Description`."""

    task: Name
    ticket: Name  # a repeat of it gets the same batch
    fields: list[Name]
    size: Positive
    group: Positive
    wait: bool


class Unclaim(Call):
    """Undo a task's `Claim`s, or every task's."""

    stream: Name
    task: Name | None


class Alarm(Call):
    """A put was refused for lack of room. The next `ListLoose` of its job's other clients fails, and says why."""

    why: str
    job: Name = SHARED


class ListLoose(Call):
    """Answered with the names of a job's loose streams that have been written to."""

    job: Name = SHARED


class ClearUnlinked(Call):
    """Delete the public keys whose links have all gone, and the `stale` ones that have none. Answered with them."""

    stream: Name
    stale: list[Name]


class Inspect(Call):
    """Answered with an `Inspected` for each key, or None."""

    stream: Name
    keys: list[Name]
    fields: list[Name]  # to stamp


class Inspected(msgspec.Struct, array_like=True):
    fields: list[str]
    unfinal: list[str]
    links: dict[str, str]
    stamp: int
