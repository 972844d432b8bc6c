"""streamq with a disk. Each driver starts an engine of its own."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, nullcontext
from itertools import count

import numpy as np
import torch

import streamq
from streamq.bench.data import Chunk, ChunkRows
from streamq.bench.disk import DIRECTORY
from streamq.bench.drivers import Driver, Spool
from streamq.bench.systems import STREAMQ
from streamq.bench.systems.streamq import Rollouts, host_slot
from streamq.bench.systems.streamq import start as start_engine

start = nullcontext


class Spilling(Spool):
    async def open(self, stack: AsyncExitStack) -> None:
        self._keys, self._chunks = map(str, count()), 0
        engine = streamq.start(memory=self.budget_bytes, spill_dir=DIRECTORY, spill_limit="8GiB")
        self.client = await stack.enter_async_context(engine)
        self._pid = (await self.client.stats())["engine"]["pid"]
        self._stream = await self.client.stream("spool", tasks=["train"])
        self._buffers = self.client.register_buffers([host_slot(Chunk.BYTES) for _ in range(2)])

    async def write(self, chunk: np.ndarray) -> None:
        self._chunks += 1
        await self._stream.put_many([next(self._keys) for _ in chunk], {"words": torch.from_numpy(chunk)})

    async def on_disk_bytes(self) -> int:
        return (await self.client.stats())["spill"]["only_on_disk_bytes"]

    async def read(self) -> AsyncIterator[ChunkRows]:
        async with self._stream.consume(["words"], task="train", batch_size=Chunk.ROWS, into=self._buffers) as batches:
            for _ in range(self._chunks):
                yield (await anext(batches))["words"].values.numpy().reshape(Chunk.ROWS, -1)

    async def clear(self) -> None:
        self._chunks = 0

    def pids(self) -> list[int]:
        return [self._pid]


class DurableRollouts(Rollouts):
    async def open(self, stack: AsyncExitStack) -> None:
        self.client = await stack.enter_async_context(start_engine(data_dir=DIRECTORY / "data"))
        await self.client.stream(self.name, durable=True)
        await super().open(stack)


class FreshEngine(Driver):
    async def open(self, stack: AsyncExitStack) -> None:
        self.client = await stack.enter_async_context(start_engine())


DRIVERS = {
    "spill": {STREAMQ: Spilling},
    "prefetch": {STREAMQ: Spilling},
    "durable": {STREAMQ: DurableRollouts},
    "checkpoint": {STREAMQ: FreshEngine},
}
