"""Connections on which other nodes send this client its small gets, unasked.

The catalog hands such a get's plan to the one node that has its rows, which sends the plan and the bytes together. That
saves the way back through this client's store, the trip to the holder, and the release. It is only a short cut: if
anything goes wrong, the get fails with `Replan`, and is asked again in the usual way.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable, Iterable

from streamq.errors import Replan, StreamqError
from streamq.net import frames as f
from streamq.net.bulk import Address, BulkConnection, BulkPool, address_of, warn_of_damage
from streamq.net.records import DONTWAIT, Garbled
from streamq.protocol import messages as p
from streamq.protocol.calls import Pending
from streamq.protocol.polling import Poller

_NODES_MAX = 32
_TICK_S = 0.5  # a get is given up at the second tick


class Inbox:
    def __init__(self, pending: Pending, poller: Poller, send: Callable[[p.Message], None]) -> None:
        self._poller = poller
        self._pending = pending
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._secret = secrets.token_bytes(16)
        self._connections: dict[Address, BulkConnection] = {}
        self._nodes: dict[Address, int] = {}  # of those that are ready
        self._get: p.Get | None = None  # the last that may be answered here. One at a time bounds a node's backlog
        self._overdue: p.Get | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._paths: list[tuple[str, int]] = []

    def open(self, bulk: BulkPool, network: p.Network, holder: p.Holder) -> None:
        """Take an idle connection to a node that has served a small get. Plans have keys, so it must be encrypted."""
        if (address := address_of(network, holder)) in self._nodes:
            self._nodes[address] = holder.node  # which changes when it joins again
        wanted = network.encrypt and address not in self._connections and len(self._connections) < _NODES_MAX
        if wanted and (connection := bulk.send_at_once(address, f.Listen(self._secret))):
            self._connections[address] = connection
            self._loop.add_reader(connection.socket, self._read, connection, holder)

    def offer(self, get: p.Get) -> None:
        """Let it be answered here. It must be sent with no await between."""
        if self._nodes and not self._is_waiting:
            get.inbox, self._get = p.Inbox(self._secret, list(self._nodes.values())), get
            self._timer = self._timer or self._loop.call_later(_TICK_S, self._tick)

    def count(self, paths: Iterable[tuple[str, int]]) -> None:
        """For the engine's stats, which hear of these gets at the next tick."""
        self._paths += paths
        self._timer = self._timer or self._loop.call_later(_TICK_S, self._tick)

    def close(self) -> None:
        """It can be opened again."""
        for connection in list(self._connections.values()):
            self._drop(connection)
        self._report()

    @property
    def _is_waiting(self) -> bool:
        return self._get is not None and self._get.inbox is not None and self._get.id in self._pending.waiting

    def _read(self, connection: BulkConnection, holder: p.Holder) -> None:
        self._poller.heard()
        try:
            while answer := connection.poll((f.Delivery, f.Ready), DONTWAIT):
                if isinstance(answer, f.Ready):
                    self._nodes[connection.address] = holder.node
                elif isinstance(answer, f.Delivery):
                    self._pending.resolve(answer.plan.id, answer, None if answer.opened else Replan("it was declined"))
                    if not connection.records.has_spare:
                        return
        except (OSError, StreamqError) as error:
            if isinstance(error, Garbled):
                warn_of_damage(holder, error)
            self._drop(connection)

    def _drop(self, connection: BulkConnection) -> None:
        del self._connections[connection.address]
        self._loop.remove_reader(connection.socket)
        f.hang_up(connection.socket)
        if self._nodes.pop(connection.address, None) is not None and self._get is not None and self._is_waiting:
            self._pending.resolve(self._get.id, None, Replan("its node may be out of reach"))

    def _tick(self) -> None:
        if self._is_waiting and self._get is self._overdue:
            self.close()
        self._report()
        self._overdue = self._get
        self._timer = self._loop.call_later(_TICK_S, self._tick) if self._is_waiting else None

    def _report(self) -> None:
        if self._paths:
            self._send(p.Release(0, tuple(self._paths)))
            self._paths.clear()
