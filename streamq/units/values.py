"""Python values as MessagePack, with extension types for all that MessagePack alone would change or refuse."""

from __future__ import annotations

import enum
import math
import pickle
import struct
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec.msgpack import Ext

from streamq.errors import ProtocolError, SchemaError, StreamqError
from streamq.units.dtypes import dtype_name, dtype_named

DEPTH_MAX = 64
NIL = b"\xc0"
PLAIN = frozenset({type(None), bool, int, float, str, bytes})

_STR = frozenset({str})
_pack = msgspec.msgpack.Encoder().encode
_LENGTH = struct.Struct("<I")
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


class _Code(enum.IntEnum):
    TUPLE = 1
    SET = 2
    FROZENSET = 3
    SIZE = 4
    DICT = 5
    ORDERED_DICT = 6
    BIG_INT = 7
    RAW_STR = 8
    COMPLEX = 9
    BYTEARRAY = 10
    TENSOR = 11
    ARRAY = 12
    NUMPY_SCALAR = 13
    OBJECT_ARRAY = 14
    PICKLE = 15


_COLLECTIONS: dict[type, _Code] = {
    tuple: _Code.TUPLE,
    set: _Code.SET,
    frozenset: _Code.FROZENSET,
    torch.Size: _Code.SIZE,
}
_CONSTRUCTORS: dict[int, Callable[[Any], Any]] = {
    **{code: kind for kind, code in _COLLECTIONS.items()},
    _Code.DICT: dict,
    _Code.ORDERED_DICT: OrderedDict,
}


class Encoded:
    """A value that was encoded early, so that later changes to the original do not matter."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        self.data = data


def _ext(code: _Code, data: bytes) -> Ext:
    return Ext(code.value, data)


def _with_head(code: _Code, head: object, body: Any) -> Ext:
    encoded = _pack(head)
    return _ext(code, b"".join((_LENGTH.pack(len(encoded)), encoded, body)))


def _is_flat(value: Any) -> bool:
    """Whether it is a list or a dict of plain values. These are common, and need no walk in Python."""
    if type(value) is dict:
        return _STR.issuperset(map(type, value)) and PLAIN.issuperset(map(type, value.values()))
    return type(value) is list and PLAIN.issuperset(map(type, value))


def _listed(value: object) -> list[Any]:
    """An array of empty items takes no bytes, however long it is, so only a list is safe to iterate over."""
    if type(value) is not list:
        raise TypeError(f"expected a list, not a {type(value).__name__}")
    return value


def is_utf8(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def check_dense(tensor: torch.Tensor) -> None:
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    composite = wrapper and (tensor.is_cpu or hasattr(tensor, "__tensor_flatten__"))  # as a DTensor is
    if tensor.is_nested or tensor.layout != torch.strided or tensor.is_meta or composite:
        raise SchemaError("only dense tensors are supported, not sparse, nested, meta or distributed ones")
    if not wrapper and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise SchemaError("its tensor's storage has been freed, as a sharded model's is between uses: gather it first")


def tensor_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's elements in row-major order, as 1-D uint8. A view where that is possible."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


class ValueCodec:
    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle

    def encode(self, value: object) -> bytes:
        if type(value) is Encoded:
            return value.data
        if _is_flat(value):
            try:
                return _pack(value)
            except (OverflowError, UnicodeEncodeError):
                pass
        return _pack(self._lower(value, 0))

    def encode_plain(self, values: Sequence[object]) -> list[bytes]:
        """`encode` for values whose types are all in `PLAIN`."""
        try:
            return list(map(_pack, values))
        except (OverflowError, UnicodeEncodeError):
            return list(map(self.encode, values))

    def decode_rows(self, cells: Sequence[bytes], rows: int) -> list[Any]:
        """Decode `rows` values that lie end to end in `cells`, in one call."""
        try:
            decoded: list[Any] = self._unpack(b"".join((b"\xdd", rows.to_bytes(4, "big"), *cells)))
        except StreamqError:
            raise
        except _MALFORMED as error:
            raise ProtocolError(f"malformed unit: a value cannot be decoded: {error}") from error
        return decoded

    def _unpack(self, data: bytes | memoryview) -> Any:
        return msgspec.msgpack.decode(data, ext_hook=self._raise)

    def _lower(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind is str:
            return value if is_utf8(value) else _ext(_Code.RAW_STR, value.encode(errors="surrogatepass"))
        if kind is int and not -(1 << 63) <= value < 1 << 64:
            return _ext(_Code.BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
        if kind in PLAIN:
            return value
        if depth >= DEPTH_MAX:
            raise SchemaError(f"the value nests more than {DEPTH_MAX} deep, or contains itself")
        depth += 1
        if kind is list:
            return [self._lower(item, depth) for item in value]
        if kind in _COLLECTIONS:
            return _ext(_COLLECTIONS[kind], _pack([self._lower(item, depth) for item in value]))
        if kind is dict and all(type(key) is str and key.isascii() for key in value):
            return {key: self._lower(item, depth) for key, item in value.items()}
        if kind in (dict, defaultdict, OrderedDict):
            pairs = [(self._lower(key, depth), self._lower(item, depth)) for key, item in value.items()]
            return _ext(_Code.ORDERED_DICT if kind is OrderedDict else _Code.DICT, _pack(pairs))
        return self._lower_leaf(value, depth)

    def _lower_leaf(self, value: Any, depth: int) -> Ext:
        kind = type(value)
        if kind is complex:
            return _ext(_Code.COMPLEX, struct.pack("<dd", value.real, value.imag))
        if kind is bytearray:
            return _ext(_Code.BYTEARRAY, bytes(value))
        if isinstance(value, torch.Tensor):
            check_dense(value)
            head = (dtype_name(value.dtype), tuple(value.shape))
            return _with_head(_Code.TENSOR, head, tensor_bytes(value).cpu().numpy())
        if kind is np.ndarray and value.dtype == object:
            return _ext(_Code.OBJECT_ARRAY, _pack((value.shape, [self._lower(item, depth) for item in value.flat])))
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            array = np.asarray(value)
            described = (self._lower(np.lib.format.dtype_to_descr(array.dtype), depth), array.shape)
            return _with_head(_Code.ARRAY if kind is np.ndarray else _Code.NUMPY_SCALAR, described, array.tobytes())
        if not self._allow_pickle:
            raise SchemaError(
                f"values of type {kind.__qualname__} are not supported: convert it, or give allow_pickle=True to "
                "both the writer and the reader"
            )
        try:
            return _ext(_Code.PICKLE, pickle.dumps(value, protocol=5))
        except Exception as error:  # a __reduce__ may raise anything
            raise SchemaError(f"a {kind.__qualname__} cannot be pickled: {error}") from error

    def _raise(self, code: int, data: memoryview) -> Any:
        if code in _CONSTRUCTORS:
            return _CONSTRUCTORS[code](_listed(self._unpack(data)))
        if code in (_Code.TENSOR, _Code.ARRAY, _Code.NUMPY_SCALAR):
            return self._raise_array(code, data)
        if code == _Code.BIG_INT:
            return int.from_bytes(data, "little", signed=True)
        if code == _Code.RAW_STR:
            return str(data, "utf-8", "surrogatepass")
        if code == _Code.COMPLEX:
            return complex(*struct.unpack("<dd", data))
        if code == _Code.BYTEARRAY:
            return bytearray(data)
        if code == _Code.OBJECT_ARRAY:
            shape, items = self._unpack(data)
            return np.fromiter(_listed(items), dtype=object, count=len(items)).reshape(shape)
        if code != _Code.PICKLE:
            raise SchemaError(f"it holds a value of unknown type {code}: upgrade streamq")
        if not self._allow_pickle:
            raise SchemaError("it holds a pickled object: connect with allow_pickle=True if you trust its writer")
        try:
            return pickle.loads(data)
        except Exception as error:  # a constructor may raise anything
            raise SchemaError(f"it holds an object that cannot be unpickled here: {error!r}") from error

    def _raise_array(self, code: int, data: memoryview) -> Any:
        start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        dtype, shape = self._unpack(data[_LENGTH.size : start])
        body = data[start:]
        if not all(type(length) is int and length >= 0 for length in _listed(shape)):
            raise ValueError("an array's shape is not a list of lengths")
        if code == _Code.TENSOR:
            if math.prod(shape) * dtype_named(dtype).itemsize != len(body):
                raise ValueError("a tensor's shape does not fit its bytes")
            tensor = torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
            if len(body):
                tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(body, np.uint8)
            return tensor
        dtype = np.lib.format.descr_to_dtype(dtype)
        if dtype.hasobject:
            raise SchemaError("it holds a malformed NumPy value")
        array: Any = np.ndarray(shape, dtype, buffer=bytearray(body))
        return array if code == _Code.ARRAY else array[()]
