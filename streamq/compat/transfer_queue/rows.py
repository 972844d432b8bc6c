"""The rows that a `BatchMeta` stands for, in the engine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamq.errors import SampleNotFound
from streamq.inner.tables import Tables


class StorageKeyNotFoundError(SampleNotFound, KeyError):
    """A row of a `BatchMeta` has been cleared."""

    __str__ = SampleNotFound.__str__


class Rows(NamedTuple):
    partition: str
    indexes: list[int]
    keys: list[str | None]  # not known, if the `BatchMeta` was made by hand

    async def located(self, tables: Tables) -> list[str | None]:
        return await tables.locate(self.partition, self.indexes) if None in self.keys else self.keys

    async def named(self, tables: Tables) -> list[str]:
        keys = await self.located(tables)
        if None in keys:
            raise StorageKeyNotFoundError(f"partition {self.partition!r} has no index {self.indexes[keys.index(None)]}")
        return list(filter(None, keys))

    async def get(self, tables: Tables, fields: list[str], if_common: bool = False) -> Any:
        with as_key_error():
            return await tables.get(self.partition, await self.named(tables), fields, if_common)


@contextlib.contextmanager
def as_key_error() -> Iterator[None]:
    try:
        yield
    except SampleNotFound as error:
        raise StorageKeyNotFoundError(str(error), error.keys) from None
