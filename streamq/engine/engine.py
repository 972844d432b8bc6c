"""The catalog's process, put together: the catalog, its journal, a node, and in a cluster the hub that stores join."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import TaskGroup

from streamq.address import is_tcp
from streamq.config.options import EngineOptions
from streamq.engine.catalog import inputs
from streamq.engine.catalog.catalog import Catalog
from streamq.engine.cluster.drain import Drains
from streamq.engine.cluster.local_catalog import LocalCatalog
from streamq.engine.cluster.replication import Replication
from streamq.engine.cluster.roster import Roster
from streamq.engine.dispatcher import Dispatcher
from streamq.engine.durable.checkpoints import Checkpoints
from streamq.engine.durable.journal import Journal
from streamq.engine.durable.streams import DurableStreams
from streamq.engine.node.node import Node
from streamq.engine.node.tiers.tiers import directories
from streamq.engine.selectors import load_selector
from streamq.engine.services import Services
from streamq.engine.session import Session
from streamq.engine.slices import Work
from streamq.engine.stats.activity import STREAM_COST, Activity
from streamq.engine.stats.bottlenecks import of_nodes, of_stream, ranked
from streamq.engine.turn import Turn
from streamq.errors import EngineUnavailable
from streamq.protocol import messages as p
from streamq.protocol.cluster import CATALOG_NODE, tick_s

if TYPE_CHECKING:
    from streamq.engine.cluster.hub import Hub


class Engine:
    def __init__(self, options: EngineOptions, tasks: TaskGroup, spill_path: str | None) -> None:
        self.options = options
        self._started = time.monotonic()
        self.catalog = catalog = Catalog(secrets.token_hex(8), load_selector, self._started, options.heap_limit_bytes)
        self.roster = roster = Roster(self._submit, options.rejoin_wait_s)
        journal, turn = Journal(os.fsdecode(options.data_dir or b""), catalog), Turn()
        self.dispatcher = Dispatcher(catalog, roster, journal, turn)
        turn.steps.append(self._wake)
        upstream = LocalCatalog(catalog, self._submit, roster, journal.caught_up)
        self.node = node = Node(options, spill_path, upstream, tasks, turn)
        turn.steps.append(self._give_way)  # after the node's step, so only writes that found no room are waiting
        node.welcome.catalog = catalog.id
        roster.join(node, p.ONLY_NODE, node.tiers.data_dir.present)
        replication = Replication(catalog, roster)
        self.durable = DurableStreams(catalog, self._submit, journal, node, roster, replication)
        self.checkpoints = Checkpoints(catalog, self._submit, self.durable, node, roster, replication)
        self.activity = Activity(catalog)
        drains = Drains(catalog, roster, replication, upstream.give_way)
        self.services = Services(
            catalog, self.dispatcher, upstream, node, roster, replication, drains,
            self.durable, self.checkpoints, self.activity, self.stats,
        )  # fmt: skip
        self.hub: Hub | None = None
        self.metrics_url: str | None = None

    @property
    def address(self) -> str:
        return self.options.address if self.hub is None else self.hub.network.address

    @property
    def _busy_s(self) -> float:
        return time.process_time() - self.node.poller.idle_s

    def open_session(
        self, send: Callable[[p.Message], None], hang_up: Callable[[], None], node: int | None = CATALOG_NODE
    ) -> Session:
        return Session(self.services, send, hang_up, node)

    def start(self) -> None:
        self.node.start()
        self.durable.start()
        if self.hub is not None:
            self.hub.start(self.durable.identity)

    def tick(self) -> float:
        self._submit(inputs.Tick())
        self.roster.tick(now := time.monotonic())
        if self.hub is not None:
            self.hub.tick(now)
        self.node.tick(now)
        if self.activity.is_due:
            self.activity.note(self.roster.node_stats(), self._busy_s)
        return tick_s(len(self.roster.members), self.options.node_timeout_s)

    def hang_up(self) -> None:
        """With no data directory there is nothing to come back to, so clients over TCP are told not to wait."""
        if self.hub is not None:
            if not self.node.tiers.data_dir.present:
                for send in list(self.node.peers.values()):
                    send(p.Failure.of(0, EngineUnavailable(f"the engine at {self.address} has stopped")))
            self.hub.stop()
        self.node.hang_up()

    def stats(self) -> Work[dict[str, Any]]:
        self._submit(inputs.Wake())  # which brings the catalog's clock up to date
        catalog, nodes = self.catalog, self.roster.node_stats()
        node = next(iter(nodes.values()))
        activity = self.activity.stats(nodes, self._busy_s)
        streams, found = {}, list(of_nodes(catalog, nodes, activity))
        for name in list(catalog.streams):
            if (stream := catalog.streams.get(name)) is not None:
                streams[name], activity["streams"][name] = stream.stats(), self.activity.of_stream(name)
                found += of_stream(stream, activity["streams"][name])
            yield STREAM_COST
        return {
            "engine": {
                "address": self.address,
                "pid": os.getpid(),
                "uptime_s": time.monotonic() - self._started,
                "cpu_s": time.process_time(),
                "heap_bytes": sum(stream["heap_bytes"] for stream in streams.values()),
                "heap_limit_bytes": self.options.heap_limit_bytes,
                "connections": len(self.node.peers),
                "metrics": self.metrics_url,
            },
            **{tier: node[tier] for tier in ("memory", "hbm", "spill")},
            "data": self.durable.stats(),
            "cluster": self.hub and {"nodes": nodes, **self.hub.stats()},
            "streams": streams,
            "activity": activity,
            "bottlenecks": ranked(found),
        }

    def _wake(self) -> None:
        if self.catalog.waited:
            self.dispatcher.submit(inputs.Wake())

    def _give_way(self) -> None:
        if self.node.tiers.admission.waiting and self.services.upstream.give_way():
            asyncio.get_running_loop().call_soon(self.node.turn.changed)

    def _submit(self, request: inputs.Input) -> None:
        self.dispatcher.submit(request)


@contextlib.asynccontextmanager
async def running_engine(options: EngineOptions) -> AsyncIterator[Engine]:
    """An engine with its directories claimed, its durable streams recovered and its background work running."""
    with contextlib.ExitStack() as resources:
        tasks = anyio.create_task_group()
        engine = Engine(options, tasks, resources.enter_context(directories(options)))
        resources.callback(engine.node.close)
        if is_tcp(options.address):
            from streamq.engine.cluster.hub import open_hub  # ZeroMQ loads only for those who use it

            parts = engine.services
            hub = open_hub(
                parts.node, parts.upstream, parts.roster, parts.replication, parts.drains, engine.open_session
            )
            engine.hub = resources.enter_context(hub)
        await engine.durable.recover(in_cluster=engine.hub is not None)
        async with tasks:
            engine.start()
            yield engine
            await engine.durable.journal.synced()
            engine.hang_up()
            tasks.cancel_scope.cancel()
