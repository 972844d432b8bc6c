"""Every copy of host memory is cut into jobs, which `run_all` does without the GIL, on several cores if they are large.

A job is whatever call suits its source: `moves` for one range, `joins` for tensors, `gathers` for many short ranges.
torch's own worker threads are kept out of it. They meet at a barrier after each tensor, so on a busy host a copy of
1 MB can take 10 ms; they spin afterwards; and once they have run, a forked child hangs at its first use of them.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, repeat
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray

from streamq.sizes import KiB, MiB, round_up
from streamq.units.helpers import Helpers

_THREADS_MAX = 8  # more gain little, as the memory bus is full
_BYTES_PER_THREAD_MIN = MiB
_PIECE_BYTES_MIN = MiB
_PIECES_PER_THREAD = 4  # so that a thread which starts late delays the others little
_RANGES_PER_CALL = 1024  # the kernel's limit
_ITEM_BYTES_MAX = 16
# Letting go of the GIL for a short copy costs more than the copy: a busy thread may keep it for 5 ms.
UNLOCKED_BYTES_MIN = 512 * KiB
LOCKED_BYTES_MAX = 4 * MiB  # of several copies together
ON_LOOP_BYTES_MAX = 48 * MiB  # a longer copy takes over 5 ms, and far more into fresh pages

Job = Callable[[], object]
"""A piece of work on memory, most of which is done without the GIL."""

_helpers = Helpers(_THREADS_MAX - 1)
move_locked, move_unlocked = ctypes.PyDLL(None).memmove, ctypes.CDLL(None).memmove
move_locked.argtypes = move_unlocked.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
move_locked.restype = move_unlocked.restype = None
_write_ranges = ctypes.CDLL(None).process_vm_writev
_write_ranges.argtypes = [
    ctypes.c_int,
    ctypes.c_char_p,
    ctypes.c_ulong,
    ctypes.c_char_p,
    ctypes.c_ulong,
    ctypes.c_ulong,
]
_write_ranges.restype = ctypes.c_ssize_t
_RANGE = struct.Struct("@PN")
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_WRITABLE = 0x200
_is_contiguous, _is_neg, _is_conj = torch.Tensor.is_contiguous, torch.Tensor.is_neg, torch.Tensor.is_conj
_data_ptr, _storage_offset, _nbytes = torch.Tensor.data_ptr, torch.Tensor.storage_offset, attrgetter("nbytes")
# Unlike `torch.set_num_threads`, OpenMP's call changes the calling thread alone.
_set_own_threads = ctypes.PyDLL(torch._C.__file__).omp_set_num_threads


class OneThread:
    """Within this block, torch runs the calling thread's operations on that thread alone."""

    def __enter__(self) -> None:
        self._threads = torch.get_num_threads()
        _set_own_threads(1)

    def __exit__(self, *_: object) -> None:
        _set_own_threads(self._threads)


def address_at(memory: memoryview, offset: int, nbytes: int) -> int:
    if not 0 <= offset <= len(memory) - nbytes:
        raise ValueError(f"{nbytes} bytes from {offset} on are not within a block of {len(memory)}")
    return ctypes.addressof(ctypes.c_char.from_buffer(memory)) + offset


def memory_at(address: int, nbytes: int) -> memoryview:
    """Nothing keeps that memory in place: the caller must."""
    memory: memoryview = _view_memory(address, nbytes, _WRITABLE)
    return memory


def blank_bytes(nbytes: int) -> tuple[bytes, memoryview]:
    """A new object, and its memory, to fill before anybody else sees it."""
    blank = _new_bytes(None, nbytes)
    return blank, memory_at(ctypes.cast(ctypes.c_char_p(blank), ctypes.c_void_p).value or 0, nbytes)


def plain_address(tensor: torch.Tensor, nbytes: int) -> int:
    """Where a host tensor's `nbytes` are, if they are its values in order. Otherwise 0."""
    addresses = type(tensor) is torch.Tensor and not tensor.is_nested and plain_addresses([tensor], [nbytes])
    return addresses[0] if addresses else 0


def plain_addresses(tensors: Sequence[torch.Tensor], sizes: list[int]) -> list[int] | None:
    """Likewise for all of these, which are neither nested nor of a subclass. Otherwise None."""
    try:
        if not all(map(_is_contiguous, tensors)) or any(map(_is_neg, tensors)) or any(map(_is_conj, tensors)):
            return None
        addresses = list(map(_data_ptr, tensors))
    except RuntimeError:  # one has no memory of its own
        return None
    return None if list(map(_nbytes, tensors)) != sizes or any_freed(tensors, addresses) else addresses


def is_freed(tensor: torch.Tensor) -> bool:
    """A view of a storage that has been freed points to just its offset. Reading it crashes, even in torch."""
    return tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def any_freed(tensors: Sequence[torch.Tensor], addresses: list[int]) -> bool:
    """At C speed, unless some address is that low."""
    reach = _ITEM_BYTES_MAX * sum(map(_storage_offset, tensors))
    return (min(addresses) <= reach if reach else 0 in addresses) and any(map(is_freed, tensors))


def move_all(targets: Iterable[int], sources: list[int], sizes: list[int]) -> None:
    """The `moves` of a few ranges, at once."""
    if (nbytes := sum(sizes)) < LOCKED_BYTES_MAX:
        deque(map(move_locked, targets, sources, sizes), 0)
    else:
        pieces = map(moves, targets, sources, sizes, repeat(piece_for(nbytes)))
        run_all(list(chain.from_iterable(pieces)), nbytes)


def piece_for(nbytes: int) -> int:
    """How much one job should copy, of so much in all. Each lets go of the GIL once, so there are few."""
    threads = _threads_for(nbytes)
    return max(_PIECE_BYTES_MIN, nbytes // (threads * _PIECES_PER_THREAD) if threads > 1 else nbytes)


def moves(target: int, source: int, nbytes: int, piece_bytes: int) -> list[Job]:
    if nbytes < UNLOCKED_BYTES_MIN:
        return [partial(move_locked, target, source, nbytes)]
    step = round_up(-(-nbytes // max(1, nbytes // piece_bytes)), 4 * KiB)
    return [partial(move_unlocked, target + at, source + at, min(step, nbytes - at)) for at in range(0, nbytes, step)]


def joins(parts: Sequence[torch.Tensor], out: torch.Tensor, piece_bytes: int) -> list[Job]:
    """`parts`, all 0-d or all 1-D, or a lone one of any rank, fill `out`. They may be strided."""
    if parts[0].ndim > 1:
        with OneThread():
            parts = [parts[0].reshape(-1)]
    if out.nbytes < 2 * piece_bytes or not parts[0].ndim or any(part.layout != torch.strided for part in parts):
        return [partial(_join, parts, out)]
    step, jobs, group, start, end = piece_bytes // out.itemsize, list[Job](), [], 0, 0
    for part in parts:
        for some in part.split(step) if part.numel() > step else (part,):
            group.append(some)
            end += some.numel()
            if end - start >= step:
                jobs.append(partial(_join, group, out[start:end]))
                group, start = [], end
    return [*jobs, partial(_join, group, out[start:end])] if end > start else jobs


def _join(parts: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    with OneThread(), torch.inference_mode():  # the one mode that takes any tensor, whatever mode it was made in
        (torch.cat if parts[0].ndim else torch.stack)(tuple(parts), out=out)


def gathers(target: int, ranges: NDArray[np.int64], piece_bytes: int) -> list[Job]:
    """Each row of `ranges` is an address and a length. They land end to end."""
    ends, jobs, first, start = ranges[:, 1].cumsum().tolist(), list[Job](), 0, 0
    while first < len(ends):
        last = min(bisect_left(ends, start + piece_bytes) + 1, first + _RANGES_PER_CALL, len(ends))
        jobs.append(partial(_gather, target + start, ranges[first:last].tobytes(), ends[last - 1] - start))
        first, start = last, ends[last - 1]
    return jobs


def _gather(target: int, ranges: bytes, nbytes: int) -> None:
    """As a write to this very process. The kernel pins the written side's pages, so that is the side in one piece."""
    if _write_ranges(os.getpid(), ranges, len(ranges) // _RANGE.size, _RANGE.pack(target, nbytes), 1, 0) != nbytes:
        for source, length in _RANGE.iter_unpack(ranges):  # a sandbox may refuse that call
            move_locked(target, source, length)
            target += length


def run_all(jobs: Sequence[Job], nbytes: int) -> None:
    """Between them they go through `nbytes`. However this ends, no thread touches the memory afterwards."""
    queue, errors = deque(jobs), list[Exception]()
    locks = [threading.Lock() for _ in range(min(len(jobs), _threads_for(nbytes)) - 1)]
    try:
        for lock in locks:
            _helpers.start(partial(_help, queue, lock, errors))
        _work(queue)
    finally:
        queue.clear()
        _outlast(locks)
        first = errors[:1]
        errors.clear()  # their tracebacks refer to this list, and would keep the jobs' sources in a cycle
    if first:
        raise first.pop()


def _threads_for(nbytes: int) -> int:
    threads = nbytes // _BYTES_PER_THREAD_MIN
    return min(torch.get_num_threads(), _THREADS_MAX, threads) if threads > 1 else 1


def _work(queue: deque[Job]) -> None:
    while queue:
        try:
            job = queue.popleft()
        except IndexError:  # another thread was first
            return
        job()


def _help(queue: deque[Job], lock: threading.Lock, errors: list[Exception]) -> None:
    with lock:
        try:
            _work(queue)
        except Exception as error:  # noqa: BLE001 - it is raised in the caller's thread
            errors.append(error)


def _outlast(locks: list[threading.Lock]) -> None:
    """Wait for the helpers that are at work, even through Ctrl-C. One that has yet to start will find nothing to do."""
    try:
        for lock in locks:
            with lock:
                pass
    except BaseException:
        _outlast(locks)
        raise
