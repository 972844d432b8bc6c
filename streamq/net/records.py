"""The bytes of a bulk connection, cut into records that are each checked before anybody gets them.

A record is its length, that length inverted, its bytes, and a 16-byte tag: a cipher's, or a checksum.
"""

from __future__ import annotations

import socket
import struct
from collections import deque
from typing import Protocol

from xxhash import xxh3_128_digest

from streamq.errors import ProtocolError
from streamq.sizes import KiB

HEADER = struct.Struct("<Ii")  # with the inverse, a damaged length is noticed at once, and not after a wait for more
LENGTH = struct.Struct("<I")  # of a frame
TAG_BYTES = 16
RECORD_BYTES_MAX = 512 * KiB
JOINED_BYTES_MAX = 256 * KiB  # a longer copy may need fresh pages
_PART_BYTES_MAX = 2048 * KiB
_ALONE_BYTES_MIN = 32 * KiB  # shorter views are joined, since a copy costs less than a record of their own
# Plain integers are quicker than enums.
DONTWAIT, _NOSIGNAL, _WAITALL = int(socket.MSG_DONTWAIT), int(socket.MSG_NOSIGNAL), int(socket.MSG_WAITALL)
EMPTY = memoryview(b"")
_RECYCLED_BYTES_MIN = 64 * KiB  # malloc keeps the pages of smaller blocks by itself
_blocks: deque[bytearray] = deque(maxlen=16)


class Garbled(ConnectionError):
    """Bytes were changed on their way. The connection cannot go on, but another may well succeed."""

    def __init__(self) -> None:
        super().__init__("bytes were damaged on the network: check its cables, NICs and proxies")


class Guard(Protocol):
    """What protects one direction of a connection."""

    def seal(self, plain: memoryview) -> list[memoryview]:
        """The next record's bytes and tag, which last until the next call."""

    def room_for(self, plain: memoryview) -> list[memoryview]:
        """Where to receive the record that is to fill `plain`."""

    def open(self, room: list[memoryview], plain: memoryview) -> bool:
        """Fill `plain`, and say whether that is what was sent."""

    def rest(self) -> None:
        """Give up any buffer, since the connection may now be idle for long."""


class Checksum:
    """XXH3-128, seeded with the record's number. Bytes go from where they lie to where they are wanted."""

    def __init__(self) -> None:
        self._number = 0

    def seal(self, plain: memoryview) -> list[memoryview]:
        self._number += 1
        return [plain, memoryview(xxh3_128_digest(plain, self._number))]

    def room_for(self, plain: memoryview) -> list[memoryview]:
        return [plain, memoryview(bytearray(TAG_BYTES))]

    def open(self, room: list[memoryview], plain: memoryview) -> bool:
        self._number += 1
        return room[1] == xxh3_128_digest(plain, self._number)

    def rest(self) -> None:
        pass


class Records:
    """`send` and `receive` are like `pump`. After False, call again with the same views to go on."""

    def __init__(self, sock: socket.socket, outward: Guard, inward: Guard) -> None:
        self._socket = sock
        self._outward = outward
        self._inward = inward
        self._unsent: deque[memoryview] = deque()  # of the last record that was sealed
        self._header = memoryview(bytearray(HEADER.size))
        self._awaited = deque([self._header])  # of the next record: its header, and then its room
        self._room: list[memoryview] = []
        self._plain = EMPTY  # where that record is opened
        self._spare = EMPTY  # checked bytes that no view has taken yet
        self._parts: list[memoryview] = []  # of a frame that takes several records: its length, and then its bytes
        self._missing: deque[memoryview] = deque()  # of the last part

    def send(self, views: deque[memoryview], flags: int = 0) -> bool:
        while not self._unsent or pump(self._socket, self._unsent, True, flags):
            if not views:
                self._outward.rest()
                return True
            if plain := _take_record(views):
                self._unsent += memoryview(HEADER.pack(len(plain), ~len(plain))), *self._outward.seal(plain)
        return False

    def receive(self, views: deque[memoryview], flags: int = 0) -> bool:
        """Bytes are taken off `views` only once they are checked, so after `Garbled` it has what is still missing."""
        while views:
            if self._spare or not views[0]:
                self._spare = _scatter(self._spare, views)
            elif (plain := self._next(views[0], flags)) is None:
                return False
            elif len(plain) > len(views[0]):
                self._spare = plain
            elif rest := views.popleft()[len(plain) :]:
                views.appendleft(rest)
        return True

    def receive_frame(self, bytes_max: int, flags: int = 0) -> memoryview | None:
        """What follows a length. That is only the peer's word, so memory is taken as the bytes come."""
        if not (parts := self._parts):
            if (plain := self._spare or self._next(EMPTY, flags)) is None:
                return None
            if len(plain) >= LENGTH.size and LENGTH.unpack_from(plain)[0] == len(plain) - LENGTH.size <= bytes_max:
                self._spare = EMPTY
                return plain[LENGTH.size :]
            self._spare = plain
            self._expect(LENGTH.size)
        while self.receive(self._missing, flags):
            if (length := LENGTH.unpack(parts[0])[0]) > bytes_max:
                raise ProtocolError(f"a bulk frame of {length} bytes is over the limit of {bytes_max}")
            if not (left := LENGTH.size + length - sum(map(len, parts))):
                self._parts = []
                return parts[1] if len(parts) == 2 else memoryview(bytearray().join(parts[1:]))
            self._expect(min(left, _PART_BYTES_MAX))
        return None

    @property
    def has_spare(self) -> bool:
        return bool(self._spare)

    def _expect(self, nbytes: int) -> None:
        self._parts.append(part := _scratch(nbytes))
        self._missing.append(part)

    def _next(self, view: memoryview, flags: int) -> memoryview | None:
        """The next record's bytes, which are at the front of `view` if they fit there."""
        if not self._room:
            if not pump(self._socket, self._awaited, False, flags):
                return None
            nbytes, inverse = HEADER.unpack(self._header)
            if inverse != ~nbytes or not 0 < nbytes <= RECORD_BYTES_MAX:
                raise Garbled
            self._plain = view[:nbytes] if nbytes <= len(view) else _scratch(nbytes)
            self._room = self._inward.room_for(self._plain)
            self._awaited += self._room
        if not pump(self._socket, self._awaited, False, flags):
            return None
        plain, room, self._plain, self._room = self._plain, self._room, EMPTY, []
        if not self._inward.open(room, plain):
            plain[:] = bytes(len(plain))
            raise Garbled
        self._inward.rest()
        self._awaited.append(self._header)
        return plain


def _scratch(nbytes: int) -> memoryview:
    """Memory that is used again once no view of it is left, since fresh pages cost more than receiving into them."""
    if nbytes < _RECYCLED_BYTES_MIN:
        return memoryview(bytearray(nbytes))
    for _ in range(len(_blocks)):
        try:
            block = _blocks.popleft()  # which makes it this thread's alone
        except IndexError:
            break
        memory = memoryview(block) if nbytes <= len(block) and not _has_views(block) else None
        _blocks.append(block)
        if memory is not None:
            return memory[:nbytes]
    memory = memoryview(block := bytearray(1 << (nbytes - 1).bit_length()))
    _blocks.append(block)
    return memory[:nbytes]


def _has_views(block: bytearray) -> bool:
    try:
        block.append(block.pop())
    except BufferError:
        return True
    return False


def _take_record(views: deque[memoryview]) -> memoryview:
    """Part of a long view, or several short ones. So a long one's records can be opened straight into their place."""
    first = views.popleft()
    if len(first) > RECORD_BYTES_MAX:
        views.appendleft(first[RECORD_BYTES_MAX:])
    if (nbytes := len(first)) >= _ALONE_BYTES_MIN or not views:
        return first[:RECORD_BYTES_MAX]
    parts = [first]
    while views and (size := len(views[0])) < _ALONE_BYTES_MIN and (nbytes := nbytes + size) <= JOINED_BYTES_MAX:
        parts.append(views.popleft())
    return memoryview(b"".join(parts))


def _scatter(data: memoryview, views: deque[memoryview]) -> memoryview:
    """Fill views, taking each off when it is full. Returns the rest of the data."""
    at, nbytes = 0, len(data)
    while views and (end := at + len(views[0])) <= nbytes:
        views.popleft()[:] = data[at:end]
        at = end
    if views and at < nbytes:
        views[0][: nbytes - at] = data[at:]
        views[0], at = views[0][nbytes - at :], nbytes
    return data[at:] if at < nbytes else EMPTY


def pump(sock: socket.socket, views: deque[memoryview], sending: bool, flags: int = 0) -> bool:
    """Send or fill a few views, taking each off when it is done. Returns False if the socket ran out of patience."""
    try:
        while views:
            if sending:
                moved = sock.sendmsg(views, (), flags | _NOSIGNAL)
            elif not (moved := sock.recvmsg_into(views, 0, flags or _WAITALL)[0]):
                raise ConnectionResetError("the peer closed the connection")
            while views and moved >= len(views[0]):
                moved -= len(views.popleft())
            if moved:
                views[0] = views[0][moved:]
    except BlockingIOError:
        return False
    return True
