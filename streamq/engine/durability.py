"""Durable streams. A unit is synced to a segment first, then applied and journalled, and only then is its put answered.

So a failed write of the payload changes nothing, and the journal never names bytes that are not on disk.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from itertools import chain, takewhile
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

from streamq.engine.catalog import Catalog
from streamq.engine.hbm import whole_bytes
from streamq.engine.journal import file
from streamq.engine.journal import records as r
from streamq.engine.journal.replay import Replay
from streamq.engine.journal.snapshot import Snapshot
from streamq.engine.journal.writer import Journal
from streamq.engine.records import Unit
from streamq.engine.store import Store
from streamq.engine.stream import Stream
from streamq.engine.transfers import Transfers, groups, places_of
from streamq.errors import StorageError, StreamqError
from streamq.protocol import Commit
from streamq.sizes import MiB
from streamq.tiers import diskio
from streamq.tiers.ssd import Segments, off_loop, segment_path, segments_in
from streamq.units.format import parse_layout

_LOCK_PATIENCE_S = 2.0
_WRITERS_REMEMBERED = 16384
_SPARE_BYTES = MiB // 2  # left free for the journal, so that acknowledgements can still drain a full disk

Answer = Callable[[StreamqError | None], None]


class _Arrival(NamedTuple):
    commit: Commit
    unit: Unit
    answer: Answer


def _options(stream: Stream) -> object:
    return stream.declared, stream.keep


@contextlib.contextmanager
def data_directory(path: str) -> Iterator[None]:
    try:
        diskio.make_directory(path)
        lock = diskio.lock_directory(path, _LOCK_PATIENCE_S)
    except OSError as error:
        raise StorageError(f"cannot use data_dir={path!r}: {error}") from error
    if lock is None:
        raise StorageError(f"data_dir={path!r} is in use by another engine: stop that one, or give another directory")
    try:
        yield
    finally:
        os.close(lock)


class Durability:
    def __init__(
        self, disk: Segments, catalog: Catalog, store: Store, transfers: Transfers, settle: Callable[[], None]
    ) -> None:
        self.disk = disk
        self.journal = Journal(disk.directory, self._capture, self._live_samples)
        self.receipts: dict[str, list[int]] = {}
        self._catalog = catalog
        self._store = store
        self._transfers = transfers
        self._settle = settle
        self._queue: deque[_Arrival | Callable[[], Awaitable[None]]] = deque()
        self._wake = asyncio.Event()
        self._room_bytes = 0
        self._stored_options: WeakKeyDictionary[Stream, object] = WeakKeyDictionary()

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    async def recover(self) -> None:
        """Only the journal is read. Units stay on disk until they are needed, and are checked then."""
        directory = self.disk.directory
        try:
            for id in segments_in(directory):
                self.disk.add(id, os.path.getsize(segment_path(directory, id)))
        except OSError as error:
            raise StorageError(f"cannot read data_dir={directory!r}: {error}") from error
        if os.path.exists(os.path.join(directory, file.NAME)):
            replay = Replay(file.read_records(directory), directory, time.monotonic())
            self.receipts = dict(list(replay.receipts.items())[-_WRITERS_REMEMBERED:])
            for stream in replay.catalog.streams.values():
                self._adopt(stream)
        elif self.disk.all:
            raise StorageError(f"data_dir={directory!r} has segments but no {file.NAME}: restore it, or empty it")
        self._store.thinned.update(self.disk.all.values())
        self.journal.error = StorageError(f"cannot write a journal in data_dir={directory!r}")
        await self.journal.compact()
        if self.journal.error is not None and not self._catalog.streams:
            raise self.journal.error

    def commit(self, commit: Commit, unit: Unit, answer: Answer) -> None:
        self._queue.append(_Arrival(commit, unit, answer))
        self._wake.set()

    def begin(self, stream: Stream, answer: Answer) -> None:
        """Start journalling a stream. What it already holds is written first, ahead of any later commit."""

        async def persist() -> None:
            try:
                if not stream.table.journalled:
                    await self.save(list(stream.table.units))
                    if self._catalog.stream(stream.name) is stream:  # else a restore has journalled its successor
                        self.journal_images([stream])
            except StorageError as error:
                stream.durable = None
                answer(error)
            else:
                self.journal.then(partial(synced, _options(stream)))

        def synced(options: object, error: StorageError | None) -> None:
            if error is None:
                self._stored_options[stream] = options
            # A journal that cannot be written must not keep readers from what is on disk already.
            answer(None if self._stored_options.get(stream) == options else error)

        self._queue.append(persist)
        self._wake.set()

    def journal_images(self, streams: Iterable[Stream]) -> None:
        """Their units must all be in the data directory. They go in one frame, so a restart finds all or none."""
        self._settle()
        for stream in streams:
            with contextlib.closing(Snapshot(stream)) as snapshot:
                for record in snapshot.records([unit.disk for unit in snapshot.units]):
                    self.journal.append(record)
            stream.table.journalled = True

    async def save(self, units: list[Unit]) -> None:
        """Make the data directory the disk copy of these units."""
        self._store.hold(units)
        try:
            for group in groups(units):
                await self._check_room(sum(map(whole_bytes, group)))
                for part in groups(group):  # they may have moved during the wait
                    for unit, place in zip(part, await self._transfers.save(part, self.disk), strict=True):
                        self._store.set_place(unit, place)
        except OSError as error:
            raise StorageError(f"cannot write to data_dir={self.disk.directory!r}: {error.strerror}") from error
        finally:
            self._store.unhold(units)

    async def rewrite(self, units: list[Unit]) -> None:
        """Give resident units a new place, so that the segment that they were in can go."""
        self._store.hold(units)
        try:
            with contextlib.suppress(OSError):
                places = await self._transfers.save(units, self.disk) if units else []
                for unit, place in zip(units, places, strict=True):
                    if unit.disk is not None and place is not None and not unit.pins and unit.holds == 1:
                        self.journal.append(r.Moved(unit.disk, place))
                        self._store.set_place(unit, place)
        finally:
            self._store.unhold(units)

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._queue:
                if not isinstance(first := self._queue[0], _Arrival):
                    await first()
                    self._queue.popleft()
                    continue
                arrivals = cast(list[_Arrival], list(takewhile(lambda item: isinstance(item, _Arrival), self._queue)))
                await self._commit_group(arrivals)
                for _ in arrivals:
                    self._queue.popleft()

    def stats(self) -> dict[str, Any]:
        return {
            "directory": self.disk.directory.encode(errors="replace").decode(),
            "segment_bytes": self.disk.nbytes,
            "written_bytes": self.disk.written_bytes,
            "journal_bytes": self.journal.file.nbytes,
            "syncs": self.journal.syncs,
            "error": self.journal.error and str(self.journal.error),
        }

    async def _commit_group(self, arrivals: list[_Arrival]) -> None:
        store, units = self._store, [arrival.unit for arrival in arrivals]
        failure: StorageError | None = self.journal.error
        store.hold(units)
        if failure is None:
            try:
                await self.save([a.unit for a in arrivals if parse_layout(a.commit.layout).columns])
            except StorageError as error:
                failure = StorageError(f"{error}; the put was not applied")
        for commit, unit, answer in arrivals:
            try:
                if failure is not None:
                    raise failure
                if unit.lost:
                    raise StorageError("the put was not applied: its HBM pool closed before it was saved")
                self._catalog.stream(commit.stream).commit(commit, unit)
            except StreamqError as error:
                answer(error)
                continue
            store.adopt(unit)
            self._receipt(commit)
            self._settle()
            self.journal.then(answer)
        store.unhold(units)
        self._settle()

    def _receipt(self, commit: Commit) -> None:
        """It shares a frame with the put, so after a restart a writer learns exactly which of its commits applied."""
        if commit.writer is not None:
            writer, oldest_unanswered = commit.writer
            ids = [id for id in self.receipts.pop(writer, ()) if id >= oldest_unanswered]
            self.receipts[writer] = [*ids, commit.id]
            if len(self.receipts) > _WRITERS_REMEMBERED:
                del self.receipts[next(iter(self.receipts))]
            self.journal.append(r.Receipts({writer: self.receipts[writer]}))

    async def _check_room(self, nbytes: int) -> None:
        needed = nbytes + _SPARE_BYTES + self.journal.file.nbytes
        self._room_bytes -= nbytes
        if self._room_bytes < needed:
            free = await off_loop(diskio.free_bytes, self.disk.directory)
            self._room_bytes = free // 2  # others use the disk too, so look again well before it is spent
            if free < needed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _adopt(self, stream: Stream) -> None:
        for place in places_of(stream.table.units):
            if place.segment not in self.disk.all:  # its units will be found lost when they are read
                self.disk.add(place.segment)
        for unit in stream.table.units:
            stored, unit.disk = unit.disk, None
            self._store.set_place(unit, stored)
        stream.durable = stream.table.journalled = True
        self._stored_options[stream] = _options(stream)
        self._catalog.install(stream)

    def _journalled(self) -> list[Stream]:
        return [stream for stream in self._catalog.streams.values() if stream.table.journalled]

    def _live_samples(self) -> int:
        return sum(len(stream.table.samples) for stream in self._journalled())

    @contextlib.contextmanager
    def _capture(self) -> Iterator[Iterable[r.Record]]:
        with contextlib.ExitStack() as undo:
            snapshots = [undo.enter_context(contextlib.closing(Snapshot(stream))) for stream in self._journalled()]
            images = [snapshot.records([unit.disk for unit in snapshot.units]) for snapshot in snapshots]
            yield chain([r.Receipts(dict(self.receipts))], *images)
