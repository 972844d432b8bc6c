"""Ray's object store. Values go as NumPy arrays, which Ray reads without a copy, and references travel for free."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle
from typing import Any

import numpy as np
import ray

from streamq.bench.data import TENSOR_FIELDS, TRAJECTORY_BYTES_MAX, VALUE_FIELDS, Columns, Rows, Sample, by_field
from streamq.bench.drivers import Buffer, Queue, Space, Store, arrays_like
from streamq.bench.heavy import SHAPES
from streamq.bench.systems import RAY


@asynccontextmanager
async def start(**options: Any) -> AsyncIterator[None]:
    # The CPUs are only scheduling tokens, of which each of TransferQueue's actors takes one.
    ray.init(
        address="local",
        num_cpus=4,
        include_dashboard=False,
        object_store_memory=2 << 30,
        _temp_dir=os.getcwd(),
        **options,
    )
    try:
        yield
    finally:
        ray.shutdown()


class RayStore(Store):
    """One object holds the whole batch."""

    async def open(self, stack: AsyncExitStack) -> None:
        self._landed = arrays_like(self.like)

    async def put(self, keys: list[str], columns: Columns) -> None:
        self._reference = ray.put({name: column.numpy() for name, column in columns.items()})

    async def get(self, keys: list[str]) -> dict[str, np.ndarray]:
        for name, column in ray.get(self._reference).items():
            np.copyto(self._landed[name], column)
        return self._landed

    async def delete(self, keys: list[str]) -> None:
        del self._reference


class RayQueue(Queue):
    """One object per trajectory."""

    async def open(self, stack: AsyncExitStack) -> None:
        self._references: asyncio.Queue[ray.ObjectRef] = asyncio.Queue()
        self._slots = cycle(np.ones((self.batches_held, self.batch_size * TRAJECTORY_BYTES_MAX), np.uint8))

    def prepare(self, sample: Sample) -> Sample:
        return sample | {name: sample[name].numpy() for name in TENSOR_FIELDS}

    async def put(self, key: str, prepared: Sample) -> None:
        self._references.put_nowait(ray.put(prepared))

    async def take(self) -> dict[str, Any]:
        samples = ray.get([await self._references.get() for _ in range(self.batch_size)])
        batch: dict[str, Any] = {name: [sample[name] for sample in samples] for name in VALUE_FIELDS}
        space = next(self._slots)
        for name in TENSOR_FIELDS:
            rows = [sample[name] for sample in samples]
            ends = np.cumsum([len(row) for row in rows])
            size = ends[-1] * rows[0].itemsize
            batch[name] = np.concatenate(rows, out=space[:size].view(rows[0].dtype)), ends
            space = space[size + -size % 64 :]
        return batch

    async def free(self, batches: list[Any]) -> None:
        """`take` has dropped the references, which frees the objects."""

    def rows(self, batch: dict[str, Any]) -> Rows:
        return batch | {name: np.split(batch[name][0], batch[name][1][:-1]) for name in TENSOR_FIELDS}


class RayBuffer(Buffer):
    """One object per sample. Its arrays are copied out one by one, and not joined into columns."""

    async def open(self, stack: AsyncExitStack) -> None:
        self._landed = Space(self.room_bytes)

    def prepare(self, sample: Sample) -> Sample:
        return _with_arrays(sample, np.asarray)

    async def put(self, key: str, prepared: Sample) -> ray.ObjectRef:
        return ray.put(prepared)

    async def read(self, wanted: list[list[ray.ObjectRef]], fields: list[str]) -> list[Rows]:
        self._landed.used, batches = 0, []
        while wanted:
            batches.append(by_field([_with_arrays(sample, self._landed.copy) for sample in ray.get(wanted.pop())]))
        return batches


def _with_arrays(value: Any, convert: Callable[[Any], np.ndarray]) -> Any:
    if isinstance(value, dict):
        return {name: _with_arrays(item, convert) for name, item in value.items()}
    return convert(value) if hasattr(value, "dtype") else value


DRIVERS: dict[str, dict[str, Any]] = {"roundtrip": {RAY: RayStore}, "rollout": {RAY: RayQueue}, "bulk": {RAY: RayStore}}
DRIVERS |= {name: {RAY: RayBuffer} for name in SHAPES}
