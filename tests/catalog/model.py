"""A catalog driven with no I/O, beside a plain model of what was written."""

import contextlib
from array import array
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

import msgspec

from streamq.engine.catalog import inputs, records
from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.effects import Deliver, Free, Log, Notify
from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.catalog.journal.snapshot import Snapshot
from streamq.engine.catalog.unit import Unit
from streamq.engine.selectors import load_selector
from streamq.errors import BlobsMissing, StreamqError, Whole
from streamq.protocol import messages as p
from streamq.units.format import BLOB, Column, Kind, layout_of
from streamq.units.place import Place
from tests.catalog.driver import CALL, STREAM, Driver


@dataclass
class Life:
    """One life of a key. A cell is the number of a write, a row of it, and a length."""

    serial: int
    cells: dict = field(default_factory=dict)
    growing: set = field(default_factory=set)
    written_at: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    version: int | None = None
    failed: bool = False
    doomed: set = field(default_factory=set)
    blobs: dict = field(default_factory=dict)  # by field: digests

    def lose(self, name):
        for names in self.doomed, self.growing:
            names.discard(name)
        for named in self.cells, self.written_at, self.blobs:
            named.pop(name, None)

    def length(self, name):
        return sum(length for _, _, length in self.cells[name])

    def has(self, names):
        return all(name in self.cells and name not in self.growing for name in names)


def unit_of(number, rows):
    return Unit(number, rows, 64, place=Place(number, 0, 64, 0))


def stored(record):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(record), type=records.AnyRecord)


def image_of(stream):
    with contextlib.closing(Snapshot(stream)) as snapshot:
        return [stored(record) for record in snapshot.records([unit.place for unit in snapshot.units])]


class Model(Driver):
    def __init__(self, tasks, on_plan, on_notice, keep_last=None):
        super().__init__(tasks, keep_last)
        self.stream.table.schema.mask_of("xyz")  # else their bits depend on whether a consumer names them first
        self.stream.table.journalled = True
        self.journal = image_of(self.stream)
        self.lives = {}
        self.kept = {}  # the lives that `keep_last` has
        self.blobs = {}  # by digest: the number of the unit that came with it
        self.created = 0
        self.concluded = Counter()  # by task, serial and reason
        self.units = set()  # the writes that have not been freed
        self._numbers, self._clock = count(1), count()
        self._on_plan, self._on_notice = on_plan, on_notice

    def write(self, keys, names, lengths, *, tags=None, version=None, edit=None, shared=False, fork=None, blobs=()):
        """Whether it was applied. Each key gets `lengths[i]` elements in every one of the fields `names`."""
        number, rows = next(self._numbers), 1 if shared else len(keys)
        layout = layout_of(tuple(Column(name, Kind.RAGGED, "int64") for name in names))
        commit = p.Commit(0, STREAM, 0, 64, layout.encoded, keys, tags, [version] * len(keys), True, shared=shared)
        commit.lengths, commit.edits = array("q", lengths[:rows] * len(names)).tobytes(), edit and [edit]
        commit.intent, before = fork, image_of(self.stream) if (edit or fork) and not number % 4 else None
        commit.blobs, pending, unit = list(blobs), len(self.effects), unit_of(number, rows)
        brought = [unit_of(next(self._numbers), 1) if blob.nbytes else None for blob in blobs]
        missing = [blob.digest.hex() for blob in blobs if not blob.nbytes and blob.digest not in self.blobs]
        try:
            self.ask(inputs.Write(CALL, commit, unit, blobs=brought))
        except StreamqError as error:
            assert self.effects[pending:] == [Free(each) for each in (unit, *brought) if each]
            del self.effects[pending:]
            assert not isinstance(error, BlobsMissing) or list(error.keys) == missing
            assert before is None or before == image_of(self.stream)
            if not isinstance(error, Whole):
                return False
            edit.stamp, whole = error.keys[0], error.keys[1::2]
            edit.prefixes = {name: p.Chunk(None, self.lives[keys[0]].length(name), "t") for name in whole}
            return self.write(keys, names, lengths, tags=tags, version=version, edit=edit)
        assert not missing
        self.units.update(each.id for each in (unit, *brought) if each)
        self.blobs = {blob.digest: each.id for blob, each in zip(blobs, brought, strict=True) if each} | self.blobs
        for index, key in enumerate(keys):
            if key not in self.lives:
                self.lives[key] = Life(self.created) if fork is None else self._fork(fork)
                self.created += 1
            row = 0 if shared else index
            self._apply(self.lives[key], names, (number, row, lengths[row]), edit or p.Edit())
            life = self.lives[key]
            for digest, name in [(blob.digest, name) for blob in blobs for at, name in blob.users if at == row]:
                life.blobs[name] = life.blobs.get(name, set()) | {digest}
            life.tags |= (tags and tags[index]) or {}
            life.version = min({life.version, version} - {None}, default=None)
        return True

    def _fork(self, fork):
        source = self.lives[fork.key]
        names = (source.cells.keys() - source.doomed) & set("xyz" if fork.fields is None else fork.fields)
        cells = {name: list(source.cells[name]) for name in names}
        blobs = {name: digests for name, digests in source.blobs.items() if name in names}
        return Life(self.created, cells, source.growing & names, {}, dict(source.tags), source.version, blobs=blobs)

    def delete_fields(self, keys, names):
        self.ask(p.Delete(CALL, STREAM, keys, names))
        for life in map((self.kept | self.lives).get, keys):
            life.doomed |= life.cells.keys() & set(names)

    def _prune(self, record):
        for key in record.keys:
            life = self.lives[key]
            for name in record.fields:
                for task_name, task in self.stream.tasks.items():
                    is_done = any(entry[:2] == (task_name, life.serial) for entry in self.concluded)
                    assert is_done or name in life.growing or name not in task.ledger.fields
                assert name in life.doomed
                life.lose(name)

    def _apply(self, life, names, cell, edit):
        for name in edit.prefixes or ():
            life.growing.add(name)
            del life.written_at[name]
        for name in names:
            if edit.append is None:
                life.doomed.discard(name)
                life.blobs.pop(name, None)
                life.cells[name] = [cell]
                life.growing.discard(name)
            elif name not in life.cells:
                life.cells[name] = [cell]
                life.growing.add(name)
            elif edit.append[name].offset in (None, life.length(name)):
                life.cells[name].append(cell)
        life.growing -= life.growing if edit.seal_all else set(edit.seal or ())
        life.failed |= edit.failure is not None
        now = next(self._clock)
        for name in life.cells.keys() - life.growing:
            life.written_at.setdefault(name, now)

    def apply_effects(self):
        """Carry out the effects, checking each plan against what was written."""
        effects, self.effects = self.effects, []
        for effect in effects:
            if isinstance(effect, Free):
                self.units.remove(effect.unit.place.segment)
            elif isinstance(effect, Log):
                self.journal.append(stored(effect.record))
                if isinstance(done := effect.record, records.Done):
                    self.concluded.update((done.task, self.lives[key].serial, done.dropped) for key in done.keys)
                elif isinstance(effect.record, records.Deleted) and effect.record.fields:
                    self._prune(effect.record)
            elif isinstance(effect, Deliver):
                self.check_plan(effect.read)
                self._on_plan(effect.peer, effect.read.plan, [self.lives[key] for key in effect.read.plan.keys])
            elif isinstance(effect, Notify):
                self._on_notice(effect.peer, effect.message)
        samples, last = self.stream.table.samples, self.stream.table.recent.last
        self.kept = {key: self.lives.get(key) or self.kept[key] for key in last}
        for key, life in self.kept.items():  # the journal is not told when these lose their fields
            for name in life.doomed - set(self.stream.table.schema.names(last[key].extra.doomed)):
                life.lose(name)
        self.lives = {key: life for key, life in self.lives.items() if key in samples}
        assert self.lives.keys() == samples.keys()

    def check_plan(self, read):
        plan, found = read.plan, {}
        for piece in plan.pieces:
            number = read.units[piece.unit].place.segment
            assert number in self.units
            for column in plan.fieldsets[piece.fieldset]:
                for i in range(piece.count):
                    found.setdefault((piece.at + i, plan.columns[column][0]), []).append((number, piece.row + i))
        for at, key in enumerate(plan.keys):
            life, names = self.lives.get(key) or self.kept[key], [name for name, _, _ in plan.columns if name != BLOB]
            assert (plan.tags[at] or {}, plan.versions[at]) == (life.tags, life.version)
            for name in names:
                assert found.pop((at, name)) == [cell[:2] for cell in life.cells[name]]
            blobs = {(self.blobs[digest], 0) for name in names for digest in life.blobs.get(name, ())}
            assert set(found.pop((at, BLOB), ())) == blobs
        assert not found

    def _needed(self):
        lives = [*self.lives.values(), *self.kept.values()]
        self.blobs = {each: self.blobs[each] for life in lives for digests in life.blobs.values() for each in digests}
        return {cell[0] for life in lives for cells in life.cells.values() for cell in cells}.union(self.blobs.values())

    def ask(self, request, peer=inputs.NO_PEER):
        self._is_checked = False
        return super().ask(request, peer)

    def check(self):
        if self._is_checked:  # the catalog has been asked nothing since
            return
        self._is_checked = True
        self.catalog.validate()
        assert self.units == self._needed() == {unit.place.segment for unit in self.stream.table.units}
        units = {unit.place.segment: unit for unit in self.stream.table.units if unit.dead}
        for life in [*self.lives.values(), *self.kept.values()] if units else ():
            for name, number, row in [(name, *cell[:2]) for name, cells in life.cells.items() for cell in cells]:
                unit = units.get(number)
                assert not (unit and (unit.dead[row] or any((unit.blank or {}).get(name, b"")[row : row + 1])))
        for name, task in self.stream.tasks.items():
            if task.options is not None and not self.stream.table.closed:
                task.dispatch()
                assert not self.stream.table.effects, "a consumer was left waiting for what it could have had"
            stats = task.stats()
            done = Counter(reason for task_name, _, reason in self.concluded.elements() if task_name == name)
            assert (stats["admitted"], stats["acked"]) == (self.created, done.pop(None, 0))
            assert stats["dropped"] == done
        assert max(Counter(entry[:2] for entry in self.concluded.elements()).values(), default=1) == 1

    def restart(self, compact):
        """From the journal, which must give back exactly the state that there was, but for what `keep_last` had."""
        image = image_of(self.stream)
        self.journal = image if compact else self.journal
        replay = Replay(map(stored, self.journal), "journal", self.now)
        self.catalog = Catalog("later", load_selector, self.now)
        self.ask(inputs.Recover(replay.streams.values(), replay.receipts))
        if self.stream.keep_last:
            self.kept = {}
            self.units &= self._needed()
            self.journal = image_of(self.stream)
            return
        for records_ in (image, replayed := image_of(self.stream)):
            records_[0].written, records_[0].durable = records_[0].written[:2], True
        for theirs, ours in zip(msgspec.to_builtins(replayed), msgspec.to_builtins(image), strict=True):
            for pair in zip(theirs, ours, strict=True):
                assert pair[0] == pair[1]
        self.journal = image_of(self.stream) if compact else self.journal
