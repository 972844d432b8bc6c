"""Segment files, below the engine."""

import errno
import os
import random

import pytest

from streamq.tiers import diskio
from streamq.units.place import Place
from tests.tiers.helpers import MiB


def write(path, sizes, seed=0):
    memory, extents, rng = diskio.aligned_buffer(sum(sizes) + 4096 * len(sizes)), [], random.Random(seed)
    memory[:] = rng.randbytes(len(memory))
    for size in sizes:
        extents.append((sum(extents[-1] if extents else ()) + 64 * rng.randrange(64), size))
    written = diskio.write_units(str(path), 0, memory, extents, False)
    assert path.stat().st_size == diskio.written_size(extents)
    places = [Place(0, at, size, checksum) for (at, checksum), size in zip(written, sizes, strict=True)]
    return places, [bytes(memory[at : at + size]) for at, size in extents]


@pytest.mark.parametrize("seed", range(8))
def test_units_of_any_size_and_alignment_are_stored_exactly(tmp_path, seed):
    sizes = random.Random(seed).choices([64, 4032, 4096, 65472, 65536, 65600, MiB, 11 * MiB], [9] * 7 + [1], k=12)
    places, units = write(tmp_path / "a", sizes, seed)
    assert all(diskio.copy_units(str(tmp_path / "a"), places, str(tmp_path / "b"), 0, True))
    data = (tmp_path / "b").read_bytes()
    assert [data[place.offset :][: place.nbytes] for place in places] == units


def test_an_unreadable_block_costs_only_the_units_in_it(tmp_path, monkeypatch):
    places, units = write(tmp_path / "a", [3072] * 6)

    def preadv(fd, buffers, at, real=os.preadv):
        if at <= 4096 < at + len(buffers[0]):
            raise OSError(errno.EIO, "bad block")
        return real(fd, buffers, at)

    monkeypatch.setattr(os, "preadv", preadv)
    memory = diskio.aligned_buffer(diskio.cover(places)[1])
    assert diskio.salvage_units(str(tmp_path / "a"), places, memory) == [True, False, False, True, True, True]
    assert all(memory[places[i].offset :][:3072] == units[i] for i in (0, 3, 4, 5))


def test_a_shortage_of_descriptors_is_not_taken_for_damage(tmp_path, monkeypatch):
    places, _ = write(tmp_path / "a", [64])

    def refuse(*_):
        raise OSError(errno.EMFILE, "too many open files")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="too many"):
        patch.setattr(os, "open", refuse)
        diskio.verify_units(str(tmp_path / "a"), places)
