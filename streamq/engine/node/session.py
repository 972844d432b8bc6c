"""The requests that a client's own node answers: for space, for units, and about its pool of HBM."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from streamq.engine.node.node import Node
from streamq.engine.node.outbox import Outbox
from streamq.engine.node.tiers.copies import Copy
from streamq.engine.node.tiers.hbm import Pool
from streamq.errors import ProtocolError, StreamqError
from streamq.protocol import messages as p
from streamq.protocol.calls import answer_with
from streamq.units.format import ALIGN

LATER = object()  # a handler's result when something else will answer the request


class NodeSession:
    """A subclass sees to the requests that are for the catalog."""

    def __init__(self, node: Node, send: Callable[[p.Message], None], *, attached: bool = True) -> None:
        """An `attached` client is on this node, and maps its arena."""
        self.send = send
        self.peer = next(node.peer_numbers)
        self.outbox = Outbox(node.tiers, node.fetcher if attached else None, send, self.undeliverable, self.is_consumer)
        self._node = node
        self._admission = node.tiers.admission
        self._hbm = node.tiers.hbm
        self._pool: Pool | None = None
        node.peers[self.peer] = send

    def handle(self, request: p.Request) -> None:
        """Raises `ProtocolError` if the connection cannot go on. Any other failure is the request's alone."""
        id = request.id if isinstance(request, p.Call) else 0
        try:
            if (value := self.dispatch(request)) is not LATER and id:
                self.send(p.Reply(id, value))
        except ProtocolError:
            raise
        except StreamqError as error:
            if id:
                self.send(p.Failure.of(id, error))

    def dispatch(self, request: p.Request) -> object:
        return NODE_HANDLERS[type(request)](self, request)

    def is_consumer(self) -> bool:
        raise NotImplementedError

    def undeliverable(self, id: int, error: StreamqError) -> None:
        """A plan's units could not be brought within the reader's reach."""
        self.send(p.Undeliverable(id, p.Failure.of(0, error)) if self.is_consumer() else p.Failure.of(id, error))

    def notify(self, message: p.Message) -> None:
        """A consumer's news keeps its order among its plans. Answers need not wait."""
        if self.outbox.queue and self.is_consumer() and not isinstance(message, p.Reply | p.Failure):
            self.outbox.send_in_turn(message)
        else:
            self.send(message)

    def copies_for_reader(self, ids: list[int]) -> list[Copy]:
        """What is read by key may well be read again, so it is kept in the faster tier."""
        copies = self._node.inventory.find(ids)
        if not self.is_consumer():
            self._node.inventory.heat.touch(copies)
        return copies

    def leave(self) -> None:
        """End its waits. What the client may still be reading or writing stays until `close`."""
        self._admission.leave(self.peer, gone=False)

    def close(self) -> None:
        del self._node.peers[self.peer]
        self.leave()
        self._admission.leave(self.peer, gone=True)
        self.outbox.close()
        if self._pool is not None:
            self._hbm.leave(self._pool)

    def take_in(self, request: p.Commit) -> Copy:
        """Give a commit's unit and blobs their ids, and keep them until the catalog says otherwise."""
        inventory, offset, end = self._node.inventory, request.offset, request.offset + request.nbytes
        if len(request.unit) not in (0, request.nbytes):
            raise ProtocolError("a commit carries a unit of another size than it says")
        brought = [blob for blob in request.blobs if blob.nbytes] if request.blobs else ()
        if brought and (any(b.nbytes % ALIGN for b in brought) or sum(b.nbytes for b in brought) >= request.nbytes):
            raise ProtocolError("a commit's blobs are not aligned, or leave no room for its unit")
        self._admission.claim(self.peer, offset, request.nbytes)
        if request.unit:
            inventory.memory(Copy(0, 1, request.nbytes, offset))[:], request.unit = request.unit, b""
        copies = []
        for blob in brought:
            blob.unit_id = next(inventory.new_ids)
            copies.append(Copy(blob.unit_id, 1, blob.nbytes, offset))
            offset += blob.nbytes
        copies.append(copy := Copy(next(inventory.new_ids), request.rows, end - offset, offset))
        try:
            if request.tail is not None:
                self._hbm.admit(copy, request.tail)
        except StreamqError:
            for each in copies:
                inventory.drop(each)
            raise
        for each in copies:
            inventory.keep(each)
        return copy

    def answer_later(self, id: int, work: Callable[[], Awaitable[object]]) -> object:
        self._node.tasks.start_soon(answer_with, self.send, id, work)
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
        self._admission.pump()
        return self._admission.explain() if (self.peer, request.ticket) in self._admission.waiting else None

    # Units.

    def _release(self, request: p.Release) -> None:
        self.outbox.release(request.read)

    def _suspect(self, request: p.Suspect) -> object:
        path, place = os.fsdecode(request.location.path), request.location.place
        return self.answer_later(request.id, partial(self._node.tiers.transfers.verify, path, place))

    def _host_only(self, _: p.HostOnly) -> None:
        self.outbox.vendor = None

    # Owning a pool of HBM.

    def _offer_pool(self, request: p.OfferPool) -> None:
        if self._pool is not None:
            raise ProtocolError("this connection has a pool already")
        self._pool = self._hbm.join(request, self.send)

    def _own_pool(self) -> Pool:
        if self._pool is None:
            raise ProtocolError("this connection has no pool")
        return self._pool

    def _evacuate(self, request: p.Evacuate) -> object:
        return self.answer_later(request.id, partial(self._hbm.evacuate, self._own_pool()))

    def _copied_out(self, request: p.CopiedOut) -> None:
        self._own_pool().answered(request)

    def _send_ranges(self, request: p.SendRanges) -> None:
        if (pool := self._hbm.pools.get(request.pool)) is not None:
            pool.send(request)


NODE_HANDLERS: dict[type, Callable[[Any, Any], object]] = {
    p.Reserve: NodeSession._reserve,
    p.TakeSlab: NodeSession._take_slab,
    p.Withdraw: NodeSession._withdraw,
    p.GiveBack: NodeSession._give_back,
    p.WhyFull: NodeSession._why_full,
    p.Release: NodeSession._release,
    p.Suspect: NodeSession._suspect,
    p.HostOnly: NodeSession._host_only,
    p.OfferPool: NodeSession._offer_pool,
    p.Evacuate: NodeSession._evacuate,
    p.CopiedOut: NodeSession._copied_out,
    p.SendRanges: NodeSession._send_ranges,
}
