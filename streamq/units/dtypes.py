"""The tensor dtypes that units carry, by name."""

from __future__ import annotations

import torch

from streamq.errors import SchemaError

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex32 complex64 "
    "complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)
_BY_NAME: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _NAMES.split() if hasattr(torch, name)}
_BY_DTYPE = {dtype: name for name, dtype in _BY_NAME.items()}


def dtype_name(dtype: torch.dtype) -> str:
    try:
        return _BY_DTYPE[dtype]
    except KeyError:
        raise SchemaError(f"tensors of dtype {dtype} are not supported") from None


def dtype_named(name: str) -> torch.dtype:
    try:
        return _BY_NAME[name]
    except KeyError:
        raise SchemaError(f"torch {torch.__version__} has no dtype {name!r}: upgrade it to read this field") from None
