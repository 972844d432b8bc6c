"""The two descriptions of a batch that travel between processes in place of its data."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import index
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from streamq.compat.tags import Tags, copied
from streamq.compat.unoffered import missing_member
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
        _check_order(indexes, self.size)
        self.keys, self.tags = _picked(self.keys, indexes), _picked(self.tags, indexes)

    def chunk(self, chunks: int) -> list[KVBatchMeta]:
        """The first chunks take the remainder."""
        return [self._with(self.keys[start:end], self.tags[start:end]) for start, end in _cuts(self.size, chunks)]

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
        return cls(keys, tags, first.partition_id, first.fields, _merged(part.extra_info for part in parts) or None)

    def _with(self, keys: list[str], tags: list[Tags]) -> KVBatchMeta:
        return KVBatchMeta(keys, tags, self.partition_id, self.fields, self.extra_info)


def index_of(key: str) -> int:
    """A global index spells its key, so that no table of indexes has to be kept."""
    return int.from_bytes(key.encode() + b"\1", "little")


def key_of(global_index: int) -> str:
    try:
        spelt = index(global_index).to_bytes((int(global_index).bit_length() + 7) // 8, "little")
        if len(spelt) > 1 and spelt[-1] == 1:
            return spelt[:-1].decode()
    except (OverflowError, UnicodeDecodeError):
        pass
    raise UsageError(f"{global_index!r:.80} is not one of a BatchMeta's global_indexes")


class BatchMeta:
    """Rows, by opaque index, and the fields to read from them."""

    def __init__(
        self,
        global_indexes: Iterable[int] = (),
        partition_ids: Iterable[str] = (),
        *,
        field_names: Iterable[str] = (),
        extra_info: dict[str, Any] | None = None,
        custom_meta: Sequence[Tags] | None = None,
    ) -> None:
        self.global_indexes = list(global_indexes)
        self.partition_ids = list(partition_ids)
        self.field_names = sorted(field_names)
        self.extra_info = dict(extra_info or {})
        self.custom_meta = copied(custom_meta) if custom_meta else [{} for _ in self.global_indexes]
        self.is_ready = bool(self.global_indexes and self.field_names)
        self._unsaved: dict[int, set[str]] = {}  # the names of the tags that `update_custom_meta` has set, by index
        if not self.size == len(self.partition_ids) == len(self.custom_meta):
            raise UsageError("a BatchMeta needs one partition id and one custom_meta for each global index")

    @classmethod
    def empty(cls, extra_info: dict[str, Any] | None = None) -> BatchMeta:
        return cls(extra_info=extra_info)

    @property
    def size(self) -> int:
        return len(self.global_indexes)

    def __len__(self) -> int:
        return len(self.global_indexes)

    def __repr__(self) -> str:
        return f"BatchMeta({self.size} rows, fields={self.field_names}, {self.extra_info})"

    def __getitem__(self, item: int | slice) -> BatchMeta:
        rows = range(self.size)
        return self._rows(rows[item] if isinstance(item, slice) else [rows[item]])

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise missing_member("BatchMeta", name)

    def copy(self) -> BatchMeta:
        return self.select_fields(self.field_names)

    def select_fields(self, field_names: Iterable[str]) -> BatchMeta:
        """Names that the rows do not all have are left out."""
        selected = self._rows(range(self.size))
        selected.field_names = sorted(set(self.field_names).intersection(field_names))
        selected.extra_info = copy.deepcopy(selected.extra_info)
        return selected

    def select_samples(self, sample_indices: Sequence[int]) -> BatchMeta:
        if not all(0 <= row < self.size for row in sample_indices):
            raise UsageError(f"the rows of this batch are numbered from 0 to {self.size - 1}")
        return self._rows(sample_indices)

    def reorder(self, indices: Sequence[int]) -> None:
        """In place."""
        _check_order(indices, self.size)
        vars(self).update(vars(self.select_samples(indices)))

    def chunk(self, chunks: int) -> list[BatchMeta]:
        """The first chunks take the remainder."""
        return [self._rows(range(*cut)) for cut in _cuts(self.size, chunks)]

    def chunk_by_partition(self) -> list[BatchMeta]:
        names = self.partition_ids
        return [self._rows([row for row, of in enumerate(names) if of == name]) for name in dict.fromkeys(names)]

    @classmethod
    def concat(cls, data: list[BatchMeta], validate: bool = True) -> BatchMeta:
        if not (parts := list(filter(None, data or ()))):
            return cls()
        if validate and any(part.field_names != parts[0].field_names for part in parts):
            raise UsageError(f"cannot concatenate batches with different fields: {[p.field_names for p in parts]}")
        whole = cls(
            [number for part in parts for number in part.global_indexes],
            [name for part in parts for name in part.partition_ids],
            field_names=parts[0].field_names,
            extra_info=_merged(part.extra_info for part in parts),
            custom_meta=[tags for part in parts for tags in part.custom_meta],
        )
        whole.is_ready = all(part.is_ready for part in parts)
        whole._unsaved = {number: names for part in parts for number, names in part._unsaved.items()}
        return whole

    def get_all_custom_meta(self) -> list[Tags]:
        return copied(self.custom_meta)

    def update_custom_meta(self, custom_meta: Sequence[Tags] | None) -> None:
        """The next `put` or `set_custom_meta` through this batch writes these tags, and no others."""
        if custom_meta is None:
            return
        if len(custom_meta) != self.size:
            raise UsageError(f"this batch has {self.size} rows, not {len(custom_meta)}")
        for number, tags, new in zip(self.global_indexes, self.custom_meta, custom_meta, strict=True):
            tags.update(new)
            self._unsaved[number] = {*self._unsaved.get(number, ()), *new}

    def clear_custom_meta(self) -> None:
        self.custom_meta, self._unsaved = [{} for _ in self.global_indexes], {}

    def get_extra_info(self, key: str, default: Any = None) -> Any:
        return self.extra_info.get(key, default)

    def get_all_extra_info(self) -> dict[str, Any]:
        return copy.deepcopy(self.extra_info)

    def has_extra_info(self, key: str) -> bool:
        return key in self.extra_info

    def set_extra_info(self, key: str, value: Any) -> None:
        self.extra_info[key] = value

    def update_extra_info(self, info_dict: dict[str, Any]) -> None:
        self.extra_info.update(info_dict)

    def remove_extra_info(self, key: str) -> Any:
        return self.extra_info.pop(key, None)

    def clear_extra_info(self) -> None:
        self.extra_info.clear()

    def _rows(self, rows: Sequence[int]) -> BatchMeta:
        part = BatchMeta(
            _picked(self.global_indexes, rows),
            _picked(self.partition_ids, rows),
            field_names=self.field_names,
            extra_info=self.extra_info,
            custom_meta=_picked(self.custom_meta, rows),
        )
        part.is_ready, part._unsaved = self.is_ready and bool(part.size), dict(self._unsaved)
        return part


def _picked(items: Sequence[Any], rows: Iterable[int]) -> list[Any]:
    return list(map(items.__getitem__, rows))


def _check_distinct(items: Sequence[Any], what: str) -> None:
    if len(set(items)) < len(items):
        raise UsageError(f"the {what} must be distinct")


def _check_order(rows: Sequence[int], size: int) -> None:
    if len(rows) != size:
        raise UsageError(f"a new order needs all {size} rows, not {len(rows)}")
    _check_distinct(rows, "indexes")


def _cuts(size: int, chunks: int) -> Iterable[tuple[int, int]]:
    if chunks < 1:
        raise UsageError(f"chunks must be 1 or more, not {chunks}")
    return pairwise(accumulate((size // chunks + (chunk < size % chunks) for chunk in range(chunks)), initial=0))


def _merged(infos: Iterable[dict[str, Any] | None]) -> dict[str, Any]:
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
