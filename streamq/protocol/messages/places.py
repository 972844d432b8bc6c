"""Where a unit's bytes are."""

import msgspec

from streamq.protocol.messages.base import (
    Count,
    Message,
    Positive,
)
from streamq.units.place import Place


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


class Fabric(msgspec.Struct, array_like=True):
    """Where a block of memory is, for the transfer engine."""

    peer: str
    address: int
