"""MessagePack back to the Python values that `lowering` encoded."""

from __future__ import annotations

import io
import math
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
import torch

from streamq.errors import ProtocolError, SchemaError, StreamqError
from streamq.units.dtypes import dtype_named
from streamq.units.lowering import COLLECTIONS, HEAD_LENGTH, Code

Landed = bytes | tuple[memoryview, int, int]  # a leaf in private memory, with its offset and length

# From msgspec, NumPy, torch and the constructors.
_MALFORMED = (
    msgspec.DecodeError,
    struct.error,
    ArithmeticError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)
_CONSTRUCTORS: dict[int, Callable[[Any], Any]] = {
    **{code: kind for kind, code in COLLECTIONS.items()},
    Code.DICT: dict,
    Code.ORDERED_DICT: OrderedDict,
}


class LeafRef(msgspec.Struct, frozen=True, eq=False):
    """A leaf, as the value that holds it describes it. The `code` of bytes is 0."""

    code: int
    number: int
    dtype: Any
    shape: list[int]


def _listed(value: object) -> list[Any]:
    """An array of empty items takes no bytes, however long it is, so only a list is safe to iterate over."""
    if type(value) is not list:
        raise TypeError(f"expected a list, not a {type(value).__name__}")
    return value


def bytes_in(memory: memoryview, offset: int, nbytes: int) -> np.ndarray:
    """It keeps `memory` from being recycled. NumPy alone would refer to what lies under that view."""
    return torch.frombuffer(memory, dtype=torch.uint8, count=nbytes, offset=offset).numpy()


def _array(code: int, dtype: Any, shape: Any, memory: Any, offset: int, nbytes: int) -> Any:
    """It refers to `memory` itself, which may be recycled once nothing does."""
    if not all(type(length) is int and length >= 0 for length in _listed(shape)):
        raise ValueError("an array's shape is not a list of lengths")
    if code == Code.TENSOR:
        if math.prod(shape) * dtype_named(dtype).itemsize != nbytes:
            raise ValueError("a tensor's shape does not fit its bytes")
        if not nbytes:
            return torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
        return torch.frombuffer(memory, dtype=dtype_named(dtype), count=math.prod(shape), offset=offset).resize_(shape)
    dtype = np.lib.format.descr_to_dtype(dtype)
    if dtype.hasobject:
        raise SchemaError("it holds a malformed NumPy value")
    array: Any = np.ndarray(shape, dtype, buffer=bytes_in(memory, offset, nbytes) if nbytes else bytearray())
    return array if code == Code.ARRAY else array[()]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: memoryview, unpack: Callable[[bytes], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._unpack = unpack
        self._loaded: dict[int, Any] = {}

    def persistent_load(self, id: tuple[int, str, tuple[str, bool] | None]) -> Any:
        serial, data, traits = id
        if serial not in self._loaded:
            value = self._unpack(data.encode("latin-1"))
            self._loaded[serial] = value.to(traits[0]).requires_grad_(traits[1]) if traits else value
        return self._loaded[serial]


class Raising:
    """Decodes values. `leaves` are those of one row, by number."""

    def __init__(self, allow_pickle: bool, leaves: Mapping[int, Landed] | None = None) -> None:
        self._allow_pickle = allow_pickle
        self._leaves = leaves or {}
        self._taken: set[int] = set()

    def decode(self, data: bytes | memoryview) -> Any:
        try:
            return self._unpack(data)
        except StreamqError:
            raise
        except _MALFORMED as error:
            raise ProtocolError(f"malformed unit: a value cannot be decoded: {error}") from error

    def _unpack(self, data: bytes | memoryview) -> Any:
        return msgspec.msgpack.decode(data, ext_hook=self._raise)

    def _raise(self, code: int, data: memoryview) -> Any:
        if code in _CONSTRUCTORS:
            return _CONSTRUCTORS[code](_listed(self._unpack(data)))
        if code in (Code.TENSOR, Code.ARRAY, Code.NUMPY_SCALAR):
            start = HEAD_LENGTH.size + HEAD_LENGTH.unpack_from(data)[0]
            dtype, shape = self._unpack(data[HEAD_LENGTH.size : start])
            value = _array(code, dtype, shape, bytearray(data[start:]), 0, len(data) - start)
            return value.clone() if code == Code.TENSOR else value  # which can be resized
        if code == Code.LEAF:
            return self._leaf(LeafRef(*_listed(self._unpack(data))))
        if code == Code.BIG_INT:
            return int.from_bytes(data, "little", signed=True)
        if code == Code.RAW_STR:
            return str(data, "utf-8", "surrogatepass")
        if code == Code.COMPLEX:
            return complex(*struct.unpack("<dd", data))
        if code == Code.BYTEARRAY:
            return bytearray(data)
        if code == Code.OBJECT_ARRAY:
            shape, items = self._unpack(data)
            return np.fromiter(_listed(items), dtype=object, count=len(items)).reshape(shape)
        if code == Code.TENSORDICT:
            return self._tensordict(*_listed(self._unpack(data)))
        if code != Code.PICKLE:
            raise SchemaError(f"it holds a value of unknown type {code}: upgrade streamq")
        return self._unpickle(data)

    def _leaf(self, leaf: LeafRef) -> Any:
        landed = self._leaves[leaf.number]
        if isinstance(landed, bytes):
            return landed
        memory, offset, nbytes = landed
        if leaf.code == Code.BYTEARRAY:
            return bytearray(memory[offset : offset + nbytes])
        if not leaf.code:
            return bytes(memory[offset : offset + nbytes])
        if leaf.number in self._taken:  # a value may hold one tensor twice
            memory, offset = memoryview(bytearray(memory[offset : offset + nbytes])), 0
        self._taken.add(leaf.number)
        return _array(leaf.code, leaf.dtype, leaf.shape, memory, offset, nbytes)

    def _tensordict(self, size: list[int], names: list[str | None], has_device: bool, items: list[Any]) -> Any:
        try:
            from tensordict import NonTensorData, NonTensorStack, TensorDict
        except ImportError:
            raise SchemaError("it holds a TensorDict: pip install tensordict") from None

        def stacked(rows: Any, depth: int) -> Any:
            if not depth:
                return NonTensorData(data=rows, batch_size=[])
            return NonTensorStack(*[stacked(row, depth - 1) for row in _listed(rows)])

        def wrap(item: Any, wrapped: int, own: list[int] = size) -> Any:
            if wrapped == 1:
                return NonTensorData(data=item, batch_size=own)
            return stacked(item, len(own)) if wrapped else item

        source = {name: wrap(*rest) for name, *rest in map(_listed, _listed(items))}
        return TensorDict(source, size, "cpu" if has_device else None, names if any(_listed(names)) else None)

    def _unpickle(self, data: memoryview) -> Any:
        if not self._allow_pickle:
            raise SchemaError("it holds a pickled object: connect with allow_pickle=True if you trust its writer")
        try:
            return _Unpickler(data, self._unpack).load()
        except Exception as error:  # a constructor may raise anything
            raise SchemaError(f"it holds an object that cannot be unpickled here: {error!r}") from error


class Outline(Raising):
    """Decodes a value before its leaves have landed. A leaf is a `LeafRef`, a TensorDict a dict, and a pickle `...`."""

    def __init__(self) -> None:
        super().__init__(allow_pickle=False)

    def _leaf(self, leaf: LeafRef) -> Any:
        return leaf

    def _tensordict(self, size: list[int], names: list[str | None], has_device: bool, items: list[Any]) -> Any:
        return {name: item for name, item, *_ in map(_listed, _listed(items))}

    def _unpickle(self, data: memoryview) -> Any:
        return ...
