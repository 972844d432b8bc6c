"""Joins host tensors end to end without the GIL, on several cores if there is enough to copy.

torch's own worker threads are kept out of it. They meet at a barrier after each tensor, so on a busy host a copy of
1 MB can take 10 ms; they spin afterwards; and once they have run, a forked child hangs at its first use of them.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from streamq.sizes import KiB, MiB

_THREADS_MAX = 8  # more gain little, as the memory bus is full
_BYTES_PER_THREAD_MIN = 2 * MiB
_PIECE_BYTES_MIN = MiB
_PIECES_PER_THREAD = 8  # so that a thread which starts late, or loses its core, delays the others little
_LOCKED_BYTES_MAX = 512 * KiB

_memmove = ctypes.PyDLL(None).memmove
_memmove.argtypes, _memmove.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t], None


def _find_thread_setter() -> Callable[[int], object]:
    """Unlike `torch.set_num_threads`, OpenMP's call changes the calling thread alone."""
    try:
        return ctypes.PyDLL(torch._C.__file__).omp_set_num_threads
    except (AttributeError, OSError):  # a build without OpenMP
        return int


_set_own_threads = _find_thread_setter()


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


def copy_small(tensor: torch.Tensor, memory: memoryview) -> bool:
    """Fill `memory` from a small, plain tensor, at a fifth of the cost of a call into torch. False if it is not one."""
    if len(memory) > _LOCKED_BYTES_MAX or type(tensor) is not torch.Tensor or tensor.is_nested:
        return False
    try:
        plain = tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj() and tensor.nbytes == len(memory)
        if not (plain and (source := tensor.data_ptr())):
            return False
    except RuntimeError:  # it has no memory of its own
        return False
    _memmove(ctypes.addressof(ctypes.c_char.from_buffer(memory)), source, len(memory))
    return True


def join_all(joins: Sequence[Join], nbytes: int) -> None:
    """`nbytes` is about their total. However this ends, no thread touches the tensors afterwards."""
    if not joins:
        return
    threads = min(torch.get_num_threads(), _THREADS_MAX, nbytes // _BYTES_PER_THREAD_MIN)
    joins = [join if join.parts[0].ndim < 2 else _flat(join) for join in joins]
    if threads < 2:
        _work(deque(joins))
        return
    piece_bytes = max(_PIECE_BYTES_MIN, nbytes // (threads * _PIECES_PER_THREAD))
    queue = deque(piece for join in joins for piece in _pieces(join, piece_bytes))
    locks, errors = [_thread.allocate_lock() for _ in range(threads - 1)], list[Exception]()
    try:
        with contextlib.suppress(RuntimeError):  # no more threads can be started
            for lock in locks:  # `threading` would wait for each to get a core
                _thread.start_new_thread(_help, (queue, lock, errors))
        _work(queue)
    finally:
        queue.clear()
        _outlast(locks)
    if errors:
        raise errors[0]


def _flat(join: Join) -> Join:
    with OneThread():
        return Join([join.parts[0].reshape(-1)], join.out, join.name)


def _pieces(join: Join, piece_bytes: int) -> Iterator[Join]:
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


def _work(queue: deque[Join]) -> None:
    with OneThread(), torch.inference_mode():  # the one mode that takes any tensor, whatever mode it was made in
        while queue:
            try:
                parts, out, _ = join = queue.popleft()
            except IndexError:  # another thread was first
                break
            try:
                (torch.cat if parts[0].ndim else torch.stack)(tuple(parts), out=out)
            except (RuntimeError, TypeError) as error:
                raise JoinError(join, error) from error


def _help(queue: deque[Join], lock: _thread.LockType, errors: list[Exception]) -> None:
    with lock:
        try:
            if queue:
                _work(queue)
        except Exception as error:  # noqa: BLE001 - it is raised in the caller's thread
            errors.append(error)


def _outlast(locks: list[_thread.LockType]) -> None:
    """Wait for the helpers that are at work, even through Ctrl-C. One that has yet to start will find nothing to do."""
    try:
        for lock in locks:
            with lock:
                pass
    except BaseException:
        _outlast(locks)
        raise
