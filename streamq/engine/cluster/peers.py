"""What comes through the catalog's gate: a remote client, or a store with the sessions of its clients."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import TYPE_CHECKING, cast

import msgspec

from streamq.engine.catalog.records import Moved
from streamq.engine.cluster.listener import AcceptedTunnel
from streamq.engine.cluster.roster import Member
from streamq.engine.node.conversation import Conversation, Handler
from streamq.engine.session import Session
from streamq.errors import ProtocolError, StorageError, StreamqError
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.protocol.calls import Calls

if TYPE_CHECKING:
    from streamq.engine.cluster.hub import Hub
    from streamq.engine.engine import Engine


class Arrival:
    """A line, until its greeting says whether it is a client or a store."""

    def __init__(self, engine: Engine, hub: Hub, line: AcceptedTunnel) -> None:
        self._engine = engine
        self._hub = hub
        self._line = line
        self._heard = b""

    def receive(self, data: bytes) -> None:
        self._heard += data
        if len(self._heard) >= p.GREETING.size:
            self._line.write(p.greeting())
            kind = NodeLink if self._heard[:4] == m.GREETING[:4] else _RemoteClient
            self._line.receiver = listener = kind(self._engine, self._hub, self._line)
            listener.receive(p.MAGIC + self._heard[4:] if kind is NodeLink else self._heard)

    def close(self) -> None:
        pass


class _RemoteClient(Conversation[p.Request]):
    def __init__(self, engine: Engine, hub: Hub, line: AcceptedTunnel) -> None:
        super().__init__(p.request_deframer(), line.send)
        self._engine = engine
        self._hub = hub
        self._line = line
        self._resources = contextlib.ExitStack()

    def greet(self, greeting: bytes) -> Session:
        p.check_greeting(greeting, "client")
        session = Session(self._engine, self.send, self._line.hang_up, None)
        self.send(self._resources.enter_context(self._hub.remote_writer(session.peer, self._line.ip)))
        return session

    def close(self) -> None:
        with self._resources:
            super().close()


class NodeLink(Conversation[m.FromStore]):
    """A store, and the sessions of its clients."""

    def __init__(self, engine: Engine, hub: Hub, line: AcceptedTunnel) -> None:
        super().__init__(m.from_store(), line.send)
        self._engine = engine
        self._hub = hub
        self._line = line
        self._calls = Calls(line.send, engine.tasks, engine.settle)
        self._node: Member | None = None
        self._clients: dict[int, Conversation[p.Request]] = {}
        self._silent_s = 0.0
        self._why: str | None = "its connection closed, or its heartbeats stopped"  # None once it has said goodbye
        hub.links.add(self)

    def greet(self, greeting: bytes) -> Handler[m.FromStore]:
        p.check_greeting(greeting, "store")
        return self

    def tick(self, elapsed_s: float) -> None:
        self._silent_s += elapsed_s
        if self._silent_s > (timeout_s := self._engine.options.node_timeout_s):
            self._why = f"it was silent for node_timeout={timeout_s:g} s"
            self._line.hang_up()

    def leave(self) -> None:
        self._why = "it sent a message that the catalog refused"
        self._line.hang_up()

    def close(self) -> None:
        self._hub.links.discard(self)
        self.handler, self.failed = None, True
        node, self._node = self._node, None
        if node is not None:
            self._hub.roster.leave(node, self._why)
        while self._clients:
            self._clients.popitem()[1].close()

    def handle(self, message: m.FromStore) -> None:
        self._silent_s, node = 0.0, self._node
        if node is None:
            self._join(message)
        elif isinstance(message, m.Up):
            self._relayed(node, message)
        elif isinstance(message, m.Left):
            if (client := self._clients.pop(message.peer, None)) is not None:
                client.close()
        elif isinstance(message, m.Report):
            node.report = message
        elif isinstance(message, m.Answer):
            self._calls.answered(message)
        elif isinstance(message, m.Damaged):
            self._hub.roster.lose(node, message.units, may_return=False)
        elif isinstance(message, m.Moved):
            self._moved(node, message)
        elif isinstance(message, m.Goodbye):
            self._why = None
            self._line.hang_up()
        elif isinstance(message, m.Sync):
            self._calls.serve(message, self._synced)
        elif isinstance(message, m.Full):
            self._calls.serve(message, partial(self._counsel, node, message))
        else:
            raise ProtocolError("this store has joined already")

    def _join(self, join: m.FromStore) -> None:
        if not isinstance(join, m.Join):
            raise ProtocolError("a store must join first")
        engine, roster = self._engine, self._hub.roster
        identity = None if engine.durability is None else engine.durability.identity
        if join.segments and join.owner != identity:
            raise StorageError(
                f"the data_dir of node {join.name!r} holds durable samples of another catalog, which joining would "
                "delete: start the catalog with its own data_dir, or give the node an empty one"
            )
        for link in list(self._hub.links):
            if link._node is not None and self._replaces(join, link._node):
                link._why = "it has joined again"
                link._line.hang_up()
        if join.name in [self._hub.network.node, *(node.join.name for node in roster.nodes.values())]:
            join.name = f"{join.name}#{join.port}"
        self._node, adopted = roster.join(join, self._line.send, self._calls)
        self._hub.store_at[self._line.ip] = join.name
        network = msgspec.structs.replace(self._hub.network, node=join.name)
        self.send(m.Joined(engine.welcome.catalog, identity, network, adopted, self._hub.bound))

    def _replaces(self, new: m.Join, old: Member) -> bool:
        """A store may be back before its old connection is missed. That must go first, to give up its durable units."""
        if new.process == old.join.process or (new.host, new.port) == (old.join.host, old.join.port):
            return True
        segments = set(new.segments or ())
        places = (unit.away.place for unit in old.units.values() if unit.away and unit.away.keeper == old.number)
        return bool(segments) and any(place is not None and place.segment in segments for place in places)

    def _relayed(self, node: Member, message: m.Up) -> None:
        client = self._clients.get(message.peer) or self._seat(node, message.peer)
        if client.failed and isinstance(message.request, p.Commit):  # it is not heard, so nothing would free its unit
            self.send(m.Forget([message.request.home]))
        client.hear(message.request)

    def _seat(self, node: Member, peer: int) -> Conversation[p.Request]:
        def send(notice: p.Message) -> None:
            self.send(m.Down(peer, cast(p.Notice, notice)))

        client = self._clients[peer] = Conversation(p.request_deframer(), send)
        client.handler = Session(self._engine, client.send, client.close, node.number)
        return client

    def _moved(self, node: Member, message: m.Moved) -> None:
        if (unit := self._hub.roster.unit_at(message.old)) is not None and self._engine.durability is not None:
            self._engine.durability.journal.append(Moved(message.old, message.new))
            self._hub.roster.set_place(unit, message.new, node.number)

    async def _synced(self) -> None:
        self._engine.apply_effects()
        if self._engine.durability is not None:
            await self._engine.durability.journal.caught_up()

    async def _counsel(self, node: Member, full: m.Full) -> m.Counsel:
        victims = [node.units[id] for id in full.victims if id in node.units]
        moved = await self._hub.replication.relieve(node.number, victims)
        self._hub.roster.flush()
        catalog, known = self._engine.catalog, list[int | p.Failure]()
        for request in full.waiting:
            try:
                known.append(catalog.known(request))
            except StreamqError as error:
                known.append(p.Failure.of(0, error))
        stuck = catalog.deadlock(full.completions_blocked, shed=bool(victims) and not moved)
        return m.Counsel(known, catalog.holders(), stuck, moved, catalog.uses)
