"""The catalog's process: the catalog, its journal, a node of its own, and in a cluster the hub that others join."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import TaskGroup

from streamq.address import is_tcp
from streamq.config.options import EngineOptions
from streamq.engine.catalog.catalog import Catalog
from streamq.engine.catalog.receipts import Receipts
from streamq.engine.catalog.samples.sample import HERE
from streamq.engine.durable.streams import DurableStreams
from streamq.engine.node.node import Node, directories
from streamq.engine.node.tiers.copies import Inventory
from streamq.engine.session import Session
from streamq.engine.stats.activity import Activity, Nodes
from streamq.engine.stats.bottlenecks import bottlenecks
from streamq.errors import EngineUnavailable
from streamq.protocol import messages as p
from streamq.tiers.dram import Arena

if TYPE_CHECKING:
    from streamq.engine.cluster.hub import Hub


class Engine(Node):
    def __init__(self, options: EngineOptions, tasks: TaskGroup, spill_path: str | None) -> None:
        self.catalog = Catalog(time.monotonic())
        super().__init__(options, tasks, spill_path, Inventory(Arena(options.memory_bytes)), self.catalog)
        self.receipts = Receipts()
        self.activity = Activity(self.catalog)
        self.metrics_url: str | None = None
        self.writers: dict[str, Session] = {}  # that have sent a commit, and may come back after a broken connection
        self.durability = None if self.data is None else DurableStreams(self.data, self)
        self.keeper = self.durability
        self.hub: Hub | None = None
        self.checkpointing = asyncio.Lock()
        self.saves = 0  # of durable units in HBM, whose commits are not yet queued
        self._started = time.monotonic()

    @property
    def busy(self) -> bool:
        others = self.durability, self.hub
        writing = self.saves > 0 or self.checkpointing.locked()
        return super().busy or writing or any(other is not None and other.busy for other in others)

    @property
    def address(self) -> str:
        return self.options.address if self.hub is None else self.hub.network.address

    def session(self, send: Callable[[p.Message], None], hang_up: Callable[[], None]) -> Session:
        return Session(self, send, hang_up, HERE)

    def start(self) -> None:
        super().start()
        if self.durability is not None:
            self.tasks.start_soon(self.durability.run)
            self.tasks.start_soon(self.durability.journal.run)
        if self.hub is not None:
            self.hub.start()

    def settle(self) -> None:
        self.catalog.wake()
        super().settle()
        if self.hub is not None:
            self.hub.settle()

    def tick(self) -> None:
        self.catalog.tick(now := time.monotonic())
        if self.hub is not None:
            self.hub.tick(now)
        super().tick()
        if self.activity.is_due:
            self.activity.note(self.nodes(), time.process_time())

    def hang_up(self) -> None:
        """With no data directory there is nothing to come back to, so clients are told not to wait."""
        for peer in list(self.peers.values()) if self.hub is not None and self.durability is None else ():
            peer.send(p.Failure.of(0, EngineUnavailable(f"the engine at {self.address} has stopped")))
        super().hang_up()

    def stats(self) -> dict[str, Any]:
        self.catalog.clock.now = time.monotonic()
        nodes = self.nodes()
        node = next(iter(nodes.values()))
        activity = self.activity.stats(nodes, time.process_time())
        return {
            "engine": {
                "address": self.address,
                "pid": os.getpid(),
                "uptime_s": time.monotonic() - self._started,
                "cpu_s": time.process_time(),
                "connections": len(self.peers),
                "metrics": self.metrics_url,
            },
            **{tier: node[tier] for tier in ("memory", "hbm", "spill")},
            "data": self.durability and self.durability.stats(),
            "cluster": self.hub and {"nodes": nodes, **self.hub.stats()},
            "streams": {name: stream.stats() for name, stream in self.catalog.streams.items()},
            "activity": activity,
            "bottlenecks": bottlenecks(self.catalog, nodes, activity),
        }

    def nodes(self) -> Nodes:
        """This one is first."""
        return {p.ONLY_NODE: self.node_stats()} if self.hub is None else self.hub.nodes(self.node_stats())


@contextlib.asynccontextmanager
async def running_engine(options: EngineOptions) -> AsyncIterator[Engine]:
    """An engine with its directories claimed, its durable streams recovered and its background work running."""
    with contextlib.ExitStack() as resources:
        tasks = anyio.create_task_group()
        engine = Engine(options, tasks, resources.enter_context(directories(options)))
        resources.callback(engine.close)
        if is_tcp(options.address):
            from streamq.engine.cluster.hub import open_hub  # ZeroMQ loads only for those who use it

            engine.hub = resources.enter_context(open_hub(engine))
        if engine.durability is not None:
            await engine.durability.recover()
            engine.spill.admit_recovered()
        async with tasks:
            engine.start()
            yield engine
            if engine.durability is not None:
                await engine.durability.journal.synced()
            engine.hang_up()
            tasks.cancel_scope.cancel()
