"""Turns columns of values into a unit and its blobs: first measured, then written into memory that was found for it."""

from __future__ import annotations

from array import array
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch

from streamq.errors import SchemaError
from streamq.sizes import round_up
from streamq.units.copying import Job, address_at, joins, memory_at, moves, piece_for, plain_address, run_all
from streamq.units.dtypes import dtype_named
from streamq.units.format import ALIGN, BLOB, MAGIC, VERSION, Blueprint, Column, Kind, head_of, layout_of
from streamq.units.leaves import CHANGED, LEAF_ALIGN, Entry, Leaf, casts, check_readable
from streamq.units.lowering import pack
from streamq.units.regions import Region, refusal, regions_of
from streamq.units.study import Hashing, Study
from streamq.units.values import ValueCodec

_BLOB_LAYOUT = layout_of((Column(BLOB, Kind.INDEX), Column(BLOB, Kind.LEAVES))).encoded
_BLOB_HEAD = head_of(_BLOB_LAYOUT, columns=2, rows=1)
_BLOB_INDEX = round_up(_BLOB_HEAD.size, ALIGN)
_NO_DIGEST = bytes(16)


class BlobDraft:
    """A large leaf as a unit of its own. One that the engine is thought to have takes no bytes."""

    def __init__(self, leaf: Leaf, known: bool) -> None:
        self.leaf = leaf
        self.users: list[tuple[int, str]] = []  # row, field
        self.reference = Entry(leaf.dtype, leaf.nbytes, leaf.digest or _NO_DIGEST)
        self._entry = Entry(leaf.dtype, leaf.nbytes, self.reference.digest, 0, leaf.narrow)
        self._index_end = _BLOB_INDEX + len(pack([self._entry]))
        self.start = round_up(self._index_end, ALIGN)  # of the leaf's bytes
        self._end = self.start + leaf.stored_bytes
        self.nbytes = 0 if known else round_up(self._end, ALIGN)

    def write_head(self, memory: memoryview, at: int, digest: bytes) -> None:
        """It is known by the bytes that were stored, so that no other sample can ever get wrong ones."""
        if self.leaf.digest not in (b"", digest):
            raise SchemaError(CHANGED)
        self.reference.digest = self._entry.digest = digest
        table = _BLOB_INDEX, self._index_end, self.start, self._end
        _BLOB_HEAD.pack_into(memory, at, MAGIC, VERSION, 2, 1, len(_BLOB_LAYOUT), self.nbytes, _BLOB_LAYOUT, *table)
        memory[at + _BLOB_INDEX : at + self._index_end] = pack([self._entry])


def _cells(entries: Sequence[list[Entry]]) -> list[bytes]:
    return [pack(row) if row else b"" for row in entries]


class _Shelf:
    """A column of leaves, as it is filled."""

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self.leaves: list[tuple[int, Leaf]] = []
        self._start = self._end = 0

    def add(self, leaf: Leaf) -> int:
        """Returns its offset in the row."""
        self.leaves.append((offset := self._end, leaf))
        self._end += round_up(leaf.stored_bytes, LEAF_ALIGN)
        return offset - self._start

    def end_row(self) -> None:
        self.sizes.append(self._end - self._start)
        self._start = self._end


class Draft:
    """A measured unit, behind the blobs that it brings. It refers to the caller's tensors, and reads them in `write`.

    If it has `leaves`, run its `study` and then `arrange` it first. Until then its sizes leave them out.
    """

    def __init__(self, rows: int, columns: Iterable[tuple[str, Any]], codec: ValueCodec) -> None:
        self._rows = rows
        self.regions = regions_of(columns, codec)
        self.leaves: Sequence[Leaf] = [
            leaf for region in self.regions if region.apart for row in region.apart for leaf in row
        ]
        self.blobs: dict[object, BlobDraft] = {}
        self.saved_bytes = 0  # by narrowing, outside its blobs
        self._measure()

    def study(self, seen: Container[int] | None, guessing: bool = False) -> Study:
        return Study([leaf for leaf in self.leaves if leaf.card is None], seen, guessing)

    def arrange(self, sent: Mapping[int, bytes | None] = {}, lacking: Container[bytes] = ()) -> None:
        """Give each leaf its place. `sent` has digests by glimpse, or None for one that is still being written.

        Those blobs are referred to, and not written, unless the engine has said that they are `lacking`.
        """
        for region in [region for region in self.regions if region.apart]:
            self.regions += self._shelve(region.column.name, region.apart, sent, lacking)
        self._measure()

    def _shelve(
        self, name: str, apart: Sequence[Sequence[Leaf]], sent: Mapping[int, bytes | None], lacking: Container[bytes]
    ) -> list[Region]:
        host, card, index = _Shelf(), _Shelf(), list[list[Entry]]()
        for row, leaves in enumerate(apart):
            index.append(entries := [])
            for leaf in leaves:
                if leaf.glimpse is not None:
                    if (blob := self.blobs.get(key := leaf.digest or leaf.glimpse)) is None:
                        known = leaf.digest and sent.get(leaf.glimpse, b"") in (leaf.digest, None)
                        blob = self.blobs[key] = BlobDraft(leaf, bool(known) and leaf.digest not in lacking)
                    blob.users.append((row, name))
                    entries.append(blob.reference)
                else:
                    offset = (card if leaf.card else host).add(leaf)
                    entries.append(Entry(leaf.dtype, leaf.nbytes, b"", offset, leaf.narrow, bool(leaf.card)))
                    self.saved_bytes += leaf.nbytes - leaf.stored_bytes
            host.end_row()
            card.end_row()
        regions = [Region(Column(name, Kind.INDEX), list(map(len, _cells(index))), entries=index)]
        for kind, shelf in (Kind.LEAVES, host), (Kind.CARD_LEAVES, card):
            if shelf.leaves:
                regions.append(
                    Region(Column(name, kind), shelf.sizes, card=shelf.leaves[0][1].card, leaves=shelf.leaves)
                )
        return regions

    def _measure(self) -> None:
        self.card: torch.device | None = None
        self._host_columns = len(self.regions)
        if cards := {region.card for region in self.regions if region.card is not None and any(region.sizes)}:
            if len(cards := cards | {leaf.card for leaf in self.leaves if leaf.card}) > 1:
                raise SchemaError(f"its fields are on {sorted(map(str, cards))}: put each card's fields separately")
            self.card = cards.pop()
            self.regions.sort(key=lambda region: region.card == self.card)
            self._host_columns = sum(region.card != self.card for region in self.regions)
        self.layout = layout_of(tuple([region.column for region in self.regions]))
        self.blueprint = Blueprint(self.layout, self._rows, [region.sizes for region in self.regions])
        self.lengths = array("q", list(chain.from_iterable([region.lengths for region in self.regions]))).tobytes()
        self.start = sum([blob.nbytes for blob in self.blobs.values()]) if self.blobs else 0
        self.nbytes = self.start + self.blueprint.nbytes
        head_bytes = self.blueprint.nbytes if self.card is None else self.blueprint.regions[self._host_columns][0]
        self.head_bytes = self.start + head_bytes

    @property
    def may_stay_on_card(self) -> bool:
        """Readers take leaves into host memory."""
        return not any(leaf.card for leaf in self.leaves)

    @property
    def source_bytes(self) -> int:
        """How much `write` reads, which is more than it writes where integers are narrowed."""
        if not self.leaves:
            return self.head_bytes
        brought = [blob.leaf for blob in self.blobs.values() if blob.nbytes]
        return self.head_bytes + self.saved_bytes + sum([leaf.nbytes - leaf.stored_bytes for leaf in brought])

    def tail(self) -> list[tuple[int, int, Sequence[torch.Tensor]]]:
        """The tensors that are on the card, which come last, in runs with their ranges counted from `head_bytes`."""
        runs: list[tuple[int, int, Any]] = []
        shift = self.start - self.head_bytes
        for (start, end), region in list(zip(self.blueprint.regions, self.regions, strict=True))[self._host_columns :]:
            if not region.leaves:
                runs.append((start + shift, end + shift, region.tensors))
            for index, (offset, leaf) in enumerate(region.leaves):
                at = start + shift + offset
                if index and runs[-1][1] == at and runs[-1][2][0].dtype == leaf.source.dtype:
                    runs[-1][2].append(leaf.source)
                    runs[-1] = runs[-1][0], at + leaf.nbytes, runs[-1][2]
                else:
                    runs.append((at, at + leaf.nbytes, [leaf.source]))
        return runs

    def write(self, memory: memoryview) -> None:
        """Write everything but the tail. Its blobs then have their digests."""
        base, at, brought = address_at(memory, 0, self.head_bytes), 0, []
        for blob in self.blobs.values():
            if blob.nbytes:
                blob.leaf.relocate()
                brought.append((blob, at, Hashing(blob.leaf, base + at + blob.start)))
                at += blob.nbytes
        jobs, piece_bytes = [job for *_, hashing in brought for job in hashing.jobs], piece_for(self.head_bytes)
        for region, (start, end) in zip(self.regions, self.blueprint.regions, strict=True):
            if (region.tensors or region.leaves) and region.card is None and start < end:
                try:
                    jobs += _copies(region, memory[at + start : at + end], base + at + start, piece_bytes)
                except (SchemaError, RuntimeError, TypeError) as error:
                    raise refusal(region.column.name, error) from error
        run_all(jobs, self.head_bytes + self.saved_bytes)
        for blob, start, hashing in brought:
            blob.write_head(memory, start, hashing.digest())
        if brought and len({blob.reference.digest for blob in self.blobs.values()}) < len(self.blobs):
            raise SchemaError(CHANGED)
        self.blueprint.write_head(memory[at:])
        for region, (start, end) in zip(self.regions, self.blueprint.regions, strict=True):
            if region.data or region.entries:
                memory[at + start : at + end] = region.data or b"".join(_cells(region.entries))


def _copies(region: Region, memory: memoryview, address: int, piece_bytes: int) -> list[Job]:
    """Of a region's tensors, or its leaves, into its `memory`."""
    if len(region.tensors) == 1 and (source := plain_address(region.tensors[0], len(memory))):
        return moves(address, source, len(memory), piece_bytes)
    if region.tensors:
        check_readable(region.tensors)
        out = torch.frombuffer(memory, dtype=dtype_named(region.column.dtype))
        return [partial(_refusing, region.column.name, job) for job in joins(region.tensors, out, piece_bytes)]
    jobs = []
    for offset, leaf in region.leaves:
        leaf.relocate()
        if leaf.narrow:
            target = memory[offset : offset + leaf.stored_bytes]
            jobs += casts(target, leaf.narrow, memory_at(leaf.address, leaf.nbytes), leaf.dtype)
        else:
            jobs += moves(address + offset, leaf.address, leaf.nbytes, piece_bytes)
    return jobs


def _refusing(name: str, job: Job) -> None:
    try:
        job()
    except (RuntimeError, TypeError) as error:
        raise refusal(name, error) from error
