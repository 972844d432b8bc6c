"""Getting space in the arena, and committing the unit that was written there."""

from typing import Annotated

import msgspec

from streamq.protocol.messages.base import (
    ByteCount,
    Call,
    Count,
    Keys,
    Message,
    Name,
    Positive,
    Tags,
)
from streamq.protocol.messages.places import InPool


class Reserve(Call):
    """Wait for arena space. Answered with its offset and epoch. A `divisible` request stands for several puts."""

    stream: Name
    nbytes: Positive
    keys: Keys
    create: bool
    divisible: bool


class TakeSlab(Call):
    """Ask for space ahead of need. Answered at once, with its offset or None."""

    nbytes: Positive


class GiveBack(Message):
    """Return what is left of a grant, from `offset` on."""

    offset: int


class Recall(Message):
    """Give back unused slab space."""


class WhyFull(Call):
    """Answered with the reason for the wait if `ticket` is waiting for space, else None."""

    ticket: int


class Stalled(Message):
    """This client's puts are waiting for room, which it should log."""

    why: str


class Chunk(msgspec.Struct, array_like=True):
    offset: Count | None  # None is the end, wherever that is
    length: Count
    form: Name
    streak: tuple[int, Count] | None = None  # a number that its writer has drawn, and how many chunks had it before


class Merge(msgspec.Struct, array_like=True):
    """The row has the last `length` items of a field again: all the chunks of a streak, joined."""

    length: Positive
    streak: tuple[int, Count]


class Edit(msgspec.Struct, array_like=True):
    """What a row does, beyond writing its fields whole."""

    append: dict[Name, Chunk] | None = None
    seal: list[Name] | None = None
    seal_all: bool = False
    failure: str | None = None
    restart: list[Name] | None = None  # fields to empty first
    same: bool | None = None  # whether chunks that repeat earlier ones have equal values, once the writer has looked
    merge: dict[Name, Merge] | None = None
    prefixes: dict[Name, Chunk] | None = None  # the complete values that the chunks follow, each described as a chunk
    stamp: str = ""  # of those values, when the writer read them


class Fork(msgspec.Struct, array_like=True, tag=True):
    """The keys are new, and begin with this one's values."""

    key: Name
    fields: list[Name] | None = None


class Link(msgspec.Struct, array_like=True, tag=True):
    """The keys read these fields from this key of their job's public table."""

    key: Name
    fields: Keys


class Update(msgspec.Struct, array_like=True, tag=True):
    """The write is refused unless its fields still have these stamps. If not `final`, they then count as unwritten."""

    stamps: list[int]
    final: bool


Intent = Fork | Link | Update


class Blob(msgspec.Struct, array_like=True, gc=False):
    """A large value of a commit, which equal ones share. Those that it brings lie ahead of its unit, in order."""

    digest: Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
    nbytes: Count  # 0 if it is only referred to
    put_bytes: ByteCount
    users: Annotated[list[tuple[Count, Name]], msgspec.Meta(min_length=1)]  # row, field
    unit_id: int = 0  # set by the node that takes it in


class Commit(Call):
    """Apply the unit written at the front of a grant, whole or not at all."""

    stream: Name
    offset: Count
    nbytes: Positive
    layout: bytes
    keys: Keys
    tags: list[Tags | None] | None
    versions: list[int | None] | None
    create: bool
    tail: InPool | None = None  # the rest of the unit, if `nbytes` is only its head
    writer: tuple[str, int] | None = None  # who sends it, and the oldest of their calls that has no answer yet
    lengths: bytes = b""  # int64: the first dimension of each row, for one ragged column after another
    edits: list[Edit | None] | None = None
    shared: bool = False  # the unit has one row, for all the keys
    describe: bool = False  # answer with the keys' `Description`
    unit_id: int = 0  # set by the store that relays it
    unit: bytes = b""  # from a client with no store: the unit itself, if it was too small to be worth a push
    permits: list[int | None] | None = None  # the `Pace` in whose block each row was written
    blobs: list[Blob] = []
    saved_bytes: ByteCount = 0  # by storing the unit's integers narrow
    intent: Intent | None = None

    @property
    def rows(self) -> int:
        return 1 if self.shared else len(self.keys)
