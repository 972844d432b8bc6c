"""The catalog's side of a cluster: its listeners, and the stores and remote clients that come through them."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import socket
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from streamq.address import format_tcp, is_wildcard, split_tcp
from streamq.engine.catalog.samples.sample import HERE, Unit
from streamq.engine.cluster.grants import Reach
from streamq.engine.cluster.listener import TunnelListener
from streamq.engine.cluster.peers import Arrival, NodeLink
from streamq.engine.cluster.replication import Replication
from streamq.engine.cluster.roster import Roster
from streamq.net.access import bulk_key
from streamq.net.listener import listen_tcp
from streamq.protocol import cluster as m
from streamq.protocol import messages as p

if TYPE_CHECKING:
    from streamq.engine.engine import Engine

_GRACE_PER_TIMEOUT = 3
_TICK_S_MAX = 0.2  # a longer gap is this process's own pause, and no fault of a store's


@contextlib.contextmanager
def open_hub(engine: Engine) -> Iterator[Hub]:
    options = engine.options
    assert options.key is not None
    with (
        contextlib.closing(TunnelListener(options.address, options.key, options.node_timeout_s)) as gate,
        listen_tcp(split_tcp(options.address)[0], options.bulk_port) as listener,
    ):
        yield Hub(engine, gate, listener, options.key)


class Hub:
    def __init__(self, engine: Engine, gate: TunnelListener, listener: socket.socket, key: bytes) -> None:
        options, (host, _) = engine.options, split_tcp(engine.options.address)
        address = format_tcp(socket.gethostname() if is_wildcard(host) else host, gate.port)
        name = hashlib.sha256(f"{os.geteuid()} {socket.gethostname()} {address}".encode()).hexdigest()[:24]
        self.bound: str = listener.getsockname()[0]
        self.network = p.Network(
            address,
            options.local or f"ipc://@streamq-node-{name}",
            options.name or f"{socket.gethostname()}:{gate.port}",
            {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.bound, self.bound),
            listener.getsockname()[1],
            bulk_key(key),
            options.node_timeout_s,
        )
        self._engine = engine
        self._gate = gate
        self._bulk, fetcher = engine.network_up(listener, self.network, split_tcp(address)[0])
        here = m.Join(self.network.node, "", self._bulk.port, self._bulk.grant_key, engine.report(), None, None)
        self.roster = Roster(engine.catalog, engine.inventory, here, _GRACE_PER_TIMEOUT * options.node_timeout_s)
        self.replication = Replication(engine, self.roster, fetcher)
        self.links: set[NodeLink] = set()
        self.store_at: dict[str, str] = {}  # by IP address: the name of the last one that joined from there
        self._ticked_at = 0.0
        self._relieving = False
        self._relieve_at = 0.0

    @property
    def busy(self) -> bool:
        return self._relieving

    def start(self) -> None:
        self._gate.open(partial(Arrival, self._engine, self), self._engine.settle)
        self._engine.tasks.start_soon(self.replication.run)

    def reach(self, node: int | None) -> Reach:
        return Reach(self.roster, node)

    def admit(self, unit: Unit, node: int, id: int) -> None:
        self.roster.add_home(unit, self.roster.nodes[node], id)

    def settle(self) -> None:
        engine = self._engine
        self.roster.flush()
        due = engine.admission.waiting and self.roster.nodes and not self._relieving
        if due and engine.catalog.clock.now >= self._relieve_at and (victims := engine.victims()):
            self._relieving = True
            engine.tasks.start_soon(self._relieve, victims)

    def tick(self, now: float) -> None:
        self._gate.tick()
        elapsed, self._ticked_at = min(now - self._ticked_at, _TICK_S_MAX), now
        for link in list(self.links):
            link.tick(elapsed)
        self.roster.tick(now)

    def nodes(self, own: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Each node's stats, given those of the catalog's."""
        return {self.network.node: own} | {node.join.name: node.report.stats for node in self.roster.nodes.values()}

    def stats(self) -> dict[str, Any]:
        return {
            **self.roster.stats(),
            "units_short_of_replicas": self.replication.short_of_replicas,
            "overflowed_bytes": self.replication.overflowed_bytes,
        }

    @contextlib.contextmanager
    def remote_writer(self, peer: int, ip: str) -> Iterator[p.Welcome]:
        """The welcome of a client with no store beside it, which may push into the space that it is granted."""
        self._bulk.writers[secret := secrets.token_bytes(16)] = peer
        try:
            network = msgspec.structs.replace(
                self.network, writer=secret, catalog_host="", neighbour=self.store_at.get(ip)
            )
            yield msgspec.structs.replace(self._engine.welcome, network=network)
        finally:
            del self._bulk.writers[secret]

    async def _relieve(self, victims: list[Unit]) -> None:
        if not await self.replication.relieve(HERE, victims):
            self._relieve_at = self._engine.catalog.clock.now + _TICK_S_MAX
        self._relieving = False
        self._engine.settle()
