"""The SSD tier: append-only segment files. Spill directories, data directories and checkpoints all use them."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import aiofiles.os
from msgspec.structs import replace

from streamq.errors import StorageError
from streamq.tiers import diskio
from streamq.units.place import Place

_SEGMENT_NAME = re.compile(r"units-([0-9a-f]{16})\.seg")
_SPILL_NAME = re.compile(r"streamq-spill-[0-9a-f]{16}")

P = ParamSpec("P")
T = TypeVar("T")


def off_loop(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
    """Disk I/O never runs on the engine's loop."""
    return aiofiles.os.wrap(call)(*args, **kwargs)


def segment_path(directory: str, id: int) -> str:
    return os.path.join(directory, f"units-{id:016x}.seg")


def segments_in(directory: str) -> list[int]:
    return [int(match[1], 16) for name in os.listdir(directory) if (match := _SEGMENT_NAME.fullmatch(name))]


class Segment:
    def __init__(self, id: int, path: str, nbytes: int = 0) -> None:
        self.id = id
        self.path = path
        self.nbytes = nbytes
        self.copies: set[Any] = set()  # that are in it
        self.writing = False


class Segments:
    """The segments of one directory. Each takes one write at a time; concurrent writes go to different ones."""

    def __init__(self, directory: str, segment_bytes: int, *, sync: bool, mode: int = diskio.PRIVATE) -> None:
        self.directory = directory
        self.segment_bytes = segment_bytes
        self.all: dict[int, Segment] = {}
        self.open: list[Segment] = []  # that have room and no writer
        self.nbytes = self.written_bytes = self.writes = 0
        self.slack_bytes = 0  # below this size there is no hurry to delete
        self._sync = sync
        self._mode = mode

    def add(self, id: int, nbytes: int = 0, path: str | None = None) -> Segment:
        self.all[id] = segment = Segment(id, path or segment_path(self.directory, id), nbytes)
        self.nbytes += nbytes
        return segment

    async def append(self, memory: memoryview, extents: Sequence[diskio.Extent]) -> list[Place]:
        with self._room(diskio.written_size(extents)) as (segment, at):
            arguments = segment.path, at, segment.id, memory, extents, self._sync, self._mode
            return await off_loop(diskio.write_units, *arguments)

    async def copy(self, source: str, places: Sequence[Place]) -> list[tuple[Place, Place] | None]:
        """Copy neighbouring units from another file. For each: what is intact of it there, and where that is here."""
        start, nbytes = diskio.cover(places)
        with self._room(nbytes) as (segment, at):
            intact = await off_loop(diskio.copy_units, source, places, segment.path, at, self._sync, self._mode)
        shift = at - start
        return [None if x is None else (x, replace(x, segment=segment.id, offset=x.offset + shift)) for x in intact]

    async def sync(self) -> None:
        for segment in self.all.values():
            await off_loop(diskio.sync_file, segment.path)
        await off_loop(diskio.sync_directory, self.directory)

    def seal(self, segment: Segment) -> None:
        if segment in self.open:
            self.open.remove(segment)

    def forget(self, segment: Segment) -> None:
        """Take an empty segment out of use. Its bytes count until `remove` is done."""
        self.seal(segment)
        del self.all[segment.id]

    async def remove(self, segment: Segment) -> None:
        with contextlib.suppress(OSError):  # the next engine to use the directory sweeps it
            await off_loop(diskio.remove, segment.path)
        self.nbytes -= segment.nbytes

    def _resize(self, segment: Segment, nbytes: int) -> None:
        self.nbytes += nbytes - segment.nbytes
        segment.nbytes = nbytes

    @contextlib.contextmanager
    def _room(self, nbytes: int) -> Iterator[tuple[Segment, int]]:
        segment = self.open.pop() if self.open else self.add(secrets.randbits(63))
        at, segment.writing = segment.nbytes, True
        self._resize(segment, at + nbytes)
        self.writes += 1
        try:
            yield segment, at
        except OSError:
            self._resize(segment, at)
            raise
        finally:
            segment.writing = False
            self.writes -= 1
        self.written_bytes += segment.nbytes - at
        if segment.nbytes < self.segment_bytes:
            self.open.append(segment)


@contextlib.contextmanager
def spill_directory(parent: str) -> Iterator[str]:
    """A directory of this engine's own, locked while it lives. Those of dead engines are swept away first."""
    path = os.path.join(parent, f"streamq-spill-{secrets.token_hex(8)}")
    with contextlib.ExitStack() as undo:
        try:
            refuse_inside_spill(parent, f"use spill_dir={parent!r}")
            diskio.make_directory(parent)
            with contextlib.ExitStack() as guard:  # or another engine's sweep could find the new one not yet locked
                if (parent_lock := diskio.lock_directory(parent, 1.0)) is not None:
                    guard.callback(os.close, parent_lock)
                _sweep(parent)
                os.mkdir(path, 0o700)
                undo.callback(_remove_spill_directory, path)
                if (lock := diskio.lock_directory(path, 1.0)) is not None:
                    undo.callback(os.close, lock)
        except OSError as error:
            raise StorageError(f"cannot use spill_dir={parent!r}: {error}") from error
        yield path


def refuse_inside_spill(path: str, use: str) -> None:
    """What is in an engine's own spill directory is taken for waste. `use` completes "cannot ..."."""
    if any(map(_SPILL_NAME.fullmatch, os.path.realpath(path).split(os.sep))):
        raise StorageError(f"cannot {use}: an engine's spill files go there, and are deleted. Give another directory")


def sweep_spill_directories(parent: str) -> None:
    """Delete those of dead engines, unless an engine is starting there, which does the same."""
    if (lock := diskio.lock_directory(parent, 1.0)) is not None:
        try:
            _sweep(parent)
        finally:
            os.close(lock)


def _sweep(parent: str) -> None:
    for name in filter(_SPILL_NAME.fullmatch, os.listdir(parent)):
        with contextlib.suppress(OSError):  # it is another user's
            if (lock := diskio.lock_directory(os.path.join(parent, name), 0)) is not None:
                _remove_spill_directory(os.path.join(parent, name))
                os.close(lock)


def _remove_spill_directory(path: str) -> None:
    """An engine puts only segments there. Any other file may be a journal that needs them, so then all stay."""
    with contextlib.suppress(OSError):
        others = [name for name in os.listdir(path) if not _SEGMENT_NAME.fullmatch(name)]
        if not os.path.islink(path) and all(os.path.isdir(os.path.join(path, name)) for name in others):
            for id in segments_in(path):
                diskio.remove(segment_path(path, id))
            os.rmdir(path)
