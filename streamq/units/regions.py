"""Measures columns of values, and sorts them into the kinds of column that a unit has."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import torch

from streamq.errors import SchemaError
from streamq.units.copying import OneThread
from streamq.units.dtypes import dtype_name
from streamq.units.format import ARRAYS, Column, Kind
from streamq.units.leaves import BLOB_BYTES_MIN, NARROW_BYTES_MIN, WIDE, Entry, Leaf, check_readable
from streamq.units.values import NIL, ValueCodec, check_dense

_dtype, _ndim, _nbytes, _is_cpu = map(attrgetter, ("dtype", "ndim", "nbytes", "is_cpu"))
_pack = msgspec.msgpack.Encoder().encode
_ONLY_TENSORS = {torch.Tensor}
_ONLY_NONE = {type(None)}


class Blank(NamedTuple):
    """A column that its producer will write in place. The first dimension is the samples."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Region(NamedTuple):
    """One column of a unit. Its bytes are `data`, or the elements of `tensors` as `joins` takes them, or `leaves`."""

    column: Column
    sizes: Sequence[int]
    data: bytes = b""
    tensors: Sequence[torch.Tensor] = ()
    card: torch.device | None = None  # if they are on one, they are not touched here, and may have any rank
    lengths: Sequence[int] = ()  # of the rows' first dimension, if they have one
    apart: Sequence[Sequence[Leaf]] = ()  # each row's leaves, which other columns will hold
    leaves: Sequence[tuple[int, Leaf]] = ()  # each with its offset in the region
    entries: Sequence[list[Entry]] = ()  # of an index, which is encoded last, once its blobs have their digests


def encoded(name: str, kind: Kind, cells: list[bytes]) -> Region:
    return Region(Column(name, kind), list(map(len, cells)), b"".join(cells))


def apart_from(dtype: torch.dtype) -> int:
    """The size from which a host tensor is a leaf, so that it can be narrowed or shared."""
    return NARROW_BYTES_MIN if dtype in WIDE else BLOB_BYTES_MIN


def _card_of(tensors: Sequence[torch.Tensor]) -> torch.device | None:
    if all(map(_is_cpu, tensors)):
        return None
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        raise SchemaError(f"its rows are on {sorted(map(str, devices))}: put them from one device, or one by one")
    check_dense(tensors[0])
    return devices.pop()


def _tensor_regions(name: str, rows: Sequence[Any], tensors: Sequence[torch.Tensor]) -> list[Region]:
    """`tensors` are the rows that are not None. The checks go column-wise, at C speed: this is the hot path."""
    dtypes, ranks = set(map(_dtype, tensors)), set(map(_ndim, tensors))
    if len(dtypes) > 1:
        raise SchemaError(f"its rows mix the dtypes {sorted(map(str, dtypes))}, and nothing is cast")
    if 0 in ranks and len(ranks) > 1:
        raise SchemaError("its rows mix 0-d tensors with tensors of higher rank")
    card = _card_of(tensors)
    if card is not None or max(ranks) > 1:  # the others are not read before `Draft.write`, which checks them
        check_readable(tensors)
    column = Column(name, Kind.SCALAR if 0 in ranks else Kind.RAGGED, dtype_name(dtypes.pop()))
    whole = len(tensors) == len(rows)
    sizes = list(map(_nbytes, rows)) if whole else [0 if row is None else row.nbytes for row in rows]
    if 0 in ranks:
        return [Region(column, sizes, tensors=tensors, card=card)]
    dtype, apart = tensors[0].dtype, list[Sequence[Leaf]]()
    plain = whole and ranks == {1}
    lengths = [size // dtype.itemsize for size in sizes] if plain else [0 if r is None else r.shape[0] for r in rows]
    if max(sizes) >= NARROW_BYTES_MIN and card is None and max(sizes) >= (least := apart_from(dtype)):
        for tensor in tensors:
            check_dense(tensor)
        apart = [(Leaf(row),) if size >= least else () for row, size in zip(rows, sizes, strict=True)]
        tensors = [tensor for tensor in tensors if tensor.nbytes < least]
        sizes = [size if size < least else 0 for size in sizes]
    if plain:
        return [Region(column, sizes, b"", tensors, card, lengths, apart)]
    shapes = [_pack(None if row is None else tuple(row.shape)) for row in rows]
    with OneThread():
        flat = tensors if card else [tensor.reshape(-1) for tensor in tensors]
    return [Region(column, sizes, b"", flat, card, lengths, apart), encoded(name, Kind.SHAPES, shapes)]


def _object_region(name: str, rows: Sequence[Any], codec: ValueCodec) -> Region:
    values = list(map(codec.split, rows))
    region, apart = encoded(name, Kind.OBJECT, [value.data for value in values]), [value.leaves for value in values]
    if all(value.length is not None or value.data == NIL for value in values):
        region = region._replace(column=Column(name, Kind.OBJECT, ARRAYS), lengths=[v.length or 0 for v in values])
    return region._replace(apart=apart) if any(apart) else region


def _dense_regions(name: str, shape: Sequence[int], dtype: torch.dtype, flat: Sequence[torch.Tensor]) -> list[Region]:
    rows, *row_shape = shape
    column = Column(name, Kind.RAGGED if row_shape else Kind.SCALAR, dtype_name(dtype))
    sizes = [math.prod(row_shape) * dtype.itemsize] * rows
    regions = [Region(column, sizes, b"", flat, _card_of(flat), row_shape[:1] * rows)]
    if len(row_shape) > 1:
        regions.append(encoded(name, Kind.SHAPES, [_pack(row_shape)] * rows))
    return regions


def _regions(name: str, rows: Any, codec: ValueCodec) -> list[Region]:
    if isinstance(rows, Blank):
        return _dense_regions(name, rows.shape, rows.dtype, ())
    if isinstance(rows, torch.Tensor):
        check_dense(rows)
        if not rows.is_cpu or rows.nbytes < len(rows) * apart_from(rows.dtype):
            return _dense_regions(name, rows.shape, rows.dtype, [rows])
        rows = rows.detach().unbind()
    types = set(map(type, rows))
    if types == _ONLY_TENSORS:
        return _tensor_regions(name, rows, rows)
    if types == _ONLY_NONE:
        return [Region(Column(name, Kind.NONE), [0] * len(rows))]
    if (cells := codec.encode_plain(rows, types)) is not None:
        return [encoded(name, Kind.OBJECT, cells)]
    tensors = [row for row in rows if isinstance(row, torch.Tensor)]
    if not tensors:
        return [_object_region(name, rows, codec)]
    if len(tensors) != sum(row is not None for row in rows):
        raise SchemaError("its rows mix tensors with other values")
    for tensor in tensors:
        check_dense(tensor)
    return _tensor_regions(name, rows, tensors)


def refusal(name: str, error: Exception) -> SchemaError:
    if isinstance(error, SchemaError):
        return SchemaError(f"field {name!r}: {error}")
    return SchemaError(f"field {name!r}: only dense tensors and plain values are supported ({error!s:.100})")


def regions_of(columns: Iterable[tuple[str, Any]], codec: ValueCodec) -> list[Region]:
    regions = []
    for name, values in columns:
        try:
            regions += _regions(name, values, codec)
        except (SchemaError, RuntimeError, TypeError, ValueError) as error:
            raise refusal(name, error) from error
    return regions
