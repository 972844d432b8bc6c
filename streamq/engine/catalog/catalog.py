"""The catalog: a state machine with one entry point. It does no I/O, reads no clock and takes no entropy.

`handle` applies one request, and returns what the engine must do about it. Every other method only reads.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from msgspec import Struct

from streamq.engine.catalog import abandoned, inputs, ownership, stalls
from streamq.engine.catalog import records as r
from streamq.engine.catalog.batching.selector import SelectorLoader
from streamq.engine.catalog.effects import Deliver, Effect, Free, Log, Notify, Persist, ReplyOnceSynced, Thin
from streamq.engine.catalog.journal.consistency import inconsistency
from streamq.engine.catalog.journal.snapshot import Snapshot
from streamq.engine.catalog.receipts import Receipts
from streamq.engine.catalog.samples import indexed
from streamq.engine.catalog.samples.authors import Fate
from streamq.engine.catalog.samples.table import Clock
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.tasks.leases import Consumer
from streamq.engine.catalog.tasks.task import Task
from streamq.engine.catalog.unit import Unit
from streamq.errors import UNIT_LOST, EngineUnavailable, ProtocolError, StreamqError, UsageError, stream_deleted
from streamq.protocol import messages as p
from streamq.protocol.consume_options import checked

_LATER = object()  # a handler's result when an effect will answer the request


class _Seat(NamedTuple):
    stream: Stream
    task: Task
    consumer: Consumer


class _Stored(Struct, gc=False):
    """A handler's result, when the answer says that a change to this stream has been made for good."""

    stream: Stream
    value: object = None


class Catalog:
    def __init__(self, id: str, load_selector: SelectorLoader, now: float = 0.0) -> None:
        """`id` must differ from that of any earlier catalog that its clients may have known."""
        self.id = id
        self.clock = Clock(now)
        self.streams: dict[str, Stream] = {}
        self.receipts = Receipts()
        self.installs = 0
        self._load_selector = load_selector
        self._effects: list[Effect] = []
        self._seats: dict[int, _Seat] = {}  # by peer
        self._unseated: dict[int, str] = {}  # consumers whose stream was deleted, with its name
        self._entered = 0
        self._leftovers = ownership.Leftovers()
        self._used: defaultdict[int, set[str]] = defaultdict(set)  # by peer: the streams that it must leave
        self.waited: set[str] = set()  # the streams that may have waits
        self.retaining: set[str] = set()  # those that may hold samples which have left

    def handle(self, peer: int, request: inputs.Input, now: float) -> list[Effect]:
        """A request that has an id is answered by one of the effects, now or later.

        Raises `ProtocolError` if the peer has broken the protocol, and cannot go on.
        """
        self.clock.now, effects = now, self._effects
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
            if id:
                effects.append(Notify(peer, p.Failure.of(id, error)))
        else:
            if id and type(value) is _Stored:
                answer = ReplyOnceSynced if value.stream.table.journalled else Notify
                effects.append(answer(peer, p.Reply(id, value.value)))
            elif id and value is not _LATER:
                effects.append(Notify(peer, p.Reply(id, value)))
        done = effects.copy()
        effects.clear()
        return done

    def validate(self) -> None:
        """Raise `AssertionError` if its state contradicts itself. This scans everything, so it is for tests."""
        seated = {(seat.task, seat.consumer) for seat in self._seats.values()}
        if seated != {(task, consumer) for task in self._tasks() for consumer in task.consumers}:
            raise AssertionError("the peers' seats are not the tasks' consumers")
        for name, stream in self.streams.items():
            if (fault := inconsistency(stream)) is not None:
                raise AssertionError(f"stream {name!r} has an impossible {fault}")
            if stream.waits and name not in self.waited:
                raise AssertionError(f"the waits of stream {name!r} would not be woken")
            stream.waits.validate()
        for task in self._tasks():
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

    def is_consumer(self, peer: int) -> bool:
        return peer in self._seats or peer in self._unseated

    def explain(self, peer: int) -> str:
        """Why a consumer has no batch."""
        _, task, consumer = self._seat(peer)
        return task.explain(consumer)

    def known(self, request: p.Reserve) -> int:
        stream = self.stream(request.stream, request.stream_id)
        stream.check_keys(request.keys, request.create)
        return sum(map(stream.table.samples.__contains__, request.keys))

    def holders(self) -> str:
        return stalls.holders(self.streams.values())

    def deadlock(self, completions_blocked: bool) -> str | None:
        if any(self.streams[name].table.recent for name in self.retaining):  # those will be recorded, or give way
            return None
        return stalls.deadlock(self.streams.values(), completions_blocked)

    def sheddable(self) -> int:
        """Samples that are unlikely ever to be used, and that a full engine may drop."""
        episodes = sum(len(abandoned.episodes(stream)) for stream in self.streams.values())
        return episodes + sum(task.backlog.stragglers() for task in self._tasks())

    def progress(self) -> object:
        tasks = (task for task in self._tasks() if task.consumers)
        return [(task, len(task.backlog.ready), task.backlog.leased, task.ledger.acked) for task in tasks]

    def upcoming(self, *, open_only: bool) -> Iterator[tuple[Unit, int, int]]:
        """What tasks will read, the soonest first: a unit, a row and a count. Tasks are taken to advance alike."""
        queues = [task.backlog.upcoming() for task in self._tasks() if task.consumers or not open_only]
        seen: set[tuple[Unit, int, int] | None] = {None}
        for run in chain.from_iterable(zip_longest(*queues)):
            if run not in seen:
                seen.add(run)
                yield run

    @contextlib.contextmanager
    def images(self) -> Iterator[Iterable[r.Record]]:
        """What a new journal starts with, as of the moment that this is entered."""
        with contextlib.ExitStack() as undo:
            journalled = (stream for stream in self.streams.values() if stream.table.journalled)
            snapshots = [undo.enter_context(contextlib.closing(Snapshot(stream))) for stream in journalled]
            images = [snapshot.records([unit.place for unit in snapshot.units]) for snapshot in snapshots]
            yield chain([r.Receipts(dict(self.receipts.of))], *images)

    def _tasks(self) -> Iterator[Task]:
        return (task for stream in self.streams.values() for task in stream.tasks.values())

    def _seat(self, peer: int) -> _Seat:
        if peer not in self._seats:
            if peer in self._unseated:
                raise stream_deleted(self._unseated[peer])
            raise ProtocolError("this connection has no consumer")
        return self._seats[peer]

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
        self._used[peer].add(stream.name)
        self._declare(stream, [peer])

    def _declare(self, stream: Stream, peers: Iterable[int]) -> None:
        if dtypes := stream.table.schema.dtypes:
            self._effects += [Notify(peer, p.Declared(stream.id, dtypes)) for peer in peers]

    def _retain(self, stream: Stream) -> None:
        """Only from now on, since what a replay would keep may have been deleted from the disk."""
        if stream.keep_last:
            stream.table.recent.limit = stream.keep_last
            self.retaining.add(stream.name)

    def _list_streams(self, _: int, request: p.ListStreams) -> list[str]:
        return sorted(self.streams)

    def _delete_stream(self, _: int, request: p.DeleteStream) -> _Stored | bool:
        if (stream := self.streams.get(request.stream)) is None:
            return False
        self._remove(stream)
        return _Stored(stream, True)

    def _remove(self, stream: Stream) -> None:
        name, error = stream.name, stream_deleted(stream.name)
        stream.table.log(r.Removed(name))  # ahead of the units, whose files must outlast the journal's need of them
        self._effects += [Notify(peer, p.StreamDeleted(name, stream.id)) for peer in stream.openers]
        stream.waits.fail(error)
        for consumer in [consumer for task in stream.tasks.values() for consumer in task.consumers]:
            del self._seats[consumer.peer]
            self._unseated[consumer.peer] = name
            self._effects.append(Notify(consumer.peer, p.Failure.of(0, error)))
        self._free(stream)
        for names in self.waited, self.retaining, *self._used.values():
            names.discard(name)
        del self.streams[name]

    def _write(self, peer: int, request: inputs.Write) -> _Stored:
        commit = request.commit
        try:
            if self.receipts.is_late(commit):
                raise EngineUnavailable("the put was not applied: its writer has connected again")
            stream = self.stream(commit.stream, commit.stream_id)
            self._used[peer].add(commit.stream)
            stream.commit(commit, request.unit, peer, request.blobs)
        except StreamqError:
            self._effects += map(Free, request.units)
            raise
        if (receipt := self.receipts.note(commit)) and stream.table.journalled:
            stream.table.log(r.Receipts(receipt))  # in the put's frame, so a restart has both or neither
        return _Stored(stream, indexed.describe(stream.table, commit.keys) if commit.describe else None)

    def _change(self, peer: int, request: p.Delete | p.Dismiss | p.Finish | p.Advance) -> _Stored:
        stream = self.stream(request.stream)
        if isinstance(request, p.Delete):
            stream.delete(request.keys)
        elif isinstance(request, p.Dismiss):
            stream.dismiss(request.keys, request.reason)
        elif isinstance(request, p.Finish):
            stream.finish(request.failure)
        else:
            self._used[peer].add(request.stream)
            stream.advance(request, peer)
        return _Stored(stream)

    def _get(self, peer: int, request: p.Get) -> object:
        self._effects.append(Deliver(peer, self.stream(request.stream).get(request, peer)))
        return _LATER

    def _scan(self, peer: int, request: p.Scan) -> p.Page:
        stream = self.stream(request.stream)
        self._used[peer].add(stream.name)
        if request.order == "leaving":
            self.retaining.add(stream.name)
        return stream.scans.next_page(peer, request)

    def _describe(self, _: int, request: p.Describe) -> p.Description:
        return indexed.describe(self.stream(request.stream).table, request.keys)

    def _locate(self, _: int, request: p.Locate) -> list[str | None]:
        return indexed.locate(self.stream(request.stream).table, request.indexes)

    def _survey(self, _: int, request: p.Survey) -> p.Census | None:
        return indexed.survey(self.stream(request.stream).table, request)

    def _unclaim(self, _: int, request: p.Unclaim) -> _Stored:
        indexed.unclaim((stream := self.stream(request.stream)).table, request.task)
        return _Stored(stream)

    def _list_abandoned(self, _: int, request: p.ListAbandoned) -> dict[str, p.Tags]:
        return {sample.key: sample.tags or {} for sample in abandoned.resumable(self.stream(request.stream))}

    def _list_loose(self, _: int, request: p.ListLoose) -> list[str]:
        return [stream.name for stream in ownership.tables_of(request.job, self.streams) if stream.table.seq]

    def _watch(self, peer: int, request: p.Watch) -> object:
        self.stream(request.stream).waits.add(peer, request)
        self._used[peer].add(request.stream)
        self.waited.add(request.stream)
        return _LATER

    def _withdraw(self, peer: int, request: p.Withdraw) -> None:
        for name in self._used.get(peer, ()):
            self.streams[name].waits.withdraw(peer, request.ticket)
            self.streams[name].scans.withdraw(peer, request.ticket)
            self.streams[name].table.authors.end(peer, request.ticket, Fate.LOST if request.failed else Fate.ENDED)

    def _bye(self, peer: int, request: p.Bye) -> _Stored | None:
        for name in self._used.pop(peer, ()):
            self.streams[name].leave(peer, request.clean)
        self._unseated.pop(peer, None)
        if (seat := self._seats.pop(peer, None)) is None:
            return None
        seat.task.leave(seat.consumer, request.clean)
        return _Stored(seat.stream)

    # Consuming.

    def _consume(self, peer: int, request: p.Consume) -> str | None:
        if self.is_consumer(peer) or len(set(request.options.fields)) < len(request.options.fields):
            raise ProtocolError("a consumer needs a connection of its own, and distinct fields")
        known, resumed = self.streams.get(request.stream), request.resumed
        if resumed is not None and resumed.catalog != self.id and not (known and known.durable):
            raise EngineUnavailable(f"the engine restarted, and stream {request.stream!r} was not durable")
        stream, options = self.stream(request.stream, request.stream_id), checked(request.options)
        if options.task not in stream.tasks:  # try it on a task of no stream first, so that a refusal declares none
            stream.trial(options.task).join(peer, options, load_selector=self._load_selector)
        task = stream.task(options.task)
        consumer = task.join(peer, options, resumed, request.node, load_selector=self._load_selector)
        self._seats[peer] = _Seat(stream, task, consumer)
        if stream.table.closed and not task.ledger.held and resumed is None:
            return (
                f"{task.label} has nothing to consume: the stream {stream.table.ending}, and was before this consumer "
                "began. If this is a new job, call delete_stream() first, or use another name"
            )
        return None

    def _want(self, peer: int, request: p.Want) -> None:
        _, task, consumer = self._seat(peer)
        task.want(consumer, request.waiting)

    def _confirm(self, peer: int, request: p.Confirm) -> _Stored:
        stream, task, consumer = self._seat(peer)
        return _Stored(stream, task.confirm(consumer, request.lease))

    def _take(self, peer: int, request: p.Take) -> None:
        _, task, consumer = self._seat(peer)
        task.take(consumer, request.lease, request.used)

    def _use(self, peer: int, request: p.Use) -> None:
        if (lease := self._seat(peer).consumer.leases.get(request.lease)) is not None and not lease.untaken:
            lease.used = request.used

    def _reject(self, peer: int, request: p.Reject) -> _Stored:
        stream, task, consumer = self._seat(peer)
        task.reject(consumer, request.lease, request.keys)
        return _Stored(stream)

    def _settle(self, peer: int, request: p.Settle) -> _Stored:
        stream, task, consumer = self._seat(peer)
        task.settle(consumer, request.lease, request.outcome)
        return _Stored(stream)

    def _spoil(self, peer: int, request: inputs.Spoil) -> None:
        if (seat := self._seats.get(peer)) is not None and request.lease in seat.consumer.leases:
            seat.task.spoil(seat.consumer, request.lease, request.keys, UNIT_LOST)

    # News from the engine.

    def _fence(self, _: int, request: inputs.Fence) -> None:
        self.receipts.fence(request.writer, request.id)

    def _relocate(self, _: int, request: inputs.Relocate) -> None:
        request.unit.nodes = request.nodes

    def _saved(self, _: int, request: inputs.Saved) -> None:
        old, request.unit.place = request.unit.place, request.place
        if old is not None and request.place is not None:
            self._effects.append(Log(r.Moved(old, request.place)))

    def _persisted(self, _: int, request: inputs.Persisted) -> None:
        stream = self.stream(request.stream, request.stream_id)
        if stream.table.journalled:  # a restore has replaced it meanwhile
            return
        if request.ok:
            self._start_journal(stream)
        else:
            stream.durable = None

    def _recover(self, _: int, request: inputs.Recover) -> None:
        self.receipts.load(request.receipts)
        for stream in request.streams:
            stream.durable = stream.table.journalled = True
            self._replace(stream)

    def _install(self, _: int, request: inputs.Install) -> None:
        for stream in request.streams:
            for task in stream.tasks.values():  # no rank outlives a restore
                task.ledger.standings.rewind()
            for sample in stream.table.samples.values():  # nor does an attempt, though its writer may
                for chunks in sample.chunked.values() if sample.chunked else ():
                    chunks.author = None
            stream.id = ""
            self._replace(stream)
            if stream.name in request.durable:
                stream.durable = True
                self._start_journal(stream)
            elif stream.durable:
                stream.durable = None

    def _replace(self, stream: Stream) -> None:
        if (old := self.streams.get(stream.name)) is not None:
            self._free(old)
            stream.succeed(old)
        stream.table.authors.some_gone = True
        self.installs += 1
        self._enter(stream)
        self._retain(stream)
        self._declare(stream, stream.openers)

    def _free(self, stream: Stream) -> None:
        for unit in stream.table.units:
            unit.live = 0
            self._effects.append(Free(unit))

    def _enter(self, stream: Stream) -> None:
        self._entered += 1
        table, self.streams[stream.name] = stream.table, stream
        table.effects, table.clock, table.tag_log.epoch = self._effects, self.clock, f"{self.id}-{self._entered}"
        stream.id = stream.id or table.tag_log.epoch

    def _start_journal(self, stream: Stream) -> None:
        with contextlib.closing(Snapshot(stream)) as snapshot:
            self._effects += map(Log, snapshot.records([unit.place for unit in snapshot.units]))
        stream.table.journalled = True

    def _tick(self, _: int, request: inputs.Tick) -> None:
        for stream in self._leftovers.tick(self.streams, self.clock.now):
            self._remove(stream)
        for stream in self.streams.values():
            stream.tick()
            if stream.table.frayed:
                self._effects.append(Thin(stream.table.frayed))
                stream.table.frayed = set()

    def _wake(self, _: int, request: inputs.Wake) -> None:
        for name in list(self.waited):
            if waits := self.streams[name].waits:
                waits.wake()
            else:
                self.waited.remove(name)

    def _give_way(self, _: int, request: inputs.GiveWay) -> None:
        for name in sorted(self.retaining):
            while self.streams[name].table.recent.give_way(self.clock.now):
                request.gave = True
                if not request.everything:
                    break

    def _shed(self, _: int, request: inputs.Shed) -> None:
        """The older half at a time: of the stragglers, or else of the abandoned episodes."""
        if not any(task.backlog.shed_stragglers() for task in self._tasks()):
            for stream in self.streams.values():
                episodes = abandoned.episodes(stream)
                abandoned.give_up(stream, episodes[: (len(episodes) + 1) // 2])


_HANDLERS: dict[type, Callable[[Catalog, int, Any], object]] = {
    p.Attach: Catalog._attach,
    inputs.Reopen: Catalog._reopen,
    p.ListStreams: Catalog._list_streams,
    p.DeleteStream: Catalog._delete_stream,
    inputs.Write: Catalog._write,
    **dict.fromkeys([p.Delete, p.Dismiss, p.Finish, p.Advance], Catalog._change),
    p.Get: Catalog._get,
    p.Scan: Catalog._scan,
    p.Describe: Catalog._describe,
    p.Locate: Catalog._locate,
    p.Survey: Catalog._survey,
    p.Claim: Catalog._watch,
    p.Unclaim: Catalog._unclaim,
    p.ListAbandoned: Catalog._list_abandoned,
    p.ListLoose: Catalog._list_loose,
    **dict.fromkeys([p.Follow, p.ListTags, p.ListDrops, p.Pace], Catalog._watch),
    p.Withdraw: Catalog._withdraw,
    p.Bye: Catalog._bye,
    p.Consume: Catalog._consume,
    p.Want: Catalog._want,
    p.Confirm: Catalog._confirm,
    p.Take: Catalog._take,
    p.Use: Catalog._use,
    p.Reject: Catalog._reject,
    p.Settle: Catalog._settle,
    inputs.Spoil: Catalog._spoil,
    inputs.Fence: Catalog._fence,
    inputs.Relocate: Catalog._relocate,
    inputs.Saved: Catalog._saved,
    inputs.Persisted: Catalog._persisted,
    inputs.Recover: Catalog._recover,
    inputs.Install: Catalog._install,
    inputs.Tick: Catalog._tick,
    inputs.Wake: Catalog._wake,
    inputs.Shed: Catalog._shed,
    inputs.GiveWay: Catalog._give_way,
}
