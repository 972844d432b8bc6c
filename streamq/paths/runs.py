"""Copies from sources that are many short `runs` of the arena, with no Python work for each run."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from streamq.paths.driver import Copy, Runs, Source
from streamq.sizes import MiB
from streamq.units.copying import UNLOCKED_BYTES_MIN, address_at, run_all

_RUNS_PER_CALL = 1024  # the kernel's limit
_BYTES_PER_CALL = 2 * MiB  # or a little more, so that several threads can share a batch
# The kernel pins the pages of the other process's side, range by range. So that is the side which is in one piece.
_write_locked, _write_unlocked = ctypes.PyDLL(None).process_vm_writev, ctypes.CDLL(None).process_vm_writev
for _write in _write_locked, _write_unlocked:
    _write.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]
    _write.restype = ctypes.c_ssize_t


def _part(runs: Runs, offset: int, nbytes: int) -> Runs:
    if nbytes == runs.nbytes:
        return runs
    ends = runs.ranges[:, 1].cumsum()
    first, last = ends.searchsorted([offset + 1, offset + nbytes]).tolist()
    ranges = runs.ranges[first : last + 1].copy()
    skipped = offset - ends[first] + ranges[0, 1]
    ranges[0] += skipped, -skipped
    ranges[-1, 1] -= ends[last] - offset - nbytes
    return Runs(ranges, nbytes)


def spelled_out(copies: Sequence[Copy]) -> list[Copy]:
    """The same copies, one for each run."""
    plain: list[Copy] = []
    for source, offset, at, nbytes in copies:
        if source.runs is None:
            plain.append((source, offset, at, nbytes))
            continue
        whole = Source(source.tier, source.memory)
        for start, length in _part(source.runs, offset, nbytes).ranges.tolist():
            plain += [(whole, start, at, length)] if length else []
            at += length
    return plain


def gather_runs(copies: Sequence[Copy], memory: memoryview) -> bool:
    """False if the kernel refuses, as a sandbox may."""
    calls, room, room_bytes, total = list[tuple[list[bytes], list[int]]](), 0, 0, 0
    for source, offset, at, nbytes in copies:
        assert source.runs is not None
        ranges = _part(source.runs, offset, nbytes).ranges.copy()
        ranges[:, 0] += address_at(source.memory, 0, 0)
        address, total = address_at(memory, at, nbytes), total + nbytes
        for first in range(0, len(ranges), _RUNS_PER_CALL):
            some = ranges[first : first + _RUNS_PER_CALL]
            length = nbytes if len(some) == len(ranges) else int(some[:, 1].sum())
            if len(some) > room or room_bytes <= 0:
                calls.append(([], []))
                room, room_bytes = _RUNS_PER_CALL, _BYTES_PER_CALL
            calls[-1][0].append(some.tobytes())
            calls[-1][1].extend((address, length))
            address, room, room_bytes = address + length, room - len(some), room_bytes - length
    write, moved = _write_locked if total < UNLOCKED_BYTES_MIN else _write_unlocked, list[int]()

    def call(sources: bytes, targets: list[int]) -> None:
        packed = np.array(targets, np.uint64).tobytes()
        moved.append(write(os.getpid(), sources, len(sources) // 16, packed, len(targets) // 2, 0))

    run_all([partial(call, b"".join(sources), targets) for sources, targets in calls], total)
    return sum(moved) == total
