"""One connection from a store to the catalog. What is sent after it has ended goes nowhere."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import anyio

from streamq.config.options import EngineOptions
from streamq.engine.store.combiner import Combiner
from streamq.engine.turn import Turn
from streamq.errors import EngineUnavailable, StreamqError
from streamq.net.tunnel import Tunnel, connect
from streamq.protocol import cluster as m
from streamq.protocol import messages as p
from streamq.protocol.calls import Calls

_DIAL_PATIENCE_S = 2.0
_WATCHES_PER_TIMEOUT = 4


async def dial(options: EngineOptions) -> Tunnel:
    """Raises `EngineUnavailable` unless the catalog's loop is running, and within reach."""
    assert options.join is not None and options.key is not None
    dialling = partial(connect, options.join, options.key, options.node_timeout_s, _DIAL_PATIENCE_S)
    return Tunnel(await anyio.to_thread.run_sync(dialling))


class Uplink:
    def __init__(self, options: EngineOptions, tunnel: Tunnel) -> None:
        self.calls = Calls(self.send)
        self.is_open = True
        self._options = options
        self._tunnel = tunnel
        self._deframer = m.from_catalog()
        self.combiner = Combiner(self._write, m.GREETING)
        self._early: list[m.FromCatalog] = []
        self._silent_watches = 0

    @property
    def is_silent(self) -> bool:
        """For `node_timeout`, though it was asked. The catalog may be paused, so the connection is kept."""
        return self._silent_watches > _WATCHES_PER_TIMEOUT

    def send(self, message: p.Message) -> None:
        if self.is_open:
            self.combiner.send(message)

    async def join(self, join: m.Join) -> m.Joined | m.Reset:
        self.send(join)
        self.combiner.flush()
        greeted = False

        def hear(data: bytes) -> bool:
            nonlocal greeted
            if not greeted:
                p.check_greeting(data[: p.GREETING.size], f"catalog at {self._options.join}")
                greeted, data = True, data[p.GREETING.size :]
            self._early += self._deframer.feed(data)
            return not self._early

        with anyio.move_on_after(self._options.node_timeout_s):
            await self._tunnel.listen(hear)
        first = self._early.pop(0) if self._early else None
        if isinstance(first, m.Joined | m.Reset):
            return first
        if isinstance(first, p.Failure):
            raise first.error()
        raise EngineUnavailable(f"the catalog at {self._options.join} did not answer this store")

    async def read(self, handle: Callable[[m.FromCatalog], None], turn: Turn) -> None:
        """Until the connection ends."""

        def hear(data: bytes) -> bool:
            messages, self._early, self._silent_watches = [*self._early, *self._deframer.feed(data)], [], 0
            with turn:
                for message in messages:
                    handle(message)
            return True

        hear(b"")
        await self._tunnel.listen(hear)

    async def watch(self) -> None:
        """Return if this connection is stuck: it stays silent while the catalog answers a new one."""
        answers_others = False
        while True:
            await anyio.sleep(self._options.node_timeout_s / _WATCHES_PER_TIMEOUT)
            self._silent_watches += 1
            if self._silent_watches == 1:
                answers_others = False
            elif self._silent_watches == 2:  # it leaves with the next report
                self.combiner.send(m.Probe(0), self._options.node_timeout_s / _WATCHES_PER_TIMEOUT)
            elif self._silent_watches % (2 * _WATCHES_PER_TIMEOUT) == 0 and answers_others:
                return
            elif self._silent_watches % _WATCHES_PER_TIMEOUT == 0:
                try:
                    (await dial(self._options)).close()
                except StreamqError:
                    continue
                answers_others, self._silent_watches = True, min(self._silent_watches, _WATCHES_PER_TIMEOUT)

    def close(self) -> None:
        if self.is_open:
            self.combiner.flush()
            self.is_open = False
            self._tunnel.close()
            self.calls.close(EngineUnavailable("the catalog is out of reach"))

    def _write(self, data: bytearray) -> None:
        if self.is_open:
            self._tunnel.send(data)
