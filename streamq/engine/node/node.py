"""One node's tiers, and the clients that use them. The catalog's process is one, and so is each store that joins it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from anyio.abc import TaskGroup

from streamq.config.options import EngineOptions
from streamq.engine.catalog.effects import Deliver, Free, Log
from streamq.engine.catalog.samples.sample import Unit
from streamq.engine.node.bulk_server import BulkServer
from streamq.engine.node.fabric import Lender
from streamq.engine.node.fetcher import Fetcher
from streamq.engine.node.tiers.admission import Admission
from streamq.engine.node.tiers.compaction import Compaction
from streamq.engine.node.tiers.copies import Inventory
from streamq.engine.node.tiers.data_dir import DataDir, data_directory
from streamq.engine.node.tiers.demand import Demand
from streamq.engine.node.tiers.hbm import Hbm
from streamq.engine.node.tiers.spill import Spill
from streamq.engine.node.tiers.transfers import Transfers
from streamq.protocol import messages as p
from streamq.protocol.cluster import Report
from streamq.sizes import MiB
from streamq.tiers import diskio
from streamq.tiers.ssd import Segments, spill_directory

if TYPE_CHECKING:
    from streamq.engine.node.connection import Connection
    from streamq.engine.node.session import LocalSession

_SEGMENT_BYTES_MAX = 64 * MiB
_IO_THREADS = 16


@contextlib.contextmanager
def directories(options: EngineOptions) -> Iterator[str | None]:
    """Claim the data directory, and give the path of a spill directory of this node's own."""
    with contextlib.ExitStack() as resources:
        if options.data_dir is not None:
            resources.enter_context(data_directory(os.fsdecode(options.data_dir)))
        spill_path = options.spill_dir and resources.enter_context(spill_directory(os.fsdecode(options.spill_dir)))
        # Leaving waits for the threads, so that none writes after the directories have been given up.
        loop = asyncio.get_running_loop()
        loop.set_default_executor(resources.enter_context(ThreadPoolExecutor(_IO_THREADS)))
        yield spill_path or None


class Node:
    def __init__(
        self, options: EngineOptions, tasks: TaskGroup, spill_path: str | None, inventory: Inventory, demand: Demand
    ) -> None:
        self.options = options
        self.tasks = tasks
        self.inventory = inventory
        self._demand = demand
        self.admission = Admission(demand, inventory, self._explain, options.full_timeout_s)
        self.hbm = Hbm(demand, inventory, self.admission, tasks, self.settle)
        self.transfers = Transfers(inventory, self.hbm, tasks, self.settle)
        self.spill: Spill = Spill(demand, inventory, self.admission, self.transfers, self.settle)
        self.compaction = Compaction(
            demand, inventory, self.admission, self.transfers, lambda: self.keeper, self.settle
        )
        # What is live in a half-empty segment must fit in the headroom, or a full engine could not empty it.
        segment_bytes = min(_SEGMENT_BYTES_MAX, inventory.budget_bytes // 8)
        if spill_path is not None:
            limit = diskio.free_bytes(spill_path) * 9 // 10 if options.spill_bytes is None else options.spill_bytes
            self.spill.spill = Segments(spill_path, min(segment_bytes, limit // 8), sync=False)
            self.spill.limit_bytes = limit
            inventory.disks.append(self.spill.spill)
        self.data = (
            None if options.data_dir is None else Segments(os.fsdecode(options.data_dir), segment_bytes, sync=True)
        )
        inventory.disks += filter(None, [self.data])
        self.keeper: DataDir | None = None
        self.bulk: BulkServer | None = None
        self.fetcher: Fetcher | None = None
        self.lender: Lender | None = None
        self.peers: dict[int, LocalSession] = {}
        self.peer_numbers = itertools.count(1)
        self.connections: set[Connection] = set()
        arena, id = inventory.arena, secrets.token_hex(8)
        self.welcome = p.Welcome(
            id, arena.span_bytes, arena.chunk_bytes, inventory.budget_bytes, options.may_restart, id
        )

    @property
    def busy(self) -> bool:
        """Whether something is under way that may make room."""
        return self.spill.busy or self.compaction.busy

    @property
    def room_bytes(self) -> int:
        """What it could take from another node, and still have a margin for its own writers."""
        if self.admission.waiting:
            return 0
        memory = self.admission.new_key_bytes_max - self.inventory.budget_bytes // 16 - self.inventory.used_bytes
        return max(memory + (self.spill.limit_bytes - self.spill.disk_bytes) * bool(self.spill.spill), 0)

    def session(self, send: Callable[[p.Message], None], hang_up: Callable[[], None]) -> LocalSession:
        """For a client on this host."""
        raise NotImplementedError

    def report_damage(self, units: Sequence[Unit]) -> None:
        """Some of these may have lost their only copy here."""

    def network_up(self, listener: socket.socket, network: p.Network, host: str) -> tuple[BulkServer, Fetcher]:
        """`host` is how the other nodes reach this one."""
        if (spec := self.options.fabric) is not None:
            self.lender = Lender.open(spec, host, self.options.node_timeout_s, self.inventory.arena, self.hbm)
            network.fabric = spec.kind, host
        self.bulk, self.fetcher = BulkServer(self, listener, network.key), Fetcher(self, network)
        self.welcome.network = network
        return self.bulk, self.fetcher

    def start(self) -> None:
        self.tasks.start_soon(self.spill.run)
        self.tasks.start_soon(self.compaction.run, self.tasks)
        if self.bulk is not None:
            self.tasks.start_soon(self.bulk.run)

    def hang_up(self) -> None:
        for connection in list(self.connections):
            connection.hang_up()

    def close(self) -> None:
        if self.fetcher is not None:
            self.fetcher.close()
        if self.lender is not None:
            self.lender.transport.close()
        os.close(self.inventory.arena.fd)

    def apply_effects(self) -> None:
        while pending := self._demand.effects:
            effects = pending.copy()
            pending.clear()
            for effect in effects:
                if isinstance(effect, Free):
                    self.inventory.drop(effect.unit)
                elif isinstance(effect, Log):
                    assert self.keeper is not None
                    self.keeper.log.append(effect.record)
                elif (peer := self.peers.get(effect.peer)) is None:
                    continue
                elif isinstance(effect, Deliver):
                    peer.outbox.deliver(effect.read)
                else:
                    peer.notify(effect.message)

    def settle(self) -> None:
        """Follow up on a round of changes: space that they freed goes to the next batches, then to waiting writers."""
        self.apply_effects()
        if self.inventory.disks:
            self.spill.poke()
        if self.admission.waiting:
            self.admission.pump()
            self.apply_effects()

    def tick(self) -> None:
        now = time.monotonic()
        self.inventory.arena.follow_host(now)
        self.inventory.heat.cool(now)
        self.hbm.tick(now)
        if self.fetcher is not None:
            self.fetcher.tick(now)
        self.admission.tick(now, self.busy)
        self.settle()

    def victims(self) -> list[Unit]:
        """Units that had best move to another node, since writes wait and spilling will not make room for them."""
        return [] if self.spill.has_room else self.spill.last_needed(self.admission.demand_bytes)

    def report(self) -> Report:
        spills = bool(self.inventory.disks) and (
            self.inventory.used_bytes > self.inventory.budget_bytes // 2 or self.spill.disk_bytes
        )
        return Report(self.room_bytes, self.inventory.budget_bytes * bool(spills or self.hbm.pools), self.node_stats())

    def _explain(self) -> str:
        reader = None if self.bulk is None else self.bulk.stalled()
        return "; ".join(filter(None, [self.spill.explain(), self.hbm.stalled(), reader]))

    def node_stats(self) -> dict[str, Any]:
        admission, inventory = self.admission, self.inventory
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
            "hbm": self.hbm.stats(),
            "spill": self.spill.stats(),
        }
        if self.bulk is not None and self.fetcher is not None:
            stats["bulk"] = {**self.bulk.stats(), "fetched_bytes": self.fetcher.fetched_bytes}
            stats |= {"pid": os.getpid(), "clients": len(self.connections)}
        if self.lender is not None:
            stats["fabric"] = self.lender.stats()
        return stats
