"""The catalog's side of a cluster: its listeners, and the stores and remote clients that come through them."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import socket
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from streamq.address import format_tcp, is_wildcard, split_tcp
from streamq.engine.cluster.drain import Drains
from streamq.engine.cluster.listener import AcceptedTunnel, TunnelListener
from streamq.engine.cluster.local_catalog import LocalCatalog
from streamq.engine.cluster.replication import Replication
from streamq.engine.cluster.roster import Roster
from streamq.engine.cluster.stores import OpenSession, StoreLink, Stores
from streamq.engine.node.conversation import Conversation, Handler
from streamq.engine.node.node import Node
from streamq.net.access import bulk_key
from streamq.net.listener import listen_tcp
from streamq.protocol import cluster as m
from streamq.protocol import messages as p

_GAP_S_MAX = 1.0  # a running engine reads its clock twenty times a second
_RELIEF_PAUSE_S = 0.2  # after a try that moved nothing


@contextlib.contextmanager
def open_hub(
    node: Node,
    upstream: LocalCatalog,
    roster: Roster,
    replication: Replication,
    drains: Drains,
    open_session: OpenSession,
) -> Iterator[Hub]:
    options = node.options
    assert options.key is not None
    host = split_tcp(options.address)[0]
    with (
        contextlib.closing(TunnelListener(options.address, options.key, options.node_timeout_s, node.turn)) as tunnels,
        listen_tcp(host, options.bulk_port) as listener,
    ):
        address = format_tcp(socket.gethostname() if is_wildcard(host) else host, tunnels.port)
        name = hashlib.sha256(f"{os.geteuid()} {socket.gethostname()} {address}".encode()).hexdigest()[:24]
        bound, port = listener.getsockname()[:2]
        network = p.Network(
            address,
            options.local or f"ipc://@streamq-node-{name}",
            options.name or f"{socket.gethostname()}:{tunnels.port}",
            {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound),
            port,
            bulk_key(options.key),
            options.node_timeout_s,
            encrypt=options.encrypt,
        )
        bulk, own = node.network_up(listener, network, split_tcp(address)[0]), roster.members[m.CATALOG_NODE]
        own.name, own.bulk = network.node, m.BulkAddress("", port, bulk.grant_key)
        yield Hub(tunnels, Stores(node, upstream, roster, replication, drains, open_session, network, bound))


class Hub:
    def __init__(self, tunnels: TunnelListener, stores: Stores) -> None:
        self.network = stores.network
        self._tunnels = tunnels
        self._node = node = stores.node
        self._stores = stores
        self._replication = stores.replication
        self._relieving = False
        self._relieve_at = 0.0
        node.tiers.also_busy.append(lambda: self._relieving)
        node.turn.steps += [self._relieve_if_full, stores.flush]

    def start(self, identity: str | None) -> None:
        """`identity` is what the stores' data directories must be marked with."""
        self._stores.identity = identity
        self._stores.roster.uptime.now()  # start-up was no pause
        self._stores.roster.uptime.gap_s_max = _GAP_S_MAX
        self._tunnels.open(partial(_Arrival, self._stores))
        self._node.tasks.start_soon(self._replication.run)

    def stop(self) -> None:
        self._tunnels.see_off(self._stores.reset())

    def tick(self, now: float) -> None:
        self._tunnels.tick()
        self._stores.tick(now)

    def stats(self) -> dict[str, Any]:
        return {
            **self._stores.roster.stats(),
            "units_short_of_replicas": self._replication.short_of_replicas,
            "overflowed_bytes": self._replication.overflowed_bytes,
        }

    def _relieve_if_full(self) -> None:
        """The catalog's own node overflows to the stores, as they do to each other."""
        due = self._node.tiers.admission.waiting and self._stores.links and not self._relieving
        if due and time.monotonic() >= self._relieve_at and (victims := self._node.tiers.victims()):
            self._relieving = True
            self._node.tasks.start_soon(self._relieve, victims)

    async def _relieve(self, victims: list[int]) -> None:
        if not await self._replication.relieve(m.CATALOG_NODE, victims):
            self._relieve_at = time.monotonic() + _RELIEF_PAUSE_S
        self._relieving = False
        self._node.turn.changed()


class _Arrival:
    """A tunnel, until its greeting says whether it is a client or a store."""

    def __init__(self, stores: Stores, tunnel: AcceptedTunnel) -> None:
        self._stores = stores
        self._tunnel = tunnel
        self._heard = b""

    def receive(self, data: bytes) -> None:
        self._heard += data
        if len(self._heard) >= p.GREETING.size:
            self._tunnel.write(p.greeting())
            is_store = self._heard[:4] == m.GREETING[:4]
            receiver = (StoreLink if is_store else _RemoteClient)(self._stores, self._tunnel)
            self._tunnel.receiver = receiver
            receiver.receive(p.MAGIC + self._heard[4:] if is_store else self._heard)

    def close(self) -> None:
        pass


class _RemoteClient(Conversation[p.Request]):
    """A client with no store beside it. It pushes its units into space that the catalog's node grants."""

    def __init__(self, stores: Stores, tunnel: AcceptedTunnel) -> None:
        super().__init__(p.request_deframer(), tunnel.send)
        assert stores.node.bulk is not None
        self._writers = stores.node.bulk.writers
        self._stores = stores
        self._tunnel = tunnel
        self._secret = secrets.token_bytes(16)

    def greet(self, greeting: bytes) -> Handler[p.Request]:
        p.check_greeting(greeting, "client")
        session = self._stores.open_session(self.send, self._tunnel.hang_up, None)
        self._writers[self._secret] = session.peer
        neighbour = self._stores.at_ip.get(self._tunnel.ip)
        network = replace(self._stores.network, writer=self._secret, catalog_host="", neighbour=neighbour)
        self.send(replace(self._stores.node.welcome, network=network))
        return session

    def close(self) -> None:
        self._writers.pop(self._secret, None)
        super().close()
