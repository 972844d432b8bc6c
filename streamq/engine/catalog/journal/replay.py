"""Rebuilds streams from records. Leases are not stored, so what was unacknowledged is ready again. No I/O."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, count, pairwise
from typing import Any

from streamq.engine.catalog import records as r
from streamq.engine.catalog.effects import Effect
from streamq.engine.catalog.journal.consistency import inconsistency
from streamq.engine.catalog.ledger import Ledger, TaskRecord
from streamq.engine.catalog.samples.authors import Author, Fate
from streamq.engine.catalog.samples.blobs import Blobs
from streamq.engine.catalog.samples.changelog import DropLog
from streamq.engine.catalog.samples.forks import prune
from streamq.engine.catalog.samples.rows import SharedRows
from streamq.engine.catalog.samples.sample import Chunks, Extra, Sample
from streamq.engine.catalog.samples.table import Clock, Table
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.unit import Unit
from streamq.errors import StorageError, StreamqError
from streamq.protocol.messages import Attach
from streamq.units.place import Place


class Replay:
    """Afterwards each unit has its `place`, and is on no node yet."""

    def __init__(
        self, records: Iterable[r.AnyRecord], source: str, now: float, ids: Iterator[int] | None = None
    ) -> None:
        """The units are given `ids`, which are not stored."""
        self.streams: dict[str, Stream] = {}
        self.own: set[str] = set()  # as in `StreamImage`
        self._ids = ids or count(1)
        self._effects: list[Effect] = []  # which nobody carries out
        self.receipts: dict[str, list[int]] = {}
        self._now = now
        self._authors: dict[tuple[str, int | None], Author] = {}
        self._image: list[Unit] = []
        self._unloaded: list[tuple[Ledger, r.TaskImage]] = []  # a task's image names samples, which come after it
        self._at: dict[tuple[int, int], Unit] = {}
        for record in chain(records, [r.Whole()]):  # one more record, to load the last image's tasks
            try:
                self.apply(record)
            except (StreamqError, LookupError, ValueError, OverflowError) as error:
                raise StorageError(
                    f"{source!r} has a {type(record).__name__} record that cannot apply: {error!r}"
                ) from None
        for stream in self.streams.values():
            if (fault := inconsistency(stream, counted=False)) is not None:
                raise StorageError(f"{source!r} is inconsistent: stream {stream.name!r} has an impossible {fault}")
            _mark_dead_rows(stream)

    def apply(self, record: r.AnyRecord) -> None:
        while self._unloaded and not isinstance(record, r.Units | r.Samples):
            ledger, image = self._unloaded.pop(0)
            ledger.load(image)
        match record:
            case r.StreamImage():
                self._stream_image(record)
            case r.Removed():
                del self.streams[record.stream]
            case r.Receipts():
                for writer, ids in record.commits.items():  # the least recent stay first
                    self.receipts.pop(writer, None)
                    self.receipts[writer] = ids
            case r.Moved():
                if (unit := self._at.pop((record.old.segment, record.old.offset), None)) is not None:
                    self._put_at(unit, record.new)
            case _ if not isinstance(record, r.Whole):
                self._change(self.streams[record.stream], record)
        self._effects.clear()

    def new_stream(self, name: str) -> Stream:
        self.streams[name] = Stream(name, self._effects, Clock(self._now))
        self.streams[name].table.neighbours = self.streams
        return self.streams[name]

    def _change(self, stream: Stream, record: r.AnyRecord) -> None:
        match record:
            case r.Put():
                commit = record.commit()
                stream.table.freed.forget(record.keys)
                authors = [self._author(record.writer, id) for id in record.permits or [None] * len(record.keys)]
                blobs = [self._blob(stream.table, blob.digest, place) for blob, place in record.blobs]
                stream.apply(commit, self._unit(commit.rows, record.place), authors, blobs)
            case _ if isinstance(record, TaskRecord):
                stream.tasks[record.task].ledger.apply(record)
            case r.Units():
                self._units(stream.table, record)
            case r.Samples():
                self._samples(stream.table, record)
            case r.Configured():
                for name in record.tasks:
                    stream.add_task(name)
                stream.table.recorders = record.recorders
                options = record.declared, record.keep, None, record.loose, record.replicas
                stream.configure(Attach(0, stream.name, *options, keep_last=record.keep_last, schema=record.dtypes))
            case r.Advanced():
                stream.table.version = record.version
                for task, trained in zip(stream.tasks.values(), record.trained, strict=True):
                    task.ledger.trained = trained
            case r.Deleted(fields=list(names)):
                table = stream.table
                for sample in table.lookup(record.keys):
                    prune(table, sample, table.schema.known(names), table.schema.known(record.doomed))
            case r.Deleted():
                stream.delete(record.keys)
            case r.Claimed():
                stream.table.claims.take(record.task, record.ticket, stream.table.lookup(record.keys))
            case r.Unclaimed():
                stream.table.claims.reset(record.task)
            case r.Finished():
                stream.finish(record.failure)

    def _unit(self, rows: int, place: Place | None) -> Unit:
        unit = Unit(next(self._ids), rows, 0)
        if place is not None:
            self._put_at(unit, place)
        return unit

    def _blob(self, table: Table, digest: bytes, place: Place | None) -> Unit:
        held = None if place is None else self._at.get((place.segment, place.offset))
        return held if held and held.live and held.digest == digest and held in table.units else self._unit(1, place)

    def _put_at(self, unit: Unit, place: Place) -> None:
        unit.place, unit.nbytes = place, place.unit_bytes
        self._at[place.segment, place.offset] = unit

    def _stream_image(self, image: r.StreamImage) -> None:
        stream = self.new_stream(image.stream)
        table, self._image, stream.id = stream.table, [], image.id
        if image.own:
            self.own.add(image.stream)
        self.apply(r.Configured(image.stream, [task.name for task in image.tasks], image.declared, image.keep))
        stream.durable, stream.replicas, table.schema.loose = image.durable, image.replicas, image.loose
        stream.units_written, stream.samples_written, stream.bytes_written = image.written
        table.closed, table.failure, table.seq, table.written_at = image.closed, image.failure, image.seq, self._now
        table.schema.extend(image.columns)
        stream.keep_last, table.schema.dtypes = image.keep_last, image.dtypes
        table.version, table.newest_version = image.version, image.newest_version
        table.claims.created, table.recorders = image.created, image.recorders
        table.drops = DropLog(image.drops, image.drop_count)
        self._unloaded = [(stream.tasks[task.name].ledger, task) for task in image.tasks]

    def _units(self, table: Table, record: r.Units) -> None:
        for image in record.units:
            self._image.append(unit := self._unit(image.rows, image.place))
            unit.mask, unit.shared = int(image.mask, 16), image.shared
            if image.lengths:
                unit.measured, unit.lengths = image.measured, array("q", image.lengths)
            unit.digest, unit.put_bytes = image.digest, unit.nbytes if image.put_bytes is None else image.put_bytes
            table.enter(unit)

    def _samples(self, table: Table, record: r.Samples) -> None:
        for image in record.samples:
            parts: list[Any] = list(image.parts)
            parts[::2] = [self._image[index] for index in parts[::2]]
            grown = tuple(int(number, 16) for number in image.grown)
            sample = Sample(image.key, self._now, image.seq, 0, tuple(parts), image.tags, image.version)
            sample.grown, sample.done = grown, int(image.done, 16)
            sample.failure, sample.newest = image.failure, image.newest
            for unit, _ in sample.rows():
                sample.mask |= unit.mask
            if image.chunked:
                sample.chunked = {name: self._chunks(chunks) for name, chunks in image.chunked.items()}
                sample.mask |= table.schema.mask_of(name for name, chunks in image.chunked.items() if chunks.sealed)
                table.has_restarts |= any(chunks.restarted for chunks in image.chunked.values())
            if image.extra is not None:
                sample.mask, hidden, doomed, inherited, unfinal = (int(mask, 16) for mask in image.extra.masks)
                sample.extra = Extra(hidden, doomed, inherited, unfinal, image.extra.links, image.extra.was_linked)
                table.links.update(sample.extra.links.values())
            if image.blobs:
                sample.blobs = {name: tuple(self._image[i] for i in some) for name, some in image.blobs.items()}
            for unit, _ in sample.rows():
                unit.live += 1
            table.samples[sample.key] = sample
            table.weigh([sample])

    def _chunks(self, c: r.ChunksImage) -> Chunks:
        rows = [(self._image[index], row) for index, row in c.rows]
        author = None if c.author is None else self._author(*c.author)
        chunks = Chunks(c.form, c.sealed, c.bounds, rows, c.versions, author, ousted=frozenset(c.ousted))
        chunks.restarted, chunks.since, chunks.base = c.restarted, int(c.since, 16), c.base
        chunks.runs.extend(c.runs or chain.from_iterable((end, end - start) for start, end in pairwise(c.bounds)))
        return chunks

    def _author(self, writer: str, permit: int | None) -> Author:
        """It counts as lost, but its writer may come back and go on."""
        if (writer, permit) not in self._authors:
            self._authors[writer, permit] = Author(writer, permit, fate=Fate.LOST)
        return self._authors[writer, permit]


def _mark_dead_rows(stream: Stream) -> None:
    table = stream.table
    live = [unit for unit in table.units if unit.live]  # the others were kept for a follower alone
    table.units, table.blobs, table.put_bytes, table.held_bytes = {}, Blobs(), 0, 0
    table.shared_rows, amended = SharedRows(table.schema), [s for s in table.samples.values() if not s.is_plain]
    forked = {unit for sample in amended for unit, _ in sample.own_rows() if not unit.shared}
    for unit in live:
        table.enter(unit)
        unit.dead, unit.blank = bytearray(b"\1" * unit.rows) if unit.live < unit.rows or unit in forked else None, None
    for sample in table.samples.values():
        for unit, row in sample.rows():
            if unit.dead is not None:
                if not unit.dead[row]:
                    table.shared_rows.refer(unit, row)
                unit.dead[row] = 0
                table.frayed.add(unit)
    for sample in amended:
        table.shed_hidden(sample)
    table.ripe = {sample: None for sample in amended if sample.extra.doomed}
