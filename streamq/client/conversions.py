"""Turns what is put in a field of the stream's `schema` into tensors of its dtype. No value may become another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from streamq.client.arguments import check_name
from streamq.errors import SchemaError
from streamq.units.dtypes import dtype_name, dtype_named
from streamq.units.leaves import check_dense


def check_schema(schema: object) -> dict[str, str] | None:
    if schema is None:
        return None
    if not (isinstance(schema, Mapping) and all(isinstance(dtype, torch.dtype) for dtype in schema.values())):
        raise SchemaError(f"schema= maps fields to torch dtypes, as {{'ids': torch.int32}} does, not {schema!r:.80}")
    return {check_name(name, "field name"): dtype_name(dtype) for name, dtype in schema.items()}


def converted(values: Mapping[str, Any], dtypes: Mapping[str, str], *, columns: bool = False) -> dict[str, Any]:
    """One sample's fields, or `columns` that are lists or dense tensors."""
    result = dict(values)
    for name in [name for name in values if name in dtypes]:
        value, dtype = values[name], dtype_named(dtypes[name])
        try:
            rows = columns and type(value) is list
            result[name] = [_tensor(row, dtype) for row in value] if rows else _tensor(value, dtype)
        except (ValueError, TypeError, RuntimeError) as error:
            raise SchemaError(f"field {name!r} is {dtype} in the stream's schema, but {error}") from None
    return result


def _tensor(value: Any, dtype: torch.dtype) -> torch.Tensor | None:
    if value is None or (isinstance(value, torch.Tensor) and value.dtype == dtype):
        return value
    if isinstance(value, torch.Tensor):
        check_dense(value)
        host = value.detach().cpu()
        wide = host.to(torch.complex128) if host.is_complex() else host.double() if host.is_floating_point() else host
        _check_fit(wide.resolve_conj().resolve_neg().numpy(), dtype)
        return value.detach().to(dtype)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"the lists in {value!r:.80} differ in length") from None
    if array.dtype.kind == "O" or (array.dtype.kind == "f" and array.size and np.abs(array).max() >= 2**53):
        array = _exact(np.asarray(value, dtype=object), dtype)
    if array.dtype.kind not in "biufc":
        raise ValueError(f"{value!r:.80} is not a number, or a list or an array of numbers")
    _check_fit(array, dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.from_numpy(array.astype(np.complex128 if dtype.is_complex else np.float64, order="C")).to(dtype)
    return torch.from_numpy(array.astype(dtype_name(dtype), order="C"))


def _exact(items: np.ndarray[Any, Any], dtype: torch.dtype) -> np.ndarray[Any, Any]:
    """NumPy makes floats or objects of integers that are large, or are among floats, which would change them."""
    if not all(isinstance(item, int | float | np.integer | np.floating) for item in items.flat):
        return items
    if dtype.is_floating_point or dtype.is_complex:
        try:
            return items.astype(np.float64)
        except OverflowError:
            raise ValueError("one of its integers does not fit") from None
    _check_fit(items, dtype)
    return items.astype(dtype_name(dtype))


def _check_fit(array: np.ndarray[Any, Any], dtype: torch.dtype) -> None:
    """A float may be rounded, but not to infinity."""
    if not array.size or dtype.is_complex:
        return
    if array.dtype.kind == "c":
        raise ValueError("it was given complex numbers")
    if dtype.is_floating_point:
        numbers = array[np.isfinite(array)]
        least, most = torch.finfo(dtype).min, torch.finfo(dtype).max
    else:
        with np.errstate(invalid="ignore"):
            if array.dtype.kind in "fO" and (fractions := array[array % 1 != 0]).size:
                raise ValueError(f"{fractions[0]} is not a whole number")
        numbers = array
        least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for number in (numbers.min(), numbers.max()) if numbers.size else ():
        if not least <= (number.item() if isinstance(number, np.generic) else number) <= most:
            raise ValueError(f"{number} does not fit in that")
