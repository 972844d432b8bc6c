"""`import`: a thread reads ahead while samples are put, in the file's order. A full engine holds it back."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Generator, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from streamq.client.archive import sources
from streamq.client.archive.samples import ABSENT, Progress, Samples, Sealed
from streamq.client.archive.sealing import unsealed
from streamq.client.connection.waiting import in_thread, outlast, wait_for
from streamq.errors import SampleNotFound, SchemaError, StorageError, StreamqError
from streamq.protocol.jobs import TAG_MARK
from streamq.protocol.messages import chunks_in
from streamq.threads import thread_pool
from streamq.units.values import ValueCodec

_log = logging.getLogger(__name__)
_STEM_CHARS = 1000  # which leaves a key room for a number


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in any error."""
    try:
        yield
    except StreamqError as error:
        raise type(error)(f"cannot import {str(path)!r}: {error}", error.keys) from None
    except UnicodeDecodeError:
        raise StorageError(f"cannot import {str(path)!r}: it is neither Parquet nor JSON Lines in UTF-8") from None
    except Exception as error:  # a damaged file can make pyarrow, NumPy and torch raise anything
        raise StorageError(f"cannot import {str(path)!r}: {error}") from error


def survey(path: Path) -> tuple[list[Path], int | None, Any]:
    """Blocking. Its files, and what `sources.survey` says of them."""
    with reading(path):
        path.stat()
        return (files := sources.files_in(path)), *sources.survey(files)


class _Lives:
    """A recording has a key again if that was deleted and reused. Under one key, its samples would merge."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._has_warned = False

    def key_for(self, key: str) -> str:
        free = key
        while free in self._counts:
            self._counts[key] += 1
            free = f"{key[:_STEM_CHARS]}~{self._counts[key]}"
        self._counts[free] = 1
        if free != key and not self._has_warned:
            self._has_warned = True
            _log.warning("the key %r comes again, so it is imported as %r, and likewise for others", key, free)
        return free


def _read(files: list[Path], columns: sources.Columns, allow_pickle: bool) -> Generator[Samples, None, None]:
    codec, lives = ValueCodec(allow_pickle), _Lives()
    for path in files:
        with reading(path):
            parquet = sources.is_parquet(path)
            for samples in sources.read_parquet(path, columns, codec) if parquet else sources.read_lines(path, columns):
                for name, values in samples.fields.items():
                    samples.fields[name] = [unsealed(v, codec) if type(v) is Sealed else v for v in values]
                for tag in (tag for tags in samples.tags if tags for tag in tags.values()):
                    if type(tag) is bytes and tag.startswith(TAG_MARK):  # the drop-in would unpickle what is in it
                        codec.decode_rows([tag[len(TAG_MARK) :]], 1)
                samples.keys = list(map(lives.key_for, samples.keys))
                yield samples


async def import_into(
    stream: Any,
    path: Path,
    columns: sources.Columns,
    unit_bytes: int,
    allow_pickle: bool,
    skip_dropped: bool,
    progress: Progress | None,
) -> int:
    count = done = revived = 0
    with thread_pool("import") as thread:
        files, total, _ = await in_thread(thread, lambda: survey(path))
        source = _read(files, columns, allow_pickle)
        ahead = thread.submit(next, source, None)
        try:
            while True:
                await wait_for(ahead, None)
                if (samples := ahead.result()) is None:
                    break
                ahead = thread.submit(next, source, None)
                rows = [row for row, dropped in enumerate(samples.dropped) if not (dropped and skip_dropped)]
                await _put(stream, samples, rows, max(len(samples.keys) * unit_bytes // max(samples.nbytes, 1), 1))
                count, done = count + len(rows), done + len(samples.keys)
                revived += sum(1 for row in rows if samples.dropped[row] and samples.failures[row] is None)
                if progress is not None:
                    progress(done, total)
        finally:
            await outlast(thread.submit(source.close))
    if revived:
        _log.warning(
            "%d of the imported samples had been dropped or deleted, and a task will now get them or wait for them: "
            "--skip-dropped, or skip_dropped=True, leaves them out",
            revived,
        )
    return count


async def _put(stream: Any, samples: Samples, rows: list[int], most: int) -> None:
    def kind(row: int) -> tuple[list[str], object, bool]:
        """Neighbours of one kind are put together. One that has failed goes alone."""
        whole = [name for name, v in samples.fields.items() if v[row] is not ABSENT and name not in samples.chunks[row]]
        return whole, samples.failures[row] is not None and [row], bool(samples.chunks[row])

    for (names, failed, _), run in groupby(rows, kind):
        alike = list(run)
        if failed:  # first, so that no task can take it. It may then be freed at once
            row = alike[0]
            await stream.mark_failed(samples.keys[row], samples.failures[row], tags=samples.tags[row])
        with contextlib.suppress(*[SampleNotFound] * bool(failed)):
            for first in range(0, len(alike), most):
                await _put_alike(stream, samples, alike[first : first + most], names)


async def _put_alike(stream: Any, samples: Samples, rows: list[int], names: list[str]) -> None:
    """Appended fields grow first, and are sealed last, so that samples become ready in the file's order."""
    grown = [row for row in rows if samples.chunks[row]]
    await _all([_append(stream, samples, row) for row in grown])
    await _put_whole(stream, samples, rows, names)
    with contextlib.suppress(SampleNotFound):  # a task that reads none of those fields has been quick
        sealed = {row: [name for name, chunks in samples.chunks[row].items() if chunks.sealed] for row in grown}
        await _all([stream.seal(samples.keys[row], names) for row, names in sealed.items() if names])


async def _put_whole(stream: Any, samples: Samples, rows: list[int], names: list[str]) -> None:
    keys, tags, versions = ([each[row] for row in rows] for each in (samples.keys, samples.tags, samples.versions))
    try:
        columns = {name: [samples.fields[name][row] for row in rows] for name in names}
        await stream.put_many(keys, columns, tags=tags, version=versions)
    except SchemaError:  # a partition's rows may differ in type
        if len(rows) == 1:
            raise
        for half in rows[: len(rows) // 2], rows[len(rows) // 2 :]:
            await _put_whole(stream, samples, half, names)


async def _append(stream: Any, samples: Samples, row: int) -> None:
    for name, chunks in samples.chunks[row].items():
        value, key, tags = samples.fields[name][row], samples.keys[row], samples.tags[row]
        for offset, length, version in chunks_in(chunks.runs, chunks.versions):
            await stream.append(key, {name: value[offset : offset + length]}, offset=offset, version=version, tags=tags)
            tags = None


async def _all(calls: list[Any]) -> None:
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
