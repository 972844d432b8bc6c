"""A client's connection to the store beside it. Space and reads are seen to here; the rest goes to the catalog."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from streamq.engine.catalog.samples.plan import Read
from streamq.engine.node.session import LATER, LOCAL_HANDLERS, LocalSession
from streamq.engine.node.tiers.hbm import whole_bytes
from streamq.errors import Replan, SampleLost, StreamqError
from streamq.protocol import cluster as m
from streamq.protocol import messages as p

if TYPE_CHECKING:
    from streamq.engine.store.store import Store


class Relay(LocalSession):
    def __init__(self, member: Store, send: Callable[[p.Message], None], hang_up: Callable[[], None]) -> None:
        super().__init__(member, send, hang_up, None)
        self._member = member
        self._vendors: dict[int, str | None] = {}  # of the gets that are on their way
        self._lent: dict[int, list[int]] = {}  # this node's units, by plan

    def hear(self, notice: p.Notice) -> None:
        """From the catalog."""
        if not isinstance(notice, p.Plan):
            if isinstance(notice, p.Failure):
                self._vendors.pop(notice.id, None)
            self.notify(notice)
            return
        self._lent[notice.id], notice.stored = notice.stored, []
        units = self._member.holdings.units(self._lent[notice.id])
        if not self.consuming:
            self._member.inventory.heat.touch(units)
            self.outbox.vendor = self._vendors.pop(notice.id, None)
        self.outbox.deliver(Read(notice, units))

    def leave(self, bye: p.Bye | None = None) -> None:
        super().leave()
        self._forward(bye or p.Bye(0))

    def close(self) -> None:
        super().close()
        self._member.send(m.Left(self.peer))

    def dispatch(self, request: p.Request) -> object:
        if isinstance(request, p.Bye):
            self.leave(request)
            return LATER
        if isinstance(request, p.Commit):
            unit = self.claim(request)
            request.home, request.nbytes, request.tail = self._member.holdings.keep(unit), whole_bytes(unit), None
        elif isinstance(request, p.Get):
            self._vendors[request.id] = request.vendor
        elif isinstance(request, p.Consume):
            self.consuming, self.outbox.vendor = True, request.vendor
        elif isinstance(request, p.Release):
            self._lent.pop(request.read, None)
        if type(request) in LOCAL_HANDLERS and not isinstance(request, p.Release | p.Withdraw):
            return super().dispatch(request)
        if type(request) in LOCAL_HANDLERS:
            super().dispatch(request)
        self._forward(request)
        return LATER

    def undeliverable(self, id: int, error: StreamqError) -> None:
        """The catalog may know of another copy, so a loss is for it to declare."""
        self._member.report_damage(self._member.holdings.units(self._lent.pop(id, ())))
        self._forward(p.Release(id))
        error = Replan("a unit on this node is damaged") if isinstance(error, SampleLost) else error
        self.send(p.Undeliverable(id, p.Failure.of(0, error)) if self.consuming else p.Failure.of(id, error))

    def _forward(self, request: p.Request) -> None:
        self._member.send(m.Up(self.peer, request))
