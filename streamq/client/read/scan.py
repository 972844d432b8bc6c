"""Scans: ask for a page of samples, and read together those of them that have the same fields."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import msgspec

from streamq.client.arguments import check_integer, check_names
from streamq.client.batch.batch import BatchBase
from streamq.client.batch.contents import Contents
from streamq.client.batch.gather import Gathered
from streamq.client.batch.resolve import MixedField
from streamq.client.connection.stream_channel import StreamChannel
from streamq.errors import SampleLost, SampleNotFound, UsageError
from streamq.protocol import messages as p
from streamq.units.values import ValueCodec

SCAN_BATCH_SIZE = 256
_log = logging.getLogger(__name__)

B = TypeVar("B", bound=BatchBase)
Read = Callable[[p.Call], Awaitable[Contents | None]]


class Seen(NamedTuple):
    """One sample: a row of a batch that has just its fields, and what the catalog says of it."""

    part: BatchBase
    row: int
    found: p.Found


class Scanner:
    """Its `request` may be changed between pages. Close it, or the engine keeps its place until the client goes."""

    def __init__(self, channel: StreamChannel, read: Read, fields: Iterable[str] | None, **request: Any) -> None:
        self._channel = channel
        self._read = read
        self.fields = None if fields is None else list(dict.fromkeys(check_names(fields, "field name")))
        self.request = p.Scan(0, channel.opened.name, channel.new_id(), True, **request)
        self.wanted: Callable[[p.Found], bool] = lambda _: True  # the others' values are not read
        self.codec: ValueCodec | None = None  # in place of the client's
        self.page = p.Page([], [], [], 1, 0, 0, False, False, False)  # the latest

    async def next_page(self) -> list[Seen]:
        request = msgspec.structs.replace(self.request)
        self.request.begin = request.order == "leaving"  # which then outlasts a restart
        self.page = page = msgspec.convert(await self._channel.call(request), p.Page)
        try:
            groups: dict[tuple[str, ...], list[str]] = {}
            fieldsets = [tuple(n for n in names if self.fields is None or n in self.fields) for names in page.fieldsets]
            for found in filter(self.wanted, page.found):
                groups.setdefault(fieldsets[found.fields], []).append(found.key)
            rows: dict[str, tuple[BatchBase, int]] = {}
            for names, keys in groups.items():
                await self._read_alike(keys, list(names), rows)
        finally:
            self._channel.withdraw(request.id)
        return [Seen(*rows[found.key], found) for found in page.found if found.key in rows]

    def names(self, seen: Iterable[Seen]) -> list[str]:
        """The fields that were asked for, or else all of the stream's."""
        if self.fields is not None:
            return self.fields
        had = (name for part in dict.fromkeys(each.part for each in seen) for name in part.fields)
        return list(dict.fromkeys([*(column[0] for column in self.page.columns), *had]))

    def gathered(self, seen: list[Seen]) -> Gathered:
        types = {name: (kind, dtype) for name, kind, dtype in self.page.columns}
        return Gathered([(each.part, each.row) for each in seen], self.names(seen), types, None)

    def close(self) -> None:
        self._channel.withdraw(self.request.scan)

    async def _read_alike(self, keys: list[str], names: list[str], rows: dict[str, tuple[BatchBase, int]]) -> None:
        """They are halved if they turn out to differ: in a field's type, or as one has lost a field."""
        request = p.Get(0, self.request.stream, keys, names, if_common=True, scan=self.request.scan)
        try:
            contents = await self._read(request)
        except (MixedField, SampleLost, SampleNotFound) as error:
            named = set(error.keys) if isinstance(error, SampleLost) else ()
            if len(keys) == 1 or isinstance(error, SampleNotFound) or any(key in named for key in keys):
                rest = [key for key in keys if named and key not in named]
                _log.warning("a scan leaves out what it cannot read: %s", error)
                return await self._read_alike(rest, names, rows) if 0 < len(rest) < len(keys) else None
            contents = None
        if contents is not None and (len(contents.columns) == len(names) or len(keys) == 1):
            contents.codec = self.codec or contents.codec
            part = BatchBase(contents)
            rows.update((key, (part, row)) for row, key in enumerate(keys))
        else:
            for half in keys[: len(keys) // 2], keys[len(keys) // 2 :]:
                await self._read_alike(half, names, rows)


def scan(
    channel: StreamChannel, read: Read, fields: Iterable[str] | None, batch_size: int, make: Callable[[Gathered], B]
) -> AsyncGenerator[B, None]:
    size = check_integer(batch_size, 1, "batch_size= must be a whole number above 0", UsageError)
    names = None if fields is None else check_names(fields, "field name")

    async def batches() -> AsyncGenerator[B, None]:
        with contextlib.closing(Scanner(channel, read, names, samples=size)) as scanner:
            while scanner.page.ahead:
                seen: list[Seen] = []
                while scanner.page.ahead and len(seen) < size:
                    scanner.request.samples = size - len(seen)
                    seen += await scanner.next_page()
                if seen:
                    yield make(scanner.gathered(seen))

    return batches()
