"""One client of the catalog. Its requests go to the node, to the commit pipeline, or through the dispatcher."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from streamq.engine.catalog.effects import Read
from streamq.engine.catalog.inputs import Fence, Reopen, Spoil, Write
from streamq.engine.cluster.grants import address, short_cut
from streamq.engine.commits import Commits
from streamq.engine.node.outbox import LocalRead
from streamq.engine.node.session import LATER, NODE_HANDLERS, NodeSession
from streamq.engine.services import Services
from streamq.engine.slices import at_once, is_long
from streamq.engine.stats.activity import STREAM_COST
from streamq.engine.turn import in_turns
from streamq.errors import CapacityError, ProtocolError, SampleLost, StreamqError, UsageError
from streamq.protocol import messages as p
from streamq.protocol.cluster import CATALOG_NODE

_USES = {p.Get, p.Release, p.Take, p.Settle, p.Delete}  # the signs that a full store may yet get room


class Session(NodeSession):
    def __init__(
        self, services: Services, send: Callable[[p.Message], None], hang_up: Callable[[], None], node: int | None
    ) -> None:
        """`node` is the one whose memory the client shares, if any."""
        super().__init__(services.node, send, attached=node == CATALOG_NODE)
        self._services = services
        self._catalog = services.catalog
        self._roster = services.roster
        self._hang_up = hang_up
        self._number = node
        self._commits = Commits(services, self.peer, send)
        self._writer: str | None = None
        self._inboxes: dict[int, p.Inbox | None] = {}  # of the latest get, by its id
        self._restores: set[int] = set()  # that it has asked for, and not withdrawn
        self._heard_alarms = services.alarms
        services.dispatcher.peers[self.peer] = self

    def dispatch(self, request: p.Request) -> object:
        self._commits.heard_from_client()
        self._services.upstream.uses += type(request) in _USES
        return _HANDLERS.get(type(request), Session._submit)(self, request)

    def is_consumer(self) -> bool:
        return self.peer in self._catalog.seats

    def leave(self) -> None:
        self._bye(p.Bye(0))

    def close(self) -> None:
        del self._services.dispatcher.peers[self.peer]
        self._restores.clear()
        self._commits.close()
        super().close()
        if self._writer is not None and self._services.writers.get(self._writer) is self._hang_up:
            del self._services.writers[self._writer]

    def note_writer(self, commit: p.Commit) -> None:
        if self._writer is None and commit.writer is not None:
            self._writer = commit.writer[0]
            self._services.writers.setdefault(self._writer, self._hang_up)
            self._catalog.receipts.expect(len(self._services.writers))

    def note_ping(self) -> None:
        self._commits.heard_from_client()

    # What the catalog asks of it.

    def deliver(self, read: Read) -> None:
        ids = [unit.id for unit in read.units]
        intact = not self._roster.lost_rows or self._roster.lost_rows.keys().isdisjoint(read.units)
        if intact and self._number == CATALOG_NODE and all(map(self._node.inventory.by_id.__contains__, ids)):
            self.outbox.deliver(read.plan, self.copies_for_reader(ids))
        elif intact and all(unit.nodes for unit in read.units):
            (plan, copies), inbox = self._address(read), self._inboxes.get(read.plan.id)
            if not (inbox and short_cut(read, plan, inbox, self._roster)):
                self.outbox.deliver(plan, copies, self._roster.reads.take(read.units))
        else:
            find = partial(self._address_once_arrived, read)
            self.outbox.deliver_later(read.plan.id, find, self._roster.reads.take(read.units))

    def persist(self, id: int, stream: str) -> None:
        self.answer_later(id, partial(self._services.durable.attach, stream, self._catalog.stream(stream).id))

    def refuse(self, error: StreamqError) -> None:
        self.send(p.Failure.of(0, error))
        self.leave()

    def recommit(self, write: Write) -> None:
        self._commits.submit(write)

    def undeliverable(self, id: int, error: StreamqError) -> None:
        if self.is_consumer() and isinstance(error, SampleLost):
            self._services.dispatcher.submit(Spoil(id, error.keys, self._roster.is_gone), self.peer)
        else:
            super().undeliverable(id, error)

    def _address(self, read: Read) -> LocalRead:
        plan = address(read, self._number, self._roster)
        return plan, self.copies_for_reader(plan.stored) if self._number == CATALOG_NODE else []

    async def _address_once_arrived(self, read: Read) -> LocalRead:
        await self._roster.arrived(read.units)
        if read.plan.id not in self.outbox.reads:  # its reader has gone, so its units may have been freed
            return read.plan, []
        return self._address(read)

    # Requests for the catalog, and what must be checked or noted on their way.

    def _submit(self, request: p.Message) -> object:
        self._services.dispatcher.submit(request, self.peer)
        return LATER

    def _attach(self, request: p.Attach) -> object:
        if request.durable and not self._node.tiers.data_dir.present:
            raise UsageError(f"stream {request.stream!r} cannot be durable: start the engine with data_dir=")
        if (request.replicas or 1) > 1 and self._node.bulk is None:
            raise UsageError(f"stream {request.stream!r} cannot have replicas: this engine has one node, and no TCP")
        self._roster.changed |= bool(request.replicas)
        return self._submit(request)

    def _commit(self, request: p.Commit) -> object:
        if self._number is None or self._number == CATALOG_NODE:
            copy = self.take_in(request)
            unit = self._roster.admit(CATALOG_NODE, copy.id, request.rows, copy.whole_bytes)
        else:
            unit = self._roster.admit(self._number, request.unit_id, request.rows, request.nbytes)
        node = unit.nodes[0]
        blobs = [self._roster.admit(node, b.unit_id, 1, b.nbytes) if b.nbytes else None for b in request.blobs]
        self.note_writer(request)
        self._commits.submit(Write(request.id, request, unit, blobs))
        return LATER

    def _read(self, request: p.Get | p.Watch) -> object:
        if self.is_consumer() or not request.id or request.id in self.outbox.reads:
            raise ProtocolError(f"request {request.id} may be in use on this connection")
        self.outbox.vendor = request.vendor if isinstance(request, p.Get) else None
        self._inboxes = {request.id: request.inbox} if isinstance(request, p.Get) else {}
        self._submit(request)
        self.outbox.vendor = None
        return LATER

    def _consume(self, request: p.Consume) -> object:
        if self.is_consumer() or self.outbox.reads:
            raise ProtocolError("a consumer needs a connection of its own")
        self.outbox.vendor, request.node, self._inboxes = request.vendor, self._number, {}
        return self._submit(request)

    def _withdraw(self, request: p.Withdraw) -> None:
        super()._withdraw(request)
        self._restores.discard(request.ticket)
        self._commits.withdraw(request.ticket)
        self._submit(request)

    def _bye(self, request: p.Bye) -> object:
        super().leave()
        return self._submit(request)

    # Requests for the engine.

    def _release(self, request: p.Release) -> None:
        super()._release(request)
        self._services.activity.count_read(request.paths)

    def _alarm(self, request: p.Alarm) -> None:
        """The dicts are replaced and never changed, so that sessions can share them."""
        self._services.alarms = self._services.alarms | {request.job: request}
        self._heard_alarms = self._heard_alarms | {request.job: request}

    def _list_loose(self, request: p.ListLoose) -> object:
        heard, self._heard_alarms = self._heard_alarms, self._services.alarms
        if (alarm := self._heard_alarms.get(request.job)) is not None and alarm is not heard.get(request.job):
            raise CapacityError(alarm.why)
        return self._submit(request)

    def _unreachable(self, request: p.Unreachable) -> object:
        return self.answer_later(request.id, partial(self._roster.is_alive, request.node))

    def _checkpoint(self, request: p.Checkpoint) -> object:
        work = partial(self._services.checkpoints.write, _path(request.path), request, self.peer)
        return self.answer_later(request.id, work)

    def _restore(self, request: p.Restore) -> object:
        self._restores.add(request.id)
        work = partial(self._services.checkpoints.restore, _path(request.path), request, self.peer, self._restores)
        return self.answer_later(request.id, work)

    def _resume(self, request: p.Resume) -> object:
        """Once the catalog has heard this, it applies no more commits of the writer's old connection."""
        self._services.dispatcher.submit(Fence(request.writer, request.id))
        self._services.dispatcher.submit(Reopen(request.streams), self.peer)
        if (hang_up := self._services.writers.pop(request.writer, self._hang_up)) is not self._hang_up:
            hang_up()

        async def account() -> tuple[list[int], list[str], dict[str, str]]:
            error, streams = await self._services.durable.journal.synced(), self._catalog.streams
            unsynced = {name: str(error) for name, stream in streams.items() if error and stream.durable}
            survivors = [name for name, id in request.streams.items() if name in streams and streams[name].id == id]
            return self._catalog.receipts.of.get(request.writer, []), survivors, unsynced

        return self.answer_later(request.id, account)

    def _stats(self, request: p.Stats) -> object:
        if is_long(STREAM_COST * len(self._catalog.streams)):
            return self.answer_later(request.id, partial(in_turns, self._services.stats()))
        return at_once(self._services.stats())

    def _why_waiting(self, _: p.WhyWaiting) -> str:
        facts = [self._catalog.seats.explain(self.peer)]
        if self.outbox.queue:
            facts.append("a batch is on its way from a disk, a card or another node")
        facts += [f"on node {name!r}, {why}" for name, why in self._roster.stalled_owners().items()]
        if self._admission.waiting:
            facts.append(f"puts are waiting, as {self._admission.explain()}")
        return "; ".join(facts)


def _path(path: bytes) -> str:
    return os.path.abspath(os.fsdecode(path))


_HANDLERS: dict[type, Callable[[Any, Any], object]] = {
    **NODE_HANDLERS,
    **dict.fromkeys([p.Get, p.Follow, p.ListTags, p.ListDrops, p.Pace], Session._read),
    p.Attach: Session._attach,
    p.Commit: Session._commit,
    p.Consume: Session._consume,
    p.Withdraw: Session._withdraw,
    p.Bye: Session._bye,
    p.Release: Session._release,
    p.Alarm: Session._alarm,
    p.ListLoose: Session._list_loose,
    p.Unreachable: Session._unreachable,
    p.Checkpoint: Session._checkpoint,
    p.Restore: Session._restore,
    p.Resume: Session._resume,
    p.Stats: Session._stats,
    p.Ping: lambda *_: None,
    p.WhyWaiting: Session._why_waiting,
}
