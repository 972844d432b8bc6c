"""One client connection's requests, and everything that must be undone when it goes."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from streamq import protocol as p
from streamq.engine.core import Engine
from streamq.engine.leases import Consumer
from streamq.engine.planning import Read
from streamq.engine.records import Unit
from streamq.engine.task import Task
from streamq.errors import ProtocolError, StreamqError

_LATER = object()  # a handler's result when something else will answer the request


class Session:
    def __init__(self, engine: Engine, peer: int, send: Callable[[p.Message], None]) -> None:
        self.send = send
        self._engine = engine
        self._catalog = engine.catalog
        self._admission = engine.admission
        self._peer = peer
        self._reads: dict[int, list[Unit]] = {}
        self._seat: tuple[Task, Consumer] | None = None
        engine.peers[peer] = self

    def handle(self, request: p.Request) -> None:
        """Raises `ProtocolError` if the connection cannot go on. Any other failure is the request's alone."""
        id = request.id if isinstance(request, p.Call) else 0
        answer: p.Message | None = None
        try:
            value = _HANDLERS[type(request)](self, request)
            if value is not _LATER:
                answer = p.Reply(id, value)
        except ProtocolError:
            raise
        except StreamqError as error:
            answer = p.Failure.of(id, error)
        self._engine.apply_effects()
        if id and answer is not None:
            self.send(answer)

    def deliver(self, read: Read) -> None:
        self._reads[read.plan.id] = read.units
        read.plan.units = self._engine.store.pin(read.units)
        self.send(read.plan)

    def leave(self, _: object = None) -> None:
        """End leases and waits. What the client may still be reading or writing stays until `close`."""
        self._admission.leave(self._peer, gone=False)
        if self._seat is not None:
            (task, consumer), self._seat = self._seat, None
            task.leave(consumer, time.monotonic())

    def close(self) -> None:
        del self._engine.peers[self._peer]
        self.leave()
        self._admission.leave(self._peer, gone=True)
        self._engine.apply_effects()
        for units in self._reads.values():
            self._engine.store.unpin(units)

    # Writing.

    def _attach(self, request: p.Attach) -> None:
        self._catalog.attach(request)

    def _reserve(self, request: p.Reserve) -> object:
        self._admission.reserve(self._peer, request)
        return _LATER

    def _take_slab(self, request: p.TakeSlab) -> int | None:
        return self._admission.take_slab(self._peer, request.nbytes)

    def _withdraw(self, request: p.Withdraw) -> None:
        self._admission.withdraw(self._peer, request.ticket)

    def _give_back(self, request: p.GiveBack) -> None:
        self._admission.give_back(self._peer, request.offset)

    def _why_full(self, request: p.WhyFull) -> str | None:
        self._engine.settle()
        return self._admission.explain() if (self._peer, request.ticket) in self._admission.waiting else None

    def _commit(self, request: p.Commit) -> None:
        self._admission.claim(self._peer, request.offset, request.nbytes)
        unit = Unit(len(request.keys), request.nbytes, request.offset)
        try:
            self._catalog.stream(request.stream).commit(request, unit, time.monotonic())
        except StreamqError:
            self._engine.store.free(request.offset, request.nbytes)
            raise

    def _delete(self, request: p.Delete) -> None:
        self._catalog.stream(request.stream).delete(request.keys, time.monotonic())

    def _finish(self, request: p.Finish) -> None:
        self._catalog.stream(request.stream).finish(request.failure, time.monotonic())

    # Reading.

    def _get(self, request: p.Get) -> object:
        if self._seat is not None or request.id in self._reads:
            raise ProtocolError(f"plan {request.id} may be in use on this connection")
        self.deliver(self._catalog.stream(request.stream).get(request.id, request.keys, request.fields))
        return _LATER

    def _release(self, request: p.Release) -> None:
        self._engine.store.unpin(self._reads.pop(request.read, ()))

    def _stats(self, _: p.Stats) -> dict[str, Any]:
        return self._engine.stats()

    def _ping(self, _: p.Ping) -> None:
        pass

    # Consuming.

    def _consume(self, request: p.Consume) -> None:
        if self._seat is not None or self._reads or len(set(request.options.fields)) < len(request.options.fields):
            raise ProtocolError("a consumer needs a connection of its own, and distinct fields")
        task = self._catalog.stream(request.stream).task(request.options.task)
        self._seat = task, task.join(self._peer, request.options, time.monotonic())

    def _seated(self) -> tuple[Task, Consumer]:
        if self._seat is None:
            raise ProtocolError("this connection has no consumer")
        return self._seat

    def _want(self, request: p.Want) -> None:
        task, consumer = self._seated()
        task.want(consumer, request.waiting, time.monotonic())

    def _take(self, request: p.Take) -> None:
        task, consumer = self._seated()
        task.take(consumer, request.lease, time.monotonic())

    def _settle(self, request: p.Settle) -> None:
        task, consumer = self._seated()
        task.settle(consumer, request.lease, request.outcome, time.monotonic())

    def _why_waiting(self, _: p.WhyWaiting) -> str:
        task, consumer = self._seated()
        full = f"; puts are waiting, as {self._admission.explain()}" if self._admission.waiting else ""
        return task.explain(consumer) + full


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
    p.Get: Session._get,
    p.Release: Session._release,
    p.Stats: Session._stats,
    p.Ping: Session._ping,
    p.Bye: Session.leave,
    p.Consume: Session._consume,
    p.Want: Session._want,
    p.Take: Session._take,
    p.Settle: Session._settle,
    p.WhyWaiting: Session._why_waiting,
}
