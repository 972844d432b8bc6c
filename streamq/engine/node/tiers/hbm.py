"""The HBM tier. A unit's device columns, its tail, stay in a pool on its producer's card; its head is in the arena.

The engine never touches a card. It applies the placement policy, and asks each pool's owner to do the copying.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

import anyio
from anyio.abc import TaskGroup

from streamq.engine.catalog.samples.sample import Tail, Unit
from streamq.engine.node.tiers.admission import Admission
from streamq.engine.node.tiers.copies import Inventory
from streamq.engine.node.tiers.demand import Demand
from streamq.errors import CapacityError, DeviceError, ProtocolError, StreamqError
from streamq.protocol import messages as p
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
    def __init__(self, offer: p.OfferPool, send: Callable[[p.Message], None], policy: Placement[Unit]) -> None:
        self.offer = offer
        self.send = send
        self.policy = policy
        self.units: dict[Unit, None] = {}
        self.used_bytes = 0  # of tails, those that only a reader still needs included
        self.jobs: dict[int, asyncio.Future[str | None]] = {}
        self.open = True
        self.draining = False
        self.silent_s = 0.0  # since it was asked for a copy, or last made one

    def answered(self, answer: p.CopiedOut) -> None:
        self.silent_s = 0.0
        if (job := self.jobs.pop(answer.job, None)) is not None:
            job.set_result(answer.failure)

    def explain(self) -> str:
        return (
            f"the producer with pid {self.offer.pid} has not answered for {self.silent_s:.0f} s when asked to copy "
            "samples out of its HBM: it may be frozen, or its card hung"
        )

    def check_answering(self) -> None:
        if self.silent_s > _SILENCE_S_MAX:
            raise _Silent(f"{self.explain()}. They are kept until it runs again or is killed")


def whole_bytes(unit: Unit) -> int:
    return unit.nbytes + (0 if unit.tail is None else unit.tail.nbytes)


class Hbm:
    def __init__(
        self, demand: Demand, inventory: Inventory, admission: Admission, tasks: TaskGroup, settle: Callable[[], None]
    ) -> None:
        self._demand = demand
        self._inventory = inventory
        self._admission = admission
        self._tasks = tasks
        self._settle = settle
        self.pools: dict[str, Pool] = {}
        self._demotions: dict[Unit, asyncio.Event] = {}
        self._jobs = itertools.count(1)
        self._ticked_at = 0.0
        self.demoted_bytes = self.lost_units = 0
        inventory.on_tail_dropped = self._retire

    # Pools.

    def join(self, offer: p.OfferPool, send: Callable[[p.Message], None]) -> Pool:
        if offer.pool in self.pools:
            raise ProtocolError(f"there is a pool {offer.pool!r} already")
        self.pools[offer.pool] = Pool(offer, send, Placement(offer.nbytes, self._inventory.heat, whole_bytes))
        return self.pools[offer.pool]

    async def evacuate(self, pool: Pool) -> None:
        """Its owner is about to exit: demote everything, and wait for the readers."""
        pool.open = False
        while pool.units:
            await self.demote_patiently(list(pool.units), lambda: True)  # it may have only just been thawed
        with anyio.move_on_after(_PATIENCE_S):
            while pool.used_bytes and pool.offer.pool in self.pools:
                await anyio.sleep(_REST_S / 4)

    def leave(self, pool: Pool) -> None:
        """What is still on the card is lost, unless it is on disk too."""
        del self.pools[pool.offer.pool]
        for job in pool.jobs.values():
            job.set_result("its owner has gone")
        pool.jobs.clear()
        for unit in list(pool.units):
            self._retire(unit)
            self.lost_units += unit.lost
        pool.units.clear()  # or an evacuation that is under way would go round for ever

    def admit(self, unit: Unit, spot: p.InPool) -> None:
        pool = self.pools.get(spot.pool)
        if pool is None or not pool.open:
            raise DeviceError("the HBM pool that this put was written to is closed")
        if unit.nbytes + spot.nbytes > self._inventory.budget_bytes:
            raise ProtocolError("a unit in HBM must fit in the memory budget")
        unit.tail = Tail(spot.pool, spot.offset, spot.nbytes, unit.offset, unit.nbytes)
        pool.units[unit] = None
        pool.used_bytes += spot.nbytes
        if pool.used_bytes > pool.policy.high_bytes and not pool.draining:
            pool.draining = True
            self._tasks.start_soon(self._drain, pool)

    def tick(self, now: float) -> None:
        elapsed_s, self._ticked_at = min(now - self._ticked_at, _TICK_S_MAX), now
        for pool in self.pools.values():
            if pool.jobs:
                pool.silent_s += elapsed_s

    def stalled(self) -> str | None:
        """The owner that has kept the engine waiting the longest, if that is long."""
        pool = max(self.pools.values(), key=lambda pool: pool.silent_s, default=None)
        return pool.explain() if pool is not None and pool.silent_s >= _NOTABLE_SILENCE_S else None

    # Readers.

    def can_serve(self, unit: Unit, vendor: str | None) -> bool:
        return unit.tail is None or self.pools[unit.tail.pool].offer.vendor == vendor

    def lend(self, plan: p.Plan, units: Iterable[Unit]) -> list[Tail]:
        tails = [unit.tail for unit in units if unit.tail is not None]
        for tail in tails:
            tail.readers += 1
        plan.pools = [self.pools[name].offer for name in {tail.pool for tail in tails}]
        return tails

    def give_back(self, tails: Iterable[Tail]) -> None:
        for tail in tails:
            tail.readers -= 1
            self._free(tail)

    # Demotion.

    async def demote(self, units: Iterable[Unit]) -> None:
        """Afterwards none of them has a tail. Raises `CapacityError` if DRAM stays full, or else `DeviceError`."""
        for unit in units:
            while unit in self._demotions:
                await self._demotions[unit].wait()
            if unit.tail is None:
                continue
            self._demotions[unit] = asyncio.Event()
            try:
                if (copy := await self._copy_out(unit)) is not None:
                    self._replace(unit, copy)
            finally:
                self._demotions.pop(unit).set()
                self._settle()

    async def demote_patiently(self, units: Sequence[Unit], wanted: Callable[[], bool]) -> None:
        """`demote`, but a silent owner is waited for, for as long as the units are `wanted`."""
        while True:
            try:
                return await self.demote(units)
            except _Silent:
                if not wanted():
                    raise
                await anyio.sleep(_TICK_S_MAX)

    @contextlib.asynccontextmanager
    async def whole(self, unit: Unit) -> AsyncIterator[Unit]:
        """The unit with no tail: a passing copy in the arena, or itself."""
        copy = await self._copy_out(unit)
        try:
            yield copy or unit
        finally:
            if copy is not None:
                self._inventory.drop(copy)

    def stats(self) -> dict[str, Any]:
        pools = self.pools.values()
        return {
            "pools": len(pools),
            "budget_bytes": sum(pool.offer.nbytes for pool in pools),
            "used_bytes": sum(pool.used_bytes for pool in pools),
            "units": sum(len(pool.units) for pool in pools),
            "demoted_bytes": self.demoted_bytes,
            "lost_units": self.lost_units,
            "stalled": self.stalled(),
        }

    async def _drain(self, pool: Pool) -> None:
        """From the high watermark down to the low one, while DRAM has room. Failing that, new puts bypass the pool."""
        inventory, policy = self._inventory, pool.policy
        with contextlib.suppress(StreamqError):
            while pool.used_bytes > policy.high_bytes and pool.units:
                started = time.monotonic()
                upcoming = self._demand.upcoming(pool.offer.nbytes, open_only=False)
                victims = policy.victims(pool.units, upcoming, spare_window=True)
                rest_s = _REST_S + 10 * (time.monotonic() - started)
                # Units that arrive meanwhile are not ranked, and must not push out those that are needed sooner.
                excess = pool.used_bytes - policy.low_bytes
                for unit in victims:
                    full = inventory.used_bytes + whole_bytes(unit) > self._admission.new_key_bytes_max
                    if full or excess <= 0 or pool.used_bytes <= policy.low_bytes:
                        break
                    excess -= 0 if unit.tail is None else unit.tail.nbytes
                    await self.demote([unit])
                await anyio.sleep(rest_s)
        pool.draining = False

    async def _copy_out(self, unit: Unit) -> Unit | None:
        """None if the unit has lost its tail meanwhile, one way or another."""
        if (tail := unit.tail) is None:
            return None
        self.pools[tail.pool].check_answering()
        inventory, nbytes = self._inventory, whole_bytes(unit)
        try:
            with anyio.fail_after(_PATIENCE_S):
                copy = Unit(unit.rows, nbytes, await self._admission.acquire(nbytes, self._settle))
        except TimeoutError:
            why = self._admission.explain()
            raise CapacityError(f"{format_size(nbytes)} cannot leave HBM for want of room: {why}") from None
        failure, pool = None, self.pools.get(tail.pool)
        if unit.tail is tail and pool is not None:
            failure = await self._ask_owner(pool, tail, copy)
            if failure is None:
                return copy
        inventory.drop(copy)
        if unit.tail is tail:
            raise DeviceError(f"a producer could not copy a unit out of HBM: {failure}")
        return None

    async def _ask_owner(self, pool: Pool, tail: Tail, copy: Unit) -> str | None:
        """Returns why it failed. If this raises, `copy` is dropped, but only once the owner cannot write to it."""
        inventory, job, at = self._inventory, next(self._jobs), copy.offset + tail.head_bytes
        inventory.arena.memory[copy.offset : at] = inventory.arena.memory[tail.head : tail.head + tail.head_bytes]
        done: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        pool.jobs[job] = done
        pool.send(p.CopyOut(job, tail.offset, inventory.in_arena(at, tail.nbytes)))
        tail.readers += 1

        def clean_up(_: object) -> None:
            self.give_back([tail])
            inventory.drop(copy)
            self._settle()

        try:
            while not done.done():
                pool.check_answering()
                await asyncio.wait([done], timeout=_TICK_S_MAX)
        except _Silent:
            done.add_done_callback(clean_up)
            raise
        self.give_back([tail])
        return done.result()

    def _replace(self, unit: Unit, copy: Unit) -> None:
        if unit.tail is None:
            self._inventory.drop(copy)
            return
        self.demoted_bytes += unit.tail.nbytes
        self._retire(unit)
        unit.nbytes = copy.nbytes
        self._inventory.set_offset(unit, copy.offset)
        if unit.dead is not None:
            self._demand.frayed.add(unit)

    def _retire(self, unit: Unit) -> None:
        """Take a unit's head and tail from it. They are freed when their readers are done."""
        tail, unit.tail = unit.tail, None
        assert tail is not None
        self._inventory.disown(unit)
        if pool := self.pools.get(tail.pool):
            del pool.units[unit]
        tail.retired = True
        self._free(tail)

    def _free(self, tail: Tail) -> None:
        if tail.retired and not tail.readers:
            self._inventory.free(tail.head, tail.head_bytes)
            if pool := self.pools.get(tail.pool):
                pool.used_bytes -= tail.nbytes
                pool.send(p.Vacated(tail.offset, tail.nbytes))
