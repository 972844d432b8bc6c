"""Finishes units off the event loop: large ones, those with device columns, and those that go over TCP."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from streamq.client.connection.link import Link
from streamq.client.write.hbm_pool import HbmPool
from streamq.devices import Event, open_device
from streamq.net.bulk import BulkPool
from streamq.net.fabric import Spec
from streamq.paths import d2h
from streamq.paths.lanes import Lane, Lanes
from streamq.protocol import messages as p
from streamq.threads import thread_pool
from streamq.units.pack import Draft


class Packer:
    def __init__(self, lanes: Lanes, bulk: BulkPool, hbm_bytes: int, fabric: Spec | None) -> None:
        self._fabric = fabric
        self._bulk = bulk
        self._lanes = lanes
        self._hbm_bytes = hbm_bytes
        self._pool: HbmPool | None = None
        self._thread = thread_pool("pack")  # one, so that units keep their order

    def pack(
        self, link: Link, draft: Draft, memory: memoryview, grant: p.InArena, fences: Sequence[Event]
    ) -> Future[p.InPool | None]:
        """Write the unit in `memory`. When the future is done, its tensors have been read."""
        return self._thread.submit(self._pack, link, draft, memory, grant, fences)

    def run(self, work: Callable[[], None]) -> Future[None]:
        """For host work that would hold up the event loop."""
        return self._thread.submit(work)

    def give_back(self, spot: p.InPool) -> None:
        """For a unit that was never committed. Once it is, the engine says when its space is free."""
        if self._pool is not None and self._pool.name == spot.pool:
            self._pool.give_back(spot.offset, spot.nbytes)

    def close(self) -> None:
        self._thread.shutdown()
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def _pack(
        self, link: Link, draft: Draft, memory: memoryview, grant: p.InArena, fences: Sequence[Event]
    ) -> p.InPool | None:
        draft.write(memory)
        if draft.card is not None:
            device, nbytes = open_device(draft.card), draft.nbytes - draft.head_bytes
            with self._lanes.use(device) as lane:
                for fence in fences:
                    device.wait(fence)
                pool = self._pool_for(link, lane) if link.attached and draft.may_stay_on_card else None
                if pool is not None and (offset := pool.take(nbytes)) is not None:
                    try:
                        d2h.pack(lane, pool.block[offset : offset + nbytes], draft.tail())
                    except BaseException:
                        lane.drain()
                        pool.give_back(offset, nbytes)
                        raise
                    return p.InPool(pool.name, offset, nbytes)
                tail = p.InArena(grant.offset + draft.head_bytes, nbytes, grant.epoch)
                pages = link.arena.pages(tail) if link.attached else None
                d2h.pack(lane, block := lane.scratch(nbytes), draft.tail())
                d2h.download(self._lanes, lane, block, memory[draft.head_bytes :], pages)
        if not link.attached:
            assert link.welcome.network is not None
            self._bulk.push(link.welcome.network, grant.offset, [memory])
        return None

    def _pool_for(self, link: Link, lane: Lane) -> HbmPool | None:
        """The pool is on the card of the first device tensors that are put."""
        if self._pool is not None and not (self._pool.alive and self._pool.engine == link.welcome.engine):
            stale, self._pool = self._pool, None
            stale.close()
        if self._pool is None and self._hbm_bytes:
            self._pool = HbmPool(link.endpoint, self._lanes, lane, self._hbm_bytes, self._fabric)
        return self._pool if self._pool is not None and self._pool.device is lane.device else None
