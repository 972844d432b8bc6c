"""Checkpoints: a directory of segments, and a journal whose rename makes them the checkpoint in one step."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
from collections.abc import AsyncIterator, Callable, Container, Sequence
from functools import partial

import anyio

from streamq.engine.catalog import inputs
from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.catalog.journal.snapshot import Snapshot
from streamq.engine.catalog.stream import Stream
from streamq.engine.cluster.replication import Replication
from streamq.engine.cluster.roster import Roster
from streamq.engine.durable import checkpoint_files, journal_file, selection
from streamq.engine.durable.exports import export_units
from streamq.engine.durable.imports import Import
from streamq.engine.durable.streams import DurableStreams
from streamq.engine.node.node import Node
from streamq.engine.turn import in_turns, until
from streamq.errors import StorageError, UsageError, name_some
from streamq.protocol.messages import Checkpoint, Restore, Shortfall
from streamq.sizes import GiB
from streamq.tiers import diskio
from streamq.tiers.ssd import Segments, off_loop, refuse_inside_spill

_LOCK_PATIENCE_S = 2.0


class Checkpoints:
    def __init__(
        self,
        catalog: Catalog,
        submit: Callable[[inputs.Input], None],
        durable: DurableStreams,
        node: Node,
        roster: Roster,
        replication: Replication,
    ) -> None:
        self._catalog = catalog
        self._submit = submit
        self._durable = durable
        self._node = node
        self._roster = roster
        self._replication = replication
        self._lock = asyncio.Lock()
        node.tiers.also_busy.append(self._lock.locked)

    async def write(self, path: str, request: Checkpoint, peer: int) -> Shortfall:
        selection.to_save(request, self._catalog.streams)  # a wrong name is refused before anything is made
        async with self._using(path, "write a checkpoint to", shared=False):
            try:
                return await self._replace(path, request, peer)
            except OSError as error:
                full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not full or not await off_loop(checkpoint_files.remove_leftovers, path):
                    raise
                return await self._replace(path, request, peer)

    async def restore(self, path: str, request: Restore, peer: int, wanted: Container[int]) -> list[str]:
        """Replace streams, all or none, and return those left to other jobs. The bytes are copied in.

        It changes nothing unless its id is still `wanted` at the end, or it would wipe what its caller has put since.
        """
        async with self._using(path, "restore", shared=True):
            records, ids = journal_file.read_records(path), self._node.inventory.new_ids
            replay = await off_loop(
                Replay, selection.as_loaded(records, request.job), path, self._roster.uptime.now(), ids
            )
            if request.job is not None:
                selection.add_emptied(request.job, replay, self._catalog.streams)
            choose = partial(selection.to_restore, request, peer, replay, self._catalog.streams)
            names = choose()
            streams = [replay.streams[name] for name in names]
            durable = self._durable_among(streams)
            is_at_rest = partial(self._catalog.is_at_rest, lambda stream: stream.name in names)
            if sum(unit.nbytes for stream in streams for unit in stream.table.units) > self._node.room_bytes:
                self._submit(inputs.GiveWay(everything=True))
            with Import(path, streams, self._submit, self._node, self._roster, self._replication) as incoming:
                await in_turns(incoming.adopt())
                incoming.in_place = request.in_place and not durable
                for stream in () if incoming.in_place else streams:
                    await (self._durable.save if stream in durable else incoming.load)(stream.table.units)
                    await self._replication.repair(stream)
                await until(is_at_rest)
                if request.id not in wanted:
                    raise UsageError(f"the restore of {path!r} was cancelled")
                incoming.check_intact()
                if taken_up := sorted(set(names).difference(choose())):
                    raise UsageError(f"another job began to use stream {name_some(taken_up)}: restore with streams=")
                if durable != self._durable_among(streams):
                    raise UsageError(f"a stream was made durable while {path!r} was being restored: restore it again")
            self._submit(inputs.Install(streams, [stream.name for stream in durable]))
            self._roster.changed = True
            self._node.tiers.spill.admit_recovered()
            await until(is_at_rest)
            if durable and (error := await self._durable.journal.synced()):
                raise error
            return [] if request.streams else sorted(replay.streams.keys() - names)

    @contextlib.asynccontextmanager
    async def _using(self, path: str, verb: str, *, shared: bool) -> AsyncIterator[None]:
        async with self._lock:
            try:
                if not shared:
                    await off_loop(refuse_inside_spill, path, f"{verb} {path!r}")
                    await off_loop(diskio.make_directory, path)
                lock = await off_loop(diskio.lock_directory, path, _LOCK_PATIENCE_S, shared=shared)
                if lock is None:
                    raise StorageError(f"cannot {verb} {path!r}: an engine or `streamq inspect` is using it")
                try:
                    yield
                finally:
                    os.close(lock)
            except OSError as error:
                raise StorageError(f"cannot {verb} {path!r}: {error}") from error

    async def _replace(self, path: str, request: Checkpoint, peer: int) -> Shortfall:
        await off_loop(checkpoint_files.begin, path)
        disk, journal = Segments(path, GiB, sync=False, mode=diskio.BY_UMASK), journal_file.JournalFile(path)
        try:
            lacking = await self._write_snapshots(disk, journal, request, peer)
            await disk.sync()
            spare = partial(checkpoint_files.spare_older, path, lacking, request.job, list(disk.all))
            older = await off_loop(spare) if lacking else None
            await journal.publish()
        finally:
            if not journal.published:
                with anyio.CancelScope(shield=True):
                    for segment in disk.all.values():
                        await disk.remove(segment)
                    await off_loop(checkpoint_files.abandon, path)
        with contextlib.suppress(OSError):  # the checkpoint is whole, and the next one will try again
            await off_loop(checkpoint_files.remove_segments, path, keep=set(disk.all))
        return Shortfall(sum(map(len, lacking.values())), list(lacking), older)

    async def _write_snapshots(
        self, disk: Segments, journal: journal_file.JournalFile, request: Checkpoint, peer: int
    ) -> dict[str, set[str]]:
        """Returns the keys that could not be saved, as they are lost, by stream."""
        with contextlib.ExitStack() as undo:
            space = self._node.inventory.arena.space
            space.gentle = True  # what the snapshot holds cannot be reused, so the arena grows
            undo.callback(setattr, space, "gentle", False)
            await until(partial(self._catalog.is_at_rest, lambda s: not request.streams or s.name in request.streams))
            streams, named = selection.to_save(request, self._catalog.streams), bool(request.streams or request.job)
            taken = (Snapshot(stream, own=named or peer in stream.openers) for stream in streams)
            snapshots = [undo.enter_context(contextlib.closing(snapshot)) for snapshot in taken]
            for stream, snapshot in zip(streams, snapshots, strict=True):
                if looked_at := stream.table.recent.own_units():
                    snapshot.units = [unit for unit in snapshot.units if unit not in looked_at]
            units = [unit for snapshot in snapshots for unit in snapshot.units]
            places = await export_units(units, disk, self._node, self._roster, self._replication)
            lacking = {}
            for stream, snapshot in zip(streams, snapshots, strict=True):
                saved_at = [places.get(unit.id) for unit in snapshot.units]
                if keys := await in_turns(snapshot.lacking(saved_at)):
                    lacking[stream.name] = keys
                for record in selection.as_saved(snapshot.records(saved_at), request.job):
                    await journal.append([record], sync=False)
            return lacking

    def _durable_among(self, streams: Sequence[Stream]) -> list[Stream]:
        """A stream is durable after a restore if it was before or in the checkpoint, and there is a data directory."""
        durable = []
        for stream in streams:
            old = self._catalog.streams.get(stream.name)
            if old is not None and any(task.consumers for task in old.tasks.values()):
                raise UsageError(f"stream {stream.name!r} has open consumers: close them before restoring over it")
            if self._node.tiers.data_dir.present and (stream.durable or (old is not None and old.durable)):
                durable.append(stream)
        return durable
