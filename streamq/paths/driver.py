"""What a path driver is given, and what it must do. Provisional: it may change between releases."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from streamq.errors import PathError
from streamq.net.bulk import OpenGrant

CPU = torch.device("cpu")  # comparing with it is several times quicker than asking a device for its type


class Route(NamedTuple):
    """A kind of move: `nbytes` from `tier` ("dram" or "hbm") to a buffer on `device`.

    `distance` is "card" if the bytes are on the buffer's own card, "host" if they are elsewhere on this host, and
    "network" if they are on other nodes. Such a move may also have a few small sources in this process's memory.
    """

    tier: str
    device: torch.device
    nbytes: int
    distance: str = "host"


class Offer(NamedTuple):
    """A driver's estimate for a route, in seconds, or None if it cannot serve it; and why, for people."""

    cost_s: float | None
    reason: str


class Pages(NamedTuple):
    """Where a block is in an arena whose pages can be pinned, in whole chunks, until a later `epoch` is seen."""

    arena: memoryview
    offset: int
    chunk_bytes: int
    epoch: int


class Pool(NamedTuple):
    """A producer's HBM. `ask(link, ranges)` has its owner send those (offset, length) ranges over a collective link."""

    id: str
    card: str
    nbytes: int
    handle: dict[str, Any] | None  # for device IPC, if the owner could export it
    ask: Callable[[str, list[tuple[int, int]]], None]


class Remote(NamedTuple):
    """An excerpt of a unit on another node. Offsets in it are those of that node's unit."""

    grant: OpenGrant
    excerpt: int


class Narrow(NamedTuple):
    """Integers of `dtype` that are `stored` in a narrower one, from `offset` in `source`. No driver is given these."""

    source: Any
    offset: int
    stored: str
    dtype: str


class Runs(NamedTuple):
    """Many short ranges of a source's memory, in whose concatenation its offsets count. No plug-in is given these."""

    ranges: Any  # an int64 array, with an offset and a length in each row
    nbytes: int


class Source(NamedTuple):
    """A block to copy from: host `memory`, a `pool` for "hbm", or one that is `remote`.

    It stays in place until `move` returns.
    """

    tier: str
    memory: memoryview
    pages: Pages | None = None
    pool: Pool | None = None
    remote: Remote | None = None
    narrow: Narrow | None = None
    sparse: Any = None  # the `SparseUnit` whose memory this is. A driver is given only ranges that have been read
    runs: Runs | None = None


class Target(NamedTuple):
    """A block to copy into: host `memory`, or a flat uint8 `tensor` on a card that nothing else is using.

    Unless it is `exclusive`, the bytes between the copies are another driver's, and must be left alone.
    """

    device: torch.device
    memory: memoryview
    tensor: torch.Tensor | None = None
    exclusive: bool = True


class Declined(PathError):
    """From `move`: these copies are not for this driver after all. It is no failure, so it costs no penalty."""


NO_MEMORY = memoryview(b"")

Copy = tuple[Source, int, int, int]
"""A source, an offset in it, an offset in the target, and a length above zero. Copies come in target order."""


class PathDriver(Protocol):
    """Register a callable that returns one in the `streamq.paths` entry-point group; the entry's name is the path's.

    If it has a `close` method, async or not, that is called when its client closes.
    """

    def offer(self, route: Route) -> Offer:
        """Called for every batch, so it must be quick."""

    def move(self, copies: Sequence[Copy], target: Target) -> Awaitable[str | None] | str | None:
        """Return when the bytes have landed, perhaps with a word on how.

        After raising, touch the target no more: another driver takes over, or another batch. Moves overlap. If this is
        an `async def`, they all run on one asyncio loop of streamq's, and one is cancelled when its batch is no longer
        wanted. Otherwise several threads of streamq's may call it at once, never on an event loop.
        """
