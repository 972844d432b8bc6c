"""Segment files, below the engine."""

import errno
import os
import random

import pytest

from streamq.tiers import diskio
from streamq.units.format import Blueprint, Column, Kind, UnitView, layout_of
from tests.tiers.helpers import KiB, MiB, flip_byte


def write(path, sizes, seed=0):
    memory, extents, rng = diskio.aligned_buffer(sum(sizes) + 4096 * len(sizes)), [], random.Random(seed)
    memory[:] = rng.randbytes(len(memory))
    for size in sizes:
        extents.append((sum(extents[-1] if extents else ()) + 64 * rng.randrange(64), size))
    places = diskio.write_units(str(path), 0, 0, memory, extents, False)
    assert path.stat().st_size == diskio.written_size(extents)
    return places, [bytes(memory[at : at + size]) for at, size in extents]


@pytest.mark.parametrize("seed", range(8))
def test_units_of_any_size_and_alignment_are_stored_exactly(tmp_path, seed):
    sizes = random.Random(seed).choices([64, 4032, 4096, 65472, 65536, 65600, MiB, 11 * MiB], [9] * 7 + [1], k=12)
    places, units = write(tmp_path / "a", sizes, seed)
    assert diskio.copy_units(str(tmp_path / "a"), places, str(tmp_path / "b"), 0, True) == places
    data = (tmp_path / "b").read_bytes()
    assert [data[place.offset :][: place.nbytes] for place in places] == units


def test_an_unreadable_block_costs_only_the_units_in_it(tmp_path, monkeypatch):
    places, _ = write(tmp_path / "a", [3072] * 6)

    def preadv(fd, buffers, at, real=os.preadv):
        if at <= 4096 < at + len(buffers[0]):
            raise OSError(errno.EIO, "bad block")
        return real(fd, buffers, at)

    monkeypatch.setattr(os, "preadv", preadv)
    assert diskio.verify_units(str(tmp_path / "a"), places) == [places[0], None, None, *places[3:]]


def test_a_shortage_of_descriptors_is_not_taken_for_damage(tmp_path, monkeypatch):
    places, _ = write(tmp_path / "a", [64])

    def refuse(*_):
        raise OSError(errno.EMFILE, "too many open files")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="too many"):
        patch.setattr(os, "open", refuse)
        diskio.verify_units(str(tmp_path / "a"), places)


def cells_of(unit):
    view = UnitView(unit)
    return [[bytes(view.cells(c, row, 1)) for c in range(len(view.layout.columns))] for row in range(view.rows)]


@pytest.mark.parametrize("seed", range(12))
def test_a_unit_comes_back_whole_and_by_stripes_and_a_bad_byte_costs_one_stripe(tmp_path, seed):
    rng, path = random.Random(seed), str(tmp_path / "a")
    memory, extents, units = diskio.aligned_buffer(96 * MiB), [], []
    for _ in range(3):
        layout = layout_of(tuple(Column(f"c{i}", Kind.OBJECT) for i in range(rng.choice([1, 2, 5]))))
        sizes = rng.choice([[0, 1, 50, 700], [0, 8, 5000, 64 * KiB], [3, 64 * KiB, 200 * KiB + 4, 900 * KiB]])
        rows = [[rng.randbytes(rng.choice(sizes)) for _ in layout.columns] for _ in range(6 if sizes[0] else 40)]
        blueprint = Blueprint(layout, len(rows), [map(len, column) for column in zip(*rows, strict=True)])
        extents.append((sum(extents[-1] if extents else ()) + 64 * rng.randrange(64), blueprint.nbytes))
        blueprint.write_head(unit := memory[extents[-1][0] :])
        for (start, end), column in zip(blueprint.regions, zip(*rows, strict=True), strict=True):
            unit[start:end] = b"".join(column)
        units.append(rows)
    places = diskio.write_units(path, 0, 0, memory, extents, False)
    assert diskio.verify_units(path, places) == places
    for place, rows in zip(places, units, strict=True):
        assert cells_of(diskio.read_unit(path, place)) == rows
        for row in range(len(rows)):
            (index,) = place.stripes_with(row, 1)
            stripe = place.only([index])
            assert cells_of(diskio.read_unit(path, stripe))[stripe.kept.index(row)] == rows[row]
            assert stripe.unit_bytes < max(sum(map(len, rows[row])), 8 * KiB) + KiB
    row = rng.choice([row for row, cells in enumerate(units[1]) if cells[0]])
    flip_byte(path, places[1].offset + UnitView(memory[extents[1][0] :]).table[row])
    first, intact, last = diskio.verify_units(path, places)
    assert (first, last) == (places[0], places[2]) and diskio.read_unit(path, places[1]) is None
    lost = places[1].rows_of(*places[1].stripes_with(row, 1))
    assert cells_of(diskio.read_unit(path, intact)) == [r for i, r in enumerate(units[1]) if i not in lost]
