"""Says which rows of which units make up a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from streamq.engine.records import Sample, Unit
from streamq.engine.schema import Schema
from streamq.protocol import Piece, Plan


class Read(NamedTuple):
    """A plan whose `units` the store has yet to pin and locate."""

    plan: Plan
    units: list[Unit]


def plan_read(id: int, samples: Sequence[Sample], fields: Sequence[str], schema: Schema) -> Read:
    """Runs of rows merge into one piece, so the reader's work follows the units, not the samples."""
    bits = [schema.bits[name] for name in fields]
    wanted = sum(bits)
    units: dict[Unit, int] = {}
    fieldsets: dict[int, int] = {}
    pieces: list[Piece] = []
    latest: dict[int, tuple[Unit, Piece]] = {}
    for at, sample in enumerate(samples):  # the engine's hottest loop, kept flat to save calls
        missing, parts, index = wanted, sample.parts, 0
        while missing:
            unit, row = parts[index], parts[index + 1]
            index += 2
            mask = unit.mask & missing
            if not mask:
                continue
            missing ^= mask
            run = latest.get(mask)
            if run is not None and run[0] is unit:
                piece = run[1]
                if piece.count == row - piece.row == at - piece.at:
                    piece.count += 1
                    continue
            piece = Piece(units.setdefault(unit, len(units)), fieldsets.setdefault(mask, len(fieldsets)), row, at, 1)
            pieces.append(piece)
            latest[mask] = unit, piece
    plan = Plan(
        id,
        [sample.key for sample in samples],
        [sample.tags for sample in samples],
        [sample.version for sample in samples],
        [schema.columns[name] for name in fields],
        [[index for index, bit in enumerate(bits) if bit & mask] for mask in fieldsets],
        pieces,
        [],
    )
    return Read(plan, list(units))
