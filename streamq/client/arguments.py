"""Checks what callers pass, and turns it into what the control messages and the packer take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from itertools import count
from numbers import Real
from operator import index
from typing import Any, TypeVar
from uuid import UUID

import numpy as np
import torch

from streamq.client.batch.inside import Field
from streamq.client.batch.ragged import Rows
from streamq.errors import SchemaError, StreamqError, UsageError, name_some
from streamq.protocol.messages import NAME_CHARS_MAX, Tags
from streamq.sizes import KiB
from streamq.units.values import is_utf8

T = TypeVar("T")
_TAG_DEPTH_MAX = 8
_TAG_CHARS_MAX = 64 * KiB
_TAG_ITEMS_MAX = 256 * KiB


def check_name(name: object, what: str) -> str:
    if isinstance(name, str) and 0 < len(name) <= NAME_CHARS_MAX and is_utf8(name):
        return name if type(name) is str else str.__str__(name)
    remedy = "" if isinstance(name, str | bytes | None) else f": give str({what.split()[-1]})"
    if isinstance(name, tuple) and what == "field name":
        remedy = ": name the whole field, since only get() and consume() take a path into a dict"
    raise SchemaError(
        f"a {what} must be a string of 1 to {NAME_CHARS_MAX} Unicode characters, not {name!r:.80}{remedy}"
    )


def _all_plain(names: list[Any]) -> bool:
    """The common case of `check_name`, with no call for each."""
    if set(map(type, names)) != {str}:
        return False
    return all(names) and max(map(len, names)) <= NAME_CHARS_MAX and all(map(str.isascii, names))


def check_names(names: Iterable[str], what: str, *, unique: bool = False) -> list[str]:
    if isinstance(names, (str, bytes)) or (type(names) is not list and not isinstance(names, Iterable)):
        raise SchemaError(f"give a list of {what}s, not {names!r:.80}")
    checked = list(names)
    if not _all_plain(checked):
        checked = [check_name(name, what) for name in checked]
    if unique and len(set(checked)) < len(checked):
        twice = [name for name, count in Counter(checked).items() if count > 1]
        raise SchemaError(f"duplicate {what} {name_some(twice)} in one call: give each once")
    return checked


def check_fields(fields: Iterable[Any], *, unique: bool = False) -> tuple[list[str], list[Field] | None]:
    """The stored fields to ask for; and the columns to make of them, unless those are the same."""
    listed: Any = fields if isinstance(fields, str | bytes) or not isinstance(fields, Iterable) else list(fields)
    if type(listed) is not list or tuple not in map(type, listed):
        return check_names(listed, "field name", unique=unique), None
    paths = [
        tuple(check_names(each, "field name")) if type(each) is tuple and each else (check_name(each, "field name"),)
        for each in listed
    ]
    wanted = list(dict.fromkeys(path if len(path) > 1 else path[0] for path in paths))
    return list(dict.fromkeys(path[0] for path in paths)), wanted


def check_timeout(timeout: object) -> float | None:
    if timeout is None or timeout == float("inf"):
        return None
    if isinstance(timeout, Real) and float(timeout) >= 0:
        return float(timeout)
    raise UsageError(f"a timeout must be None or a number of seconds, 0 or more, not {timeout!r}")


def check_integer(value: Any, least: int, wanted: str, error: type[StreamqError] = SchemaError) -> int:
    """A Python, NumPy or torch integer that fits in 64 bits."""
    try:
        if least <= (number := index(value)) < 1 << 63:
            return number
    except TypeError:
        pass
    raise error(f"{wanted}, not {value!r:.80}")


def check_version(version: Any) -> int | None:
    return None if version is None else check_integer(version, -(1 << 63), "a version must be a 64-bit integer")


def check_offset(offset: Any) -> int | None:
    return None if offset is None else check_integer(offset, 0, "an offset must be a whole number, 0 or more")


def check_tags(tags: object) -> Tags | None:
    """A private copy, so that the caller may go on changing theirs."""
    if tags is None:
        return None
    if type(tags) is dict:  # ASCII strings and numbers, the common case, with no call for each
        for name, value in tags.items():
            kind = type(value)
            if kind is str:
                plain = value.isascii() and len(value) <= _TAG_CHARS_MAX
            else:
                plain = kind is float or (kind is int and -(1 << 63) <= value < 1 << 64)
            if not (plain and type(name) is str and 0 < len(name) <= NAME_CHARS_MAX and name.isascii()):
                break
        else:
            return tags.copy() or None
    if not isinstance(tags, Mapping):
        raise SchemaError(f"a sample's tags must be a mapping, not a {type(tags).__qualname__}")
    items = count()
    return {check_name(name, "tag name"): _tag_value(name, value, 0, items) for name, value in tags.items()} or None


def _tag_value(name: str, value: Any, depth: int, items: Iterator[int]) -> object:
    if next(items) > _TAG_ITEMS_MAX:
        raise SchemaError(f"with tag {name!r}, a sample's tags have over {_TAG_ITEMS_MAX} items: put it in a field")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, str | UUID) and type(value) is not str:
        value = str.__str__(value) if isinstance(value, str) else str(value)
    kind = type(value)
    if value is None or kind is float or kind is bool or (kind is int and -(1 << 63) <= value < 1 << 64):
        return value
    if kind in (str, bytes, list, dict) and len(value) <= _TAG_CHARS_MAX:
        if kind is bytes or (kind is str and is_utf8(value)):
            return value
        if kind is list and depth < _TAG_DEPTH_MAX:
            return [_tag_value(name, item, depth + 1, items) for item in value]
        if kind is dict and depth < _TAG_DEPTH_MAX:
            return {check_name(key, "tag key"): _tag_value(name, item, depth + 1, items) for key, item in value.items()}
    raise SchemaError(
        f"tag {name!r} cannot be {value!r:.80}: a tag is None, a 64-bit number, a string of up to {_TAG_CHARS_MAX} "
        f"characters, or lists and dicts of those up to {_TAG_DEPTH_MAX} deep. Put other values in a field"
    )


def per_row(values: Any, rows: int, what: str, checked: Callable[[Any], T]) -> list[T]:
    """One value for every row, or a list with one each."""
    if not isinstance(values, (list, tuple)) and not getattr(values, "ndim", 0):
        return [checked(values)] * rows
    if len(values) != rows:
        raise SchemaError(f"there are {rows} keys but {len(values)} {what}: give one per key, or one for all")
    return list(map(checked, values))


def as_fields(fields: Any) -> dict[str, Any]:
    if not hasattr(fields, "keys"):
        raise SchemaError(f"fields must be a mapping of names to values, not a {type(fields).__qualname__}")
    return {name: _as_value(fields[name]) for name in fields.keys()}  # noqa: SIM118 - a TensorDict iterates over rows


def _as_value(value: Any) -> Any:
    """A row of one of tensordict's containers, as `as_columns` makes it."""
    if not (hasattr(value, "batch_size") and hasattr(value, "to_dict")):
        return value
    if not _is_non_tensor(value):
        return value.to_dict()
    return value.tolist() if len(value.batch_size) else value.data


def _is_non_tensor(container: Any) -> bool:
    return any(kind.__name__.startswith("NonTensor") for kind in type(container).__mro__)


def as_columns(columns: Any, rows: int) -> dict[str, Any]:
    """Each column as a dense tensor or a list."""
    if not hasattr(columns, "items"):
        raise SchemaError(f"columns must be a mapping or a TensorDict, not a {type(columns).__qualname__}")
    converted = {name: _as_column(name, column, rows) for name, column in columns.items()}
    for name, column in converted.items():
        if (len(column) if type(column) is list else column.shape[0]) != rows:
            raise SchemaError(f"column {name!r} has {len(column)} rows, but there are {rows} keys")
    return converted


def _as_column(name: str, column: Any, rows: int) -> Any:
    if isinstance(column, torch.Tensor) and column.is_nested:
        return list(column.detach().unbind())
    if isinstance(column, torch.Tensor) and column.ndim:
        return column
    if isinstance(column, list | tuple) and column and hasattr(column[0], "batch_size"):
        return [_as_value(row) if _is_non_tensor(row) else row for row in column]
    if isinstance(column, list | tuple | Rows) or (isinstance(column, np.ndarray) and column.ndim):
        return list(column)
    if hasattr(column, "batch_size") and hasattr(column, "to_dict"):  # tensordict's containers
        if not _is_non_tensor(column):
            return [row.to_dict() for row in column.unbind(0)]
        return column.tolist() if len(column.batch_size) else [column.data] * rows
    raise SchemaError(f"column {name!r} must be a list, or a tensor whose first dimension is the samples")
