"""A value inside a dict, as a column of its own. Its name is a tuple: the field, and then the keys that lead to it."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch

from streamq.client.batch.resolve import Tensors, Values, filler, literal
from streamq.errors import ProtocolError, SchemaError
from streamq.units.dtypes import dtype_named
from streamq.units.lowering import Code
from streamq.units.raising import LeafRef
from streamq.units.values import ValueCodec, tensor_bytes

Field = str | tuple[str, ...]


def select(
    columns: dict[Any, Values | Tensors], wanted: Sequence[Field], keys: list[str]
) -> dict[Any, Values | Tensors]:
    """Only the leaves of the wanted columns will move."""
    outlines: dict[str, list[Any]] = {}
    chosen: dict[Field, Values | Tensors] = {}
    for name in wanted:
        if isinstance(name, str):
            chosen[name] = columns[name]
            continue
        if not isinstance(parent := columns[name[0]], Values):
            raise SchemaError(f"field {name[0]!r} holds tensors, not dicts, so it has no {name!r}")
        if name[0] not in outlines:
            outlines[name[0]] = parent.outline(len(keys))
        parts = [_inside(value, name, key) for value, key in zip(outlines[name[0]], keys, strict=True)]
        is_tensor = [isinstance(p, torch.Tensor) or (type(p) is LeafRef and p.code == Code.TENSOR) for p in parts]
        if any(is_tensor) and sum(is_tensor) == sum(part is not None for part in parts):
            chosen[name] = _tensors(name, parts, parent)
        else:
            chosen[name] = _Inside(parent, name, keys, parts)
    return chosen


def _inside(value: Any, name: tuple[str, ...], key: str) -> Any:
    """None if the sample lacks it."""
    for step in name[1:]:
        if value is None or value is ...:
            break
        if not isinstance(value, Mapping):
            raise SchemaError(f"{key!r} has no {name!r}: what should hold {step!r} is not a dict", [key])
        value = value.get(step, None)
    return value


class _Inside(Values):
    """Python values. If they need leaves or a pickle, their whole field lands and is decoded."""

    __slots__ = ("_keys", "_name", "_parent", "_parts")

    def __init__(self, parent: Values, name: tuple[str, ...], keys: list[str], parts: list[Any]) -> None:
        self._parent, self._name, self._keys = parent, name, keys
        self._parts = parts if _is_simple(parts) else None
        if self._parts is None:
            self._parent = parent.twin()
        self.leafy = self._parent.leafy if self._parts is None else {}

    @property
    def is_blank(self) -> bool:  # type: ignore[override]
        return self._parts is not None and all(part is None for part in self._parts)

    def decode(self, codec: ValueCodec, rows: int) -> list[Any]:
        if self._parts is not None:
            return self._parts
        return [
            _inside(v, self._name, key) for v, key in zip(self._parent.decode(codec, rows), self._keys, strict=True)
        ]


def _is_simple(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_simple, value))
    return value is None or type(value) in (bool, int, float, str, bytes)


def _tensors(name: tuple[str, ...], parts: list[Any], parent: Values) -> Tensors:
    present = [part for part in parts if part is not None]
    dtypes = {dtype_named(part.dtype) if type(part) is LeafRef else part.dtype for part in present}
    if len(dtypes) > 1 or len({not len(part.shape) for part in present}) > 1:
        raise SchemaError(f"the rows of {name!r} differ in dtype, or only some are 0-d: read {name[0]!r} whole")
    column, is_scalar, sizes = Tensors(dtypes.pop()), not len(present[0].shape), []
    for row, part in enumerate(parts):
        count = 0 if part is None else torch.Size(part.shape).numel()
        if type(part) is LeafRef:
            column.spans.append(parent.leaf_span(row, part.number))
            if column.spans[-1][2] != count * column.dtype.itemsize or min(part.shape, default=0) < 0:
                raise ProtocolError(f"malformed unit: a shape of {name!r} does not fit its bytes")
        elif count:
            column.spans.append(literal(tensor_bytes(part).numpy().tobytes()))
        elif is_scalar:
            column.spans.append(filler(column.dtype))
        if part is None or len(part.shape) > 1:
            column.shapes[row] = None if part is None else tuple(part.shape)
        sizes.append(count)
    column.nbytes = sum(span[2] for span in column.spans)
    if not is_scalar:
        column.bounds = list(accumulate(sizes, initial=0))
        column.tables = array("q", column.bounds).tobytes()
    return column
