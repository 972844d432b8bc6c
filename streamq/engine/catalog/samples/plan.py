"""Says which rows of which units make up a batch."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, starmap
from operator import and_, attrgetter, is_, itemgetter, not_, sub

from msgspec.structs import replace

from streamq.engine.catalog.effects import Read
from streamq.engine.catalog.samples.sample import Chunks, Sample
from streamq.engine.catalog.samples.schema import Schema
from streamq.engine.catalog.unit import Unit
from streamq.protocol.messages import Bounds, Chunked, Piece, Plan, Tags
from streamq.units.format import BLOB, Column, Kind

_CHUNKS_PER_PLAN_MAX = 4096
Loan = tuple[Unit, int, int]  # a row of another stream, and the fields that it supplies; none if it is a blob
Borrowed = dict[Sample, list[Loan]]
_key, _tags, _version, _parts, _chunked, _blobs, _mask = map(
    attrgetter, ("key", "tags", "version", "parts", "chunked", "blobs", "mask")
)
_unit, _row = itemgetter(0), itemgetter(1)


def plan_read(
    id: int,
    samples: Sequence[Sample],
    fields: Sequence[str],
    schema: Schema,
    borrowed: Borrowed | None = None,
    ranges: Mapping[str, Sequence[Bounds]] | None = None,
    ranged: bool = False,
) -> Read:
    """Runs of rows merge into one piece, so the reader's work follows the units, not the samples."""
    bits = [schema.bits[name] for name in fields]
    wanted = sum(bits)
    units: dict[Unit, int] = {}
    fieldsets: dict[int, int] = {}  # by mask, which for blobs is 0
    pieces: list[Sequence[int]] = []  # as the fields of `Piece`, whose count may still grow
    latest: dict[int, tuple[Unit, list[int]]] = {}
    chunked: list[Chunked] = []
    if not borrowed and (runs := _runs_of_whole_rows(samples, wanted)):
        fieldsets[wanted] = 0
        pieces = [(units.setdefault(unit, len(units)), 0, row, at, count) for unit, row, at, count in runs]
    for at, sample in enumerate(() if pieces else samples):
        missing, parts, index = wanted, sample.parts, 0
        if sample.chunked is not None:
            for name, chunks in sample.chunked.items():
                if (bit := schema.bits[name]) & wanted:
                    missing ^= bit
                    fieldset = fieldsets.setdefault(bit, len(fieldsets))
                    chunked.append(Chunked(at, name, chunks.sealed, list(chunks.runs), list(chunks.versions)))
                    rows = chunks.rows
                    if ranges and name in ranges and rows:
                        rows, chunked[-1].left_out = _rows_within(chunks, ranges[name][at % len(ranges[name])])
                    pieces += [[units.setdefault(u, len(units)), fieldset, row, at, 1] for u, row in rows]
        if sample.blobs is not None:
            for blob in [blob for name, some in sample.blobs.items() if schema.bits[name] & wanted for blob in some]:
                pieces.append([units.setdefault(blob, len(units)), fieldsets.setdefault(0, len(fieldsets)), 0, at, 1])
        if borrowed:
            for unit, row, mask in borrowed.get(sample, ()):
                missing ^= mask
                pieces.append(
                    [units.setdefault(unit, len(units)), fieldsets.setdefault(mask, len(fieldsets)), row, at, 1]
                )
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
                if piece[4] == row - piece[2] == at - piece[3]:
                    piece[4] += 1
                    continue
            piece = [units.setdefault(unit, len(units)), fieldsets.setdefault(mask, len(fieldsets)), row, at, 1]
            pieces.append(piece)
            latest[mask] = unit, piece
    plan = Plan(
        id,
        list(map(_key, samples)),
        list(map(_tags, samples)),
        list(map(_version, samples)),
        [*(schema.columns[name] for name in fields), *[Column(BLOB, Kind.NONE)] * (0 in fieldsets)],
        [[index for index, bit in enumerate(bits) if bit & mask] or [len(bits)] for mask in fieldsets],
        list(starmap(Piece, pieces)),
        [],
        chunks=chunked,
        shared=[index for unit, index in units.items() if unit.shared],
        ranged=ranged,
    )
    return Read(plan, list(units))


def _runs_of_whole_rows(samples: Sequence[Sample], wanted: int) -> Iterable[tuple[Unit, int, int, int]] | None:
    """The usual case, at C speed: each sample's newest row has all the fields. A unit, a row, a place and a count."""
    parts = list(map(_parts, samples))
    if not (wanted and parts and all(parts)) or any(map(_chunked, samples)) or any(map(_blobs, samples)):
        return None
    units, rows = list(map(_unit, parts)), list(map(_row, parts))
    if any(wanted & ~mask for mask in set(map(_mask, units))):
        return None
    goes_on = map(and_, map(is_, units, units[1:]), map((1).__eq__, map(sub, rows[1:], rows)))
    starts = [0, *compress(range(1, len(rows)), map(not_, goes_on))]
    counts = map(sub, [*starts[1:], len(rows)], starts)
    return zip(map(units.__getitem__, starts), map(rows.__getitem__, starts), starts, counts, strict=True)


def _rows_within(chunks: Chunks, bounds: Bounds) -> tuple[list[tuple[Unit, int]], tuple[int, int]]:
    """And the items before and after them. There is at least one, from which the reader learns the value's type."""
    start, stop, _ = slice(*bounds).indices(chunks.length)
    first = min(bisect_right(chunks.bounds, start), len(chunks.rows)) - 1
    last = max(bisect_left(chunks.bounds, stop), first + 1)
    return chunks.rows[first:last], (chunks.bounds[first], chunks.length - chunks.bounds[last])


def plan_chunks(id: int, sample: Sample, name: str, first: int, schema: Schema) -> Read:
    """A field's rows from the `first` on. Each one's tags say where it starts, and if it is the last."""
    chunks = (sample.chunked or {}).get(name)
    if chunks is None:
        read = plan_read(id, [sample], [name], schema)
        return Read(replace(read.plan, tags=[{"offset": 0, "last": True}]), read.units)
    units: dict[Unit, int] = {}
    indexes = range(first, min(len(chunks.rows), first + _CHUNKS_PER_PLAN_MAX))
    rows = [chunks.rows[index] for index in indexes]
    blobs = (sample.blobs or {}).get(name, ()) if first == 0 else ()  # of a prefix that was put whole
    pieces = [Piece(units.setdefault(blob, len(units)), 1, 0, 0, 1) for blob in blobs]
    pieces += [Piece(units.setdefault(unit, len(units)), 0, row, at, 1) for at, (unit, row) in enumerate(rows)]
    plan = Plan(
        id,
        [sample.key] * len(indexes),
        [_tags_of_row(chunks, index) for index in indexes],
        [chunks.versions[chunks.run_at(chunks.bounds[index])] for index in indexes],
        [schema.columns[name], Column(BLOB, Kind.NONE)] if blobs else [schema.columns[name]],
        [[0], [1]] if blobs else [[0]],
        pieces,
        [],
    )
    return Read(plan, list(units))


def _tags_of_row(chunks: Chunks, index: int) -> Tags:
    """A row of merged chunks also has their `runs` and `versions`."""
    start, end = chunks.bounds[index : index + 2]
    tags: Tags = {"offset": start, "last": chunks.sealed and index == len(chunks.rows) - 1}
    if not chunks.has_chunk(start, end - start):
        first, last = chunks.run_at(start), chunks.run_at(end - 1)
        tags["runs"] = [*chunks.runs[2 * first : 2 * last], end, chunks.runs[2 * last + 1]]
        tags["versions"] = chunks.versions[first : last + 1]
    return tags
