"""Turns columns of values into a unit and its blobs: first measured, then written into memory that was found for it."""

from __future__ import annotations

from array import array
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch

from streamq.errors import SchemaError
from streamq.sizes import round_up
from streamq.units.copying import Job, Join, JoinError, Move, address_at, copy_all, memory_at, plain_address, run_all
from streamq.units.dtypes import dtype_named
from streamq.units.format import BLOB, Blueprint, Column, Kind, layout_of
from streamq.units.leaves import LEAF_ALIGN, Entry, Leaf, casts, study
from streamq.units.lowering import pack
from streamq.units.regions import Region, encoded, refusal, regions_of
from streamq.units.values import ValueCodec


class BlobDraft:
    """A large leaf as a unit of its own. One that the engine is thought to have takes no bytes."""

    def __init__(self, leaf: Leaf, known: bool) -> None:
        self.leaf = leaf
        self.users: list[tuple[int, str]] = []  # row, field
        entry = Entry(leaf.dtype, leaf.nbytes, leaf.digest, 0, leaf.narrow)
        leaves = Region(Column(BLOB, Kind.LEAVES), [leaf.stored_bytes], leaves=[(0, leaf)])
        self.regions = [encoded(BLOB, Kind.INDEX, [pack([entry])]), leaves]
        self.blueprint = _blueprint(1, self.regions)
        self.nbytes = 0 if known else self.blueprint.nbytes


def _blueprint(rows: int, regions: list[Region]) -> Blueprint:
    return Blueprint(layout_of(tuple([region.column for region in regions])), rows, [r.sizes for r in regions])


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

    If it has `leaves`, call `study` and then `arrange` first. Until then its sizes leave them out.
    """

    def __init__(self, rows: int, columns: Iterable[tuple[str, Any]], codec: ValueCodec) -> None:
        self._rows = rows
        self.regions = regions_of(columns, codec)
        self.leaves = [leaf for region in self.regions if region.apart for row in region.apart for leaf in row]
        self.blobs: dict[bytes, BlobDraft] = {}
        self.saved_bytes = 0  # by narrowing, outside its blobs
        self._measure()

    def study(self, shareable: bool) -> None:
        """Blocking."""
        for region in self.regions:
            if region.apart:
                try:
                    study([leaf for row in region.apart for leaf in row if leaf.card is None], shareable)
                except (RuntimeError, MemoryError) as error:
                    raise refusal(region.column.name, error) from error

    def arrange(self, known: Container[bytes] = ()) -> None:
        """Give each leaf its place. Blobs with `known` digests are referred to, and not written."""
        for region in [region for region in self.regions if region.apart]:
            self.regions += self._shelve(region.column.name, region.apart, known)
        self._measure()

    def _shelve(self, name: str, apart: Sequence[Sequence[Leaf]], known: Container[bytes]) -> list[Region]:
        host, card, cells = _Shelf(), _Shelf(), []
        for row, leaves in enumerate(apart):
            entries = []
            for leaf in leaves:
                if leaf.digest:
                    if leaf.digest not in self.blobs:
                        self.blobs[leaf.digest] = BlobDraft(leaf, leaf.digest in known)
                    self.blobs[leaf.digest].users.append((row, name))
                    entries.append(Entry(leaf.dtype, leaf.nbytes, leaf.digest))
                else:
                    offset = (card if leaf.card else host).add(leaf)
                    entries.append(Entry(leaf.dtype, leaf.nbytes, b"", offset, leaf.narrow, bool(leaf.card)))
                    self.saved_bytes += leaf.nbytes - leaf.stored_bytes
            cells.append(pack(entries) if entries else b"")
            host.end_row()
            card.end_row()
        regions = [encoded(name, Kind.INDEX, cells)]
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
        self.blueprint = _blueprint(self._rows, self.regions)
        self.layout = self.blueprint.layout
        self.start = sum([blob.nbytes for blob in self.blobs.values()]) if self.blobs else 0
        self.nbytes = self.start + self.blueprint.nbytes
        head_bytes = self.blueprint.nbytes if self.card is None else self.blueprint.regions[self._host_columns][0]
        self.head_bytes = self.start + head_bytes

    @property
    def lengths(self) -> bytes:
        return array("q", [length for region in self.regions for length in region.lengths]).tobytes()

    @property
    def may_stay_on_card(self) -> bool:
        """Readers take leaves into host memory."""
        return not any(leaf.card for leaf in self.leaves)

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
        """Write everything but the tail."""
        writing, at = _Writing(address_at(memory, 0, self.head_bytes)), 0
        for blob in self.blobs.values():
            if blob.nbytes:
                writing.add(memory[at:], at, blob.blueprint, blob.regions)
                at += blob.nbytes
        writing.add(memory[at:] if at else memory, at, self.blueprint, self.regions)
        try:
            copy_all(writing.moves, writing.joins)
        except JoinError as error:
            raise refusal(error.name, error) from error
        if writing.casts:
            run_all(writing.casts, writing.cast_bytes)


class _Writing:
    """Writes heads and cells at once, and gathers the copies that are worth several threads."""

    def __init__(self, address: int) -> None:
        self._address = address
        self.moves: list[Move] = []
        self.joins: list[Join] = []
        self.casts: list[Job] = []
        self.cast_bytes = 0

    def add(self, memory: memoryview, at: int, blueprint: Blueprint, regions: list[Region]) -> None:
        blueprint.write_head(memory)
        base = self._address + at
        for (column, _, data, tensors, card, _, _, leaves), (start, end) in zip(
            regions, blueprint.regions, strict=True
        ):
            if data:
                memory[start:end] = data
            elif card is not None or end == start:
                continue
            elif leaves:
                for offset, leaf in leaves:
                    self._add_leaf(base + start + offset, leaf)
            elif len(tensors) == 1 and (source := plain_address(tensors[0], end - start)):
                self.moves.append((base + start, source, end - start))
            elif tensors:
                out = torch.frombuffer(memory[start:end], dtype=dtype_named(column.dtype))
                self.joins.append(Join(tensors, out, column.name))

    def _add_leaf(self, address: int, leaf: Leaf) -> None:
        if leaf.narrow:
            source = memory_at(leaf.address, leaf.nbytes)
            self.casts += casts(memory_at(address, leaf.stored_bytes), leaf.narrow, source, leaf.dtype)
            self.cast_bytes += leaf.nbytes
        else:
            self.moves.append((address, leaf.address, leaf.nbytes))
