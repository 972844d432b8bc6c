"""Durable streams. A unit is synced to a segment first, then applied and journalled, and only then is its put answered.

So a failed write of the payload changes nothing, and the journal never names bytes that are not on disk.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from itertools import chain, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from weakref import WeakKeyDictionary

from streamq.engine.catalog import records as r
from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.catalog.journal.snapshot import Snapshot
from streamq.engine.catalog.samples.sample import Unit
from streamq.engine.catalog.stream import Stream
from streamq.engine.durable import journal_file
from streamq.engine.durable.journal import Journal
from streamq.engine.node.tiers.data_dir import DataDir
from streamq.errors import CapacityError, EngineUnavailable, PathError, StorageError, StreamqError, Timeout
from streamq.protocol.messages import Commit
from streamq.tiers.ssd import Segments
from streamq.units.format import parse_layout

if TYPE_CHECKING:
    from streamq.engine.engine import Engine

Answer = Callable[[StreamqError | None], None]


class _Arrival(NamedTuple):
    commit: Commit
    unit: Unit
    answer: Answer


def _options(stream: Stream) -> object:
    return stream.declared, stream.keep


class DurableStreams(DataDir):
    def __init__(self, disk: Segments, engine: Engine) -> None:
        self.journal = Journal(disk.directory, self._capture, self._live_samples)
        super().__init__(disk, engine.inventory, engine.transfers, self.journal)
        self.identity: str | None = None  # which the stores' data directories are marked with
        self._engine = engine
        self._catalog = engine.catalog
        self._settle = engine.settle
        self._queue: deque[_Arrival | Callable[[], Awaitable[None]]] = deque()
        self._wake = asyncio.Event()
        self._stored_options: WeakKeyDictionary[Stream, object] = WeakKeyDictionary()

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    @property
    def spare_bytes(self) -> int:
        return super().spare_bytes + self.journal.file.nbytes

    async def recover(self) -> None:
        """Only the journal is read. Units stay on disk until they are needed, and are checked then."""
        directory, name = self.disk.directory, journal_file.NAME
        self.scan()
        if os.path.exists(os.path.join(directory, name)):
            replay = Replay(journal_file.read_records(directory), directory, time.monotonic())
            self._engine.receipts.load(replay.receipts)
            for stream in replay.catalog.streams.values():
                self._adopt(stream)
        elif self.disk.all:
            raise StorageError(
                f"data_dir={directory!r} has segments but no {journal_file.NAME}: restore it, or empty it"
            )
        self._inventory.thinned.update(self.disk.all.values())
        self.journal.error = StorageError(f"cannot write a journal in data_dir={directory!r}")
        await self.journal.compact()
        if self.journal.error is not None and not self._catalog.streams:
            raise self.journal.error
        if self._engine.hub is not None:
            self.identity = self.read_identity() or secrets.token_hex(16)
            self.write_identity(self.identity)

    def commit(self, commit: Commit, unit: Unit, answer: Answer) -> None:
        self._inventory.hold([unit])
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
                for record in snapshot.records([unit.stored for unit in snapshot.units]):
                    self.journal.append(record)
            stream.table.journalled = True

    async def save(self, units: list[Unit]) -> None:
        """Give each of these units a copy in a data directory: that of a node which has it, where there is one."""
        self._inventory.hold(units)
        try:
            if self._engine.hub is not None:
                await self._engine.hub.replication.save(units)
            await self.save_here([unit for unit in units if not (unit.away and unit.away.place) and not self.has(unit)])
        except (CapacityError, EngineUnavailable, PathError, Timeout) as error:
            raise StorageError(f"a unit on another node cannot be saved: {error}") from error
        finally:
            self._inventory.unhold(units)

    async def drained(self) -> StorageError | None:
        """Return when every commit that has arrived so far is applied and journalled, or refused; or say why not."""
        reached = asyncio.Event()

        async def mark() -> None:
            reached.set()

        self._queue.append(mark)
        self._wake.set()
        await reached.wait()
        return await self.journal.synced()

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
        inventory, units = self._inventory, [arrival.unit for arrival in arrivals]
        failure: StorageError | None = self.journal.error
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
                    raise StorageError("the put was not applied: its HBM pool or its node was lost before it was saved")
                self._catalog.stream(commit.stream).commit(commit, unit)
            except StreamqError as error:
                answer(error)
                continue
            inventory.adopt(unit)
            if receipt := self._engine.receipts.note(commit):  # in the put's frame, so a restart has both or neither
                self.journal.append(r.Receipts(receipt))
            self._settle()
            self.journal.then(answer)
        inventory.unhold(units)
        self._settle()

    def _adopt(self, stream: Stream) -> None:
        hub = self._engine.hub
        for unit in stream.table.units:
            place, unit.disk = unit.disk, None
            if place is not None and place.segment not in self.disk.all and hub is not None:
                hub.roster.set_place(unit, place, None)
                hub.roster.await_keeper(unit)
                continue
            if place is not None and place.segment not in self.disk.all:  # it will be found lost when it is read
                self.disk.add(place.segment)
            self._inventory.set_place(unit, place)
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
            images = [snapshot.records([unit.stored for unit in snapshot.units]) for snapshot in snapshots]
            yield chain([r.Receipts(dict(self._engine.receipts.of))], *images)
