"""TransferQueue with its default storage, through the native async client, which makes fewer calls than `kv_*`.

Its `get_data` allocates a private result, so that counts as the reader's buffer and no further copy is charged.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from uuid import uuid4

import transfer_queue as tq
from omegaconf import OmegaConf
from ray import get, get_actor
from tensordict import TensorDict

from streamq.bench.data import TRAJECTORY_FIELDS, Columns, Rows, Sample
from streamq.bench.drivers import Queue, Store
from streamq.bench.heavy import SHAPES
from streamq.bench.systems import TRANSFER_QUEUE, TRANSFER_QUEUE_KV, kv, ray

POLL_INTERVAL_S = 0.1  # faster polling takes time from the puts
ONE_UNIT = {"SimpleStorage": {"num_data_storage_units": 1}}


@asynccontextmanager
async def start(backend: dict[str, Any] = ONE_UNIT, **ray_options: Any) -> AsyncIterator[tq.TransferQueueClient]:
    """The servers end with the sandbox: `tq.close` would spend many seconds on stopping an openYuanrong worker."""
    async with ray.start(**ray_options):
        # Without polling mode, a request for a batch that is not ready puts the controller to sleep for seconds.
        tq.init(OmegaConf.create({"controller": {"polling_mode": True}, "backend": backend}))
        yield tq.get_client()


def contact() -> Any:
    """Where the servers are: what `tq.init` fetches in a process that attaches."""
    return get(get_actor("TransferQueueController", "transfer_queue").get_config.remote())


def client_of(contact: Any) -> tq.TransferQueueClient:
    client = tq.TransferQueueClient(f"reader-{uuid4().hex}", contact.controller.zmq_info)
    client.initialize_storage_manager("SimpleStorage", contact.backend.SimpleStorage)
    return client


class TransferQueueStore(Store):
    """The reader is handed the writer's metadata, which saves it a look-up."""

    async def put(self, keys: list[str], columns: Columns) -> None:
        self.meta = await self.client.async_put(TensorDict(columns, batch_size=len(keys)), partition_id="table")

    async def get(self, keys: list[str]) -> TensorDict:
        return await self.client.async_get_data(self.meta)

    async def delete(self, keys: list[str]) -> None:
        await self.client.async_clear_partition("table")

    def rows(self, batch: TensorDict) -> Rows:
        return kv.rows_of(batch)


class TransferQueueQueue(Queue):
    def prepare(self, sample: Sample) -> TensorDict:
        return kv.one_row(sample)

    async def put(self, key: str, prepared: TensorDict) -> None:
        await self.client.async_put(prepared, partition_id="rollouts")

    async def take(self) -> tuple[tq.BatchMeta, TensorDict]:
        while True:
            meta = await self.client.async_get_meta(TRAJECTORY_FIELDS, self.batch_size, "rollouts", task_name="train")
            if meta.size:
                return meta, await self.client.async_get_data(meta)
            await asyncio.sleep(POLL_INTERVAL_S)

    async def free(self, batches: list[tuple[tq.BatchMeta, TensorDict]]) -> None:
        await asyncio.gather(*(self.client.async_clear_samples(meta) for meta, _ in batches))

    def rows(self, batch: tuple[tq.BatchMeta, TensorDict]) -> Rows:
        return kv.rows_of(batch[1])


class TransferQueueBuffer(kv.KVBuffer):
    """The reader is handed the writer's metadata, which saves it a look-up."""

    async def put(self, key: str, prepared: TensorDict) -> tq.BatchMeta:
        return await self.client.async_put(prepared, partition_id="samples")

    async def read(self, wanted: list[list[tq.BatchMeta]], fields: list[str]) -> list[TensorDict]:
        batches = []
        for meta in map(tq.BatchMeta.concat, wanted):
            batches.append(await self.client.async_get_data(meta))
            await self.client.async_clear_samples(meta)
        return batches


def drivers(label: str) -> dict[str, dict[str, Any]]:
    stores = {workload: {label: TransferQueueStore} for workload in ("roundtrip", "bulk", "backend")}
    queues = {workload: {label: TransferQueueQueue} for workload in ("rollout", "durable")}
    return stores | queues | {name: {label: TransferQueueBuffer} for name in SHAPES} | kv.drivers(label, tq)


DRIVERS = drivers(TRANSFER_QUEUE)
for _name in SHAPES:
    DRIVERS[_name][TRANSFER_QUEUE_KV] = lambda _, *arguments: kv.KVBuffer(tq, *arguments)
