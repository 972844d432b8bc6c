"""Samples on their way to or from a file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from streamq.client.batch.gather import values_of
from streamq.client.read.scan import Seen

ABSENT: Any = type("Absent", (), {})()  # for a field that a sample lacks. None counts as written
Progress = Callable[[int, int | None], object]  # called with the samples so far, and how many in all, if that is known


class Chunks(msgspec.Struct, array_like=True):
    sealed: bool
    runs: list[int]  # as in `protocol.messages.Chunked`
    versions: list[int | None]


class Sealed(msgspec.Struct, array_like=True):
    """A value with a pickle in it, which has not been opened."""

    cell: bytes
    leaves: dict[int, bytes]
    shown: Any = None  # the value, with words in place of its pickles


@dataclass(eq=False)
class Samples:
    keys: list[str]
    tags: list[Any]
    versions: list[int | None]
    fields: dict[str, list[Any]]
    dropped: list[bool]
    failures: list[str | None]
    chunks: list[dict[str, Chunks]]
    nbytes: int = 0  # roughly

    @classmethod
    def plain(
        cls, keys: list[str], tags: list[Any], versions: list[int | None], fields: dict[str, list[Any]], nbytes: int
    ) -> Samples:
        return cls(keys, tags, versions, fields, [False] * len(keys), [None] * len(keys), [{} for _ in keys], nbytes)

    @classmethod
    def of(cls, seen: Sequence[Seen], names: Sequence[str]) -> Samples:
        rows, fields = [(each.part, each.row) for each in seen], {}
        for name in names:
            values = zip(rows, values_of(rows, name), strict=True)
            fields[name] = [value if name in part else ABSENT for (part, _), value in values]
        chunks: dict[object, dict[str, Chunks]] = {}
        for part in dict(rows):
            for entry in part._contents.plan.chunks:
                chunks.setdefault((part, entry.at), {})[entry.column] = Chunks(entry.sealed, entry.runs, entry.versions)
        return cls(
            [part.keys[row] for part, row in rows],
            [part.tags[row] or None for part, row in rows],
            [part.versions[row] for part, row in rows],
            fields,
            [each.found.dropped or each.found.failure is not None for each in seen],
            [each.found.failure for each in seen],
            [chunks.get(row, {}) for row in rows],
        )
