"""What a system implements to take part in a workload. The workloads own the clock, so its boundaries are shared."""

from abc import ABC, abstractmethod
from contextlib import AsyncExitStack
from typing import Any

import numpy as np

from benchmarks.data import Columns, Rows, Sample


class Driver:
    async def open(self, stack: AsyncExitStack) -> None:
        """Any set-up that has to wait. What is pushed on `stack` is closed after the measurement."""


class Store(Driver, ABC):
    """Random access, made from `(client, like)`: columns of the shape to come. Only `put` and `get` are timed."""

    producing_s = 0.0
    """The part of the last `put` that went on producing the data, which no system is charged for."""

    @abstractmethod
    async def put(self, keys: list[str], columns: Columns) -> None: ...

    @abstractmethod
    async def get(self, keys: list[str]) -> Any:
        """Reads all fields into memory that the reader owns, in the system's own batch type."""

    @abstractmethod
    async def delete(self, keys: list[str]) -> None: ...

    def rows(self, batch: Any) -> Rows:
        return batch


class Queue(Driver, ABC):
    """Streaming, made from `(client, batch_size, batches_held)`. Only `put`, `take` and `free` are timed."""

    def prepare(self, sample: Sample) -> Any:
        """The sample in the form that the system's `put` takes."""
        return sample

    @abstractmethod
    async def put(self, key: str, prepared: Any) -> None: ...

    @abstractmethod
    async def take(self) -> Any:
        """Waits for the next batch, laid out by column in memory that the reader owns until `free`."""

    @abstractmethod
    async def free(self, batches: list[Any]) -> None: ...

    def rows(self, batch: Any) -> Rows:
        return batch


class Backlog(Driver, ABC):
    """A fresh engine and a consumer, made from `(client, fields, batch_size)`. `fill` is not timed."""

    engine_pid: int

    @abstractmethod
    async def fill(self, keys: list[str], columns: Columns) -> None: ...

    @abstractmethod
    async def put(self, key: str, sample: Sample) -> None: ...

    @abstractmethod
    async def next_batch(self) -> Any:
        """Frees the previous batch and fetches the oldest samples. Nothing may be fetched ahead."""


def arrays_like(columns: Columns) -> dict[str, np.ndarray]:
    """Warm buffers for a reader of `columns`."""
    return {name: np.full_like(column.numpy(), -1) for name, column in columns.items()}
