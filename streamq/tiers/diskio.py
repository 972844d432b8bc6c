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
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import eq

from streamq.deadlines import retry
from streamq.errors import ProtocolError
from streamq.sizes import HUGE_PAGE_BYTES, KiB, MiB, round_up
from streamq.tiers.checksums import Check, block_sums, checksum, is_intact
from streamq.units.cut import join
from streamq.units.format import ALIGN, UnitView, table_at
from streamq.units.place import BY_BLOCK_BYTES_MIN, STRIPE, SUMMED_BYTES, Place
from streamq.units.stripes import checksums as stripe_checksums
from streamq.units.stripes import stripes_of

BLOCK = 4096
PRIVATE, BY_UMASK = 0o600, 0o666  # modes of new files
_SECTOR = 512
_SHORT_READ_BYTES = 64 * KiB  # below this, whole blocks would add much to a read
_UNBUFFERED_BYTES_MIN = 64 * KiB  # smaller units are packed together in a bounce buffer
_CHUNK_BYTES = 10 * MiB  # holds a group of small units with the gaps between them
_IOV_MAX = 1024
_OUT_OF_REACH = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EACCES, errno.EPERM, errno.ETIMEDOUT, errno.ENOTCONN}
_NO_WAIT = contextlib.nullcontext()
_ZEROS = memoryview(bytes(BLOCK))
_spare_buffers: deque[memoryview] = deque(maxlen=8)  # fresh pages cost more than the copy into them

Extent = tuple[int, int]  # an offset and a length
Turn = contextlib.AbstractContextManager[None]  # held while the disk works


def aligned_buffer(nbytes: int, *, sparse: bool = False) -> memoryview:
    """Only a few parts of a `sparse` one will be used."""
    mapping = mmap.mmap(-1, round_up(max(nbytes, 1), BLOCK), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if nbytes >= HUGE_PAGE_BYTES and not sparse:
        with contextlib.suppress(OSError):  # a hint: faulting small pages in is slower than the disk
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


def cover(places: Sequence[Place], block: int = BLOCK) -> Extent:
    """The whole blocks that hold some neighbouring units."""
    start = places[0].offset // block * block
    return start, round_up(places[-1].offset + places[-1].nbytes, block) - start


def to_read(places: Sequence[Place]) -> Extent:
    """Their `cover`, but in sectors if it is short."""
    extent = cover(places)
    return cover(places, _SECTOR) if extent[1] < _SHORT_READ_BYTES else extent


def written_size(extents: Sequence[Extent]) -> int:
    """How far `write_units` advances a file."""
    end = 0
    for offset, nbytes in extents:
        end += _padding(end, offset, nbytes) + nbytes
    return round_up(end, BLOCK)


def write_units(
    path: str, at: int, segment: int, memory: memoryview, extents: Sequence[Extent], sync: bool, mode: int = PRIVATE
) -> list[Place]:
    """Write extents of page-aligned `memory` from block `at` on.

    A large unit keeps its position within a block, so all but its first and last block go straight from `memory`.
    """
    bounce = aligned_buffer(sum(2 * BLOCK + min(nbytes, _UNBUFFERED_BYTES_MIN) for _, nbytes in extents))
    buffers: list[memoryview] = []
    places = []
    end = filled = sent = 0
    for offset, nbytes in extents:
        padding = _padding(end, offset, nbytes)
        unit = memory[offset : offset + nbytes]
        places.append(_place_of(unit, segment, at + end + padding))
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
    return places


def _place_of(unit: memoryview, segment: int, offset: int) -> Place:
    stripes = stripes_of(unit)
    if len(unit) <= max(BY_BLOCK_BYTES_MIN * (len(stripes) // STRIPE.size), SUMMED_BYTES):
        return Place(segment, offset, len(unit), checksum(unit), stripes=stripes)
    return Place(segment, offset, len(unit), 0, sums=block_sums(unit), stripes=stripes)


def read_into(path: str, memory: memoryview, at: int) -> int:
    """Whole blocks, unchecked. Returns how many bytes there were."""
    with _opened(path, os.O_RDONLY) as fd:
        return _read(fd, memory, at)


def read_units(path: str, places: Sequence[Place], memory: memoryview, turn: Turn = _NO_WAIT) -> list[bool]:
    """Read `to_read(places)` into page-aligned `memory`. Says which are intact. None of them is partial."""
    start, nbytes = to_read(places)
    with _opened(path, os.O_RDONLY) as fd, turn:
        got = _read(fd, memory[:nbytes], start)
    spans = [(place.offset - start, place.offset - start + place.nbytes) for place in places]
    return [b <= got and is_intact(memory[a:b], place) for place, (a, b) in zip(places, spans, strict=True)]


def read_stripes(path: str, wanted: Sequence[tuple[Place, memoryview]]) -> tuple[list[int | None], int]:
    """Make a unit of each of some partial places of one stored unit, in the memory given.

    Returns each one's length, or None if it is not intact; and how many bytes were read.
    """
    runs_of, nbytes = [place.runs() for place, _ in wanted], sum(len(memory) for _, memory in wanted)
    with _opened(path, os.O_RDONLY) as fd, _scratch(cover([wanted[0][0]])[1]) as buffer:
        unit = _Sectors(fd, wanted[0][0], buffer)
        try:
            view = unit.view(sorted(run[:2] for runs in runs_of for run in runs), nbytes)
        except ProtocolError:
            return [None] * len(wanted), unit.read_bytes
        lengths: list[int | None] = []
        for runs, (_, memory) in zip(runs_of, wanted, strict=True):
            try:
                intact = all(_check_stripes(view, runs))
                lengths.append(join([(view, a, b - a) for a, b, _ in runs], memory) if intact else None)
            except ProtocolError:
                lengths.append(None)
    return lengths, unit.read_bytes


class _Sectors:
    """A stored unit, of which only some sectors are read into `memory`. They are not checked."""

    def __init__(self, fd: int, place: Place, buffer: memoryview) -> None:
        self._fd, self._buffer, self._start, self._skip = fd, buffer, cover([place])[0], place.offset % BLOCK
        self._front = 0  # the buffer is filled up to here
        self.memory = buffer[self._skip : self._skip + place.nbytes]
        self.read_bytes = 0

    def view(self, runs: list[tuple[int, int]], nbytes: int) -> UnitView:
        """With its head and the cells of some runs of rows, which ascend, and take about `nbytes`."""
        self._fill([(0, max(nbytes // 8, ALIGN))])  # most often this has the whole table, which saves two reads
        self._fill([(0, table_at(self.memory))])
        view, at = UnitView(self.memory), table_at(self.memory)
        if runs[-1][1] > view.rows:
            raise ProtocolError("malformed unit: it has too few rows")
        entries = [(base + a, base + b) for base in range(0, len(view.table), view.stride) for a, b in runs]
        self._fill([(at + 8 * a, at + 8 * b + 8) for a, b in entries])
        self._fill(sorted((view.table[a], view.table[b]) for a, b in entries))
        return view

    def _fill(self, spans: list[tuple[int, int]]) -> None:
        merged: list[list[int]] = []
        for start, end in spans:
            first = max((self._skip + start) // _SECTOR * _SECTOR, self._front)
            last = round_up(self._skip + min(end, len(self.memory)), _SECTOR)
            if merged and first <= merged[-1][1] + _SECTOR:
                merged[-1][1] = max(merged[-1][1], last if start < end else 0)
            elif start < end and first < last:
                merged.append([first, last])
        for first, last in merged:
            self.read_bytes += _read(self._fd, self._buffer[first:last], self._start + first)
            if first <= self._front + self._skip:
                self._front = last


def _check_stripes(view: UnitView, runs: list[tuple[int, int, int]]) -> list[bool]:
    firsts, ends, sums = zip(*runs, strict=True)
    if ends[-1] > view.rows:
        raise ProtocolError("malformed unit: it has too few rows")
    return list(map(eq, stripe_checksums(view, firsts, ends), sums))


def read_unit(path: str, place: Place) -> memoryview | None:
    """One unit, in a buffer of its own. None if it is not intact."""
    if place.partial:
        (length,), _ = read_stripes(path, [(place, buffer := aligned_buffer(place.unit_bytes))])
        return None if length is None else buffer[:length]
    start, nbytes = to_read([place])
    buffer = aligned_buffer(nbytes)
    return buffer[place.offset - start :][: place.nbytes] if read_units(path, [place], buffer)[0] else None


def verify_units(path: str, places: Sequence[Place]) -> list[Place | None]:
    """What is intact of each of some neighbouring units: its own place, a partial one, or nothing."""
    return [place if ok else _intact_stripes(path, place, 0) for place, ok in _scan(path, places, None)]


def copy_units(
    source: str, places: Sequence[Place], path: str, at: int, sync: bool, mode: int = PRIVATE
) -> list[Place | None]:
    """Copy the cover of `places` to block `at` of another file. Says what is intact, as `verify_units` does."""
    with _appending(path, at, sync, mode=mode) as fd:
        verdicts = _scan(source, places, lambda chunk, done: _write(fd, [chunk], at + done))
    return [place if ok else _intact_stripes(path, place, at - cover(places)[0]) for place, ok in verdicts]


def _scan(
    path: str, places: Sequence[Place], sink: Callable[[memoryview, int], None] | None
) -> list[tuple[Place, bool]]:
    """Whether each is wholly intact. `sink` gets their cover, a chunk at a time."""
    (start, nbytes), checks = cover(places), list(map(Check, places))
    with _scratch(_CHUNK_BYTES) as buffer:
        for at in range(start, min(start + nbytes, _size(path)), _CHUNK_BYTES):  # the file may be far shorter
            got = _salvage(path, chunk := buffer[: min(start + nbytes - at, _CHUNK_BYTES)], at)
            for place, check in zip(places, checks, strict=True):
                first = place.offset - at
                check.update(chunk[max(first, 0) : max(min(first + place.nbytes, got), 0)])
            if sink is not None:
                sink(chunk[: round_up(got, BLOCK)], at - start)
    return [(place, check.passes() and not place.partial) for place, check in zip(places, checks, strict=True)]


def _intact_stripes(path: str, place: Place, shift: int) -> Place | None:
    """The unit is `shift` bytes further on in this file than its place says."""
    start, nbytes = cover([place])
    if not place.stripes or (nbytes := min(nbytes, round_up(_size(path), BLOCK) - start - shift)) <= 0:
        return None
    _salvage(path, buffer := aligned_buffer(nbytes), start + shift)
    try:
        verdicts = _check_stripes(UnitView(buffer[place.offset - start :][: place.nbytes]), place.runs())
    except ProtocolError:
        return None
    if place.partial and all(verdicts):
        return place
    return place.only(index for index, ok in enumerate(verdicts) if ok) if any(verdicts) else None


def _salvage(path: str, memory: memoryview, at: int) -> int:
    """Read, with zeros for the blocks that cannot be. Returns how far the file goes."""
    try:
        return read_into(path, memory, at)
    except FileNotFoundError:
        return 0
    except OSError as error:
        if not is_damage(error):
            raise
    if len(memory) <= BLOCK:
        memory[:] = _ZEROS[: len(memory)]
        return len(memory)
    half = round_up(len(memory) // 2, BLOCK)
    got = _salvage(path, memory[:half], at)
    return got if got < half else half + _salvage(path, memory[half:], at + half)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError as error:
        if not is_damage(error):
            raise
        return 0


@contextlib.contextmanager
def _scratch(nbytes: int) -> Iterator[memoryview]:
    if nbytes > _CHUNK_BYTES:
        yield aligned_buffer(nbytes, sparse=True)
        return
    try:
        buffer = _spare_buffers.pop()
    except IndexError:
        buffer = aligned_buffer(_CHUNK_BYTES)
    yield buffer
    _spare_buffers.append(buffer)


def is_damage(error: OSError) -> bool:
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
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
    try:
        retry(lambda: fcntl.flock(fd, mode), patience_s, lambda error: isinstance(error, BlockingIOError))
        return os.dup(fd)
    except BlockingIOError:
        return None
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
