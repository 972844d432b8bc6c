"""A checksum shows that a journal is as it was written. This shows that what it says can be true."""

from __future__ import annotations

from collections import Counter
from operator import le, lt

from streamq.engine.catalog.samples.appends import LENGTH_MAX
from streamq.engine.catalog.samples.sample import Sample, Unit
from streamq.engine.catalog.stream import Stream
from streamq.errors import StorageError


def check_stream(stream: Stream, source: str) -> None:
    table = stream.table
    fields, tasks = (1 << len(table.schema.bits)) - 1, (1 << len(stream.tasks)) - 1
    taken = {unit: set[int]() for unit in table.units}
    references: Counter[Unit] = Counter()

    def refusal(what: str) -> StorageError:
        return StorageError(f"{source!r} is inconsistent: stream {stream.name!r} has an impossible {what}")

    for sample in table.samples.values():
        if sample.done & ~tasks or sample.done == table.free_when or len(sample.grown) % 2 or not _has_chunks(sample):
            raise refusal(f"sample {sample.key!r}")
        if sample.chunked and not sample.chunked.keys() <= table.schema.bits.keys():
            raise refusal(f"field in sample {sample.key!r}")
        for unit, row in sample.rows():
            if (rows := taken.get(unit)) is None or not 0 <= row < unit.rows or (row in rows and not unit.shared):
                raise refusal(f"row in sample {sample.key!r}")
            rows.add(row)
            references[unit] += 1
    for unit, rows in taken.items():
        if unit.live != references[unit] or (unit.live and not (0 < unit.mask <= fields and _has_rows(unit, rows))):
            raise refusal("unit")


def _has_chunks(sample: Sample) -> bool:
    return not sample.chunked or all(
        len(chunks.bounds) - 1 == len(chunks.rows) == len(chunks.versions)
        and all(map(le, [0, *chunks.bounds], [*chunks.bounds, LENGTH_MAX]))
        for chunks in sample.chunked.values()
    )


def _has_rows(unit: Unit, rows: set[int]) -> bool:
    if len(unit.lengths or ()) != len(unit.measured) * unit.rows or (unit.disk is not None and not unit.nbytes):
        return False
    kept = unit.kept
    return kept is None or (rows <= set(kept) and all(map(lt, [-1, *kept], [*kept, unit.rows])))
