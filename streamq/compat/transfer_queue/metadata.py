"""The description of a batch by keys, which travels between processes in place of its data."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from streamq.compat.tags import Tags, copied
from streamq.errors import UsageError, name_some


@dataclass
class KVBatchMeta:
    """Keys of one partition, with their tags. It keeps its own copy of `tags` and `extra_info`."""

    keys: list[str] = field(default_factory=list)
    tags: list[Tags] = field(default_factory=list)
    partition_id: str | None = None
    fields: list[str] | None = None
    extra_info: dict[str, Any] | None = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.tags):
            raise UsageError(f"there are {len(self.keys)} keys but {len(self.tags)} tags")
        _check_distinct(self.keys, "keys")
        _check_distinct(self.fields or (), "fields")
        self.tags, self.extra_info = copied(self.tags), copy.deepcopy(self.extra_info)

    @classmethod
    def _of(cls, keys: list[str], tags: list[Tags], partition_id: str, fields: list[str]) -> KVBatchMeta:
        """From parts that are checked, and that nothing else refers to."""
        meta = cls.__new__(cls)
        meta.keys, meta.tags, meta.partition_id, meta.fields, meta.extra_info = keys, tags, partition_id, fields, {}
        return meta

    @property
    def size(self) -> int:
        return len(self.keys)

    def __len__(self) -> int:
        return len(self.keys)

    def __str__(self) -> str:
        return f"KVBatchMeta({self.size} keys of {self.partition_id!r}, fields={self.fields}, {self.extra_info})"

    def select_keys(self, keys_to_select: list[str]) -> KVBatchMeta:
        _check_distinct(keys_to_select, "keys")
        tags = dict(zip(self.keys, self.tags, strict=True))
        if absent := [key for key in keys_to_select if key not in tags]:
            raise RuntimeError(f"this batch has no key {name_some(absent)}")
        return self._with(keys_to_select, [tags[key] for key in keys_to_select])

    def reorder(self, indexes: list[int]) -> None:
        """In place."""
        check_order(indexes, self.size)
        self.keys, self.tags = picked(self.keys, indexes), picked(self.tags, indexes)

    def chunk(self, chunks: int) -> list[KVBatchMeta]:
        """The first chunks take the remainder."""
        return [self._with(self.keys[start:end], self.tags[start:end]) for start, end in cuts(self.size, chunks)]

    @classmethod
    def concat(cls, data: list[KVBatchMeta]) -> KVBatchMeta:
        if not (parts := list(filter(None, data or ()))):
            return cls()
        first = parts[0]
        if any(part.partition_id != first.partition_id for part in parts):
            raise UsageError("cannot concatenate batches of different partitions")
        if any(part.fields is not None and set(part.fields) != set(first.fields or ()) for part in parts):
            raise UsageError("cannot concatenate batches with different fields")
        keys, tags = [key for part in parts for key in part.keys], [tag for part in parts for tag in part.tags]
        return cls(keys, tags, first.partition_id, first.fields, merged_info(part.extra_info for part in parts) or None)

    def _with(self, keys: list[str], tags: list[Tags]) -> KVBatchMeta:
        return KVBatchMeta(keys, tags, self.partition_id, self.fields, self.extra_info)


def picked(items: Sequence[Any], rows: Iterable[int]) -> list[Any]:
    return list(map(items.__getitem__, rows))


def _check_distinct(items: Sequence[Any], what: str) -> None:
    if len(set(items)) < len(items):
        raise UsageError(f"the {what} must be distinct")


def check_order(rows: Sequence[int], size: int) -> None:
    if len(rows) != size:
        raise UsageError(f"a new order needs all {size} rows, not {len(rows)}")
    _check_distinct(rows, "indexes")


def cuts(size: int, chunks: int) -> Iterable[tuple[int, int]]:
    if chunks < 1:
        raise UsageError(f"chunks must be 1 or more, not {chunks}")
    return pairwise(accumulate((size // chunks + (chunk < size % chunks) for chunk in range(chunks)), initial=0))


def merged_info(infos: Iterable[dict[str, Any] | None]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for info in infos:
        for name, value in (info or {}).items():
            if not _same(merged.setdefault(name, value), value):
                raise UsageError(f"cannot concatenate batches that disagree on extra_info[{name!r}]")
    return merged


def _same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, torch.Tensor | np.ndarray):
        return one.shape == other.shape and bool((one == other).all())
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # containers of tensors
        return False
