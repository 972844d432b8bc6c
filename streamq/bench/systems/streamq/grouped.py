"""streamq with groups, staleness and data-parallel ranks."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from streamq.bench import data
from streamq.bench.data import GROUP_SIZE, RANKS, Rows, Sample
from streamq.bench.drivers import Queue
from streamq.bench.systems import STREAMQ
from streamq.bench.systems.streamq import Rollouts, Waiting, start  # noqa: F401 - the worker calls it

OPTIONS = {"group_by": "group", "group_size": GROUP_SIZE, "max_staleness": 2, "length_field": "responses"}


class GroupedRollouts(Rollouts):
    """One consumer for each rank. The policy's version advances after each round."""

    _version = 0

    async def _consume(self, stack: AsyncExitStack, share: int, **options: Any) -> list[Any]:
        consume = super()._consume
        return [await consume(stack, share // RANKS, rank=rank, world_size=RANKS, **OPTIONS) for rank in range(RANKS)]

    def prepare(self, sample: Sample) -> tuple[Sample, dict[str, str]]:
        return sample, {"group": data.group_of(sample["uid"])}

    async def put(self, key: str, prepared: Any) -> None:
        await self._stream.put(key, prepared[0], tags=prepared[1], version=self._version)

    async def take(self) -> list[Any]:
        return await asyncio.gather(*map(anext, self._batches))

    async def free(self, batches: list[Any]) -> None:
        for shares in batches:
            await asyncio.gather(*(share.ack() for share in shares))
        self._version += 1
        await self._stream.advance(self._version)

    def rows(self, batch: list[Any]) -> Rows:
        return data.merged(batch, self.fields)


class GroupsWaiting(Waiting, GroupedRollouts):
    async def fill(self, keys: list[str], columns: Rows) -> None:
        tags = [{"group": data.group_of(key)} for key in keys]
        await self._stream.put_many(keys, columns, tags=tags, version=0)

    async def put(self, key: str, prepared: Sample) -> None:
        await self._stream.put(key, prepared, tags={"group": data.group_of(key)}, version=0)


def _queue(client: Any, grouped: bool, batch_size: int, batches_held: int) -> Queue:
    return (GroupedRollouts if grouped else Rollouts)(client, batch_size, batches_held)


DRIVERS = {"grouped_rollout": {STREAMQ: _queue}, "grouped_backlog": {STREAMQ: GroupsWaiting}}
