"""One stream in the catalog: its options, the rules for writing to it, and its tasks."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from itertools import repeat
from operator import and_, or_
from typing import Any

from msgspec.structs import replace

from streamq.engine.catalog.abandoned import Sweeper
from streamq.engine.catalog.effects import Effect, Free, Read, Thin
from streamq.engine.catalog.records import Advanced, Configured, Deleted, Finished, Put
from streamq.engine.catalog.samples import forks, links
from streamq.engine.catalog.samples.appends import (
    check_beheaded,
    check_edit,
    check_merge,
    check_not_replaced,
    find_prefixes,
    oust_if_other,
    restarted_fields,
)
from streamq.engine.catalog.samples.authors import Author, Fate
from streamq.engine.catalog.samples.plan import plan_read
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.samples.schema import measured_fields
from streamq.engine.catalog.samples.table import FREED_WINDOW_S, Clock, Table, Written
from streamq.engine.catalog.scans import Scans
from streamq.engine.catalog.tasks.leases import Consumer
from streamq.engine.catalog.tasks.task import Task
from streamq.engine.catalog.unit import Unit
from streamq.engine.catalog.waits import Waits
from streamq.engine.slices import Work, each, empty, gather, slices
from streamq.errors import (
    CapacityError,
    ProtocolError,
    SampleNotFound,
    SchemaError,
    StreamClosed,
    UsageError,
    name_some,
)
from streamq.protocol.messages import Advance, Attach, Commit, Fork, Get, Link, Update
from streamq.units.format import parse_layout

_TASKS_MAX = 1024
_REASONS_MAX = 256


class Stream:
    def __init__(self, name: str, effects: list[Effect], clock: Clock) -> None:
        self.name = name
        self.id = ""  # which the catalog gives it. It outlasts restarts and restores, but not a deletion
        self.table = Table(name, effects, clock)
        self.waits = Waits(self)
        self.scans = Scans(self, lambda: self.table.log(self._options()))
        self.tasks: dict[str, Task] = {}
        self.declared: list[str] | None = None
        self.keep: bool | None = None
        self.keep_last: int | None = None
        self.durable: bool | None = None
        self.replicas: int | None = None
        self.units_written = self.samples_written = self.bytes_written = 0
        self.openers: dict[int, int] = {}  # the peers that have it open, and the latest version that each knows of
        self._sweeper = Sweeper()
        self._unheard: list[Task] = []  # tasks that deleted fields are kept for, until they say which they need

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
            ("keep_last", self.keep_last, request.keep_last),
            ("durable", self.durable, request.durable),
            ("replicas", self.replicas, request.replicas),
        ):
            if old is not None and new is not None and old != new:
                raise SchemaError(f"stream {self.name!r} already has {option}={old}, so it cannot have {option}={new}")
        if len(self.tasks.keys() | set(tasks or ())) > _TASKS_MAX:
            raise CapacityError(f"stream {self.name!r} would have more than {_TASKS_MAX} tasks, the limit")
        if request.schema:
            self.table.schema.check_dtypes(request.schema)
            self.table.schema.dtypes = self.table.schema.dtypes | request.schema
        self.keep_last = self.keep_last if request.keep_last is None else request.keep_last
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
        if self.table.links:
            raise UsageError(f"stream {self.name!r} is a partition with links, which only get() and scan() follow")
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

    def trial(self, name: str) -> Task:
        """A task with this stream's fields and no samples, whose changes go nowhere."""
        table = Table(self.name, [], self.table.clock)
        table.schema.extend(list(self.table.schema.columns.values()))
        return Task(name, table, 1)

    def check_keys(self, keys: Sequence[str], create: bool) -> None:
        """Raise if these keys cannot be written."""
        table = self.table
        if late := table.finished_among(keys):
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

    def create(self, request: Commit, unit: Unit, peer: int) -> list[Sample]:
        """The short way for the usual commit: new keys, and whole fields in a known layout. `admit` must follow.

        Any other commit, and any that would be refused, makes no sample and changes nothing.
        """
        keys, table, rows = request.keys, self.table, len(request.keys)
        if request.edits is not None or request.intent is not None or request.blobs or request.shared:
            return []
        if table.closed or not request.create or not (mask := table.schema.masks.get(request.layout)):
            return []
        for column in request.tags, request.versions, request.permits:
            if column is not None and len(column) != rows:
                return []
        measured = measured_fields(request.layout)
        if len(request.lengths) != 8 * len(measured) * rows or (rows > 1 and len(set(keys)) < rows):
            return []
        if not table.samples.keys().isdisjoint(keys) or table.freed.among(keys):
            return []
        authors = table.authors.of(peer, request)
        if request.permits and any(author.void for author in authors):
            return []
        unit.mask = mask
        if measured:
            unit.measured, unit.lengths = measured, array("q", request.lengths)
        if table.journalled:
            table.log(Put.of(request, unit.place, authors[0].writer, []))
        self.units_written += 1
        self.samples_written += rows
        self.bytes_written += unit.nbytes + request.saved_bytes
        return table.create(unit, request, authors)

    def admit(self, created: list[Sample]) -> None:
        """Tell the tasks of what `create` has made, for any number of commits at once."""
        self.table.claims.add(created)
        written = Written(created, [], [])
        for task in self.tasks.values():
            task.backlog.written(written)
        self.dispatch(())

    def commit(self, request: Commit, unit: Unit, peer: int, brought: Sequence[Unit | None] = ()) -> None:
        """Apply a unit whole, or raise with nothing changed."""
        if created := self.create(request, unit, peer):
            self.admit(created)
            return
        keys, table = request.keys, self.table
        _check_shape(request)
        if len(set(keys)) != len(keys):
            twice = [key for key, count in Counter(keys).items() if count > 1]
            raise SchemaError(f"duplicate key {name_some(twice)} in one write to stream {self.name!r}", twice)
        self.check_keys(keys, request.create)
        authors = table.authors.of(peer, request)
        if request.permits and (void := [key for key, author in zip(keys, authors, strict=True) if author.void]):
            raise SampleNotFound(
                f"{name_some(void)} of stream {self.name!r} is from a pace block that began before the job went back, "
                "by a rewind or a restore: leave the block, and make it again in a new one",
                void,
            )
        for key, author, edit in (
            zip(keys, authors, request.edits or repeat(None), strict=False) if table.has_restarts else ()
        ):
            if key in table.samples and not (edit and edit.restart):
                check_not_replaced(key, table.samples[key], author, self.name)
        blobs = table.blobs.choose(request.blobs, brought, unit, table.journalled) if request.blobs else ()
        if request.edits:
            self._check_edits(request, authors)
        if isinstance(intent := request.intent, Fork):
            forks.check_fork(table, keys, intent)
        elif isinstance(intent, Link):
            links.check_link(table, intent, bool(self.tasks))
        elif intent is not None:
            links.check_update(table, keys, intent, list(parse_layout(request.layout).values))
        failed = self.apply(request, unit, authors, blobs)
        if blobs:
            table.effects += [
                Free(spare) for spare, used in zip(brought, blobs, strict=True) if spare and spare is not used
            ]
        for task in self.tasks.values() if failed else ():
            task.backlog.drop([sample for sample in failed if not sample.leased & task.ledger.bit], "failed")
        self.dispatch(())

    def _check_edits(self, request: Commit, authors: Sequence[Author]) -> None:
        for key, edit, author in zip(request.keys, request.edits or (), authors, strict=True):
            if edit is not None and edit.merge:
                check_merge(edit, key, self.table.samples.get(key))
            elif edit is not None:
                oust_if_other(edit, self.table.samples.get(key), author)
                if author.continues(self.table.authors.beheaded.get(key)):
                    check_beheaded(edit, key, self.table.samples.get(key), self.name)
                find_prefixes(edit, key, sample := self.table.samples.get(key), self.table.schema)
                if edit.prefixes and sample is not None:
                    self._check_unread(edit.prefixes, sample)
                check_edit(edit, key, sample, self.table.schema, author)
                if edit.restart and sample is not None:
                    edit.restart = restarted_fields(edit.restart, sample, self.table.schema, author)
                    self._check_restart([name for name in edit.restart if name not in (edit.prefixes or ())], sample)

    def _check_unread(self, names: Collection[str], sample: Sample) -> None:
        """A complete value may grow again only if no task has had it, as that task would miss the rest."""
        fields = self.table.schema.known(names)
        if readers := [name for name, task in self.tasks.items() if task.backlog.has_batched(sample, fields)]:
            raise SchemaError(
                f"field {name_some(list(names))} of {sample.key!r} in stream {self.name!r} was complete, and task "
                f"{name_some(readers)} has it in a batch, so it cannot grow: append() the prefix unsealed and fork() "
                "that, or have the task also wait for a field that is written last",
                [sample.key],
            )

    def _check_restart(self, names: Iterable[str], sample: Sample) -> None:
        """A sealed field may be started again only while its episode is under way, and no task can have read it."""
        for name in [name for name in names if sample.mask & self.table.schema.bits.get(name, 0)]:
            bit = self.table.schema.bits[name]
            if not sample.unsealed or any(task.backlog.may_have_read(sample, bit) for task in self.tasks.values()):
                raise SchemaError(
                    f"field {name!r} of {sample.key!r} in stream {self.name!r} is sealed, and may have been read, so "
                    "it cannot be started again: delete() the key first, or use a new one",
                    [sample.key],
                )

    def apply(self, request: Commit, unit: Unit, authors: Sequence[Author], blobs: Sequence[Unit] = ()) -> list[Sample]:
        """What a replay does again. Returns the samples that it marks failed."""
        table = self.table
        self._register(request, unit, authors[0], blobs)
        if blobs:
            table.hold(request, blobs)
        for key, edit in zip(request.keys, request.edits or (), strict=False):
            for task in self.tasks.values() if edit and edit.prefixes else ():
                task.backlog.retract(table.samples[key], table.schema.known((edit and edit.prefixes) or ()))
        written = table.write(unit, request, authors)
        if isinstance(intent := request.intent, Fork):
            forks.apply_fork(table, written.created, intent)
        elif isinstance(intent, Link):
            links.apply_link(table, request.keys, intent)
        elif intent is not None and not intent.final:
            links.hide(table, request.keys, unit.mask)
        table.weigh_written(request, written)
        if blobs:
            table.link(request, blobs)
        for task in self.tasks.values():
            task.backlog.written(written)
        return written.failed

    def _register(self, request: Commit, unit: Unit, author: Author, blobs: Sequence[Unit]) -> None:
        unit.mask = self.table.schema.admit(request.layout)
        unit.shared = request.shared
        if request.lengths:
            unit.measured, unit.lengths = measured_fields(request.layout), array("q", request.lengths)
        if self.table.journalled:
            self.table.log(Put.of(request, unit.place, author.writer, [blob.place for blob in blobs]))
        if not (request.edits and all(edit and edit.merge for edit in request.edits)):
            self.units_written += 1
            self.samples_written += len(request.keys)
            self.bytes_written += unit.nbytes + request.saved_bytes
            for blob in request.blobs:
                self.bytes_written += blob.put_bytes * len(blob.users)

    def only_creates(self, request: Commit) -> Work[bool]:
        """Whether each row makes a new sample of whole fields, which no task can drop before its slice comes."""
        table, seen = self.table, set[str]()
        if request.edits or request.intent or request.blobs or request.shared or request.permits or table.closed:
            return False
        for keys in slices(request.keys):
            if not table.samples.keys().isdisjoint(keys) or table.freed.among(keys):
                return False
            seen.update(keys)
            yield len(keys) // 4
        return request.create and len(seen) == len(request.keys) and bool(parse_layout(request.layout).columns)

    def create_in_slices(self, request: Commit, unit: Unit, peer: int) -> Work[None]:
        """For a commit that `only_creates`. This call refuses it or logs it, and the work makes its samples."""
        _check_shape(request)
        self._register(request, unit, (authors := self.table.authors.of(peer, request))[0], ())

        def create() -> Work[None]:
            for some in slices(range(len(authors))):
                rows, tags, versions = slice(some[0], some[-1] + 1), request.tags, request.versions
                part = replace(
                    request, keys=request.keys[rows], tags=tags and tags[rows], versions=versions and versions[rows]
                )
                self.table.weigh_written(part, written := self.table.write(unit, part, authors[rows], rows.start))
                for task in self.tasks.values():
                    task.backlog.written(written)
                yield len(some)
            self.dispatch(())

        return create()

    def get(self, request: Get, peer: int) -> Read:
        """Fields that are still growing are read as far as they have got."""
        keys, fields = request.keys, request.fields
        schema, samples = self.table.schema, self.scans.lookup(peer, request.scan, keys)
        masks = [s.mask if s.chunked is None and not s.extra.doomed else self.table.readable(s) for s in samples]
        if request.unfinal:
            masks = [mask | sample.extra.unfinal for mask, sample in zip(masks, samples, strict=True)]
        common = reduce(and_, set(masks), -1)
        if fields is None:
            fields = schema.names(common)
        elif request.if_common:
            fields = [name for name in fields if schema.bits.get(name, 0) & common]
        for name in fields:
            bit = schema.bits.get(name, 0)
            if not common & bit:
                lacking = [key for key, mask in zip(keys, masks, strict=True) if not mask & bit]
                whose = f"key {name_some(lacking)} of stream" if lacking else "stream"
                raise SampleNotFound(f"{whose} {self.name!r} has no field {name!r}", lacking)
        for sample in samples:
            if sample.chunked is not None and not request.scan:
                sample.note_reader(peer, fields)
        borrowed = links.borrowed(self.table, samples, fields) if self.table.links or request.scan else None
        fields = list(dict.fromkeys(fields))
        return plan_read(request.id, samples, fields, schema, borrowed, request.ranges, request.ranged)

    def clear_keys(self, keys: Sequence[str], fields: Sequence[str] | None) -> None:
        """A client's `delete`, of whole samples or of some fields."""
        links.check_unlinked(table := self.table, keys)
        if fields is None:
            self.delete(keys)
            return
        mask = table.schema.known(fields)
        found = (table.samples.get(key) or table.recent.last.get(key) for key in dict.fromkeys(keys))
        self._prune([(sample, mask) for sample in found if sample is not None])

    def _prune(self, asked: Iterable[tuple[Sample, int]]) -> None:
        """Delete each sample's fields: at once, but for those that a task may need and is not done with."""
        table, needs = self.table, [(task.ledger.bit, task.backlog.expected or -1) for task in self.tasks.values()]
        self._unheard = [task for task in self.tasks.values() if task in self._unheard or not task.backlog.expected]
        alike: dict[tuple[int, int], list[Sample]] = {}
        for sample, fields in asked:
            fields &= table.readable(sample) | sample.extra.doomed | sample.extra.unfinal
            later = fields & sample.mask & reduce(or_, (need for bit, need in needs if not sample.done & bit), 0)
            if fields & ~(later & sample.extra.doomed):
                alike.setdefault((fields & ~later, later), []).append(sample)
        updated = [(sample, sample.mask) for samples in alike.values() for sample in samples]
        for (fields, later), samples in alike.items():
            keys = [sample.key for sample in samples if not sample.gone]
            table.log(Deleted(self.name, keys, table.schema.names(fields), table.schema.names(later)))
            for sample in samples:
                forks.prune(table, sample, fields, later)
        for task in self.tasks.values():
            task.backlog.written(Written([], updated, []))

    def _prune_ripe(self, samples: Sequence[Sample]) -> None:
        self._prune([(s, s.extra.doomed) for s in samples if not s.gone or s in self.table.lent])

    def delete(self, keys: Sequence[str]) -> None:
        table = self.table
        samples = [table.samples[key] for key in dict.fromkeys(keys) if key in table.samples]
        for task in self.tasks.values():
            task.backlog.drop(samples, "deleted")
        for sample in samples:
            if not sample.gone:
                table.remove(sample)
        table.recent.forget(keys)
        for key in keys if table.authors.beheaded else ():  # whoever deletes a key means it to start afresh
            table.authors.beheaded.pop(key, None)
        if gone := {*(sample.key for sample in samples), *table.freed.among(keys)}:
            table.freed.forget(keys)
            table.log(Deleted(self.name, list(gone)))

    def dismiss(self, keys: Sequence[str], reason: str) -> Work[None]:
        """Every task drops them, with the other members of the groups that any task has them in."""
        if reason in ("deleted", "failed", "max_attempts"):
            raise UsageError(f"reason={reason!r} has a meaning of its own among the drops: choose another")
        if any(len({*task.ledger.dropped, reason}) > _REASONS_MAX for task in self.tasks.values()):
            raise CapacityError(f"stream {self.name!r} has {_REASONS_MAX} reasons for drops, the limit: use fewer")
        for some in slices(keys):
            samples = [self.table.samples[key] for key in some if key in self.table.samples]
            mates = (mate for task in self.tasks.values() for mate in task.backlog.ready.mates(samples))
            self._dismiss(samples := list(dict.fromkeys([*samples, *mates])), reason)
            yield len(some) + len(samples)
        self.dispatch()

    def _dismiss(self, samples: list[Sample], reason: str) -> None:
        for task in self.tasks.values():
            task.dismiss(samples, reason)
        if not self.tasks:  # there is nobody to count them, and the first task must not get them
            self.delete([sample.key for sample in samples])

    def advance(self, request: Advance, peer: int) -> Work[None]:
        """Every rank may call it, and trail the others. Only a caller that knows of a later version is going back."""
        table, version = self.table, request.version
        known = min(self.openers.get(peer, table.version), table.version)
        if request.reached is not None:
            known = min(known, request.reached)
        if version < known - 1 and not request.rewind:
            raise UsageError(
                f"stream {self.name!r} is at version {table.version}, so it cannot advance to {version}: to resume "
                f"from an older model call advance({version}, rewind=True), and for a new job delete_stream() first"
            )
        if request.rewind:
            yield from self._rewind(version)
        self.openers[peer] = version if request.rewind else max(version, known)
        if version > table.version or (request.rewind and version < table.version):
            gained, table.version = version - table.version, version
            for task in self.tasks.values():
                task.advance(gained)
            table.log(Advanced(self.name, version, [task.ledger.trained for task in self.tasks.values()]))
            for task in self.tasks.values():
                yield from task.drop_stale()
        elif not request.rewind:
            return
        self.dispatch()

    def _rewind(self, version: int) -> Work[None]:
        table, cut_off = self.table, set[Author | None]()

        def is_newer(sample: Sample) -> bool:
            newer = sample.version is not None and max(sample.version, sample.newest or sample.version) > version
            if newer and sample.unsealed:
                cut_off.add(sample.author)
            return newer

        newer = yield from gather(table.samples.values(), is_newer)
        table.authors.go_back(version, cut_off)
        yield from each(newer, lambda some: self._dismiss(some, "rewound"))
        for task in self.tasks.values():
            task.rewind()
        yield from self.scans.retire_lingering()
        table.forget_freed(everything=True)  # the job will make those samples again
        self.openers = {other: min(seen, version) for other, seen in self.openers.items()}

    def leave(self, peer: int, clean: bool) -> None:
        self.openers.pop(peer, None)
        self.waits.leave(peer)
        self.scans.leave(peer)
        self.table.authors.leave(peer, Fate.ENDED if clean else Fate.LOST)

    def succeed(self, old: Stream) -> None:
        """Take over the clients of the stream that a restore replaces."""
        self.waits, self.openers, self.table.authors = old.waits, old.openers, old.table.authors
        self.id = old.id
        self.waits.move_to(self)

    def end_attempts(self, old: Stream | None) -> Work[None]:
        """No rank outlives a restore. Nor does an attempt, though its writer may."""
        table, cut_off = self.table, set[Author | None]()
        yield from self.scans.stop_awaiting()
        for task in self.tasks.values():
            task.ledger.standings.rewind()
        for some in slices(table.samples.values()):
            for chunks in (chunks for sample in some if sample.chunked for chunks in sample.chunked.values()):
                chunks.author = None
            yield len(some)
        for some in slices(old.table.samples.values() if old else ()):
            for sample in [sample for sample in some if sample.unsealed]:
                table.authors.behead(sample.key, sample.author)
                if sample.key not in table.samples:
                    cut_off.add(sample.author)
            yield len(some)
        table.authors.go_back(table.version, cut_off)

    def clear(self) -> Work[None]:
        """It has been deleted or replaced, and its units have been freed."""
        table = self.table
        table.forget_freed(everything=True)
        while table.sources:
            table.return_sources(next(reversed(table.sources)))
            yield 1
        for task in self.tasks.values():
            yield from task.backlog.clear()
        yield from table.tag_log.clear()
        yield from empty(table.abandoned, table.samples, table.frayed, table.units)

    def finish(self, failure: str | None) -> None:
        table = self.table
        if not table.closed:
            table.closed, table.written_at = True, table.now
        if table.failure is None:
            table.failure = failure
        table.log(Finished(self.name, failure))
        self.dispatch()

    def dispatch(self, changed: Sequence[Consumer] | None = None) -> None:
        for task in self.tasks.values():
            if task.consumers:
                task.dispatch(changed)

    @property
    def is_attended(self) -> bool:
        """Whether anybody is there to notice at once what time does to it."""
        return bool(self.waits) or any(task.consumers for task in self.tasks.values())

    def tick(self) -> Work[None]:
        self.table.forget_freed(everything=False)
        yield from self._sweeper.tick(self)
        yield from self.scans.tick()
        if any(task.backlog.expected for task in self._unheard):
            self._unheard = []
            doomed = yield from gather(self.table.samples.values(), lambda sample: bool(sample.extra.doomed))
            self.table.ripe |= dict.fromkeys(doomed)
        if self.table.ripe:
            ripe, self.table.ripe = self.table.ripe, {}
            yield from each(ripe, self._prune_ripe)
        for task in self.tasks.values():
            yield from task.tick()
        if self.waits:
            self.waits.wake()
            self.waits.tick()
        if self.table.frayed:
            self.table.effects.append(Thin(self.table.frayed))
            self.table.frayed = set()

    def stats(self) -> dict[str, Any]:
        table, units = self.table, self.units_written or 1
        return {
            "state": "open" if not table.closed else "finished" if table.failure is None else "failed",
            "durable": bool(self.durable),
            "replicas": self.replicas or 1,
            "version": table.version,
            "samples": len(table.samples),
            "samples_kept": len(table.recent.last),
            "heap_bytes": table.heap_bytes,
            "bytes_put": table.put_bytes,
            "bytes_held": table.held_bytes,
            "samples_being_made": table.authors.granted,
            "samples_written": self.samples_written,
            "bytes_written": self.bytes_written,
            "units_written": self.units_written,
            "samples_per_unit": self.samples_written / units,
            "bytes_per_unit": self.bytes_written / units,
            "tasks": {name: task.stats() for name, task in self.tasks.items()},
        }

    def _options(self) -> Configured:
        schema = self.table.schema
        options = self.declared, self.keep, schema.loose, self.replicas, self.keep_last, schema.dtypes
        return Configured(self.name, list(self.tasks), *options, self.table.recorders)

    def add_task(self, name: str) -> Task:
        if name not in self.tasks:
            self.tasks[name] = Task(name, self.table, 1 << len(self.tasks))
            self.table.recent.all_tasks = (1 << len(self.tasks)) - 1
        return self.tasks[name]


def _check_shape(commit: Commit) -> None:
    keys, layout = len(commit.keys), commit.layout
    for column in commit.tags, commit.versions, commit.edits, commit.permits:
        if column is not None and len(column) != keys:
            raise ProtocolError("malformed commit: it needs one tag set, version, edit and permit per key")
    if len(commit.lengths) != 8 * len(measured_fields(layout)) * commit.rows:
        raise ProtocolError("malformed commit: it needs one length per row of each ragged column")
    if commit.blobs:
        fields, users = parse_layout(layout).values, [user for blob in commit.blobs for user in blob.users]
        if (
            len({blob.digest for blob in commit.blobs}) < len(commit.blobs)
            or not all(row < commit.rows and name in fields for row, name in users)
            or commit.edits
        ):
            raise ProtocolError("malformed commit: its blobs must differ, and belong to whole fields of its rows")
    if isinstance(intent := commit.intent, Update):
        if len(intent.stamps) != keys or commit.edits:
            raise ProtocolError("malformed commit: an update needs one stamp per key, and no edit")
    elif intent is not None and (commit.edits or parse_layout(layout).columns):
        raise ProtocolError("malformed commit: a fork or a link has no field and no edit of its own")
    for edit in commit.edits or ():
        if edit and edit.merge and edit.prefixes:
            raise ProtocolError("malformed commit: a merge follows no prefix")
        if edit and edit.restart and set(edit.restart) != set(edit.append or ()):
            raise ProtocolError("malformed commit: a restart needs a first chunk for each of its fields")
        names = edit and (edit.merge or edit.append)
        if names and (commit.shared or names.keys() != parse_layout(layout).values.keys()):
            raise ProtocolError("malformed commit: an append needs a chunk for each field of its own row")
