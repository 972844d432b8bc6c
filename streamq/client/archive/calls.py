"""`Stream.export` and `Stream.import_from`: their options, checked. pyarrow loads only once it is needed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol, TypedDict

from streamq.client.archive.imports import import_into
from streamq.client.archive.samples import Progress
from streamq.client.archive.sealing import SealingCodec
from streamq.client.archive.sources import Columns
from streamq.client.arguments import check_names
from streamq.client.connection.stream_channel import StreamChannel
from streamq.client.read.scan import Read, Scanner
from streamq.columnar import need_pyarrow
from streamq.config.options import absolute_path
from streamq.errors import UsageError
from streamq.sizes import MiB
from streamq.units.values import ValueCodec

File = str | os.PathLike[str]
_PAGE_BYTES = 2 * MiB
_PAGE_SAMPLES = 1024
_NOT_PARQUET = ".csv", ".json", ".jsonl", ".ndjson", ".tsv", ".pt"


class Flag(Protocol):
    def is_set(self) -> bool: ...


class ExportOptions(TypedDict, total=False):
    where: Callable[[dict[str, Any]], object] | None
    follow: bool
    stop: Flag | None
    progress: Progress | None


class ImportOptions(TypedDict, total=False):
    key: str | None
    version: str | None
    tags: Iterable[str]
    skip_dropped: bool
    allow_pickle: bool
    progress: Progress | None


def scanner_for(
    channel: StreamChannel, read: Read, fields: Iterable[str] | None, where: Any, **request: Any
) -> Scanner:
    """It reads a bounded number of bytes at a time, and opens no pickle."""
    scanner = Scanner(channel, read, fields, **{"samples": _PAGE_SAMPLES, "nbytes": _PAGE_BYTES, **request})
    scanner.codec = SealingCodec()
    if where is not None:
        scanner.wanted = lambda found: bool(where(found.tags or {}))
    return scanner


async def export(
    channel: StreamChannel,
    read: Read,
    path: File,
    fields: Iterable[str] | None,
    *,
    where: Callable[[dict[str, Any]], object] | None = None,
    follow: bool = False,
    stop: Flag | None = None,
    progress: Progress | None = None,
) -> int:
    if where is not None and not callable(where):
        raise UsageError(f"where= takes a function of a sample's tags, not {where!r:.80}")
    if stop is not None and not follow:
        raise UsageError("stop= ends a recording: give follow=True too")
    if not follow and (suffix := _path(path).suffix.lower()) in _NOT_PARQUET:
        raise UsageError(f"an export is Parquet, not {suffix}: name it .parquet. pandas or DuckDB can then convert it")
    need_pyarrow("export")
    from streamq.client.archive import exports

    scanner = scanner_for(channel, read, fields, where, order="leaving" if follow else "oldest")
    return await exports.export(scanner, _path(path), ValueCodec(allow_pickle=False), follow, stop, progress)


async def import_from(
    stream: Any,
    budget_bytes: int,
    path: File,
    *,
    key: str | None = None,
    version: str | None = None,
    tags: Iterable[str] = (),
    skip_dropped: bool = False,
    allow_pickle: bool = False,
    progress: Progress | None = None,
) -> int:
    columns, unit_bytes = Columns(key, version, check_names(tags, "column name")), min(4 * MiB, budget_bytes // 32)
    return await import_into(stream, _path(path), columns, unit_bytes, allow_pickle is True, skip_dropped, progress)


def _path(path: File) -> Path:
    return Path(os.fsdecode(absolute_path(path, "path")))
