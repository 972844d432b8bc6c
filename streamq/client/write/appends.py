"""Describes appended values to the engine, which never sees them, and compares a repeat with what it repeats."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from streamq.client.arguments import check_offset
from streamq.errors import SchemaError
from streamq.protocol import messages as p

_REASON_CHARS_MAX = 65536


def chunks_of(fields: Mapping[str, Any], offset: int | Mapping[str, int] | None) -> dict[str, p.Chunk]:
    if not fields:
        raise SchemaError("append() needs at least one field")
    if isinstance(offset, Mapping) and (unknown := offset.keys() - fields.keys()):
        raise SchemaError(f"offset= names {min(map(repr, unknown))}, which is not among the fields to append")
    chunks = {}
    for name, value in fields.items():
        form = _form(name, value)
        chunks[name] = p.Chunk(
            check_offset(offset.get(name) if isinstance(offset, Mapping) else offset), len(value), form
        )
    return chunks


def prefix_of(name: str, stored: Any, chunk: p.Chunk, length: int) -> p.Chunk:
    """A whole value, or the start of one of that `length`, as the chunk that `chunk` will follow. None is empty."""
    if stored is None:
        return p.Chunk(None, 0, chunk.form)
    try:
        form = _form(name, stored)
    except SchemaError:
        raise SchemaError(f"field {name!r} holds {stored!r:.80}, which has no first dimension to grow along") from None
    return p.Chunk(None, length or len(stored), form)


def repeats_truly(chunk: p.Chunk, value: Any, stored: Any) -> bool:
    """Whether a chunk has the values that the field has in its place, if it has any."""
    if chunk.offset is None or stored is None or chunk.offset >= len(stored):
        return True
    return _same(value, stored[chunk.offset : chunk.offset + chunk.length])


def _same(one: Any, other: Any) -> bool:
    """Bit for bit, so a NaN is the same as itself."""
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        alike = (one.dtype, one.shape) == (other.dtype, other.shape)
        return alike and torch.equal(*(_bytes_of(tensor) for tensor in (one, other)))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(value, other[name]) for name, value in one.items())
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return _same(one.tolist(), other.tolist())
    return type(one) is type(other) and (pickle.dumps(one) == pickle.dumps(other) or (one == other) is True)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1).view(torch.uint8)


def reason_text(reason: object) -> str:
    return (str(reason) or repr(reason))[:_REASON_CHARS_MAX].encode(errors="replace").decode()


def _form(name: str, value: Any) -> str:
    if isinstance(value, torch.Tensor) and value.ndim and not value.is_nested:
        return f"tensors of shape {_trailing(value)}"
    if type(value) is np.ndarray and value.ndim:
        return f"{value.dtype!s:.500} arrays of shape {_trailing(value)}"
    if type(value) in (list, tuple, str, bytes):
        return f"{type(value).__name__} values"
    raise SchemaError(
        f"field {name!r}: a chunk needs a first dimension to grow along, so append a tensor or an array of rank 1 "
        f"and up, a list, a tuple, a string or bytes, not {value!r:.80}"
    )


def _trailing(value: Any) -> str:
    return f"({', '.join(['*', *map(str, value.shape[1:])])})"
