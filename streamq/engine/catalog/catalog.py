"""The catalog: a state machine with one entry point. It does no I/O, reads no clock and takes no entropy.

`handle` applies one request, and returns what the engine must do about it. Every other method only reads.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from types import GeneratorType
from typing import Any, cast

from msgspec import Raw, msgpack

from streamq.engine.catalog import abandoned, inputs, ownership
from streamq.engine.catalog import records as r
from streamq.engine.catalog.batching.selector import SelectorLoader
from streamq.engine.catalog.effects import (
    Deliver,
    Effect,
    Free,
    Log,
    Notify,
    Persist,
    Recommit,
    Refuse,
    ReplyOnceSynced,
)
from streamq.engine.catalog.handlers import samples, seats
from streamq.engine.catalog.handlers.samples import Stored
from streamq.engine.catalog.journal.consistency import inconsistency
from streamq.engine.catalog.journal.snapshot import Snapshot
from streamq.engine.catalog.receipts import Receipts
from streamq.engine.catalog.samples import indexed
from streamq.engine.catalog.samples.authors import Fate
from streamq.engine.catalog.samples.heap import LIGHT_TAG_BYTES, sent_bytes
from streamq.engine.catalog.samples.sample import Sample
from streamq.engine.catalog.samples.table import Clock
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.turns.chores import NO_STREAM, Chores
from streamq.engine.catalog.turns.rota import Rota
from streamq.engine.slices import Work, each, slices
from streamq.errors import (
    CapacityError,
    EngineUnavailable,
    ProtocolError,
    StreamqError,
    UsageError,
    name_some,
    stream_deleted,
)
from streamq.protocol import messages as p
from streamq.sizes import GiB, format_size

_LATER = object()  # a handler's result when an effect will answer the request
_KEYS_AT_ONCE_MAX = 8192  # of one commit
_HEAP_OVERRUN = 1.25
_REQUEST_COST = 4  # in samples, beside its keys


class Catalog:
    def __init__(self, id: str, load_selector: SelectorLoader, now: float = 0.0, heap_limit_bytes: int = GiB) -> None:
        """`id` must differ from that of any earlier catalog that its clients may have known."""
        self.id = id
        self.clock = Clock(now)
        self.streams: dict[str, Stream] = {}
        self.receipts = Receipts()
        self.installs = 0
        self.seats = seats.Seats(id, self.streams, self.stream, load_selector)
        self._effects: list[Effect] = []
        self._entered = 0
        self._leftovers = ownership.Leftovers()
        self._used: defaultdict[int, set[str]] = defaultdict(set)  # by peer: the streams that it may have tickets in
        self._opened: defaultdict[int, set[str]] = defaultdict(set)  # and the others that it must leave
        self._moves: dict[object, list[Log]] = {}  # for each image that is being made: the units that have moved since
        self.waited: set[str] = set()  # the streams whose waits are to be looked at, since they have changed
        self.chores = Chores()
        self.rota = Rota()
        self.heap_bytes = 0  # as of each stream's last tick
        self._heap_limit_bytes = heap_limit_bytes
        self._heap_of: dict[str, int] = {}
        self.retaining: set[str] = set()  # those that may hold samples which have left

    def handle(self, peer: int, request: inputs.Input, now: float) -> list[Effect]:
        """A request that has an id is answered by one of the effects, now or later. A long one becomes a chore.

        Raises `ProtocolError` if the peer has broken the protocol, and cannot go on.
        """
        self.clock.now, chores, name = now, self.chores, self._stream_of(peer, request)
        if name in chores.queues and type(request) is not inputs.Create:
            self._hold(name, peer, request)
        else:
            self._apply(name, peer, request)
        if chores.fresh:
            chores.run(only_fresh=True)
        done = self._effects.copy()
        self._effects.clear()
        return done

    def _stream_of(self, peer: int, request: inputs.Input) -> str | None:
        name: str | None = getattr(request.commit if type(request) is inputs.Write else request, "stream", None)
        return name or self.seats.stream_of(peer)

    def _hold(self, name: str, peer: int, request: inputs.Input) -> None:
        promised, commit = self._promises(name), request.commit if type(request) is inputs.Write else request
        if type(request) is p.Consume:
            self.seats.joining[peer] = name

        def apply() -> None:
            if type(request) is inputs.Write and self._promises(name) != promised:
                self._effects.append(Recommit(peer, request))
                return
            with self._refusing(peer):
                self._apply(name, peer, request)

        self.chores.in_turn(name, apply, _REQUEST_COST + len(getattr(commit, "keys", ())))

    def _promises(self, name: str) -> tuple[bool, bool]:
        stream = self.streams.get(name)
        return (bool(stream.durable), stream.is_replicated) if stream else (False, False)

    def _apply(self, name: str | None, peer: int, request: inputs.Input) -> None:
        id = 0
        try:
            if isinstance(request, p.Call):
                id = request.id
                if request.stream_id and type(request) is not p.Consume:
                    self.stream(getattr(request, "stream", ""), request.stream_id)
            value = _HANDLERS[type(request)](self, peer, request)
        except ProtocolError:
            raise
        except StreamqError as error:
            value = error
        if type(value) is GeneratorType:
            self.chores.add(name or NO_STREAM, self._answer_after(value, name, peer, id))
        else:
            self._answer(name, peer, id, value)

    def _answer_after(self, work: Work[object], name: str | None, peer: int, id: int) -> Work[None]:
        with self._refusing(peer):
            try:
                value = yield from work
            except StreamqError as error:
                value = error
            self._answer(name, peer, id, value)

    def _answer(self, name: str | None, peer: int, id: int, value: object) -> None:
        if name is not None:
            self._touch(name)
        if not id or value is _LATER:
            return
        if type(value) is Stored:
            answer = ReplyOnceSynced if value.stream.table.journalled else Notify
            self._effects.append(answer(peer, p.Reply(id, value.value)))
        else:
            failed = isinstance(value, StreamqError)
            self._effects.append(Notify(peer, p.Failure.of(id, cast(Any, value)) if failed else p.Reply(id, value)))

    @contextlib.contextmanager
    def _refusing(self, peer: int) -> Iterator[None]:
        """For work that runs after its `handle` has returned. An error must then reach the peer as an effect."""
        try:
            yield
        except ProtocolError as error:
            self._effects.append(Refuse(peer, error))
        except Exception as error:
            self._effects.append(Refuse(peer, ProtocolError(f"the engine could not handle a request: {error!r}")))
            raise

    def _touch(self, name: str) -> None:
        if (stream := self.streams.get(name)) is not None:
            self.rota.touched[name] = None
            if stream.waits:
                self.waited.add(name)

    def validate(self) -> None:
        """Raise `AssertionError` if its state contradicts itself. This scans everything, so it is for tests."""
        self.seats.validate()
        for name, stream in self.streams.items():
            if self.chores.is_working(name):
                continue
            if (fault := inconsistency(stream)) is not None:
                raise AssertionError(f"stream {name!r} has an impossible {fault}")
            if stream.is_attended and name not in self.rota.touched:
                raise AssertionError(f"the waits of stream {name!r} would not be woken")
            stream.waits.validate()
            for task in stream.tasks.values():
                task.validate()

    # Questions.

    def stream(self, name: str, id: str = "") -> Stream:
        """With an `id`, no later stream of that name will do."""
        stream = self.streams.get(name)
        if id and (stream is None or stream.id != id):
            raise stream_deleted(name)
        if stream is None:
            raise UsageError(f"there is no stream {name!r}: open it with `stream({name!r})` first")
        return stream

    @property
    def strain(self) -> str | None:
        if self.heap_bytes < self._heap_limit_bytes:
            return None
        return f"its records of keys and tags have reached heap_limit={format_size(self._heap_limit_bytes)}"

    def known(self, request: p.Reserve) -> int:
        stream = self.stream(request.stream, request.stream_id)
        stream.check_keys(request.keys, request.create)
        return sum(map(stream.table.samples.__contains__, request.keys))

    def is_at_rest(self, matters: Callable[[Stream], object]) -> bool:
        """Whether those streams have no change that is half made, so that they can be saved or replaced."""
        working = (self.streams.get(name) for name in self.chores.queues if self.chores.is_working(name))
        return not any(stream is not None and matters(stream) for stream in working)

    @contextlib.contextmanager
    def images(self) -> Iterator[Iterable[r.Record]]:
        """What a new journal starts with, as of the moment that this is entered. Its streams must be at rest."""
        with contextlib.ExitStack() as undo:
            journalled = (stream for stream in self.streams.values() if stream.table.journalled)
            snapshots = [undo.enter_context(contextlib.closing(Snapshot(stream))) for stream in journalled]
            images = [snapshot.records([unit.place for unit in snapshot.units]) for snapshot in snapshots]
            yield chain([r.Receipts(dict(self.receipts.of))], *images)

    # Writing and reading.

    def _attach(self, peer: int, request: p.Attach) -> object:
        if not request.create and request.stream not in self.streams:
            raise UsageError(
                f"there is no stream {request.stream!r}, and create=False: streams() lists those there are"
            )
        stream = self.streams.get(request.stream) or Stream(request.stream, self._effects, self.clock)
        stream.configure(request)
        if request.stream not in self.streams:
            self._enter(stream)
        self._retain(stream)
        if request.schema:
            self._declare(stream, stream.openers)
        self._open(peer, stream)
        if not stream.durable:
            return stream.id, False
        self._effects.append(Persist(peer, request.id, request.stream))
        return _LATER

    def _reopen(self, peer: int, request: inputs.Reopen) -> None:
        for name, id in request.streams.items():
            if (stream := self.streams.get(name)) is not None and stream.id == id:
                self._open(peer, stream)

    def _open(self, peer: int, stream: Stream) -> None:
        stream.openers.setdefault(peer, stream.table.version)
        self._opened[peer].add(stream.name)
        self._declare(stream, [peer])

    def _declare(self, stream: Stream, peers: Iterable[int]) -> None:
        if dtypes := stream.table.schema.dtypes:
            self._effects += [Notify(peer, p.Declared(stream.id, dtypes)) for peer in peers]

    def _retain(self, stream: Stream) -> None:
        """Begin `keep_last`. A replay of the journal keeps none, since their units may have been deleted from disk."""
        if stream.keep_last:
            stream.table.recent.limit = stream.keep_last
        if stream.keep_last or stream.table.recorders:
            self.retaining.add(stream.name)

    def _list_streams(self, _: int, request: p.ListStreams) -> list[str]:
        return sorted(self.streams)

    def _delete_stream(self, _: int, request: p.DeleteStream) -> Work[Stored | bool]:
        if (stream := self.streams.get(request.stream)) is None:
            return False
        yield from self._remove(stream)
        return Stored(stream, True)

    def _remove(self, stream: Stream) -> Work[None]:
        name, error = stream.name, stream_deleted(stream.name)
        stream.table.log(r.Removed(name))  # ahead of the units, whose files must outlast the journal's need of them
        self._effects += [Notify(peer, p.StreamDeleted(name, stream.id)) for peer in stream.openers]
        stream.waits.fail(error)
        self._effects += [Notify(peer, p.Failure.of(0, error)) for peer in self.seats.unseat(stream)]
        for names in self.waited, self.retaining, *self._used.values(), *self._opened.values():
            names.discard(name)
        del self.streams[name]
        self.rota.forget(name)
        self.heap_bytes -= self._heap_of.pop(name, 0)
        yield from self._free(stream)

    def _write(self, peer: int, request: inputs.Write) -> Stored | Work[Stored]:
        if len(request.commit.keys) > _KEYS_AT_ONCE_MAX:
            return self._write_many(peer, request)
        stream, commit = self._commit(peer, request, None), request.commit
        return Stored(stream, indexed.describe(stream.table, commit.keys) if commit.describe else None)

    def _write_many(self, peer: int, request: inputs.Write) -> Work[Stored]:
        commit, rest, known = request.commit, list[Work[None]](), self.streams.get(request.commit.stream)
        stream = self._commit(peer, request, rest if known and (yield from known.only_creates(commit)) else None)
        yield from chain(*rest)
        return Stored(stream, indexed.describe(stream.table, commit.keys) if commit.describe else None)

    def _commit(self, peer: int, request: inputs.Write, rest: list[Work[None]] | None) -> Stream:
        """With `rest`, the making of its samples is left there."""
        commit = request.commit
        try:
            if self.receipts.is_late(commit):
                raise EngineUnavailable("the put was not applied: its writer has connected again")
            stream = self.stream(commit.stream, commit.stream_id)
            if commit.tags and self.heap_bytes > self._heap_limit_bytes * _HEAP_OVERRUN:
                self._check_tags_fit(stream, commit)
            (self._used if commit.permits else self._opened)[peer].add(commit.stream)
            if rest is None:
                stream.commit(commit, request.unit, peer, request.blobs)
            else:
                rest.append(stream.create_in_slices(commit, request.unit, peer))
        except StreamqError:
            self._effects += map(Free, request.units)
            raise
        if (receipt := self.receipts.note(commit)) and stream.table.journalled:
            stream.table.log(r.Receipts(receipt))  # in the put's frame, so a restart has both or neither
        return stream

    def _check_tags_fit(self, stream: Stream, commit: p.Commit) -> None:
        """Writes to samples that exist never wait for the heap, as only they may free it. So heavy ones are refused."""
        is_heavy = sent_bytes(commit.tags) > LIGHT_TAG_BYTES * len(commit.keys)
        if is_heavy and all(key in stream.table.samples for key in commit.keys):
            raise CapacityError(
                f"the tags of {name_some(commit.keys)} do not fit in the engine, as {self.strain}: put large tags as "
                "fields, or raise heap_limit=",
                commit.keys,
            )

    def _create(self, _: int, request: inputs.Create) -> None:
        name, receipts, created, waiting = request.stream, self.receipts, list[Sample](), set[int]()
        stream = self.streams.get(name)
        if stream is None or name in self.chores.queues or any(self._promises(name)) or stream.table.journalled:
            request.left += range(len(request.commits))
            return
        for index, (peer, commit, unit) in enumerate(zip(request.peers, request.commits, request.units, strict=True)):
            fits = commit.stream == name and commit.stream_id in ("", stream.id) and not commit.describe
            if (
                fits
                and len(commit.keys) <= _KEYS_AT_ONCE_MAX
                and peer not in waiting
                and not receipts.is_late(commit)
                and (new := stream.create(commit, unit, peer))
            ):
                created += new
                if commit.permits or peer not in stream.openers:
                    (self._used if commit.permits else self._opened)[peer].add(name)
                receipts.note(commit)
            else:
                waiting.add(peer)
                request.left.append(index)
        if created:
            stream.admit(created)

    def _change(self, peer: int, request: p.Delete | p.Dismiss | p.Finish | p.Advance) -> Work[Stored]:
        stream = self.stream(request.stream)
        if isinstance(request, p.Delete):
            yield from each(request.keys, partial(stream.clear_keys, fields=request.fields))
            stream.dispatch()
        elif isinstance(request, p.Dismiss):
            yield from stream.dismiss(request.keys, request.reason)
        elif isinstance(request, p.Finish):
            stream.finish(request.failure)
        else:
            self._opened[peer].add(request.stream)
            yield from stream.advance(request, peer)
        return Stored(stream)

    def _get(self, peer: int, request: p.Get) -> object:
        self._effects.append(Deliver(peer, self.stream(request.stream).get(request, peer)))
        return _LATER

    def _scan(self, peer: int, request: p.Scan) -> Work[p.Page]:
        stream = self.stream(request.stream)
        self._used[peer].add(stream.name)
        if request.order == "leaving":
            self.retaining.add(stream.name)
        return stream.scans.next_page(peer, request)

    def _ask_stream(self, peer: int, request: Any) -> object:
        return samples.HANDLERS[type(request)](self.stream(request.stream), peer, request)

    def _ask_seats(self, peer: int, request: Any) -> object:
        return seats.HANDLERS[type(request)](self.seats, peer, request)

    def _list_loose(self, _: int, request: p.ListLoose) -> list[str]:
        return [stream.name for stream in ownership.tables_of(request.job, self.streams) if stream.table.seq]

    def _watch(self, peer: int, request: p.Watch) -> object:
        self.stream(request.stream).waits.add(peer, request)
        self._used[peer].add(request.stream)
        return _LATER

    def _withdraw(self, peer: int, request: p.Withdraw) -> None:
        def withdraw(stream: Stream) -> None:
            stream.waits.withdraw(peer, request.ticket)
            stream.scans.withdraw(peer, request.ticket)
            stream.table.authors.end(peer, request.ticket, Fate.LOST if request.failed else Fate.ENDED)

        self._for_each(self._used.get(peer, ()), withdraw)

    def _for_each(self, names: Iterable[str], change: Callable[[Stream], None]) -> None:
        """Change those streams, each after its chores. All with chores are included: a held request may use one."""

        def apply(name: str) -> None:
            if (stream := self.streams.get(name)) is not None:
                change(stream)
                self._touch(name)

        for name in sorted({*names, *self.chores.queues}):
            self.chores.in_turn(name, partial(apply, name))

    def _bye(self, peer: int, request: p.Bye) -> Stored | None:
        def leave(stream: Stream) -> None:
            stream.leave(peer, request.clean)
            self._used.pop(peer, None)
            self._opened.pop(peer, None)

        self._for_each([*self._used.pop(peer, ()), *self._opened.pop(peer, ())], leave)
        return self.seats.leave(peer, request.clean)

    # News from the engine.

    def _fence(self, _: int, request: inputs.Fence) -> None:
        self.receipts.fence(request.writer, request.id)

    def _relocate(self, _: int, request: inputs.Relocate) -> None:
        request.unit.nodes = request.nodes

    def _saved(self, _: int, request: inputs.Saved) -> None:
        old, request.unit.place = request.unit.place, request.place
        if old is not None and request.place is not None:
            self._effects.append(moved := Log(r.Moved(old, request.place)))
            for moves in self._moves.values():
                moves.append(moved)

    def _persisted(self, _: int, request: inputs.Persisted) -> Work[None]:
        stream = self.stream(request.stream, request.stream_id)
        if stream.table.journalled:  # a restore has replaced it meanwhile
            return
        if request.ok:
            yield from self._start_journals([stream])
        else:
            stream.durable = None

    def _recover(self, _: int, request: inputs.Recover) -> None:
        self.receipts.load(request.receipts)
        for stream in request.streams:
            stream.durable = stream.table.journalled = True
            self._replace(stream)

    def _install(self, _: int, request: inputs.Install) -> None:
        replaced = {}
        for stream in request.streams:
            stream.id, replaced[stream] = "", self.streams.get(stream.name)
            stream.durable = stream.name in request.durable or (None if stream.durable else stream.durable)
            self._replace(stream)
        self.chores.add_for_all([stream.name for stream in replaced], self._settle_in(replaced))

    def _settle_in(self, replaced: dict[Stream, Stream | None]) -> Work[None]:
        for stream, old in replaced.items():
            yield from stream.end_attempts(old)
        yield from self._start_journals([stream for stream in replaced if stream.durable])
        for stream, old in replaced.items():  # whose files must outlast the journal's need of them
            yield from self._free(old) if old else ()
            self._touch(stream.name)

    def _replace(self, stream: Stream) -> None:
        if (old := self.streams.get(stream.name)) is not None:
            stream.succeed(old)
        stream.table.authors.some_gone += 1
        self.installs += 1
        self._enter(stream)
        self._retain(stream)
        self._declare(stream, stream.openers)

    def _free(self, stream: Stream) -> Work[None]:
        for units in slices(stream.table.units):
            for unit in units:
                unit.live = 0
                self._effects.append(Free(unit))
            yield len(units)
        self.chores.add(NO_STREAM, stream.clear())

    def _enter(self, stream: Stream) -> None:
        self._entered += 1
        table, self.streams[stream.name] = stream.table, stream
        table.effects, table.clock, table.tag_log.epoch = self._effects, self.clock, f"{self.id}-{self._entered}"
        stream.id, table.chores = stream.id or table.tag_log.epoch, self.chores
        self._touch(stream.name)
        table.neighbours = self.streams

    def _start_journals(self, streams: list[Stream]) -> Work[None]:
        """Their images are logged in one step, so that a crash leaves all of them or none."""
        images, self._moves[token := object()] = list[Log](), []
        try:
            for stream in streams:
                with contextlib.closing(Snapshot(stream)) as snapshot:
                    for record in snapshot.records([unit.place for unit in snapshot.units]):
                        images.append(Log(Raw(msgpack.encode(record))))
                        yield 1 + len(getattr(record, "samples", ()) or getattr(record, "units", ()))
            self._effects += [*images, *self._moves[token]]
        finally:
            del self._moves[token]
        for stream in streams:
            stream.table.journalled = True

    def _tick(self, _: int, request: inputs.Tick) -> None:
        for stream in self._leftovers.tick(self.streams, self.clock.now):
            if stream.name not in self.chores.queues:
                self.chores.add(stream.name, self._remove(stream))
        for name in self.rota.due(self.streams):
            before, self._heap_of[name] = self._heap_of.get(name, 0), self.streams[name].table.heap_bytes
            self.heap_bytes += self._heap_of[name] - before
            if name in self.chores.queues or self.streams[name].is_attended:
                self.rota.touched[name] = None
            if name not in self.chores.queues:
                self.chores.add(name, self.streams[name].tick())

    def _wake(self, _: int, request: inputs.Wake) -> None:
        for name in [name for name in self.waited if not self.chores.is_working(name)]:
            self.waited.remove(name)
            self.streams[name].waits.wake()

    def _give_way(self, _: int, request: inputs.GiveWay) -> None:
        for name in sorted(name for name in self.retaining if not self.chores.is_working(name)):
            while self.streams[name].table.recent.give_way(self.clock.now):
                request.gave = True
                if not request.everything:
                    break

    def _shed(self, _: int, request: inputs.Shed) -> None:
        """The older half at a time: of the stragglers, or else of the abandoned episodes."""
        streams = [stream for name, stream in self.streams.items() if name not in self.chores.queues]
        if not any(task.backlog.shed_stragglers() for stream in streams for task in stream.tasks.values()):
            for stream in streams:
                if episodes := abandoned.episodes(stream):
                    stream.table.later(each(episodes[: (len(episodes) + 1) // 2], partial(abandoned.give_up, stream)))


_HANDLERS: dict[type, Callable[[Catalog, int, Any], object]] = {
    p.Attach: Catalog._attach,
    inputs.Reopen: Catalog._reopen,
    p.ListStreams: Catalog._list_streams,
    p.DeleteStream: Catalog._delete_stream,
    inputs.Write: Catalog._write,
    inputs.Create: Catalog._create,
    **dict.fromkeys([p.Delete, p.Dismiss, p.Finish, p.Advance], Catalog._change),
    p.Get: Catalog._get,
    p.Scan: Catalog._scan,
    p.ListLoose: Catalog._list_loose,
    **dict.fromkeys([p.Follow, p.ListTags, p.ListDrops, p.Pace, p.Claim], Catalog._watch),
    **dict.fromkeys(samples.HANDLERS, Catalog._ask_stream),
    **dict.fromkeys(seats.HANDLERS, Catalog._ask_seats),
    p.Withdraw: Catalog._withdraw,
    p.Bye: Catalog._bye,
    inputs.Fence: Catalog._fence,
    inputs.Relocate: Catalog._relocate,
    inputs.Saved: Catalog._saved,
    inputs.Persisted: Catalog._persisted,
    inputs.Recover: Catalog._recover,
    inputs.Install: Catalog._install,
    inputs.Tick: Catalog._tick,
    inputs.Wake: Catalog._wake,
    inputs.Proceed: lambda catalog, *_: catalog.chores.run(only_fresh=False),
    inputs.Shed: Catalog._shed,
    inputs.GiveWay: Catalog._give_way,
}
