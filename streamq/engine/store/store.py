"""A store, for as long as it is joined. When the catalog is lost so is all of this, which is what fences the node."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

import anyio
from anyio.abc import TaskGroup

from streamq.address import is_loopback, is_tcp, is_wildcard, route_to, split_tcp
from streamq.config.options import EngineOptions
from streamq.engine.durable.directories import Kind, expect
from streamq.engine.node.node import Node
from streamq.engine.node.tiers.copies import unit_ids
from streamq.engine.node.tiers.tiers import directories
from streamq.engine.store.relay import Relay
from streamq.engine.store.upstream import RemoteCatalog
from streamq.engine.turn import Turn
from streamq.errors import EngineUnavailable
from streamq.net.access import bulk_key
from streamq.net.listener import listen_tcp
from streamq.net.tunnel import Tunnel, connect
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.protocol.calls import answer_with

_log = logging.getLogger(__name__)
_PROCESS = secrets.token_hex(16)
_READ_BYTES = 1 << 16
_REPORT_EVERY_S = 0.25
_ASK_AGAIN_S = 0.1
_DIAL_PATIENCE_S = _GOODBYE_PATIENCE_S = 2.0


class Store:
    def __init__(
        self, options: EngineOptions, tasks: TaskGroup, spill_path: str | None, duct: Tunnel, stop: asyncio.Event
    ) -> None:
        self._catalog = RemoteCatalog(self.send)
        self.node = Node(options, spill_path, self._catalog, tasks, Turn())
        self.node.turn.steps.append(self._ask_if_full)
        self._options = options
        self._tiers = self.node.tiers
        self._relays: dict[int, Relay] = {}
        self._duct = duct
        self._deframer = m.from_catalog()
        self._outbox = bytearray()
        self._to_send = asyncio.Event()
        self._early: list[m.FromCatalog] = []
        self._asking = False
        self._report_at = self._ask_at = 0.0
        self._report_every_s = _REPORT_EVERY_S
        self._lost = asyncio.Event()
        self._stop = stop

    async def join(self, listener: socket.socket, host: str, beside_catalog: bool) -> m.Joined:
        options, node, data_dir = self._options, self.node, self._tiers.data_dir
        assert options.join is not None and options.key is not None
        segments = owner = None
        if data_dir.present:
            expect(data_dir.disk.directory, f"give a store data_dir={data_dir.disk.directory!r}", Kind.STORE)
            data_dir.scan()
            segments, owner = list(data_dir.disk.all), data_dir.read_identity()
        port, catalog_host = listener.getsockname()[1], split_tcp(options.join)[0]
        name = options.name or f"{socket.gethostname()}:{port}"
        network = p.Network(options.join, "", name, catalog_host, 0, bulk_key(options.key), options.node_timeout_s)
        network.encrypt = options.encrypt
        bulk = m.BulkAddress("" if beside_catalog else host, port, node.network_up(listener, network, host).grant_key)
        self._outbox += m.GREETING
        self.send(m.Join(name, bulk, self._report(), segments, owner, _PROCESS))
        joined = await self._handshake()
        self._report_every_s = min(_REPORT_EVERY_S, joined.network.timeout_s / 4)
        network.local, network.node = joined.network.local, joined.network.node
        node.welcome.catalog, node.welcome.may_restart = joined.catalog, True
        node.inventory.new_ids = unit_ids(joined.number)
        if data_dir.present:
            data_dir.write_identity(joined.identity)
            node.adopt(joined.adopted)
        return joined

    def start(self) -> None:
        self.node.start()
        self.node.tasks.start_soon(self._write)
        self.node.tasks.start_soon(self._read)

    async def ended(self) -> None:
        """Return when the catalog is lost, or this process is told to stop."""
        await _first(self._lost, self._stop)

    async def say_goodbye(self) -> None:
        """It waits to be hung up on, since the message might not leave before this process does."""
        self.send(m.Goodbye())
        with anyio.move_on_after(_GOODBYE_PATIENCE_S):
            await self._lost.wait()

    def open_session(self, send: Callable[[p.Message], None], hang_up: Callable[[], None]) -> Relay:
        return Relay(self.node, send, self.send, self._relays)

    def send(self, message: p.Message) -> None:
        """What is sent in one turn of the loop leaves in one write."""
        self._outbox += p.frame(message)
        self._to_send.set()

    def tick(self) -> None:
        self.node.tick(now := time.monotonic())
        if now >= self._report_at:
            self._report_at = now + self._report_every_s
            self.send(self._report())

    def _report(self) -> m.Report:
        tiers, inventory = self._tiers, self.node.inventory
        spills = inventory.disks and (inventory.used_bytes > inventory.budget_bytes // 2 or tiers.spill.disk_bytes)
        return m.Report(tiers.room_bytes, inventory.budget_bytes * bool(spills or tiers.hbm.pools), self.node.stats())

    async def _handshake(self) -> m.Joined:
        greeting = b""
        with anyio.move_on_after(self._options.node_timeout_s):
            data, self._outbox = bytes(self._outbox), bytearray()
            self._duct.send(data)
            while not self._early and (data := await self._duct.receive()):
                if not greeting:
                    greeting, data = data[: p.GREETING.size], data[p.GREETING.size :]
                    p.check_greeting(greeting, f"catalog at {self._options.join}")
                self._early += self._deframer.feed(data)
        first = self._early.pop(0) if self._early else None
        if isinstance(first, m.Joined):
            return first
        if isinstance(first, p.Failure):
            raise first.error()
        raise EngineUnavailable(f"the catalog at {self._options.join} did not answer this store")

    async def _write(self) -> None:
        while True:
            await self._to_send.wait()
            self._to_send.clear()
            data, self._outbox = self._outbox, bytearray()
            self._duct.send(data)

    async def _read(self) -> None:
        messages, unrested = self._early, 0
        while True:
            with self.node.turn:
                for message in messages:
                    self._handle(message)
            if not (data := await self._duct.receive()):
                break
            messages = list(self._deframer.feed(data))
            if (unrested := unrested + len(data)) >= _READ_BYTES:  # or a flood would keep the loop
                unrested = 0
                await anyio.sleep(0)
        self._lost.set()

    def _handle(self, message: m.FromCatalog) -> None:
        node = self.node
        if isinstance(message, m.Down):
            if (relay := self._relays.get(message.peer)) is not None:
                relay.hear(message.notice)
        elif isinstance(message, m.Forget):
            node.forget(message.units)
        elif isinstance(message, m.Thin):
            node.thin(message.units)
        elif isinstance(message, m.Hints):
            self._catalog.hints = message
        elif isinstance(message, m.Save):
            node.tasks.start_soon(answer_with, self.send, message.id, partial(node.save, message.units))
        elif isinstance(message, m.Fetch):
            node.tasks.start_soon(answer_with, self.send, message.id, partial(self._fetch, message))
        elif isinstance(message, m.Probe):
            self.send(p.Reply(message.id))
        elif isinstance(message, p.Failure) and not message.id:
            _log.warning("the catalog has refused this store: %s", message.error())
            self._lost.set()
        elif isinstance(message, p.Reply | p.Failure):
            self._catalog.calls.answered(message)

    async def _fetch(self, message: m.Fetch) -> None:
        await self.node.fetch(message.holder, message.units, message.patience_s)
        self.send(self._report())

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


async def _first(*events: asyncio.Event) -> None:
    waits = [asyncio.ensure_future(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


@contextlib.asynccontextmanager
async def running_store(options: EngineOptions, stop: asyncio.Event) -> AsyncIterator[Store]:
    """A store that has joined. Raises `EngineUnavailable` if the catalog cannot be reached."""
    assert options.join is not None and options.key is not None
    dialling = partial(connect, options.join, options.key, options.node_timeout_s, _DIAL_PATIENCE_S)
    with contextlib.ExitStack() as resources:
        duct = Tunnel(await anyio.to_thread.run_sync(dialling, abandon_on_cancel=True))
        resources.callback(duct.close)
        host, port = split_tcp(options.address) if is_tcp(options.address) else (route_to(options.join), 0)
        listener = resources.enter_context(listen_tcp(host, port or options.bulk_port))
        tasks = anyio.create_task_group()
        store = Store(options, tasks, resources.enter_context(directories(options)), duct, stop)
        resources.callback(store.node.close)
        # Other hosts cannot use a loopback address, so a store that joins by one is reached as the catalog is.
        chosen = is_tcp(options.address) and not is_wildcard(host)
        host = host if chosen else route_to(options.join)
        joined = await store.join(listener, host, beside_catalog := is_loopback(host) and not chosen)
        if beside_catalog and store.node.bulk is not None:
            listener.close()
            store.node.bulk.listener = resources.enter_context(listen_tcp(joined.bound, store.node.bulk.port))
        async with tasks:
            store.start()
            yield store
            if stop.is_set():
                await store.say_goodbye()
            store.node.hang_up()
            tasks.cancel_scope.cancel()
