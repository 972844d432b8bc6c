"""The stores that have joined the catalog, and the sessions of their clients."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import anyio
from msgspec.structs import replace

from streamq.engine.cluster.drain import Drains
from streamq.engine.cluster.listener import AcceptedTunnel
from streamq.engine.cluster.proxy import StoreProxy
from streamq.engine.cluster.replication import Replication
from streamq.engine.cluster.roster import Member, Roster
from streamq.engine.cluster.upstream import LocalCatalog
from streamq.engine.node.conversation import Conversation, Handler
from streamq.engine.node.node import Node
from streamq.engine.node.session import NodeSession
from streamq.engine.node.tiers.data_dir import catalog_of
from streamq.errors import EngineUnavailable, ProtocolError, StorageError, StreamqError
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.protocol.calls import answer_with

_TICK_S_MAX = 0.2  # a longer gap is this process's own pause, and no fault of a store's
_DRAIN_WATCH_S = 0.05

# Of `send`, `hang_up`, and the number of the client's node.
OpenSession = Callable[[Callable[[p.Message], None], Callable[[], None], int | None], NodeSession]


@dataclass(eq=False)
class Stores:
    node: Node  # the catalog's own
    upstream: LocalCatalog
    roster: Roster
    replication: Replication
    drains: Drains
    open_session: OpenSession
    network: p.Network
    bound: str  # the address that the catalog listens on
    identity: str | None = None
    links: set[StoreLink] = field(default_factory=set)
    proxies: dict[Member, StoreProxy] = field(default_factory=dict)
    at_ip: dict[str, str] = field(default_factory=dict)  # the name of the last one that joined from each address
    attempts: dict[str, int] = field(default_factory=dict)  # each process's latest `Join`
    _ticked_at: float = 0.0
    _hint_at: float = 0.0

    def reset(self) -> None:
        """The catalog is stopping, so they need not keep anything for it."""
        for link in self.links:
            link.send(m.Reset())

    def flush(self) -> None:
        for proxy in self.proxies.values():
            proxy.flush()

    def tick(self, now: float) -> None:
        elapsed_s, self._ticked_at = min(now - self._ticked_at, _TICK_S_MAX), now
        for link in list(self.links):
            link.tick(elapsed_s)
        if now >= self._hint_at:
            self._hint()
            self._hint_at = now + 10 * (time.monotonic() - now)

    async def counsel(self, member: Member, full: m.Full) -> m.Counsel:
        """A store's writes wait for room. Move some of its units, and tell it what only the catalog knows."""
        moved = self.upstream.give_way() or await self.replication.relieve(member.number, full.victims)
        upstream, known = self.upstream, list[int | p.Failure]()
        for request in full.waiting:
            try:
                known.append(upstream.known(request))
            except StreamqError as error:
                known.append(p.Failure.of(0, error))
        stuck = upstream.deadlock(full.completions_blocked, shed=bool(full.victims) and not moved)
        return m.Counsel(known, upstream.holders(), stuck, moved, upstream.uses)

    def _hint(self) -> None:
        """Tell each store that may spill or prefetch which of its units will be read next."""
        windows = {member: x.report.window_bytes for member, x in self.proxies.items() if x.report.window_bytes}
        hints = {member.number: m.Hints([], []) for member in windows}
        for open_only in (True, False) if windows else ():
            nbytes = sum(windows.values())
            for unit, row, count in self.upstream.upcoming_units(open_only=open_only):
                for hint in filter(None, map(hints.get, unit.nodes)):
                    (hint.wanted if open_only else hint.upcoming).append((unit.id, row, count))
                    nbytes -= unit.nbytes * count // unit.rows
                if nbytes <= 0:
                    break
        for member, proxy in self.proxies.items():
            proxy.hint(replace(hints.get(member.number) or m.Hints([], []), strain=self.upstream.strain))


class StoreLink(Conversation[m.FromStore]):
    def __init__(self, stores: Stores, tunnel: AcceptedTunnel) -> None:
        super().__init__(m.from_store(), tunnel.send)
        self._stores = stores
        self._roster = stores.roster
        self._tunnel = tunnel
        self._member: Member | None = None
        self._clients: dict[int, Conversation[p.Request]] = {}
        self._silent_s = 0.0
        self._leaving = False  # once it is drained
        self._why: str | None = "its connection closed, or its heartbeats stopped"  # None once it has said goodbye
        stores.links.add(self)

    def greet(self, greeting: bytes) -> Handler[m.FromStore]:
        p.check_greeting(greeting, "store")
        return self

    def tick(self, elapsed_s: float) -> None:
        self._silent_s += elapsed_s
        if self._silent_s > (timeout_s := self._stores.network.timeout_s):
            self._hang_up(f"it was silent for node_timeout={timeout_s:g} s")

    def leave(self) -> None:
        self._hang_up("it sent a message that the catalog refused")

    def close(self) -> None:
        self._stores.links.discard(self)
        self.handler, self.failed = None, True
        member, self._member = self._member, None
        if member is not None:
            self._roster.leave(member, self._why)
            lost = EngineUnavailable(f"node {member.name!r} has gone: {self._why or 'it was stopped'}")
            self._stores.proxies.pop(member).calls.close(lost)
        while self._clients:
            self._clients.popitem()[1].close()

    def handle(self, message: m.FromStore) -> None:
        self._silent_s, member, stores = 0.0, self._member, self._stores
        if member is None:
            self._join(message)
            return
        proxy = stores.proxies[member]
        if isinstance(message, m.Up):
            client = self._clients.get(message.peer) or self._seat(member, message.peer)
            if client.failed and isinstance(message.request, p.Commit):  # it is not heard, so nothing would free this
                proxy.forget([message.request.unit_id, *(b.unit_id for b in message.request.blobs if b.nbytes)])
            client.hear(message.request)
        elif isinstance(message, m.Left):
            if message.peer in self._clients:
                self._clients.pop(message.peer).close()
        elif isinstance(message, m.Report):
            proxy.report = message
        elif isinstance(message, p.Reply | p.Failure):
            proxy.calls.answered(message)
        elif isinstance(message, m.Damaged):
            self._roster.damage(member, message.unit, message.rows)
        elif isinstance(message, m.Moved):
            self._roster.moved(member, message.unit, message.place)
        elif isinstance(message, m.Probe):
            self.send(p.Reply(message.id))
        elif isinstance(message, m.Drain):
            self._leaving = message.then_leave
            if not member.draining:
                member.draining = True
                stores.drains.nodes.add(member.number)
                stores.node.tasks.start_soon(self._drain, member)
        elif isinstance(message, m.Goodbye):
            self._bid_farewell(member)
        elif isinstance(message, m.Sync | m.Full):
            work = stores.upstream.synced if isinstance(message, m.Sync) else partial(stores.counsel, member, message)
            stores.node.tasks.start_soon(answer_with, proxy.send, message.id, work)
        else:
            raise ProtocolError("this store has joined already")

    async def _drain(self, member: Member) -> None:
        drains = self._stores.drains
        while self._member is member:
            await drains.empty(member)
            if self._leaving:
                with contextlib.suppress(StorageError):
                    await self._stores.upstream.synced()  # until then, a restart would look in its data directory
                if self._member is member and self._leaving and not drains.needed(member):
                    self._bid_farewell(member)
            await anyio.sleep(_DRAIN_WATCH_S)
        drains.nodes.remove(member.number)

    def _bid_farewell(self, member: Member) -> None:
        self.send(m.Farewell(self._stores.drains.leftovers(member)))
        self._hang_up(None)

    def _hang_up(self, why: str | None) -> None:
        self._why = why
        self._tunnel.hang_up()

    def _join(self, join: m.FromStore) -> None:
        if not isinstance(join, m.Join):
            raise ProtocolError("a store must join first")
        stores, roster, name, catalog = self._stores, self._roster, join.name, self._stores.node.welcome.catalog
        if join.catalog not in ("", catalog):  # its ids are another catalog's, and may mean other units here
            self.send(m.Reset())
            return self._tunnel.hang_up()
        if join.attempt < stores.attempts.get(join.process, 0):
            return self._tunnel.hang_up()
        stores.attempts[join.process] = join.attempt
        if join.segments and catalog_of(join.owner) != catalog_of(stores.identity):
            raise StorageError(
                f"the data_dir of node {name!r} holds durable samples of another catalog, which joining would "
                "delete: start the catalog with its own data_dir, or give the node an empty one"
            )
        for link in list(stores.links):
            if link._member is not None and self._replaces(join, link._member):
                link._hang_up("it has joined again")
        if any(member.name == name for member in roster.members.values()):
            name = f"{name}#{join.bulk.port}"
        proxy = StoreProxy(self.send, join, stores.node.turn.changed)
        self._member = member = roster.join(proxy, name, join.segments is not None, join.bulk)
        stores.proxies[member], stores.at_ip[self._tunnel.ip] = proxy, name
        member.process = join.process
        member.seats = frozenset([(self._tunnel.ip, join.name), (join.bulk.host, join.bulk.port)])
        roster.reconcile(member, join.units if join.catalog else (), join.saved)
        network, adopted = replace(stores.network, node=name), roster.adopt(member, set(join.segments or ()))
        roster.absences.end(join.process, frozenset() if join.catalog else member.seats)
        self.send(m.Joined(member.number, catalog, stores.identity, network, adopted, stores.bound))
        proxy.forget(id for id in join.units if id not in member.units)

    def _replaces(self, new: m.Join, old: Member) -> bool:
        """A store may be back before its old connection is missed. That must go first, to give up its durable units."""
        assert old.bulk is not None
        same_address = (new.bulk.host, new.bulk.port) == (old.bulk.host, old.bulk.port)
        if same_address or new.process == old.process:
            return True
        kept = (unit.place for unit in old.units.values() if self._roster.keepers.get(unit) == old.number)
        return bool(new.segments) and not {place.segment for place in kept if place}.isdisjoint(new.segments or ())

    def _seat(self, member: Member, peer: int) -> Conversation[p.Request]:
        def send(notice: p.Message) -> None:
            self.send(m.Down(peer, cast(p.Notice, notice)))

        client = self._clients[peer] = Conversation(p.request_deframer(), send)
        client.handler = self._stores.open_session(client.send, client.close, member.number)
        return client
