"""Counts the samples that refer to one row, and finds the values in it that none of them has any more.

Most rows serve one sample, whole, and take no space here.
"""

from __future__ import annotations

from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.samples.schema import Schema
from streamq.engine.catalog.unit import Unit

Row = tuple[Unit, int]


class SharedRows:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.extra: dict[Row, int] = {}  # references beyond the first, but for `shared` units, whose `live` counts them
        self.unwanted: dict[Row, dict[Sample, int]] = {}  # fields that some of a row's samples lack, and others have

    def refer(self, unit: Unit, row: int) -> None:
        if not unit.shared:
            self.extra[unit, row] = self.extra.get((unit, row), 0) + 1

    def leave(self, sample: Sample | None, unit: Unit, row: int) -> bool:
        """Returns whether other samples still refer to the row. `unit.live` has been counted down."""
        if others := self.extra.pop((unit, row), 0):
            self.extra.update({(unit, row): others - 1} if others > 1 else {})
        if sample is not None and (holders := self.unwanted.get((unit, row))) is not None:
            holders.pop(sample, None)
            self._settle(unit, row)
        return bool(others)

    def shed(self, sample: Sample, fields: int) -> list[Unit]:
        """The sample will never read these fields from the rows that it has now. Returns the units that have them."""
        rows = [(unit, row) for unit, row in sample.own_rows() if unit.mask & fields]
        for unit, row in rows:
            holders = self.unwanted.setdefault((unit, row), {})
            holders[sample] = holders.get(sample, 0) | (unit.mask & fields)
            self._settle(unit, row)
        return [unit for unit, _ in rows]

    def _settle(self, unit: Unit, row: int) -> None:
        """Mark the values that all the row's samples lack."""
        holders = self.unwanted[unit, row]
        if holders and len(holders) == (unit.live if unit.shared else 1 + self.extra.get((unit, row), 0)):
            dead = -1
            for fields in holders.values():
                if not (dead := dead & fields):
                    return
            unit.dead, unit.blank = unit.dead or bytearray(unit.rows), unit.blank or {}
            for name in self._schema.names(dead):
                if name not in unit.blank:
                    unit.blank[name] = bytearray(unit.rows)
                unit.blank[name][row] = 1
            holders = self.unwanted[unit, row] = {s: fields ^ dead for s, fields in holders.items() if fields != dead}
        if not holders:
            del self.unwanted[unit, row]
