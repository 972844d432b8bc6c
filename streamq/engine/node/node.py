"""One node: its tiers, and the clients and other nodes that use them. The catalog has one, and so has each store."""

from __future__ import annotations

import itertools
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

from anyio.abc import TaskGroup

from streamq.config.options import EngineOptions
from streamq.engine.node.bulk_server import BulkServer
from streamq.engine.node.fabric import Lender
from streamq.engine.node.fetcher import Fetcher
from streamq.engine.node.tiers.tiers import Tiers
from streamq.engine.node.tiers.upstream import Upstream
from streamq.engine.turn import Turn
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.protocol.polling import Poller
from streamq.units.place import Place


class Node:
    def __init__(
        self, options: EngineOptions, spill_path: str | None, upstream: Upstream, tasks: TaskGroup, turn: Turn
    ) -> None:
        self.options = options
        self.tasks = tasks
        self.turn = turn
        self.poller = Poller()
        self.peers: dict[int, Callable[[p.Message], None]] = {}  # how to send to each client
        self.peer_numbers = itertools.count(1)
        self.connections: set[Callable[[], None]] = set()  # how to hang up on each client on this host
        self.tiers = Tiers(options, spill_path, upstream, self.peers, tasks, turn)
        self.inventory = inventory = self.tiers.inventory
        self.bulk: BulkServer | None = None  # these two are there once it is in a cluster
        self.fetcher: Fetcher | None = None
        arena, id = inventory.arena, secrets.token_hex(8)
        self.welcome = p.Welcome(  # whoever owns the node names the catalog in it
            id, arena.span_bytes, arena.chunk_bytes, inventory.budget_bytes, options.may_restart, catalog=""
        )

    def network_up(self, listener: socket.socket, network: p.Network, host: str) -> BulkServer:
        """`host` is how the other nodes reach this one."""
        lender = None
        if (spec := self.options.fabric) is not None:
            lender = Lender.open(spec, host, self.options.node_timeout_s, self.inventory.arena, self.tiers.hbm)
            network.fabric = spec.kind, host
        self.bulk, self.fetcher = BulkServer(self.tiers, lender, listener, network), Fetcher(self.tiers, network)
        self.tiers.stalls.append(self.bulk.stalled)
        self.welcome.network = network
        return self.bulk

    def start(self) -> None:
        self.tiers.start()
        if self.bulk is not None:
            self.tasks.start_soon(self.bulk.run)

    def tick(self, now: float) -> None:
        if self.fetcher is not None:
            self.fetcher.tick(now)
        self.tiers.tick(now)

    def hang_up(self) -> None:
        """It is stopping, so no turn may start more work."""
        self.turn.steps.clear()
        for hang_up in list(self.connections):
            hang_up()

    def close(self) -> None:
        self.turn.steps.clear()
        if self.fetcher is not None:
            self.fetcher.close()
        if self.bulk is not None and self.bulk.lender is not None:
            self.bulk.lender.transport.close()
        os.close(self.inventory.arena.fd)

    # What the catalog asks of it.

    @property
    def room_bytes(self) -> int:
        return self.tiers.room_bytes

    @property
    def budget_bytes(self) -> int:
        return self.inventory.budget_bytes

    def adopt(self, adopted: Iterable[m.Adoption]) -> None:
        """Of what its data directory has, these units are needed. The rest is waste."""
        for unit in adopted:
            self.inventory.keep_on_disk(unit.id, unit.rows, unit.place)
        self.inventory.thinned.update(self.tiers.data_dir.disk.all.values())
        self.tiers.spill.admit_recovered()

    def forget(self, ids: Iterable[int]) -> None:
        self.inventory.forget(ids)

    def thin(self, units: list[m.Thinned]) -> None:
        for unit in units:
            self.inventory.thin(unit.id, unit.dead, unit.blank)

    def deliver(self, inbox: bytes, plan: p.Plan) -> None:
        if self.bulk is not None and (reader := self.bulk.inboxes.get(inbox)) is not None:
            reader.deliver(plan)

    async def save(self, ids: list[int]) -> list[Place | None]:
        """Put units in the data directory. One that is lost gets no place."""
        await self.tiers.data_dir.save(copies := self.inventory.find(ids))
        return [copy.disk for copy in copies]

    async def fetch(self, holder: p.Holder, units: list[m.UnitHead], patience_s: float) -> None:
        assert self.fetcher is not None
        await self.fetcher.fetch(holder, units, patience_s)

    async def probe(self) -> None:
        """Any node whose loop is running answers."""

    def stats(self) -> dict[str, Any]:
        admission, inventory = self.tiers.admission, self.inventory
        stats: dict[str, Any] = {
            "memory": {
                "budget_bytes": inventory.budget_bytes,
                "used_bytes": inventory.used_bytes - admission.slab_bytes,
                "slab_bytes": admission.slab_bytes,
                "resident_bytes": inventory.arena.space.resident_bytes,
                "huge_pages": inventory.arena.huge_pages,
                "waiting_writes": sum(len(request.keys) for request in admission.waiting.values()),
                "room_wait_s": admission.stopwatch.read(time.monotonic())["room"],
            },
            "hbm": self.tiers.hbm.stats(),
            "spill": self.tiers.spill.stats(),
        }
        if self.bulk is not None and self.fetcher is not None:
            stats["bulk"] = {**self.bulk.stats(), "fetched_bytes": self.fetcher.fetched_bytes}
            stats |= {"pid": os.getpid(), "clients": len(self.connections)}
            if self.bulk.lender is not None:
                stats["fabric"] = self.bulk.lender.stats()
        return stats
