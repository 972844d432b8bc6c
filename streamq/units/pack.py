"""Turns columns of values into a unit: first measured, then written into memory that was found for it."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import torch

from streamq.errors import SchemaError
from streamq.units.copying import Join, JoinError, OneThread, address_at, copy_all, plain_address
from streamq.units.dtypes import dtype_name, dtype_named
from streamq.units.format import Blueprint, Column, Kind, layout_of
from streamq.units.values import PLAIN, ValueCodec, check_dense

_dtype, _ndim, _nbytes, _is_cpu = map(attrgetter, ("dtype", "ndim", "nbytes", "is_cpu"))
_pack = msgspec.msgpack.Encoder().encode
_ONLY_TENSORS = {torch.Tensor}
_ONLY_NONE = {type(None)}


class Blank(NamedTuple):
    """A column that its producer will write in place. The first dimension is the samples."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Region(NamedTuple):
    """One column of a unit. Its bytes are `data`, or else the elements of `tensors`, as a `Join` takes them."""

    column: Column
    sizes: Sequence[int]
    data: bytes = b""
    tensors: Sequence[torch.Tensor] = ()
    card: torch.device | None = None  # if they are on one, they are not touched here, and may have any rank
    lengths: Sequence[int] = ()  # of the rows' first dimension, if they have one


def _encoded(name: str, kind: Kind, cells: list[bytes]) -> Region:
    return Region(Column(name, kind), list(map(len, cells)), b"".join(cells))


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
    if not all(map(torch.Tensor.data_ptr, tensors)):
        for tensor in tensors:
            check_dense(tensor)
    column = Column(name, Kind.SCALAR if 0 in ranks else Kind.RAGGED, dtype_name(dtypes.pop()))
    whole = len(tensors) == len(rows)
    sizes = list(map(_nbytes, rows)) if whole else [0 if row is None else row.nbytes for row in rows]
    if 0 in ranks:
        return [Region(column, sizes, tensors=tensors, card=card)]
    if whole and ranks == {1}:
        itemsize = tensors[0].dtype.itemsize
        return [Region(column, sizes, b"", tensors, card, [size // itemsize for size in sizes])]
    lengths = [0 if row is None else row.shape[0] for row in rows]
    shapes = [_pack(None if row is None else tuple(row.shape)) for row in rows]
    with OneThread():
        flat = tensors if card else [tensor.reshape(-1) for tensor in tensors]
    return [Region(column, sizes, b"", flat, card, lengths), _encoded(name, Kind.SHAPES, shapes)]


def _dense_regions(name: str, shape: Sequence[int], dtype: torch.dtype, flat: Sequence[torch.Tensor]) -> list[Region]:
    rows, *row_shape = shape
    column = Column(name, Kind.RAGGED if row_shape else Kind.SCALAR, dtype_name(dtype))
    sizes = [math.prod(row_shape) * dtype.itemsize] * rows
    regions = [Region(column, sizes, b"", flat, _card_of(flat), row_shape[:1] * rows)]
    if len(row_shape) > 1:
        regions.append(_encoded(name, Kind.SHAPES, [_pack(row_shape)] * rows))
    return regions


def _regions(name: str, rows: Any, codec: ValueCodec) -> list[Region]:
    if isinstance(rows, Blank):
        return _dense_regions(name, rows.shape, rows.dtype, ())
    if isinstance(rows, torch.Tensor):
        check_dense(rows)
        return _dense_regions(name, rows.shape, rows.dtype, [rows])
    types = set(map(type, rows))
    if types == _ONLY_TENSORS:
        return _tensor_regions(name, rows, rows)
    if types == _ONLY_NONE:
        return [Region(Column(name, Kind.NONE), [0] * len(rows))]
    if types <= PLAIN:
        return [_encoded(name, Kind.OBJECT, codec.encode_plain(rows))]
    tensors = [row for row in rows if isinstance(row, torch.Tensor)]
    if not tensors:
        return [_encoded(name, Kind.OBJECT, list(map(codec.encode, rows)))]
    if len(tensors) != sum(row is not None for row in rows):
        raise SchemaError("its rows mix tensors with other values")
    for tensor in tensors:
        check_dense(tensor)
    return _tensor_regions(name, rows, tensors)


def _refusal(name: str, error: Exception) -> SchemaError:
    if isinstance(error, SchemaError):
        return SchemaError(f"field {name!r}: {error}")
    return SchemaError(f"field {name!r}: only dense tensors and plain values are supported ({error!s:.100})")


class Draft:
    """A measured unit. It refers to the caller's tensors, and reads them in `write`."""

    def __init__(self, rows: int, columns: Iterable[tuple[str, Any]], codec: ValueCodec) -> None:
        self.regions: list[Region] = []
        for name, values in columns:
            try:
                self.regions += _regions(name, values, codec)
            except (SchemaError, RuntimeError, TypeError, ValueError) as error:
                raise _refusal(name, error) from error
        self.card: torch.device | None = None
        self._host_columns = len(self.regions)
        if cards := {region.card for region in self.regions if region.card is not None and any(region.sizes)}:
            if len(cards) > 1:
                raise SchemaError(f"its fields are on {sorted(map(str, cards))}: put each card's fields separately")
            self.card = cards.pop()
            self.regions.sort(key=lambda region: region.card == self.card)
            self._host_columns = sum(region.card != self.card for region in self.regions)
        self.layout = layout_of(tuple([region.column for region in self.regions]))
        self.blueprint = Blueprint(self.layout, rows, [region.sizes for region in self.regions])
        self.nbytes = self.blueprint.nbytes
        self.head_bytes = self.nbytes if self.card is None else self.blueprint.regions[self._host_columns][0]

    @property
    def lengths(self) -> bytes:
        return array("q", [length for region in self.regions for length in region.lengths]).tobytes()

    def tail(self) -> list[tuple[int, int, Sequence[torch.Tensor]]]:
        """The columns that are on the card, which come last, each with its range counted from `head_bytes`."""
        columns = list(zip(self.blueprint.regions, self.regions, strict=True))[self._host_columns :]
        return [(start - self.head_bytes, end - self.head_bytes, region.tensors) for (start, end), region in columns]

    def write(self, memory: memoryview) -> None:
        """Write everything but the tail."""
        self.blueprint.write_head(memory)
        moves, joins, base = [], [], address_at(memory, 0, self.head_bytes)
        for (column, _, data, tensors, card, _), (start, end) in zip(self.regions, self.blueprint.regions, strict=True):
            if data:
                memory[start:end] = data
            elif tensors and end > start and card is None:
                if len(tensors) == 1 and (source := plain_address(tensors[0], end - start)):
                    moves.append((base + start, source, end - start))
                    continue
                out = torch.frombuffer(memory[start:end], dtype=dtype_named(column.dtype))
                joins.append(Join(tensors, out, column.name))
        try:
            copy_all(moves, joins)
        except JoinError as error:
            raise _refusal(error.name, error) from error
