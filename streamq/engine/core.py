"""Joins the catalog, the store and admission, and carries out the effects that they ask for."""

from __future__ import annotations

import os
import secrets
import time
from typing import Any, Protocol

from streamq.engine.admission import Admission
from streamq.engine.catalog import Catalog
from streamq.engine.effects import Deliver, Free
from streamq.engine.options import EngineOptions
from streamq.engine.planning import Read
from streamq.engine.store import Store
from streamq.protocol import Message, Welcome
from streamq.tiers.dram import Arena


class Peer(Protocol):
    def send(self, message: Message) -> None: ...

    def deliver(self, read: Read) -> None: ...


class Engine:
    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        self.catalog = Catalog()
        self.store = Store(Arena(options.memory_bytes))
        self.admission = Admission(self.catalog, self.store)
        self.peers: dict[int, Peer] = {}
        self.welcome = Welcome(secrets.token_hex(8), self.store.arena.span_bytes, self.store.budget_bytes)
        self._started = time.monotonic()

    def apply_effects(self) -> None:
        for effect in self.catalog.drain():
            if isinstance(effect, Free):
                self.store.drop(effect.unit)
            elif (peer := self.peers.get(effect.peer)) is None:
                continue
            elif isinstance(effect, Deliver):
                peer.deliver(effect.read)
            else:
                peer.send(effect.message)

    def settle(self) -> None:
        """Follow up on a round of requests: space that they freed goes to waiting writers."""
        self.apply_effects()
        if self.admission.waiting:
            self.admission.pump()
            self.apply_effects()

    def tick(self) -> None:
        now = time.monotonic()
        self.catalog.tick(now)
        self.admission.tick(now)
        self.settle()

    def stats(self) -> dict[str, Any]:
        now, admission = time.monotonic(), self.admission
        return {
            "engine": {
                "address": self.options.address,
                "pid": os.getpid(),
                "uptime_s": now - self._started,
                "connections": len(self.peers),
            },
            "memory": {
                **self.store.stats(),
                "used_bytes": self.store.used_bytes - admission.slab_bytes,
                "slab_bytes": admission.slab_bytes,
                "waiting_writes": sum(len(request.keys) for request in admission.waiting.values()),
            },
            "streams": {name: stream.stats(now) for name, stream in self.catalog.streams.items()},
        }
