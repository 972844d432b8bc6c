"""Copies host memory without the GIL, on several cores if there is enough of it.

torch's own worker threads are kept out of it. They meet at a barrier after each tensor, so on a busy host a copy of
1 MB can take 10 ms; they spin afterwards; and once they have run, a forked child hangs at its first use of them.
"""

from __future__ import annotations

import ctypes
import os
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from streamq.sizes import KiB, MiB, round_up
from streamq.units.helpers import Helpers

_THREADS_MAX = 8  # more gain little, as the memory bus is full
_BYTES_PER_THREAD_MIN = MiB
_PIECE_BYTES_MIN = MiB
_PIECES_PER_THREAD = 4  # so that a thread which starts late delays the others little
# Letting go of the GIL for a short copy costs more than the copy: a busy thread may keep it for 5 ms.
UNLOCKED_BYTES_MIN = 512 * KiB
ON_LOOP_BYTES_MAX = 48 * MiB  # a longer copy takes over 5 ms, and far more into fresh pages

Move = tuple[int, int, int]
"""A target address, a source address and a length. Starting one costs far less than a call into torch."""

Job = Callable[[], object]
"""A piece of work on memory, most of which is done without the GIL."""

T = TypeVar("T")

_helpers = Helpers(_THREADS_MAX - 1)
move_locked, _move_unlocked = ctypes.PyDLL(None).memmove, ctypes.CDLL(None).memmove
move_locked.argtypes = _move_unlocked.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
move_locked.restype = _move_unlocked.restype = None
_move_ranges = ctypes.CDLL(None).process_vm_readv
_move_ranges.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong]
_move_ranges.restype = ctypes.c_ssize_t
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_WRITABLE = 0x200
# Unlike `torch.set_num_threads`, OpenMP's call changes the calling thread alone.
_set_own_threads = ctypes.PyDLL(torch._C.__file__).omp_set_num_threads


class OneThread:
    """Within this block, torch runs the calling thread's operations on that thread alone."""

    def __enter__(self) -> None:
        self._threads = torch.get_num_threads()
        _set_own_threads(1)

    def __exit__(self, *_: object) -> None:
        _set_own_threads(self._threads)


class Join(NamedTuple):
    """`parts`, all 0-d or all 1-D, or a lone one of any rank, fill `out`."""

    parts: Sequence[torch.Tensor]
    out: torch.Tensor
    name: str = ""


class JoinError(RuntimeError):
    def __init__(self, join: Join, cause: Exception) -> None:
        super().__init__(str(cause))
        self.name = join.name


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
    if type(tensor) is not torch.Tensor or tensor.is_nested:
        return 0
    try:
        plain = tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj() and tensor.nbytes == nbytes
        if not plain or ((offset := tensor.storage_offset()) and tensor.data_ptr() == offset * tensor.itemsize):
            return 0  # a view of a storage that has been freed points to just its offset
        return tensor.data_ptr()
    except RuntimeError:  # it has no memory of its own
        return 0


def copy_all(moves: Sequence[Move], joins: Sequence[Join]) -> None:
    """However this ends, no thread touches the memory afterwards."""
    nbytes = sum([move[2] for move in moves] + [join.out.nbytes for join in joins])
    joins = [join if join.parts[0].ndim < 2 else _flat(join) for join in joins]
    if (threads := _threads_for(nbytes)) < 2:
        _work(deque(moves), deque(joins))
        return
    piece_bytes = max(_PIECE_BYTES_MIN, nbytes // (threads * _PIECES_PER_THREAD))
    move_queue = deque(piece for move in moves for piece in _move_pieces(move, piece_bytes))
    join_queue = deque(piece for join in joins for piece in _join_pieces(join, piece_bytes))
    _share(partial(_work, move_queue, join_queue), threads, [move_queue, join_queue])


def run_all(jobs: Sequence[Job], nbytes: int) -> None:
    """Likewise, for jobs that between them go through `nbytes`."""
    queue = deque(jobs)

    def work() -> None:
        while job := _take(queue):
            job()

    if queue:
        _share(work, min(len(jobs), _threads_for(nbytes)), [queue])


def _threads_for(nbytes: int) -> int:
    threads = nbytes // _BYTES_PER_THREAD_MIN
    return min(torch.get_num_threads(), _THREADS_MAX, threads) if threads > 1 else 1


def _share(work: Callable[[], None], threads: int, queues: list[deque[Any]]) -> None:
    locks, errors = [threading.Lock() for _ in range(threads - 1)], list[Exception]()
    try:
        for lock in locks:
            _helpers.start(partial(_help, work, lock, errors))
        work()
    finally:
        for queue in queues:
            queue.clear()
        _outlast(locks)
    if errors:
        raise errors[0]


def copy_in_kernel(moves: Sequence[Move]) -> bool:
    """Up to 1,024 moves in one call without the GIL, as a read of this process's memory. False if it is refused."""
    targets = array("Q", [word for target, _, nbytes in moves for word in (target, nbytes)])
    sources = array("Q", [word for _, source, nbytes in moves for word in (source, nbytes)])
    moved: int = _move_ranges(
        os.getpid(), targets.buffer_info()[0], len(moves), sources.buffer_info()[0], len(moves), 0
    )
    return moved == sum(targets[1::2])


def _move_pieces(move: Move, piece_bytes: int) -> list[Move]:
    target, source, nbytes = move
    step = round_up(-(-nbytes // max(1, nbytes // piece_bytes)), 4 * KiB)
    return [(target + at, source + at, min(step, nbytes - at)) for at in range(0, nbytes, step)]


def _flat(join: Join) -> Join:
    with OneThread():
        return Join([join.parts[0].reshape(-1)], join.out, join.name)


def _join_pieces(join: Join, piece_bytes: int) -> Iterator[Join]:
    parts, out, name = join
    if out.nbytes < 2 * piece_bytes or not parts[0].ndim or any(part.layout != torch.strided for part in parts):
        yield join
        return
    step, group, start, end = piece_bytes // out.element_size(), [], 0, 0
    for part in parts:
        for some in part.split(step) if part.numel() > step else (part,):
            group.append(some)
            end += some.numel()
            if end - start >= step:
                yield Join(group, out[start:end], name)
                group, start = [], end
    if end > start:
        yield Join(group, out[start:end], name)


def _take(queue: deque[T]) -> T | None:
    try:
        return queue.popleft() if queue else None
    except IndexError:  # another thread was first
        return None


def _work(moves: deque[Move], joins: deque[Join]) -> None:
    while move := _take(moves):
        (move_locked if move[2] < UNLOCKED_BYTES_MIN else _move_unlocked)(*move)
    if not joins:
        return
    with OneThread(), torch.inference_mode():  # the one mode that takes any tensor, whatever mode it was made in
        while join := _take(joins):
            try:
                (torch.cat if join.parts[0].ndim else torch.stack)(tuple(join.parts), out=join.out)
            except (RuntimeError, TypeError) as error:
                raise JoinError(join, error) from error


def _help(work: Callable[[], None], lock: threading.Lock, errors: list[Exception]) -> None:
    with lock:
        try:
            work()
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
