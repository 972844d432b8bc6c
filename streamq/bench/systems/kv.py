"""TransferQueue's `async_kv_*` calls, as veRL makes them. The `client` is the module that serves them."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict

from streamq.bench.data import Columns, Rows, Sample
from streamq.bench.drivers import Buffer, Queue, Store


def rows_of(batch: TensorDict) -> Rows:
    return {name: col.unbind() if isinstance(col, torch.Tensor) else col.tolist() for name, col in batch.items()}


def one_row(sample: Sample) -> TensorDict:
    row = {name: v.unsqueeze(0) if isinstance(v, torch.Tensor) else NonTensorStack(v) for name, v in sample.items()}
    return TensorDict(row, batch_size=1)


class KVStore(Store):
    async def put(self, keys: list[str], columns: Columns) -> None:
        await self.client.async_kv_batch_put(keys, "kv_table", TensorDict(columns, batch_size=len(keys)))

    async def get(self, keys: list[str]) -> TensorDict:
        return await self.client.async_kv_batch_get(keys, "kv_table")

    async def delete(self, keys: list[str]) -> None:
        await self.client.async_kv_clear(keys, "kv_table")

    def rows(self, batch: TensorDict) -> Rows:
        return rows_of(batch)


class KVQueue(Queue):
    """The reader is handed the keys as their puts return, so neither system pays for a listing."""

    async def open(self, stack: AsyncExitStack) -> None:
        self._keys: list[str] = []
        self._batches: asyncio.Queue[list[str]] = asyncio.Queue()

    def prepare(self, sample: Sample) -> TensorDict:
        return one_row(sample)

    async def put(self, key: str, prepared: TensorDict) -> None:
        await self.client.async_kv_batch_put([key], "kv_rollouts", prepared, [{"status": "success", "global_steps": 1}])
        self._keys.append(key)
        if len(self._keys) == self.batch_size:
            self._batches.put_nowait(self._keys)
            self._keys = []

    async def take(self) -> tuple[list[str], TensorDict]:
        keys = await self._batches.get()
        return keys, await self.client.async_kv_batch_get(keys, "kv_rollouts")

    async def free(self, batches: list[tuple[list[str], TensorDict]]) -> None:
        await asyncio.gather(*(self.client.async_kv_clear(keys, "kv_rollouts") for keys, _ in batches))

    def rows(self, batch: tuple[list[str], TensorDict]) -> Rows:
        return rows_of(batch[1])


class KVBuffer(Buffer):
    def prepare(self, sample: Sample) -> TensorDict:
        return one_row(sample)

    async def put(self, key: str, prepared: TensorDict) -> str:
        await self.client.async_kv_batch_put([key], "kv_samples", prepared, [{"status": "success", "global_steps": 1}])
        return key

    async def read(self, wanted: list[list[str]], fields: list[str]) -> list[TensorDict]:
        batches = []
        for keys in wanted:
            batches.append(await self.client.async_kv_batch_get(keys, "kv_samples"))
            await self.client.async_kv_clear(keys, "kv_samples")
        return batches

    def rows(self, batch: TensorDict) -> Rows:
        return rows_of(batch)


def drivers(label: str, tq: Any) -> dict[str, dict[str, Any]]:
    return {
        "kv_roundtrip": {label: lambda _, *arguments: KVStore(tq, *arguments)},
        "kv_rollout": {label: lambda _, *arguments: KVQueue(tq, *arguments)},
    }
