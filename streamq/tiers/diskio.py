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
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from streamq.errors import ProtocolError
from streamq.sizes import HUGE_PAGE_BYTES, KiB, MiB, round_up
from streamq.tiers.checksums import BlockSums, Check, block_sums, checksum, is_intact
from streamq.units import stripes
from streamq.units.format import ALIGN
from streamq.units.place import SUMMED_BYTES, Place

BLOCK = 4096
PRIVATE, BY_UMASK = 0o600, 0o666  # modes of new files
_SECTOR = 512
_SHORT_READ_BYTES = 64 * KiB  # below this, whole blocks would add much to a read
_UNBUFFERED_BYTES_MIN = stripes.IN_PLACE_BYTES_MIN  # less is packed together in a bounce buffer
_CHUNK_BYTES = 10 * MiB  # holds a group of small units with the gaps between them
_IOV_MAX = 1024
_OUT_OF_REACH = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EACCES, errno.EPERM, errno.ETIMEDOUT, errno.ENOTCONN}
_NO_WAIT = contextlib.nullcontext()
_ZEROS = memoryview(bytes(BLOCK))
_spare_buffers: deque[memoryview] = deque(maxlen=4)  # fresh pages cost more than the copy into them

Extent = tuple[int, int]  # an offset and a length
Turn = contextlib.AbstractContextManager[None]  # held while the disk works


def aligned_buffer(nbytes: int) -> memoryview:
    mapping = mmap.mmap(-1, round_up(max(nbytes, 1), BLOCK), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if nbytes >= HUGE_PAGE_BYTES:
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


def written_size_max(memory: memoryview, extents: Sequence[Extent]) -> int:
    """How far `write_units` may advance a file."""
    end = spare = 0
    for offset, nbytes in extents:
        end += (0 if spare else _padding(end, offset, nbytes)) + nbytes
        if growth := stripes.growth_max(memory[offset : offset + nbytes]):
            spare += growth + nbytes // _UNBUFFERED_BYTES_MIN * BLOCK
        elif spare and nbytes >= _UNBUFFERED_BYTES_MIN:
            spare += BLOCK
    return round_up(end + spare, BLOCK)


def write_units(
    path: str, at: int, segment: int, memory: memoryview, extents: Sequence[Extent], sync: bool, mode: int = PRIVATE
) -> list[Place]:
    """Write the units in page-aligned `memory` from block `at` on, in stripes where they have several."""
    places = []
    with _appending(path, at, sync, mode=mode) as fd, _scratch(_CHUNK_BYTES) as bounce:
        writer = _Writer(fd, at, bounce)
        for offset, nbytes in extents:
            unit = memory[offset : offset + nbytes]
            if (split := stripes.split(unit)) is not None:
                written = [(rows, writer.add(segment, pieces, unit, offset)) for rows, pieces in split]
                places.append(Place.of_stripes(written, round_up(nbytes, ALIGN), None))
            elif nbytes > SUMMED_BYTES:
                places.append(writer.add(segment, [b"", slice(0, nbytes)], unit, offset))
            else:
                writer.copy(_ZEROS[: _padding(writer.end, offset, nbytes)])
                places.append(Place(segment, writer.end, nbytes, checksum(unit)))
                writer.copy(unit)
        writer.finish()
    return places


class _Writer:
    """Appends to a file. Long runs go straight from their memory, and the rest through a bounce buffer."""

    def __init__(self, fd: int, at: int, bounce: memoryview) -> None:
        self.end = self._at = at
        self._fd, self._bounce = fd, bounce
        self._buffers: list[memoryview] = []
        self._filled = self._listed = 0  # of the bounce buffer

    def add(self, segment: int, pieces: list[bytes | slice], unit: memoryview, offset: int) -> Place:
        """The first slice keeps the position within a block that it has in memory, where `unit` is at `offset`."""
        head, start = pieces[0], self.end
        assert isinstance(head, bytes)
        if len(pieces) == 1:
            self.copy(view := memoryview(head))
            return Place(segment, start, len(head), 0, sums=block_sums(view))
        assert isinstance(pieces[1], slice)
        if not (padding := (offset + pieces[1].start - len(head) - start) % BLOCK) % ALIGN:
            self.copy(_ZEROS[:padding])
        start, sums = self.end, BlockSums()
        for piece in pieces:
            sums.update(view := unit[piece] if isinstance(piece, slice) else memoryview(piece))
            if isinstance(piece, slice) and not (offset + piece.start - self.end) % BLOCK:
                self._lend(view)
            else:
                self.copy(view)
        return Place(segment, start, self.end - start, 0, sums=sums.digest())

    def copy(self, data: memoryview) -> None:
        self.end += len(data)
        while len(data) > (room := len(self._bounce) - self._filled):
            self._bounce[self._filled :], data = data[:room], data[room:]
            self._filled += room
            self._flush()
        self._bounce[self._filled : self._filled + len(data)] = data
        self._filled += len(data)

    def finish(self) -> None:
        self.copy(_ZEROS[: -self.end % BLOCK])
        self._flush()

    def _lend(self, data: memoryview) -> None:
        head = -self.end % BLOCK
        tail = len(data) - (len(data) - head) % BLOCK
        self.copy(data[:head])
        self._buffers += self._bounce[self._listed : self._filled], data[head:tail]
        self._listed, self.end = self._filled, self.end + tail - head
        self.copy(data[tail:])

    def _flush(self) -> None:
        buffers = [*self._buffers, self._bounce[self._listed : self._filled]]
        _write(self._fd, buffers, self._at)
        self._at += sum(map(len, buffers))
        self._buffers, self._filled, self._listed = [], 0, 0


def read_units(path: str, places: Sequence[Place], memory: memoryview, turn: Turn = _NO_WAIT) -> list[bool]:
    """Read `to_read(places)` into page-aligned `memory`. Says which are intact. None of them has stripes."""
    start, nbytes = to_read(places)
    with _opened(path, os.O_RDONLY) as fd, turn:
        got = _read(fd, memory[:nbytes], start)
    spans = [(place.offset - start, place.offset - start + place.nbytes) for place in places]
    return [b <= got and is_intact(memory[a:b], place) for place, (a, b) in zip(places, spans, strict=True)]


def read_joined(
    path: str, units: Sequence[tuple[Sequence[Place], memoryview]], turn: Turn = _NO_WAIT
) -> tuple[list[int | None], int]:
    """Make each unit in its memory, of the parts given. All the parts ascend in the file.

    Returns each one's length, or None if a part is not intact; and how many bytes were read.
    """
    runs: list[list[Place]] = []
    for part in (part for parts, _ in units for part in parts):
        if not runs or part.offset - runs[-1][-1].offset - runs[-1][-1].nbytes >= BLOCK:
            runs.append([])
        runs[-1].append(part)
    extents, views, at = list(map(to_read, runs)), deque[memoryview | None](), 0
    with _scratch(sum(round_up(nbytes, BLOCK) for _, nbytes in extents)) as buffer:
        for run, (start, nbytes) in zip(runs, extents, strict=True):
            intact = read_units(path, run, buffer[at:], turn if len(runs) == 1 else _NO_WAIT)
            views += [
                buffer[at + part.offset - start :][: part.nbytes] if ok else None
                for part, ok in zip(run, intact, strict=True)
            ]
            at += round_up(nbytes, BLOCK)
        lengths = [_join([views.popleft() for _ in parts], memory) for parts, memory in units]
    return lengths, sum(nbytes for _, nbytes in extents)


def _join(parts: list[memoryview | None], memory: memoryview) -> int | None:
    if len(intact := [part for part in parts if part is not None]) < len(parts):
        return None
    if len(intact) == 1 and len(intact[0]) <= len(memory):
        memory[: len(intact[0])] = intact[0]
        return len(intact[0])
    try:
        return stripes.join(intact, memory)
    except ProtocolError:
        return None


def read_unit(path: str, place: Place) -> memoryview | None:
    """One unit, in a buffer of its own. None if it is not intact."""
    if place.stripes:
        (length,), _ = read_joined(path, [(place.parts(), buffer := aligned_buffer(place.unit_bytes))])
        return None if length is None else buffer[:length]
    start, nbytes = to_read([place])
    buffer = aligned_buffer(nbytes)
    return buffer[place.offset - start :][: place.nbytes] if read_units(path, [place], buffer)[0] else None


def verify_units(
    path: str, places: Sequence[Place], sink: Callable[[memoryview, int], None] | None = None
) -> list[Place | None]:
    """What is intact of some neighbouring units, as by `Place.only`. `sink` gets their cover, a chunk at a time."""
    (start, nbytes), parts_of = cover(places), [place.parts() for place in places]
    waiting = deque(part for parts in parts_of for part in parts)
    check, intact, size = Check(waiting[0]), set(), _size(path)  # it may be far shorter than the places say
    with _scratch(_CHUNK_BYTES) as buffer:
        for at in range(start, start + nbytes, _CHUNK_BYTES):
            chunk = buffer[: min(start + nbytes - at, _CHUNK_BYTES)]
            if at >= size or not (got := _salvage(path, chunk, at)):
                break
            while waiting and (first := waiting[0].offset - at) < got:
                chunk_has_all = first + waiting[0].nbytes <= got
                check.update(chunk[max(first, 0) : max(min(first + waiting[0].nbytes, got), 0)])
                if not chunk_has_all:
                    break
                part = waiting.popleft()
                if check.passes():
                    intact.add(id(part))
                check = Check(waiting[0]) if waiting else check
            if sink is not None:
                sink(chunk, at - start)
    return [
        place.only(part for part in parts if id(part) in intact) for place, parts in zip(places, parts_of, strict=True)
    ]


def copy_units(
    source: str, places: Sequence[Place], path: str, at: int, sync: bool, mode: int = PRIVATE
) -> list[Place | None]:
    """Copy the cover of `places` to block `at` of another file. Says what is intact in the source."""
    with _appending(path, at, sync, mode=mode) as fd:
        return verify_units(source, places, lambda chunk, done: _write(fd, [chunk], at + done))


def _salvage(path: str, memory: memoryview, at: int) -> int:
    """Read, with zeros for the blocks that cannot be. Returns how far the file goes."""
    try:
        with _opened(path, os.O_RDONLY) as fd:
            return _read(fd, memory, at)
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
        yield aligned_buffer(nbytes)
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
