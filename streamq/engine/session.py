"""One client connection's requests, and everything that must be undone when it goes."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from streamq import protocol as p
from streamq.engine.batching.options import checked
from streamq.engine.checkpoints import checkpoint, restore
from streamq.engine.core import Engine
from streamq.engine.hbm import Pool
from streamq.engine.leases import Consumer, State
from streamq.engine.outbox import LOSS, Outbox
from streamq.engine.planning import Read
from streamq.engine.records import Unit
from streamq.engine.task import Task
from streamq.errors import (
    EngineUnavailable,
    ProtocolError,
    SampleLost,
    StorageError,
    StreamqError,
    UsageError,
)
from streamq.units.format import parse_layout

_log = logging.getLogger(__name__)
_LATER = object()  # a handler's result when something else will answer the request


class Session:
    def __init__(
        self, engine: Engine, peer: int, send: Callable[[p.Message], None], hang_up: Callable[[], None]
    ) -> None:
        self.send = send
        self.hang_up = hang_up
        self._engine = engine
        self._catalog = engine.catalog
        self._admission = engine.admission
        self._peer = peer
        self._outbox = Outbox(engine, send, self._undeliverable)
        self.deliver: Callable[[Read], None] = self._outbox.deliver
        self._durable_seat = False
        self._watched: set[str] = set()
        self._pool: Pool | None = None
        self._seat: tuple[Task, Consumer] | None = None
        engine.peers[peer] = self

    def handle(self, request: p.Request) -> None:
        """Raises `ProtocolError` if the connection cannot go on. Any other failure is the request's alone."""
        id = request.id if isinstance(request, p.Call) else 0
        answer: p.Message | None = None
        self._catalog.clock.now = time.monotonic()
        try:
            value = _HANDLERS[type(request)](self, request)
            if value is not _LATER:
                answer = p.Reply(id, value)
        except ProtocolError:
            raise
        except StreamqError as error:
            answer = p.Failure.of(id, error)
        self._engine.apply_effects()
        if not id or answer is None:
            return
        if self._engine.durability is not None and type(answer) is p.Reply and self._is_journalled(request):
            self._engine.durability.journal.then(partial(self._answer, id, value=answer.value))
        else:
            self.send(answer)

    def notify(self, message: p.Message) -> None:
        if self._seat is not None and self._outbox.queue:  # a consumer's news keeps its order
            self._outbox.send_in_turn(message)
        else:
            self.send(message)

    def leave(self, bye: p.Bye | None = None) -> None:
        """End leases and waits. What the client may still be reading or writing stays until `close`."""
        self._admission.leave(self._peer, gone=False)
        for name in self._watched:
            self._catalog.stream(name).waits.leave(self._peer)
        if self._seat is not None:
            (task, consumer), self._seat = self._seat, None
            for lease in consumer.leases.values():
                if bye and bye.used is not None and lease.state is State.TAKEN and lease.id not in bye.used:
                    lease.state = State.PREFETCHED
            task.leave(consumer, clean=bool(bye and bye.clean))

    def close(self) -> None:
        del self._engine.peers[self._peer]
        self.leave()
        self._admission.leave(self._peer, gone=True)
        self._engine.apply_effects()
        self._outbox.close()
        if self._pool is not None:
            self._engine.hbm.leave(self._pool)

    def _is_journalled(self, request: p.Request) -> bool:
        """Whether its answer promises that it will survive a crash."""
        if isinstance(request, p.Delete | p.Finish | p.Advance):
            return bool(self._catalog.stream(request.stream).durable)
        return isinstance(request, p.Settle | p.Bye | p.Confirm | p.Reject) and self._durable_seat

    def _answer(self, id: int, error: StreamqError | None, value: object = None) -> None:
        self.send(p.Reply(id, value) if error is None else p.Failure.of(id, error))

    def _answer_later(self, id: int, work: Callable[[], Awaitable[object]]) -> object:
        async def run() -> None:
            try:
                self.send(p.Reply(id, await work()))
            except StreamqError as error:
                self._answer(id, error)
            except Exception as error:  # noqa: BLE001 - one client's request must not stop the others' engine
                _log.exception("a request failed inside the engine")
                self._answer(id, StorageError(f"the engine could not finish the request: {error!r}"))
            self._engine.settle()

        self._engine.tasks.start_soon(run)
        return _LATER

    # Writing.

    def _attach(self, request: p.Attach) -> object:
        durability = self._engine.durability
        if request.durable and durability is None:
            raise UsageError(f"stream {request.stream!r} cannot be durable: start the engine with data_dir=")
        self._catalog.attach(request)
        stream = self._catalog.stream(request.stream)
        if durability is None or not stream.durable:
            return None
        durability.begin(stream, partial(self._answer, request.id))
        return _LATER

    def _reserve(self, request: p.Reserve) -> object:
        self._admission.reserve(self._peer, request)
        return _LATER

    def _take_slab(self, request: p.TakeSlab) -> int | None:
        return self._admission.take_slab(self._peer, request.nbytes)

    def _withdraw(self, request: p.Withdraw) -> None:
        self._admission.withdraw(self._peer, request.ticket)
        for name in self._watched:
            self._catalog.stream(name).waits.withdraw(self._peer, request.ticket)

    def _give_back(self, request: p.GiveBack) -> None:
        self._admission.give_back(self._peer, request.offset)

    def _why_full(self, request: p.WhyFull) -> str | None:
        self._engine.settle()
        return self._admission.explain() if (self._peer, request.ticket) in self._admission.waiting else None

    def _commit(self, request: p.Commit) -> object:
        self._admission.claim(self._peer, request.offset, request.nbytes)
        unit, engine = Unit(request.rows, request.nbytes, request.offset), self._engine
        try:
            if request.tail is not None:
                engine.hbm.admit(unit, request.tail)
            stream = self._catalog.stream(request.stream)
            if stream.durable and engine.durability is not None:
                parse_layout(request.layout)
                engine.durability.commit(request, unit, partial(self._answer, request.id))
                return _LATER
            stream.commit(request, unit)
        except StreamqError:
            engine.store.drop(unit)
            raise
        engine.store.adopt(unit)
        return stream.describe(request.keys) if request.describe else None

    def _delete(self, request: p.Delete) -> None:
        self._catalog.stream(request.stream).delete(request.keys)

    def _finish(self, request: p.Finish) -> None:
        self._catalog.stream(request.stream).finish(request.failure)

    def _advance(self, request: p.Advance) -> None:
        self._catalog.stream(request.stream).advance(request.version)

    # Reading.

    def _get(self, request: p.Get) -> object:
        if self._seat is not None or request.id in self._outbox.reads:
            raise ProtocolError(f"plan {request.id} may be in use on this connection")
        read = self._catalog.stream(request.stream).get(request.id, request.keys, request.fields, request.if_common)
        self._engine.store.heat.touch(read.units)
        self._outbox.vendor = request.vendor
        self.deliver(read)
        self._outbox.vendor = None
        return _LATER

    def _describe(self, request: p.Describe) -> p.Description:
        return self._catalog.stream(request.stream).describe(request.keys)

    def _list_loose(self, _: p.ListLoose) -> list[str]:
        return [name for name, s in self._catalog.streams.items() if s.table.schema.loose and s.table.seq]

    def _watch(self, request: p.Watch) -> object:
        if self._seat is not None or not request.id or request.id in self._outbox.reads:
            raise ProtocolError(f"request {request.id} may be in use on this connection")
        waits = self._catalog.stream(request.stream).waits
        self._watched.add(request.stream)
        waits.add(self._peer, request)
        return _LATER

    def _release(self, request: p.Release) -> None:
        self._outbox.release(request.read)

    def _undeliverable(self, id: int, error: StreamqError) -> None:
        if self._seat is None:
            self._answer(id, error)
        elif id in self._seat[1].leases and isinstance(error, SampleLost):
            self._seat[0].spoil(self._seat[1], id, error.keys, LOSS)
        elif id in self._seat[1].leases:
            self.send(p.Undeliverable(id, p.Failure.of(0, error)))

    def _suspect(self, request: p.Suspect) -> object:
        path, place = os.fsdecode(request.location.path), request.location.place
        return self._answer_later(request.id, partial(self._engine.transfers.verify, path, place))

    # Owning a pool of HBM.

    def _offer_pool(self, request: p.OfferPool) -> None:
        if self._pool is not None:
            raise ProtocolError("this connection has a pool already")
        self._pool = self._engine.hbm.join(request, self.send)

    def _own_pool(self) -> Pool:
        if self._pool is None:
            raise ProtocolError("this connection has no pool")
        return self._pool

    def _evacuate(self, request: p.Evacuate) -> object:
        return self._answer_later(request.id, partial(self._engine.hbm.evacuate, self._own_pool()))

    def _copied_out(self, request: p.CopiedOut) -> None:
        if (job := self._own_pool().jobs.pop(request.job, None)) is not None and not job.done():
            job.set_result(request.failure)

    def _send_ranges(self, request: p.SendRanges) -> None:
        if (pool := self._engine.hbm.pools.get(request.pool)) is not None:
            pool.send(request)

    # The engine as a whole.

    def _checkpoint(self, request: p.Checkpoint | p.Restore) -> object:
        work = checkpoint if isinstance(request, p.Checkpoint) else partial(restore, wipe_loose=request.wipe_loose)
        return self._answer_later(request.id, partial(work, self._engine, os.path.abspath(os.fsdecode(request.path))))

    def _resume(self, request: p.Resume) -> tuple[list[int], list[str]]:
        durability = self._engine.durability
        survivors = [name for name, stream in self._catalog.streams.items() if stream.durable]
        return durability.receipts.get(request.writer, []) if durability else [], survivors

    def _stats(self, _: p.Stats) -> dict[str, Any]:
        return self._engine.stats()

    def _ping(self, _: p.Ping) -> None:
        pass

    # Consuming.

    def _consume(self, request: p.Consume) -> None:
        if (
            self._seat is not None
            or self._outbox.reads
            or len(set(request.options.fields)) < len(request.options.fields)
        ):
            raise ProtocolError("a consumer needs a connection of its own, and distinct fields")
        known = self._catalog.streams.get(request.stream)
        if request.resumed is not None and not (known and known.durable):
            raise EngineUnavailable(f"the engine restarted, and stream {request.stream!r} was not durable")
        stream = self._catalog.stream(request.stream)
        self._outbox.vendor = request.vendor
        options = checked(request.options)
        task, self._durable_seat = stream.task(options.task), bool(stream.durable)
        self._seat = task, task.join(self._peer, options, request.resumed)

    def _seated(self) -> tuple[Task, Consumer]:
        if self._seat is None:
            raise ProtocolError("this connection has no consumer")
        return self._seat

    def _want(self, request: p.Want) -> None:
        task, consumer = self._seated()
        task.want(consumer, request.waiting)

    def _take(self, request: p.Take) -> None:
        task, consumer = self._seated()
        task.take(consumer, request.lease)

    def _confirm(self, request: p.Confirm) -> bool:
        task, consumer = self._seated()
        return task.confirm(consumer, request.lease)

    def _reject(self, request: p.Reject) -> None:
        task, consumer = self._seated()
        task.reject(consumer, request.lease, request.keys)

    def _settle(self, request: p.Settle) -> None:
        task, consumer = self._seated()
        task.settle(consumer, request.lease, request.outcome)

    def _host_only(self, _: p.HostOnly) -> None:
        self._outbox.vendor = None

    def _why_waiting(self, _: p.WhyWaiting) -> str:
        task, consumer = self._seated()
        full = f"; puts are waiting, as {self._admission.explain()}" if self._admission.waiting else ""
        return task.explain(consumer) + ("; a batch is being read from disk" if self._outbox.queue else "") + full


_HANDLERS: dict[type, Callable[[Session, Any], object]] = {
    p.Attach: Session._attach,
    p.Reserve: Session._reserve,
    p.TakeSlab: Session._take_slab,
    p.Withdraw: Session._withdraw,
    p.GiveBack: Session._give_back,
    p.WhyFull: Session._why_full,
    p.Commit: Session._commit,
    p.Delete: Session._delete,
    p.Finish: Session._finish,
    p.Advance: Session._advance,
    p.Get: Session._get,
    p.Describe: Session._describe,
    p.ListLoose: Session._list_loose,
    p.Follow: Session._watch,
    p.ListTags: Session._watch,
    p.ListDrops: Session._watch,
    p.Pace: Session._watch,
    p.Release: Session._release,
    p.Suspect: Session._suspect,
    p.Checkpoint: Session._checkpoint,
    p.Restore: Session._checkpoint,
    p.Resume: Session._resume,
    p.HostOnly: Session._host_only,
    p.OfferPool: Session._offer_pool,
    p.Evacuate: Session._evacuate,
    p.CopiedOut: Session._copied_out,
    p.SendRanges: Session._send_ranges,
    p.Stats: Session._stats,
    p.Ping: Session._ping,
    p.Bye: Session.leave,
    p.Consume: Session._consume,
    p.Want: Session._want,
    p.Confirm: Session._confirm,
    p.Take: Session._take,
    p.Reject: Session._reject,
    p.Settle: Session._settle,
    p.WhyWaiting: Session._why_waiting,
}
