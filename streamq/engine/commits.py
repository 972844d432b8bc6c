"""One client's commits, from a node's memory into the catalog.

A unit gets the copies that its stream promises first: a second replica, then a place in a data directory. Only then
is it applied. So a failed copy changes nothing, and the journal never names bytes that are not on disk. Nor is a unit
applied while it is on a node that is draining.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial

import anyio

from streamq.engine.catalog.inputs import Write
from streamq.engine.cluster.replication import unit_groups
from streamq.engine.services import Services
from streamq.errors import EngineUnavailable, PathError, StorageError, Timeout, name_some
from streamq.protocol import messages as p
from streamq.protocol.calls import failure_of
from streamq.units.format import parse_layout

_PAUSE_S = 5.0  # a client that runs, and waits for an answer, is heard from far more often
_RETRY_S = 0.2
_ROOM_PATIENCE_S = (0.25, 5.0)  # on each other node: at first, and once they have all been found full


class Commits:
    def __init__(self, services: Services, peer: int, send: Callable[[p.Message], None]) -> None:
        self._services = services
        self._draining = services.drains.nodes
        self._peer = peer
        self._send = send
        self._copying: dict[int, Timeout | None] = {}  # by request: why it waits, if that is for room
        self._impatient: set[int] = set()  # withdrawn before they were found to wait for room
        self._bringing: dict[bytes, anyio.Event] = {}  # by digest: set when the commit with that blob is over
        self._heard_at = self._woke_at = -math.inf

    def submit(self, write: Write) -> None:
        stream = self._services.catalog.streams.get(write.commit.stream)
        leaving = self._draining and not self._draining.isdisjoint(write.unit.nodes)
        if stream is not None and (stream.durable or stream.is_replicated or leaving):
            self._copying[write.id] = None
            earlier = {self._bringing[b.digest] for b in write.commit.blobs if b.digest in self._bringing}
            done = anyio.Event()
            self._bringing.update((blob.digest, done) for blob in write.commit.blobs if blob.nbytes)
            self._services.node.tasks.start_soon(self._in_turn, write, earlier, done)
        else:
            self._services.dispatcher.submit(write, self._peer)

    def withdraw(self, id: int) -> None:
        """Its writer has run out of time. That ends only a wait for room: a copy that is moving will soon be done."""
        if (timeout := self._copying.get(id)) is not None:
            del self._copying[id]
            self._send(p.Failure.of(id, timeout))
        elif id in self._copying:
            self._impatient.add(id)

    def heard_from_client(self) -> None:
        now = time.monotonic()
        if now - self._heard_at > _PAUSE_S:
            self._woke_at = now
        self._heard_at = now

    def close(self) -> None:
        """None of them is applied, since their writer may be told so."""
        self._copying.clear()

    async def _in_turn(self, write: Write, earlier: set[anyio.Event], done: anyio.Event) -> None:
        """A commit waits for this client's earlier ones that bring its blobs."""
        try:
            for event in earlier:
                await event.wait()
            await self._copy_and_apply(write)
        finally:
            done.set()
            for blob in write.commit.blobs:
                if self._bringing.get(blob.digest) is done:
                    del self._bringing[blob.digest]

    async def _copy_and_apply(self, write: Write) -> None:
        roster, id = self._services.roster, write.id
        try:
            while id in self._copying and not await self._try_to_copy(write):
                pass
            if any(map(roster.is_lost, write.units)):
                raise EngineUnavailable("the put was not applied: its node or its HBM pool was lost")
        except Exception as error:  # noqa: BLE001 - it is this request's failure, and must not stop the engine
            if self._copying.pop(id, False) is not False:
                self._send(failure_of(id, error))
        self._impatient.discard(id)
        if self._copying.pop(id, False) is False:
            roster.free(*write.units)
            return
        try:
            self._services.dispatcher.submit(write, self._peer)
        except Exception as error:  # noqa: BLE001 - such as a malformed commit: no connection guards this task
            self._send(failure_of(id, error))

    async def _try_to_copy(self, write: Write) -> bool:
        request = write.commit
        try:
            await self._copy(write, _ROOM_PATIENCE_S[bool(self._copying[request.id])])
            return True
        except (PathError, StorageError):
            if not (self._was_paused() and self._services.roster.stalled_owners()):
                raise
            await anyio.sleep(_RETRY_S)
        except Timeout as error:
            what = f"{name_some(request.keys)} of stream {request.stream!r}"
            timeout = Timeout(f"{what} was not put in time: {error}", request.keys)
            if request.id in self._impatient:
                raise timeout from None
            if request.id in self._copying:
                self._copying[request.id] = timeout
            self._services.node.tiers.admission.warn(self._peer, partial(str, error))
        return False

    async def _copy(self, write: Write, patience_s: float) -> None:
        """After a `Timeout`, another call goes on where this one stopped."""
        services, request = self._services, write.commit
        stream = services.catalog.stream(request.stream, request.stream_id)
        for index, (blob, unit) in enumerate(zip(request.blobs, write.blobs, strict=True)):
            if unit is not None and stream.table.blobs.find(blob.digest, unit, stream.table.journalled):
                services.roster.free(unit)
                write.blobs[index] = None
        units = write.units if parse_layout(request.layout).columns else []
        await services.drains.forward(units, patience_s)
        for lone in unit_groups(unit for unit in units if stream.is_replicated and len(unit.nodes) == 1):
            await services.replication.replicate(lone, patience_s)
        if (stream := services.catalog.stream(request.stream, request.stream_id)).durable:
            try:
                await services.durable.prepare_write(stream.name, stream.id, units, patience_s)
            except StorageError as error:
                raise StorageError(f"{error}; the put was not applied") from error
        await services.drains.forward(units, patience_s)  # a drain may have begun meanwhile

    def _was_paused(self) -> bool:
        """Now or just now, as by a thread that holds its GIL. Its HBM is then silent with it, though it is not dead."""
        now = time.monotonic()
        return now - self._heard_at > _PAUSE_S or now - self._woke_at < _PAUSE_S
