"""Describes appended values to the engine, which never sees them."""

from __future__ import annotations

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
