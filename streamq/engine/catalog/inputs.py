"""What the engine tells the catalog. Most of a client's own messages go to it as they are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from msgspec import Struct, field

from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.unit import Unit
from streamq.protocol import messages as p
from streamq.units.place import Place

NO_PEER = 0


class Write(p.Call):
    """A commit whose unit has all the copies that its stream promises. If it is refused, its units are freed."""

    commit: p.Commit
    unit: Unit
    blobs: list[Unit | None] = field(default_factory=list)  # for each of the commit's, the unit that it brought, if any

    @property
    def units(self) -> list[Unit]:
        return [self.unit, *filter(None, self.blobs)]


class Create(Struct):
    """Commits of several peers. Those that only create samples are applied, and the caller answers them.

    It sets `left` to the indexes of the others, which change nothing. So do a peer's commits after one that is left.
    """

    stream: str
    peers: Sequence[int]
    commits: Sequence[p.Commit]
    units: Sequence[Unit]
    left: list[int] = field(default_factory=list)


class Spoil(Struct):
    """A lease could not be sent, because the bytes of these samples are gone."""

    lease: int
    keys: Sequence[str]
    is_gone: Callable[[Unit], bool]  # for good


class Fence(Struct):
    """A writer has connected again, and is about to be told which of its commits before `id` were applied."""

    writer: str
    id: int


class Reopen(Struct):
    """A client has connected again. It still has these streams open, if their ids are the same."""

    streams: dict[str, str]


class Relocate(Struct):
    unit: Unit
    nodes: tuple[int, ...]


class Saved(Struct):
    """The unit's durable copy is now here."""

    unit: Unit
    place: Place | None


class Persisted(Struct):
    """Every unit of a newly durable stream is saved, so its journal can start; or, if not `ok`, it is not durable."""

    stream: str
    ok: bool
    stream_id: str = ""


class Recover(Struct):
    """What the journal of the data directory held."""

    streams: Collection[Stream]
    receipts: dict[str, list[int]]


class Install(Struct):
    """A checkpoint's streams take the place of any with their names, which have no consumers and no chores."""

    streams: Collection[Stream]
    durable: Collection[str]  # the names of those that are to be durable


class Tick(Struct):
    """Time has passed."""


class Wake(Struct):
    """A round of changes is over: answer the waits that it has ended."""


class Proceed(Struct):
    """Do the next slice of the chores. It is due on each turn of the loop for as long as there are any."""


class Shed(Struct):
    """A full node is deadlocked: drop some samples that are unlikely ever to be used."""


class GiveWay(Struct):
    """Room is short: let go of some samples that are there only to be looked at. It sets `gave`."""

    everything: bool = False
    gave: bool = False


Input = (
    p.Message
    | Create
    | Spoil
    | Fence
    | Reopen
    | Relocate
    | Saved
    | Persisted
    | Recover
    | Install
    | Tick
    | Wake
    | Proceed
    | Shed
    | GiveWay
)
