"""`export`: a scan feeds a Parquet writer, which works in a thread while the next samples are read."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from streamq.client.archive.layout import Layout
from streamq.client.archive.parquet import Writer
from streamq.client.archive.samples import Progress, Samples
from streamq.client.connection.waiting import outlast, wait_for
from streamq.client.read.scan import Scanner, Seen
from streamq.columnar.forms import NONE
from streamq.errors import EngineUnavailable, StorageError, StreamClosed, name_some
from streamq.sizes import MiB
from streamq.threads import thread_pool
from streamq.units.values import ValueCodec

_log = logging.getLogger(__name__)
_GROUP_BYTES = 2 * MiB
_GROUP_ROWS = 16384
_FILE_BYTES = 256 * MiB
_FILE_AGE_S = 5.0
_REWRITTEN_BYTES_MAX = 256 * MiB  # so that a recorder is never away for long
_INTERRUPTED = "the stream was restored, or its engine restarted: samples that left just then may be missed or repeated"
_POLL_S = 0.05
_DESERTED_S = 3.0  # how long a finished stream may be without a consumer, before no more is expected to be written


class _Export:
    def __init__(self, scanner: Scanner, folder: Path, codec: ValueCodec, progress: Progress | None) -> None:
        self.scanner = scanner
        self.writer = Writer(folder, Layout(), codec)
        self.count = self.unpublished_bytes = 0
        self._progress = progress
        self._thread = thread_pool("export")
        self._work: Future[None] | None = None
        self._seen: list[Seen] = []
        self._nbytes = 0

    async def read_page(self) -> None:
        seen = await self.scanner.next_page()
        page = self.scanner.page
        nbytes = page.nbytes * len(seen) // max(len(page.found), 1)
        self._seen += seen
        self._nbytes, self.unpublished_bytes = self._nbytes + nbytes, self.unpublished_bytes + nbytes + len(seen)
        self.count += len(seen)
        if self._nbytes >= _GROUP_BYTES or len(self._seen) >= _GROUP_ROWS:
            await self.write()
        if self._progress is not None:
            self._progress(self.count, None if self.scanner.request.order == "leaving" else self.count + page.ahead)

    async def write(self) -> None:
        def add() -> None:
            self.writer.layout = Layout(fields=self.writer.layout.fields, tags=self.writer.layout.tags, loose=loose)
            self.writer.add(Samples.of(seen, names))

        await self.settle()
        seen, names, loose = self._seen, self.scanner.names(self._seen), self.scanner.page.loose
        self._seen, self._nbytes = [], 0
        if seen:
            self._work = self._thread.submit(add)

    async def publish(self, work: Callable[[], None]) -> None:
        await self.write()
        await self.settle()
        self._work, self.unpublished_bytes = self._thread.submit(work), 0

    async def settle(self) -> None:
        """Wait for the thread, and raise its error."""
        if self._work is not None:
            await wait_for(self._work, None)
            self._work.result()

    async def close(self) -> None:
        self.scanner.close()
        await outlast(self._thread.submit(self.writer.discard))
        self._thread.shutdown()


async def export(
    scanner: Scanner, path: Path, codec: ValueCodec, follow: bool, stop: Any, progress: Progress | None
) -> int:
    job = _Export(scanner, path if follow else path.parent, codec, progress)
    try:
        if follow:
            await _record(job, _Files(path, job.writer), stop)
        elif path.is_dir() or not path.parent.is_dir():
            raise OSError("it is a folder" if path.is_dir() else "its folder does not exist")
        else:
            while scanner.page.ahead:
                await job.read_page()
            await job.publish(lambda: job.writer.publish(path))
            await job.settle()
    except OSError as error:
        raise StorageError(f"cannot export to {str(path)!r}: {error}") from error
    finally:
        await job.close()
    if blank := [name for name in scanner.fields or () if job.writer.layout.fields.get(name) == NONE]:
        known = name_some([column[0] for column in scanner.page.columns], 20)
        _log.warning("no exported sample has a value of %s: the stream's fields are %s", name_some(blank), known)
    return job.count


class _Files:
    """A recording's numbered files. While they are few, they keep one schema, since some readers need that."""

    def __init__(self, folder: Path, writer: Writer) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        numbers = (re.fullmatch(r"part-(\d+)\.parquet", path.name) for path in folder.iterdir())
        self._number = max((int(match[1]) for match in numbers if match), default=0)
        self._folder = folder
        self._writer = writer
        self._layout = writer.layout
        self._alike: list[Path] = []

    def publish(self) -> None:
        self._number += 1
        self._writer.publish(path := self._folder / f"part-{self._number:06}.parquet")
        if self._writer.layout != self._layout:
            self._layout, self._alike = self._writer.layout, [each for each in self._alike if each.exists()]
            if sum(each.stat().st_size for each in self._alike) > _REWRITTEN_BYTES_MAX:
                _log.warning("%s has a wider schema than the files before it: read them by the columns' names", path)
                self._alike = []
            for earlier in self._alike:
                self._writer.rewrite(earlier)
        self._alike.append(path)


async def _record(job: _Export, files: _Files, stop: Any) -> None:
    """However it ends, what has been read is published."""
    try:
        await _follow(job, files, stop)
    except (EngineUnavailable, StreamClosed) as error:
        page = job.scanner.page
        unread = f", with up to {page.held + page.ahead} samples unread" * bool(page.held + page.ahead)
        _log.warning("the recording has ended%s: %s", unread, error)
    finally:
        if job.unpublished_bytes:
            await _through_cancellation(job.publish(files.publish))
        await _through_cancellation(job.settle())


async def _follow(job: _Export, files: _Files, stop: Any) -> None:
    scanner, begun = job.scanner, False
    oldest_at = consumed_at = time.monotonic()
    while scanner.request.order == "leaving" or scanner.request.begin or scanner.page.ahead:
        await job.read_page()
        page, now = scanner.page, time.monotonic()
        if page.missed:
            _log.warning("%d samples were not recorded: writers needed their room, and this had stalled", page.missed)
        if page.fresh and begun:
            _log.warning(_INTERRUPTED)
        begun, consumed_at = True, now if page.consumed or not page.closed else consumed_at
        if not job.unpublished_bytes:
            oldest_at = now
        elif job.unpublished_bytes >= _FILE_BYTES or now - oldest_at >= _FILE_AGE_S:
            await job.publish(files.publish)
            oldest_at = now
        if scanner.request.order != "leaving":
            continue
        if (stop is not None and stop.is_set()) or (page.closed and (not page.held or now - consumed_at > _DESERTED_S)):
            scanner.request.order = "oldest"
        elif not page.ahead:
            await asyncio.sleep(_POLL_S)


async def _through_cancellation(work: Any) -> None:
    task = asyncio.ensure_future(work)
    done: Future[None] = Future()
    task.add_done_callback(lambda _: done.set_result(None))
    with contextlib.suppress(asyncio.CancelledError):
        await outlast(done)
    task.result()
