"""What the catalog remembers of units and samples. There may be millions, so they are small and untracked by the GC."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec

from streamq.protocol.messages import Tags
from streamq.units.place import Place

NOWHERE = -1
HERE = 0  # the number of the catalog's own node


class Tail(msgspec.Struct, gc=False, eq=False):
    """The part of a unit that is in HBM, and the extent of the arena that has the rest."""

    pool: str
    offset: int
    nbytes: int
    head: int
    head_bytes: int
    readers: int = 0
    retired: bool = False


class Away(msgspec.Struct, gc=False, eq=False):
    """A unit's copies on other nodes, as the catalog knows them."""

    homes: dict[int, int]  # its number on each node
    place: Place | None = None  # of its durable copy, if that is in another node's data directory
    keeper: int | None = None  # that node, while it is joined
    awaited: bool = False  # it has no home, but its keeper may yet come back


class Unit(msgspec.Struct, gc=False, eq=False):
    """The store owns where it is, and the catalog what it holds. Rows keep their numbers when it is cut."""

    rows: int
    nbytes: int  # of the copy that a reader would get, and likewise `kept`
    offset: int  # in the arena
    mask: int = 0  # its fields, as bits of the stream's schema
    live: int = 0  # rows that a sample still refers to
    dead: bytearray | None = None  # marks the others, if there are any
    kept: list[int] | None = None  # the rows that are left, once it has been cut
    disk: Place | None = None
    tail: Tail | None = None  # while it has one, it is neither spilled nor cut
    pins: int = 0  # readers, for whom it stays where it is
    holds: int = 0  # snapshots, for which it may move but keeps all its rows
    was_read: bool = False
    shared: bool = False  # its one row serves many samples, and `live` counts those
    measured: tuple[str, ...] = ()  # its fields of tensors of rank 1 and up
    lengths: array[int] | None = None  # of their first dimension: all the rows of one field, then of the next
    number: int = 0  # by which other nodes ask this one for it
    away: Away | None = None

    @property
    def is_here(self) -> bool:
        return self.offset != NOWHERE or self.disk is not None

    @property
    def lost(self) -> bool:
        return not (self.is_here or (self.away is not None and (self.away.homes or self.away.awaited)))

    @property
    def stored(self) -> Place | None:
        """Of a durable unit: the copy that the journal names."""
        return (self.away and self.away.place) or self.disk


class Chunks(msgspec.Struct, gc=False, eq=False):
    """A field that was appended to. It counts as written once it is sealed."""

    form: str  # what every chunk must be
    sealed: bool
    bounds: list[int]  # where each chunk starts, and then where the last one ends
    rows: list[tuple[Unit, int]]
    versions: list[int | None]

    @property
    def length(self) -> int:
        return self.bounds[-1]

    def copy(self) -> Chunks:
        return Chunks(self.form, self.sealed, list(self.bounds), list(self.rows), list(self.versions))


class Sample(msgspec.Struct, gc=False, eq=False):
    """One life of a key."""

    key: str
    born: float
    seq: int  # the position of its first write among the stream's writes
    mask: int  # the fields that it has
    parts: tuple[Any, ...]  # unit, row, unit, row, ...: newest first, so the first with a field supplies it
    tags: Tags | None = None  # replaced, never changed, so plans can share it
    version: int | None = None
    grown: tuple[int, ...] = ()  # mask before, seq, ...: each later write that added a field
    done: int = 0  # tasks, as bits, that have acknowledged or dropped it
    leased: int = 0  # tasks that have it out on a lease
    gone: bool = False
    chunked: dict[str, Chunks] | None = None  # no field is both here and in `parts`
    failure: str | None = None

    def whole_rows(self) -> Iterator[tuple[Unit, int]]:
        return zip(self.parts[::2], self.parts[1::2], strict=True)

    def chunk_rows(self) -> dict[tuple[Unit, int], None]:
        return dict.fromkeys(row for chunks in (self.chunked or {}).values() for row in chunks.rows)

    def rows(self) -> Iterator[tuple[Unit, int]]:
        """Every row that it refers to, once."""
        return chain(self.whole_rows(), self.chunk_rows()) if self.chunked else self.whole_rows()

    def ready_seq(self, need: int) -> int:
        """The position of the write that gave it the last of these fields."""
        seq = self.seq
        for index in range(0, len(self.grown), 2):
            if need & ~self.grown[index]:
                seq = self.grown[index + 1]
        return seq


def total_length(samples: Sequence[Sample], name: str, bit: int) -> int:
    """Of a field that they have, along the first dimension. Only tensors and chunks have one."""
    total, last, start = 0, None, -1
    for sample in samples:  # neighbours are mostly in one unit, whose column is then looked up once
        if sample.chunked is not None and name in sample.chunked:
            total += sample.chunked[name].length
            continue
        parts, index = sample.parts, 0
        while not (unit := parts[index]).mask & bit:
            index += 2
        if unit is not last:
            last, start = unit, unit.measured.index(name) * unit.rows if name in unit.measured else -1
        if start >= 0:
            total += unit.lengths[start + parts[index + 1]]
    return total
