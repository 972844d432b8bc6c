"""Opening, changing and saving streams."""

from typing import Annotated, NamedTuple

import msgspec

from streamq.protocol.messages.base import (
    Call,
    Count,
    Keys,
    Loose,
    Message,
    Name,
)


class Attach(Call):
    """Answered with the stream's id, and whether it is durable."""

    stream: Name
    tasks: Keys | None = None
    keep: bool | None = None
    durable: bool | None = None
    loose: Loose | None = None
    replicas: Annotated[int, msgspec.Meta(ge=1, le=2)] | None = None
    create: bool = True
    keep_last: Count | None = None
    schema: dict[Name, Name] | None = None  # dtypes, by field


class Declared(Message):
    """A stream's `schema`, to each client that has it open."""

    stream_id: str
    dtypes: dict[str, str]


class ListStreams(Call):
    """Answered with their names."""


class DeleteStream(Call):
    """Answered with whether there was one."""

    stream: Name


class StreamDeleted(Message):
    """To each client that has it open."""

    stream: str
    stream_id: str


class Delete(Call):
    stream: Name
    keys: list[Name]
    fields: list[Name] | None = None  # or else the whole samples


class Finish(Call):
    stream: Name
    failure: str | None = None


class Advance(Call):
    stream: Name
    version: int
    rewind: bool = False
    reached: int | None = None  # by this client's earlier calls, which may have been on another connection


class Dismiss(Call):
    """Every task drops these samples, with their groups."""

    stream: Name
    keys: list[Name]
    reason: Name


class Checkpoint(Call):
    """Answered with a `Shortfall`."""

    path: bytes
    streams: Keys | None = None
    job: Name | None = None  # or else this job's loose streams


class Shortfall(NamedTuple):
    """What a checkpoint lacks, as it is lost."""

    samples: int
    streams: list[str]
    older: str | None  # the folder in it that keeps the checkpoint which it replaced, if that has any of them


class Restore(Call):
    """Answered with the names of the checkpoint's streams that were left alone, as other jobs'."""

    path: bytes
    streams: Keys | None = None
    job: Name | None = None  # or else its loose streams, as this job's. The job's others are emptied
    in_place: bool = False  # read the bytes from its files, for an engine that is there only to show them
