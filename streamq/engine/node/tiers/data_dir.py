"""A node's data directory: the synced copies of durable units. What they mean is in the catalog's journal."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from streamq.engine.catalog import records as r
from streamq.engine.catalog.samples.sample import Unit
from streamq.engine.node.tiers.copies import Inventory
from streamq.engine.node.tiers.hbm import whole_bytes
from streamq.engine.node.tiers.transfers import Transfers, groups
from streamq.errors import StorageError
from streamq.sizes import MiB
from streamq.tiers import diskio
from streamq.tiers.ssd import Segments, off_loop, segment_path, segments_in

_LOCK_PATIENCE_S = 2.0
_SPARE_BYTES = MiB // 2  # left free for the journal, so that acknowledgements can still drain a full disk
_IDENTITY = "catalog.id"


class Log(Protocol):
    def append(self, record: r.Record) -> None: ...

    async def caught_up(self) -> None:
        """Return when everything appended so far is on disk."""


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


class DataDir:
    def __init__(self, disk: Segments, inventory: Inventory, transfers: Transfers, log: Log) -> None:
        self.disk = disk
        self.log = log
        self._inventory = inventory
        self._transfers = transfers
        self._room_bytes = 0

    @property
    def spare_bytes(self) -> int:
        return _SPARE_BYTES

    def scan(self) -> None:
        directory = self.disk.directory
        try:
            for id in segments_in(directory):
                self.disk.add(id, os.path.getsize(segment_path(directory, id)))
        except OSError as error:
            raise StorageError(f"cannot read data_dir={directory!r}: {error}") from error

    def read_identity(self) -> str | None:
        """Of the catalog that this directory belongs to, once it has been part of a cluster."""
        with contextlib.suppress(OSError, ValueError):
            return Path(self.disk.directory, _IDENTITY).read_text().strip() or None
        return None

    def write_identity(self, identity: str | None) -> None:
        if identity is not None and identity != self.read_identity():
            try:
                (path := Path(self.disk.directory, _IDENTITY)).write_text(f"{identity}\n")
                diskio.sync_file(str(path))
                diskio.sync_directory(self.disk.directory)
            except OSError as error:
                raise StorageError(f"cannot write to data_dir={self.disk.directory!r}: {error}") from error

    def has(self, unit: Unit) -> bool:
        return unit.disk is not None and unit.disk.segment in self.disk.all

    async def save_here(self, units: list[Unit]) -> None:
        """Make the data directory the disk copy of these units."""
        self._inventory.hold(units)
        try:
            for group in groups(units):
                await self._check_room(sum(map(whole_bytes, group)))
                for part in groups(group):  # they may have moved during the wait
                    for unit, place in zip(part, await self._transfers.save(part, self.disk), strict=True):
                        self._inventory.set_place(unit, place)
        except OSError as error:
            raise StorageError(f"cannot write to data_dir={self.disk.directory!r}: {error.strerror}") from error
        finally:
            self._inventory.unhold(units)

    async def rewrite(self, units: list[Unit]) -> None:
        """Give resident units a new place, so that the segment that they were in can go."""
        self._inventory.hold(units)
        try:
            with contextlib.suppress(OSError):
                places = await self._transfers.save(units, self.disk) if units else []
                for unit, place in zip(units, places, strict=True):
                    if unit.disk is not None and place is not None and not unit.pins and unit.holds == 1:
                        self.log.append(r.Moved(unit.disk, place))
                        self._inventory.set_place(unit, place)
        finally:
            self._inventory.unhold(units)

    async def _check_room(self, nbytes: int) -> None:
        needed = nbytes + self.spare_bytes
        self._room_bytes -= nbytes
        if self._room_bytes < needed:
            free = await off_loop(diskio.free_bytes, self.disk.directory)
            self._room_bytes = free // 2  # others use the disk too, so look again well before it is spent
            if free < needed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
