"""The journal file: a header, then checksummed frames of records. A frame is applied whole or not at all.

After each sync the header is given the file's length. A bad frame within that length had reached the disk, and its
calls may have returned, so it is damage. Only past it can a crash have torn one.
"""

from __future__ import annotations

import os
import secrets
import struct
from collections.abc import Iterator, Sequence
from typing import Literal

import anyio
import msgspec

from streamq.engine.catalog.records import AnyRecord, Record, Whole
from streamq.engine.slices import is_long
from streamq.errors import StorageError
from streamq.tiers import checksums, diskio
from streamq.tiers.ssd import off_loop

NAME = "streamq.journal"
DRAFT = NAME + ".new"
VERSION = 2
_MAGIC = b"SQJOURNL"
_HEADER = struct.Struct("<8sIQ")  # magic, version, salt
_SYNCED = struct.Struct("<QQ")  # length, checksum. It follows the header, from version 2 on
_MARK = b"SQFR"
_FRAME = struct.Struct("<4sQQ")  # mark, length, checksum (salted, so that users' text cannot pass for a frame)
_ARRAY = struct.Struct(">BI")  # how MessagePack begins a list of any length
_SECTOR = 512

# A journal is "doubtful" if its end looks torn, but it does not say how much of it had been synced.
Ending = Literal["clean", "torn", "doubtful", "damaged"]

_encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[list[AnyRecord]] = msgspec.msgpack.Decoder(list[AnyRecord])


def header(salt: int) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, salt) + _synced(0, salt)


def frame(body: bytes, salt: int) -> bytes:
    return b"".join([_FRAME.pack(_MARK, len(body), checksums.checksum(body, salt)), body])  # `+` keeps the GIL


def _frame_of(records: Sequence[Record | msgspec.Raw], salt: int) -> bytes:
    """A frame with images in it may be of any size, so another thread makes it, with many chances to be paused."""
    pieces = [bytes(record) if isinstance(record, msgspec.Raw) else _encode(record) for record in records]
    return frame(b"".join([_ARRAY.pack(0xDD, len(pieces)), *pieces]), salt)


def _synced(nbytes: int, salt: int) -> bytes:
    return _SYNCED.pack(nbytes, checksums.checksum(nbytes.to_bytes(8, "little"), salt))


class JournalFile:
    """A new journal. It takes the place of the directory's old one at `publish`, and can be appended to after."""

    def __init__(self, directory: str) -> None:
        self._final = os.path.join(directory, NAME)
        self._path = os.path.join(directory, DRAFT)
        self._salt = secrets.randbits(64)
        self.nbytes = 0

    @property
    def published(self) -> bool:
        return self._path == self._final

    async def append(self, records: Sequence[Record | msgspec.Raw], *, sync: bool) -> None:
        if is_long(len(records)) or msgspec.Raw in map(type, records):
            data = await off_loop(_frame_of, records, self._salt)
        else:
            data = frame(_encode(records), self._salt)
        data = data if self.nbytes else header(self._salt) + data
        await off_loop(self._write, data, sync)
        self.nbytes += len(data)

    async def publish(self, tail: Sequence[Record | msgspec.Raw] = ()) -> None:
        await self.append([Whole(), *tail], sync=True)
        with anyio.CancelScope(shield=True):  # whoever cleans up must know whether the rename happened
            await off_loop(self._rename)

    def _write(self, data: bytes, sync: bool) -> None:
        diskio.append(self._path, self.nbytes, data, sync)
        if sync and self.published:  # until then, `Whole` vouches for what is before it
            diskio.overwrite(self._path, _HEADER.size, _synced(self.nbytes + len(data), self._salt))

    def _rename(self) -> None:
        diskio.replace(self._path, self._final)
        self._path = self._final
        diskio.sync_directory(os.path.dirname(self._final))

    async def discard(self) -> None:
        if not self.published:
            await off_loop(diskio.remove, self._path)


class StoredJournal:
    """A journal that has been read, and whose frames have been checked. Blocking."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.path = path = os.path.join(directory, NAME)
        try:
            with open(path, "rb") as file:
                self._data = data = file.read()
        except OSError as error:
            raise StorageError(f"{directory!r} is not a checkpoint or a data directory: {error}") from None
        if len(data) < _HEADER.size or not data.startswith(_MAGIC):
            raise StorageError(f"{path!r} is not a streamq journal")
        self.version, self.salt = map(int, _HEADER.unpack_from(data)[1:])
        if not 1 <= self.version <= VERSION:
            raise StorageError(
                f"{path!r} has format version {self.version}, and this streamq reads 1 to {VERSION}: upgrade streamq"
            )
        self._start = self.end = _HEADER.size + _SYNCED.size * (self.version > 1)  # of the good frames
        self._bodies: dict[int, memoryview] = {}
        while (body := self._frame_at(self.end)) is not None:
            self._bodies[self.end] = body
            self.end += _FRAME.size + len(body)
        self.ending = self._ending()

    def records(self) -> Iterator[AnyRecord]:
        """A torn last frame is left out. Any other damage is an error."""
        yield from self.good_records()
        if self.ending == "damaged":
            raise StorageError(
                f"{self.path!r} is damaged or cut short at byte {self.end}, and nothing has been deleted: put back a "
                "copy, or run `streamq repair` on its directory to go on without the changes from there on"
            )

    def good_records(self) -> Iterator[AnyRecord]:
        """Those before the first bad frame. That is an error only if it is among the images."""
        whole = False
        for at, body in self._bodies.items():
            try:
                records = _decoder.decode(body)
            except (msgspec.DecodeError, RecursionError, ValueError, TypeError) as error:
                raise StorageError(f"{self.path!r} has a malformed record at byte {at}: {error}") from None
            whole = whole or any(type(record) is Whole for record in records)
            yield from records
        if not whole:
            raise StorageError(
                f"{self.path!r} is damaged or cut short at byte {self.end}, too early to repair, and nothing has been "
                "deleted: put back a copy, or move its directory away and restore another checkpoint"
            )

    def good_bytes(self) -> bytes:
        """A journal of the frames before the first bad one."""
        return header(self.salt) + self._data[self._start : self.end]

    def _frame_at(self, at: int) -> memoryview | None:
        if len(self._data) - at < _FRAME.size:
            return None
        mark, length, checksum = _FRAME.unpack_from(self._data, at)
        body = memoryview(self._data)[at + _FRAME.size : at + _FRAME.size + length]
        return (
            body if mark == _MARK and len(body) == length and checksums.checksum(body, self.salt) == checksum else None
        )

    def _ending(self) -> Ending:
        field = self._data[_HEADER.size : self._start]
        synced = int.from_bytes(field[:8], "little")
        known = field == _synced(synced, self.salt)
        if known and self.end < synced:
            return "damaged"
        if self.end >= len(self._data):
            return "clean"
        if self._has_later_frame() or not self._looks_torn():
            return "damaged"
        return "torn" if known else "doubtful"

    def _has_later_frame(self) -> bool:
        at = self.end
        while (at := self._data.find(_MARK, at + 1)) >= 0:
            if self._frame_at(at) is not None:
                return True
        return False

    def _looks_torn(self) -> bool:
        """A crash cuts a frame short, or leaves some of its sectors as zeros. It does not change bytes."""
        data, at = self._data, self.end
        if len(data) - at < _FRAME.size or not data[at]:
            return True
        mark, length, checksum = _FRAME.unpack_from(data, at)
        if checksums.checksum(body := data[at + _FRAME.size :], self.salt) == checksum:
            return False  # all of it is there, so its mark or its length has changed
        sectors = (data[start : start + _SECTOR] for start in range(at + -at % _SECTOR, len(data), _SECTOR))
        return (mark == _MARK and length > len(body)) or not all(map(any, sectors))


def read_records(directory: str) -> Iterator[AnyRecord]:
    """Blocking, but only once it is iterated."""
    yield from StoredJournal(directory).records()
