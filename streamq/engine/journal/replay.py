"""Rebuilds streams from records. Leases are not stored, so what was unacknowledged is ready again. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from streamq.engine.backlog import Backlog
from streamq.engine.catalog import Catalog
from streamq.engine.journal import records as r
from streamq.engine.records import NOWHERE, Sample, Unit
from streamq.engine.stream import Stream
from streamq.errors import StorageError, StreamqError
from streamq.protocol import Attach, Commit
from streamq.units.place import Place


class Replay:
    """Afterwards each unit is nowhere but at its `disk` place, which no store knows of yet."""

    def __init__(self, records: Iterable[r.AnyRecord], source: str, now: float) -> None:
        self.catalog = Catalog()
        self.receipts: dict[str, list[int]] = {}
        self._now = now
        self._image: list[Unit] = []
        self._attempts: list[tuple[Backlog, dict[str, int]]] = []
        self._at: dict[tuple[int, int], Unit] = {}
        for record in records:
            try:
                _APPLY[type(record)](self, record)
            except (StreamqError, LookupError, ValueError) as error:
                raise StorageError(
                    f"{source!r} has a {type(record).__name__} record that cannot apply: {error!r}"
                ) from None
            self.catalog.effects.clear()
        for stream in self.catalog.streams.values():
            _mark_dead_rows(stream)

    def _unit(self, rows: int, place: Place | None) -> Unit:
        unit = Unit(rows, 0, NOWHERE)
        if place is not None:
            self._put_at(unit, place)
        return unit

    def _put_at(self, unit: Unit, place: Place) -> None:
        unit.disk, unit.nbytes, unit.kept = place, place.nbytes, place.kept
        self._at[place.segment, place.offset] = unit

    def _stream_image(self, image: r.StreamImage) -> None:
        stream = self.catalog.streams[image.stream] = Stream(image.stream, self.catalog.effects)
        table, self._image = stream.table, []
        self._configured(r.Configured(image.stream, [task.name for task in image.tasks], image.declared, image.keep))
        stream.durable = image.durable
        stream.units_written, stream.samples_written, stream.bytes_written = image.written
        table.closed, table.failure, table.seq, table.written_at = image.closed, image.failure, image.seq, self._now
        table.schema.extend(image.columns)
        self._attempts = [(stream.tasks[task.name].backlog, task.attempts) for task in image.tasks]
        for task in image.tasks:
            backlog = stream.tasks[task.name].backlog
            backlog.admitted, backlog.acked, backlog.redelivered = task.admitted, task.acked, task.redelivered
            backlog.dropped.update(task.dropped)

    def _units(self, record: r.Units) -> None:
        for image in record.units:
            self._image.append(unit := self._unit(image.rows, image.place))
            unit.mask = int(image.mask, 16)
            self.catalog.stream(record.stream).table.units[unit] = None

    def _samples(self, record: r.Samples) -> None:
        table = self.catalog.stream(record.stream).table
        for image in record.samples:
            parts: list[Any] = list(image.parts)
            parts[::2] = [self._image[index] for index in parts[::2]]
            grown = tuple(int(number, 16) for number in image.grown)
            sample = Sample(image.key, self._now, image.seq, 0, tuple(parts), image.tags, image.version, grown)
            sample.done = int(image.done, 16)
            for unit, _ in sample.rows():
                unit.live += 1
                sample.mask |= unit.mask
            table.samples[sample.key] = sample
            for backlog, attempts in self._attempts:
                if sample.key in attempts:
                    backlog.attempts[sample] = attempts[sample.key]

    def _receipts(self, record: r.Receipts) -> None:
        self.receipts.update(record.commits)

    def _whole(self, _: r.Whole) -> None:
        pass

    def _configured(self, record: r.Configured) -> None:
        stream = self.catalog.stream(record.stream)
        for name in record.tasks:
            stream.add_task(name)
        stream.configure(Attach(0, record.stream, record.declared, record.keep))

    def _put(self, put: r.Put) -> None:
        unit, stream = self._unit(len(put.keys), put.place), self.catalog.stream(put.stream)
        stream.table.freed.forget(put.keys)
        stream.apply(
            Commit(0, put.stream, 0, unit.nbytes, put.layout, put.keys, put.tags, put.versions, True), unit, self._now
        )

    def _done(self, record: r.Done) -> None:
        stream = self.catalog.stream(record.stream)
        stream.tasks[record.task].backlog.conclude(stream.table.lookup(record.keys), record.dropped)

    def _tried(self, record: r.Tried) -> None:
        stream = self.catalog.stream(record.stream)
        stream.tasks[record.task].backlog.count_attempt(stream.table.lookup(record.keys))

    def _deleted(self, record: r.Deleted) -> None:
        self.catalog.stream(record.stream).delete(record.keys, self._now)

    def _finished(self, record: r.Finished) -> None:
        self.catalog.stream(record.stream).finish(record.failure, self._now)

    def _moved(self, record: r.Moved) -> None:
        if (unit := self._at.pop((record.old.segment, record.old.offset), None)) is not None:
            self._put_at(unit, record.new)


def _mark_dead_rows(stream: Stream) -> None:
    table = stream.table
    for unit in table.units:
        unit.dead = bytearray(b"\1" * unit.rows) if unit.live < unit.rows else None
    for sample in table.samples.values():
        for unit, row in sample.rows():
            if unit.dead is not None:
                unit.dead[row] = 0
                table.frayed.add(unit)


_APPLY: dict[type, Callable[[Replay, Any], None]] = {
    r.StreamImage: Replay._stream_image,
    r.Units: Replay._units,
    r.Samples: Replay._samples,
    r.Receipts: Replay._receipts,
    r.Whole: Replay._whole,
    r.Configured: Replay._configured,
    r.Put: Replay._put,
    r.Done: Replay._done,
    r.Tried: Replay._tried,
    r.Deleted: Replay._deleted,
    r.Finished: Replay._finished,
    r.Moved: Replay._moved,
}
