"""What the catalog and a store say to each other. One ordered connection carries it, and all the node's clients.

Units go by their ids.
"""

from __future__ import annotations

from typing import Any

import msgspec

from streamq.protocol import messages as p
from streamq.units.place import Place

GREETING = p.GREETING.pack(b"SQND", p.VERSION)
CATALOG_NODE = 0  # the number of the catalog's own node. Stores get the next ones as they join


class Report(p.Message):
    """Sent often, so it is also the sign that the store's loop is alive."""

    room_bytes: int  # that it could take from another node
    window_bytes: int  # of upcoming units that it wants to be told of; 0 unless it may spill or prefetch
    stats: dict[str, Any]


# A store to the catalog.


class BulkAddress(msgspec.Struct, array_like=True):
    host: str  # empty for the catalog's own
    port: int
    grant_key: bytes


class Join(p.Message):
    name: str
    bulk: BulkAddress
    report: Report
    segments: list[int] | None  # in its data directory, if it has one
    owner: str | None  # the identity of the catalog that those were written for
    process: str = ""  # the same each time that it joins
    attempt: int = 0  # which rises, so that one that was held up on its way is known
    catalog: str = ""  # that it was last joined to, and that these are from:
    units: list[int] = []  # noqa: RUF012 - all that it has. It is told to forget those that are not taken
    saved: dict[int, Place] = {}  # noqa: RUF012 - where those are that are in its data directory


class Up(p.Message):
    """From a client, which is new if its number is."""

    peer: int
    request: p.Request


class Commits(p.Message):
    """From several clients to one stream. Each is applied or refused alone, and answered by `Applied` or a `Down`."""

    peers: list[int]
    commits: list[p.Commit]


class Pings(p.Message):
    """From clients that are waiting for something. Answered by `Applied`."""

    calls: list[tuple[int, int]]  # a peer, and the id of its ping


class Left(p.Message):
    peer: int


class Damaged(p.Message):
    unit: int
    rows: list[p.Count] | None  # None is all


class Moved(p.Message):
    unit: int
    place: Place


class Drain(p.Message):
    """Move its units to other nodes, and keep it empty."""

    then_leave: bool


class Goodbye(p.Message):
    """It can wait no longer. Answered with a `Farewell`."""


class Sync(p.Call):
    """Answered when the journal has everything that was sent before."""


class Full(p.Call):
    """Writes are waiting. Answered with a `Counsel`."""

    waiting: list[p.Reserve]
    completions_blocked: bool
    victims: list[int]  # units that may move to another node


class Counsel(msgspec.Struct, array_like=True):
    known: list[int | p.Failure]  # for each write, how many of its keys exist
    holders: str
    deadlock: str | None
    moved: bool
    uses: int


# The catalog to a store.


class Adoption(msgspec.Struct, array_like=True):
    id: int
    rows: int
    place: Place


class Joined(p.Message):
    number: int
    catalog: str
    identity: str | None
    network: p.Network
    adopted: list[Adoption]
    bound: str  # the address that the catalog listens on, which may be a wildcard


class Farewell(p.Message):
    """It may exit. Then the catalog hangs up."""

    leftovers: str | None  # what only it has


class Reset(p.Message):
    """The catalog that its units belong to has stopped. It is to start afresh, with only its data directory."""


class Down(p.Message):
    peer: int
    notice: p.Notice


class Applied(p.Message):
    """Stands for an empty `Reply` to each."""

    calls: list[tuple[int, int]]  # a peer, and the id of its call


class Size(p.Message):
    """The cluster has about this many nodes now."""

    nodes: int


class Deliver(p.Message):
    """Send this plan and its bytes to the reader with that inbox. Nothing pins them, so it must be done at once."""

    inbox: bytes
    plan: p.Plan


class Forget(p.Message):
    units: list[int]


class Thinned(msgspec.Struct, array_like=True):
    id: int
    dead: bytes  # a mark for each row
    blank: dict[str, bytes]  # likewise, by field, for the values that are dead in rows that are not


class Thin(p.Message):
    """Units that have lost rows, or values in rows."""

    units: list[Thinned]


class Hints(p.Message):
    """The node's rows, as a unit, a row and a count, in the order that tasks will read them."""

    wanted: list[tuple[int, int, int]]  # by tasks that have consumers
    upcoming: list[tuple[int, int, int]]
    strain: str | None = None  # why the catalog takes no new keys


class Save(p.Call):
    """Answered with the units' places in the data directory."""

    units: list[int]


class UnitHead(msgspec.Struct, array_like=True):
    id: int
    rows: int
    nbytes: int


class Fetch(p.Call):
    """Copy whole units from another node."""

    holder: p.Holder
    units: list[UnitHead]
    patience_s: float  # for room


class Probe(p.Call):
    """Either side answers at once."""


FromStore = (
    Join | Up | Commits | Pings | Left | Report | Damaged | Moved | Drain | Goodbye | Sync | Full | Probe | p.Reply
    | p.Failure
)  # fmt: skip
FromCatalog = (
    Joined | Farewell | Reset | Down | Applied | Deliver | Size | Forget | Thin | Hints | Save | Fetch | Probe
    | p.Reply | p.Failure
)  # fmt: skip
_BYTES_MAX = (1 << 32) - 1


def interval_s(nodes: int) -> float:
    """How long news that is not urgent may wait for more. Up to 250 nodes then send 250 such messages a second."""
    return min(nodes / 250, 1.0)


def tick_s(nodes: int, timeout_s: float) -> float:
    """How often a node looks at its timers. Where news waits anyway, they need not be finer than that."""
    return max(min(interval_s(nodes), timeout_s / 20, 0.2), 0.05)


def from_store() -> p.Deframer[FromStore]:
    return p.Deframer(msgspec.msgpack.Decoder(FromStore), _BYTES_MAX)


def from_catalog() -> p.Deframer[FromCatalog]:
    return p.Deframer(msgspec.msgpack.Decoder(FromCatalog), _BYTES_MAX)
