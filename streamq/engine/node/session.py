"""The requests that a client's own node answers: for space, for units, and about its pool of HBM."""

from __future__ import annotations

import logging
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from streamq.engine.catalog.samples.sample import Unit
from streamq.engine.node.outbox import Outbox
from streamq.engine.node.tiers.hbm import Pool
from streamq.errors import ProtocolError, StorageError, StreamqError
from streamq.protocol import messages as p

if TYPE_CHECKING:
    from streamq.engine.cluster.grants import Reach
    from streamq.engine.node.node import Node

_log = logging.getLogger(__name__)
LATER = object()  # a handler's result when something else will answer the request


class LocalSession:
    def __init__(
        self, host: Node, send: Callable[[p.Message], None], hang_up: Callable[[], None], reach: Reach | None
    ) -> None:
        self.send = send
        self.hang_up = hang_up
        self.peer = next(host.peer_numbers)
        self.outbox = Outbox(host, send, self.undeliverable, reach, lambda: self.consuming)
        self.consuming = False
        self.closed = False
        self._host = host
        self._admission = host.admission
        self._pool: Pool | None = None
        host.peers[self.peer] = self

    def handle(self, request: p.Request) -> None:
        """Raises `ProtocolError` if the connection cannot go on. Any other failure is the request's alone."""
        id = request.id if isinstance(request, p.Call) else 0
        answer: p.Reply | p.Failure | None = None
        try:
            value = self.dispatch(request)
            if value is not LATER:
                answer = p.Reply(id, value)
        except ProtocolError:
            raise
        except StreamqError as error:
            answer = p.Failure.of(id, error)
        self._host.apply_effects()
        if id and answer is not None:
            self.reply(request, answer)

    def dispatch(self, request: p.Request) -> object:
        return LOCAL_HANDLERS[type(request)](self, request)

    def reply(self, request: p.Request, answer: p.Reply | p.Failure) -> None:
        self.send(answer)

    def undeliverable(self, id: int, error: StreamqError) -> None:
        """A plan's units could not be brought within the reader's reach."""
        raise NotImplementedError

    def notify(self, message: p.Message) -> None:
        if self.consuming and self.outbox.queue and not isinstance(message, p.Reply):  # its news keeps its order
            self.outbox.send_in_turn(message)
        else:
            self.send(message)

    def leave(self) -> None:
        """End its waits. What the client may still be reading or writing stays until `close`."""
        self._admission.leave(self.peer, gone=False)

    def close(self) -> None:
        self.closed = True
        del self._host.peers[self.peer]
        self.leave()
        self._admission.leave(self.peer, gone=True)
        self._host.apply_effects()
        self.outbox.close()
        if self._pool is not None:
            units = list(self._pool.units)
            self._host.hbm.leave(self._pool)
            self._host.report_damage(units)

    def claim(self, request: p.Commit) -> Unit:
        """The unit that a commit names, which the caller must adopt or drop."""
        if len(request.unit) not in (0, request.nbytes):
            raise ProtocolError("a commit carries a unit of another size than it says")
        self._admission.claim(self.peer, request.offset, request.nbytes)
        if request.unit:
            self._host.inventory.arena.memory[request.offset : request.offset + request.nbytes] = request.unit
            request.unit = b""
        unit = Unit(request.rows, request.nbytes, request.offset)
        try:
            if request.tail is not None:
                self._host.hbm.admit(unit, request.tail)
        except StreamqError:
            self._host.inventory.drop(unit)
            raise
        return unit

    def answer(self, id: int, error: StreamqError | None, value: object = None) -> None:
        self.send(p.Reply(id, value) if error is None else p.Failure.of(id, error))

    def answer_later(self, id: int, work: Callable[[], Awaitable[object]]) -> object:
        async def run() -> None:
            try:
                if (value := await work()) is not LATER:
                    self.answer(id, None, value)
            except StreamqError as error:
                self.answer(id, error)
            except Exception as error:  # noqa: BLE001 - one client's request must not stop the others' engine
                _log.exception("a request failed inside the engine")
                self.answer(id, StorageError(f"the engine could not finish the request: {error!r}"))
            self._host.settle()

        self._host.tasks.start_soon(run)
        return LATER

    # Space.

    def _reserve(self, request: p.Reserve) -> object:
        self._admission.reserve(self.peer, request)
        return LATER

    def _take_slab(self, request: p.TakeSlab) -> int | None:
        return self._admission.take_slab(self.peer, request.nbytes)

    def _withdraw(self, request: p.Withdraw) -> None:
        self._admission.withdraw(self.peer, request.ticket)

    def _give_back(self, request: p.GiveBack) -> None:
        self._admission.give_back(self.peer, request.offset)

    def _why_full(self, request: p.WhyFull) -> str | None:
        self._host.settle()
        return self._admission.explain() if (self.peer, request.ticket) in self._admission.waiting else None

    # Units.

    def _release(self, request: p.Release) -> None:
        self.outbox.release(request.read)

    def _suspect(self, request: p.Suspect) -> object:
        path, place = os.fsdecode(request.location.path), request.location.place
        return self.answer_later(request.id, partial(self._host.transfers.verify, path, place))

    def _host_only(self, _: p.HostOnly) -> None:
        self.outbox.vendor = None

    # Owning a pool of HBM.

    def _offer_pool(self, request: p.OfferPool) -> None:
        if self._pool is not None:
            raise ProtocolError("this connection has a pool already")
        self._pool = self._host.hbm.join(request, self.send)

    def _own_pool(self) -> Pool:
        if self._pool is None:
            raise ProtocolError("this connection has no pool")
        return self._pool

    def _evacuate(self, request: p.Evacuate) -> object:
        return self.answer_later(request.id, partial(self._host.hbm.evacuate, self._own_pool()))

    def _copied_out(self, request: p.CopiedOut) -> None:
        self._own_pool().answered(request)

    def _send_ranges(self, request: p.SendRanges) -> None:
        if (pool := self._host.hbm.pools.get(request.pool)) is not None:
            pool.send(request)


LOCAL_HANDLERS: dict[type, Callable[[Any, Any], object]] = {
    p.Reserve: LocalSession._reserve,
    p.TakeSlab: LocalSession._take_slab,
    p.Withdraw: LocalSession._withdraw,
    p.GiveBack: LocalSession._give_back,
    p.WhyFull: LocalSession._why_full,
    p.Release: LocalSession._release,
    p.Suspect: LocalSession._suspect,
    p.HostOnly: LocalSession._host_only,
    p.OfferPool: LocalSession._offer_pool,
    p.Evacuate: LocalSession._evacuate,
    p.CopiedOut: LocalSession._copied_out,
    p.SendRanges: LocalSession._send_ranges,
}
