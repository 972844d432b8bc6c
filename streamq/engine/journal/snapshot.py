"""A stream as it was at one moment, read out a little at a time while it goes on changing. No I/O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from streamq.engine.journal import records as r
from streamq.engine.records import Sample, Unit
from streamq.engine.stream import Stream
from streamq.engine.task import Task
from streamq.units.place import Place

_CHUNK = 1024


class Snapshot:
    def __init__(self, stream: Stream) -> None:
        table = self._table = stream.table
        self.units = list(table.units)
        self._samples = list(table.samples.values())
        self._originals = table.watch(self)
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
            list(map(_task_image, stream.tasks.values())),
        )

    def records(self, places: Sequence[Place | None]) -> Iterator[r.Record]:
        """`places` says where each of `units` is stored."""
        name, index = self._head.stream, {}
        yield self._head
        for first in range(0, len(self.units), _CHUNK):
            units = self.units[first : first + _CHUNK]
            index.update({unit: first + i for i, unit in enumerate(units)})
            yield r.Units(name, [r.UnitImage(unit.rows, f"{unit.mask:x}", places[index[unit]]) for unit in units])
        for first in range(0, len(self._samples), _CHUNK):
            samples = (self._originals.get(sample, sample) for sample in self._samples[first : first + _CHUNK])
            yield r.Samples(name, [_sample_image(sample, index) for sample in samples])

    def close(self) -> None:
        self._table.unwatch(self)


def _task_image(task: Task) -> r.TaskImage:
    backlog = task.backlog
    attempts = {sample.key: count for sample, count in backlog.attempts.items()}
    return r.TaskImage(task.name, backlog.admitted, backlog.acked, backlog.redelivered, dict(backlog.dropped), attempts)


def _sample_image(sample: Sample, index: dict[Unit, int]) -> r.SampleImage:
    parts = list(chain.from_iterable((index[unit], row) for unit, row in sample.rows()))
    grown = [f"{number:x}" for number in sample.grown]
    return r.SampleImage(sample.key, sample.seq, parts, sample.tags, sample.version, grown, f"{sample.done:x}")
