"""What a bulk connection says, in records, after its handshake: Open, any number of Pulls, and Done; Push; or Listen.

Frames are as in the control protocol, and payload follows some of them.
"""

from __future__ import annotations

import contextlib
import socket
import struct
from typing import Annotated

import msgspec

from streamq.net.records import EMPTY, JOINED_BYTES_MAX, LENGTH
from streamq.protocol.messages import Count, Fabric, Failure, Message, Plan, Positive

# Less than this comes with the heads, which costs the reader a copy, and saves it a round trip and a thread.
INLINE_BYTES_MAX = 1280 * 1024
INLINE_ON_FABRIC_BYTES_MAX = 252 * 1024
_BINARY = struct.Struct(">BI")  # what precedes long bytes in MessagePack


class Excerpt(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Some fields of `count` rows of a unit; or with no count, its bytes as they are."""

    unit: int
    fieldset: Count = 0
    row: Count = 0
    count: Count = 0


class Grant(msgspec.Struct, array_like=True):
    """What the catalog lets a reader have from one holder. It is sealed with a key that only those two know."""

    fieldsets: list[list[str]]
    excerpts: list[Excerpt]
    ranged: bool = False  # the reader will pull only some of the tensors' bytes


class Open(Message):
    """The holder keeps the units in place until `Done`, the next `Open`, or the connection's end."""

    grant: bytes
    seal: bytes
    fabric: str = ""  # the kind that the reader is on
    inline: bool = True  # not on a link that does damage, since only a `Pull` can go on where it broke


class Pull(Message):
    """Answered with `Ready`, and the bytes."""

    ranges: list[tuple[Count, Count, Positive]]  # an excerpt, an offset in its unit, a length


class Done(Message):
    confirm: bool = False  # answer with `Ready`, as proof that the units were in place until now


class Push(Message):
    """The bytes follow, for space that the writer was granted. Answered with `Ready`."""

    writer: Annotated[bytes, msgspec.Meta(max_length=64)]
    offset: Count
    nbytes: Positive


class Listen(Message):
    """Answered with `Ready`, and from then on with a `Delivery` whenever the catalog names this inbox."""

    inbox: Annotated[bytes, msgspec.Meta(max_length=64)]


class Head(msgspec.Struct, array_like=True, gc=False):
    """An excerpt: its columns' part of the unit's table, and where among the cells its inline bytes are."""

    layout: int
    table: bytes
    start: Count
    end: Count
    nbytes: int  # of the unit
    offset: int | None  # of the unit in the holder's arena, if it is there
    kept: list[int] | None = None  # for a unit that is taken as it is


class Lent(msgspec.Struct, array_like=True):
    """What of the excerpts can be read over the fabric, until `Done`."""

    arena: Fabric
    regions: list[tuple[int, int]] = []  # of the arena, in order. A transfer cannot pass from one into the next.
    tails: dict[int, Fabric] = {}  # by excerpt: where its unit goes on in HBM, beyond the head's `nbytes`
    refusal: str = ""  # why some are not there, in words that follow the node's name


class Opened(Message):
    layouts: list[bytes]
    heads: list[Head]
    inline: bool  # whether tensors' bytes are among the cells
    lent: Lent | None = None
    cells: memoryview = msgspec.field(default_factory=lambda: EMPTY)  # decoded as a view of the frame


class Delivery(Message):
    plan: Plan
    opened: Opened | None  # None if the rows are not all in DRAM, or are too many


class Busy(Message):
    """The units are on their way from a disk or a card."""


class Ready(Message):
    pass


class Damage(Message):
    """A record was damaged on its way to the holder, which hangs up."""


Request = Open | Pull | Done | Push | Listen
Answer = Opened | Delivery | Busy | Ready | Damage | Failure
decode_request = msgspec.msgpack.Decoder(Request).decode
decode_answer = msgspec.msgpack.Decoder(Answer).decode
decode_grant = msgspec.msgpack.Decoder(Grant).decode


def frame_with(message: Opened | Delivery, cells: list[memoryview]) -> list[memoryview]:
    """The frame of a message that ends with empty cells, if it had these. They are copied only if they are few."""
    front, nbytes = msgspec.msgpack.encode(message)[:-2], sum(map(len, cells))
    front = LENGTH.pack(len(front) + _BINARY.size + nbytes) + front + _BINARY.pack(0xC6, nbytes)
    if len(front) + nbytes <= JOINED_BYTES_MAX:
        return [memoryview(b"".join([front, *cells]))]
    return [memoryview(front), *cells]


def configure(sock: socket.socket, patience_s: float, keepalive_s: float) -> None:
    """The socket blocks in the kernel, for `patience_s` at most, so one call moves a whole record without the GIL."""
    sock.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(patience_s), int(patience_s % 1 * 1e6)))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    step = min(max(int(keepalive_s / 3), 1), 3600)
    for option, value in ((socket.TCP_KEEPIDLE, step), (socket.TCP_KEEPINTVL, step), (socket.TCP_KEEPCNT, 3)):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)
    # No keepalive is sent while bytes are unacknowledged, and the kernel would try those for a quarter of an hour.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(2000 * keepalive_s), 1 << 30))


def hang_up(sock: socket.socket) -> None:
    """The peer learns of it even if a forked child has a copy of the socket."""
    with sock, contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
