"""Host memory to host memory, straight out of the shared arena."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import itemgetter

import numpy as np
import torch

from streamq.paths.driver import CPU, Copy, Offer, Route, Target
from streamq.paths.runs import joined, part_of
from streamq.sizes import KiB
from streamq.units.copying import (
    LOCKED_BYTES_MAX,
    UNLOCKED_BYTES_MIN,
    Job,
    address_at,
    gathers,
    joins,
    moves,
    piece_for,
    run_all,
)

_BYTES_PER_S = 10e9
_SHORT_BYTES_MAX = (
    128 * KiB
)  # on average. Longer ranges are worth a tensor each, as torch copies faster than the kernel
_length = itemgetter(3)


class SharedMemoryPath:
    def offer(self, route: Route) -> Offer:
        if route.tier != "dram" or route.device != CPU or route.distance == "network":
            return Offer(None, "it moves host memory to host memory")
        return Offer(route.nbytes / _BYTES_PER_S, "the units and the buffer are in this host's memory")

    def move(self, copies: Sequence[Copy], target: Target) -> None:
        gather(copies, target.memory)


def gather(copies: Sequence[Copy], memory: memoryview) -> None:
    """Carry out host copies, for every path. A busy thread may keep the GIL for 5 ms, so this seldom lets go of it."""
    if (nbytes := sum(map(_length, copies))) < LOCKED_BYTES_MAX:
        _copy_locked(copies, memory)
        return
    jobs, piece_bytes, first = list[Job](), piece_for(nbytes), 0
    for index, copy in enumerate(copies, 1):
        if index == len(copies) or not _are_neighbours(copy, copies[index], piece_bytes):
            jobs += _jobs(copies[first:index], memory, piece_bytes)
            first = index
    run_all(jobs, nbytes)


def _are_neighbours(one: Copy, two: Copy, piece_bytes: int) -> bool:
    return one[2] + one[3] == two[2] and max(one[3], two[3]) < piece_bytes and not (one[0].runs or two[0].runs)


def _jobs(copies: Sequence[Copy], memory: memoryview, piece_bytes: int) -> list[Job]:
    """For copies that land end to end."""
    source, offset, at, _ = copies[0]
    target = address_at(memory, at, nbytes := sum(map(_length, copies)))
    if source.runs:
        ranges = part_of(source.runs, offset, nbytes).ranges.copy()
        ranges[:, 0] += address_at(source.memory, 0, 0)
        return gathers(target, ranges, piece_bytes)
    if nbytes < UNLOCKED_BYTES_MIN or any(copy[0].memory.readonly for copy in copies):
        return [partial(_copy_locked, copies, memory)]
    if len(copies) == 1:
        return moves(target, address_at(source.memory, offset, nbytes), nbytes, piece_bytes)
    if nbytes < _SHORT_BYTES_MAX * len(copies):
        ranges = np.array([(address_at(source.memory, offset, length), length) for source, offset, _, length in copies])
        return gathers(target, ranges, piece_bytes)
    parts = [_bytes(source.memory, offset, length) for source, offset, _, length in copies if length]
    return joins(parts, _bytes(memory, at, nbytes), piece_bytes)


def _bytes(memory: memoryview, offset: int, nbytes: int) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8, count=nbytes, offset=offset)


def _copy_locked(copies: Sequence[Copy], memory: memoryview) -> None:
    for source, offset, at, nbytes in copies:
        if source.runs is None:
            memory[at : at + nbytes] = source.memory[offset : offset + nbytes]
        else:
            memory[at : at + nbytes] = joined(source.memory, part_of(source.runs, offset, nbytes).ranges)
