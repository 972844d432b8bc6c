"""What the catalog remembers of samples. There may be millions, so they are small and untracked by the GC."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec

from streamq.engine.catalog.samples.authors import Author
from streamq.engine.catalog.unit import Unit
from streamq.protocol.messages import Tags


class Chunks(msgspec.Struct, gc=False, eq=False):
    """A field that was appended to. It counts as written once it is sealed."""

    form: str  # what every chunk must be
    sealed: bool
    bounds: list[int]  # where each row starts, and then where the last one ends
    rows: list[tuple[Unit, int]]  # each has one chunk, or several that were merged
    versions: list[int | None]  # of each of `runs`
    author: Author | None = None  # of the last chunk
    readers: frozenset[int] = frozenset()  # the peers that have read it since
    ousted: frozenset[tuple[str, int | None]] = frozenset()  # names of authors
    restarted: bool = False  # so other attempts may have had other chunks at these offsets
    since: int = 0  # the fields that its author has begun since it began, which may follow from it
    runs: array[int] = msgspec.field(default_factory=lambda: array("q"))  # as in `Chunked`
    streak: tuple[int, int, int] | None = None  # that it ends with: the writer's number, its chunks, and its start
    base: int = 0  # the length of its prefix: what it was forked with, or had whole. No attempt owns that

    @property
    def length(self) -> int:
        return self.bounds[-1]

    def copy(self) -> Chunks:
        lists = {name: getattr(self, name)[:] for name in ("bounds", "rows", "versions", "runs")}
        return msgspec.structs.replace(self, **lists)

    def fork(self) -> Chunks:
        lists = self.bounds[:], self.rows[:], self.versions[:]
        return Chunks(self.form, self.sealed, *lists, runs=self.runs[:], base=self.length)

    def prefix(self) -> Chunks:
        """What a restart leaves."""
        rows, runs = bisect_left(self.bounds, self.base), self.run_at(self.base - 1) + 1 if self.base else 0
        lists = self.bounds[: rows + 1], self.rows[:rows], self.versions[:runs]
        prefix = Chunks(self.form, False, *lists, runs=self.runs[: 2 * runs], base=self.base)
        if runs:
            prefix.runs[-2] = self.base
        return prefix

    def add(self, row: tuple[Unit, int], length: int, version: int | None) -> None:
        self.bounds.append(end := self.length + length)
        self.rows.append(row)
        if self.runs and (self.runs[-1], self.versions[-1]) == (length, version):
            self.runs[-2] = end
        else:
            self.runs.extend((end, length))
            self.versions.append(version)

    def run_at(self, offset: int) -> int:
        """The index of the run that has this item."""
        return bisect_right(range(len(self.versions)), offset, key=lambda run: self.runs[2 * run])

    def has_chunk(self, offset: int, length: int) -> bool:
        at = 2 * self.run_at(offset)
        return at < len(self.runs) and self.runs[at + 1] == length and not (self.runs[at] - offset) % length


class Extra(msgspec.Struct, gc=False, frozen=True):
    """What few samples need. The numbers are sets of fields."""

    hidden: int = 0  # whose values in its older rows must not come back, as they may have been freed
    doomed: int = 0  # that are deleted as soon as no task is yet to get them
    inherited: int = 0  # that are complete and shared by a fork, so that a chunk may follow them
    unfinal: int = 0  # that it has, though they do not count as written
    links: dict[str, str] = {}  # by field: the public key that has it
    was_linked: bool = False  # to, at some time


_NO_EXTRA = Extra()


class Sample(msgspec.Struct, gc=False, eq=False):
    """One life of a key."""

    key: str
    born: float
    seq: int  # the position of its first write among the stream's writes
    mask: int  # the fields that it has
    parts: tuple[Any, ...]  # unit, row, unit, row, ...: newest first, so the first with a field supplies it
    tags: Tags | None = None  # replaced, never changed, so plans can share it
    version: int | None = None  # of its oldest write
    author: Author | None = None  # who created it, or last appended to it
    grown: tuple[int, ...] = ()  # mask before, seq, ...: each later write that added a field
    done: int = 0  # tasks, as bits, that have acknowledged or dropped it
    leased: int = 0  # tasks that have it out on a lease
    gone: bool = False
    chunked: dict[str, Chunks] | None = None  # these fields are not read from `parts`
    failure: str | None = None
    refused: int = 0  # tasks that have dropped it, and so will not write what others may be waiting for
    newest: int | None = None  # version, if it was written again
    blobs: dict[str, tuple[Unit, ...]] | None = None  # by field: its large values. Replaced, never changed
    extra: Extra = _NO_EXTRA
    weight: int = 0  # what it takes of the heap, in grains

    @property
    def is_plain(self) -> bool:
        return self.extra is _NO_EXTRA

    def amend(self, **extra: Any) -> None:
        self.extra = msgspec.structs.replace(self.extra, **extra)

    @property
    def unsealed(self) -> bool:
        return self.chunked is not None and not all(chunks.sealed for chunks in self.chunked.values())

    @property
    def is_orphan(self) -> bool:
        return self.author is None or self.author.has_gone(unsealed=self.unsealed)

    @property
    def is_stranded(self) -> bool:
        """Whether what it lacks may never be written."""
        return self.is_orphan or (bool(self.refused) and not self.unsealed)

    def note_reader(self, peer: int, names: Iterable[str]) -> None:
        """An attempt that reads its own chunks shows nothing about what its client's next attempt means to do."""
        for chunks in filter(None, map((self.chunked or {}).get, names)):
            is_own = chunks.author is not None and chunks.author.is_open_block_of(peer) and not chunks.ousted
            if not (chunks.sealed or is_own):
                chunks.readers |= {peer}

    def whole_rows(self) -> Iterator[tuple[Unit, int]]:
        return zip(self.parts[::2], self.parts[1::2], strict=True)

    def chunk_rows(self) -> dict[tuple[Unit, int], None]:
        return dict.fromkeys(row for chunks in (self.chunked or {}).values() for row in chunks.rows)

    def own_rows(self) -> dict[tuple[Unit, int], None]:
        """Blobs aside. A row may have both whole fields and the start of a chunked one."""
        return dict.fromkeys(self.whole_rows()) | self.chunk_rows()

    def row_with(self, field: int) -> tuple[Unit, int]:
        """Of a field that it has whole."""
        return next(row for row in self.whole_rows() if row[0].mask & field)

    def stamp(self, fields: int) -> int:
        """Changes whenever one of these fields is put, linked or deleted. It is 0 while it has none of them."""
        held = (self.mask | self.extra.unfinal) & fields
        rows = [(unit.id, row) for unit, row in self.whole_rows() if unit.mask & held]
        return held and hash((held, len(self.extra.links), *rows)) | 1

    def rows(self) -> Iterator[tuple[Unit, int]]:
        """Every row that it refers to, once. A blob comes once for each field that has it."""
        rows = iter(self.own_rows()) if self.chunked else self.whole_rows()
        return chain(rows, ((unit, 0) for units in self.blobs.values() for unit in units)) if self.blobs else rows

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
