"""A store, for as long as it is joined. When the catalog is lost so is all of this, which is what fences the node."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

import anyio
import msgspec
from anyio.abc import TaskGroup

from streamq.address import is_loopback, is_tcp, is_wildcard, route_to, split_tcp
from streamq.config.options import EngineOptions
from streamq.engine.catalog import records as r
from streamq.engine.catalog.samples.sample import NOWHERE, Unit
from streamq.engine.durable import journal_file
from streamq.engine.node.node import Node, directories
from streamq.engine.node.tiers.copies import Inventory
from streamq.engine.node.tiers.data_dir import DataDir
from streamq.engine.store.holdings import Holdings
from streamq.engine.store.relay import Relay
from streamq.errors import EngineUnavailable, StorageError
from streamq.net.access import bulk_key
from streamq.net.listener import listen_tcp
from streamq.net.tunnel import Tunnel, connect
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.protocol.calls import Calls
from streamq.tiers.dram import Arena
from streamq.units.place import Place

_log = logging.getLogger(__name__)
_PROCESS = secrets.token_hex(16)
_READ_BYTES = 1 << 16
_REPORT_EVERY_S = 0.25
_ASK_AGAIN_S = 0.1
_DIAL_PATIENCE_S = _GOODBYE_PATIENCE_S = 2.0


class Store(Node):
    def __init__(
        self, options: EngineOptions, tasks: TaskGroup, spill_path: str | None, duct: Tunnel, stop: asyncio.Event
    ) -> None:
        inventory = Inventory(Arena(options.memory_bytes))
        self.holdings = Holdings(inventory)
        super().__init__(options, tasks, spill_path, inventory, self.holdings)
        self._duct = duct
        self._deframer = m.from_catalog()
        self._calls = Calls(self.send, tasks, self.settle)
        self._outbox = bytearray()
        self._to_send = asyncio.Event()
        self._early: list[m.FromCatalog] = []
        self._unsaved: list[Unit] = []
        self._saving = asyncio.Lock()
        self._asking = False
        self._report_at = self._ask_at = 0.0
        self._report_every_s = _REPORT_EVERY_S
        self._lost = asyncio.Event()
        self._stop = stop
        if self.data is not None:
            self.keeper = DataDir(self.data, inventory, self.transfers, self)

    async def join(self, listener: socket.socket, host: str, beside_catalog: bool) -> m.Joined:
        options, keeper = self.options, self.keeper
        assert options.join is not None and options.key is not None
        if keeper is not None:
            if os.path.exists(os.path.join(keeper.disk.directory, journal_file.NAME)):
                raise StorageError(f"data_dir={keeper.disk.directory!r} is a catalog's: give the store its own")
            keeper.scan()
        port, catalog_host = listener.getsockname()[1], split_tcp(options.join)[0]
        name = options.name or f"{socket.gethostname()}:{port}"
        network = p.Network(options.join, "", name, catalog_host, 0, bulk_key(options.key), options.node_timeout_s)
        bulk, _ = self.network_up(listener, network, host)
        segments, owner = (list(keeper.disk.all), keeper.read_identity()) if keeper else (None, None)
        self._outbox += m.GREETING
        self.send(
            m.Join(name, "" if beside_catalog else host, port, bulk.grant_key, self.report(), segments, owner, _PROCESS)
        )
        joined = await self._handshake()
        self._report_every_s = min(_REPORT_EVERY_S, joined.network.timeout_s / 4)
        network.local, network.node = joined.network.local, joined.network.node
        self.welcome = msgspec.structs.replace(self.welcome, catalog=joined.catalog, may_restart=True)
        if keeper is not None:
            keeper.write_identity(joined.identity)
            self._adopt(keeper, joined.adopted)
        return joined

    def start(self) -> None:
        super().start()
        self.tasks.start_soon(self._write)
        self.tasks.start_soon(self._read)

    async def ended(self) -> None:
        """Return when the catalog is lost, or this process is told to stop."""
        await _first(self._lost, self._stop)

    async def say_goodbye(self) -> None:
        """It waits to be hung up on, since the message might not leave before this process does."""
        self.send(m.Goodbye())
        with anyio.move_on_after(_GOODBYE_PATIENCE_S):
            await self._lost.wait()

    def session(self, send: Callable[[p.Message], None], hang_up: Callable[[], None]) -> Relay:
        return Relay(self, send, hang_up)

    def send(self, message: p.Message) -> None:
        """What is sent in one turn of the loop leaves in one write."""
        self._outbox += p.frame(message)
        self._to_send.set()

    def settle(self) -> None:
        super().settle()
        if self.admission.waiting and not self._asking and time.monotonic() >= self._ask_at:
            self._asking = True
            self.tasks.start_soon(self._ask_for_room)

    def tick(self) -> None:
        super().tick()
        if (now := time.monotonic()) >= self._report_at:
            self._report_at = now + self._report_every_s
            self.send(self.report())

    def report_damage(self, units: Sequence[Unit]) -> None:
        if ids := [unit.number for unit in units if unit.lost and unit.number]:
            self.send(m.Damaged(ids))

    # The catalog's journal, as the keeper of this node's data directory uses it.

    def append(self, record: r.Record) -> None:
        assert isinstance(record, r.Moved)
        self.send(m.Moved(record.old, record.new))

    async def caught_up(self) -> None:
        await self._calls.ask(m.Sync(0))

    async def _handshake(self) -> m.Joined:
        greeting = b""
        with anyio.move_on_after(self.options.node_timeout_s):
            data, self._outbox = bytes(self._outbox), bytearray()
            self._duct.send(data)
            while not self._early and (data := await self._duct.receive()):
                if not greeting:
                    greeting, data = data[: p.GREETING.size], data[p.GREETING.size :]
                    p.check_greeting(greeting, f"catalog at {self.options.join}")
                self._early += self._deframer.feed(data)
        first = self._early.pop(0) if self._early else None
        if isinstance(first, m.Joined):
            return first
        if isinstance(first, p.Failure):
            raise first.error()
        raise EngineUnavailable(f"the catalog at {self.options.join} did not answer this store")

    def _adopt(self, keeper: DataDir, adopted: list[m.Adoption]) -> None:
        for adoption in adopted:
            unit = Unit(adoption.rows, 0, NOWHERE)
            self.inventory.set_place(unit, adoption.place)
            self.holdings.keep(unit)
        self.inventory.thinned.update(keeper.disk.all.values())
        self.spill.admit_recovered()

    async def _write(self) -> None:
        while True:
            await self._to_send.wait()
            self._to_send.clear()
            data, self._outbox = self._outbox, bytearray()
            self._duct.send(data)

    async def _read(self) -> None:
        messages, unrested = self._early, 0
        while True:
            for message in messages:
                self._handle(message)
            self.settle()
            if not (data := await self._duct.receive()):
                break
            messages = list(self._deframer.feed(data))
            if (unrested := unrested + len(data)) >= _READ_BYTES:  # or a flood would keep the loop
                unrested = 0
                await anyio.sleep(0)
        self._lost.set()

    def _handle(self, message: m.FromCatalog) -> None:
        if isinstance(message, m.Down):
            if isinstance(relay := self.peers.get(message.peer), Relay):
                relay.hear(message.notice)
        elif isinstance(message, m.Forget):
            self.holdings.forget(message.units)
        elif isinstance(message, m.Thin):
            self.holdings.thin(message)
        elif isinstance(message, m.Hints):
            self.holdings.hints = message
        elif isinstance(message, m.Answer):
            self._calls.answered(message)
        elif isinstance(message, m.Save):
            self._calls.serve(message, partial(self._save, self.holdings.units(message.units)))
        elif isinstance(message, m.Fetch):
            self._calls.serve(message, partial(self._fetch, message))
        elif isinstance(message, m.Probe):
            self.send(m.Answer(message.id))
        elif isinstance(message, p.Failure):
            _log.warning("the catalog has refused this store: %s", message.error())
            self._lost.set()

    async def _save(self, units: list[Unit]) -> list[Place | None]:
        """Group commit: whoever gets the lock writes for all who wait."""
        assert self.keeper is not None
        self.inventory.hold(units)
        try:
            if on_cards := [unit for unit in units if unit.tail is not None and not self.keeper.has(unit)]:
                await self.keeper.save_here(on_cards)  # not under the lock, as their producer may be frozen
            self._unsaved += units
            async with self._saving:
                if any(not self.keeper.has(unit) for unit in units):
                    waiting, self._unsaved = dict.fromkeys([*self._unsaved, *units]), []
                    await self.keeper.save_here([unit for unit in waiting if not (self.keeper.has(unit) or unit.lost)])
            self.report_damage(units)
            return [unit.disk for unit in units]
        finally:
            self.inventory.unhold(units)

    async def _fetch(self, message: m.Fetch) -> list[int]:
        assert self.fetcher is not None
        units = await self.fetcher.copy(message.holder, message.rows, message.patience_s)
        ids = list(map(self.holdings.keep, units))
        self.send(self.report())
        return ids

    async def _ask_for_room(self) -> None:
        """The catalog says which writes complete samples, and moves units to another node if one has room."""
        waiting = [request for request in self.admission.waiting.values() if request.keys]
        full = m.Full(0, waiting, self.admission.completions_blocked, [unit.number for unit in self.victims()])
        moved = self.holdings.take_counsel(waiting, await self._calls.ask(full))
        self._asking, self._ask_at = False, time.monotonic() + _ASK_AGAIN_S * (not moved)
        self.settle()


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
        member = Store(options, tasks, resources.enter_context(directories(options)), duct, stop)
        resources.callback(member.close)
        # Other hosts cannot use a loopback address, so a store that joins by one is reached as the catalog is.
        chosen = is_tcp(options.address) and not is_wildcard(host)
        host = host if chosen else route_to(options.join)
        joined = await member.join(listener, host, beside_catalog := is_loopback(host) and not chosen)
        if beside_catalog and member.bulk is not None:
            listener.close()
            member.bulk.listener = resources.enter_context(listen_tcp(joined.bound, member.bulk.port))
        async with tasks:
            member.start()
            yield member
            if stop.is_set():
                await member.say_goodbye()
            member.hang_up()
            tasks.cancel_scope.cancel()
