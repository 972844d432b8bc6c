"""Python values to MessagePack, with extension types for all that MessagePack alone would change or refuse."""

from __future__ import annotations

import contextlib
import enum
import io
import pickle
import struct
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from functools import cache
from operator import length_hint
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import msgspec
import numpy as np
import torch
from msgspec.msgpack import Ext

from streamq.errors import SchemaError
from streamq.sizes import GiB, format_size
from streamq.units.dtypes import dtype_name
from streamq.units.leaves import LEAF_BYTES_MIN, Leaf, check_dense, tensor_bytes

DEPTH_MAX = 64
VALUE_BYTES_MAX = 4 * GiB  # beside its leaves
PLAIN = frozenset({type(None), bool, int, float, str, bytes})
HEAD_LENGTH = struct.Struct("<I")

_NUMBERS = PLAIN - {str, bytes}
_SMALL = frozenset({type(None), bool, float})
_STR = frozenset({str})
_LONG_LIST = 256  # in a pickle, it is quicker to encode such a list whole than to be asked about each item


class Code(enum.IntEnum):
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
    LEAF = 16  # [code, number among the row's leaves, dtype, shape], where the code of bytes is 0
    TENSORDICT = 17


COLLECTIONS: dict[type, Code] = {tuple: Code.TUPLE, set: Code.SET, frozenset: Code.FROZENSET, torch.Size: Code.SIZE}


class _TooDeep(SchemaError):
    """Only a pickle can hold it."""


class _Boxed:
    """An extension whose content is encoded last, once the whole value is known to be of a bearable size."""

    __slots__ = ("code", "content")

    def __init__(self, code: Code, content: object) -> None:
        self.code = code
        self.content = content


pack = msgspec.msgpack.Encoder().encode
_pack_lowered: Any = msgspec.msgpack.Encoder(enc_hook=lambda box: _ext(box.code, _pack_lowered(box.content))).encode


def _ext(code: Code, data: bytes) -> Ext:
    return Ext(code.value, data)


def is_utf8(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def pack_flat(value: Any) -> bytes | None:
    """A list or a dict of numbers and text, which is common, with no walk in Python. None for any other value."""
    items: Collection[object] = value
    if type(value) is dict and _STR.issuperset(map(type, value)):
        items = value.values()
    elif type(value) is not list:
        return None
    types = list(map(type, items))
    if types and not (types[0] in _NUMBERS and types.count(types[0]) == len(types)):  # quicker than a set of them
        kinds = set(types)
        if not kinds <= PLAIN or sum(map(length_hint, items)) >= (LEAF_BYTES_MIN if bytes in kinds else GiB):
            return None
    try:
        return pack(value)
    except (OverflowError, UnicodeEncodeError):
        return None


def _as_pairs(value: Any) -> list[tuple[str, Any]] | None:
    """The items of a TensorDict that needs no pickle."""
    if (module := sys.modules.get("tensordict")) is None or type(value) is not module.TensorDict:
        return None
    pairs = list(value.items())
    kinds = (module.TensorDict, module.NonTensorData, module.NonTensorStack)
    dense = (type(item) is torch.Tensor and item.layout == torch.strided and not item.is_nested for _, item in pairs)
    return pairs if all(ok or type(item) in kinds for ok, (_, item) in zip(dense, pairs, strict=True)) else None


class Lowering:
    """Encodes one value. With a list of `leaves`, large tensors, arrays and bytes go there, and are not read."""

    def __init__(self, allow_pickle: bool, leaves: list[Leaf] | None) -> None:
        self._allow_pickle = allow_pickle
        self._leaves = leaves
        self._seen: dict[tuple[int, int], tuple[object, int, object]] = {}  # a shared part is walked once
        self._weight = 0  # about how many bytes a reader will make of it so far
        self._weight_max = VALUE_BYTES_MAX

    def encode(self, value: object, depth: int = 0) -> bytes:
        try:
            lowered = self._lower(value, depth)
        except _TooDeep:
            if depth or not self._allow_pickle:
                raise
            del (self._leaves or [])[:]
            self._seen, self._weight, self._weight_max = {}, 0, VALUE_BYTES_MAX
            lowered = self._pickle(value, 1)
        data: bytes = _pack_lowered(lowered)
        return data

    def _weigh(self, nbytes: int) -> None:
        self._weight += nbytes
        if self._weight > self._weight_max:
            raise SchemaError(
                f"the value would take over {format_size(VALUE_BYTES_MAX)} beside its tensors, counting each part as "
                "often as it appears: split it, or hold its numbers in tensors"
            )

    def _lower(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind in _SMALL:
            return value
        if kind is str:
            self._weigh(len(value))
            return value if is_utf8(value) else _ext(Code.RAW_STR, value.encode(errors="surrogatepass"))
        if kind is int:
            if -(1 << 63) <= value < 1 << 64:
                return value
            self._weigh(length := value.bit_length() // 8 + 1)
            return _ext(Code.BIG_INT, value.to_bytes(length, "little", signed=True))
        if (seen := self._seen.get((id(value), depth))) is not None:
            self._weigh(seen[1])
            return seen[0]
        if depth >= DEPTH_MAX and kind is not bytes:
            raise _TooDeep(f"the value nests more than {DEPTH_MAX} deep, or contains itself")
        before = self._weight
        lowered = self._lower_container(value, depth + 1)
        self._seen[id(value), depth] = lowered, self._weight - before + 1, value
        return lowered

    def _lower_all(self, items: Collection[object], depth: int) -> object:
        if (flat := pack_flat(list(items) if type(items) is not list else items)) is not None:
            self._weigh(len(flat))
            return msgspec.Raw(flat)
        self._weigh(len(items))
        return [self._lower(item, depth) for item in items]

    def _lower_container(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind is list:
            return self._lower_all(value, depth)
        if kind in COLLECTIONS:
            return _Boxed(COLLECTIONS[kind], self._lower_all(value, depth))
        if kind is dict and (flat := pack_flat(value)) is not None:
            self._weigh(len(flat))
            return msgspec.Raw(flat)
        if kind is dict and _STR.issuperset(map(type, value)) and all(map(str.isascii, value)):
            self._weigh(sum(map(len, value)))
            return {key: self._lower(item, depth) for key, item in value.items()}
        if kind in (dict, defaultdict, OrderedDict):
            self._weigh(len(value))
            pairs = [(self._lower(key, depth), self._lower(item, depth)) for key, item in value.items()]
            return _Boxed(Code.ORDERED_DICT if kind is OrderedDict else Code.DICT, pairs)
        if kind is np.ndarray and value.dtype == object:
            self._weigh(value.size)
            return _Boxed(Code.OBJECT_ARRAY, (value.shape, self._lower_all(list(value.flat), depth)))
        if (items := _as_pairs(value)) is not None:
            return self._lower_tensordict(value, items, depth)
        return self._lower_single(value, depth)

    def _lower_tensordict(self, value: Any, items: list[tuple[str, Any]], depth: int) -> _Boxed:
        """Each item is its name, its value, and whether that is wrapped: 1 for all the rows, or 2 with one for each.

        A wrapper that has more batch dimensions than the TensorDict adds its own.
        """
        rows = []
        for name, item in items:
            wrapped = {"NonTensorData": 1, "NonTensorStack": 2}.get(type(item).__name__, 0)
            content = item.data if wrapped == 1 else item.tolist() if wrapped else item
            own = [tuple(item.batch_size)] if wrapped and item.batch_size != value.batch_size else []
            rows.append((self._lower(name, depth), self._lower(content, depth), wrapped, *own))
        return _Boxed(Code.TENSORDICT, (tuple(value.batch_size), value.names, value.device is not None, rows))

    def _lower_single(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind is complex:
            return _ext(Code.COMPLEX, struct.pack("<dd", value.real, value.imag))
        if kind is memoryview:
            return self._lower_single(value.tobytes(), depth)
        if kind is bytes or kind is bytearray:
            if self._leaves is not None and len(value) >= LEAF_BYTES_MIN:
                return (
                    self._leaf(0, value)
                    if kind is bytes
                    else self._leaf(Code.BYTEARRAY, np.frombuffer(value, np.uint8))
                )
            self._weigh(len(value))
            return value if kind is bytes else _ext(Code.BYTEARRAY, bytes(value))
        if isinstance(value, torch.Tensor) and not (self._allow_pickle and (value.is_nested or value.is_sparse)):
            check_dense(value)
            return self._array(Code.TENSOR, value, dtype_name(value.dtype))
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            array = np.asarray(value)
            described = self._lower(np.lib.format.dtype_to_descr(array.dtype), depth)
            return self._array(Code.ARRAY if kind is np.ndarray else Code.NUMPY_SCALAR, array, described)
        if not self._allow_pickle:
            raise SchemaError(
                f"values of type {kind.__qualname__} are not supported: convert it, or give allow_pickle=True to "
                "both the writer and the reader"
            )
        return self._pickle(value, depth)

    def _array(self, code: Code, value: Any, dtype: object) -> object:
        is_tensor = code == Code.TENSOR
        if self._leaves is not None and value.nbytes >= (1 if is_tensor and not value.is_cpu else LEAF_BYTES_MIN):
            return self._leaf(code, value, dtype)
        self._weigh(value.nbytes)
        head = _pack_lowered((dtype, tuple(value.shape)))
        body: Any = tensor_bytes(value).cpu().numpy() if is_tensor else value.tobytes()
        return _ext(code, b"".join((HEAD_LENGTH.pack(len(head)), head, body)))

    def _leaf(self, code: int, value: Any, dtype: object = None) -> _Boxed:
        assert self._leaves is not None
        self._leaves.append(leaf := Leaf(value))
        self._weight += leaf.nbytes
        self._weight_max += leaf.nbytes
        return _Boxed(Code.LEAF, (int(code), len(self._leaves) - 1, dtype, tuple(leaf.source.shape)))

    def _pickle(self, value: object, depth: int) -> Ext:
        """cloudpickle comes second: it would send the classes of `__main__` by value, as classes of their own."""
        leaves = len(self._leaves or ())
        seen = len(self._seen)
        try:
            try:
                return self._dump(pickle.Pickler, value, depth)
            except (pickle.PicklingError, AttributeError, TypeError):
                del (self._leaves or [])[leaves:]
                while len(self._seen) > seen:
                    self._seen.popitem()
                return self._dump(cloudpickle.Pickler, value, depth)
        except Exception as error:  # a __reduce__ may raise anything
            raise SchemaError(f"a {type(value).__qualname__} cannot be pickled: {error}") from error

    def _dump(self, kind: Any, value: object, depth: int) -> Ext:
        ids: dict[int, tuple[object, object]] = {}

        def persistent_id(item: Any) -> object:
            """The parts that are encoded as they would be outside a pickle: a serial, that, and a tensor's traits."""
            if type(item) not in _APART or not _goes_apart(item):
                return None
            if id(item) not in ids:
                traits = (str(item.device), item.requires_grad) if type(item) is torch.Tensor else None
                ids[id(item)] = (len(ids), self.encode(item, depth).decode("latin-1"), traits), item
            return ids[id(item)][0]

        file = io.BytesIO()
        _pickler_of(kind)(file, persistent_id).dump(value)
        self._weigh(file.tell())
        return _ext(Code.PICKLE, file.getvalue())


_APART = frozenset({torch.Tensor, np.ndarray, bytes, bytearray, list})


def _goes_apart(item: Any) -> bool:
    if type(item) is list:
        return len(item) >= _LONG_LIST and _NUMBERS.issuperset(map(type, item))
    if type(item) is np.ndarray:
        return item.nbytes >= LEAF_BYTES_MIN and not item.dtype.hasobject
    if type(item) is not torch.Tensor:
        return len(item) >= LEAF_BYTES_MIN
    with contextlib.suppress(SchemaError):
        check_dense(item)
        return bool(dtype_name(item.dtype)) and not vars(item)
    return False


@cache
def _pickler_of(base: type[pickle.Pickler]) -> Any:
    class Pickler(base):  # type: ignore[valid-type,misc]
        def __init__(self, file: io.BytesIO, persistent_id: object) -> None:
            super().__init__(file, protocol=5)
            self.persistent_id = persistent_id

    return Pickler
