"""Asking for samples, and the plans that say where their bytes are."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec

from streamq.protocol.messages.base import (
    Bounds,
    Call,
    Count,
    Loose,
    Message,
    Name,
    Positive,
    Tags,
)
from streamq.protocol.messages.places import Holder, Location, OnDisk
from streamq.protocol.messages.pools import OfferPool


class Inbox(msgspec.Struct, array_like=True):
    """The nodes that have a connection to a reader, and what they know it by."""

    secret: Annotated[bytes, msgspec.Meta(max_length=64)]
    nodes: list[int]


class Get(Call):
    stream: Name
    keys: list[Name]
    fields: list[Name] | None
    vendor: str | None = None  # whose cards' HBM the reader can copy from
    if_common: bool = False  # leave out the fields that some sample lacks
    scan: int = 0  # whose page the keys are on
    unfinal: bool = False  # also read what an `Update` has hidden
    ranges: dict[Name, Annotated[list[Bounds], msgspec.Meta(min_length=1)]] = {}  # for all the keys, or for each
    ranged: bool = False  # as in `Plan`
    inbox: Inbox | None = None  # one of these nodes may answer in the catalog's place


class Scan(Call):
    """Answered with the next `Page`, which is lent until `Withdraw(id)`. `Withdraw(scan)` ends the scan."""

    stream: Name
    scan: Positive
    begin: bool
    samples: Positive
    nbytes: Positive | None = None  # roughly, as they were put
    order: Literal["oldest", "newest", "leaving"] = "oldest"  # "leaving" has no end, until it begins as "oldest"
    keys: Annotated[list[Name], msgspec.Meta(max_length=1024)] | None = None
    standings: bool = False


class Found(msgspec.Struct, array_like=True, gc=False):
    key: str
    fields: int  # an index into the page's `fieldsets`
    tags: Tags | None
    dropped: bool  # by some task
    failure: str | None
    standings: dict[str, str] | None  # by task, in words


class Page(msgspec.Struct, array_like=True):
    found: list[Found]
    fieldsets: list[list[str]]
    columns: Sequence[tuple[str, int, str]]  # the stream's: name, kind, dtype
    ahead: int  # samples that the scan has yet to look at
    held: int  # by the stream
    missed: int  # that gave way to writers, since the last page
    fresh: bool  # the engine did not know of this scan
    closed: bool
    consumed: bool  # the stream has an open consumer
    nbytes: int = 0  # as in `Scan`, if that asked
    loose: Loose | None = None


class Piece(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """`count` rows of a unit, from `row` on, supply some fields of the batch's rows from `at` on."""

    unit: int
    fieldset: int
    row: int
    at: int
    count: int


class Chunked(msgspec.Struct, array_like=True):
    """The batch's row `at` has its `column` in parts: one piece of count 1 each, in order, with that `at`."""

    at: int
    column: str
    sealed: bool
    runs: list[int]  # for each run of chunks with one length and one version: where it ends, and that length
    versions: list[int | None]  # of each run
    left_out: tuple[Count, Count] = (0, 0)  # items before the first piece and after the last, which no range has


def chunks_in(runs: Sequence[int], versions: Sequence[int | None], start: int = 0) -> Iterator[tuple[int, int, Any]]:
    """The offset, length and version of each chunk, where the first run begins at `start`."""
    for end, length, version in zip(runs[::2], runs[1::2], versions, strict=True):
        yield from ((offset, length, version) for offset in (range(start, end, length) if length else [start]))
        start = end


class Plan(Message, frozen=True):  # type: ignore[misc]  # msgspec allows what dataclasses do not
    """Where a batch's bytes are. `id` is the `Get` or the lease; the units are pinned until `Release(id)`."""

    id: int
    keys: list[str]
    tags: list[Tags | None]
    versions: list[int | None]
    columns: list[tuple[str, int, str]]  # name, kind, dtype
    fieldsets: list[list[int]]  # indexes into columns
    pieces: list[Piece]  # in the order of `at`
    units: list[Location]
    pools: list[OfferPool] = []
    chunks: list[Chunked] = []
    shared: list[int] = []  # indexes of units whose rows each serve many samples, with a piece of count 1 for each
    step: int | None = None
    group_by: str | None = None
    holders: list[Holder] = []  # of the units that are `AtNode`, which come last
    stored: list[int] = []  # for the reader's store: the ids of its own units, which come first
    readers: int = 1  # on the reader's node, that get these same samples
    ranged: bool = False  # its reader wants only ranges of some rows, so it fetches what it needs of them


class Release(Message):
    """The reader no longer touches the units of this plan."""

    read: int
    paths: tuple[tuple[Name, Count], ...] = ()  # the drivers that landed it, and the bytes that each moved


class Suspect(Call):
    """The reader could not read a unit from disk. Answered with whether the engine can."""

    location: OnDisk


class Unreachable(Call):
    """The reader could not read from a node. Answered with whether that node is still in the cluster."""

    node: int
