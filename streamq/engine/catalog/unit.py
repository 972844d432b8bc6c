"""A unit as the catalog knows it: what it holds, and which nodes have it. Each node keeps track of its own copy."""

from __future__ import annotations

from array import array

import msgspec

from streamq.units.place import Place


class Unit(msgspec.Struct, gc=False, eq=False):
    """There may be millions, so it is small and untracked by the GC. Only the catalog changes it."""

    id: int  # given by the node that first took it in, and the same on every node that has it later
    rows: int
    nbytes: int  # as it was put: a copy may have had dead rows cut out
    nodes: tuple[int, ...] = ()  # that have a copy
    place: Place | None = None  # of its durable copy, in some node's data directory
    mask: int = 0  # its fields, as bits of the stream's schema
    live: int = 0  # rows that a sample still refers to
    dead: bytearray | None = None  # marks the others, if there are any
    shared: bool = False  # its one row serves many samples, and `live` counts those
    measured: tuple[str, ...] = ()  # its fields of tensors of rank 1 and up
    lengths: array[int] | None = None  # of their first dimension: all the rows of one field, then of the next
    digest: bytes = b""  # if it is a blob. It is then `shared`, and has no fields
    blank: dict[str, bytearray] | None = None  # by field: marks the rows whose value of it no sample has any more
    put_bytes: int = 0  # of the values that its samples read from it, as they were put
