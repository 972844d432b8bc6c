"""A client's connection to the store beside it. Space and reads are seen to here; the rest goes to the catalog."""

from __future__ import annotations

import time
from collections.abc import Callable

from streamq.engine.node.node import Node
from streamq.engine.node.session import LATER, NODE_HANDLERS, NodeSession
from streamq.engine.store.combiner import Combiner
from streamq.errors import StreamqError
from streamq.protocol import cluster as m
from streamq.protocol import messages as p

Send = Callable[[p.Message], None]


class Relay(NodeSession):
    def __init__(
        self, node: Node, send: Send, combiner: Combiner, relays: dict[int, Relay], hang_up: Callable[[], None]
    ) -> None:
        super().__init__(node, send)
        self._combiner = combiner
        self._asked_at = time.monotonic()
        self._relays = relays
        self._hang_up = hang_up
        self._orphaned = False
        self._consuming = False
        self._vendors: dict[int, str] = {}  # of the gets that are on their way
        relays[self.peer] = self

    def is_consumer(self) -> bool:
        return self._consuming

    def hear(self, notice: p.Notice) -> None:
        """From the catalog."""
        if isinstance(notice, p.Plan):
            if not self._consuming:
                self.outbox.vendor = self._vendors.pop(notice.id, None)
            self.outbox.deliver(notice, self.copies_for_reader(notice.stored))
            return
        if isinstance(notice, p.Failure):
            self._vendors.pop(notice.id, None)
        self.notify(notice)

    def orphan(self) -> None:
        """The catalog has ended its session, so it must connect again. What it has pinned stays until it lets go.

        A pool of HBM concerns this node alone, and is kept.
        """
        if self._pool is None and not self._orphaned:
            self._orphaned = True
            super().leave()
            self._hang_up()

    def leave(self) -> None:
        self.dispatch(p.Bye(0))

    def close(self) -> None:
        del self._relays[self.peer]
        super().close()
        self._send_to_catalog(m.Left(self.peer))

    def dispatch(self, request: p.Request) -> object:
        if isinstance(request, p.Commit):
            copy = self.take_in(request)
            request.unit_id, request.nbytes, request.tail = copy.id, copy.whole_bytes, None
            if self._orphaned:
                self._node.forget([copy.id, *(blob.unit_id for blob in request.blobs if blob.nbytes)])
        elif self._orphaned and not isinstance(request, p.Release | p.GiveBack):
            return LATER
        elif isinstance(request, p.Ping):
            if self._pool is not None:  # it outlasts a link to the catalog
                return None
            self._combiner.ping(self.peer, request.id)
            return LATER
        elif isinstance(request, p.Get):
            if request.vendor is not None:
                self._vendors[request.id] = request.vendor
        elif isinstance(request, p.Consume):
            self._consuming, self.outbox.vendor = True, request.vendor
        elif isinstance(request, p.Bye):
            super().leave()
        elif isinstance(request, p.Release | p.Withdraw):  # these concern both the node and the catalog
            super().dispatch(request)
        elif type(request) in NODE_HANDLERS:
            return super().dispatch(request)
        before, self._asked_at = self._asked_at, time.monotonic()
        if not self._orphaned:
            self._combiner.relay(self.peer, request, self._asked_at - before)
        return LATER

    def undeliverable(self, id: int, error: StreamqError) -> None:
        self._send_to_catalog(m.Up(self.peer, p.Release(id)))
        super().undeliverable(id, error)

    def _send_to_catalog(self, message: p.Message) -> None:
        if not self._orphaned:
            self._combiner.send(message)
