"""The common small unit, each of whose columns is one block of bytes: a lone sample, or dense columns.

It is laid out as `Draft` would, in one pass, and what depends only on names and types is worked out once.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import torch

from streamq.errors import SchemaError
from streamq.units.copying import UNLOCKED_BYTES_MIN, address_at, move_locked, plain_address
from streamq.units.dtypes import dtype_name
from streamq.units.format import ALIGN, HEADER, MAGIC, VERSION, Column, Kind, layout_of, table_offset
from streamq.units.leaves import BLOB_BYTES_MIN, LEAF_BYTES_MIN, NARROW_BYTES_MIN, WIDE
from streamq.units.lowering import pack
from streamq.units.pack import Draft
from streamq.units.values import ValueCodec

_NUMBERS = frozenset({bool, int, float})
_ROWS_MAX = 64  # beyond, the table is what costs, and `Draft` makes that at C speed
_Type = tuple[torch.dtype, int] | Kind  # of a tensor's rows, with their rank


class _Form:
    """The layout for fields of these names and types, and how to write a head for it."""

    def __init__(self, names: Sequence[str], types: Sequence[_Type], rows: int) -> None:
        columns = []
        for name, kind in zip(names, types, strict=True):
            if isinstance(kind, Kind):
                columns.append(Column(name, kind))
            else:
                columns.append(Column(name, Kind.RAGGED if kind[1] else Kind.SCALAR, dtype_name(kind[0])))
                columns += [Column(name, Kind.SHAPES)] * (kind[1] > 1)
        self.layout = layout_of(tuple(columns))
        room = table_offset(len(self.layout.encoded)) - HEADER.size
        self.head = struct.Struct(f"{HEADER.format}{room}s{len(columns) * (rows + 1)}q")


_form_of = lru_cache(maxsize=256)(_Form)


class BlockDraft(Draft):
    """See `draft_of`. It has no leaves, and nothing on a card."""

    card, start = None, 0

    def __init__(
        self, form: _Form, rows: int, blocks: list[Any], sizes: list[int], lengths: list[int], columns: _Columns
    ) -> None:
        self.layout, self.leaves = form.layout, []
        self._form, self._rows, self._blocks, self._lengths, self._columns = form, rows, blocks, lengths, columns
        self._table = table = list[int]()
        end = form.head.size
        for size in sizes:
            start = end + -end % ALIGN
            end = start + size
            table += (start, end) if rows == 1 else range(start, end + 1, size // rows) if size else [end] * (rows + 1)
        self.nbytes = self.head_bytes = end + -end % ALIGN

    @property
    def lengths(self) -> bytes:
        lengths = self._lengths
        return array("q", lengths if self._rows == 1 else chain(*[[n] * self._rows for n in lengths])).tobytes()

    def write(self, memory: memoryview) -> None:
        base, table, rows, encoded = address_at(memory, 0, self.nbytes), self._table, self._rows, self.layout.encoded
        head = MAGIC, VERSION, len(self._blocks), rows, len(encoded), self.nbytes, encoded
        self._form.head.pack_into(memory, 0, *head, *table)
        for block, start, end in zip(self._blocks, table[:: rows + 1], table[rows :: rows + 1], strict=True):
            if type(block) is bytes:
                memory[start:end] = block
            elif source := plain_address(block, end - start):
                move_locked(base + start, source, end - start)
            elif start < end:
                self._write_in_full(memory)
                return

    def _write_in_full(self, memory: memoryview) -> None:
        """A tensor is strided, or has no memory."""
        names, values, single, codec = self._columns
        draft = Draft(self._rows, zip(names, [[value] for value in values] if single else values, strict=True), codec)
        if draft.leaves or draft.layout.encoded != self.layout.encoded or draft.nbytes != self.nbytes:
            raise SchemaError("a value was changed while it was being put")
        draft.write(memory)


_Columns = tuple[Sequence[str], Iterable[Any], bool, ValueCodec]


def draft_of(names: tuple[str, ...], values: Sequence[Any], rows: int | None, codec: ValueCodec) -> Draft | None:
    """For one sample's values, or with `rows` for columns. None leaves them to `Draft`, as it does all errors."""
    types: list[_Type] = []
    blocks: list[Any] = []
    sizes: list[int] = []
    lengths: list[int] = []
    count, first = rows or 1, int(rows is not None)
    try:
        for value in values:
            if (kind := type(value)) is torch.Tensor:
                nbytes, dtype, shape = value.nbytes, value.dtype, value.shape
                if not value.is_cpu or (nbytes >= NARROW_BYTES_MIN and _is_large(nbytes, count, dtype)):
                    return None
                types.append((dtype, rank := len(shape) - first))
                blocks.append(value)
                sizes.append(nbytes)
                if rank:
                    lengths.append(shape[first])
                if rank < 2:
                    continue
                cell = pack(tuple(shape[first:])) * count
            elif first:
                return None
            elif kind in _NUMBERS or kind is str or (kind is bytes and len(value) < LEAF_BYTES_MIN):
                types.append(Kind.OBJECT)
                cell = pack(value)
            elif value is None:
                types.append(Kind.NONE)
                cell = b""
            elif isinstance(value, torch.Tensor) or not (cell := codec.without_leaves(value)):
                return None
            else:
                types.append(Kind.OBJECT)
            blocks.append(cell)
            sizes.append(len(cell))
        if count > _ROWS_MAX:
            return None
        form = _form_of(names, tuple(types), count)
    except (SchemaError, OverflowError, RuntimeError, UnicodeEncodeError):
        return None
    return BlockDraft(form, count, blocks, sizes, lengths, (names, values, not first, codec))


def _is_large(nbytes: int, rows: int, dtype: torch.dtype) -> bool:
    """Whether its rows are leaves, or its copy is one to make without the GIL."""
    return nbytes >= min(UNLOCKED_BYTES_MIN, rows * (NARROW_BYTES_MIN if dtype in WIDE else BLOB_BYTES_MIN))
