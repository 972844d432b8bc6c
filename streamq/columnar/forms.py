"""The *form* of a column: the narrowest type that all its values have, or can be shown as. Forms only ever widen."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import chain
from typing import Any, Literal

import msgspec
import numpy as np
import torch

from streamq.units.dtypes import dtype_name
from streamq.units.values import NUMERIC, is_utf8

_DEPTH_MAX = 8
_KEYS_MAX = 256
_NUMBERS = "bool", "int", "float"  # each can stand for those before it
SEQUENCES = list, tuple, set, frozenset


class Form(msgspec.Struct, frozen=True, omit_defaults=True):
    """Values of the form "text" have nothing in common, and are shown as JSON."""

    kind: Literal["none", "bool", "int", "float", "str", "bytes", "text", "list", "dict", "tensor", "array"] = "none"
    dtype: str = ""  # of a tensor or a NumPy array
    rank: int = 0
    item: Form | None = None  # of a list
    keys: dict[str, Form] = {}  # of a dict


NONE, TEXT = Form(), Form("text")


def is_mapping(value: Any) -> bool:
    return isinstance(value, dict) or type(value).__name__ == "TensorDict"


def form_of(values: Sequence[Any], depth: int = 0) -> Form:
    kinds = set(map(type, values))
    alike = [values] if len(kinds) == 1 else [[value for value in values if type(value) is kind] for kind in kinds]
    return reduce(widest, (_form_of_alike(some, depth) for some in alike), NONE)


def _form_of_alike(values: Sequence[Any], depth: int) -> Form:
    kind = type(first := values[0])
    if first is None:
        return NONE
    if kind is int:
        return Form("int") if min(values) >= -(1 << 63) and max(values) < 1 << 63 else TEXT
    if kind in (bool, float, str):
        return Form(kind.__name__)  # type: ignore[arg-type]
    if kind in (bytes, bytearray, np.bytes_, np.str_):
        return Form("str" if kind is np.str_ else "bytes")
    if kind is torch.Tensor and all(value.layout == torch.strided and not value.is_nested for value in values):
        found = {(value.dtype, value.ndim) for value in values}
        return reduce(widest, (Form("tensor", dtype_name(dtype), rank) for dtype, rank in found))
    if isinstance(first, np.ndarray | np.generic):
        if all(value.dtype.char in NUMERIC for value in values):
            return reduce(widest, (Form("array", *each) for each in {(v.dtype.name, v.ndim) for v in values}))
        listable = depth < _DEPTH_MAX and all(v.dtype.kind in ("OSU" if v.ndim else "SU") for v in values)
        return form_of([value.tolist() for value in values], depth + 1) if listable else TEXT
    if depth < _DEPTH_MAX and isinstance(first, SEQUENCES):
        return Form("list", item=form_of(list(chain.from_iterable(values)), depth + 1))
    if depth < _DEPTH_MAX and is_mapping(first):
        keys = dict.fromkeys(chain.from_iterable(value.keys() for value in values))
        if len(keys) <= _KEYS_MAX and all(type(key) is str and is_utf8(key) for key in keys):
            return _dict({key: form_of([value.get(key, None) for value in values], depth + 1) for key in keys})
    return TEXT


def _dict(keys: dict[str, Form]) -> Form:
    """Readers cannot tell apart names that differ only in case, nor take one that is empty."""
    usable = len(keys) <= _KEYS_MAX and all(keys) and len(set(map(str.lower, keys))) == len(keys)
    return Form("dict", keys=keys) if usable else TEXT


def widest(one: Form, other: Form) -> Form:
    if one == other or other.kind == "none":
        return one
    if one.kind == "none":
        return other
    if one.dtype or other.dtype:
        return widest(_plain(one), _plain(other))
    if one.kind in _NUMBERS and other.kind in _NUMBERS:
        return max(one, other, key=lambda form: _NUMBERS.index(form.kind))
    if one.item is not None and other.item is not None:
        return Form("list", item=widest(one.item, other.item))
    if one.kind == other.kind == "dict":
        return _dict(widest_of(one.keys, other.keys))
    return TEXT


def widest_of(one: dict[str, Form], other: dict[str, Form]) -> dict[str, Form]:
    return {name: widest(one.get(name, NONE), other.get(name, NONE)) for name in one | other}


def _plain(form: Form) -> Form:
    """The form of what `tolist` gives."""
    if not form.dtype:
        return form
    if "complex" in form.dtype or form.dtype == "uint64":
        return TEXT
    plain = Form("bool" if form.dtype == "bool" else "float" if "float" in form.dtype else "int")
    for _ in range(form.rank):
        plain = Form("list", item=plain)
    return plain


def as_numpy(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """Floats under 32 bits become float32, which every reader takes, and which holds them exactly."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_floating_point() and tensor.dtype.itemsize < 4:
        return tensor.float().numpy()
    return (tensor.to(torch.complex64) if tensor.dtype == torch.complex32 else tensor).numpy()
