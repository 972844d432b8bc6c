"""The description of a batch by indexes, which the client methods take and give."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from streamq.compat import containers
from streamq.compat.tags import Tags, copied, restore
from streamq.compat.tensordicts import to_tensordict
from streamq.compat.transfer_queue.lifecycle import attached
from streamq.compat.transfer_queue.metadata import check_order, cuts, merged_info, picked
from streamq.compat.transfer_queue.rows import Rows
from streamq.errors import UsageError
from streamq.inner.tables import Described

Schema = dict[str, Any]  # of one field
_SHAPES = "per_sample_shapes"


class SampleView(NamedTuple):
    global_index: int
    partition_id: str
    production_status: int
    custom_meta: Tags
    fields: dict[str, Schema]


class BatchMeta:
    """Rows, by their partitions and their indexes there, and the fields to read from them."""

    def __init__(
        self,
        global_indexes: Iterable[int] = (),
        partition_ids: Iterable[str] = (),
        field_schema: Mapping[str, Schema | None] | None = None,
        production_status: Any = None,
        extra_info: dict[str, Any] | None = None,
        custom_meta: Sequence[Tags] | None = None,
    ) -> None:
        self.global_indexes = list(global_indexes)
        self.partition_ids = list(partition_ids)
        self.production_status = np.array([0] * self.size if production_status is None else production_status, np.int8)
        self.extra_info = dict(extra_info or {})
        self.custom_meta = copied(custom_meta) if custom_meta else [{} for _ in self.global_indexes]
        self._schemas = {name: schema and dict(schema) for name, schema in (field_schema or {}).items()}  # or unread
        self._keys: dict[tuple[str, int], str] = {}  # of the rows that the engine has named
        self._unsaved: dict[tuple[str, int], set[str]] = {}  # the names of the tags that `update_custom_meta` has set
        shapes = [schema[_SHAPES] for schema in self._schemas.values() if schema and schema.get(_SHAPES) is not None]
        parts: list[Any] = [self.partition_ids, self.production_status, self.custom_meta, *shapes]
        if set(map(len, parts)) != {self.size}:
            raise UsageError("a BatchMeta needs one partition id, status, custom_meta and shape for each global index")

    @classmethod
    def _of(cls, partition: str, keys: list[str], found: Described, fields: Iterable[str], ready: Any) -> BatchMeta:
        """`ready` is a flag for all the rows, or one for each."""
        restore(found.tags)
        meta = cls(found.indexes, [partition] * len(keys), dict.fromkeys(fields), np.broadcast_to(ready, len(keys)))
        meta.custom_meta, meta._keys = found.tags, dict(zip(meta._ids(), keys, strict=True))
        return meta

    @classmethod
    def empty(cls, extra_info: dict[str, Any] | None = None) -> BatchMeta:
        return cls(extra_info=extra_info)

    @property
    def size(self) -> int:
        return len(self.global_indexes)

    @property
    def field_names(self) -> list[str]:
        return sorted(self._schemas)

    @property
    def is_ready(self) -> bool:
        return bool(self.size and (self.production_status == 1).all())

    @property
    def field_schema(self) -> dict[str, Schema]:
        """The engine keeps shapes with the data. So for the fields that it has named, the first use reads the rows."""
        if unread := [name for name, schema in self._schemas.items() if schema is None]:
            columns = {}
            if self.size:
                attachment = attached()
                found = attachment.bridge.call(self._place().get(attachment.tables, unread, if_common=True))
                columns = dict(to_tensordict(*found).items())
            self._schemas.update({name: _schema_of(columns.get(name)) for name in unread})
        return self._schemas  # type: ignore[return-value]

    @property
    def samples(self) -> list[SampleView]:
        shapes = {name: self.get_shapes(name) for name in self.field_schema}
        shared = {name: {k: v for k, v in schema.items() if k != _SHAPES} for name, schema in self.field_schema.items()}
        fields = [{name: shared[name] | {"shape": shapes[name][row]} for name in shared} for row in range(self.size)]
        ready = self.production_status.tolist()
        return list(map(SampleView, self.global_indexes, self.partition_ids, ready, self.custom_meta, fields))

    def get_dtypes(self, field_name: str) -> list[Any]:
        return [self.field_schema[field_name].get("dtype")] * self.size

    def get_shapes(self, field_name: str) -> list[Any]:
        schema = self.field_schema[field_name]
        return list(schema.get(_SHAPES) or repeat(schema.get("shape"), self.size))

    def add_fields(self, tensor_dict: TensorDictBase, set_all_ready: bool = True) -> BatchMeta:
        """In place. It writes nothing."""
        if len(tensor_dict) not in (0, self.size):
            raise UsageError(f"this batch has {self.size} rows, not {len(tensor_dict)}")
        if len(tensor_dict):
            self._schemas.update({name: _schema_of(column) for name, column in tensor_dict.items()})
            self.production_status = self.production_status | set_all_ready
        return self

    def union(self, other: BatchMeta) -> BatchMeta:
        """The same rows, with the fields and tags of both. Where they disagree, `other` wins."""
        if not (self and other):
            return (self or other or self).copy()
        if list(self._ids()) != list(other._ids()):
            raise UsageError("a union needs batches with the same global_indexes and partition_ids")
        whole, other = self.copy(), other.copy()
        whole.production_status = whole.production_status & other.production_status
        whole._schemas |= other._schemas
        whole._keys |= other._keys
        whole.extra_info |= other.extra_info
        for row, tags, others in zip(whole._ids(), whole.custom_meta, other.custom_meta, strict=True):
            tags.update(others)
            whole._unsaved[row] = {*whole._unsaved.get(row, ()), *other._unsaved.get(row, ())}
        return whole

    def __len__(self) -> int:
        return len(self.global_indexes)

    def __repr__(self) -> str:
        return f"BatchMeta({self.size} rows, fields={self.field_names}, {self.extra_info})"

    def __getitem__(self, item: int | slice) -> BatchMeta:
        rows = range(self.size)
        return self._rows(rows[item] if isinstance(item, slice) else [rows[item]])

    def copy(self) -> BatchMeta:
        return self.select_fields(self.field_names)

    def select_fields(self, field_names: Iterable[str]) -> BatchMeta:
        """Names that the rows do not all have are left out."""
        selected = self._rows(range(self.size))
        selected._schemas = {name: selected._schemas[name] for name in field_names if name in self._schemas}
        selected.extra_info = copy.deepcopy(selected.extra_info)
        return selected

    def select_samples(self, sample_indices: Sequence[int]) -> BatchMeta:
        if not all(0 <= row < self.size for row in sample_indices):
            raise UsageError(f"the rows of this batch are numbered from 0 to {self.size - 1}")
        return self._rows(sample_indices)

    def reorder(self, indices: Sequence[int]) -> None:
        """In place."""
        check_order(indices, self.size)
        vars(self).update(vars(self.select_samples(indices)))

    def chunk(self, chunks: int) -> list[BatchMeta]:
        """The first chunks take the remainder."""
        return [self._rows(range(*cut)) for cut in cuts(self.size, chunks)]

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
            {name: _joined(name, parts, validate) for name in parts[0]._schemas},
            np.concatenate([part.production_status for part in parts]),
            merged_info(part.extra_info for part in parts),
            [tags for part in parts for tags in part.custom_meta],
        )
        for part in parts:
            whole._keys |= part._keys
            whole._unsaved |= part._unsaved
        return whole

    def get_all_custom_meta(self) -> list[Tags]:
        return copied(self.custom_meta)

    def update_custom_meta(self, custom_meta: Sequence[Tags] | None) -> None:
        """The next `put` or `set_custom_meta` through this batch writes these tags, and no others."""
        if custom_meta is None:
            return
        if len(custom_meta) != self.size:
            raise UsageError(f"this batch has {self.size} rows, not {len(custom_meta)}")
        for row, tags, new in zip(self._ids(), self.custom_meta, custom_meta, strict=True):
            tags.update(new)
            self._unsaved[row] = {*self._unsaved.get(row, ()), *new}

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
            picked(self.global_indexes, rows),
            picked(self.partition_ids, rows),
            {name: _some_rows(schema, rows) for name, schema in self._schemas.items()},
            self.production_status[list(rows)],
            self.extra_info,
            picked(self.custom_meta, rows),
        )
        part._keys = {row: self._keys[row] for row in part._ids() if row in self._keys}
        part._unsaved = {row: self._unsaved[row] for row in part._ids() if row in self._unsaved}
        return part

    def _ids(self) -> Iterable[tuple[str, int]]:
        return zip(self.partition_ids, self.global_indexes, strict=True)

    def _place(self) -> Rows:
        if len(partitions := set(self.partition_ids)) != 1:
            raise UsageError(f"this call takes rows of one partition, not {len(partitions)}: use chunk_by_partition()")
        return Rows(partitions.pop(), list(self.global_indexes), list(map(self._keys.get, self._ids())))


def _schema_of(column: Any) -> Schema:
    """None stands for a field that has not been written."""
    schema: Schema = {"dtype": None, "shape": None, "is_nested": False, "is_non_tensor": False}
    if not isinstance(column, torch.Tensor):
        return schema | {"is_non_tensor": column is not None}
    if not column.is_nested:
        return schema | {"dtype": column.dtype, "shape": column.shape[1:] or torch.Size([1])}
    return _with_shapes(schema | {"dtype": column.dtype}, [row.shape for row in containers.rows_of(column)])


def _with_shapes(schema: Schema, shapes: list[Any]) -> Schema:
    if len({shape and tuple(shape) for shape in shapes}) == 1 and not schema.get("is_nested"):
        return schema | {"shape": shapes[0]}
    return schema | {"shape": None, "is_nested": True, _SHAPES: [shape and tuple(shape) for shape in shapes]}


def _some_rows(schema: Schema | None, rows: Sequence[int]) -> Schema | None:
    return schema and schema | ({_SHAPES: picked(schema[_SHAPES], rows)} if schema.get(_SHAPES) else {})


def _joined(name: str, parts: list[BatchMeta], validate: bool) -> Schema | None:
    if len(schemas := [schema for part in parts if (schema := part._schemas.get(name))]) < len(parts):
        return None
    if validate and len({schema.get("dtype") for schema in schemas}) > 1:
        raise UsageError(f"cannot concatenate batches that disagree on the dtype of {name!r}")
    shapes = [s.get(_SHAPES) or [s.get("shape")] * part.size for s, part in zip(schemas, parts, strict=True)]
    return _with_shapes(schemas[0], [shape for some in shapes for shape in some])
