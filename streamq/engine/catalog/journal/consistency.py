"""The invariants of a stream's samples and units. They also show that what a journal says can be true."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain, pairwise
from operator import le, lt

from streamq.engine.catalog.samples.appends import LENGTH_MAX
from streamq.engine.catalog.samples.sample import Chunks, Sample
from streamq.engine.catalog.samples.table import Table
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.unit import Unit


def inconsistency(stream: Stream, *, counted: bool = True) -> str | None:
    """The first part of the stream that cannot be as it is. A replay has not yet `counted` each row's samples."""
    table = stream.table
    fields, tasks = (1 << len(table.schema.bits)) - 1, (1 << len(stream.tasks)) - 1
    taken = {unit: set[int]() for unit in table.units}
    references: Counter[Unit] = Counter()
    repeats: Counter[tuple[Unit, int]] = Counter()

    for sample in _all_samples(table):
        if (
            sample.done & ~tasks
            or (sample.done == table.free_when and not (sample.gone or table.recorders))
            or len(sample.grown) % 2
            or not _has_chunks(sample)
        ):
            return f"sample {sample.key!r}"
        if any(named and not named.keys() <= table.schema.bits.keys() for named in (sample.chunked, sample.blobs)):
            return f"field in sample {sample.key!r}"
        if not sample.is_plain and not _has_fields(table, sample, fields, counted):
            return f"field in sample {sample.key!r}"
        for unit, row in sample.rows():
            if (rows := taken.get(unit)) is None or not 0 <= row < unit.rows:
                return f"row in sample {sample.key!r}"
            if row in rows and not unit.shared:
                repeats[unit, row] += 1
            rows.add(row)
            references[unit] += 1
    for unit in taken:
        fits = unit.shared and not unit.mask if unit.digest else 0 < unit.mask <= fields
        if unit.live != references[unit] or (unit.live and not (fits and _has_rows(unit))):
            return "unit"
    amended = (sample for sample in [*table.samples.values(), *table.lent] if not sample.is_plain)
    forked = {row for sample in amended for row in sample.own_rows()} if repeats else ()
    if any(row not in forked for row in repeats) or (counted and repeats != table.shared_rows.extra):
        return "shared row"
    if counted and table.weight != sum(sample.weight for sample in _all_samples(table)):
        return "weight"
    return None


def _has_fields(table: Table, sample: Sample, fields: int, counted: bool) -> bool:
    """Each field that it has is in one of its rows, and has not been marked for cutting out."""
    extra, whole = sample.extra, table.whole_fields(sample)
    if (sample.mask | extra.hidden | extra.unfinal) & ~fields or (extra.doomed | extra.inherited) & ~sample.mask:
        return False
    cells = [(row, name) for name, chunks in (sample.chunked or {}).items() for row in chunks.rows]
    for unit, row in sample.whole_rows():
        cells += [((unit, row), name) for name in table.schema.names(unit.mask & whole)]
        whole &= ~unit.mask
    is_cut = counted and any(
        unit.blank and any(unit.blank.get(name, b"")[row : row + 1]) for (unit, row), name in cells
    )
    return not (whole or is_cut) and all(sample.mask & table.schema.bits.get(name, 0) for name in extra.links)


def _all_samples(table: Table) -> Iterator[Sample]:
    return chain(table.samples.values(), (sample for sample in table.lent if sample.gone))


def _has_chunks(sample: Sample) -> bool:
    return not sample.chunked or all(map(_adds_up, sample.chunked.values()))


def _adds_up(chunks: Chunks) -> bool:
    ends, lengths = [0, *chunks.runs[::2]], chunks.runs[1::2]
    return (
        len(chunks.bounds) - 1 == len(chunks.rows)
        and len(chunks.runs) == 2 * len(chunks.versions)
        and all(map(le, [0, *chunks.bounds], [*chunks.bounds, LENGTH_MAX]))
        and ends[-1] == chunks.length
        and chunks.base in chunks.bounds
        and all(
            end - start >= length > 0 == (end - start) % length if length else start == end
            for (start, end), length in zip(pairwise(ends), lengths, strict=True)
        )
    )


def _has_rows(unit: Unit) -> bool:
    """Its place may lack rows that samples refer to: those were damaged."""
    if len(unit.lengths or ()) != len(unit.measured) * unit.rows or (unit.place is not None and not unit.nbytes):
        return False
    kept = None if unit.place is None else unit.place.kept
    return kept is None or all(map(lt, [-1, *kept], [*kept, unit.rows]))
