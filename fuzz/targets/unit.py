"""Units: read by a client as a copy and as views, cut into an excerpt by a holder, and cut down in place.

An input is the number of the seed that the plan is for, and a unit: its bytes, or its layout and each column's cells.
"""

from collections.abc import Iterator

import msgspec

from fuzz.judging import refusable
from fuzz.mutating import MALFORMED
from fuzz.targets.samples import ROWS, plan_for, read, units
from streamq.net.excerpts import Cutting
from streamq.protocol import messages as p
from streamq.units.cut import cut
from streamq.units.format import Blueprint, Column, UnitView, layout_of

_decode = msgspec.msgpack.Decoder(tuple[int, bytes | list[tuple[Column, list[bytes]]]]).decode


def seeds() -> Iterator[bytes]:
    for number, unit in enumerate(units()):
        view = UnitView(memoryview(unit))
        cells = [
            [bytes(view.cells(column, row, 1)) for row in range(ROWS)] for column in range(len(view.layout.columns))
        ]
        yield msgspec.msgpack.encode((number, list(zip(view.layout.columns, cells, strict=True))))
        yield msgspec.msgpack.encode((number, unit))


def run(data: bytes) -> bool:
    try:
        seed, parts = _decode(data)
    except MALFORMED:
        seed, parts = 0, data
    unit = memoryview(bytearray(parts) if isinstance(parts, bytes) else _assembled(parts))
    plan, accepted = plan_for(seed, p.InArena(0, len(unit))), 0
    for copy in (True, False):
        with refusable():
            read(plan, unit, copy)
            accepted += 1
    with refusable():
        Cutting(UnitView(unit), frozenset(name for name, _, _ in plan.columns), 1, ROWS - 1).cells(inline=True)
        accepted += 1
    with refusable():
        assert cut(unit, [0, ROWS - 1]) <= len(unit), "a unit has grown by losing a row"
        accepted += 1
    return accepted == 4


def _assembled(parts: list[tuple[Column, list[bytes]]]) -> bytearray:
    """With a head that is right, so that the cells are reached."""
    rows = [(cells + [b""] * ROWS)[:ROWS] for _, cells in parts]
    blueprint = Blueprint(layout_of(tuple(column for column, _ in parts)), ROWS, [map(len, cells) for cells in rows])
    blueprint.write_head(memoryview(unit := bytearray(blueprint.nbytes)))
    for (start, end), cells in zip(blueprint.regions, rows, strict=True):
        unit[start:end] = b"".join(cells)
    return unit
