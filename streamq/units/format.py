"""A unit: many samples' fields, packed by column into one block.

    header   magic, version, columns, rows, layout length, unit length (little-endian)
    layout   MessagePack list of [name, kind, dtype], padded to 8 bytes
    table    int64[columns][rows + 1]: row r of a column is the bytes from table[c][r] to table[c][r + 1]
    regions  one per column, each 64-byte aligned

Every column is just rows of bytes, so a unit can be cut without decoding a value.
"""

from __future__ import annotations

import enum
import struct
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import msgspec

from streamq.errors import ProtocolError
from streamq.sizes import round_up

VERSION = 2  # version 1 lacks the kinds from INDEX on, and is read as it is
BLOB = ""  # the name of a blob's columns, which no field can have
ALIGN = 64
MAGIC = b"SQUN"
HEADER = struct.Struct("<4sHHIIQ")
ARRAYS = "arrays"  # the dtype of an OBJECT column whose rows are NumPy arrays of numbers, and so have lengths


class Kind(enum.IntEnum):
    NONE = 0  # every row is None, and empty
    SCALAR = 1  # 0-d tensors; an empty row is None
    RAGGED = 2  # tensors of rank 1 and up; 1-D unless a SHAPES column of the same name says otherwise
    OBJECT = 3  # one MessagePack value per row
    SHAPES = 4  # one MessagePack shape per row, or nil for None
    INDEX = 5  # one MessagePack list of leaves per row, or nothing. A RAGGED row with a leaf is that leaf
    LEAVES = 6  # the bytes of a row's leaves
    CARD_LEAVES = 7  # likewise, of those that were put from a card


TENSOR_KINDS = (Kind.SCALAR, Kind.RAGGED, Kind.LEAVES, Kind.CARD_LEAVES)  # a reader needs the others to find these


class Column(NamedTuple):
    name: str
    kind: Kind
    dtype: str = ""

    @property
    def has_lengths(self) -> bool:
        return self.kind == Kind.RAGGED or self.dtype == ARRAYS

    def describe(self) -> str:
        kinds = {Kind.SCALAR: f"0-d {self.dtype} tensors", Kind.RAGGED: f"{self.dtype} tensors of rank 1 and up"}
        return kinds.get(self.kind, "Python values")


class Layout:
    """A unit's columns, and where each field's values, shapes, index and leaves are among them."""

    def __init__(self, columns: Sequence[Column], encoded: bytes) -> None:
        self.columns = columns
        self.encoded = encoded
        self.values = {column.name: i for i, column in enumerate(columns) if column.kind < Kind.SHAPES}
        self.shapes = {column.name: i for i, column in enumerate(columns) if column.kind == Kind.SHAPES}
        self.apart = {(column.name, column.kind): i for i, column in enumerate(columns) if column.kind > Kind.SHAPES}


@lru_cache(maxsize=1024)
def layout_of(columns: tuple[Column, ...]) -> Layout:
    return Layout(columns, msgspec.msgpack.encode(columns))


@lru_cache(maxsize=1024)
def parse_layout(encoded: bytes) -> Layout:
    try:
        return Layout(msgspec.msgpack.decode(encoded, type=list[Column]), encoded)
    except (msgspec.DecodeError, ValueError) as error:
        raise ProtocolError(f"malformed unit layout: {error}") from None


def table_offset(layout_bytes: int) -> int:
    return round_up(HEADER.size + layout_bytes, 8)


def head_of(layout: bytes, columns: int, rows: int) -> struct.Struct:
    """Packs the header's fields, the layout and the table."""
    return struct.Struct(f"{HEADER.format}{table_offset(len(layout)) - HEADER.size}s{columns * (rows + 1)}q")


def table_at(memory: memoryview) -> int:
    """Where a unit's header says that its layout ends, and its table begins."""
    return table_offset(HEADER.unpack_from(memory)[4]) if len(memory) >= HEADER.size else 0


def table_end(memory: memoryview) -> int:
    """Of a unit that has a whole header."""
    _, _, columns, rows, layout_bytes, _ = HEADER.unpack_from(memory)
    return table_offset(layout_bytes) + 8 * int(columns * (rows + 1))


def checked_bounds(bounds: list[int], count: int, nbytes: int) -> list[int]:
    """Readers allocate and copy by these offsets, so they must ascend, and lie inside the unit."""
    if len(bounds) != count + 1 or bounds[0] < 0 or bounds[-1] > nbytes or bounds != sorted(bounds):
        raise ProtocolError("malformed unit: its table lacks a row, or points outside the unit")
    return bounds


class Blueprint:
    """Where everything will go in a unit, given the size of each row of each column."""

    def __init__(self, layout: Layout, rows: int, sizes: Iterable[Iterable[int]]) -> None:
        self.layout = layout
        self.rows = rows
        self.regions: list[tuple[int, int]] = []
        self._table: list[int] = []
        end = table_offset(len(layout.encoded)) + 8 * len(layout.columns) * (rows + 1)
        for column in sizes:
            start = -(-end // ALIGN) * ALIGN
            self._table += accumulate(column, initial=start)
            end = self._table[-1]
            self.regions.append((start, end))
        self.nbytes = round_up(end, ALIGN)

    def write_head(self, memory: memoryview) -> None:
        encoded = self.layout.encoded
        HEADER.pack_into(memory, 0, MAGIC, VERSION, len(self.regions), self.rows, len(encoded), self.nbytes)
        memory[HEADER.size : HEADER.size + len(encoded)] = encoded
        start = table_offset(len(encoded))
        memory[start : start + 8 * len(self._table)] = array("q", self._table).tobytes()


class UnitView:
    """A unit's head, read in place at a cost that does not grow with its rows."""

    __slots__ = ("layout", "memory", "nbytes", "rows", "stride", "table")

    def __init__(self, memory: memoryview, tail_bytes: int = 0) -> None:
        """The unit may go on for `tail_bytes` beyond `memory`, on a card."""
        if len(memory) < HEADER.size:
            raise ProtocolError("malformed unit: it is shorter than a header")
        magic, version, columns, rows, layout_bytes, nbytes = HEADER.unpack_from(memory)
        if magic != MAGIC:
            raise ProtocolError("malformed unit: it has no header")
        if not 1 <= version <= VERSION:
            raise ProtocolError(f"unit format version {version} is not one that this streamq reads, 1 to {VERSION}")
        start = table_offset(layout_bytes)
        end = start + 8 * columns * (rows + 1)
        if end > len(memory):
            raise ProtocolError("malformed unit: its table is cut short")
        self.memory = memory
        self.rows: int = rows
        self.stride: int = rows + 1
        self.nbytes: int = min(nbytes, len(memory) + tail_bytes)
        self.layout = parse_layout(bytes(memory[HEADER.size : HEADER.size + layout_bytes]))
        self.table = memory[start:end].cast("q")
        if len(self.layout.columns) != columns:
            raise ProtocolError("malformed unit: its header and its layout disagree")

    def bounds(self, column: int, row: int, count: int) -> list[int]:
        """The `count + 1` byte offsets that delimit `count` rows."""
        if row + count > self.rows:
            raise ProtocolError(f"malformed unit: it has {self.rows} rows, which is too few")
        first = column * self.stride + row
        return checked_bounds(self.table[first : first + count + 1].tolist(), count, self.nbytes)

    def cells(self, column: int, row: int, count: int) -> memoryview:
        first = column * self.stride + row
        return self.memory[self.table[first] : self.table[first + count]]
