"""The journal file: a header, then checksummed frames of records. A frame is applied whole or not at all."""

from __future__ import annotations

import os
import secrets
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import anyio
import msgspec

from streamq.engine.catalog.records import AnyRecord, Record, Whole
from streamq.errors import StorageError
from streamq.tiers import diskio
from streamq.tiers.ssd import off_loop

NAME = "streamq.journal"
DRAFT = NAME + ".new"
VERSION = 2
_MAGIC = b"SQJOURNL"
_HEADER = struct.Struct("<8sIQ")  # magic, version, salt
_MARK = b"SQFR"
_FRAME = struct.Struct("<4sQQ")  # mark, length, checksum (salted, so that users' text cannot pass for a frame)

_encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[list[AnyRecord]] = msgspec.msgpack.Decoder(list[AnyRecord])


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

    async def append(self, records: Sequence[Record], *, sync: bool) -> None:
        body = _encode(records)
        header = b"" if self.nbytes else _HEADER.pack(_MAGIC, VERSION, self._salt)
        data = header + _FRAME.pack(_MARK, len(body), diskio.checksum(body, self._salt)) + body
        await off_loop(diskio.append, self._path, self.nbytes, data, sync)
        self.nbytes += len(data)

    async def publish(self, tail: Sequence[Record] = ()) -> None:
        await self.append([Whole(), *tail], sync=True)
        with anyio.CancelScope(shield=True):  # whoever cleans up must know whether the rename happened
            await off_loop(self._rename)

    def _rename(self) -> None:
        diskio.replace(self._path, self._final)
        self._path = self._final
        diskio.sync_directory(os.path.dirname(self._final))

    async def discard(self) -> None:
        if not self.published:
            await off_loop(diskio.remove, self._path)


def read_records(directory: str) -> Iterator[AnyRecord]:
    """Blocking. A torn last frame is the trace of a crash, and is left out. Any other damage is an error."""
    path = os.path.join(directory, NAME)
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise StorageError(f"{directory!r} is not a checkpoint or a data directory: {error}") from None
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise StorageError(f"{path!r} is not a streamq journal")
    _, version, salt = _HEADER.unpack_from(data)
    if not 1 <= version <= VERSION:
        raise StorageError(f"{path!r} has format version {version}, and this streamq reads up to {VERSION}: upgrade it")
    at, whole = _HEADER.size, False
    while (body := _frame_at(data, at, salt)) is not None:
        try:
            records = _decoder.decode(body)
        except (msgspec.DecodeError, RecursionError, ValueError, TypeError) as error:
            raise StorageError(f"{path!r} has a malformed record at byte {at}: {error}") from None
        whole = whole or any(type(record) is Whole for record in records)
        yield from records
        at += _FRAME.size + len(body)
    if not whole or _has_frame_after(data, at, salt):
        raise StorageError(f"{path!r} is damaged or cut short at byte {at}")


def first_record(directory: str) -> AnyRecord:
    return next(read_records(directory))


def _frame_at(data: bytes, at: int, salt: int) -> memoryview | None:
    if len(data) - at < _FRAME.size:
        return None
    mark, length, checksum = _FRAME.unpack_from(data, at)
    body = memoryview(data)[at + _FRAME.size : at + _FRAME.size + length]
    return body if mark == _MARK and len(body) == length and diskio.checksum(body, salt) == checksum else None


def _has_frame_after(data: bytes, at: int, salt: int) -> bool:
    while (at := data.find(_MARK, at + 1)) >= 0:
        if _frame_at(data, at, salt) is not None:
            return True
    return False
