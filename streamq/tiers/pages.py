"""Maps an arena, with the system calls that Python lacks, or that some builds of it do, such as conda's."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import mmap
import os

from streamq.errors import CapacityError
from streamq.sizes import HUGE_PAGE_BYTES, format_size

MADV_COLLAPSE = 25  # Linux 6.1. It gives shared memory huge pages though `shmem_enabled` is at its default, `never`.
_MAP_FIXED = 0x10
_MFD_CLOEXEC, _MFD_HUGETLB = 0x1, 0x4
_FLAGS = mmap.MAP_SHARED | 0x4000  # MAP_NORESERVE: without it, mapping hugetlb pages would claim the whole span

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = _libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.memfd_create.argtypes = [ctypes.c_char_p, ctypes.c_uint]


def _check(result: int) -> None:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def advise(memory: memoryview, advice: int) -> None:
    _check(_libc.madvise(address_of(memory), len(memory), advice))


def write_protect(memory: memoryview) -> None:
    _check(_libc.mprotect(address_of(memory), len(memory), mmap.PROT_READ))


def _refusal(nbytes: int, error: OSError, limit: str) -> CapacityError:
    return CapacityError(
        f"the arena needs {format_size(nbytes)} of address space, only a part of it memory, and cannot have it "
        f"({error.strerror}): raise `ulimit {limit}`, or lower memory="
    )


def memory_file(label: str, *, hugetlb: bool = False) -> int:
    """The descriptor of an empty file in memory, which has no path. Its `label` shows in /proc."""
    _check(fd := _libc.memfd_create(label.encode(), _MFD_CLOEXEC | _MFD_HUGETLB * hugetlb))
    return int(fd)


def size_arena(fd: int, nbytes: int) -> None:
    """The file is a huge page longer than the arena, which leaves `map_arena` room to align it."""
    try:
        os.ftruncate(fd, nbytes + HUGE_PAGE_BYTES)
    except OSError as error:
        raise _refusal(nbytes, error, "-f") from error


def map_arena(fd: int, nbytes: int) -> memoryview:
    """It starts on a huge page's boundary, or the kernel would map the file's huge pages as 512 small ones each."""
    try:
        room = memoryview(mmap.mmap(fd, nbytes + HUGE_PAGE_BYTES, flags=_FLAGS))
    except OSError as error:
        raise _refusal(nbytes, error, "-n" if error.errno == errno.EMFILE else "-v") from error
    skip = -address_of(room) % HUGE_PAGE_BYTES
    memory = room[skip : skip + nbytes]
    if skip:
        _check(_libc.mmap(address_of(memory), nbytes, mmap.PROT_READ | mmap.PROT_WRITE, _FLAGS | _MAP_FIXED, fd, 0))
    advise(room, mmap.MADV_DONTDUMP)  # a core dump would fill in and write out the whole span
    with contextlib.suppress(OSError):  # a hint, which a kernel may not know
        advise(memory, mmap.MADV_HUGEPAGE)
    return memory
