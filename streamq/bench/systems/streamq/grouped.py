"""streamq with groups, staleness and data-parallel ranks."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from streamq.bench import data
from streamq.bench.data import GROUP_SIZE, RANKS, TRAJECTORY_BYTES_MAX, TRAJECTORY_FIELDS, Rows, Sample
from streamq.bench.drivers import Backlog, Queue
from streamq.bench.systems import STREAMQ
from streamq.bench.systems.streamq import Rollouts, host_slot, start, stream_names

OPTIONS = {"group_by": "group", "group_size": GROUP_SIZE, "max_staleness": 2, "length_field": "responses"}


class Ranks:
    """A stream and one consumer for each rank."""

    def __init__(self, fields: list[str], batch_size: int, slots: int, sample_bytes: int, ack: str) -> None:
        self._fields, self._options = fields, OPTIONS | {"batch_size": batch_size, "world_size": RANKS, "ack": ack}
        self._slots = [[host_slot(batch_size // RANKS * sample_bytes) for _ in range(slots)] for _ in range(RANKS)]

    async def open(self, client: Any, stack: AsyncExitStack) -> None:
        self.stream = await client.stream(next(stream_names), tasks=["train"])
        self._consumers = [
            await stack.enter_async_context(
                self.stream.consume(self._fields, task="train", rank=rank, into=buffers, **self._options)
            )
            for rank, buffers in enumerate(map(client.register_buffers, self._slots))
        ]

    async def take(self) -> list[Any]:
        return await asyncio.gather(*map(anext, self._consumers))


class GroupedRollouts(Queue):
    """The policy's version advances after each round."""

    def __init__(self, client: Any, batch_size: int, batches_held: int) -> None:
        self._client, self._version = client, 0
        self._ranks = Ranks(TRAJECTORY_FIELDS, batch_size, batches_held, TRAJECTORY_BYTES_MAX, "manual")

    async def open(self, stack: AsyncExitStack) -> None:
        await self._ranks.open(self._client, stack)

    def prepare(self, sample: Sample) -> tuple[Sample, dict[str, str]]:
        return sample, {"group": data.group_of(sample["uid"])}

    async def put(self, key: str, prepared: tuple[Sample, dict[str, str]]) -> None:
        await self._ranks.stream.put(key, prepared[0], tags=prepared[1], version=self._version)

    async def take(self) -> list[Any]:
        return await self._ranks.take()

    async def free(self, batches: list[Any]) -> None:
        for shares in batches:
            await asyncio.gather(*(share.ack() for share in shares))
        self._version += 1
        await self._ranks.stream.advance(self._version)

    def rows(self, batch: list[Any]) -> Rows:
        return data.merged(batch, TRAJECTORY_FIELDS)


class GroupsWaiting(Backlog):
    """Each rank has a single slot, which leaves no room to fetch ahead."""

    def __init__(self, client: Any, fields: tuple[str, ...], batch_size: int) -> None:
        self._ranks = Ranks(list(fields), batch_size, slots=1, sample_bytes=128, ack="auto")

    async def open(self, stack: AsyncExitStack) -> None:
        client = await stack.enter_async_context(start())
        self.engine_pid = (await client.stats())["engine"]["pid"]
        await self._ranks.open(client, stack)

    async def fill(self, keys: list[str], columns: Rows) -> None:
        tags = [{"group": data.group_of(key)} for key in keys]
        await self._ranks.stream.put_many(keys, columns, tags=tags, version=0)

    async def put(self, key: str, sample: Sample) -> None:
        await self._ranks.stream.put(key, sample, tags={"group": data.group_of(key)}, version=0)

    async def next_batch(self) -> list[Any]:
        return await self._ranks.take()


def _queue(client: Any, grouped: bool, batch_size: int, batches_held: int) -> Queue:
    return (GroupedRollouts if grouped else Rollouts)(client, batch_size, batches_held)


DRIVERS = {"grouped_rollout": {STREAMQ: _queue}, "grouped_backlog": {STREAMQ: GroupsWaiting}}
