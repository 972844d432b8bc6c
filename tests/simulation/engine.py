"""As much of an engine as a simulated job needs: mail for each peer, a journal, checkpoints, and what units hold."""

import contextlib
from array import array
from collections import defaultdict, deque
from functools import cache
from itertools import count

import msgspec

from streamq.engine.catalog import inputs
from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.effects import Deliver, Free, Log, Notify, Persist, ReplyOnceSynced, Thin
from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.catalog.journal.snapshot import Snapshot
from streamq.engine.catalog.records import AnyRecord
from streamq.engine.catalog.unit import Unit
from streamq.engine.selectors import load_selector
from streamq.protocol import messages as p
from streamq.units.format import Column, Kind, layout_of
from streamq.units.place import Place

STREAM = "s"
CALL = 1 << 30  # the id of every request that is answered at once
_decode = msgspec.msgpack.Decoder(list[AnyRecord]).decode


@cache
def _layout(field):
    return layout_of((Column(field, Kind.RAGGED, "int64"),) if field else ()).encoded


class Engine:
    """A unit is known by the number of its write, which is its place's segment."""

    def __init__(self, tasks, durable):
        self.now = 0.0
        self.peers = count(1)
        self.mail = defaultdict(deque)  # by peer: notices, and plans with what `_values` says of them
        self.written = {}  # by unit: a value for each row
        self.stored = set()  # the units that have not been freed
        self._journal = []
        self.catalog = Catalog("first", load_selector)
        self.ask(p.Attach(0, STREAM, tasks, durable=durable or None))
        if durable:
            self.ask(inputs.Persisted(STREAM, True))
            self.rest()

    @property
    def stream(self):
        return self.catalog.streams[STREAM]

    def ask(self, request, peer=inputs.NO_PEER):
        """The value of its answer, if it is a `CALL`. A failure is raised. Other requests may be left as chores."""
        self._parts = {}
        answer = self._handle(request, peer)
        while answer is None and getattr(request, "id", 0) == CALL and self.catalog.chores.queues:
            answer = self._handle(inputs.Proceed())
        if type(answer) is p.Failure:
            raise answer.error()
        if answer and type(answer.value) is p.TagChanges:
            answer.value = answer.value._replace(tags=self._parts | answer.value.tags)
        return answer and answer.value

    def rest(self):
        while self.catalog.chores.queues:
            self._handle(inputs.Proceed())

    def _handle(self, request, peer=inputs.NO_PEER):
        answer = None
        for effect in self.catalog.handle(peer, request, self.now):
            kind = type(effect)
            if kind is Notify or kind is ReplyOnceSynced:
                message = effect.message if kind is Notify else effect.reply
                if type(message) is p.Part:
                    self._parts |= message.tags
                elif getattr(message, "id", None) == CALL:
                    answer = message
                else:
                    self.mail[effect.peer].append(message)
            elif kind is Deliver:
                self.mail[effect.peer].append((effect.read.plan, self._values(effect.read)))
            elif kind is Log:
                self._journal.append(effect.record)
            elif kind is Free:
                self.stored.remove(effect.unit.place.segment)
            else:
                assert kind in (Persist, Thin), effect
        return answer

    def write(self, peer, keys, field, values, *, length=1, tags=None, version=None, edit=None, permit=None):
        rows, number = len(keys), len(self.written) + 1
        self.written[number] = values
        self.stored.add(number)
        commit = p.Commit(CALL, STREAM, 0, 64, _layout(field), keys, tags and [tags] * rows, [version] * rows, True)
        commit.lengths, commit.edits = array("q", [length] * rows * bool(field)).tobytes(), edit and [edit]
        commit.permits, commit.create = permit and [permit] * rows, tags is not None
        self.ask(inputs.Write(CALL, commit, Unit(number, rows, 64, place=Place(number, 0, 64, 0))), peer)

    def get(self, peer, key, field):
        self.ask(p.Get(CALL, STREAM, [key], [field]), peer)
        return self.mail[peer].pop()[1][0][field]

    def checkpoint(self):
        self.rest()
        with contextlib.closing(Snapshot(self.stream)) as snapshot:
            return msgspec.msgpack.encode(list(snapshot.records([unit.place for unit in snapshot.units])))

    def restore(self, records):
        streams = Replay(_decode(records), "checkpoint", self.now).streams.values()
        self.rest()
        self.ask(inputs.Install(streams, [STREAM] if self.stream.durable else []))
        self.rest()
        assert not self.stored
        self.stored = {unit.place.segment for unit in self.stream.table.units}

    def restart(self):
        """It may come in the middle of a chore."""
        replay = Replay(_decode(msgspec.msgpack.encode(self._journal)), "journal", self.now)
        self.catalog = Catalog(f"after {len(self._journal)}", load_selector, self.now)
        self.ask(inputs.Recover(replay.streams.values(), replay.receipts))
        assert self.stored == {unit.place.segment for unit in self.stream.table.units}

    def _values(self, read):
        """For each row and field, the values of its chunks."""
        plan, rows = read.plan, [defaultdict(list) for _ in read.plan.keys]
        for piece in plan.pieces:
            number = read.units[piece.unit].place.segment
            assert number in self.stored
            for column in plan.fieldsets[piece.fieldset]:
                for index in range(piece.count):
                    rows[piece.at + index][plan.columns[column][0]].append(self.written[number][piece.row + index])
        return rows
