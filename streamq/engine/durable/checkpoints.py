"""Checkpoints: a directory of segments, and a journal whose rename makes them the checkpoint in one step."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

import anyio
import msgspec

from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.catalog.journal.snapshot import Snapshot
from streamq.engine.catalog.samples.sample import HERE, NOWHERE, Unit
from streamq.engine.catalog.stream import Stream
from streamq.engine.durable import journal_file
from streamq.engine.node.tiers.transfers import groups, places_of
from streamq.errors import CapacityError, StorageError, UsageError
from streamq.protocol.messages import Attach
from streamq.sizes import GiB, format_size
from streamq.tiers import diskio
from streamq.tiers.ssd import Segments, off_loop, segment_path, segments_in
from streamq.units.place import Place

if TYPE_CHECKING:
    from streamq.engine.engine import Engine

_LOCK_PATIENCE_S = 2.0
_WRITERS = 3
_EXPORT_UNITS = 256


@contextlib.asynccontextmanager
async def _using(engine: Engine, path: str, verb: str, *, shared: bool) -> AsyncIterator[None]:
    async with engine.checkpointing:
        try:
            if not shared:
                await off_loop(diskio.make_directory, path)
            lock = await off_loop(diskio.lock_directory, path, _LOCK_PATIENCE_S, shared=shared)
            if lock is None:
                raise StorageError(f"cannot {verb} {path!r}: an engine or `streamq inspect` is using that directory")
            try:
                yield
            finally:
                os.close(lock)
        except OSError as error:
            raise StorageError(f"cannot {verb} {path!r}: {error}") from error


async def checkpoint(engine: Engine, path: str) -> None:
    async with _using(engine, path, "write a checkpoint to", shared=False):
        try:
            await _replace(engine, path)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not await off_loop(_remove_leftovers, path):
                raise
            await _replace(engine, path)


async def _replace(engine: Engine, path: str) -> None:
    disk, journal = Segments(path, GiB, sync=False), journal_file.JournalFile(path)
    try:
        await _write(engine, disk, journal)
    finally:
        if not journal.published:
            with anyio.CancelScope(shield=True):
                for segment in disk.all.values():
                    await disk.remove(segment)
                await journal.discard()
    with contextlib.suppress(OSError):  # the checkpoint is whole, and the next one will try again
        await off_loop(_remove_segments, path, keep=set(disk.all))


def _remove_segments(path: str, keep: set[int]) -> bool:
    others = set(segments_in(path)) - keep
    for id in others:
        diskio.remove(segment_path(path, id))
    return bool(others)


def _remove_leftovers(path: str) -> bool:
    """Win back the room that crashed checkpoints took. Finding it means a replay, so this waits for a full disk."""
    units: list[Unit] = []
    if os.path.exists(os.path.join(path, journal_file.NAME)):
        try:
            streams = Replay(journal_file.read_records(path), path, 0.0).catalog.streams.values()
        except StorageError:
            return False
        units = [unit for stream in streams for unit in stream.table.units]
    diskio.sync_directory(path)  # or a power loss could bring back an older journal
    return _remove_segments(path, keep={place.segment for place in places_of(units)})


async def _write(engine: Engine, disk: Segments, journal: journal_file.JournalFile) -> None:
    with contextlib.ExitStack() as undo:
        engine.inventory.arena.space.gentle = True  # what the snapshot holds cannot be reused, so the arena grows
        undo.callback(setattr, engine.inventory.arena.space, "gentle", False)
        snapshots = [undo.enter_context(contextlib.closing(Snapshot(s))) for s in engine.catalog.streams.values()]
        places = await _save(engine, [unit for snapshot in snapshots for unit in snapshot.units], disk)
        for snapshot in snapshots:
            for record in snapshot.records([places[unit] for unit in snapshot.units]):
                await journal.append([record], sync=False)
    await disk.sync()
    await journal.publish()


async def _save(engine: Engine, units: list[Unit], disk: Segments) -> dict[Unit, Place | None]:
    """Units are held from the moment of the snapshot, each only until it is written, the oldest first."""
    inventory, hub = engine.inventory, engine.hub
    away = [unit for unit in units if unit.away is not None and not unit.is_here]
    exports = [away[first : first + _EXPORT_UNITS] for first in range(0, len(away), _EXPORT_UNITS)]
    work = chain(groups([unit for unit in units if unit.away is None or unit.is_here]), exports)
    places: dict[Unit, Place | None] = {}
    errors: list[OSError | StorageError] = []

    async def write() -> None:
        try:
            while not errors and (group := next(work, None)):
                export = hub is not None and any(unit.away is not None and not unit.is_here for unit in group)
                save = hub.replication.export if export and hub is not None else engine.transfers.save
                places.update(zip(group, await save(group, disk), strict=True))
                inventory.unhold(group)
                engine.settle()
        except (OSError, StorageError) as error:
            errors.append(error)

    inventory.hold(units)
    try:
        async with anyio.create_task_group() as writers:
            for _ in range(_WRITERS):
                writers.start_soon(write)
    finally:
        inventory.unhold(unit for unit in units if unit not in places)
    if errors:
        raise errors[0]
    return places


async def restore(engine: Engine, path: str, wipe_loose: bool = False) -> None:
    """Replace the streams that the checkpoint has, all or none. Their bytes are copied in, so it may go afterwards."""
    async with _using(engine, path, "restore", shared=True):
        replay = await off_loop(Replay, journal_file.read_records(path), path, time.monotonic())
        for name, old in engine.catalog.streams.items():
            if wipe_loose and old.table.schema.loose and name not in replay.catalog.streams:
                replay.catalog.attach(Attach(0, name, keep=old.keep, loose=old.table.schema.loose))
        streams = list(replay.catalog.streams.values())
        _settle_options(engine, streams)
        units = [unit for stream in streams for unit in stream.table.units if not unit.lost]
        source, durable = _borrow(engine, path, units), [stream for stream in streams if stream.durable]
        try:
            await _bring_in(engine, streams)
            if any(unit.lost for unit in units):
                raise StorageError(f"cannot restore {path!r}: it is damaged; `streamq inspect` says where")
            _settle_options(engine, streams)
            if durable != [stream for stream in streams if stream.durable]:
                raise UsageError(f"a stream was made durable while {path!r} was being restored: restore it again")
        except BaseException:
            for unit in units:
                unit.live = 0
                engine.inventory.drop(unit)
            raise
        finally:
            engine.inventory.disks.remove(source)
            engine.inventory.disk_only_bytes.pop(source, None)
        for stream in streams:
            for task in stream.tasks.values():  # no rank outlives a restore
                task.ledger.standings.rewind()
            engine.catalog.install(stream)
        if engine.hub is not None:
            engine.hub.roster.changed = True
        if engine.durability is not None:
            engine.spill.admit_recovered()
            engine.durability.journal_images(durable)
            if error := await engine.durability.journal.synced():
                raise error


def _settle_options(engine: Engine, streams: Sequence[Stream]) -> None:
    """A stream is durable afterwards if it was before or in the checkpoint, and there is a data directory."""
    for stream in streams:
        old = engine.catalog.streams.get(stream.name)
        if old is not None and any(task.consumers for task in old.tasks.values()):
            raise UsageError(f"stream {stream.name!r} has open consumers: close them before restoring over it")
        if stream.durable and engine.durability is None:
            stream.durable = None
        elif old is not None and old.durable:
            stream.durable = True


def _borrow(engine: Engine, path: str, units: Sequence[Unit]) -> Segments:
    """Let the store see the checkpoint's files, under fresh names. With no directory, they are never tidied."""
    source = Segments("", 0, sync=False)
    ids = {id: secrets.randbits(63) for id in {place.segment for place in places_of(units)}}
    for old, new in ids.items():
        source.add(new, path=segment_path(path, old))
    engine.inventory.disks.append(source)
    for unit, place in zip(units, places_of(units), strict=True):
        unit.disk = None
        engine.inventory.set_place(unit, msgspec.structs.replace(place, segment=ids[place.segment]))
    return source


async def _bring_in(engine: Engine, streams: Sequence[Stream]) -> None:
    inventory, spill, loaded = engine.inventory, engine.spill, deque[Unit]()
    for stream in streams:
        units = [unit for unit in stream.table.units if not unit.lost]
        if stream.durable and engine.durability is not None:
            await engine.durability.save(units)
            continue
        for group in groups(units, engine.transfers.group_bytes):
            nbytes = diskio.cover(places_of(group))[1]
            spill = spill.spill if spill.disk_bytes + nbytes <= spill.limit_bytes else None
            while not await _load(engine, group, inventory.budget_bytes // 2 if spill else inventory.budget_bytes):
                if await _spread(engine, loaded):
                    continue
                if spill is None:
                    await _check_reach(engine, group)
                    others = "" if engine.hub is None else ", and no other node has room"
                    raise CapacityError(
                        f"the checkpoint does not fit in memory={format_size(inventory.budget_bytes)}, and "
                        f"{spill.explain()}{others}: raise memory=, or give it room to spill"
                    )
                for unit, place in zip(group, await engine.transfers.save(group, spill), strict=True):
                    inventory.set_place(unit, place)
                break
            else:
                loaded += group


async def _spread(engine: Engine, loaded: deque[Unit]) -> bool:
    """Make room by moving what has been restored so far to other nodes."""
    while loaded and loaded[0].offset == NOWHERE:
        loaded.popleft()
    return engine.hub is not None and await engine.hub.replication.relieve(HERE, list(loaded))


async def _load(engine: Engine, group: list[Unit], ceiling: int) -> bool:
    engine.inventory.pin(group)
    try:
        if loads := engine.transfers.load(group, ceiling):
            await asyncio.wait(loads)
        if any(unit.offset == NOWHERE and not unit.lost for unit in group):
            return False
        for unit in group:
            engine.inventory.set_place(unit, None)
        return True
    finally:
        engine.inventory.unpin(group)


async def _check_reach(engine: Engine, group: list[Unit]) -> None:
    """A load also fails if its file cannot be opened. Raise that error, so that memory does not get the blame."""
    places = places_of(group)
    await off_loop(diskio.verify_units, engine.inventory.segment_of(places[0]).path, places)
