"""One client's requests to the catalog, and everything that must be undone when it goes."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from streamq.engine.catalog.samples.sample import HERE, NOWHERE, Unit
from streamq.engine.catalog.stream import Stream
from streamq.engine.catalog.tasks.leases import Consumer
from streamq.engine.catalog.tasks.task import Task
from streamq.engine.durable.checkpoints import checkpoint, restore
from streamq.engine.node.outbox import LOSS
from streamq.engine.node.session import LATER, LOCAL_HANDLERS, LocalSession
from streamq.engine.selectors import load_selector
from streamq.errors import (
    CapacityError,
    EngineUnavailable,
    PathError,
    ProtocolError,
    SampleLost,
    StorageError,
    StreamqError,
    Timeout,
    UsageError,
    name_some,
)
from streamq.protocol import messages as p
from streamq.protocol.consume_options import checked
from streamq.units.format import parse_layout

if TYPE_CHECKING:
    from streamq.engine.engine import Engine

_USES = {p.Get, p.Release, p.Take, p.Settle, p.Delete}  # the signs that a full store may yet get room
_PAUSE_S = 5.0  # a client that runs, and waits for an answer, is heard from far more often
_RETRY_S = 0.2
_ROOM_PATIENCE_S = (0.25, 5.0)  # on each other node: at first, and once they have all been found full


class Session(LocalSession):
    def __init__(
        self, engine: Engine, send: Callable[[p.Message], None], hang_up: Callable[[], None], node: int | None
    ) -> None:
        """`node` is the one whose memory the client shares, if any."""
        super().__init__(engine, send, hang_up, None if engine.hub is None else engine.hub.reach(node))
        self._engine = engine
        self._catalog = engine.catalog
        self._node = node
        self._durable_seat = False
        self._watched: set[str] = set()
        self._writer: str | None = None
        self._securing: dict[int, Timeout | None] = {}  # commits that await copies, and why if it is for room
        self._impatient: set[int] = set()  # those of them that were withdrawn before they were found to wait for room
        self._seat: tuple[Task, Consumer] | None = None
        self._heard_at = self._woke_at = -math.inf
        self._heard_alarm = self._catalog.alarm

    def dispatch(self, request: p.Request) -> object:
        now = self._catalog.clock.now = time.monotonic()
        if now - self._heard_at > _PAUSE_S:
            self._woke_at = now
        self._heard_at = now
        self._catalog.uses += type(request) in _USES
        return _HANDLERS[type(request)](self, request)

    def reply(self, request: p.Request, answer: p.Reply | p.Failure) -> None:
        if self._engine.durability is not None and type(answer) is p.Reply and self._is_journalled(request):
            self._engine.durability.journal.then(partial(self.answer, answer.id, value=answer.value))
        else:
            self.send(answer)

    def leave(self, bye: p.Bye | None = None) -> None:
        super().leave()
        for name in self._watched:
            self._catalog.stream(name).waits.leave(self.peer)
        if self._seat is not None:
            (task, consumer), self._seat, self.consuming = self._seat, None, False
            task.leave(consumer, clean=bool(bye and bye.clean))

    def close(self) -> None:
        super().close()
        if self._writer is not None and self._engine.writers.get(self._writer) is self:
            del self._engine.writers[self._writer]

    def undeliverable(self, id: int, error: StreamqError) -> None:
        if self._seat is None:
            self.answer(id, error)
        elif id in self._seat[1].leases and isinstance(error, SampleLost):
            self._seat[0].spoil(self._seat[1], id, error.keys, LOSS)
        elif id in self._seat[1].leases:
            self.send(p.Undeliverable(id, p.Failure.of(0, error)))

    def _is_journalled(self, request: p.Request) -> bool:
        """Whether its answer promises that it will survive a crash."""
        if isinstance(request, p.Delete | p.Finish | p.Advance):
            return bool(self._catalog.stream(request.stream).durable)
        return isinstance(request, p.Settle | p.Bye | p.Confirm | p.Reject) and self._durable_seat

    # Writing.

    def _attach(self, request: p.Attach) -> object:
        durability = self._engine.durability
        if request.durable and durability is None:
            raise UsageError(f"stream {request.stream!r} cannot be durable: start the engine with data_dir=")
        if (request.replicas or 1) > 1 and self._engine.hub is None:
            raise UsageError(f"stream {request.stream!r} cannot have replicas: this engine has one node, and no TCP")
        self._catalog.attach(request)
        stream = self._catalog.stream(request.stream)
        if request.replicas and self._engine.hub is not None:
            self._engine.hub.roster.changed = True
        if durability is None or not stream.durable:
            return None
        durability.begin(stream, partial(self.answer, request.id))
        return LATER

    def _commit(self, request: p.Commit) -> object:
        engine = self._engine
        if engine.hub is not None and self._node not in (HERE, None):
            engine.hub.admit(unit := Unit(request.rows, request.nbytes, NOWHERE), self._node, request.home)
        else:
            unit = self.claim(request)
        try:
            if engine.receipts.is_late(request):
                raise EngineUnavailable("the put was not applied: its writer has connected again")
            if request.writer is not None:
                self._writer, engine.writers[request.writer[0]] = request.writer[0], self
            stream = self._catalog.stream(request.stream)
            needs_copies = (stream.replicas or 1) > 1 or (stream.durable and unit.away is not None)
            slow = (needs_copies and engine.hub is not None) or (stream.durable and unit.tail is not None)
            if slow and parse_layout(request.layout).columns:
                engine.inventory.hold([unit])
                self._securing[request.id] = None
                return self.answer_later(request.id, partial(self._secure, request, unit))
            return self._apply(request, unit)
        except StreamqError:
            engine.inventory.drop(unit)
            raise

    async def _secure(self, request: p.Commit, unit: Unit) -> object:
        """Make the copies that the stream promises, and only then apply the commit."""
        engine, stream = self._engine, self._catalog.stream(request.stream)
        try:
            while request.id in self._securing and not (self.closed or unit.lost):
                try:
                    await self._copy(unit, stream, _ROOM_PATIENCE_S[bool(self._securing[request.id])])
                    break
                except (PathError, StorageError):
                    if not (self._was_paused() and self._stalled_owners()):
                        raise
                    await anyio.sleep(_RETRY_S)
                except Timeout as error:
                    what = f"{name_some(request.keys)} of stream {stream.name!r}"
                    timeout = Timeout(f"{what} was not put in time: {error}", request.keys)
                    if request.id in self._impatient:
                        raise timeout from None
                    if request.id in self._securing:
                        self._securing[request.id] = timeout
                    self._admission.warn(self.peer, partial(str, error))
            if request.id not in self._securing:  # it was withdrawn, and has had its answer
                return LATER
            if self.closed or unit.lost:  # its writer may have been told already that it was not applied
                raise EngineUnavailable("the put was not applied: its node or its connection was lost")
            return self._apply(request, unit)
        finally:
            self._securing.pop(request.id, None)
            self._impatient.discard(request.id)
            engine.inventory.unhold([unit])

    def _was_paused(self) -> bool:
        """Now or just now, as by a thread that holds its GIL. Its HBM is then silent with it, though it is not dead."""
        now = time.monotonic()
        return now - self._heard_at > _PAUSE_S or now - self._woke_at < _PAUSE_S

    def _stalled_owners(self) -> dict[str, str]:
        """By node, the owner of a pool of HBM that does not answer."""
        return {name: why for name, node in self._engine.nodes().items() if (why := node["hbm"]["stalled"])}

    async def _copy(self, unit: Unit, stream: Stream, patience_s: float) -> None:
        """One in HBM is saved here, since the queue of durable commits must not wait on its producer."""
        engine = self._engine
        if engine.hub is not None:
            await engine.hub.replication.secure(unit, stream, patience_s)
        if stream.durable and unit.tail is not None and engine.durability is not None:
            engine.saves += 1
            try:
                await engine.durability.save([unit])
            except StorageError as error:
                raise StorageError(f"{error}; the put was not applied") from error
            finally:
                engine.saves -= 1

    def _apply(self, request: p.Commit, unit: Unit) -> object:
        engine, stream = self._engine, self._catalog.stream(request.stream)
        if stream.durable and engine.durability is not None:
            parse_layout(request.layout)
            engine.durability.commit(request, unit, partial(self.answer, request.id))
            return LATER
        stream.commit(request, unit)
        engine.inventory.adopt(unit)
        engine.receipts.note(request)
        return stream.describe(request.keys) if request.describe else None

    def _delete(self, request: p.Delete) -> None:
        self._catalog.stream(request.stream).delete(request.keys)

    def _finish(self, request: p.Finish) -> None:
        self._catalog.stream(request.stream).finish(request.failure)

    def _advance(self, request: p.Advance) -> None:
        self._catalog.stream(request.stream).advance(request.version)

    # Reading.

    def _get(self, request: p.Get) -> object:
        if self._seat is not None or request.id in self.outbox.reads:
            raise ProtocolError(f"plan {request.id} may be in use on this connection")
        read = self._catalog.stream(request.stream).get(request.id, request.keys, request.fields, request.if_common)
        self._engine.inventory.heat.touch(read.units)
        self.outbox.vendor = request.vendor
        self.outbox.deliver(read)
        self.outbox.vendor = None
        return LATER

    def _release(self, request: p.Release) -> None:
        super()._release(request)
        self._engine.activity.count_read(request.paths)

    def _describe(self, request: p.Describe) -> p.Description:
        return self._catalog.stream(request.stream).describe(request.keys)

    def _alarm(self, request: p.Alarm) -> None:
        self._catalog.alarm = self._heard_alarm = request

    def _list_loose(self, _: p.ListLoose) -> list[str]:
        heard, self._heard_alarm = self._heard_alarm, self._catalog.alarm
        if self._heard_alarm is not None and self._heard_alarm is not heard:
            raise CapacityError(self._heard_alarm.why)
        return [name for name, s in self._catalog.streams.items() if s.table.schema.loose and s.table.seq]

    def _watch(self, request: p.Watch) -> object:
        if self._seat is not None or not request.id or request.id in self.outbox.reads:
            raise ProtocolError(f"request {request.id} may be in use on this connection")
        waits = self._catalog.stream(request.stream).waits
        self._watched.add(request.stream)
        waits.add(self.peer, request)
        return LATER

    def _withdraw(self, request: p.Withdraw) -> None:
        super()._withdraw(request)
        if self._securing.get(request.ticket) is not None:
            self.answer(request.ticket, self._securing.pop(request.ticket))
        elif request.ticket in self._securing:
            self._impatient.add(request.ticket)
        for name in self._watched:
            self._catalog.stream(name).waits.withdraw(self.peer, request.ticket)

    def _unreachable(self, request: p.Unreachable) -> object:
        if self._engine.hub is None:
            raise ProtocolError("this engine has no other nodes")
        return self.answer_later(request.id, partial(self._engine.hub.roster.is_alive, request.node))

    # The engine as a whole.

    def _checkpoint(self, request: p.Checkpoint | p.Restore) -> object:
        work = checkpoint if isinstance(request, p.Checkpoint) else partial(restore, wipe_loose=request.wipe_loose)
        return self.answer_later(request.id, partial(work, self._engine, os.path.abspath(os.fsdecode(request.path))))

    def _resume(self, request: p.Resume) -> object:
        """The writer's old connection is ended first, so that nothing of it can be applied after the answer."""
        engine = self._engine
        engine.receipts.fence(request.writer, request.id)
        if (old := engine.writers.get(request.writer, self)) is not self:
            old.hang_up()

        async def account() -> tuple[list[int], list[str], dict[str, str]]:
            error = None if engine.durability is None else await engine.durability.drained()
            unsynced = {name: str(error) for name, stream in self._catalog.streams.items() if error and stream.durable}
            restarted = request.catalog != engine.welcome.catalog
            survivors = [name for name, stream in self._catalog.streams.items() if stream.durable or not restarted]
            return engine.receipts.of.get(request.writer, []), survivors, unsynced

        return self.answer_later(request.id, account)

    def _stats(self, _: p.Stats) -> dict[str, Any]:
        return self._engine.stats()

    def _ping(self, _: p.Ping) -> None:
        pass

    # Consuming.

    def _consume(self, request: p.Consume) -> None:
        fields, resumed = request.options.fields, request.resumed
        if self._seat is not None or self.outbox.reads or len(set(fields)) < len(fields):
            raise ProtocolError("a consumer needs a connection of its own, and distinct fields")
        known = self._catalog.streams.get(request.stream)
        if resumed is not None and resumed.catalog != self._engine.welcome.catalog and not (known and known.durable):
            raise EngineUnavailable(f"the engine restarted, and stream {request.stream!r} was not durable")
        stream, options = self._catalog.stream(request.stream), checked(request.options)
        self.outbox.vendor = request.vendor
        task, self._durable_seat = stream.task(options.task), bool(stream.durable)
        consumer = task.join(self.peer, options, resumed, self._node, load_selector=load_selector)
        self._seat, self.consuming = (task, consumer), True

    def _seated(self) -> tuple[Task, Consumer]:
        if self._seat is None:
            raise ProtocolError("this connection has no consumer")
        return self._seat

    def _want(self, request: p.Want) -> None:
        task, consumer = self._seated()
        task.want(consumer, request.waiting)

    def _confirm(self, request: p.Confirm) -> bool:
        task, consumer = self._seated()
        return task.confirm(consumer, request.lease)

    def _take(self, request: p.Take) -> None:
        task, consumer = self._seated()
        task.take(consumer, request.lease, request.used)

    def _use(self, request: p.Use) -> None:
        if (lease := self._seated()[1].leases.get(request.lease)) is not None and not lease.untaken:
            lease.used = request.used

    def _reject(self, request: p.Reject) -> None:
        task, consumer = self._seated()
        task.reject(consumer, request.lease, request.keys)

    def _settle(self, request: p.Settle) -> None:
        task, consumer = self._seated()
        task.settle(consumer, request.lease, request.outcome)

    def _why_waiting(self, _: p.WhyWaiting) -> str:
        task, consumer = self._seated()
        full = f"; puts are waiting, as {self._admission.explain()}" if self._admission.waiting else ""
        coming = "; a batch is on its way from a disk, a card or another node" if self.outbox.queue else ""
        stalled = "".join(f"; on node {name!r}, {why}" for name, why in self._stalled_owners().items())
        return task.explain(consumer) + coming + stalled + full


_HANDLERS: dict[type, Callable[[Any, Any], object]] = {
    **LOCAL_HANDLERS,
    p.Attach: Session._attach,
    p.Commit: Session._commit,
    p.Delete: Session._delete,
    p.Finish: Session._finish,
    p.Advance: Session._advance,
    p.Get: Session._get,
    p.Release: Session._release,
    p.Describe: Session._describe,
    p.Alarm: Session._alarm,
    p.ListLoose: Session._list_loose,
    p.Follow: Session._watch,
    p.ListTags: Session._watch,
    p.ListDrops: Session._watch,
    p.Pace: Session._watch,
    p.Withdraw: Session._withdraw,
    p.Unreachable: Session._unreachable,
    p.Checkpoint: Session._checkpoint,
    p.Restore: Session._checkpoint,
    p.Resume: Session._resume,
    p.Stats: Session._stats,
    p.Ping: Session._ping,
    p.Bye: Session.leave,
    p.Consume: Session._consume,
    p.Want: Session._want,
    p.Confirm: Session._confirm,
    p.Take: Session._take,
    p.Use: Session._use,
    p.Reject: Session._reject,
    p.Settle: Session._settle,
    p.WhyWaiting: Session._why_waiting,
}
