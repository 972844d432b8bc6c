"""A store, for as long as its catalog's process lasts. It keeps its units while it is out of touch.

    joining ──► joined ──the connection ends──► away ──joins again, and says what it has──► joined
                  │                               └──the catalog is another by now──► reset
                  └──told to stop──► draining ──► left

Three things fence it. Whatever was planned or asked on a connection ends with it: its grants, its fetches and its
clients' sessions. It has no sessions while away. And on its return it forgets each unit that the catalog does not
take. A unit never changes and its id is never reused, so a copy that is taken is as good as any.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import anyio
from anyio.abc import TaskGroup

from streamq.address import is_loopback, is_tcp, is_wildcard, route_to, split_tcp
from streamq.config.options import EngineOptions
from streamq.engine.durable.directories import Kind, expect
from streamq.engine.node.node import Node
from streamq.engine.node.tiers.copies import unit_ids
from streamq.engine.node.tiers.tiers import directories
from streamq.engine.orders import Orders
from streamq.engine.store.relay import Relay
from streamq.engine.store.remote_catalog import RemoteCatalog
from streamq.engine.store.uplink import Uplink, dial
from streamq.engine.turn import Turn
from streamq.errors import SampleLost, StreamqError
from streamq.net.access import bulk_key
from streamq.net.listener import listen_tcp
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.protocol.calls import answer_with
from streamq.sizes import format_size

_log = logging.getLogger(__name__)
_PROCESS = secrets.token_hex(16)
_ATTEMPTS = itertools.count(1)
_REPORT_EVERY_S = 0.25
_REPORTS_PER_S = 32  # from all the stores of a large cluster together
_ASK_AGAIN_S = 0.1
_GOODBYE_PATIENCE_S = 2.0
REJOIN_S = 0.2


class Store:
    def __init__(
        self, options: EngineOptions, tasks: TaskGroup, spill_path: str | None, link: Uplink, orders: Orders
    ) -> None:
        self._catalog = RemoteCatalog(link)
        self.node = Node(options, spill_path, self._catalog, tasks, Turn())
        self.node.turn.steps.append(self._ask_if_full)
        self.was_reset = False  # the catalog has stopped or restarted, so what is in memory means nothing
        self.leftovers: str | None = None  # what it has left without handing over
        self._options = options
        self._orders = orders
        self._tiers = self.node.tiers
        self._relays: dict[int, Relay] = {}
        self._name = ""
        self._bulk = m.BulkAddress("", 0, b"")
        self._asking = False
        self._report_at = self._ask_at = 0.0
        self._report_every_s_max = _REPORT_EVERY_S
        self._parting: m.Drain | m.Goodbye | None = None  # the last that it has said about it on this connection
        self._give_up_at: float | None = None
        self._running = anyio.CancelScope()

    async def join(self, listener: socket.socket, host: str, beside_catalog: bool) -> m.Joined:
        options, node, data_dir = self._options, self.node, self._tiers.data_dir
        assert options.join is not None and options.key is not None
        if data_dir.present:
            expect(data_dir.disk.directory, f"give a store data_dir={data_dir.disk.directory!r}", Kind.STORE)
            data_dir.scan()
        port, catalog_host = listener.getsockname()[1], split_tcp(options.join)[0]
        self._name = name = options.name or f"{socket.gethostname()}:{port}"
        network = p.Network(options.join, "", name, catalog_host, 0, bulk_key(options.key), options.node_timeout_s)
        network.encrypt = options.encrypt
        grant_key = node.network_up(listener, network, host).grant_key
        self._bulk = m.BulkAddress("" if beside_catalog else host, port, grant_key)
        joined = await self._join()
        assert joined is not None
        return joined

    async def run(self, accept: Callable[[], Awaitable[None]]) -> None:
        """Until it has left, or is reset. `accept` takes in clients, and runs while it is joined."""
        with self._running:
            while True:
                await _first(partial(self._link.read, self._handle, self.node.turn), self._link.watch, accept)
                _log.warning("lost the catalog at %s: keeping what is here, and joining again", self._options.join)
                self._fence()
                await self._rejoin()
                _log.warning("joined the catalog again")

    def open_session(self, send: Callable[[p.Message], None], hang_up: Callable[[], None]) -> Relay:
        relay = Relay(self.node, send, self._link.combiner, self._relays, hang_up)
        if not self._catalog.joined.is_set():  # it was accepted just before
            relay.orphan()
        return relay

    def send(self, message: p.Message) -> None:
        self._catalog.link.send(message)

    def tick(self) -> float:
        self.node.tick(now := time.monotonic())
        if now >= self._report_at and not self._link.is_silent:  # or a long pause of the catalog would fill its socket
            combiner = self._link.combiner
            every_s = min(max(_REPORT_EVERY_S, combiner.nodes / _REPORTS_PER_S), self._report_every_s_max)
            self._report_at = now + every_s
            combiner.send(self._report(), min(m.interval_s(combiner.nodes), every_s))
        if self._orders.draining:
            self._leave(now)
        return m.tick_s(self._link.combiner.nodes, self._options.node_timeout_s)

    def close(self) -> None:
        self._link.close()
        self.node.close()

    @property
    def _link(self) -> Uplink:
        return self._catalog.link

    # Joining.

    async def _join(self) -> m.Joined | None:
        """None if it is reset. What happens to a unit after it has been listed here is told after the `Join`."""
        node, data_dir, inventory = self.node, self._tiers.data_dir, self.node.inventory
        segments, owner = (list(data_dir.disk.all), data_dir.read_identity()) if data_dir.present else (None, None)
        node.forget([id for id, copy in inventory.by_id.items() if copy.lost])
        saved = {id: c.disk for id, c in inventory.by_id.items() if c.disk and c.disk.segment in data_dir.disk.all}
        join = m.Join(self._name, self._bulk, self._report(), segments, owner, _PROCESS, next(_ATTEMPTS))
        join.catalog, join.units, join.saved = node.welcome.catalog, list(inventory.by_id), saved
        if isinstance(joined := await self._link.join(join), m.Reset):
            self._handle(joined)
            return None
        self._report_every_s_max = joined.network.timeout_s / 4
        network = node.welcome.network
        assert network is not None
        network.local, network.node = joined.network.local, joined.network.node
        node.welcome.catalog, node.welcome.may_restart = joined.catalog, True
        inventory.new_ids = unit_ids(joined.number)
        if data_dir.present:
            data_dir.write_identity(joined.identity)
            node.adopt(joined.adopted)
        self._catalog.joined.set()
        return joined

    def _fence(self) -> None:
        self._catalog.disconnect()
        self._parting = None
        assert self.node.bulk is not None
        self._bulk.grant_key = self.node.bulk.grant_key = secrets.token_bytes(len(self._bulk.grant_key))
        for relay in list(self._relays.values()):
            relay.orphan()

    async def _rejoin(self) -> None:
        complaint = None
        while True:
            try:
                self._catalog.link = Uplink(self._options, await dial(self._options))
                if await self._join():
                    return
            except StreamqError as error:
                if complaint != (complaint := str(error)):
                    _log.warning("cannot join yet: %s", error)
            self._link.close()
            if self._orders.draining and await _refuses(self._options):  # it is dead, and not paused or cut off
                self._end_alone("the catalog is not running")
            await anyio.sleep(REJOIN_S)

    # Leaving.

    def _leave(self, now: float) -> None:
        orders, node, joined = self._orders, self.node, self._catalog.joined.is_set()
        may_go = orders.stopping.is_set() or not (node.connections or node.inventory.by_id)
        if orders.cluster_is_ending or now >= orders.deadline:
            self._give_up_at = self._give_up_at or now + _GOODBYE_PATIENCE_S
        if not joined:
            if self._give_up_at or (may_go and not node.inventory.by_id):
                self._end_alone("the catalog is out of reach")
        elif self._give_up_at and now >= self._give_up_at:
            self._end_alone("the catalog does not answer")
        elif self._parting != (parting := m.Goodbye() if self._give_up_at else m.Drain(may_go)):
            self._parting = parting
            self.send(parting)

    def _end_alone(self, why: str) -> None:
        """With no word from the catalog, it cannot tell which of its units are needed, or are elsewhere too."""
        copies = self.node.inventory.by_id.values()
        size = format_size(sum(copy.whole_bytes for copy in copies))
        self._end(f"up to {len(copies)} units ({size}), as {why}" if copies else None)

    def _end(self, leftovers: str | None) -> None:
        if not self._running.cancel_called:
            self.leftovers = None if self._orders.cluster_is_ending else leftovers
            self._running.cancel()

    def check_left_nothing(self) -> None:
        if self.leftovers is not None:
            raise SampleLost(f"node {self._name!r} has stopped without handing over {self.leftovers}")

    # Serving the catalog.

    def _report(self) -> m.Report:
        tiers, inventory = self._tiers, self.node.inventory
        spills = inventory.disks and (inventory.used_bytes > inventory.budget_bytes // 2 or tiers.spill.disk_bytes)
        return m.Report(tiers.room_bytes, inventory.budget_bytes * bool(spills or tiers.hbm.pools), self.node.stats())

    def _handle(self, message: m.FromCatalog) -> None:
        node, link = self.node, self._link
        if isinstance(message, m.Down):
            if (relay := self._relays.get(message.peer)) is not None:
                relay.hear(message.notice)
        elif isinstance(message, m.Applied):
            for peer, id in message.calls:
                if id and (relay := self._relays.get(peer)) is not None:
                    relay.send(p.Reply(id))
        elif isinstance(message, m.Deliver):
            node.deliver(message.inbox, message.plan)
        elif isinstance(message, m.Size):
            link.combiner.nodes = message.nodes
        elif isinstance(message, m.Forget):
            node.forget(message.units)
        elif isinstance(message, m.Thin):
            node.thin(message.units)
        elif isinstance(message, m.Hints):
            self._catalog.hints = message
        elif isinstance(message, m.Save):
            node.tasks.start_soon(answer_with, link.send, message.id, partial(node.save, message.units))
        elif isinstance(message, m.Fetch):
            node.tasks.start_soon(answer_with, link.send, message.id, partial(self._fetch, link, message))
        elif isinstance(message, m.Probe):
            link.send(p.Reply(message.id))
        elif isinstance(message, m.Farewell):
            self._end(message.leftovers)
        elif isinstance(message, m.Reset):
            self.was_reset = True
            self._end(None)
        elif isinstance(message, p.Failure) and not message.id:  # and then it hangs up
            _log.warning("the catalog has refused this store: %s", message.error())
        elif isinstance(message, p.Reply | p.Failure):
            link.calls.answered(message)

    async def _fetch(self, link: Uplink, message: m.Fetch) -> None:
        assert self.node.fetcher is not None
        await self.node.fetcher.fetch(message.holder, message.units, message.patience_s, lambda: link.is_open)
        link.send(self._report())

    def _ask_if_full(self) -> None:
        if self._tiers.admission.waiting and not self._asking and time.monotonic() >= self._ask_at:
            self._asking = True
            self.node.tasks.start_soon(self._ask_for_room)

    async def _ask_for_room(self) -> None:
        admission = self._tiers.admission
        waiting = [request for request in admission.waiting.values() if request.keys]
        full = m.Full(0, waiting, admission.completions_blocked, self._tiers.victims())
        moved = await self._catalog.ask_for_room(full)
        self._asking, self._ask_at = False, time.monotonic() + _ASK_AGAIN_S * (not moved)
        self.node.turn.changed()


async def _first(*jobs: Callable[[], Awaitable[None]]) -> None:
    """Run them until one returns."""

    async def run(job: Callable[[], Awaitable[None]]) -> None:
        await job()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for job in jobs:
            tasks.start_soon(run, job)


async def _refuses(options: EngineOptions) -> bool:
    """Whether the catalog's host says that nothing listens there. ZeroMQ does not tell that from a missing route."""
    assert options.join is not None
    try:
        with anyio.move_on_after(REJOIN_S):
            (await asyncio.open_connection(*split_tcp(options.join)))[1].close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


@contextlib.asynccontextmanager
async def running_store(options: EngineOptions, orders: Orders) -> AsyncIterator[Store]:
    """A store that has joined. Raises `EngineUnavailable` if the catalog cannot be reached."""
    assert options.join is not None
    with contextlib.ExitStack() as resources:
        link = resources.enter_context(contextlib.closing(Uplink(options, await dial(options))))
        host, port = split_tcp(options.address) if is_tcp(options.address) else (route_to(options.join), 0)
        listener = resources.enter_context(listen_tcp(host, port or options.bulk_port))
        tasks = anyio.create_task_group()
        store = Store(options, tasks, resources.enter_context(directories(options)), link, orders)
        resources.callback(store.close)
        # Other hosts cannot use a loopback address, so a store that joins by one is reached as the catalog is.
        chosen = is_tcp(options.address) and not is_wildcard(host)
        host = host if chosen else route_to(options.join)
        joined = await store.join(listener, host, beside_catalog := is_loopback(host) and not chosen)
        if beside_catalog and store.node.bulk is not None:
            listener.close()
            store.node.bulk.listener = resources.enter_context(listen_tcp(joined.bound, store.node.bulk.port))
        async with tasks:
            store.node.start()
            yield store
            store.node.hang_up()
            tasks.cancel_scope.cancel()
