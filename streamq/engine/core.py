"""Joins the engine's parts, and carries out the effects that the catalog asks for."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import anyio
from anyio.abc import TaskGroup

from streamq.engine.admission import Admission
from streamq.engine.catalog import Catalog
from streamq.engine.durability import Durability, data_directory
from streamq.engine.effects import Deliver, Free, Log
from streamq.engine.hbm import Hbm
from streamq.engine.options import EngineOptions
from streamq.engine.planning import Read
from streamq.engine.store import Store
from streamq.engine.tidying import Tidying
from streamq.engine.tiering import Tiering
from streamq.engine.transfers import Transfers
from streamq.protocol import Message, Welcome
from streamq.sizes import MiB
from streamq.tiers import diskio
from streamq.tiers.dram import Arena
from streamq.tiers.ssd import Segments, spill_directory

_SEGMENT_BYTES_MAX = 64 * MiB
_IO_THREADS = 16


class Peer(Protocol):
    deliver: Callable[[Read], None]
    hang_up: Callable[[], None]

    def notify(self, message: Message) -> None: ...


class Engine:
    def __init__(self, options: EngineOptions, tasks: TaskGroup, spill_path: str | None) -> None:
        self.options = options
        self.tasks = tasks
        self.catalog = catalog = Catalog(time.monotonic())
        self.store = store = Store(Arena(options.memory_bytes))
        self.admission = Admission(catalog, store, lambda: self.tiering.explain())
        self.hbm = Hbm(catalog, store, self.admission, tasks, self.settle)
        self.transfers = Transfers(store, self.hbm, tasks, self.settle)
        self.tiering: Tiering = Tiering(catalog, store, self.admission, self.transfers, self.settle)
        self.durability: Durability | None = None
        # What is live in a half-empty segment must fit in the headroom, or a full engine could not empty it.
        segment_bytes = min(_SEGMENT_BYTES_MAX, store.budget_bytes // 8)
        if spill_path is not None:
            limit = diskio.free_bytes(spill_path) * 9 // 10 if options.spill_bytes is None else options.spill_bytes
            self.tiering.spill = Segments(spill_path, min(segment_bytes, limit // 8), sync=False)
            self.tiering.limit_bytes = limit
            store.disks.append(self.tiering.spill)
        if options.data_dir is not None:
            disk = Segments(os.fsdecode(options.data_dir), segment_bytes, sync=True)
            self.durability = Durability(disk, catalog, store, self.transfers, self.settle)
            store.disks.append(disk)
        self.tidying = Tidying(catalog, store, self.admission, self.transfers, self.durability, self.settle)
        self.checkpointing = asyncio.Lock()
        self.peers: dict[int, Peer] = {}
        self.welcome = Welcome(
            secrets.token_hex(8),
            store.arena.span_bytes,
            store.arena.chunk_bytes,
            store.budget_bytes,
            options.may_restart,
        )
        self._started = time.monotonic()

    def apply_effects(self) -> None:
        while self.catalog.effects:
            for effect in self.catalog.drain():
                if isinstance(effect, Free):
                    self.store.drop(effect.unit)
                elif isinstance(effect, Log):
                    assert self.durability is not None
                    self.durability.journal.append(effect.record)
                elif (peer := self.peers.get(effect.peer)) is None:
                    continue
                elif isinstance(effect, Deliver):
                    peer.deliver(effect.read)
                else:
                    peer.notify(effect.message)

    def settle(self) -> None:
        """Follow up on a round of changes: space that they freed goes to the next batches, then to waiting writers."""
        self.catalog.wake()
        self.apply_effects()
        if self.store.disks:
            self.tiering.poke()
        if self.admission.waiting:
            self.admission.pump()
            self.apply_effects()

    def tick(self) -> None:
        now = time.monotonic()
        self.catalog.tick(now)
        self.store.heat.cool(now)
        working = self.tiering.busy or self.checkpointing.locked() or bool(self.durability and self.durability.busy)
        self.admission.tick(now, working or self.tidying.busy)
        self.settle()

    def stats(self) -> dict[str, Any]:
        now, admission, store = time.monotonic(), self.admission, self.store
        return {
            "engine": {
                "address": self.options.address,
                "pid": os.getpid(),
                "uptime_s": now - self._started,
                "connections": len(self.peers),
            },
            "memory": {
                "budget_bytes": store.budget_bytes,
                "used_bytes": store.used_bytes - admission.slab_bytes,
                "slab_bytes": admission.slab_bytes,
                "resident_bytes": store.arena.space.resident_bytes,
                "huge_pages": store.arena.huge_pages,
                "waiting_writes": sum(len(request.keys) for request in admission.waiting.values()),
            },
            "hbm": self.hbm.stats(),
            "spill": self.tiering.stats(),
            "data": self.durability and self.durability.stats(),
            "streams": {name: stream.stats() for name, stream in self.catalog.streams.items()},
        }


@contextlib.asynccontextmanager
async def running_engine(options: EngineOptions) -> AsyncIterator[Engine]:
    """An engine with its directories claimed, its durable streams recovered and its background work running."""
    with contextlib.ExitStack() as resources:
        if options.data_dir is not None:
            resources.enter_context(data_directory(os.fsdecode(options.data_dir)))
        spill_path = options.spill_dir and resources.enter_context(spill_directory(os.fsdecode(options.spill_dir)))
        # Leaving waits for the threads, so that none writes after the directories have been given up.
        asyncio.get_running_loop().set_default_executor(resources.enter_context(ThreadPoolExecutor(_IO_THREADS)))
        tasks = anyio.create_task_group()
        engine = Engine(options, tasks, spill_path or None)
        if engine.durability is not None:
            await engine.durability.recover()
            engine.tiering.limit_bytes = max(engine.tiering.limit_bytes, engine.tiering.disk_bytes * (not spill_path))
        async with tasks:
            if engine.durability is not None:
                tasks.start_soon(engine.durability.run)
                tasks.start_soon(engine.durability.journal.run)
            tasks.start_soon(engine.tiering.run)
            tasks.start_soon(engine.tidying.run, tasks)
            yield engine
            if engine.durability is not None:
                await engine.durability.journal.synced()
            for peer in list(engine.peers.values()):
                peer.hang_up()
            tasks.cancel_scope.cancel()
