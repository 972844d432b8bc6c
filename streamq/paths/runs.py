"""Sources that are many short `runs` of the arena, which can be copied with no Python work for each run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from streamq.paths.driver import Copy, Runs, Source

_TINY_BYTES = 48  # on average. Such runs are quicker to pick byte by byte


def part_of(runs: Runs, offset: int, nbytes: int) -> Runs:
    if nbytes == runs.nbytes:
        return runs
    ends = runs.ranges[:, 1].cumsum()
    first, last = ends.searchsorted([offset + 1, offset + nbytes]).tolist()
    ranges = runs.ranges[first : last + 1].copy()
    skipped = offset - ends[first] + ranges[0, 1]
    ranges[0] += skipped, -skipped
    ranges[-1, 1] -= ends[last] - offset - nbytes
    return Runs(ranges, nbytes)


def joined(memory: memoryview, ranges: NDArray[np.int64]) -> bytes:
    starts, lengths = ranges.T
    if (nbytes := lengths.sum()) < _TINY_BYTES * len(ranges):
        places = (starts - lengths.cumsum() + lengths).repeat(lengths) + np.arange(nbytes)
        return bytes(np.frombuffer(memory, np.uint8).take(places))
    return b"".join(map(memory.__getitem__, map(slice, starts.tolist(), (starts + lengths).tolist())))


def spelled_out(copies: Sequence[Copy]) -> list[Copy]:
    """The same copies, one for each run."""
    plain: list[Copy] = []
    for source, offset, at, nbytes in copies:
        if source.runs is None:
            plain.append((source, offset, at, nbytes))
            continue
        whole = Source(source.tier, source.memory)
        for start, length in part_of(source.runs, offset, nbytes).ranges.tolist():
            plain += [(whole, start, at, length)] if length else []
            at += length
    return plain
