"""One node's storage, put together: its copies, who gets room, and the work that moves copies between the tiers."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from anyio.abc import TaskGroup

from streamq.config.options import EngineOptions
from streamq.engine.node.tiers.admission import Admission
from streamq.engine.node.tiers.compaction import Compaction
from streamq.engine.node.tiers.copies import Inventory
from streamq.engine.node.tiers.data_dir import DataDir, data_directory
from streamq.engine.node.tiers.hbm import Hbm
from streamq.engine.node.tiers.spill import Spill
from streamq.engine.node.tiers.transfers import Transfers
from streamq.engine.node.tiers.upstream import Upstream
from streamq.engine.turn import Turn
from streamq.protocol.messages import Message
from streamq.sizes import MiB
from streamq.tiers.dram import Arena
from streamq.tiers.ssd import Segments, spill_directory

_SEGMENT_BYTES_MAX = 64 * MiB
_IO_THREADS = 16


@contextlib.contextmanager
def directories(options: EngineOptions) -> Iterator[str | None]:
    """Claim the data directory, and give the path of a spill directory of this node's own."""
    with contextlib.ExitStack() as resources:
        if options.data_dir is not None:
            resources.enter_context(data_directory(os.fsdecode(options.data_dir)))
        spill_path = options.spill_dir and resources.enter_context(spill_directory(os.fsdecode(options.spill_dir)))
        # Leaving waits for the threads, so that none writes after the directories have been given up.
        loop = asyncio.get_running_loop()
        loop.set_default_executor(resources.enter_context(ThreadPoolExecutor(_IO_THREADS)))
        yield spill_path or None


class Tiers:
    def __init__(
        self,
        options: EngineOptions,
        spill_path: str | None,
        upstream: Upstream,
        peers: Mapping[int, Callable[[Message], None]],
        tasks: TaskGroup,
        turn: Turn,
    ) -> None:
        self.tasks = tasks
        self._upstream = upstream
        self.inventory = inventory = Inventory(Arena(options.memory_bytes), upstream, turn.changed)
        self.admission = Admission(upstream, inventory, peers, self._explain, options.full_timeout_s, tasks)
        self.hbm = Hbm(inventory, self.admission, tasks)
        self.transfers = Transfers(inventory, self.hbm, tasks)
        self.spill: Spill = Spill(upstream, inventory, self.admission, self.transfers)
        # What is live in a half-empty segment must fit in the headroom, or a full engine could not empty it.
        segment_bytes = min(_SEGMENT_BYTES_MAX, inventory.budget_bytes // 8)
        data = Segments(os.fsdecode(options.data_dir or b""), segment_bytes, sync=True)
        self.data_dir = DataDir(data, inventory, self.transfers, upstream)
        self.compaction = Compaction(inventory, self.admission, self.transfers, self.data_dir)
        if spill_path is not None:
            self.spill.open(spill_path, segment_bytes, options.spill_bytes)
        if self.data_dir.present:
            inventory.disks.append(data)
        self.stalls: list[Callable[[], str | None]] = [self.hbm.stalled]  # each names a peer that is holding up space
        self.also_busy: list[Callable[[], bool]] = []  # each says whether other work may be about to make room
        turn.steps.append(self._give_out_space)

    @property
    def busy(self) -> bool:
        """Whether something is under way that may make room."""
        return self.spill.busy or self.compaction.busy or self.data_dir.saves > 0 or any(f() for f in self.also_busy)

    @property
    def room_bytes(self) -> int:
        """What it could take from another node, and still have a margin for its own writers."""
        if self.admission.waiting:
            return 0
        memory = self.admission.new_key_bytes_max - self.inventory.budget_bytes // 16 - self.inventory.used_bytes
        return max(memory + max(self.spill.limit_bytes - self.spill.disk_bytes, 0) * bool(self.spill.segments), 0)

    def start(self) -> None:
        self.spill.start(self.tasks)
        self.tasks.start_soon(self.compaction.run, self.tasks)

    def tick(self, now: float) -> None:
        self.inventory.arena.follow_host(now)
        self.inventory.heat.cool(now)
        self.hbm.tick(now)
        self.admission.tick(now, self.busy)
        self.inventory.changed()

    def victims(self) -> list[int]:
        """Units that had best move to another node, since writes wait and spilling will not make room for them."""
        if self.spill.has_room or self._upstream.strain is not None:
            return []
        return [copy.id for copy in self.spill.last_needed(self.admission.demand_bytes)]

    def _give_out_space(self) -> None:
        """Space that was freed in this turn goes to the next batches, then to waiting writers."""
        if self.inventory.disks:
            self.spill.poke()
        if self.admission.waiting:
            self.admission.pump()

    def _explain(self) -> str:
        return "; ".join(filter(None, [self.spill.explain(), *(stalled() for stalled in self.stalls)]))
