"""One stream in the catalog: its options, the rules for writing to it, and its tasks."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence
from functools import partial, reduce
from operator import and_
from typing import Any

from streamq.engine.catalog.effects import Effect, Read
from streamq.engine.catalog.records import Advanced, Configured, Deleted, Finished, Put
from streamq.engine.catalog.samples.appends import check_edit
from streamq.engine.catalog.samples.plan import plan_read
from streamq.engine.catalog.samples.schema import measured_fields
from streamq.engine.catalog.samples.table import FREED_WINDOW_S, Clock, Table
from streamq.engine.catalog.tasks.task import Task
from streamq.engine.catalog.unit import Unit
from streamq.engine.catalog.waits import Waits
from streamq.errors import CapacityError, ProtocolError, SampleNotFound, SchemaError, StreamClosed, name_some
from streamq.protocol.messages import Attach, Commit, Description
from streamq.units.format import parse_layout

_TASKS_MAX = 1024


class Stream:
    def __init__(self, name: str, effects: list[Effect], clock: Clock) -> None:
        self.name = name
        self.table = Table(name, effects, clock)
        self.waits = Waits(self)
        self.tasks: dict[str, Task] = {}
        self.declared: list[str] | None = None
        self.keep: bool | None = None
        self.durable: bool | None = None
        self.replicas: int | None = None
        self.units_written = self.samples_written = self.bytes_written = 0

    @property
    def is_replicated(self) -> bool:
        return (self.replicas or 1) > 1

    def configure(self, request: Attach) -> None:
        """An option that is left out fixes nothing. One that contradicts an earlier setting changes nothing."""
        tasks = None if request.tasks is None else sorted(set(request.tasks))
        before = self._options()
        for option, old, new in (
            ("tasks", self.declared, tasks),
            ("keep", self.keep, request.keep),
            ("durable", self.durable, request.durable),
            ("loose", self.table.schema.loose, request.loose),
            ("replicas", self.replicas, request.replicas),
        ):
            if old is not None and new is not None and old != new:
                raise SchemaError(f"stream {self.name!r} already has {option}={old}, so it cannot have {option}={new}")
        if len(self.tasks.keys() | set(tasks or ())) > _TASKS_MAX:
            raise CapacityError(f"stream {self.name!r} would have more than {_TASKS_MAX} tasks, the limit")
        self.keep = self.keep if request.keep is None else request.keep
        self.durable = self.durable if request.durable is None else request.durable
        self.replicas = request.replicas or self.replicas
        self.declared = tasks or self.declared
        self.table.schema.loose = request.loose or self.table.schema.loose
        for name in tasks or ():
            self.add_task(name)
        self.table.free_when = (1 << len(self.tasks)) - 1 if self.declared and not self.keep else -1
        if self._options() != before:
            self.table.log(self._options())

    def task(self, name: str) -> Task:
        """The task that a consumer joins."""
        if not self.keep:
            if self.declared is not None and name not in self.declared:
                raise SchemaError(
                    f"task {name!r} is not among the tasks {self.declared} of stream {self.name!r}, so it could miss "
                    "samples: declare every task with stream(name, tasks=[...]) before the first one consumes"
                )
            self.configure(Attach(0, self.name, self.declared or [name], keep=False))
        elif name not in self.tasks and len(self.tasks) >= _TASKS_MAX:
            raise CapacityError(f"stream {self.name!r} has {_TASKS_MAX} tasks, the limit")
        elif name not in self.tasks:
            self.add_task(name)
            self.table.log(self._options())
        return self.tasks[name]

    def check_keys(self, keys: Sequence[str], create: bool) -> None:
        """Raise if these keys cannot be written."""
        table = self.table
        if late := table.freed.among(keys):
            raise SampleNotFound(
                f"{name_some(late)} of stream {self.name!r} was freed, every task having acknowledged or dropped it, "
                "so this write is too late: use a new key, or delete the key to reuse it within "
                f"{2 * FREED_WINDOW_S:g} s",
                late,
            )
        if not create:
            table.lookup(keys)
        elif table.closed and (new := [key for key in keys if key not in table.samples]):
            raise StreamClosed(
                f"stream {self.name!r} {table.ending}, and takes no new key such as {name_some(new)}", new
            )

    def commit(self, request: Commit, unit: Unit) -> None:
        """Apply a unit whole, or raise with nothing changed."""
        keys, table = request.keys, self.table
        _check_shape(request)
        if len(set(keys)) != len(keys):
            twice = [key for key, count in Counter(keys).items() if count > 1]
            raise SchemaError(f"duplicate key {name_some(twice)} in one write to stream {self.name!r}", twice)
        self.check_keys(keys, request.create)
        for key, edit in zip(keys, request.edits or (), strict=False):
            if edit is not None:
                check_edit(edit, key, table.samples.get(key), table.schema)
        self.apply(request, unit)

    def apply(self, request: Commit, unit: Unit) -> None:
        table = self.table
        unit.mask = table.schema.admit(request.layout, partial(self._is_held_beside, request.keys))
        unit.shared = request.shared
        if request.lengths:
            unit.measured, unit.lengths = measured_fields(request.layout), array("q", request.lengths)
        if table.journalled:
            table.log(Put.of(request, unit.place))
        written = table.write(unit, request)
        self.units_written += 1
        self.samples_written += len(request.keys)
        self.bytes_written += unit.nbytes
        for task in self.tasks.values():
            task.backlog.written(written)
            if task.consumers:
                task.dispatch(())

    def get(self, id: int, keys: Sequence[str], fields: Sequence[str] | None, if_common: bool = False) -> Read:
        """Fields that are still growing are read as far as they have got."""
        schema, samples = self.table.schema, self.table.lookup(keys)
        masks = [s.mask if s.chunked is None else s.mask | schema.mask_of(s.chunked) for s in samples]
        common = reduce(and_, set(masks), -1)
        if fields is None:
            fields = schema.names(common)
        elif if_common:
            fields = [name for name in fields if schema.bits.get(name, 0) & common]
        for name in fields:
            bit = schema.bits.get(name, 0)
            if not common & bit:
                lacking = [key for key, mask in zip(keys, masks, strict=True) if not mask & bit]
                whose = f"key {name_some(lacking)} of stream" if lacking else "stream"
                raise SampleNotFound(f"{whose} {self.name!r} has no field {name!r}", lacking)
        return plan_read(id, samples, list(dict.fromkeys(fields)), schema)

    def describe(self, keys: Sequence[str]) -> Description:
        samples, masks = list(map(self.table.samples.get, keys)), dict[int, int]()
        fields = [None if sample is None else masks.setdefault(sample.mask, len(masks)) for sample in samples]
        tags = [None if sample is None else sample.tags for sample in samples]
        return Description(list(map(self.table.schema.names, masks)), fields, tags)

    def delete(self, keys: Sequence[str]) -> None:
        table = self.table
        samples = [table.samples[key] for key in dict.fromkeys(keys) if key in table.samples]
        for task in self.tasks.values():
            task.backlog.drop(samples, "deleted")
        for sample in samples:
            if not sample.gone:
                table.remove(sample)
        if gone := {*(sample.key for sample in samples), *table.freed.among(keys)}:
            table.freed.forget(keys)
            table.log(Deleted(self.name, list(gone)))
        self.dispatch()

    def advance(self, version: int) -> None:
        """It never goes back, so every rank may call it."""
        if version > self.table.version:
            self.table.version = version
            for task in self.tasks.values():
                task.advance()
            self.table.log(Advanced(self.name, version, [task.ledger.trained for task in self.tasks.values()]))
            self.dispatch()

    def finish(self, failure: str | None) -> None:
        table = self.table
        if not table.closed:
            table.closed, table.written_at = True, table.now
        if table.failure is None:
            table.failure = failure
        table.log(Finished(self.name, failure))
        self.dispatch()

    def dispatch(self) -> None:
        for task in self.tasks.values():
            if task.consumers:
                task.dispatch()

    def tick(self) -> None:
        self.table.freed.age(self.table.now)
        for task in self.tasks.values():
            task.tick()
        if self.waits:
            self.waits.wake()
            self.waits.tick()

    def stats(self) -> dict[str, Any]:
        table, units = self.table, self.units_written or 1
        return {
            "state": "open" if not table.closed else "finished" if table.failure is None else "failed",
            "durable": bool(self.durable),
            "replicas": self.replicas or 1,
            "version": table.version,
            "samples": len(table.samples),
            "samples_being_made": self.waits.permitted,
            "samples_written": self.samples_written,
            "bytes_written": self.bytes_written,
            "units_written": self.units_written,
            "samples_per_unit": self.samples_written / units,
            "bytes_per_unit": self.bytes_written / units,
            "tasks": {name: task.stats() for name, task in self.tasks.items()},
        }

    def _options(self) -> Configured:
        return Configured(self.name, list(self.tasks), self.declared, self.keep, self.table.schema.loose, self.replicas)

    def _is_held_beside(self, keys: Sequence[str], bit: int) -> bool:
        overwritten = set(keys)
        return any(sample.mask & bit and key not in overwritten for key, sample in self.table.samples.items())

    def add_task(self, name: str) -> Task:
        if name not in self.tasks:
            self.tasks[name] = Task(name, self.table, 1 << len(self.tasks))
        return self.tasks[name]


def _check_shape(commit: Commit) -> None:
    keys, layout = len(commit.keys), commit.layout
    if any(column is not None and len(column) != keys for column in (commit.tags, commit.versions, commit.edits)):
        raise ProtocolError("malformed commit: it needs one tag set, one version and one edit per key")
    if len(commit.lengths) != 8 * len(measured_fields(layout)) * commit.rows:
        raise ProtocolError("malformed commit: it needs one length per row of each ragged column")
    for edit in commit.edits or ():
        if edit and edit.append and (commit.shared or edit.append.keys() != parse_layout(layout).values.keys()):
            raise ProtocolError("malformed commit: an append needs a chunk for each field of its own row")
