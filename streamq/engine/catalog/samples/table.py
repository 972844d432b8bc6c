"""A stream's samples, by key, and the rows of units that they refer to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from streamq.engine.catalog.effects import Effect, Free, Log
from streamq.engine.catalog.records import Deleted, Record
from streamq.engine.catalog.samples.appends import apply_edit, apply_merge, note_fields, reopened, restart
from streamq.engine.catalog.samples.authors import Author, Authors
from streamq.engine.catalog.samples.blobs import Blobs
from streamq.engine.catalog.samples.changelog import DropLog, TagLog
from streamq.engine.catalog.samples.claims import Claims
from streamq.engine.catalog.samples.heap import GRAIN_BYTES, UNIT_BYTES, mean_weight, weight_of
from streamq.engine.catalog.samples.recent import Recent
from streamq.engine.catalog.samples.rows import Row, SharedRows
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.samples.schema import Schema
from streamq.engine.catalog.turns.chores import NO_STREAM, Chores
from streamq.engine.catalog.unit import Unit
from streamq.engine.slices import Work, empty
from streamq.errors import SampleNotFound, name_some
from streamq.protocol.jobs import PUBLIC, job_of, prefix_of
from streamq.protocol.messages import Commit, Edit

FREED_WINDOW_S = 60.0
_SUPERSEDED = ("doomed", "inherited", "unfinal")


class FreedKeys:
    """Keys freed in the last `FREED_WINDOW_S`, and at most twice that."""

    def __init__(self) -> None:
        self.recent: set[str] = set()
        self._older: set[str] = set()
        self._since = 0.0

    def age(self, now: float, *, everything: bool = False) -> list[set[str]]:
        """Returns the sets that it has let go of."""
        old = []
        for _ in range(2 if everything else now - self._since >= FREED_WINDOW_S):
            old += [self._older] if self._older else []
            self.recent, self._older, self._since = set(), self.recent, now
        return old

    def among(self, keys: Sequence[str]) -> list[str]:
        if self.recent.isdisjoint(keys) and self._older.isdisjoint(keys):
            return []
        return [key for key in keys if key in self.recent or key in self._older]

    def forget(self, keys: Sequence[str]) -> None:
        self.recent.difference_update(keys)
        self._older.difference_update(keys)


@dataclass(slots=True)
class Clock:
    """The catalog is told the time through this."""

    now: float = 0.0


class Written(Struct, gc=False):
    created: list[Sample]
    updated: list[tuple[Sample, int]]  # each with the fields that it had
    failed: list[Sample]


class Neighbour(Protocol):
    @property
    def table(self) -> Table: ...


class Table:
    def __init__(self, name: str, effects: list[Effect], clock: Clock) -> None:
        self.name = name
        self.effects = effects
        self.clock = clock
        self.chores = Chores()  # the catalog's, once it has the stream
        self.schema = Schema(name)
        self.samples: dict[str, Sample] = {}
        self.units: dict[Unit, None] = {}  # oldest first
        self.weight = 0  # of the samples, those that are only lent included
        self.blobs = Blobs()
        self.shared_rows = SharedRows(self.schema)
        self.neighbours: Mapping[str, Neighbour] = {}  # all the streams, by name
        self.links: Counter[str] = Counter()  # by public key
        self.sources: dict[Sample, tuple[Table, dict[str, Sample]]] = {}  # what a removed, lent sample links to
        self.ripe: dict[Sample, None] = {}  # whose doomed fields may no longer be needed
        self.put_bytes = self.held_bytes = 0  # the units' sums
        self.frayed: set[Unit] = set()  # that have lost a row, but not all, since somebody last asked
        self.journalled = self.has_restarts = False
        self._watchers: dict[object, dict[Sample, Sample]] = {}
        self.freed = FreedKeys()
        self.authors = Authors()
        self.claims = Claims(self.samples)
        self.free_when = -1  # the tasks that must be done with a sample; -1, which never is, while samples are kept
        self.recorders = 0  # that it then lingers for, since a restart forgets the samples that are only lent
        self.closed = False
        self.failure: str | None = None
        self.written_at = 0.0
        self.swept_at = 0.0  # for abandoned samples
        self.abandoned: dict[Sample, None] = {}  # as of then
        self.seq = 0
        self.version = 0  # the trainer's
        self.newest_version: int | None = None  # that was put
        self.tag_log = TagLog()
        self.drops = DropLog()
        self.followed: dict[str, None] = {}  # keys that a reader is waiting on
        self.stirred: set[str] = set()  # those of them that have changed
        self.lent: Counter[Sample] = Counter()  # which keep their rows, even once they are removed
        self.recent = Recent(self.lend, self.unlend)

    @property
    def now(self) -> float:
        return self.clock.now

    @property
    def public(self) -> Table | None:
        """Its job's table of samples to link to."""
        stream = self.neighbours.get(prefix_of(job_of(self.name)) + PUBLIC)
        return None if stream is None else stream.table

    @property
    def ending(self) -> str:
        """How it was closed, for a message."""
        return "is finished" if self.failure is None else f"has failed ({self.failure})"

    @property
    def awaits_recorder(self) -> bool:
        return len(self.recent.taps) < self.recorders

    def finished_among(self, keys: Sequence[str]) -> list[str]:
        """Those that every task is done with, whether they were freed lately or linger."""
        lingering = filter(None, map(self.samples.get, keys)) if self.recorders else ()
        return self.freed.among(keys) + [sample.key for sample in lingering if sample.done == self.free_when]

    def create(self, unit: Unit, commit: Commit, authors: Sequence[Author]) -> list[Sample]:
        """`write`, where each row is a new key with whole fields."""
        samples, mask, now, tags, versions = self.samples, unit.mask, self.clock.now, commit.tags, commit.versions
        created = []
        for row, key in enumerate(commit.keys):
            self.seq += 1
            tag, version = tags[row] if tags else None, versions[row] if versions else None
            samples[key] = sample = Sample(key, now, self.seq, mask, (unit, row), tag, version, authors[row])
            created.append(sample)
        unit.live, unit.put_bytes, self.written_at = len(created), unit.nbytes + commit.saved_bytes, now
        self.enter(unit)
        if commit.permits and self.authors.promised:
            self.authors.began(authors)
        self.weigh_written(commit, written := Written(created, [], []))
        if versions or self.followed or self.tag_log.active:
            self._announce(commit, written)
        return created

    def write(self, unit: Unit, commit: Commit, authors: Iterable[Author], first: int = 0) -> Written:
        """The commit may be a slice of the unit's, from its row `first` on."""
        samples, mask, seq, now = self.samples, unit.mask, self.seq, self.now
        keys, written = commit.keys, Written([], [], [])
        nothing = [None] * len(keys)
        if mask and not first:
            unit.live = len(keys) if unit.shared else unit.rows
            unit.put_bytes = (unit.nbytes + commit.saved_bytes) * (len(keys) if unit.shared else 1)
            self.enter(unit)
        elif not mask:
            self.effects.append(Free(unit))
        rows = [0] * len(keys) if unit.shared else range(first, first + len(keys))
        columns = commit.tags or nothing, commit.versions or nothing, commit.edits or nothing, authors
        for row, key, tags, version, edit, author in zip(rows, keys, *columns, strict=True):
            seq += 1
            sample = samples.get(key)
            if sample is None and edit is None:
                samples[key] = sample = Sample(key, now, seq, mask, (unit, row) if mask else (), tags, version, author)
                written.created.append(sample)
                continue
            if edit is not None and edit.merge:
                self._merge(edit, samples[key], unit, row)
                continue
            if sample is None:
                samples[key] = sample = Sample(key, now, seq, 0, (), author=author)
                written.created.append(sample)
            else:
                written.updated.append((sample, sample.mask))
            if self._watchers:
                self._preserve(sample)
            if edit is not None and edit.prefixes:
                self._reopen(edit, sample)
            if sample.chunked:
                if edit is not None and edit.restart:
                    self._restart(edit, sample, author)
                note_fields(sample, 0 if unit.shared else mask, self.schema, author)
            gained = self._overwrite(sample, unit, row, author) if mask and not (edit and edit.append) else 0
            if edit is not None:
                self.authors.beheaded.pop(key, None)
                sealed, kept = apply_edit(edit, sample, unit, row, version, self.schema, author)
                gained |= sealed
                if edit.append and not kept:
                    self._let_go(unit, row)
                if edit.failure is not None:
                    sample.failure = edit.failure
                    written.failed.append(sample)
            if gained & ~sample.mask:
                sample.grown += (sample.mask, seq)
                sample.mask |= gained
            if tags:
                sample.tags = {**sample.tags, **tags} if sample.tags else tags
            if version is not None and version != sample.version:
                known = [each for each in (sample.version, sample.newest, version) if each is not None]
                sample.version, sample.newest = min(known), max(known)
        if commit.permits and self.authors.promised:
            self.authors.began(sample.author for sample in written.created)
        self.seq, self.written_at = seq, now
        self.claims.add(written.created)
        self._announce(commit, written)
        return written

    def hold(self, commit: Commit, blobs: Sequence[Unit]) -> None:
        """Keep a commit's blobs, even if it overwrites their last users."""
        for blob, unit in zip(commit.blobs, blobs, strict=True):
            if not unit.live:
                unit.digest, unit.shared = blob.digest, True
                self.enter(unit)
            self._refer(unit, blob.put_bytes)

    def link(self, commit: Commit, blobs: Sequence[Unit]) -> None:
        """Give the samples of a commit that has just been written its blobs, which `hold` has kept."""
        for blob, unit in zip(commit.blobs, blobs, strict=True):
            for row, name in dict.fromkeys(blob.users):
                for key in commit.keys if commit.shared else commit.keys[row : row + 1]:
                    sample = self.samples[key]
                    held = sample.blobs or {}
                    sample.blobs = {**held, name: (*held.get(name, ()), unit)}
                    self._refer(unit, blob.put_bytes)
            self._let_go(unit, 0)

    def enter(self, unit: Unit) -> None:
        self.units[unit] = None
        self.put_bytes, self.held_bytes = self.put_bytes + unit.put_bytes, self.held_bytes + unit.nbytes
        if unit.digest:
            self.blobs.add(unit)

    def _refer(self, unit: Unit, put_bytes: int) -> None:
        unit.live += 1
        unit.put_bytes += put_bytes
        self.put_bytes += put_bytes

    def adopt(self, sample: Sample) -> None:
        """Count a fork's references to the rows that it has been given."""
        self.trim(sample, {})
        for unit, row in sample.rows():
            self._refer(unit, unit.put_bytes // unit.live)
            self.shared_rows.refer(unit, row)
        self.links.update(sample.extra.links.values())
        self.shed_hidden(sample)

    def shed_hidden(self, sample: Sample) -> None:
        self.shed(sample, sample.extra.hidden & ~(self.whole_fields(sample) | self.schema.known(sample.chunked or ())))

    def whole_fields(self, sample: Sample) -> int:
        """Those that it reads from its `parts`."""
        return (sample.mask | sample.extra.unfinal) & ~self.schema.known([*(sample.chunked or ()), *sample.extra.links])

    def readable(self, sample: Sample) -> int:
        """Its fields, as a read by key sees them."""
        mask = sample.mask if sample.chunked is None else sample.mask | self.schema.known(sample.chunked)
        return mask & ~sample.extra.doomed

    def supersede(self, sample: Sample, fields: int) -> None:
        """Forget all about these fields' values but their rows, which `trim` lets go of."""
        bits, extra = self.schema.bits, sample.extra
        if sample.blobs:
            self.unlink(sample, fields)
        if sample.chunked:
            sample.chunked = {name: c for name, c in sample.chunked.items() if not bits[name] & fields} or None
        if not sample.is_plain:
            self._forget_links(key for name, key in extra.links.items() if bits[name] & fields)
            links = {name: key for name, key in extra.links.items() if not bits[name] & fields}
            sample.amend(links=links, **{name: getattr(extra, name) & ~fields for name in _SUPERSEDED})

    def trim(self, sample: Sample, before: Iterable[Row], coming: int = 0) -> None:
        """Keep the parts that supply a field, or one of those `coming`. Let go of the rest of what it had `before`."""
        kept, wanted = list[object](), self.whole_fields(sample) | coming
        for unit, row in sample.whole_rows():
            if unit.mask & wanted:
                kept += unit, row
                wanted &= ~unit.mask
        sample.parts = tuple(kept)
        after = sample.own_rows()
        for unit, row in before:
            if (unit, row) not in after:
                self._let_go(unit, row, sample)

    def shed(self, sample: Sample, fields: int) -> None:
        """It no longer has these fields, so their bytes can be cut out of the rows that it keeps."""
        self.frayed.update(unit for unit in self.shared_rows.shed(sample, fields) if unit.blank)

    def preserve(self, sample: Sample) -> None:
        """Call it before a sample changes."""
        if self._watchers:
            self._preserve(sample)

    def weigh(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            before, sample.weight = sample.weight, weight_of(sample)
            self.weight += sample.weight - before

    def weigh_written(self, commit: Commit, written: Written) -> None:
        if commit.edits or commit.intent or (mean := mean_weight(commit.keys, commit.tags)) is None:
            self.weigh(written.created)
        else:
            for sample in written.created:
                sample.weight = mean
            self.weight += mean * len(written.created)
        if written.updated and (commit.edits or commit.tags):
            self.weigh(sample for sample, _ in written.updated)

    @property
    def heap_bytes(self) -> int:
        return self.weight * GRAIN_BYTES + len(self.units) * UNIT_BYTES

    def lookup(self, keys: Sequence[str]) -> list[Sample]:
        try:
            return [self.samples[key] for key in keys]
        except KeyError:
            absent = [key for key in keys if key not in self.samples]
            raise SampleNotFound(f"stream {self.name!r} has no key {name_some(absent)}", absent) from None

    def mark_done(self, samples: Iterable[Sample], task_bit: int, deleted: bool = False) -> None:
        free_when, freed, recent = -1 if self.recorders else self.free_when, self.freed.recent, self.recent
        for sample in samples:
            if self._watchers:
                self._preserve(sample)
            sample.done |= task_bit
            if sample.extra.doomed:
                self.ripe[sample] = None
            if sample.done == free_when:
                if recent.limit and not deleted:
                    recent.keep(sample)
                self.remove(sample)
                freed.add(sample.key)
            elif recent.taps and sample.done == recent.all_tasks:
                recent.record(sample, leaving=False)

    def retire(self, samples: list[Sample]) -> None:
        """They have lingered."""
        self.log(Deleted(self.name, [sample.key for sample in samples]))
        for sample in samples:
            if self.recent.limit:
                self.recent.keep(sample)
            self.remove(sample)
            self.freed.recent.add(sample.key)

    def remove(self, sample: Sample) -> None:
        if self._watchers:
            self._preserve(sample)
        del self.samples[sample.key]
        if self.claims.tasks:
            self.claims.remove(sample)
        if sample.chunked is not None and sample.unsealed:
            self.authors.behead(sample.key, sample.author)
        sample.gone = True
        if self.links:
            self._forget_links(sample.extra.links.values())
        if self.recent.taps:
            self.recent.record(sample, leaving=True)
        if self.tag_log.active:
            self.tag_log.note(sample.key, len(self.samples), removed=True)
        if sample.key in self.followed:
            self.stirred.add(sample.key)
        if not (self.lent and sample in self.lent):
            self._release(sample)
        elif sample.extra.links and (public := self.public) is not None:  # its reader needs them, cleared or not
            sources = {key: public.samples[key] for key in sample.extra.links.values() if key in public.samples}
            self.sources[sample] = public, sources
            for source in sources.values():
                public.lend(source)

    def return_sources(self, sample: Sample) -> None:
        public, sources = self.sources.pop(sample)
        if public is self.public:  # or else it has been deleted or replaced, and its units freed
            for source in sources.values():
                public.unlend(source)

    def lend(self, sample: Sample) -> None:
        self.lent[sample] += 1

    def unlend(self, sample: Sample) -> None:
        self.lent[sample] -= 1
        if not self.lent[sample]:
            del self.lent[sample]
            if sample.gone:
                self._release(sample)
            elif sample.done == self.free_when and self.recent.taps and not self.awaits_recorder:
                self.retire([sample])
            if sample in self.sources:
                self.return_sources(sample)

    def log(self, record: Record) -> None:
        if self.journalled:
            self.effects.append(Log(record))

    def later(self, work: Work[None]) -> None:
        """Do it before the stream's next request, over as many turns as it takes."""
        self.chores.add(self.name, work)

    def forget_freed(self, *, everything: bool) -> None:
        if old := self.freed.age(self.now, everything=everything):
            self.chores.add(NO_STREAM, empty(*old))

    def watch(self, watcher: object) -> dict[Sample, Sample]:
        """From now on, a sample that changes first leaves a copy of itself in this dict."""
        return self._watchers.setdefault(watcher, {})

    def unwatch(self, watcher: object) -> None:
        del self._watchers[watcher]

    def _preserve(self, sample: Sample) -> None:
        for originals in self._watchers.values():
            if sample not in originals:
                originals[sample] = original = copy(sample)
                if sample.chunked:
                    original.chunked = {name: chunks.copy() for name, chunks in sample.chunked.items()}

    def _announce(self, commit: Commit, written: Written) -> None:
        if commit.versions:
            known = [version for version in (*commit.versions, self.newest_version) if version is not None]
            self.newest_version = max(known, default=None)
        if self.followed:
            self.stirred.update(self.followed.keys() & commit.keys)
        if self.tag_log.active:
            tagged = [key for key, tags in zip(commit.keys, commit.tags or (), strict=False) if tags]
            for key in dict.fromkeys([*(sample.key for sample in written.created), *tagged]):
                self.tag_log.note(key, len(self.samples))

    def _forget_links(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.links[key] -= 1
            if not self.links[key]:
                del self.links[key]

    def _reopen(self, edit: Edit, sample: Sample) -> None:
        """Complete values become the prefixes of fields that grow."""
        before, fields = sample.own_rows(), self.schema.known(edit.prefixes or ())
        sample.chunked = (sample.chunked or {}) | reopened(edit, sample, self.schema)
        sample.mask &= ~fields
        sample.amend(inherited=sample.extra.inherited & ~fields)
        self.trim(sample, before)

    def _restart(self, edit: Edit, sample: Sample, author: Author) -> None:
        before, self.has_restarts = sample.own_rows(), True
        self.supersede(sample, restart(edit, sample, self.schema, author, self.whole_fields(sample)))
        self.trim(sample, before)

    def _merge(self, edit: Edit, sample: Sample, unit: Unit, row: int) -> None:
        self.preserve(sample)
        before = sample.own_rows()
        apply_merge(edit, sample, unit, row)
        self.trim(sample, before)

    def _overwrite(self, sample: Sample, unit: Unit, row: int, author: Author) -> int:
        """Make a row the sample's newest, and let go of those that it hides. Returns its fields."""
        if sample.chunked or sample.blobs or not sample.is_plain:
            for name, chunks in sample.chunked.items() if sample.chunked and unit.shared else ():
                # Another attempt's next chunk must not follow this value, as a first chunk may.
                if self.schema.bits[name] & unit.mask and not (chunks.sealed or author.continues(chunks.author)):
                    self.authors.behead(sample.key, chunks.author)
            if sample.blobs and (with_blobs := self.schema.known(sample.blobs) & unit.mask):
                sample.amend(hidden=sample.extra.hidden | with_blobs)
            before = sample.own_rows()
            self.supersede(sample, unit.mask)
            sample.parts = (unit, row, *sample.parts)
            self.trim(sample, before, unit.mask)
            return unit.mask
        if not unit.mask & sample.mask:
            sample.parts = (unit, row, *sample.parts)
            return unit.mask
        kept, covered = [unit, row], unit.mask
        for older, older_row in sample.whole_rows():
            if older.mask & ~covered:
                kept += older, older_row
                covered |= older.mask
            else:
                self._let_go(older, older_row, sample)
        sample.parts = tuple(kept)
        return unit.mask

    def unlink(self, sample: Sample, mask: int) -> None:
        """Let go of the blobs of these fields."""
        blobs, bits = sample.blobs or {}, self.schema.bits
        sample.blobs = {name: units for name, units in blobs.items() if not bits[name] & mask} or None
        for name, units in blobs.items():
            for unit in units if bits[name] & mask else ():
                self._let_go(unit, 0)

    def _release(self, sample: Sample) -> None:
        self.weight -= sample.weight
        if sample.blobs:
            self.unlink(sample, -1)
        if sample.chunked:
            for unit, row in sample.own_rows():
                self._let_go(unit, row, sample)
        else:
            parts = sample.parts
            for index in range(0, len(parts), 2):
                self._let_go(parts[index], parts[index + 1], sample)
        sample.parts, sample.chunked = (), None

    def _let_go(self, unit: Unit, row: int, sample: Sample | None = None) -> None:
        share = unit.put_bytes // unit.live
        unit.live -= 1
        unit.put_bytes -= share
        self.put_bytes -= share
        rows = self.shared_rows
        is_kept = bool(rows.extra or rows.unwanted) and rows.leave(sample, unit, row)
        if not unit.live:
            del self.units[unit]
            self.held_bytes -= unit.nbytes
            self.frayed.discard(unit)
            if unit.digest:
                self.blobs.remove(unit)
            self.effects.append(Free(unit))
        elif is_kept or unit.shared:
            if unit.blank:
                self.frayed.add(unit)
        else:
            if unit.dead is None:
                unit.dead = bytearray(unit.rows)
            unit.dead[row] = 1
            self.frayed.add(unit)
