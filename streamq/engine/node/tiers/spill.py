"""Applies the placement policy to DRAM and SSD: spills what is needed last, and prefetches what is needed next."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import anyio
from anyio.abc import TaskGroup

from streamq.engine.node.tiers.admission import Admission
from streamq.engine.node.tiers.copies import NOWHERE, Copy, Inventory, Stripe
from streamq.engine.node.tiers.spill_limit import DiskShare
from streamq.engine.node.tiers.transfers import Transfers, groups
from streamq.engine.node.tiers.upstream import Upstream
from streamq.sizes import MiB, format_size
from streamq.tiers import diskio
from streamq.tiers.placement import Placement
from streamq.tiers.ssd import Segments

_log = logging.getLogger(__name__)
_WRITERS = 3
_PREFETCH_BYTES_MAX = 32 * MiB  # on their way
_RETRY_S = 0.5


class Spill:
    def __init__(self, upstream: Upstream, inventory: Inventory, admission: Admission, transfers: Transfers) -> None:
        self._upstream = upstream
        self._inventory = inventory
        self._admission = admission
        self._transfers = transfers
        self._policy = Placement(inventory.budget_bytes, inventory.heat)
        self.segments: Segments | None = None
        self.limit_bytes = 0  # of spill files, and of durable units that have left DRAM
        self._share: DiskShare | None = None  # which sets the limit, unless the user has
        self._segment_bytes_max = 0
        self._error: str | None = None
        self._failed_at = float("-inf")
        self._wake = asyncio.Event()
        self._futile: object = None  # how things stood after a round that freed nothing
        self._futile_until = 0.0
        self._prefetched: object = None  # how they stood after the last look ahead
        self._prefetch_after = 0.0
        self._prefetch_timer: asyncio.TimerHandle | None = None

    def open(self, directory: str, segment_bytes_max: int, limit_bytes: int | None) -> None:
        self.segments, self._segment_bytes_max = Segments(directory, 0, sync=False), segment_bytes_max
        self._inventory.disks.append(self.segments)
        if limit_bytes is None:
            self._share = DiskShare(directory, lambda: self.disk_bytes)
        self.limit_bytes = limit_bytes or 0
        self._resize()

    def start(self, tasks: TaskGroup) -> None:
        tasks.start_soon(self._run)
        if self._share is not None:
            tasks.start_soon(self._share.follow, self._resize)

    @property
    def restore_limit_bytes(self) -> int:
        """A restore may take the room that the default leaves for checkpoints, which its own may be using already."""
        return self.limit_bytes if self._share is None else self._share.most_bytes

    @property
    def busy(self) -> bool:
        return bool(self._transfers.loads) or bool(self.segments and self.segments.writes and not self._error)

    @property
    def disk_bytes(self) -> int:
        absent = self._inventory.disk_only_bytes  # a checkpoint that is being restored has no directory here
        durable = sum(nbytes for disk, nbytes in absent.items() if disk is not self.segments and disk.directory)
        return durable + (self.segments.nbytes if self.segments else 0)

    @property
    def has_room(self) -> bool:
        """Whether spilling is making room, or is about to."""
        spare = self.limit_bytes - self.disk_bytes
        return self.busy or (
            self.segments is not None and not self._error and spare > self._inventory.budget_bytes // 8
        )

    def last_needed(self, nbytes: int) -> list[Copy]:
        """Resident units to give up: `nbytes`, and an eighth of the budget more."""
        inventory, found = self._inventory, []
        self._policy.resize(inventory.budget_bytes)
        nbytes += inventory.budget_bytes // 8
        upcoming = self._transfers.needs.upcoming(inventory.budget_bytes, open_only=False)
        for copy in self._policy.victims(inventory.resident, upcoming, spare_window=False):
            if nbytes > 0 and copy not in inventory.pins and not isinstance(copy, Stripe):
                found.append(copy)
                nbytes -= copy.nbytes
        return found

    def poke(self) -> None:
        """Called after every round of requests, so it only decides whether there is work."""
        inventory = self._inventory
        self._policy.resize(inventory.budget_bytes)
        if any(inventory.disk_only_bytes.values()):
            self._prefetch()
        pressed = (inventory.used_bytes > self._policy.high_bytes or self._admission.waiting) and (
            self.limit_bytes or self.disk_bytes
        )
        if pressed and (time.monotonic() >= self._futile_until or self._pressure() != self._futile):
            self._wake.set()

    def _resize(self) -> None:
        assert self.segments is not None
        if self._share is not None:
            self.limit_bytes = self._share.limit_bytes(self._inventory.budget_bytes)
        self.segments.segment_bytes = min(self._segment_bytes_max, self.limit_bytes // 8)
        self.segments.slack_bytes = self.limit_bytes * 3 // 4

    async def _run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            started = time.monotonic()
            # If everything is pinned, or the disk is full, do not rank the copies again for every request.
            if not await self._spill_round():
                spent = time.monotonic() - started
                pause = min(100 * spent, _RETRY_S) if self._admission.waiting else 100 * spent
                self._futile, self._futile_until = self._pressure(), started + pause
                await anyio.sleep(0.005 + min(10 * spent, _RETRY_S))

    def admit_recovered(self) -> None:
        """With no spill_dir, durable units that arrived on disk must still be able to leave DRAM after a read."""
        if self.segments is None:
            self.limit_bytes = max(self.limit_bytes, self.disk_bytes)

    def explain(self) -> str:
        if self.segments is None:
            return "there is no spill_dir"
        failing = f", and writing there fails ({self._error})" if self._error else ""
        default = " (the default, which leaves room on that disk for checkpoints)" * bool(self._share)
        limit = f"spill_limit={format_size(self.limit_bytes)}{default}"
        return f"{format_size(self.disk_bytes)} of {limit} is in use{failing}"

    def stats(self) -> dict[str, Any]:
        return {
            "directory": self.segments and self.segments.directory.encode(errors="replace").decode(),
            "limit_bytes": self.limit_bytes if self.segments else 0,
            "used_bytes": self.disk_bytes,
            "only_on_disk_bytes": self._inventory.disk_only_bytes.total(),
            "written_bytes": self.segments.written_bytes if self.segments else 0,
            "read_bytes": self._transfers.read_bytes,
            "lost_units": self._inventory.lost_units,
            "error": self._error,
        }

    def _is_crowded(self) -> bool:
        """Whether a waiting write needs even the space of the next batches."""
        admission, low_bytes = self._admission, self._policy.low_bytes
        scattered = admission.fragmented and self._inventory.used_bytes <= low_bytes
        return admission.completions_blocked or admission.demand_bytes > low_bytes or scattered

    def _pressure(self) -> object:
        return self._inventory.used_bytes, self.disk_bytes, len(self._admission.waiting)

    def _progress(self) -> object:
        """Changes whenever there may be something new to prefetch."""
        return (
            self._upstream.progress(),
            self._inventory.used_bytes,
            self._inventory.disk_only_bytes.total(),
            self._transfers.loads,
        )

    def _window(self) -> Sequence[Copy]:
        return self._policy.window(self._transfers.needs.upcoming(self._policy.window_bytes, open_only=True))

    def _prefetch(self) -> None:
        started = time.monotonic()
        if started < self._prefetch_after:
            if self._prefetch_timer is None:
                self._prefetch_timer = asyncio.get_running_loop().call_at(self._prefetch_after, self._prefetch_late)
        elif self._transfers.loading_bytes < _PREFETCH_BYTES_MAX and not self._is_crowded():
            if self._progress() == self._prefetched:
                return
            # Half of the headroom lets prefetch go on while writers take every byte that they may.
            ceiling = (self._inventory.budget_bytes + self._admission.new_key_bytes_max) // 2
            # Looking ahead gets an eighth of the loop's time. Waits for a core or for fresh pages are not its cost.
            spent = -time.thread_time()
            window = self._window()
            spent += time.thread_time()
            self._transfers.load(window, ceiling, _PREFETCH_BYTES_MAX)
            self._prefetched = self._progress()
            self._prefetch_after = started + 8 * spent

    def _prefetch_late(self) -> None:
        self._prefetch_timer = None
        self._prefetch()

    async def _spill_round(self) -> bool:
        """Bring DRAM down to the low watermark, or lower if a waiting write needs it. Returns whether any was freed."""
        inventory, policy, admission = self._inventory, self._policy, self._admission
        if inventory.used_bytes <= policy.high_bytes and not admission.waiting:
            return False
        excess = inventory.used_bytes - min(policy.low_bytes, admission.new_key_bytes_max - admission.demand_bytes)
        if admission.fragmented:  # the count of bytes cannot say how many units stand in the way
            excess = max(excess, admission.demand_bytes, inventory.used_bytes // 4)
        room = self.limit_bytes - self.disk_bytes
        can_write = self.segments is not None and time.monotonic() - self._failed_at > _RETRY_S
        dirty, freed = [], []
        # What prefetch wants comes first, or the two would move the same units in and out for ever.
        later = self._transfers.needs.upcoming(inventory.budget_bytes, open_only=False)
        upcoming = list(dict.fromkeys([*self._window(), *later]))
        for copy in policy.victims(inventory.resident, upcoming, spare_window=not self._is_crowded()):
            if excess <= 0:
                break
            # A durable copy that leaves DRAM counts towards the limit too.
            spilled = copy.disk is not None and inventory.disk_of(copy.disk) is self.segments
            cost = 0 if spilled or isinstance(copy, Stripe) else (copy.disk or copy).nbytes
            if copy in inventory.pins or cost > max(room, 0) or (copy.disk is None and not can_write):
                continue
            excess, room = excess - copy.nbytes, room - cost
            if copy.disk is None:
                dirty.append(copy)
            else:
                inventory.set_offset(copy, NOWHERE)
                freed.append(copy)
        # Written in the order of need, they are read back in long runs.
        work = groups(self._still_dirty(dirty[::-1]), self._transfers.group_bytes)
        async with anyio.create_task_group() as writers:
            for _ in range(_WRITERS if dirty else 0):
                writers.start_soon(self._write, work, freed)
        return bool(freed)

    def _still_dirty(self, copies: list[Copy]) -> Iterator[Copy]:
        pins = self._inventory.pins
        return (copy for copy in copies if copy.offset != NOWHERE and copy.disk is None and copy not in pins)

    async def _write(self, work: Iterator[list[Copy]], freed: list[Copy]) -> None:
        inventory, spill = self._inventory, self.segments
        assert spill is not None
        for chosen in work:
            group = list(self._still_dirty(chosen))
            room = self.limit_bytes - self.disk_bytes
            while group and diskio.written_size([(copy.offset, copy.nbytes) for copy in group]) > room:
                del group[len(group) * 3 // 4 :]
            if not group:
                continue
            with inventory.holds.take(group):
                try:
                    places = await self._transfers.save(group, spill)
                except OSError as error:
                    if self._error is None:
                        _log.warning("cannot spill to %s, so the data stays in memory: %s", spill.directory, error)
                    self._error, self._failed_at = error.strerror, time.monotonic()
                    return
                self._error = None
                for copy, place in zip(group, places, strict=True):
                    if copy.disk is None:
                        inventory.set_place(copy, place)
                    if copy not in inventory.pins:
                        inventory.set_offset(copy, NOWHERE)
                        freed.append(copy)
