"""Blocking file operations, for worker threads. Every call that changes the disk is here.

Units bypass the page cache: it would double the memory that a spill is meant to give back, and costs a copy. Where
a file system refuses direct I/O, the cache is used, and emptied after each transfer.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence

import xxhash

from streamq.sizes import HUGE_PAGE_BYTES, KiB, MiB, round_up
from streamq.units.place import Place

BLOCK = 4096
PRIVATE, BY_UMASK = 0o600, 0o666  # modes of new files
_UNBUFFERED_BYTES_MIN = 64 * KiB  # smaller units are packed together in a bounce buffer
_CHUNK_BYTES = 10 * MiB  # holds a group of small units with the gaps between them
_IOV_MAX = 1024
_HASH_UNLOCKED_BYTES_MIN = 512 * KiB  # getting the GIL back from a busy loop takes longer than hashing less
_OUT_OF_REACH = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EACCES, errno.EPERM, errno.ETIMEDOUT, errno.ENOTCONN}
_NO_WAIT = contextlib.nullcontext()

Extent = tuple[int, int]  # an offset and a length
Turn = contextlib.AbstractContextManager[None]  # held while the disk works


def checksum(data: bytes | memoryview, seed: int = 0) -> int:
    if len(data) < _HASH_UNLOCKED_BYTES_MIN:
        return xxhash.xxh3_64_intdigest(data, seed)
    digest = xxhash.xxh3_64(seed=seed)
    digest.update(data)  # unlike the one-shot form, this lets go of the GIL
    return digest.intdigest()


def aligned_buffer(nbytes: int) -> memoryview:
    mapping = mmap.mmap(-1, round_up(max(nbytes, 1), BLOCK), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if nbytes >= HUGE_PAGE_BYTES:
        with contextlib.suppress(OSError):  # a hint: faulting small pages in is slower than the disk
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


def cover(places: Sequence[Place]) -> Extent:
    """The whole blocks that hold some neighbouring units."""
    start = places[0].offset // BLOCK * BLOCK
    return start, round_up(places[-1].offset + places[-1].nbytes, BLOCK) - start


def written_size(extents: Sequence[Extent]) -> int:
    """How far `write_units` advances a file."""
    end = 0
    for offset, nbytes in extents:
        end += _padding(end, offset, nbytes) + nbytes
    return round_up(end, BLOCK)


def write_units(
    path: str, at: int, memory: memoryview, extents: Sequence[Extent], sync: bool, mode: int = PRIVATE
) -> list[tuple[int, int]]:
    """Write extents of page-aligned `memory` from block `at` on. Returns each one's offset and checksum.

    A large unit keeps its position within a block, so all but its first and last block go straight from `memory`.
    """
    bounce = aligned_buffer(sum(2 * BLOCK + min(nbytes, _UNBUFFERED_BYTES_MIN) for _, nbytes in extents))
    buffers: list[memoryview] = []
    results = []
    end = filled = sent = 0
    for offset, nbytes in extents:
        padding = _padding(end, offset, nbytes)
        unit = memory[offset : offset + nbytes]
        results.append((at + end + padding, checksum(unit)))
        end += padding + nbytes
        filled += padding
        if nbytes >= _UNBUFFERED_BYTES_MIN:
            head = -offset % BLOCK
            tail = head + (nbytes - head) // BLOCK * BLOCK
            bounce[filled : filled + head] = unit[:head]
            buffers += bounce[sent : filled + head], unit[head:tail]
            sent = filled = filled + head
            unit = unit[tail:]
        bounce[filled : filled + len(unit)] = unit
        filled += len(unit)
    buffers.append(bounce[sent : round_up(filled, BLOCK)])
    with _appending(path, at, sync, mode=mode) as fd:
        _write(fd, buffers, at)
    return results


def read_units(path: str, places: Sequence[Place], memory: memoryview, turn: Turn = _NO_WAIT) -> list[bool]:
    """Read the cover of `places` into page-aligned `memory`. Says which are intact."""
    start, nbytes = cover(places)
    with _opened(path, os.O_RDONLY) as fd, turn:
        got = _read(fd, memory[:nbytes], start)
    spans = [(place.offset - start, place.offset - start + place.nbytes) for place in places]
    return [b <= got and checksum(memory[a:b]) == place.checksum for place, (a, b) in zip(places, spans, strict=True)]


def read_unit(path: str, place: Place) -> memoryview | None:
    """One unit, in a buffer of its own. None if it is not intact."""
    start, nbytes = cover([place])
    buffer = aligned_buffer(nbytes)
    return buffer[place.offset - start :][: place.nbytes] if read_units(path, [place], buffer)[0] else None


def salvage_units(path: str, places: Sequence[Place], memory: memoryview, turn: Turn = _NO_WAIT) -> list[bool]:
    """As `read_units`, but a unit that cannot be read is not intact, and a bad block costs no other."""
    try:
        return read_units(path, places, memory, turn)
    except OSError as error:
        if not _is_damage(error):
            raise
    if len(places) == 1:
        return [False]
    start, intact = cover(places)[0], []
    for place in places:  # neighbours share blocks, and a failed read may spoil what an earlier one brought
        first, nbytes = cover([place])
        buffer = aligned_buffer(nbytes)
        intact += salvage_units(path, [place], buffer)
        memory[place.offset - start :][: place.nbytes] = buffer[place.offset - first :][: place.nbytes]
    return intact


def verify_units(
    path: str, places: Sequence[Place], sink: Callable[[memoryview, int], None] | None = None
) -> list[bool]:
    """Say which of some neighbouring units are intact, a chunk at a time. `sink` gets the chunks of their cover."""
    start, nbytes = cover(places)
    buffer = aligned_buffer(min(nbytes, _CHUNK_BYTES))
    if nbytes <= _CHUNK_BYTES:
        intact = salvage_units(path, places, buffer)
        if sink is not None:
            sink(buffer, 0)
        return intact
    digests = [xxhash.xxh3_64() for _ in places]
    for done in range(0, nbytes, _CHUNK_BYTES):
        chunk = buffer[: nbytes - done]
        try:
            with _opened(path, os.O_RDONLY) as fd:
                got = _read(fd, chunk, start + done)
        except OSError as error:
            if not _is_damage(error):
                raise
            return [False] * len(places)
        if not got:  # the file is shorter than the places say, by however much
            break
        for place, digest in zip(places, digests, strict=True):
            first = place.offset - start - done
            digest.update(chunk[max(first, 0) : max(min(first + place.nbytes, got), 0)])
        if sink is not None:
            sink(chunk, done)
    return [digest.intdigest() == place.checksum for place, digest in zip(places, digests, strict=True)]


def copy_units(source: str, places: Sequence[Place], path: str, at: int, sync: bool, mode: int = PRIVATE) -> list[bool]:
    """Copy the cover of `places` to block `at` of another file. Says which are intact."""
    with _appending(path, at, sync, mode=mode) as fd:
        return verify_units(source, places, lambda chunk, done: _write(fd, [chunk], at + done))


def _is_damage(error: OSError) -> bool:
    """Whether a failed read says that the data is gone, and not that this process cannot get at it for now."""
    return error.errno not in _OUT_OF_REACH


def append(path: str, at: int, data: bytes, sync: bool) -> None:
    """Write through the page cache, for small records. At 0 this starts the file afresh."""
    with _appending(path, at, sync, direct=False) as fd:
        _write(fd, [memoryview(data)], at)


def overwrite(path: str, at: int, data: bytes) -> None:
    """It reaches the disk with the file's next sync, if not before."""
    with _opened(path, os.O_WRONLY, direct=False) as fd:
        _write(fd, [memoryview(data)], at)


def rewrite(path: str, data: bytes, mode: int) -> None:
    """A crash leaves the old file or the new one."""
    remove(draft := path + ".new")
    with _appending(draft, 0, True, direct=False, mode=mode) as fd:
        _write(fd, [memoryview(data)], 0)
    replace(draft, path)
    sync_directory(os.path.dirname(path))


def link(source: str, path: str) -> None:
    os.link(source, path)


def create(path: str, mode: int) -> None:
    """An empty file, whose name survives a power loss."""
    with _opened(path, os.O_WRONLY | os.O_CREAT, direct=False, mode=mode):
        sync_directory(os.path.dirname(path))


def replace(source: str, path: str) -> None:
    os.replace(source, path)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def make_directory(path: str) -> None:
    if not os.path.isdir(path):
        make_directory(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
        sync_directory(os.path.dirname(path))


def sync_file(path: str) -> None:
    with _opened(path, os.O_WRONLY, direct=False) as fd:
        os.fdatasync(fd)


def sync_directory(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def lock_directory(path: str, patience_s: float, *, shared: bool = False) -> int | None:
    """A descriptor that holds the lock until it is closed or its process dies; None if another process has it."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    deadline = time.monotonic() + patience_s
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                return os.dup(fd)
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.02)
    finally:
        os.close(fd)


def free_bytes(path: str) -> int:
    stats = os.statvfs(path)
    return stats.f_bavail * stats.f_frsize


def _padding(end: int, offset: int, nbytes: int) -> int:
    return (offset - end) % BLOCK if nbytes >= _UNBUFFERED_BYTES_MIN else 0


@contextlib.contextmanager
def _appending(path: str, at: int, sync: bool, direct: bool = True, mode: int = PRIVATE) -> Iterator[int]:
    with _opened(path, os.O_WRONLY | (0 if at else os.O_CREAT | os.O_TRUNC), direct, mode) as fd:
        try:
            yield fd
            if sync:
                os.fdatasync(fd)
        except OSError:
            with contextlib.suppress(OSError):  # give back what a partial write took of a full disk
                os.ftruncate(fd, at)
            raise
    if sync and not at:
        sync_directory(os.path.dirname(path))


@contextlib.contextmanager
def _opened(path: str, flags: int, direct: bool = True, mode: int = PRIVATE) -> Iterator[int]:
    fd = os.open(path, flags, mode)
    try:
        if direct:
            with contextlib.suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
        yield fd
        if direct and not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            if flags & os.O_WRONLY:
                os.fdatasync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(fd)


def _transfer(call: Callable[[int, list[memoryview], int], int], fd: int, buffers: list[memoryview], at: int) -> int:
    try:
        return call(fd, buffers, at)
    except OSError as error:  # the device wants another alignment, or a short transfer has left us between blocks
        if error.errno != errno.EINVAL or not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            raise
    fcntl.fcntl(fd, fcntl.F_SETFL, 0)
    return call(fd, buffers, at)


def _write(fd: int, buffers: list[memoryview], at: int) -> None:
    buffers = [buffer for buffer in buffers if len(buffer)]
    while buffers:
        done = _transfer(os.pwritev, fd, buffers[:_IOV_MAX], at)
        at += done
        while buffers and done >= len(buffers[0]):
            done -= len(buffers.pop(0))
        if done:
            buffers[0] = buffers[0][done:]


def _read(fd: int, memory: memoryview, at: int) -> int:
    got = 0
    while got < len(memory) and (more := _transfer(os.preadv, fd, [memory[got:]], at + got)):
        got += more
    return got
