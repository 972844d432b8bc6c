"""A stored unit of which only the blocks that a reader wants are read and checked."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import groupby

from streamq.sizes import round_up
from streamq.tiers import diskio
from streamq.tiers.checksums import block_sums
from streamq.units.format import TENSOR_KINDS, UnitView, table_at, table_end
from streamq.units.place import SUMMED_BYTES, Place


class Damaged(OSError):
    def __init__(self) -> None:
        super().__init__(0, "its checksum is wrong")


class SparseUnit:
    """Its methods block, and raise `OSError`. Nothing in `memory` may be used until one of them has read it."""

    def __init__(self, path: str, place: Place) -> None:
        self.path, self.place, self.read_bytes = path, place, 0
        self._skip = place.offset % diskio.BLOCK
        self._buffer = diskio.aligned_buffer(self._skip + place.nbytes, sparse=True)
        self._checked: set[int] = set()
        self.memory = self._buffer[self._skip : self._skip + place.nbytes]

    def open(self, fields: Collection[str], runs: Iterable[tuple[int, int]]) -> None:
        """Read its head, and all but the tensors of some fields of some runs, each a first row and a count."""
        self.read([(0, 1)])
        self.read([(0, table_at(self.memory))])
        self.read([(0, table_end(self.memory))])
        view = UnitView(self.memory)
        columns = [i for i, x in enumerate(view.layout.columns) if x.name in fields and x.kind not in TENSOR_KINDS]
        cells = (view.bounds(column, *run) for run in runs for column in columns)
        self.read([(bounds[0], bounds[-1] - bounds[0]) for bounds in cells])

    def read(self, extents: Iterable[diskio.Extent]) -> None:
        size, blocks = len(self.memory), set[int]()
        for at, nbytes in extents:
            blocks.update(range(at // SUMMED_BYTES, -(-min(at + nbytes, size) // SUMMED_BYTES)) if nbytes else ())
        for _, run in groupby(enumerate(sorted(blocks - self._checked)), lambda pair: pair[1] - pair[0]):
            numbers = [number for _, number in run]
            self._read_blocks(numbers[0], numbers[-1] + 1)

    def _read_blocks(self, first: int, last: int) -> None:
        """A page that it shares with a block that was checked is not read again, which would undo that check."""
        start, end, page = first * SUMMED_BYTES, min(last * SUMMED_BYTES, len(self.memory)), diskio.BLOCK
        low = round_up(self._skip + start, page) if first - 1 in self._checked else (self._skip + start) // page * page
        high = (self._skip + end) // page * page if last in self._checked else round_up(self._skip + end, page)
        self.read_bytes += diskio.read_into(self.path, self._buffer[low:high], self.place.offset - self._skip + low)
        if block_sums(self.memory[start:end]) != self.place.sums[8 * first : 8 * last]:
            raise Damaged
        self._checked.update(range(first, last))
