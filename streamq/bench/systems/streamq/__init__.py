"""streamq on its shared-memory path, with the engine in a process of its own."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any

import numpy as np
import torch

import streamq
from streamq.bench.data import TRAJECTORY_BYTES_MAX, TRAJECTORY_FIELDS, Columns, Rows, Sample
from streamq.bench.drivers import Backlog, Queue, Store
from streamq.bench.systems import IN_PLACE, STREAMQ

start = partial(streamq.start, memory="2GiB")
stream_names = (f"stream-{number}" for number in count())


def host_slot(size: int) -> torch.Tensor:
    return torch.from_numpy(np.ones(size + (1 << 20), np.uint8))  # with room for offsets


class Landing(Store):
    """Two copies: into shared memory, and into the reader's buffer."""

    def __init__(self, client: Any, like: Columns) -> None:
        self._client = client
        self._slot = host_slot(sum(column.nbytes for column in like.values()))

    async def open(self, stack: AsyncExitStack) -> None:
        self._stream = await self._client.stream("table", keep=True)

    async def put(self, keys: list[str], columns: Columns) -> None:
        await self._stream.put_many(keys, columns)

    async def get(self, keys: list[str]) -> Any:
        return await self._stream.get(keys, into=self._slot)

    async def delete(self, keys: list[str]) -> None:
        await self._stream.delete(keys)


class Viewing(Landing):
    """One copy: the reader gets views of shared memory."""

    async def get(self, keys: list[str]) -> Any:
        return await self._stream.get(keys, copy=False)


class InPlace(Viewing):
    """No copy: the data is produced in reserved space. As for every system, producing it is not timed."""

    async def put(self, keys: list[str], columns: Columns) -> None:
        layout = {name: (tuple(column.shape), column.dtype) for name, column in columns.items()}
        async with self._stream.reserve_many(keys, layout) as out:
            started = perf_counter()
            for name, column in columns.items():
                np.copyto(out[name].numpy(), column.numpy())
            self.producing_s = perf_counter() - started


class Rollouts(Queue):
    def __init__(self, client: Any, batch_size: int, batches_held: int, name: str | None = None) -> None:
        self._client, self._batch_size, self._name = client, batch_size, name or next(stream_names)
        self._slots = [host_slot(batch_size * TRAJECTORY_BYTES_MAX) for _ in range(batches_held)]

    async def open_to_put(self) -> None:
        self._stream = await self._client.stream(self._name, tasks=["train"])

    async def open(self, stack: AsyncExitStack) -> None:
        await self.open_to_put()
        buffers = self._client.register_buffers(self._slots)
        self._batches = await stack.enter_async_context(
            self._stream.consume(
                TRAJECTORY_FIELDS, task="train", batch_size=self._batch_size, into=buffers, ack="manual"
            )
        )

    async def put(self, key: str, prepared: Sample) -> None:
        await self._stream.put(key, prepared)

    async def take(self) -> Any:
        return await anext(self._batches)

    async def free(self, batches: list[Any]) -> None:
        for batch in batches:
            await batch.ack()


class Waiting(Backlog):
    """The consumer has a single slot, which leaves no room to fetch ahead."""

    def __init__(self, client: Any, fields: Sequence[str], batch_size: int) -> None:
        self._fields, self._batch_size = list(fields), batch_size

    async def open(self, stack: AsyncExitStack) -> None:
        client = await stack.enter_async_context(start())
        self.engine_pid = (await client.stats())["engine"]["pid"]
        self._stream = await client.stream("backlog", tasks=["train"])
        buffers = client.register_buffers([host_slot(self._batch_size * 64)])
        self._batches: AsyncIterator[Any] = await stack.enter_async_context(
            self._stream.consume(self._fields, task="train", batch_size=self._batch_size, into=buffers)
        )

    async def fill(self, keys: list[str], columns: Rows) -> None:
        await self._stream.put_many(keys, columns)

    async def put(self, key: str, sample: Sample) -> None:
        await self._stream.put(key, sample)

    async def next_batch(self) -> Any:
        return await anext(self._batches)


_STORES = {STREAMQ: Landing, f"{STREAMQ}, `copy=False`": Viewing, IN_PLACE: InPlace}
DRIVERS = {"roundtrip": _STORES, "rollout": {STREAMQ: Rollouts}, "bulk": _STORES, "backlog": {STREAMQ: Waiting}}
