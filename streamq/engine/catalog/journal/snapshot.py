"""A stream as it was at one moment, read out a little at a time while it goes on changing. No I/O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from streamq.engine.catalog import records as r
from streamq.engine.catalog.samples.sample import Chunks, Sample
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.turns.chores import NO_STREAM
from streamq.engine.catalog.unit import Unit
from streamq.engine.slices import Work, empty, gather, is_long, slices
from streamq.units.place import Place


class Snapshot:
    def __init__(self, stream: Stream, *, own: bool = False) -> None:
        table = self._table = stream.table
        self.units = list(table.units)
        self._put_bytes = {unit: unit.put_bytes for unit in self.units}
        self._samples = list(table.samples.values())
        self._originals = table.watch(self)
        self._claims = table.claims.image(stream.name)
        self._head = r.StreamImage(
            stream.name,
            stream.declared,
            stream.keep,
            stream.durable,
            table.closed,
            table.failure,
            table.seq,
            (stream.units_written, stream.samples_written, stream.bytes_written),
            list(table.schema.columns.values()),
            [task.ledger.image() for task in stream.tasks.values()],
            table.version,
            table.newest_version,
            list(table.drops.recent),
            table.drops.count,
            table.schema.loose,
            stream.replicas,
            id=stream.id,
            own=own,
            keep_last=stream.keep_last,
            dtypes=table.schema.dtypes,
            created=table.claims.created,
            recorders=table.recorders,
        )

    def records(self, places: Sequence[Place | None]) -> Iterator[r.Record]:
        """`places` says where each of `units` is stored."""
        name, index = self._head.stream, dict[Unit, int]()
        yield self._head
        for units in slices(self.units):
            index.update({unit: at for at, unit in enumerate(units, len(index))})
            yield r.Units(name, [_unit_image(unit, places[index[unit]], self._put_bytes[unit]) for unit in units])
        for samples in slices(self._samples):
            yield r.Samples(name, [_sample_image(self._originals.get(sample, sample), index) for sample in samples])
        yield from self._claims

    def lacking(self, places: Sequence[Place | None]) -> Work[set[str]]:
        """The keys of the samples with a row that is not stored at those places."""
        kept: dict[Unit, set[int]] = {}  # of the units that are not whole
        for some in slices(zip(self.units, places, strict=True)):
            kept |= {u: set((place and place.kept) or ()) for u, place in some if not place or place.kept is not None}
            yield len(some)

        def lacks(sample: Sample) -> bool:
            return any(u in kept and row not in kept[u] for u, row in self._originals.get(sample, sample).rows())

        return {sample.key for sample in (yield from gather(self._samples if kept else (), lacks))}

    def close(self) -> None:
        self._table.unwatch(self)
        if is_long(len(self._samples)):  # it may be the last to refer to them
            self._table.chores.add(NO_STREAM, empty(self._originals, self._samples))


def _unit_image(unit: Unit, place: Place | None, put_bytes: int) -> r.UnitImage:
    return r.UnitImage(
        unit.rows,
        f"{unit.mask:x}",
        place,
        unit.shared,
        unit.measured,
        bytes(unit.lengths or b""),
        unit.digest,
        put_bytes,
    )


def _sample_image(sample: Sample, index: dict[Unit, int]) -> r.SampleImage:
    parts = list(chain.from_iterable((index[unit], row) for unit, row in sample.whole_rows()))
    grown, done = [f"{number:x}" for number in sample.grown], f"{sample.done:x}"
    image = r.SampleImage(sample.key, sample.seq, parts, sample.tags, sample.version, grown, done, None, sample.failure)
    image.newest = sample.newest
    if not sample.is_plain:
        e = sample.extra
        image.extra = r.ExtraImage(
            [f"{m:x}" for m in (sample.mask, e.hidden, e.doomed, e.inherited, e.unfinal)], e.links, e.was_linked
        )
    if sample.blobs:
        image.blobs = {name: [index[unit] for unit in units] for name, units in sample.blobs.items()}
    if sample.chunked:
        image.chunked = {name: _chunks_image(chunks, index) for name, chunks in sample.chunked.items()}
    return image


def _chunks_image(c: Chunks, index: dict[Unit, int]) -> r.ChunksImage:
    rows, author = [(index[unit], row) for unit, row in c.rows], None if c.author is None else c.author.name
    image = r.ChunksImage(c.form, c.sealed, c.bounds[:], rows, c.versions[:], author, c.restarted, f"{c.since:x}")
    image.runs, image.ousted, image.base = list(c.runs), sorted(c.ousted, key=repr), c.base
    return image
