"""Control messages. They carry keys, tags, lengths and locations; payload only in `Commit.unit`.

A connection opens with a greeting each way, whose form never changes, so that any two versions can tell each other
apart. Frames follow: a 4-byte length, then one MessagePack struct. A request with an `id` gets one answer with that id.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec

from streamq.errors import BY_CODE, CapacityError, ProtocolError, StreamqError
from streamq.protocol.jobs import SHARED
from streamq.sizes import MiB, format_size
from streamq.units.place import Place

VERSION = 2
ONLY_NODE = "local"  # the name of the one node of an engine without TCP
GREETING = struct.Struct("<4sI")
MAGIC = b"SQCP"

MESSAGE_BYTES_MAX = 64 * MiB
NAME_CHARS_MAX = 1024
FIELDS_MAX = 1024

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(gt=0)]
ByteCount = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]  # so that a sum of them can be stored
Seconds = Annotated[float, msgspec.Meta(ge=0)]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=NAME_CHARS_MAX)]
Keys = Annotated[list[Name], msgspec.Meta(min_length=1)]
Tags = dict[str, Any]
Bounds = tuple[int | None, int | None]  # of a slice
# Marks a key-value table, in which a field's rows may differ in kind and dtype. Both values are stored, and mean that.
Loose = Literal["kinds", "dtypes"]


class Message(msgspec.Struct, array_like=True, tag=True):
    pass


class _FromHandle(Message, kw_only=True):
    stream_id: str = ""  # if set, the stream that it names must be this one, and not a later one of that name


class Call(_FromHandle):
    """A request that is answered. The channel fills in `id`; 0 asks for no answer."""

    id: Count


# Client to engine: streams.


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


class ListStreams(Call):
    """Answered with their names."""


class DeleteStream(Call):
    """Answered with whether there was one."""

    stream: Name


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


class Withdraw(Message):
    """Stop waiting on a `Reserve`, a `Watch`, or a `Commit` whose copy finds no room, which is still answered.

    It also ends a permit or a following.
    """

    ticket: int
    failed: bool = False  # the permit's block raised


class GiveBack(Message):
    """Return what is left of a grant, from `offset` on."""

    offset: int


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
    same: bool | None = (
        None  # whether the chunks that repeat earlier ones have their values, once the writer has looked
    )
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


class WhyFull(Call):
    """Answered with the reason for the wait if `ticket` is waiting for space, else None."""

    ticket: int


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


class Release(Message):
    """The reader no longer touches the units of this plan."""

    read: int
    paths: tuple[tuple[Name, Count], ...] = ()  # the drivers that landed it, and the bytes that each moved


class Delete(Call):
    stream: Name
    keys: list[Name]
    fields: list[Name] | None = None  # or else the whole samples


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


class Finish(Call):
    stream: Name
    failure: str | None = None


class Advance(Call):
    stream: Name
    version: int
    rewind: bool = False


class Dismiss(Call):
    """Every task drops these samples, with their groups."""

    stream: Name
    keys: list[Name]
    reason: Name


class ListAbandoned(Call):
    """Answered with a `Listing`."""

    stream: Name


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


class Claim(Watch):
    """Take a batch for one of the drop-in's tasks. Answered with its keys, if any, and their `Description`."""

    task: Name
    ticket: Name  # a repeat of it gets the same batch
    fields: list[Name]
    size: Positive
    group: Positive
    wait: bool


class ListTags(Watch):
    since: Annotated[str, msgspec.Meta(max_length=64)] | None
    wait: bool


class ListDrops(Watch):
    since: Count
    wait: bool


class Listing(msgspec.Struct, array_like=True):
    tags: dict[str, Tags]
    removed: list[str]
    cursor: str
    whole: bool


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


class Suspect(Call):
    """The reader could not read a unit from disk. Answered with whether the engine can."""

    location: OnDisk


class Checkpoint(Call):
    """Answered with the names of the streams that have lost units, which it therefore lacks."""

    path: bytes
    streams: Keys | None = None
    job: Name | None = None  # or else this job's loose streams


class Restore(Call):
    """Answered with the names of the checkpoint's streams that were left alone, as other jobs'."""

    path: bytes
    streams: Keys | None = None
    job: Name | None = None  # or else its loose streams, as this job's. The job's others are emptied
    in_place: bool = False  # read the bytes from its files, for an engine that is there only to show them


class Resume(Call):
    """After a broken connection. Answered with the writer's commits that were applied, its surviving streams, and
    those whose journal cannot be written, each with the reason."""

    writer: str
    catalog: str  # that it last spoke to
    streams: dict[Name, str] = {}  # that it has open, with their ids


class Unreachable(Call):
    """The reader could not read from a node. Answered with whether that node is still in the cluster."""

    node: int


class Stats(Call):
    pass


class Ping(Call):
    pass


class Bye(Call):
    """End the connection's leases, grants and waits. Its unreleased plans stay pinned until the socket closes."""

    clean: bool = False  # the client or the consumer's loop ended without an error, and gives back no batch it used


# Client to engine: one consumer, on a connection of its own.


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


# A producer's pool of HBM, on a connection of its own.


class Fabric(msgspec.Struct, array_like=True):
    """Where a block of memory is, for the transfer engine."""

    peer: str
    address: int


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


# Engine to client.


class Network(msgspec.Struct):
    """What a client or a store needs to move bytes in a cluster."""

    address: str  # the catalog's
    local: str  # where the node on this host takes clients, if there is one
    node: str  # the name of the node that says this
    catalog_host: str
    bulk_port: int  # the catalog's
    key: bytes  # for bulk connections
    timeout_s: float
    writer: bytes = b""  # the secret by which a remote client pushes
    fabric: tuple[str, str] | None = None  # the kind that this node is on, and its host there
    neighbour: str | None = None  # to a remote client: the last store that joined from its IP address
    encrypt: bool = True  # whether this node, and so its clients, ask for that on bulk connections


class Welcome(Message):
    """On a Unix socket, it comes with the arena's file descriptor."""

    engine: str
    arena_bytes: int
    chunk_bytes: int
    budget_bytes: int
    may_restart: bool  # if it goes, wait for it to come back
    catalog: str  # changes when the catalog restarts
    network: Network | None = None


class Reply(Message):
    id: int
    value: Any = None


class Part(Message):
    """The start of a long `Listing`, ahead of the reply that has the rest."""

    id: int
    tags: dict[str, Tags]
    removed: list[str]


class Failure(Message):
    """With `id` 0, the connection itself has failed."""

    id: int
    code: str
    message: str
    keys: list[str]

    @classmethod
    def of(cls, id: int, error: StreamqError) -> Failure:
        return cls(id, error.code, str(error), error.keys)

    def error(self) -> StreamqError:
        return BY_CODE.get(self.code, StreamqError)(self.message, self.keys)


class InPool(msgspec.Struct, array_like=True):
    pool: str
    offset: Count
    nbytes: Positive


class InArena(Message):
    offset: int
    nbytes: int
    epoch: int = 0  # rises whenever the engine replaces pages; 0 if the chunks around it are not wholly backed
    tail: InPool | None = None


class OnDisk(Message):
    path: bytes
    place: Place


class AtNode(Message):
    holder: int
    excerpt: int  # of that holder's grant


Location = InArena | OnDisk | AtNode


class Holder(msgspec.Struct, array_like=True):
    """A node, and leave to read some excerpts there. No `host` means the catalog's."""

    node: int
    name: str
    host: str
    port: int
    grant: bytes
    seal: bytes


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


class Lost(Message):
    """A lease on a piece of bad news, so that exactly one consumer raises it, or each rank does once."""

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


class Recall(Message):
    """Give back unused slab space."""


class StreamDeleted(Message):
    """To each client that has it open."""

    stream: str
    stream_id: str


class Declared(Message):
    """A stream's `schema`, to each client that has it open."""

    stream_id: str
    dtypes: dict[str, str]


class Stalled(Message):
    """This client's puts are waiting for room, which it should log."""

    why: str


Request = (
    Attach | Reserve | TakeSlab | Withdraw | GiveBack | Commit | WhyFull | Get | Release | Delete | Finish | Stats
    | Ping | Bye | Consume | Want | Take | Settle | WhyWaiting
    | Advance | Follow | Pace | ListTags | ListDrops | Confirm | Use | Reject
    | Describe | ListLoose | Alarm | Dismiss | ListAbandoned
    | ListStreams | DeleteStream | Scan
    | ClearUnlinked | Inspect
    | Locate | Survey | Claim | Unclaim
    | Suspect | Unreachable | Checkpoint | Restore | Resume
    | HostOnly | OfferPool | Evacuate | CopiedOut | SendRanges
)  # fmt: skip
Notice = (
    Welcome | Reply | Failure | Plan | Lost | Undeliverable | End | Revoke | Recall | CopyOut | Vacated | SendRanges
    | Stalled | StreamDeleted | Part | Declared
)  # fmt: skip

_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode
M = TypeVar("M")


def nodes_in(stats: Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]]:
    """Each node's part of the answer to `Stats`, by name."""
    return stats["cluster"]["nodes"] if stats["cluster"] else {ONLY_NODE: stats}


def greeting() -> bytes:
    return GREETING.pack(MAGIC, VERSION)


def check_greeting(data: bytes, peer: str) -> None:
    magic, version = GREETING.unpack(data)
    if magic != MAGIC:
        raise ProtocolError(f"the {peer} does not speak streamq's protocol")
    if version != VERSION:
        raise ProtocolError(
            f"the {peer} speaks protocol version {version}, not {VERSION}: install the same streamq on both sides"
        )


def frame(message: Message) -> bytes:
    body = _encode(message)
    if len(body) > MESSAGE_BYTES_MAX and isinstance(message, Call):
        raise CapacityError(
            f"the keys and tags of this call take {format_size(len(body))}, over the limit of "
            f"{format_size(MESSAGE_BYTES_MAX)} for a control message: split the call"
        )
    return _LENGTH.pack(len(body)) + body


class Deframer(Generic[M]):
    """Turns a byte stream into messages."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[M], bytes_max: int) -> None:
        self._decode = decoder.decode
        self._bytes_max = bytes_max
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(buffer)
            if length > self._bytes_max:
                raise ProtocolError(f"a control message of {length} bytes is over the limit of {self._bytes_max}")
            end = _LENGTH.size + length
            if len(buffer) < end:
                return
            body = buffer[_LENGTH.size : end]
            del buffer[:end]
            try:
                message = self._decode(body)
            except (msgspec.DecodeError, RecursionError, ValueError, TypeError) as error:
                raise ProtocolError(f"malformed control message: {error}") from None
            yield message


_requests: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_notices: msgspec.msgpack.Decoder[Notice] = msgspec.msgpack.Decoder(Notice)


def request_deframer() -> Deframer[Request]:
    return Deframer(_requests, MESSAGE_BYTES_MAX)


def notice_deframer() -> Deframer[Notice]:
    return Deframer(_notices, 1 << 32)
