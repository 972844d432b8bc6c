"""Leaves: large tensors, arrays and bytes, which are stored apart from the row that holds them.

A row's index lists its leaves. A leaf's bytes are in the unit's column of leaves, or, if it is large enough to be
worth sharing, in a blob: a unit of its own that is known by its digest. Integers are stored in the narrowest type
that holds them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch

from streamq.errors import SchemaError
from streamq.sizes import KiB, MiB
from streamq.units.copying import Job, OneThread, any_freed, is_freed, plain_address
from streamq.units.dtypes import dtype_name

LEAF_BYTES_MIN = 16 * KiB  # inside a value. Smaller ones cost less to encode with it
NARROW_BYTES_MIN = 64 * KiB
BLOB_BYTES_MIN = 512 * KiB
BYTES = "bytes"  # the dtype of a leaf that is a `bytes` object
NARROWING_MAX = 8  # times
LEAF_ALIGN = 16
PIECE_BYTES = 2 * MiB  # for one thread at a time. Digests depend on it
CHANGED = "a value was changed while it was being put: leave it alone until the put returns"

WIDE_NAMES = ("int16", "int32", "int64", "uint16", "uint32", "uint64")
WIDTHS = {name: np.dtype(name).itemsize for name in (*WIDE_NAMES, "uint8", "int8")}
WIDE = frozenset(getattr(torch, name) for name in WIDE_NAMES if hasattr(torch, name))


class Entry(msgspec.Struct, array_like=True, gc=False):
    """One leaf in an index. A blob has the `digest` and the `offset`; whoever refers to it has only the first."""

    dtype: str
    nbytes: int
    digest: bytes = b""
    offset: int = -1  # in the row's leaves
    narrow: str = ""  # the type that it is stored in
    from_card: bool = False


def check_dense(tensor: torch.Tensor) -> None:
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    composite = wrapper and (tensor.is_cpu or hasattr(tensor, "__tensor_flatten__"))  # as a DTensor is
    if tensor.is_nested or tensor.layout != torch.strided or tensor.is_meta or composite:
        raise SchemaError("only dense tensors are supported, not sparse, nested, meta or distributed ones")
    if not wrapper and is_freed(tensor):
        raise SchemaError("its tensor's storage has been freed, as a sharded model's is between uses: gather it first")


def check_readable(tensors: Sequence[torch.Tensor]) -> None:
    """Refuses freed ones, at C speed. Call it just before they are read, since a put may have waited for long."""
    if any_freed(tensors, list(map(torch.Tensor.data_ptr, tensors))):
        for tensor in tensors:
            check_dense(tensor)


def tensor_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's elements in row-major order, as 1-D uint8. A view where that is possible."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def stored_bytes(nbytes: int, dtype: str, narrow: str) -> int:
    return nbytes // WIDTHS[dtype] * WIDTHS[narrow] if narrow else nbytes


def casts(target: memoryview, target_dtype: str, source: memoryview, source_dtype: str) -> list[Job]:
    to, items = np.frombuffer(target, target_dtype), np.frombuffer(source, source_dtype)
    step = PIECE_BYTES // max(to.itemsize, items.itemsize)
    return [partial(np.copyto, to[at : at + step], items[at : at + step], "unsafe") for at in range(0, len(to), step)]


class Leaf:
    """It refers to the caller's memory. A `Study` finds the rest."""

    __slots__ = ("address", "card", "digest", "dtype", "glimpse", "is_guessed", "narrow", "nbytes", "source")

    def __init__(self, source: torch.Tensor | np.ndarray | bytes) -> None:
        self.source: Any = np.frombuffer(source, np.uint8) if isinstance(source, bytes) else source
        self.nbytes: int = self.source.nbytes
        self.card: torch.device | None = None
        if isinstance(source, torch.Tensor):
            self.dtype = dtype_name(source.dtype)
            self.card = None if source.is_cpu else source.device
        elif isinstance(source, bytes):
            self.dtype = BYTES
        else:
            self.dtype = source.dtype.name if source.dtype.kind in "iu" and source.dtype.isnative else "uint8"
        self.address, self.digest, self.narrow, self.is_guessed = 0, b"", "", False
        self.glimpse: int | None = None  # if it is to be a blob. Equal values have equal ones

    @property
    def is_scattered(self) -> bool:
        """Whether it must be copied before it can be read. An expanded tensor may then take any amount of memory."""
        source = self.source
        if isinstance(source, torch.Tensor):
            return not source.is_contiguous() or source.is_conj() or source.is_neg()
        return not source.flags.c_contiguous

    @property
    def stored_bytes(self) -> int:
        return stored_bytes(self.nbytes, self.dtype, self.narrow)

    def locate(self) -> None:
        """By address, since a tensor that has been seen as an array can never be resized again."""
        if isinstance(self.source, np.ndarray):
            self.source = np.ascontiguousarray(self.source)
            self.address = self.source.ctypes.data
        elif address := plain_address(self.source, self.nbytes):
            self.address = address
        elif self.source.nbytes != self.nbytes:
            raise SchemaError(CHANGED)
        else:
            check_dense(self.source)
            with OneThread():
                self.source = tensor_bytes(self.source)
            self.address = self.source.data_ptr()

    def relocate(self) -> None:
        """Holding a tensor does not keep its memory: `share_memory_`, `set_` and `resize_` move or free it."""
        source = self.source
        if isinstance(source, torch.Tensor) and (source.data_ptr() != self.address or source.nbytes != self.nbytes):
            self.locate()
