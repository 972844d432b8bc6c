"""Appends records by group commit, and starts the journal afresh when it has outgrown the live data."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

import anyio
from msgspec import Raw

from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.records import Record
from streamq.engine.durable.journal_file import JournalFile
from streamq.engine.turn import until
from streamq.errors import StorageError
from streamq.sizes import KiB

_log = logging.getLogger(__name__)
COMPACT_BYTES_MIN = 256 * KiB
_SAMPLE_BYTES = 32  # the least that a live sample takes in an image
_RETRY_S = 0.5

Synced = Callable[[StorageError | None], None]


class Journal:
    def __init__(self, directory: str, catalog: Catalog) -> None:
        self._directory = directory
        self._catalog = catalog
        self.file = JournalFile(directory)
        self.error: StorageError | None = None
        self.syncs = 0
        self._image = (0, 0)  # the bytes and the samples that the file began with
        self._pending: list[Record | Raw] = []
        self._waiters: list[Synced] = []
        self._tail: list[Record | Raw] | None = None  # while an image is being written, the records since
        self._writing = asyncio.Lock()
        self._wake = asyncio.Event()

    def append(self, record: Record | Raw) -> None:
        self._pending.append(record)
        if self._tail is not None:
            self._tail.append(record)
        self._wake.set()

    def then(self, waiter: Synced) -> None:
        """Call `waiter` when everything appended so far is on disk, or cannot be put there."""
        self._waiters.append(waiter)
        self._wake.set()

    async def synced(self) -> StorageError | None:
        future: asyncio.Future[StorageError | None] = asyncio.get_running_loop().create_future()
        self.then(lambda error: None if future.done() else future.set_result(error))
        return await future

    async def caught_up(self) -> None:
        while await self.synced() is not None:
            await anyio.sleep(_RETRY_S)

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            async with self._writing:
                with self._group() as records:
                    if records and self.error is None:
                        await self.file.append(records, sync=True)
                        self.syncs += 1

    async def compact(self) -> bool:
        """Write the images to a new file while the old one goes on, then add the records since, and switch."""
        await until(lambda: self._catalog.is_at_rest(lambda stream: stream.durable))
        file, samples = JournalFile(self._directory), self._live_samples()
        try:
            with self._catalog.images() as images:
                self._tail = []
                for record in images:
                    await file.append([record], sync=False)
            self._image = file.nbytes, samples
            async with self._writing:
                with self._group():
                    tail, self._tail = self._tail, None
                    await file.publish(tail)
                    self.file, self.error = file, None
        except OSError as error:
            _log.warning("cannot compact the journal in %s: %s", self._directory, error)
        finally:
            self._tail = None
        with contextlib.suppress(OSError):
            await file.discard()
        return self.file is file

    @contextlib.contextmanager
    def _group(self) -> Iterator[list[Record | Raw]]:
        """Take what is pending. After a failed write nobody knows what the file holds, so only a new one will do."""
        records, self._pending = self._pending, []
        waiters, self._waiters = self._waiters, []
        try:
            yield records
        except OSError as error:
            _log.error("cannot write the journal in %s: %s", self._directory, error)
            self.error = StorageError(
                f"the journal in data_dir={self._directory!r} cannot be written ({error.strerror}), so changes to "
                "durable streams may not survive a restart: make room there, and the engine recovers by itself"
            )
        for waiter in waiters:
            waiter(self.error)

    async def keep_compact(self) -> None:
        while True:
            await anyio.sleep(0.1)
            if self.error is None and self.file.nbytes <= COMPACT_BYTES_MIN:
                continue
            image_bytes, image_samples = self._image
            live = self._live_samples()
            expected = max(image_bytes * min(1.0, (live + 1) / (image_samples + 1)), live * _SAMPLE_BYTES)
            due = self.error is not None or self.file.nbytes > COMPACT_BYTES_MIN + 3 * expected
            if due and not await self.compact():
                await anyio.sleep(_RETRY_S)

    def _live_samples(self) -> int:
        return sum(len(stream.table.samples) for stream in self._catalog.streams.values() if stream.table.journalled)
