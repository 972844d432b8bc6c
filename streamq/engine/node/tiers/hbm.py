"""The HBM tier. A unit's device columns, its tail, stay in a pool on its producer's card; its head is in the arena.

The engine never touches a card. It applies the placement policy, and asks each pool's owner to do the copying.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import anyio
from anyio.abc import TaskGroup

from streamq.deadlines import Uptime
from streamq.engine.node.tiers.admission import Admission
from streamq.engine.node.tiers.copies import NO_ID, Copy, Inventory, Tail
from streamq.engine.node.tiers.needs import Needs
from streamq.engine.pins import Pin, Pins
from streamq.errors import CapacityError, DeviceError, ProtocolError, StreamqError
from streamq.protocol import messages as p
from streamq.protocol.calls import Pending
from streamq.sizes import format_size
from streamq.tiers.placement import Placement

_PATIENCE_S = 30.0  # for room in DRAM
_SILENCE_S_MAX = 30.0  # of an owner that has been asked for a copy
_NOTABLE_SILENCE_S = 1.0
_TICK_S_MAX = 0.2  # a longer gap is this process's own pause, and no fault of an owner's
_REST_S = 0.02


class _Silent(DeviceError):
    """The owner of a pool does not answer, but may yet."""


class Pool:
    def __init__(self, offer: p.OfferPool, send: Callable[[p.Message], None], policy: Placement[Copy]) -> None:
        self.offer = offer
        self.send = send
        self.policy = policy
        self.copies: dict[Copy, None] = {}
        self.used_bytes = 0  # of tails, those that only a reader still needs included
        self.jobs = Pending()  # each is answered with why it failed, or None
        self.open = True
        self.draining = False
        self.silent_s = 0.0  # since it was asked for a copy, or last made one

    def answered(self, answer: p.CopiedOut) -> None:
        self.silent_s = 0.0
        self.jobs.resolve(answer.job, answer.failure)

    def explain(self) -> str:
        return (
            f"the producer with pid {self.offer.pid} has not answered for {self.silent_s:.0f} s when asked to copy "
            "samples out of its HBM: it may be frozen, or its card hung"
        )

    def check_answering(self) -> None:
        if self.silent_s > _SILENCE_S_MAX:
            raise _Silent(f"{self.explain()}. They are kept until it runs again or is killed")


class Hbm:
    def __init__(self, inventory: Inventory, admission: Admission, tasks: TaskGroup) -> None:
        self._inventory = inventory
        self._admission = admission
        self._tasks = tasks
        self.pools: dict[str, Pool] = {}
        self._demotions: dict[Copy, asyncio.Event] = {}
        self._readers = Pins(self._free)
        self._uptime = Uptime(_TICK_S_MAX)
        self.demoted_bytes = self.lost_units = 0
        inventory.on_tail_dropped = self._retire

    # Pools.

    def join(self, offer: p.OfferPool, send: Callable[[p.Message], None]) -> Pool:
        if offer.pool in self.pools:
            raise ProtocolError(f"there is a pool {offer.pool!r} already")
        policy = Placement(offer.nbytes, self._inventory.heat, attrgetter("whole_bytes"))
        self.pools[offer.pool] = Pool(offer, send, policy)
        return self.pools[offer.pool]

    async def evacuate(self, pool: Pool) -> None:
        """Its owner is about to exit: demote everything, and wait for the readers."""
        pool.open = False
        while pool.copies:
            await self.demote_patiently(list(pool.copies), lambda: True)  # it may have only just been thawed
        with anyio.move_on_after(_PATIENCE_S):
            while pool.used_bytes and pool.offer.pool in self.pools:
                await anyio.sleep(_REST_S / 4)

    def leave(self, pool: Pool) -> None:
        """What is still on the card is lost, unless it is on disk too."""
        del self.pools[pool.offer.pool]
        for job in list(pool.jobs.waiting):
            pool.jobs.resolve(job, "its owner has gone")
        for copy in list(pool.copies):
            self._retire(copy)
            self.lost_units += self._inventory.report_if_lost(copy)
        pool.copies.clear()  # or an evacuation that is under way would go round for ever

    def admit(self, copy: Copy, spot: p.InPool) -> None:
        pool = self.pools.get(spot.pool)
        if pool is None or not pool.open:
            raise DeviceError("the HBM pool that this put was written to is closed")
        if copy.nbytes + spot.nbytes > self._inventory.budget_bytes:
            raise ProtocolError("a unit in HBM must fit in the memory budget")
        copy.tail = Tail(spot.pool, spot.offset, spot.nbytes, copy.offset, copy.nbytes)
        pool.copies[copy] = None
        pool.used_bytes += spot.nbytes
        if pool.used_bytes > pool.policy.high_bytes and not pool.draining:
            pool.draining = True
            self._tasks.start_soon(self._drain, pool)

    def tick(self, now: float) -> None:
        elapsed_s = self._uptime.lap(now)
        for pool in self.pools.values():
            if pool.jobs.waiting:
                pool.silent_s += elapsed_s

    def stalled(self) -> str | None:
        """The owner that has kept the engine waiting the longest, if that is long."""
        pool = max(self.pools.values(), key=lambda pool: pool.silent_s, default=None)
        return pool.explain() if pool is not None and pool.silent_s >= _NOTABLE_SILENCE_S else None

    # Readers.

    def can_serve(self, copies: Iterable[Copy], vendor: str | None) -> bool:
        return not self.pools or all(c.tail is None or self.pools[c.tail.pool].offer.vendor == vendor for c in copies)

    def pin_tails(self, copies: Iterable[Copy]) -> Pin[Tail]:
        """A pinned tail stays in its pool, with its head, even if its copy is demoted."""
        return self._readers.take(copy.tail for copy in copies if copy.tail is not None)

    # Demotion.

    async def demote(self, copies: Iterable[Copy]) -> None:
        """Afterwards none of them has a tail. Raises `CapacityError` if DRAM stays full, or else `DeviceError`."""
        for copy in copies:
            while copy in self._demotions:
                await self._demotions[copy].wait()
            if copy.tail is None:
                continue
            self._demotions[copy] = asyncio.Event()
            try:
                if (whole := await self._copy_out(copy)) is not None:
                    self._replace(copy, whole)
            finally:
                self._demotions.pop(copy).set()

    async def demote_patiently(self, copies: Sequence[Copy], wanted: Callable[[], bool]) -> None:
        """`demote`, but a silent owner is waited for, for as long as the units are `wanted`."""
        while True:
            try:
                return await self.demote(copies)
            except _Silent:
                if not wanted():
                    raise
                await anyio.sleep(_TICK_S_MAX)

    @contextlib.asynccontextmanager
    async def whole(self, copy: Copy) -> AsyncIterator[Copy]:
        """The unit with no tail: a passing copy in the arena, or itself."""
        whole = await self._copy_out(copy)
        try:
            yield whole or copy
        finally:
            if whole is not None:
                self._inventory.drop(whole)

    def stats(self) -> dict[str, Any]:
        pools = self.pools.values()
        return {
            "pools": len(pools),
            "budget_bytes": sum(pool.offer.nbytes for pool in pools),
            "used_bytes": sum(pool.used_bytes for pool in pools),
            "units": sum(len(pool.copies) for pool in pools),
            "demoted_bytes": self.demoted_bytes,
            "lost_units": self.lost_units,
            "stalled": self.stalled(),
        }

    async def _drain(self, pool: Pool) -> None:
        """From the high watermark down to the low one, while DRAM has room. Failing that, new puts bypass the pool."""
        inventory, policy = self._inventory, pool.policy
        with contextlib.suppress(StreamqError):
            while pool.used_bytes > policy.high_bytes and pool.copies:
                started = time.monotonic()
                upcoming = Needs(inventory, ()).upcoming(pool.offer.nbytes, open_only=False)
                victims = policy.victims(pool.copies, upcoming, spare_window=True)
                rest_s = _REST_S + 10 * (time.monotonic() - started)
                # Units that arrive meanwhile are not ranked, and must not push out those that are needed sooner.
                excess = pool.used_bytes - policy.low_bytes
                for copy in victims:
                    full = inventory.used_bytes + copy.whole_bytes > self._admission.new_key_bytes_max
                    if full or excess <= 0 or pool.used_bytes <= policy.low_bytes:
                        break
                    excess -= 0 if copy.tail is None else copy.tail.nbytes
                    await self.demote([copy])
                await anyio.sleep(rest_s)
        pool.draining = False

    async def _copy_out(self, copy: Copy) -> Copy | None:
        """None if the unit has lost its tail meanwhile, one way or another."""
        if (tail := copy.tail) is None:
            return None
        self.pools[tail.pool].check_answering()
        inventory, nbytes = self._inventory, copy.whole_bytes
        try:
            with anyio.fail_after(_PATIENCE_S):
                whole = Copy(NO_ID, copy.rows, nbytes, await self._admission.acquire(nbytes))
        except TimeoutError:
            why = self._admission.explain()
            raise CapacityError(f"{format_size(nbytes)} cannot leave HBM for want of room: {why}") from None
        failure, pool = None, self.pools.get(tail.pool)
        if copy.tail is tail and pool is not None:
            failure = await self._ask_owner(pool, tail, whole)
            if failure is None:
                return whole
        inventory.drop(whole)
        if copy.tail is tail:
            raise DeviceError(f"a producer could not copy a unit out of HBM: {failure}")
        return None

    async def _ask_owner(self, pool: Pool, tail: Tail, whole: Copy) -> str | None:
        """Returns why it failed. If this raises, `copy` is dropped, but only once the owner cannot write to it."""
        inventory, at = self._inventory, whole.offset + tail.head_bytes
        inventory.arena.memory[whole.offset : at] = inventory.arena.memory[tail.head : tail.head + tail.head_bytes]
        done: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        pool.send(p.CopyOut(pool.jobs.expect(done), tail.offset, inventory.in_arena(at, tail.nbytes)))
        pin = self._readers.take([tail])

        def clean_up(_: object) -> None:
            pin.release()
            inventory.drop(whole)

        try:
            while not done.done():
                pool.check_answering()
                await asyncio.wait([done], timeout=_TICK_S_MAX)
        except _Silent:
            done.add_done_callback(clean_up)
            raise
        pin.release()
        return done.result()

    def _replace(self, copy: Copy, whole: Copy) -> None:
        if copy.tail is None:
            self._inventory.drop(whole)
        else:
            self.demoted_bytes += copy.tail.nbytes
            self._retire(copy, whole)

    def _retire(self, copy: Copy, whole: Copy | None = None) -> None:
        """Take a copy's head and tail from it. They are freed when their readers are done."""
        tail = copy.tail
        assert tail is not None
        self._inventory.take_tail(copy, whole)
        if pool := self.pools.get(tail.pool):
            del pool.copies[copy]
        tail.retired = True
        self._free(tail)

    def _free(self, tail: Tail) -> None:
        if tail.retired and tail not in self._readers:
            self._inventory.free(tail.head, tail.head_bytes)
            if pool := self.pools.get(tail.pool):
                pool.used_bytes -= tail.nbytes
                pool.send(p.Vacated(tail.offset, tail.nbytes))
