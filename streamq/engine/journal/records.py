"""What a journal holds: images of streams, and the changes since. Sets of fields or tasks are hexadecimal masks."""

from __future__ import annotations

import msgspec

from streamq.protocol import Tags
from streamq.units.format import Column
from streamq.units.place import Place


class Record(msgspec.Struct, array_like=True, tag=True):
    pass


class TaskImage(msgspec.Struct):
    name: str
    admitted: int
    acked: int
    redelivered: int
    dropped: dict[str, int]
    attempts: dict[str, int]


class StreamImage(Record):
    """Starts a stream afresh. Its `Units`, then its `Samples`, follow."""

    stream: str
    declared: list[str] | None
    keep: bool | None
    durable: bool | None
    closed: bool
    failure: str | None
    seq: int
    written: tuple[int, int, int]  # units, samples, bytes
    columns: list[Column]  # in the order of their bits
    tasks: list[TaskImage]  # likewise


class UnitImage(msgspec.Struct, array_like=True, gc=False):
    rows: int
    mask: str
    place: Place | None  # None if it was lost


class Units(Record):
    stream: str
    units: list[UnitImage]


class SampleImage(msgspec.Struct, array_like=True, gc=False):
    key: str
    seq: int
    parts: list[int]  # unit index, row, ...
    tags: Tags | None
    version: int | None
    grown: list[str]
    done: str


class Samples(Record):
    stream: str
    samples: list[SampleImage]


class Receipts(Record):
    """Commits that were applied, by writer, whose answers may not have arrived."""

    commits: dict[str, list[int]]


class Whole(Record):
    """The images before this are complete. A journal without it is damaged."""


class Configured(Record):
    stream: str
    tasks: list[str]  # all of them, in the order of their bits
    declared: list[str] | None
    keep: bool | None


class Put(Record):
    stream: str
    place: Place | None  # None if it has tags only
    layout: bytes
    keys: list[str]
    tags: list[Tags | None] | None
    versions: list[int | None] | None


class Done(Record):
    stream: str
    task: str
    keys: list[str]
    dropped: str | None  # the reason, or None for an acknowledgement


class Tried(Record):
    stream: str
    task: str
    keys: list[str]


class Deleted(Record):
    stream: str
    keys: list[str]


class Finished(Record):
    stream: str
    failure: str | None


class Moved(Record):
    old: Place
    new: Place


AnyRecord = (
    StreamImage | Units | Samples | Receipts | Whole | Configured | Put | Done | Tried | Deleted | Finished | Moved
)
