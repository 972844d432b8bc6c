"""streamq with a disk. Each driver starts an engine of its own."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, nullcontext
from itertools import count
from typing import Any

import numpy as np
import torch

import streamq
from streamq.bench.data import Chunk, ChunkRows, Rows, Sample
from streamq.bench.disk import DIRECTORY
from streamq.bench.drivers import Checkpointer, Spool
from streamq.bench.systems import STREAMQ
from streamq.bench.systems.streamq import Rollouts, host_slot
from streamq.bench.systems.streamq import start as start_engine

start = nullcontext


class Spilling(Spool):
    def __init__(self, client: None, budget_bytes: int) -> None:
        self._budget_bytes, self._keys, self._chunks = budget_bytes, map(str, count()), 0

    async def open(self, stack: AsyncExitStack) -> None:
        engine = streamq.start(memory=self._budget_bytes, spill_dir=DIRECTORY, spill_limit="8GiB")
        self._client = await stack.enter_async_context(engine)
        self._pid = (await self._client.stats())["engine"]["pid"]
        self._stream = await self._client.stream("spool", tasks=["train"])
        self._buffers = self._client.register_buffers([host_slot(Chunk.BYTES) for _ in range(2)])

    async def write(self, chunk: np.ndarray) -> None:
        self._chunks += 1
        await self._stream.put_many([next(self._keys) for _ in chunk], {"words": torch.from_numpy(chunk)})

    async def on_disk_bytes(self) -> int:
        return (await self._client.stats())["spill"]["only_on_disk_bytes"]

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
        self._client = await stack.enter_async_context(start_engine(data_dir=DIRECTORY / "data"))
        await self._client.stream(self._name, durable=True)
        await super().open(stack)


class Checkpointing(Checkpointer):
    _PATH = DIRECTORY / "checkpoint"

    def __init__(self, client: Any) -> None:
        """The engine is started by `open`."""

    async def open(self, stack: AsyncExitStack) -> None:
        self._client = await stack.enter_async_context(start_engine())
        self._waiting = await self._client.stream("waiting", tasks=["train"])
        self._arriving = await self._client.stream("arriving", keep=True)

    async def fill(self, keys: list[str], rows: Rows) -> None:
        await self._waiting.put_many(keys, rows)

    async def put(self, sample: Sample) -> None:
        await self._arriving.put(sample["uid"], sample)

    async def checkpoint(self) -> None:
        await self._client.checkpoint(self._PATH)

    async def restore(self) -> None:
        await self._client.restore(self._PATH)

    async def get(self, keys: list[str]) -> Any:
        return await self._waiting.get(keys)


DRIVERS = {
    "spill": {STREAMQ: Spilling},
    "prefetch": {STREAMQ: Spilling},
    "durable": {STREAMQ: DurableRollouts},
    "checkpoint": {STREAMQ: Checkpointing},
}
