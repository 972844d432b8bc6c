"""A unit on disk: written, then checked and read by a place that may be wrong, from a file that may be too.

An input is bytes to change in the unit before it is written, bytes to change in the file, and a place or nil.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fuzz.judging import refusable
from fuzz.mutating import MALFORMED
from fuzz.targets.engines import scratch
from streamq.tiers import diskio
from streamq.units.format import Blueprint, Column, Kind, UnitView, layout_of
from streamq.units.place import Place

_Edits = list[tuple[int, int]]
_decode = msgspec.msgpack.Decoder(tuple[_Edits, _Edits, Place | None]).decode
_SIZES = [5000, 8, 0, 70_000, 100], [3, 4, 5, 6, 7]
_ROWS = [[bytes([row + 1]) * column[row] for column in _SIZES] for row in range(5)]


def seeds() -> Iterator[bytes]:
    with scratch() as directory:
        place = _write(directory / "segment", [])
    yield msgspec.msgpack.encode(([], [], place))
    yield msgspec.msgpack.encode(([(20_000, 0)], [(6000, 0), (72, 9)], None))


def run(data: bytes) -> bool:
    try:
        before, after, place = _decode(data)
    except MALFORMED:
        return False
    with scratch() as directory:
        written = _write(path := directory / "segment", before)
        path.write_bytes(_edited(memoryview(bytearray(path.read_bytes())), after))
        (intact,) = diskio.verify_units(str(path), [place or written])
        for part in [] if intact is None else [intact, *(intact.only([i]) for i in range(intact.stripe_count))]:
            with refusable(), contextlib.suppress(OSError):  # a place may ask for more memory than there is
                unit = diskio.read_unit(str(path), part)
                if place is None and not before:
                    assert unit is not None and _rows_of(unit) == [_ROWS[row] for row in part.kept or range(5)]
    return intact is not None


def _write(path: Path, edits: _Edits) -> Place:
    blueprint = Blueprint(layout_of((Column("a", Kind.OBJECT), Column("b", Kind.OBJECT))), len(_ROWS), _SIZES)
    blueprint.write_head(unit := diskio.aligned_buffer(blueprint.nbytes)[: blueprint.nbytes])
    for (start, end), cells in zip(blueprint.regions, zip(*_ROWS, strict=True), strict=True):
        unit[start:end] = b"".join(cells)
    return diskio.write_units(str(path), 0, 0, _edited(unit, edits), [(0, len(unit))], False)[0]


def _edited(memory: memoryview, edits: _Edits) -> memoryview:
    for at, value in edits:
        memory[at % len(memory)] = value % 256
    return memory


def _rows_of(unit: memoryview) -> list[list[bytes]]:
    view = UnitView(unit)
    return [[bytes(view.cells(column, row, 1)) for column in (0, 1)] for row in range(view.rows)]
