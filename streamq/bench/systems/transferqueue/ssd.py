"""TransferQueue's SSD offload. It has no memory budget: each value of 1 MiB or more becomes a file at once."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack

import numpy as np
import psutil
import torch
import transfer_queue as tq
from tensordict import TensorDict

from streamq.bench.data import Chunk, ChunkRows
from streamq.bench.disk import DIRECTORY
from streamq.bench.drivers import Spool
from streamq.bench.systems import TRANSFER_QUEUE_SSD, transferqueue

READS_AHEAD = 2


def start() -> AbstractAsyncContextManager[tq.TransferQueueClient]:
    # With the default threshold of 1 MiB, every value would pass through freshly mapped pages.
    offload = {"enabled": True, "path": str(DIRECTORY.resolve()), "glibc_mmap_threshold_bytes": 32 << 20}
    return transferqueue.start({"SimpleStorage": {"num_data_storage_units": 2, "ssd_offload": offload}})


class Offload(Spool):
    """The reader is handed the writer's metadata, which saves it a look-up."""

    async def open(self, stack: AsyncExitStack) -> None:
        self._written: list[tq.BatchMeta] = []

    async def write(self, chunk: np.ndarray) -> None:
        columns = TensorDict({"words": torch.from_numpy(chunk)}, batch_size=len(chunk))
        self._written.append(await self.client.async_put(columns, partition_id="spool"))

    async def on_disk_bytes(self) -> int:
        return len(self._written) * Chunk.BYTES

    async def read(self) -> AsyncIterator[ChunkRows]:
        unread, reading = deque(self._written), deque[asyncio.Future[TensorDict]]()
        while unread or reading:
            while unread and len(reading) <= READS_AHEAD:
                reading.append(asyncio.ensure_future(self.client.async_get_data(unread.popleft())))
            yield (await reading.popleft())["words"].unbind()

    async def clear(self) -> None:
        await self.client.async_clear_partition("spool")
        self._written.clear()

    def pids(self) -> list[int]:
        descendants = psutil.Process().children(recursive=True)
        return [process.pid for process in descendants if process.name().startswith("ray::SimpleStor")]


DRIVERS = {"spill": {TRANSFER_QUEUE_SSD: Offload}}
