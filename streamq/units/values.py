"""Python values, as the cells of a unit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import length_hint
from typing import Any, cast

import numpy as np

from streamq.units.leaves import LEAF_BYTES_MIN, Leaf, check_dense, tensor_bytes
from streamq.units.lowering import DEPTH_MAX, PLAIN, Lowering, is_utf8, pack, pack_flat
from streamq.units.raising import Landed, Raising

__all__ = ["DEPTH_MAX", "NIL", "PLAIN", "Encoded", "ValueCodec", "check_dense", "is_utf8", "tensor_bytes"]
NIL = b"\xc0"
NUMERIC = "?bBhHiIlLqQefdFD"  # the codes of the NumPy dtypes that torch has too


class Encoded:
    """A value's cell and its leaves. Later changes to its containers do not matter, but its leaves are not copies."""

    __slots__ = ("data", "leaves", "length")

    def __init__(self, data: bytes, leaves: Sequence[Leaf] = (), length: int | None = None) -> None:
        self.data = data
        self.leaves = leaves
        self.length = length  # if it is a NumPy array of numbers that has a first dimension


class ValueCodec:
    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle

    def encode(self, value: object) -> bytes:
        """With everything inside the cell."""
        return pack_flat(value) or Lowering(self._allow_pickle, None).encode(value)

    def split(self, value: object) -> Encoded:
        if type(value) is Encoded:
            return value
        if flat := pack_flat(value):
            return Encoded(flat)
        leaves: list[Leaf] = []
        length = len(value) if type(value) is np.ndarray and value.ndim and value.dtype.char in NUMERIC else None
        return Encoded(Lowering(self._allow_pickle, leaves).encode(value), leaves, length)

    def without_leaves(self, value: object) -> bytes:
        """Its cell, if that is known with no walk that `split` would have to repeat. Otherwise nothing."""
        if type(value) is Encoded:
            return b"" if value.leaves or value.length is not None else value.data
        return pack_flat(value) or b""

    def encode_plain(self, values: Sequence[object], types: set[type]) -> list[bytes] | None:
        """The cells of values of these types, if they are all plain, or all flat, and none is a leaf."""
        if types <= {dict, list}:
            cells = list(takewhile(bool, map(pack_flat, values)))
            return cast(list[bytes], cells) if len(cells) == len(values) else None
        if not types <= PLAIN or (bytes in types and max(map(length_hint, values)) >= LEAF_BYTES_MIN):
            return None
        try:
            return list(map(pack, values))
        except (OverflowError, UnicodeEncodeError):
            return None

    def decode(self, cell: bytes | memoryview, leaves: Mapping[int, Landed] | None = None) -> Any:
        return Raising(self._allow_pickle, leaves).decode(cell)

    def decode_rows(self, cells: Sequence[bytes], rows: int) -> list[Any]:
        """Decode `rows` values without leaves that lie end to end in `cells`, in one call."""
        decoded: list[Any] = self.decode(b"".join((b"\xdd", rows.to_bytes(4, "big"), *cells)))
        return decoded
