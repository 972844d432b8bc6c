"""The common small unit, each of whose columns is one block of bytes: a lone sample, or dense columns.

It is laid out as `Draft` would. What depends only on names and types is worked out once, and the rest at C speed.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, compress, repeat
from operator import add, attrgetter, ge, is_, itemgetter
from typing import Any

import torch

from streamq.errors import SchemaError
from streamq.sizes import round_up
from streamq.units.copying import address_at, move_all, plain_addresses
from streamq.units.dtypes import dtype_name
from streamq.units.format import ALIGN, MAGIC, VERSION, Column, Kind, head_of, layout_of
from streamq.units.leaves import CHANGED, LEAF_BYTES_MIN
from streamq.units.lowering import pack
from streamq.units.pack import Draft
from streamq.units.regions import apart_from
from streamq.units.values import ValueCodec

_PACKED_AS_IS = frozenset({bool, int, float, str})
_ROWS_MAX = 64  # beyond, the table is what costs, and `Draft` makes that at C speed
_dtype, _is_cpu, _nbytes, _shape = map(attrgetter, ("dtype", "is_cpu", "nbytes", "shape"))


class _Form:
    """For fields of these names and types. A draft's blocks are its tensors, its other values, and then its shapes."""

    def __init__(
        self,
        names: Sequence[str],
        types: Sequence[type],
        dtypes: Sequence[torch.dtype],
        ranks: Sequence[int],
        rows: int | None,
    ) -> None:
        self.rows, self.first = rows or 1, int(rows is not None)  # the first dimension that is a row's own
        self.others = [at for at, kind in enumerate(types) if kind is not torch.Tensor]
        self.ragged = [rank > self.first for rank in ranks]
        self.shaped = [at for at, rank in enumerate(ranks) if rank > self.first + 1]
        self.limits = [self.rows * apart_from(dtype) for dtype in dtypes]  # from which a tensor's rows are leaves
        self.length = itemgetter(self.first)
        columns, self.blocks, tensor = list[Column](), list[int](), 0  # for each column, its block
        for at, (name, kind) in enumerate(zip(names, types, strict=True)):
            if kind is not torch.Tensor:
                columns.append(Column(name, Kind.NONE if kind is type(None) else Kind.OBJECT))
                self.blocks.append(len(ranks) + self.others.index(at))
                continue
            columns.append(
                Column(name, Kind.RAGGED if self.ragged[tensor] else Kind.SCALAR, dtype_name(dtypes[tensor]))
            )
            self.blocks.append(tensor)
            if tensor in self.shaped:
                columns.append(Column(name, Kind.SHAPES))
                self.blocks.append(len(names) + self.shaped.index(tensor))
            tensor += 1
        self.columns = sorted(range(len(columns)), key=self.blocks.__getitem__)  # for each block, its column
        self.layout = layout_of(tuple(columns))
        self.head = head_of(self.layout.encoded, len(columns), self.rows)
        self.start = round_up(self.head.size, ALIGN)
        self.lengths = struct.Struct(f"{sum(self.ragged) * self.rows}q")


_form_of = lru_cache(maxsize=256)(_Form)
_Columns = tuple[Sequence[str], Sequence[Any], ValueCodec]


class BlockDraft(Draft):
    """See `draft_of`. It has no leaves, and nothing on a card."""

    card, start, leaves, lengths = None, 0, (), b""

    def __init__(
        self, form: _Form, tensors: list[torch.Tensor], sizes: list[int], cells: list[bytes], columns: _Columns
    ) -> None:
        self.layout, self._form, self._columns = form.layout, form, columns
        self._tensors, self._sizes, self._cells = tensors, sizes, cells
        self._widths = list(map([*sizes, *map(len, cells)].__getitem__, form.blocks))
        self._starts = list(accumulate([width + -width % ALIGN for width in self._widths], initial=form.start))
        self.nbytes = self.head_bytes = self._starts.pop()

    def write(self, memory: memoryview) -> None:
        form, starts, widths = self._form, self._starts, self._widths
        if (sources := plain_addresses(self._tensors, self._sizes)) is None:
            self._write_in_full(memory)
            return
        if (rows := form.rows) == 1:
            table = starts * 2
            table[::2], table[1::2] = starts, map(add, starts, widths)
        else:
            table = []
            for start, width in zip(starts, widths, strict=True):
                table += range(start, start + width + 1, width // rows) if width else [start] * (rows + 1)
        base, encoded = address_at(memory, 0, self.nbytes), form.layout.encoded
        form.head.pack_into(memory, 0, MAGIC, VERSION, len(starts), rows, len(encoded), self.nbytes, encoded, *table)
        places = list(map(starts.__getitem__, form.columns))
        move_all(map(base.__add__, places), sources, self._sizes)
        for cell, start in zip(self._cells, places[len(sources) :], strict=True):
            memory[start : start + len(cell)] = cell

    def _write_in_full(self, memory: memoryview) -> None:
        """A tensor is strided, or has no memory."""
        names, values, codec = self._columns
        columns = values if self._form.first else [[value] for value in values]
        draft = Draft(self._form.rows, zip(names, columns, strict=True), codec)
        if draft.leaves or draft.layout.encoded != self.layout.encoded or draft.nbytes != self.nbytes:
            raise SchemaError(CHANGED)
        draft.write(memory)


def draft_of(names: tuple[str, ...], values: Sequence[Any], rows: int | None, codec: ValueCodec) -> Draft | None:
    """For one sample's values, or with `rows` for columns. None leaves them to `Draft`, as it does all errors."""
    types = tuple(map(type, values))
    tensors = list(compress(values, map(is_, types, repeat(torch.Tensor))))
    if rows is not None and (rows > _ROWS_MAX or len(tensors) < len(values)):
        return None
    try:
        shapes, sizes = list(map(_shape, tensors)), list(map(_nbytes, tensors))
        form = _form_of(names, types, tuple(map(_dtype, tensors)), tuple(map(len, shapes)), rows)
        if any(map(ge, sizes, form.limits)) or not all(map(_is_cpu, tensors)):
            return None
        cells = []
        for at in form.others:
            value, kind = values[at], types[at]
            if kind in _PACKED_AS_IS or (kind is bytes and len(value) < LEAF_BYTES_MIN):
                cells.append(pack(value))
            elif value is None or (cell := codec.without_leaves(value)):
                cells.append(b"" if value is None else cell)
            else:
                return None
    except (SchemaError, OverflowError, RuntimeError, UnicodeEncodeError):
        return None
    for at in form.shaped:
        cells.append(pack(tuple(shapes[at][form.first :])) * form.rows)
    draft = BlockDraft(form, tensors, sizes, cells, (names, values, codec))
    lengths = map(form.length, compress(shapes, form.ragged))
    draft.lengths = form.lengths.pack(*(lengths if form.rows == 1 else [n for n in lengths for _ in range(form.rows)]))
    return draft
