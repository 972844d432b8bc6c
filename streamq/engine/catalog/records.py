"""What a journal holds: images of streams, and the changes since. Sets of fields or tasks are hexadecimal masks."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec

from streamq.protocol.messages import MESSAGE_BYTES_MAX, Blob, Commit, Drop, Edit, Intent, Loose, Tags
from streamq.units.format import Column
from streamq.units.place import Place

Tally = Annotated[int, msgspec.Meta(ge=-(1 << 56), le=1 << 56)]  # counting on from it cannot overflow
Seat = tuple[int, int]  # rank, replica_rank
RankEvent = Literal["acked", "raised", "rewound", "rejoined", "decided", "left", "returned"]


class Record(msgspec.Struct, array_like=True, tag=True):
    pass


class TaskImage(msgspec.Struct):
    name: str
    admitted: Tally
    acked: Tally
    redelivered: Tally
    dropped: dict[str, Tally]
    attempts: dict[str, Tally]
    reused: Tally
    uses: dict[str, Tally]
    groups: dict[str, Tally]
    gaps: dict[str, tuple[int, int]]  # vacant, owed
    steps: dict[Tally, list[list[str]]]
    next_step: Tally
    trained: int
    rejected: list[str]
    alarms: dict[Tally, tuple[str, list[str]]]  # why, keys
    last_alarm: Tally = 0
    alarm_steps: dict[Tally, Tally] = {}  # as in `Alarmed`
    ranks: list[tuple[RankEvent, list[Seat], Tally]] = []  # as in `Ranked`
    reasons: dict[str, str] = {}  # of those in `rejected`, where it is not "rejected"
    unseen: list[Drop] = []
    grouping: str = ""  # as in `Dealt`
    fields: list[str] = []  # as in `Needed`


class StreamImage(Record):
    """Starts a stream afresh. Its `Units`, then its `Samples`, follow."""

    stream: str
    declared: list[str] | None
    keep: bool | None
    durable: bool | None
    closed: bool
    failure: str | None
    seq: Tally
    written: tuple[Tally, Tally, Tally]  # units, samples, bytes
    columns: list[Column]  # in the order of their bits
    tasks: list[TaskImage]  # likewise
    version: int
    newest_version: int | None
    drops: list[Drop]  # the latest
    drop_count: Tally
    loose: Loose | None = None
    replicas: int | None = None
    id: str = ""
    own: bool = False  # in a checkpoint: the client that took it had this stream open, or named it
    keep_last: int | None = None
    dtypes: dict[str, str] = {}
    created: Tally = 0  # samples
    recorders: Tally = 0  # as in `Configured`


class UnitImage(msgspec.Struct, array_like=True, gc=False):
    rows: Annotated[int, msgspec.Meta(gt=0, le=MESSAGE_BYTES_MAX // 2)]  # each had a key in one commit
    mask: str
    place: Place | None  # None if it was lost
    shared: bool
    measured: tuple[str, ...]
    lengths: bytes
    digest: bytes = b""
    put_bytes: Tally | None = None


class Units(Record):
    stream: str
    units: list[UnitImage]


class ChunksImage(msgspec.Struct, array_like=True):
    form: str
    sealed: bool
    bounds: list[int]
    rows: list[tuple[int, int]]  # unit index, row
    versions: list[int | None]  # of each run; or with no `runs`, of each row
    author: tuple[str, int | None] | None = None  # writer, permit
    restarted: bool = False
    since: str = "0"
    runs: list[Tally] = []
    ousted: list[tuple[str, int | None]] = []
    base: Tally = 0


class ExtraImage(msgspec.Struct, array_like=True):
    masks: list[str]  # the sample's own; then those of `Extra`, in order
    links: dict[str, str]
    was_linked: bool


class SampleImage(msgspec.Struct, array_like=True, gc=False):
    key: str
    seq: int
    parts: list[int]  # unit index, row, ...
    tags: Tags | None
    version: int | None
    grown: list[str]
    done: str
    chunked: dict[str, ChunksImage] | None
    failure: str | None
    newest: int | None = None
    blobs: dict[str, list[int]] | None = None  # unit indexes
    extra: ExtraImage | None = None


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
    loose: Loose | None = None
    replicas: int | None = None
    keep_last: int | None = None
    dtypes: dict[str, str] = {}  # of `schema=`
    recorders: Tally = 0  # while it has any, what every task is done with stays until it is `Deleted`


class Put(Record):
    stream: str
    place: Place | None  # None if it has tags only
    layout: bytes
    keys: list[str]
    tags: list[Tags | None] | None
    versions: list[int | None] | None
    lengths: bytes
    edits: list[Edit | None] | None
    shared: bool
    writer: str = ""
    permits: list[int | None] | None = None
    blobs: list[tuple[Blob, Place | None]] = []  # one that was held already has its earlier place
    saved_bytes: Tally = 0
    intent: Intent | None = None

    @classmethod
    def of(cls, c: Commit, place: Place | None, writer: str, blob_places: list[Place | None]) -> Put:
        put = cls(c.stream, place, c.layout, c.keys, c.tags, c.versions, c.lengths, c.edits, c.shared, writer)
        put.permits, put.blobs, put.saved_bytes = c.permits, list(zip(c.blobs, blob_places, strict=True)), c.saved_bytes
        put.intent = c.intent
        return put

    def commit(self) -> Commit:
        commit = Commit(0, self.stream, 0, 0, self.layout, self.keys, self.tags, self.versions, True)
        commit.lengths, commit.edits, commit.shared = self.lengths, self.edits, self.shared
        commit.blobs, commit.saved_bytes = [blob for blob, _ in self.blobs], self.saved_bytes
        commit.intent = self.intent
        return commit


class Done(Record):
    stream: str
    task: str
    keys: list[str]
    dropped: str | None  # the reason, or None for an acknowledgement
    group: Any  # that was given up, or delivered in part


class Tried(Record):
    stream: str
    task: str
    keys: list[str]


class Used(Record):
    """They were acknowledged, and wait to be used again."""

    stream: str
    task: str
    keys: list[str]


class Gapped(Record):
    stream: str
    task: str
    group: str
    vacant: int
    owed: int


class Dealt(Record):
    stream: str
    task: str
    step: Tally
    shares: list[list[str]]  # none once the step is over
    grouping: str = ""  # the options that its groups were formed by, if known


class Ranked(Record):
    """Ranks have acknowledged step `number`, or raised alarm `number`; or they are rewound, to do all that again.

    After a restart, "rejoined" marks those that came back as new consumers, until it is "decided" whether all did.
    A rank that has "left" cleanly is not waited for, until it has "returned".
    """

    stream: str
    task: str
    event: RankEvent
    seats: list[Seat]
    number: Tally


class Rejected(Record):
    """They will count as dropped, once their lease or their step is over."""

    stream: str
    task: str
    keys: list[str]
    reason: str = "rejected"


class Unseen(Record):
    """Drops from while the task had no consumer to say what its groups are. With none, those have been seen to."""

    stream: str
    task: str
    drops: list[Drop]


class Needed(Record):
    """The fields that make a sample ready for the task, as its latest consumer named them."""

    stream: str
    task: str
    fields: list[str]


class Alarmed(Record):
    """Starts, or adds keys to, a loss that a consumer must be told of."""

    stream: str
    task: str
    alarm: Tally
    why: str | None  # None once one has been told, or every rank
    keys: list[str]
    step: Tally | None = None  # before which every rank raises it


class Advanced(Record):
    stream: str
    version: int
    trained: list[int]  # by task


class Claimed(Record):
    """One of the drop-in's tasks has taken a batch."""

    stream: str
    task: str
    ticket: str
    keys: list[str]


class Unclaimed(Record):
    stream: str
    task: str | None


class Deleted(Record):
    stream: str
    keys: list[str]
    fields: list[str] | None = None  # or else the whole samples
    doomed: list[str] = []  # other fields, which go once no task needs them


class Finished(Record):
    stream: str
    failure: str | None


class Removed(Record):
    """The whole stream was deleted."""

    stream: str


class Moved(Record):
    old: Place
    new: Place


AnyRecord = (
    StreamImage | Units | Samples | Receipts | Whole | Configured | Put | Done | Tried | Deleted | Finished | Moved
    | Used | Gapped | Dealt | Ranked | Rejected | Alarmed | Advanced | Unseen | Needed | Removed
    | Claimed | Unclaimed
)  # fmt: skip
