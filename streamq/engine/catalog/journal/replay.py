"""Rebuilds streams from records. Leases are not stored, so what was unacknowledged is ready again. No I/O."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from streamq.engine.catalog import records as r
from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.journal.consistency import check_stream
from streamq.engine.catalog.ledger import Ledger
from streamq.engine.catalog.samples.changelog import DropLog
from streamq.engine.catalog.samples.sample import NOWHERE, Chunks, Sample, Unit
from streamq.engine.catalog.stream import Stream
from streamq.errors import StorageError, StreamqError
from streamq.protocol.messages import Attach
from streamq.units.place import Place


class Replay:
    """Afterwards each unit is nowhere but at its `disk` place, which no store knows of yet."""

    def __init__(self, records: Iterable[r.AnyRecord], source: str, now: float) -> None:
        self.catalog = Catalog(now)
        self.receipts: dict[str, list[int]] = {}
        self._now = now
        self._image: list[Unit] = []
        self._tasks: list[tuple[Ledger, r.TaskImage]] = []
        self._steps: list[tuple[str, r.TaskImage]] = []  # until their samples are there
        self._at: dict[tuple[int, int], Unit] = {}
        for record in chain(records, [r.Whole()]):  # which deals the last image's steps
            try:
                if not isinstance(record, r.Units | r.Samples):
                    self._deal_steps()
                _APPLY[type(record)](self, record)
            except (StreamqError, LookupError, ValueError) as error:
                raise StorageError(
                    f"{source!r} has a {type(record).__name__} record that cannot apply: {error!r}"
                ) from None
            self.catalog.effects.clear()
        for stream in self.catalog.streams.values():
            check_stream(stream, source)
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
        stream = self.catalog.streams[image.stream] = Stream(image.stream, self.catalog.effects, self.catalog.clock)
        table, self._image = stream.table, []
        self._configured(r.Configured(image.stream, [task.name for task in image.tasks], image.declared, image.keep))
        stream.durable, stream.replicas, table.schema.loose = image.durable, image.replicas, image.loose
        stream.units_written, stream.samples_written, stream.bytes_written = image.written
        table.closed, table.failure, table.seq, table.written_at = image.closed, image.failure, image.seq, self._now
        table.schema.extend(image.columns)
        table.version, table.newest_version = image.version, image.newest_version
        table.drops, self._tasks = DropLog(image.drops, image.drop_count), []
        for task in image.tasks:
            ledger = stream.tasks[task.name].ledger
            ledger.admitted, ledger.acked, ledger.redelivered = task.admitted, task.acked, task.redelivered
            ledger.reused, ledger.next_step, ledger.trained = task.reused, task.next_step, task.trained
            ledger.last_loss = task.last_alarm
            ledger.dropped.update(task.dropped)
            ledger.groups.update(task.groups)
            for group, (vacant, owed) in task.gaps.items():
                ledger.set_gap(group, vacant, owed, self._now)
            for id, (why, keys) in task.alarms.items():
                ledger.set_loss(id, why, keys, task.alarm_steps.get(id))
            self._tasks.append((ledger, task))
        self._steps += [(image.stream, task) for task in image.tasks]

    def _units(self, record: r.Units) -> None:
        for image in record.units:
            self._image.append(unit := self._unit(image.rows, image.place))
            unit.mask, unit.shared = int(image.mask, 16), image.shared
            if image.lengths:
                unit.measured, unit.lengths = image.measured, array("q", image.lengths)
            self.catalog.stream(record.stream).table.units[unit] = None

    def _samples(self, record: r.Samples) -> None:
        table = self.catalog.stream(record.stream).table
        for image in record.samples:
            parts: list[Any] = list(image.parts)
            parts[::2] = [self._image[index] for index in parts[::2]]
            grown = tuple(int(number, 16) for number in image.grown)
            sample = Sample(image.key, self._now, image.seq, 0, tuple(parts), image.tags, image.version, grown)
            sample.done, sample.failure = int(image.done, 16), image.failure
            for unit, _ in sample.rows():
                sample.mask |= unit.mask
            if image.chunked:
                sample.chunked = {
                    name: Chunks(c.form, c.sealed, c.bounds, [(self._image[i], row) for i, row in c.rows], c.versions)
                    for name, c in image.chunked.items()
                }
                sample.mask |= table.schema.mask_of(name for name, chunks in image.chunked.items() if chunks.sealed)
            for unit, _ in sample.rows():
                unit.live += 1
            table.samples[sample.key] = sample
            for ledger, task in self._tasks:
                for counts, stored in ((ledger.attempts, task.attempts), (ledger.uses, task.uses)):
                    if sample.key in stored:
                        counts[sample] = stored[sample.key]

    def _deal_steps(self) -> None:
        for stream, task in self._steps:
            for step, shares in task.steps.items():
                self._dealt(r.Dealt(stream, task.name, step, shares))
            self._rejected(r.Rejected(stream, task.name, task.rejected))
            for event, seats, number in task.ranks:
                self._ranked(r.Ranked(stream, task.name, event, seats, number))
        self._steps.clear()

    def _receipts(self, record: r.Receipts) -> None:
        self.receipts.update(record.commits)

    def _whole(self, _: r.Whole) -> None:
        pass

    def _configured(self, record: r.Configured) -> None:
        stream = self.catalog.stream(record.stream)
        for name in record.tasks:
            stream.add_task(name)
        stream.configure(Attach(0, record.stream, record.declared, record.keep, None, record.loose, record.replicas))

    def _put(self, put: r.Put) -> None:
        commit, stream = put.commit(), self.catalog.stream(put.stream)
        stream.table.freed.forget(put.keys)
        stream.apply(commit, self._unit(commit.rows, put.place))

    def _ledger(
        self, record: r.Done | r.Tried | r.Used | r.Gapped | r.Dealt | r.Ranked | r.Rejected | r.Alarmed
    ) -> Ledger:
        return self.catalog.stream(record.stream).tasks[record.task].ledger

    def _lookup(self, record: r.Done | r.Tried | r.Used | r.Rejected) -> list[Sample]:
        return self.catalog.stream(record.stream).table.lookup(record.keys)

    def _done(self, record: r.Done) -> None:
        self._ledger(record).conclude(self._lookup(record), record.dropped, record.group)

    def _tried(self, record: r.Tried) -> None:
        self._ledger(record).count_attempt(self._lookup(record))

    def _used(self, record: r.Used) -> None:
        self._ledger(record).count_use(self._lookup(record))

    def _gapped(self, record: r.Gapped) -> None:
        self._ledger(record).set_gap(record.group, record.vacant, record.owed, self._now)

    def _dealt(self, record: r.Dealt) -> None:
        table = self.catalog.stream(record.stream).table
        self._ledger(record).set_step(record.step, list(map(table.lookup, record.shares)))

    def _ranked(self, record: r.Ranked) -> None:
        self._ledger(record).standings.note(record.event, record.seats, record.number)

    def _rejected(self, record: r.Rejected) -> None:
        self._ledger(record).mark_rejected(self._lookup(record))

    def _alarmed(self, record: r.Alarmed) -> None:
        self._ledger(record).set_loss(record.alarm, record.why, record.keys, record.step)

    def _advanced(self, record: r.Advanced) -> None:
        stream = self.catalog.stream(record.stream)
        stream.table.version = record.version
        for task, trained in zip(stream.tasks.values(), record.trained, strict=True):
            task.ledger.trained = trained

    def _deleted(self, record: r.Deleted) -> None:
        self.catalog.stream(record.stream).delete(record.keys)

    def _finished(self, record: r.Finished) -> None:
        self.catalog.stream(record.stream).finish(record.failure)

    def _moved(self, record: r.Moved) -> None:
        if (unit := self._at.pop((record.old.segment, record.old.offset), None)) is not None:
            self._put_at(unit, record.new)


def _mark_dead_rows(stream: Stream) -> None:
    table = stream.table
    table.units = {unit: None for unit in table.units if unit.live}  # the others were kept for a follower alone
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
    r.Used: Replay._used,
    r.Gapped: Replay._gapped,
    r.Dealt: Replay._dealt,
    r.Ranked: Replay._ranked,
    r.Rejected: Replay._rejected,
    r.Alarmed: Replay._alarmed,
    r.Advanced: Replay._advanced,
    r.Deleted: Replay._deleted,
    r.Finished: Replay._finished,
    r.Moved: Replay._moved,
}
