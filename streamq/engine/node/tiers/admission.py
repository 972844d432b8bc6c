"""Backpressure: decides which writer gets arena space, and when."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

from anyio.abc import TaskGroup
from msgspec import Struct

from streamq.engine.node.tiers.copies import Inventory
from streamq.engine.node.tiers.patience import Patience
from streamq.engine.node.tiers.upstream import Upstream
from streamq.engine.stopwatch import Stopwatch
from streamq.errors import AuthError, CapacityError, ProtocolError, StreamqError, name_some
from streamq.protocol.calls import Pending
from streamq.protocol.messages import Failure, Message, Recall, Reply, Reserve, Stalled
from streamq.sizes import format_size
from streamq.tiers.allocator import Growth
from streamq.units.format import ALIGN

_HEADROOM_SHARE = 8  # new keys leave an eighth of the budget to the writes that complete samples
_SLAB_SHARE = 16
_DEADLOCK_GRACE_S = 1.0
_ENGINE = 0  # in place of a peer


class Grant(Struct, gc=False):
    nbytes: int
    slab: bool


class Admission:
    def __init__(
        self,
        upstream: Upstream,
        inventory: Inventory,
        peers: Mapping[int, Callable[[Message], None]],
        explain_node: Callable[[], str],
        full_timeout_s: float,
        tasks: TaskGroup,
    ) -> None:
        self._tasks = tasks
        self._peers = peers
        self._patience = Patience(full_timeout_s)
        self._explain_node = explain_node
        self._upstream = upstream
        self._inventory = inventory
        self.waiting: dict[tuple[int, int], Reserve] = {}  # by peer and ticket, in arrival order
        self._growing: set[tuple[int, int]] = set()  # they have room, and wait for its fresh pages
        self.stopwatch = Stopwatch("room")  # runs while any write waits
        self._grants: dict[int, dict[int, Grant]] = {}  # by peer, then offset
        self._slab_holders: set[int] = set()
        self._abandoned: set[tuple[int, int]] = set()
        self.slab_bytes = self.reserved_bytes = 0
        self.completions_blocked = self._found_only_holes = False
        self._stuck_since: float | None = None
        self._own = Pending()  # the waits of `acquire`

    @property
    def new_key_bytes_max(self) -> int:
        return (budget_bytes := self._inventory.budget_bytes) - budget_bytes // _HEADROOM_SHARE

    @property
    def demand_bytes(self) -> int:
        return max((request.nbytes for request in self.waiting.values()), default=0)

    @property
    def fragmented(self) -> bool:
        """Whether a write waits though the budget has room for it, because that room is scattered between units."""
        return self._found_only_holes and bool(self.waiting)

    def reserve(self, peer: int, request: Reserve) -> None:
        """Join the queue; `pump` answers."""
        _check_aligned(request.nbytes)
        if request.nbytes > (budget_bytes := self._inventory.arena.full_budget_bytes):
            raise CapacityError(
                f"{name_some(request.keys)} of stream {request.stream!r} needs {format_size(request.nbytes)}, more "
                f"than the whole memory budget of {format_size(budget_bytes)}: raise memory=",
                request.keys,
            )
        self.waiting[peer, request.id] = request
        self._inventory.changed()

    async def acquire(self, nbytes: int) -> int:
        """Space for the engine's own use. It waits as a write that completes a sample would."""
        id = self._own.expect(answer := asyncio.get_running_loop().create_future())
        self.waiting[_ENGINE, id] = Reserve(id, "", nbytes, [], False, False)
        self._inventory.changed()
        try:
            offset: int = (await asyncio.shield(answer))[0]
        except asyncio.CancelledError:
            self.withdraw(_ENGINE, id)
            if answer.exception() is None and (late := answer.result()) is not None:
                self.give_back(_ENGINE, late[0])
            raise
        self.claim(_ENGINE, offset, nbytes)
        return offset

    def withdraw(self, peer: int, ticket: int) -> None:
        if self.waiting.pop((peer, ticket), None) is not None or (peer, ticket) in self._growing:
            self._growing.discard((peer, ticket))
            self._send(peer, Reply(ticket))

    def take_slab(self, peer: int, nbytes: int) -> int | None:
        """Space ahead of need is given only while there is plenty, since its holder may be slow to give it back."""
        _check_aligned(nbytes)
        inventory = self._inventory
        if self.waiting or self._upstream.strain or self.slab_bytes + nbytes > inventory.budget_bytes // _SLAB_SHARE:
            return None
        if inventory.used_bytes + nbytes > self.new_key_bytes_max - inventory.budget_bytes // _SLAB_SHARE:
            return None
        offset = inventory.allocate(nbytes)
        if offset is not None:
            self._add_grant(peer, offset, Grant(nbytes, slab=True))
            self._slab_holders.add(peer)
        return offset

    def claim(self, peer: int, offset: int, nbytes: int) -> None:
        """Take a unit's bytes from the front of a grant. The rest of a slab stays with its holder."""
        _check_aligned(nbytes)
        grants = self._grants.get(peer, {})
        if (grant := grants.get(offset)) is not None and grant.slab and grant.nbytes > nbytes:
            grants[offset + nbytes] = grants.pop(offset)
            grant.nbytes -= nbytes
            self.slab_bytes -= nbytes
        elif (grant := self._pop_grant(peer, offset, nbytes)).nbytes > nbytes:
            self._inventory.free(offset + nbytes, grant.nbytes - nbytes)

    @contextlib.contextmanager
    def filling(self, peer: int, offset: int, nbytes: int) -> Iterator[None]:
        """A remote writer's bytes are arriving in its grant, which must not be freed meanwhile, even if it goes."""
        if (grant := self._grants.get(peer, {}).get(offset)) is None or grant.nbytes < nbytes:
            raise AuthError("that space was not granted to this writer")
        self._add_grant(_ENGINE, offset, self._pop_grant(peer, offset))
        try:
            yield
        finally:
            if peer in self._grants and (peer, offset) not in self._abandoned:
                self._add_grant(peer, offset, self._pop_grant(_ENGINE, offset))
            else:
                self.give_back(_ENGINE, offset)
            self._abandoned.discard((peer, offset))

    def give_back(self, peer: int, offset: int) -> None:
        if peer != _ENGINE and offset in self._grants.get(_ENGINE, ()):  # its push has failed, but is not yet over
            self._abandoned.add((peer, offset))
        else:
            self._inventory.free(offset, self._pop_grant(peer, offset).nbytes)

    def leave(self, peer: int, *, gone: bool) -> None:
        """Until a peer is `gone` it may still be writing into its grants."""
        self.waiting = {key: request for key, request in self.waiting.items() if key[0] != peer}
        self._growing = {ticket for ticket in self._growing if ticket[0] != peer}
        if gone:
            for offset in list(self._grants.get(peer, ())):
                self.give_back(peer, offset)
            self._grants.pop(peer, None)
            self._slab_holders.discard(peer)

    def pump(self) -> None:
        """Grant in arrival order, except that writes to existing samples pass new keys."""
        self.completions_blocked = self._found_only_holes = False
        new_keys = []
        for ticket, request in list(self.waiting.items()):
            try:
                known = self._upstream.known(request) if request.keys else 0
            except StreamqError as error:
                self._refuse(ticket, error)
                continue
            if known < len(request.keys):
                new_keys.append((ticket, known > 0 and request.divisible))
            elif not self._grant(ticket, self._inventory.budget_bytes):
                self.completions_blocked = True
        blocked = self.completions_blocked or self._upstream.strain is not None
        for ticket, mixed in new_keys:
            huge = self.waiting[ticket].nbytes > self.new_key_bytes_max
            blocked = blocked or not self._grant(
                ticket, self._inventory.budget_bytes if huge else self.new_key_bytes_max
            )
            if blocked and mixed:  # its writer splits it, so that the completing writes among it can pass
                self._refuse(ticket, CapacityError("the engine is full"))
        self._time_wait()
        if self.waiting:
            self._recall_slabs()

    def _recall_slabs(self) -> None:
        for peer in self._slab_holders:
            self._send(peer, Recall())
        self._slab_holders.clear()

    def explain(self) -> str:
        if self._upstream.strain is not None:
            return f"the engine is full: {self._upstream.strain}; {self._upstream.holders()}"
        inventory, holes = self._inventory, self.fragmented
        squeezed = " (all that the node's other processes leave)" * self._is_squeezed()
        return (
            f"the engine is full: {format_size(inventory.used_bytes)} of memory={format_size(inventory.budget_bytes)}"
            f"{squeezed} is in use, {'the rest is in holes smaller than a page, ' * holes}and new keys leave "
            f"1/{_HEADROOM_SHARE} free; {self._explain_node()}; {self._upstream.holders()}"
        )

    def warn(self, peer: int, why: Callable[[], str]) -> None:
        """Have a writer log why it waits, unless it has lately. The engine's own log is not one that users watch."""
        if peer != _ENGINE and self._patience.take_turn_to_warn(peer):
            self._send(peer, Stalled(why()))

    def tick(self, now: float, disk_busy: bool) -> None:
        self._time_wait()  # a writer may have given up
        self.completions_blocked &= bool(self.waiting)
        if self._upstream.strain is not None:
            self._recall_slabs()
        self._end_deadlock(now, disk_busy)
        self._end_standstill(now)

    def _end_standstill(self, now: float) -> None:
        """Warn the writers of a full store that nobody uses, and in the end fail their puts.

        Readers by key do not say what they wait for, so `_end_deadlock` cannot see their deadlocks. Only a timeout can.
        """
        patience, held_bytes = self._patience, self._inventory.used_bytes - self.slab_bytes - self.reserved_bytes
        patience.tick(now, self.waiting, self._upstream.uses, held_bytes)
        for peer in patience.worrying():
            self.warn(peer, self._explain_wait)
        if hopeless := patience.hopeless():
            why = (
                f"{self.explain()}. Nothing was read, cleared or freed for full_timeout={patience.timeout_s:g} s: "
                f"{self._remedy()}. If a training step takes longer than that, raise full_timeout="
            )
            for ticket in hopeless:
                self._refuse(ticket, CapacityError(why, self.waiting[ticket].keys))

    def _explain_wait(self) -> str:
        if not self._patience.is_still:
            return f"{self.explain()}. Readers are slower than writers"
        return (
            f"{self.explain()}. Nothing is being read or cleared, and if that lasts for "
            f"full_timeout={self._patience.timeout_s:g} s the puts will fail. To make room, {self._remedy()}"
        )

    def _is_squeezed(self) -> bool:
        return self._inventory.budget_bytes < self._inventory.arena.full_budget_bytes

    def _remedy(self) -> str:
        if self._upstream.strain is not None:
            return "raise heap_limit=, put large tags as fields, or hold fewer samples at a time"
        memory = "free some of the node's memory" if self._is_squeezed() else "raise memory="
        return f"{memory}, give a spill_dir= with room, or hold fewer samples at a time"

    def _end_deadlock(self, now: float, disk_busy: bool) -> None:
        """Fail the waiting puts of an engine that has been deadlocked for a moment."""
        idle = self.waiting and not self.reserved_bytes and not disk_busy
        stuck = self._upstream.deadlock(self.completions_blocked) if idle else None
        if stuck is None:
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = now
        elif now - self._stuck_since >= _DEADLOCK_GRACE_S:
            option = "memory" if self._upstream.strain is None else "heap_limit"
            why = f"{self.explain()}. A consumer can never get its batch ({stuck}): raise {option}= or lower batch_size"
            for ticket, request in list(self.waiting.items()):
                self._refuse(ticket, CapacityError(why, request.keys))

    def _time_wait(self) -> None:
        self.stopwatch.mark(None, "room" if self.waiting else None, time.monotonic())

    def _grant(self, ticket: tuple[int, int], ceiling: int) -> bool:
        """Whether the request was answered."""
        nbytes = self.waiting[ticket].nbytes
        if self._inventory.used_bytes + nbytes > ceiling:
            return False
        if (growth := self._inventory.arena.begin_growth(nbytes)) is not None:
            self._end_wait(ticket)
            self._growing.add(ticket)
            self.reserved_bytes += nbytes
            self._tasks.start_soon(self._grant_once_grown, ticket, nbytes, growth)
            return True
        try:
            offset = self._inventory.allocate(nbytes)
        except CapacityError as error:
            self._refuse(ticket, error)
            return True
        if offset is None:
            self._found_only_holes = True
            return False
        self._end_wait(ticket)
        self._hand_over(ticket, offset, nbytes)
        return True

    async def _grant_once_grown(self, ticket: tuple[int, int], nbytes: int, growth: Growth) -> None:
        try:
            if await self._inventory.arena.grow(growth, nbytes, lambda: ticket in self._growing):
                if ticket in self._growing:
                    self._hand_over(ticket, growth.start, nbytes)
                else:
                    self._inventory.free(growth.start, nbytes)
        except CapacityError as error:
            if ticket in self._growing:
                self._send(ticket[0], Failure.of(ticket[1], error))
        self._growing.discard(ticket)
        self.reserved_bytes -= nbytes
        self._inventory.changed()

    def _end_wait(self, ticket: tuple[int, int]) -> None:
        del self.waiting[ticket]
        self._stuck_since = None
        self._patience.granted(ticket)

    def _hand_over(self, ticket: tuple[int, int], offset: int, nbytes: int) -> None:
        self._add_grant(ticket[0], offset, Grant(nbytes, slab=False))
        self._send(ticket[0], Reply(ticket[1], (offset, self._inventory.arena.epoch_of(offset, nbytes))))

    def _refuse(self, ticket: tuple[int, int], error: StreamqError) -> None:
        del self.waiting[ticket]
        self._send(ticket[0], Failure.of(ticket[1], error))

    def _add_grant(self, peer: int, offset: int, grant: Grant) -> None:
        self._grants.setdefault(peer, {})[offset] = grant
        self._count(grant, 1)

    def _pop_grant(self, peer: int, offset: int, at_least: int = 0) -> Grant:
        grant = self._grants.get(peer, {}).get(offset)
        if grant is None or grant.nbytes < at_least:
            raise ProtocolError(f"the space at offset {offset} was not granted to this client")
        del self._grants[peer][offset]
        self._count(grant, -1)
        return grant

    def _count(self, grant: Grant, sign: int) -> None:
        if grant.slab:
            self.slab_bytes += sign * grant.nbytes
        else:
            self.reserved_bytes += sign * grant.nbytes

    def _send(self, peer: int, message: Message) -> None:
        if peer == _ENGINE and isinstance(message, Reply | Failure):
            self._own.answered(message)
        elif (send := self._peers.get(peer)) is not None:
            send(message)


def _check_aligned(nbytes: int) -> None:
    if nbytes % ALIGN:
        raise ProtocolError(f"a unit's size must be a multiple of {ALIGN}, not {nbytes}")
