"""streamq on its shared-memory path, with the engine in a process of its own."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any

import numpy as np
import torch

import streamq
from streamq.bench.data import TRAJECTORY_BYTES_MAX, TRAJECTORY_FIELDS, Columns, Rows, Sample
from streamq.bench.drivers import Backlog, Buffer, Queue, Store
from streamq.bench.heavy import SHAPES
from streamq.bench.systems import IN_PLACE, STREAMQ

start = partial(streamq.start, memory="2GiB")
stream_names = (f"stream-{number}" for number in count())


def host_slot(size: int) -> torch.Tensor:
    return torch.from_numpy(np.ones(size + (1 << 20), np.uint8))  # with room for offsets


class Landing(Store):
    """Two copies: into shared memory, and into the reader's buffer."""

    async def open(self, stack: AsyncExitStack) -> None:
        self._slot = host_slot(sum(column.nbytes for column in self.like.values()))
        self._stream = await self.client.stream("table", keep=True)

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


@dataclass(eq=False)
class Rollouts(Queue):
    """One that may hold no batch only puts."""

    fields: Sequence[str] = tuple(TRAJECTORY_FIELDS)
    name: str = field(default_factory=stream_names.__next__)
    _SAMPLE_BYTES, _ACK = TRAJECTORY_BYTES_MAX, "manual"

    async def open(self, stack: AsyncExitStack) -> None:
        self._stream = await self.client.stream(self.name, tasks=["train"])
        if self.batches_held:
            self._batches = await self._consume(stack, self.batch_size)

    async def _consume(self, stack: AsyncExitStack, share: int, **options: Any) -> Any:
        """A consumer with slots for its `share` of each batch."""
        slots = self.client.register_buffers([host_slot(share * self._SAMPLE_BYTES) for _ in range(self.batches_held)])
        options |= {"task": "train", "batch_size": self.batch_size, "ack": self._ACK}
        return await stack.enter_async_context(self._stream.consume(self.fields, into=slots, **options))

    async def put(self, key: str, prepared: Sample) -> None:
        await self._stream.put(key, prepared)

    async def take(self) -> Any:
        return await anext(self._batches)

    async def free(self, batches: list[Any]) -> None:
        for batch in batches:
            await batch.ack()


class Waiting(Rollouts, Backlog):
    """It is given a single slot, which leaves no room to fetch ahead."""

    _SAMPLE_BYTES, _ACK = 128, "auto"

    async def open(self, stack: AsyncExitStack) -> None:
        self.client = await stack.enter_async_context(start())
        self.engine_pid = (await self.client.stats())["engine"]["pid"]
        await super().open(stack)

    async def fill(self, keys: list[str], columns: Rows) -> None:
        await self._stream.put_many(keys, columns)


class Samples(Buffer):
    """The default batches, which are private. The consumer joins after the last put, so nothing is read early."""

    async def open(self, stack: AsyncExitStack) -> None:
        self._stream = await self.client.stream("samples", tasks=["train"])

    async def put(self, key: str, prepared: Sample) -> None:
        await self._stream.put(key, prepared)

    async def read(self, wanted: list[list[None]], fields: list[str]) -> list[Rows]:
        built = list[Rows]()
        async with self._stream.consume(fields, task="train", batch_size=len(wanted[0]), ack="manual") as batches:
            for _ in wanted:
                batch = await anext(batches)
                built.append({name: batch[name] for name in fields})
                await batch.ack()
        return built

    async def held_bytes(self) -> int:
        return (await self.client.stats())["memory"]["used_bytes"]


_STORES = {STREAMQ: Landing, f"{STREAMQ}, `copy=False`": Viewing, IN_PLACE: InPlace}
DRIVERS: dict[str, dict[str, Any]] = {
    "roundtrip": _STORES,
    "rollout": {STREAMQ: Rollouts},
    "bulk": _STORES,
    "backlog": {STREAMQ: Waiting},
}
DRIVERS |= {name: {STREAMQ: Samples} for name in SHAPES}
