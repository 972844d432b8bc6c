"""A node's data directory: the synced copies of durable units. What they mean is in the catalog's journal."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from streamq.deadlines import PREDECESSOR_S
from streamq.engine.node.tiers.copies import Copy, Inventory
from streamq.engine.node.tiers.transfers import Transfers, groups
from streamq.engine.node.tiers.upstream import Upstream
from streamq.errors import StorageError
from streamq.sizes import MiB
from streamq.tiers import checksums, diskio
from streamq.tiers.ssd import Segments, off_loop, refuse_inside_spill, segment_path, segments_in

_log = logging.getLogger(__name__)
_SPARE_BYTES = MiB // 2  # left free for the journal, so that acknowledgements can still drain a full disk
IDENTITY = "catalog.id"


@contextlib.contextmanager
def data_directory(path: str) -> Iterator[None]:
    try:
        refuse_inside_spill(path, f"use data_dir={path!r}")
        diskio.make_directory(path)
        lock = diskio.lock_directory(path, PREDECESSOR_S)
    except OSError as error:
        raise StorageError(f"cannot use data_dir={path!r}: {error}") from error
    if lock is None:
        raise StorageError(f"data_dir={path!r} is in use by another engine: stop that one, or give another directory")
    try:
        yield
    finally:
        os.close(lock)


def read_identity(directory: str) -> str | None:
    """Of the catalog that it belongs to, once it has been part of a cluster. A repair adds a space and a word."""
    with contextlib.suppress(OSError, ValueError):
        return Path(directory, IDENTITY).read_text().strip() or None
    return None


def write_identity(directory: str, identity: str) -> None:
    diskio.rewrite(os.path.join(directory, IDENTITY), f"{identity}\n".encode(), diskio.BY_UMASK)


def catalog_of(identity: str | None) -> str | None:
    return identity and identity.partition(" ")[0]


def set_aside(directory: str, occasion: bytes, *names: str) -> str:
    """Link the segments, the identity and the files with `names` into a folder, which is one for each `occasion`.

    Hard links need no room, and stay as they are, since an engine writes only to files that it has made.
    """
    diskio.make_directory(
        kept := os.path.join(os.path.abspath(directory), f"set-aside-{checksums.checksum(occasion):016x}")
    )
    for name in (*names, IDENTITY, *(segment_path("", id) for id in segments_in(directory))):
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            diskio.link(os.path.join(directory, name), os.path.join(kept, name))
    diskio.sync_directory(kept)
    return kept


class DataDir:
    """A node with no `data_dir` has one that is not `present`, and is asked to save nothing."""

    def __init__(self, disk: Segments, inventory: Inventory, transfers: Transfers, upstream: Upstream) -> None:
        self.disk = disk
        self.present = bool(disk.directory)
        self.upstream = upstream
        self.journal_bytes: Callable[[], int] = int  # of a journal in this directory, whose rewriting needs as much
        self.saves = 0  # under way
        self._inventory = inventory
        self._transfers = transfers
        self._unsaved: list[Copy] = []
        self._writing = asyncio.Lock()
        self._room_bytes = 0

    def scan(self) -> None:
        directory = self.disk.directory
        try:
            for id in segments_in(directory):
                self.disk.add(id, os.path.getsize(segment_path(directory, id)))
            self.disk.slack_bytes = (self.disk.nbytes + diskio.free_bytes(directory)) // 2
        except OSError as error:
            raise StorageError(f"cannot read data_dir={directory!r}: {error}") from error

    def read_identity(self) -> str | None:
        return read_identity(self.disk.directory)

    def write_identity(self, identity: str | None) -> None:
        """A store's catalog has a new one if it has left out part of its journal, which may name segments here."""
        if identity is not None and identity != (old := self.read_identity()):
            try:
                if old is not None and self.disk.all:
                    kept = set_aside(self.disk.directory, identity.encode())
                    _log.warning("the catalog's journal was repaired, so this node's files are also kept in %r", kept)
                write_identity(self.disk.directory, identity)
            except OSError as error:
                raise StorageError(f"cannot write to data_dir={self.disk.directory!r}: {error}") from error

    async def save(self, copies: list[Copy]) -> None:
        """Write them here, and sync. This is group commit: whoever gets the lock writes for all who wait."""
        self.saves += 1
        try:
            with self._inventory.holds.take(copies):
                await self._write([copy for copy in copies if copy.tail])  # with no lock: their producer may be frozen
                self._unsaved += filter(self._lacks, copies)
                await asyncio.sleep(0)  # for the other commits that arrived with this one
                async with self._writing:
                    if any(map(self._lacks, copies)):
                        waiting, self._unsaved = dict.fromkeys([*self._unsaved, *copies]), []
                        await self._write(list(waiting))
        finally:
            self.saves -= 1

    async def rewrite(self, copies: list[Copy]) -> None:
        """Give resident copies a new place, so that the segment that they were in can go."""
        inventory = self._inventory
        with inventory.holds.take(copies), contextlib.suppress(OSError):
            places = await self._transfers.save(copies, self.disk) if copies else []
            for copy, place in zip(copies, places, strict=True):
                unused = copy not in inventory.pins and inventory.holds.counts[copy] == 1
                if copy.disk is not None and place is not None and copy.live and unused:
                    self.upstream.moved(copy.id, place)
                    inventory.set_place(copy, place)

    def _lacks(self, copy: Copy) -> bool:
        return not copy.lost and (copy.disk is None or copy.disk.segment not in self.disk.all)

    async def _write(self, copies: list[Copy]) -> None:
        try:
            with self._inventory.holds.take(copies := list(filter(self._lacks, copies))):
                for group in groups(copies):
                    await self._check_room(sum(copy.whole_bytes for copy in group))
                    for part in groups(group):  # they may have moved during the wait
                        for copy, place in zip(part, await self._transfers.save(part, self.disk), strict=True):
                            self._inventory.set_place(copy, place)
        except OSError as error:
            raise StorageError(f"cannot write to data_dir={self.disk.directory!r}: {error.strerror}") from error

    async def _check_room(self, nbytes: int) -> None:
        needed = nbytes + _SPARE_BYTES + self.journal_bytes()
        self._room_bytes -= nbytes
        if self._room_bytes < needed:
            free = await off_loop(diskio.free_bytes, self.disk.directory)
            self._room_bytes = free // 2  # others use the disk too, so look again well before it is spent
            self.disk.slack_bytes = (self.disk.nbytes + free) // 2
            if free < needed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
