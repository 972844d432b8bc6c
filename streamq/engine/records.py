"""What the catalog remembers of units and samples. There may be millions, so they are small and untracked by the GC."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from streamq.protocol import Tags
from streamq.units.place import Place

NOWHERE = -1


class Tail(msgspec.Struct, gc=False, eq=False):
    """The part of a unit that is in HBM, and the extent of the arena that has the rest."""

    pool: str
    offset: int
    nbytes: int
    head: int
    head_bytes: int
    readers: int = 0
    retired: bool = False


class Unit(msgspec.Struct, gc=False, eq=False):
    """The catalog owns `mask`, `live` and `dead`; the store owns the rest. Rows keep their numbers when it is cut."""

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

    @property
    def lost(self) -> bool:
        return self.offset == NOWHERE and self.disk is None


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

    def rows(self) -> Iterator[tuple[Unit, int]]:
        return zip(self.parts[::2], self.parts[1::2], strict=True)

    def ready_seq(self, need: int) -> int:
        """The position of the write that gave it the last of these fields."""
        seq = self.seq
        for index in range(0, len(self.grown), 2):
            if need & ~self.grown[index]:
                seq = self.grown[index + 1]
        return seq
