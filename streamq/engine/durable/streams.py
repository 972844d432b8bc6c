"""Durable streams: recovers them at the start, and saves what they hold before the journal speaks of it."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from streamq.engine.catalog import inputs
from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.unit import Unit
from streamq.engine.cluster.replication import Replication
from streamq.engine.cluster.roster import Roster
from streamq.engine.durable.directories import Kind, expect
from streamq.engine.durable.journal import Journal
from streamq.engine.durable.journal_file import StoredJournal
from streamq.engine.durable.repair import leave_out_torn_end
from streamq.engine.node.node import Node
from streamq.engine.slices import at_once
from streamq.engine.turn import until
from streamq.errors import CapacityError, EngineUnavailable, PathError, StorageError, Timeout
from streamq.protocol.cluster import CATALOG_NODE


def _options(stream: Stream) -> object:
    return stream.declared, stream.keep


class DurableStreams:
    """With no data directory there are none, and the journal stays empty."""

    def __init__(
        self,
        catalog: Catalog,
        submit: Callable[[inputs.Input], None],
        journal: Journal,
        node: Node,
        roster: Roster,
        replication: Replication,
    ) -> None:
        self.journal = journal
        self.identity: str | None = None  # which the stores' data directories are marked with
        self._catalog = catalog
        self._submit = submit
        self._node = node
        self._data_dir = node.tiers.data_dir
        self._roster = roster
        self._replication = replication
        self._persisting = asyncio.Lock()
        self._stored_options: WeakKeyDictionary[Stream, object] = WeakKeyDictionary()
        self._data_dir.journal_bytes = lambda: journal.file.nbytes

    async def recover(self, *, in_cluster: bool) -> None:
        """Only the journal is read. Units stay on disk until they are needed, and are checked then."""
        data_dir, directory = self._data_dir, self._data_dir.disk.directory
        if not data_dir.present:
            return
        data_dir.scan()
        if expect(directory, f"use data_dir={directory!r}", Kind.CATALOG) is Kind.CATALOG:
            stored = StoredJournal(directory)
            replay = Replay(stored.records(), directory, time.monotonic(), self._node.inventory.new_ids)
            leave_out_torn_end(stored)
            self._submit(inputs.Recover(replay.streams.values(), replay.receipts))
            for stream in replay.streams.values():
                self._stored_options[stream] = _options(stream)
                for unit in stream.table.units:
                    self._roster.await_keeper(unit)
        orphans = at_once(self._roster.orphans(data_dir.disk.all))
        at_once(self._roster.adopt(self._roster.members[CATALOG_NODE], orphans))
        self._node.adopt(list(orphans.values()))
        self.journal.error = StorageError(f"cannot write a journal in data_dir={directory!r}")
        await self.journal.compact()
        if self.journal.error is not None and not self._catalog.streams:
            raise self.journal.error
        if in_cluster:
            self.identity = data_dir.read_identity() or secrets.token_hex(16)
            data_dir.write_identity(self.identity)

    def start(self) -> None:
        self._node.tasks.start_soon(self.journal.run)
        if self._data_dir.present:
            self._node.tasks.start_soon(self.journal.keep_compact)

    async def attach(self, name: str, id: str) -> tuple[str, bool]:
        """Answer an `Attach` when the stream, with its options, would survive a crash."""
        await self._persist(name, id)
        options = _options(stream := self._catalog.stream(name, id))
        if (error := await self.journal.synced()) is None:
            self._stored_options[stream] = options
        elif self._stored_options.get(stream) != options:  # else what is on disk will do, and readers may go on
            raise error
        return id, True

    async def prepare_write(self, name: str, id: str, units: list[Unit], patience_s: float) -> None:
        """Return when a commit of these units can be journalled."""
        await self._persist(name, id)
        if self.journal.error is not None:
            raise self.journal.error
        await self._replication.save(units, patience_s)

    async def save(self, units: Iterable[Unit]) -> None:
        try:
            with self._roster.holds.take(units) as held:
                await self._roster.arrived(list(held.items))
                await self._replication.save(held.items)
        except (CapacityError, EngineUnavailable, PathError, Timeout) as error:
            raise StorageError(f"a unit on another node cannot be saved: {error}") from error

    def stats(self) -> dict[str, Any] | None:
        if not self._data_dir.present:
            return None
        return {
            "directory": self._data_dir.disk.directory.encode(errors="replace").decode(),
            "segment_bytes": self._data_dir.disk.nbytes,
            "written_bytes": self._data_dir.disk.written_bytes,
            "journal_bytes": self.journal.file.nbytes,
            "syncs": self.journal.syncs,
            "error": self.journal.error and str(self.journal.error),
        }

    async def _persist(self, name: str, id: str) -> None:
        """Save what a newly durable stream holds, and start its journal. Its commits wait for this."""
        if self._catalog.stream(name, id).table.journalled and not self._persisting.locked():
            return
        async with self._persisting:
            if (stream := self._catalog.stream(name, id)).table.journalled:
                return
            if not stream.durable:
                raise StorageError(f"stream {name!r} could not be made durable")
            try:
                await self.save(stream.table.units)
            except StorageError:
                self._submit(inputs.Persisted(name, ok=False, stream_id=id))
                raise
            self._submit(inputs.Persisted(name, ok=True, stream_id=id))
            await until(lambda: stream.table.journalled or self._catalog.streams.get(name) is not stream)
            await until(lambda: self._catalog.is_at_rest(lambda other: other.name == name))
