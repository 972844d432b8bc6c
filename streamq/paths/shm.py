"""Host memory to host memory, straight out of the shared arena."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter

import torch

from streamq.paths.driver import CPU, Copy, Offer, Route, Target
from streamq.paths.runs import gather_runs, spelled_out
from streamq.sizes import KiB, MiB
from streamq.units.copying import UNLOCKED_BYTES_MIN, Join, Move, address_at, copy_all, copy_in_kernel

_BYTES_PER_S = 10e9
_ALONE_BYTES = 2 * MiB  # a copy this long is a run by itself
_UNLOCKED_COPY_BYTES = 32 * KiB  # below this average, a run's parts cost more to hand to torch than to copy
_MIDDLING_COPY_BYTES = range(16 * KiB, 128 * KiB)  # on average
_ONE_CALL_BYTES_MAX = 4 * MiB  # more gain from several threads
_length = itemgetter(3)


class SharedMemoryPath:
    def offer(self, route: Route) -> Offer:
        if route.tier != "dram" or route.device != CPU or route.distance == "network":
            return Offer(None, "it moves host memory to host memory")
        return Offer(route.nbytes / _BYTES_PER_S, "the units and the buffer are in this host's memory")

    def move(self, copies: Sequence[Copy], target: Target) -> None:
        gather(copies, target.memory)


def gather(copies: Sequence[Copy], memory: memoryview) -> None:
    """Carry out host copies, for every path. A busy thread may keep the GIL for 5 ms, so this seldom lets go of it.

    Short copies keep it. A few MiB of middling ones go in one system call. Of the rest, each run that is contiguous in
    `memory` lets go of it once, and may use several cores.
    """
    if in_runs := [copy for copy in copies if copy[0].runs]:
        copies = [copy for copy in copies if not copy[0].runs] if gather_runs(in_runs, memory) else spelled_out(copies)
        if sum(map(_length, copies)) < UNLOCKED_BYTES_MIN:
            _copy_locked(copies, memory)
            return
    span = copies[-1][2] + copies[-1][3] - copies[0][2] if copies else 0
    if span < UNLOCKED_BYTES_MIN:
        _copy_locked(copies, memory)
        return
    if span <= _ONE_CALL_BYTES_MAX and span // len(copies) in _MIDDLING_COPY_BYTES and _copy_at_once(copies, memory):
        return
    if max(map(_length, copies)) < _UNLOCKED_COPY_BYTES:
        _copy_locked(copies, memory)
        return
    first, moves, joins = 0, list[Move](), list[Join]()
    for index, (_, _, at, nbytes) in enumerate(copies, 1):
        if index == len(copies) or copies[index][2] != at + nbytes or max(nbytes, copies[index][3]) >= _ALONE_BYTES:
            run, start, end, first = copies[first:index], copies[first][2], at + nbytes, index
            if end - start < max(UNLOCKED_BYTES_MIN, _UNLOCKED_COPY_BYTES * len(run)):
                _copy_locked(run, memory)
            elif len(run) == 1 and not run[0][0].memory.readonly:
                source, offset = run[0][:2]
                moves.append((address_at(memory, at, nbytes), address_at(source.memory, offset, nbytes), nbytes))
            else:
                joins.append(
                    Join([_bytes(s.memory, offset, n) for s, offset, _, n in run], _bytes(memory, start, end - start))
                )
    copy_all(moves, joins)


def _copy_at_once(copies: Sequence[Copy], memory: memoryview) -> bool:
    base, starts, moves = address_at(memory, 0, len(memory)), dict[int, int](), list[Move]()
    for source, offset, at, nbytes in copies:
        block = source.memory
        if block.readonly or not (
            nbytes > 0 and 0 <= offset <= len(block) - nbytes and 0 <= at <= len(memory) - nbytes
        ):
            return False
        if (start := starts.get(id(block))) is None:
            start = starts[id(block)] = address_at(block, 0, len(block))
        moves.append((base + at, start + offset, nbytes))
    return copy_in_kernel(moves)


def _bytes(memory: memoryview, offset: int, nbytes: int) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8, count=nbytes, offset=offset)


def _copy_locked(copies: Sequence[Copy], memory: memoryview) -> None:
    for source, offset, at, nbytes in copies:
        memory[at : at + nbytes] = source.memory[offset : offset + nbytes]
