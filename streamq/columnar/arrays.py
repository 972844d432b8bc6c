"""Lists of values to Arrow arrays of a given form, and back. A tensor is nested lists, and a complex number a pair."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from streamq.columnar.forms import NONE, Form, as_numpy, is_mapping
from streamq.errors import CapacityError
from streamq.units.dtypes import dtype_named
from streamq.units.values import is_utf8

Encoding = tuple[pa.Array, set[int]]  # and the rows that `decode` would not give back exactly

_SCALARS: dict[str, tuple[type, pa.DataType]] = {
    "bool": (bool, pa.bool_()),
    "int": (int, pa.int64()),
    "float": (float, pa.float64()),
    "bytes": (bytes, pa.binary()),
    "str": (str, pa.string()),
    "text": (str, pa.string()),
}
_ITEMS_SHOWN_MAX = 4096  # of a tensor, in text


def arrow_type(form: Form) -> pa.DataType:
    return encode([], form)[0].type


def encode(values: Sequence[Any], form: Form) -> Encoding:
    if form.kind in _SCALARS:
        return _encode_scalars(values, form)
    if form.dtype:
        return _encode_tensors(values, form)
    if form.kind == "list":
        odd = {row for row, value in enumerate(values) if value is not None and type(value) is not list}
        lists = [_listed(value) if row in odd else value or () for row, value in enumerate(values)]
        items, inexact = encode(list(chain.from_iterable(lists)), form.item or NONE)
        offsets = _offsets(list(map(len, lists)))
        owners = np.searchsorted(offsets, np.fromiter(inexact, np.int64), side="right") - 1
        return pa.ListArray.from_arrays(offsets, items, mask=_nulls(values)), odd | set(owners.tolist())
    if not form.keys:  # Parquet has no empty struct
        return pa.nulls(len(values)), {row for row, value in enumerate(values) if value is not None}
    names, children = list(form.keys), []
    odd = {row for row, v in enumerate(values) if v is not None and (type(v) is not dict or list(v) != names)}
    for name, child in form.keys.items():
        array, inexact = encode([None if value is None else value.get(name, None) for value in values], child)
        children.append(array)
        odd |= inexact
    return pa.StructArray.from_arrays(children, names, mask=_nulls(values)), odd


def _listed(value: Any) -> list[Any]:
    return list(value.tolist() if hasattr(value, "tolist") else value)


def _nulls(values: Sequence[Any]) -> pa.Array:
    return pa.array(np.array([value is None for value in values], bool))


def _offsets(lengths: Any) -> np.ndarray[Any, Any]:
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if offsets[-1] >= 1 << 31:
        raise CapacityError(f"a column of {offsets[-1]} numbers is more than Arrow's lists hold: take fewer rows")
    return offsets.astype(np.int32)


def _encode_scalars(values: Sequence[Any], form: Form) -> Encoding:
    kind, arrow = _SCALARS[form.kind]
    if set(map(type, values)) <= {kind, type(None)} and (kind is not str or all(is_utf8(v) for v in values if v)):
        return pa.array(values, arrow), set()
    shown, odd = list(values), set[int]()
    for row, value in enumerate(values):
        if value is not None and (type(value) is not kind or (type(value) is str and not is_utf8(value))):
            odd.add(row)
            if kind is str:
                text = value if isinstance(value, str) else json.dumps(_jsonable(value), ensure_ascii=False)
                shown[row] = text.encode(errors="replace").decode()
            else:
                shown[row] = kind(value.item() if hasattr(value, "item") else value)
    return pa.array(shown, arrow), odd


def _jsonable(value: Any) -> Any:
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return value if value.bit_length() < 8192 else hex(value)  # Python refuses to print more digits
    if is_mapping(value):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_jsonable, value))
    if isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided):
        return repr(value)
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if np.prod(value.shape) > _ITEMS_SHOWN_MAX:
            return f"{value.dtype}{list(value.shape)}"
        plain = (as_numpy(value) if isinstance(value, torch.Tensor) else value).tolist()
        return str(plain) if isinstance(plain, np.generic) else _jsonable(plain)
    return repr(value)


def _encode_tensors(values: Sequence[Any], form: Form) -> Encoding:
    there = [value for value in values if value is not None]
    if form.kind == "tensor":
        flats = [value if form.rank == 1 else value.reshape(-1) for value in there]
        flat_tensor = torch.empty(sum(map(len, flats)), dtype=dtype_named(form.dtype), device="cpu")
        on_host = [each.detach() if each.is_cpu else each.cpu() for each in flats]
        flat = as_numpy(torch.cat(on_host, out=flat_tensor) if flats else flat_tensor)
        odd = set[int]()
    else:
        wide = np.dtype("float32" if form.dtype == "float16" else form.dtype)
        flat = np.concatenate([np.empty(0, wide), *(value.reshape(-1) for value in there)], dtype=wide)
        exact = np.ndarray if form.rank else np.generic
        odd = {row for row, v in enumerate(values) if v is not None and not (isinstance(v, exact) and v.dtype.isnative)}
    shapes = np.array([tuple(value.shape) for value in there], np.int64).reshape(len(there), form.rank)
    if form.rank > 1:  # an empty list does not say what its items would be like
        odd |= {row for row, value in enumerate(values) if value is not None and 0 in value.shape[:-1]}
    if flat.dtype.kind == "c":
        flat, shapes = flat.view(flat.real.dtype), np.column_stack([shapes, np.full(len(there), 2)])
    array = pa.array(flat)
    for dim in reversed(range(shapes.shape[1])):
        array = pa.ListArray.from_arrays(_offsets(np.repeat(shapes[:, dim], shapes[:, :dim].prod(axis=1))), array)
    if len(there) < len(values):
        absent = np.array([value is None for value in values])
        array = array.take(pa.array(np.cumsum(~absent) - 1, mask=absent))
    return array, odd


def decode(array: pa.Array, form: Form) -> list[Any]:
    """`array` must be of the form's `arrow_type`."""
    if array.null_count == len(array):
        return [None] * len(array)
    if array.null_count:
        there = iter(decode(array.drop_null(), form))
        return [next(there) if valid else None for valid in array.is_valid().to_numpy(zero_copy_only=False)]
    if form.dtype:
        return _decode_tensors(array, form)
    if form.kind == "list":
        items, offsets = decode(array.flatten(), form.item or NONE), array.offsets.to_numpy()
        return [items[start:end] for start, end in pairwise((offsets - offsets[0]).tolist())]
    if form.kind == "dict":
        children = [decode(*each) for each in zip(array.flatten(), form.keys.values(), strict=True)]
        return [dict(zip(form.keys, row, strict=True)) for row in zip(*children, strict=True)]
    values: list[Any] = array.to_numpy(zero_copy_only=False).tolist()
    return values


def _decode_tensors(array: pa.Array, form: Form) -> list[Any]:
    bounds, dims = np.arange(len(array) + 1), []
    for _ in range(form.rank + ("complex" in form.dtype)):
        if pa.types.is_fixed_size_list(array.type):  # in a file that streamq did not write
            array = array.cast(pa.list_(array.type.value_type))
        counts, offsets = np.diff(bounds), array.offsets.to_numpy()
        bounds, array = offsets[bounds] - offsets[0], array.flatten()
        dims.append(np.diff(bounds) // np.maximum(counts, 1))
    if array.null_count:
        raise ValueError("a tensor has nulls in it")
    flat = array.to_numpy(zero_copy_only=False, writable=True)
    if "complex" in form.dtype:
        flat, bounds = flat.view(np.result_type(flat.dtype, np.complex64)), bounds // 2
    if form.kind == "tensor":
        rows: Any = torch.from_numpy(flat).to(dtype_named(form.dtype))
        rows = rows.split(np.diff(bounds).tolist()) if form.rank else rows.unbind()
    else:
        flat = flat.astype(form.dtype, copy=False)
        rows = np.split(flat, bounds[1:-1]) if form.rank else flat
    if form.rank < 2:
        return list(rows)
    return [row.reshape(shape) for row, shape in zip(rows, np.column_stack(dims[: form.rank]).tolist(), strict=True)]
