"""The stores that have joined the catalog, and the sessions of their clients."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, cast

import anyio
from msgspec.structs import replace

from streamq.deadlines import Uptime
from streamq.engine.catalog.turns.chores import Chores
from streamq.engine.cluster.drain import Drains
from streamq.engine.cluster.listener import AcceptedTunnel
from streamq.engine.cluster.local_catalog import LocalCatalog
from streamq.engine.cluster.proxy import StoreProxy
from streamq.engine.cluster.replication import Replication
from streamq.engine.cluster.roster import Member, Roster
from streamq.engine.node.conversation import Conversation, Handler
from streamq.engine.node.node import Node
from streamq.engine.node.tiers.data_dir import catalog_of
from streamq.engine.slices import Work, each
from streamq.errors import EngineUnavailable, ProtocolError, StorageError, StreamqError
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.protocol.calls import answer_with

_TICK_S_MAX = 0.2  # a longer gap is this process's own pause, and no fault of a store's
_FEW_STORES = 4
_DRAIN_WATCH_S = 0.05
_ROLL = "members"  # the one queue of joins and leaves


class CatalogSession(Handler[p.Request], Protocol):
    peer: int

    def note_writer(self, commit: p.Commit) -> None: ...

    def note_ping(self) -> None: ...


# Of `send`, `hang_up`, and the number of the client's node.
OpenSession = Callable[[Callable[[p.Message], None], Callable[[], None], int | None], CatalogSession]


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
    unflushed: set[Member] = field(default_factory=set)
    hints_due: bool = False  # some store may have hints that no longer hold
    changes: Chores = field(default_factory=Chores)  # a join is held until the joins and leaves before it are done
    _proceeding: bool = False
    _flushing: asyncio.TimerHandle | None = None
    _uptime: Uptime = field(default_factory=partial(Uptime, _TICK_S_MAX))
    _hint_at: float = 0.0

    def reset(self) -> list[AcceptedTunnel]:
        """The catalog is stopping, so they need not keep anything for it. Returns the tunnels that were told."""
        for link in self.links:
            link.send(m.Reset())
        return [link._tunnel for link in self.links]

    def change(self, work: Work[None]) -> None:
        """A store joins or leaves. With few units, that is done when this returns."""
        self.changes.add(_ROLL, work)
        if not self._proceeding:
            self._proceed()

    def _proceed(self) -> None:
        self._proceeding = True
        try:
            self.changes.run(only_fresh=False)
        finally:
            self._proceeding = bool(self.changes.queues and self.node.turn.steps)  # no steps: the engine is stopping
            if self._proceeding:
                asyncio.get_running_loop().call_soon(self._proceed)

    def flush_soon(self, member: Member) -> None:
        self.unflushed.add(member)
        self.node.turn.changed()

    def flush(self) -> None:
        """Tell stores what to forget. After telling many it pauses, or each batch would cost a message to each."""
        if self.unflushed and self._flushing is None:
            members, self.unflushed = self.unflushed, set()
            for proxy in filter(None, map(self.proxies.get, members)):
                proxy.flush()
            if len(members) > _FEW_STORES:
                self._flushing = asyncio.get_running_loop().call_later(m.interval_s(len(members)), self._flush_again)

    def _flush_again(self) -> None:
        self._flushing = None
        self.flush()

    def tick(self, now: float) -> None:
        elapsed_s = self._uptime.lap(now)
        nodes = 1 << len(self.links).bit_length() >> 1  # a power of two, so that it seldom changes
        for link in list(self.links):
            link.tick(elapsed_s, nodes)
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
        was_due, self.hints_due = self.hints_due, bool(windows or self.upstream.strain)
        if not (was_due or self.hints_due):
            return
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


class _Client(Conversation[p.Request]):
    session: CatalogSession
    on_end: Callable[[], object]  # it has failed, or is closed

    def close(self) -> None:
        self.on_end()
        super().close()

    def _fail(self, error: StreamqError) -> None:
        self.on_end()
        super()._fail(error)


class StoreLink(Conversation[m.FromStore]):
    def __init__(self, stores: Stores, tunnel: AcceptedTunnel) -> None:
        super().__init__(m.from_store(), tunnel.send)
        self._stores = stores
        self._roster = stores.roster
        self._tunnel = tunnel
        self._member: Member | None = None
        self._early: list[m.FromStore] | None = None  # what it says while it is being joined
        self._clients: dict[int, _Client] = {}
        self._writers: dict[int, int] = {}  # of the clients that have committed and are heard: their sessions' peers
        self._nodes = 1  # that it has been told of
        self._silent_s = 0.0
        self._leaving = False  # once it is drained
        self._why: str | None = "its connection closed, or its heartbeats stopped"  # None once it has said goodbye
        stores.links.add(self)

    def greet(self, greeting: bytes) -> Handler[m.FromStore]:
        p.check_greeting(greeting, "store")
        return self

    def tick(self, elapsed_s: float, nodes: int) -> None:
        if nodes != self._nodes and self._member is not None:
            self._nodes = nodes
            self.send(m.Size(nodes))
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
            member.draining = member.has_left = True
            silent = self._silent_s > self._stores.network.timeout_s / 2
            self._stores.change(self._roster.leave(member, self._why, silent=silent))
            lost = EngineUnavailable(f"node {member.name!r} has gone: {self._why or 'it was stopped'}")
            self._stores.proxies.pop(member).calls.close(lost)
        while self._clients:
            self._clients.popitem()[1].close()

    def handle(self, message: m.FromStore) -> None:
        self._silent_s, member, stores = 0.0, self._member, self._stores
        if self._early is not None:
            self._early.append(message)
            return
        if member is None:
            self._join(message)
            return
        proxy = stores.proxies[member]
        if isinstance(message, m.Up):
            self._relay(member, message.peer, message.request)
        elif isinstance(message, m.Commits):
            self._commit(member, message)
        elif isinstance(message, m.Pings):
            for peer, _ in message.calls:
                if (client := self._clients.get(peer)) is not None:
                    client.session.note_ping()
            self.send(m.Applied(message.calls))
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

    def _relay(self, member: Member, peer: int, request: p.Request) -> None:
        client = self._clients.get(peer) or self._seat(member, peer)
        if client.failed and isinstance(request, p.Commit):  # it is not heard, so nothing would free this
            member.node.forget([request.unit_id, *(blob.unit_id for blob in request.blobs if blob.nbytes)])
        client.hear(request)

    def _commit(self, member: Member, message: m.Commits) -> None:
        """The catalog takes the simple ones in one step. The others go the way of any request."""
        peers, commits, writers = message.peers, message.commits, self._writers
        if not commits or len(peers) != len(commits):
            raise ProtocolError("malformed commits: each needs a client")
        for peer, commit in zip(peers, commits, strict=True):
            if peer not in writers and not (client := self._clients.get(peer) or self._seat(member, peer)).failed:
                client.session.note_writer(commit)
                writers[peer] = client.session.peer
        sessions = [writers[peer] for peer in peers if peer in writers]
        together = len(sessions) == len(commits) and not member.draining
        left = self._stores.upstream.create(member, sessions, commits) if together else range(len(commits))
        calls = [(peer, commit.id) for peer, commit in zip(peers, commits, strict=True)]
        for index in reversed(left):
            del calls[index]
        if calls:
            self._stores.proxies[member].send(m.Applied(calls))
        for index in left:
            self._relay(member, peers[index], commits[index])

    async def _drain(self, member: Member) -> None:
        drains = self._stores.drains
        while self._member is member:
            await drains.empty(member)
            if self._leaving:
                with contextlib.suppress(StorageError):
                    await self._stores.upstream.synced()  # until then, a restart would look in its data directory
                if self._member is member and self._leaving and drains.may_go(member):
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
        stores = self._stores
        if join.catalog not in ("", stores.node.welcome.catalog):
            # Its ids are another catalog's, and may mean other units here.
            self.send(m.Reset())
            return self._tunnel.hang_up()
        if join.attempt < stores.attempts.get(join.process, 0):
            return self._tunnel.hang_up()
        stores.attempts[join.process] = join.attempt
        if join.segments and catalog_of(join.owner) != catalog_of(stores.identity):
            raise StorageError(
                f"the data_dir of node {join.name!r} holds durable samples of another catalog, which joining would "
                "delete: start the catalog with its own data_dir, or give the node an empty one"
            )
        self._early = []
        stores.changes.in_turn(_ROLL, partial(self._take_place, join))

    def _take_place(self, join: m.Join) -> None:
        for link in [] if self.failed else list(self._stores.links):
            if link._member is not None and self._replaces(join, link._member):
                link._hang_up("it has joined again")
        self._stores.change(self._enter(join))

    def _enter(self, join: m.Join) -> Work[None]:
        """It is answered first, so that it serves each unit from the moment that the roster has it there."""
        stores, roster, name, listed = self._stores, self._roster, join.name, join.units if join.catalog else []
        orphans = yield from roster.orphans(set(join.segments or ()), set(listed))
        if self.failed:
            return
        if any(member.name == name for member in roster.members.values()):
            name = f"{name}#{join.bulk.port}"
        proxy = StoreProxy(self.send, join, lambda: stores.flush_soon(member))
        self._member = member = roster.join(proxy, name, join.segments is not None, join.bulk)
        stores.proxies[member], stores.at_ip[self._tunnel.ip] = proxy, name
        member.process, stores.hints_due = join.process, True
        member.seats = frozenset([(self._tunnel.ip, join.name), (join.bulk.host, join.bulk.port)])
        member.draining, network, catalog = True, replace(stores.network, node=name), stores.node.welcome.catalog
        self.send(m.Joined(member.number, catalog, stores.identity, network, list(orphans.values()), stores.bound))
        yield from each(listed, partial(roster.reconcile, member, saved=join.saved))
        yield from roster.adopt(member, orphans)
        yield from roster.absences.end(join.process, frozenset() if join.catalog else member.seats)
        member.draining, roster.changed = member.has_left, True
        early, self._early = self._early or [], None
        for message in early:
            self.hear(message)

    def _replaces(self, new: m.Join, old: Member) -> bool:
        """A store may be back before its old connection is missed. That must go first, to give up its durable units."""
        assert old.bulk is not None
        same_address = (new.bulk.host, new.bulk.port) == (old.bulk.host, old.bulk.port)
        if same_address or new.process == old.process:
            return True
        kept = (unit.place for unit in old.units.values() if self._roster.keepers.get(unit) == old.number)
        return bool(new.segments) and not {place.segment for place in kept if place}.isdisjoint(new.segments or ())

    def _seat(self, member: Member, peer: int) -> _Client:
        def send(notice: p.Message) -> None:
            self.send(m.Down(peer, cast(p.Notice, notice)))

        client = self._clients[peer] = _Client(p.request_deframer(), send)
        client.on_end = partial(self._writers.pop, peer, None)
        client.handler = client.session = self._stores.open_session(client.send, client.close, member.number)
        return client
