"""What a system implements to take part in a workload. The workloads own the clock, so its boundaries are shared."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from streamq.bench.data import ChunkRows, Columns, Payload, Rows, Sample, check_rows


@dataclass(eq=False)
class Driver:
    client: Any  # what its system's `start` gave

    async def open(self, stack: AsyncExitStack) -> None:
        """Any set-up that has to wait. What is pushed on `stack` is closed after the measurement."""

    def rows(self, batch: Any) -> Rows:
        return batch


@dataclass(eq=False)
class Store(Driver, ABC):
    """Random access. Only `put` and `get` are timed."""

    like: Columns  # of the shape to come
    producing_s = 0.0
    """The part of the last `put` that went on producing the data, which no system is charged for."""

    @abstractmethod
    async def put(self, keys: list[str], columns: Columns) -> None: ...

    @abstractmethod
    async def get(self, keys: list[str]) -> Any:
        """Reads all fields into memory that the reader owns, in the system's own batch type."""

    @abstractmethod
    async def delete(self, keys: list[str]) -> None: ...


@dataclass(eq=False)
class Queue(Driver, ABC):
    """Streaming. Only `put`, `take` and `free` are timed."""

    batch_size: int
    batches_held: int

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


@dataclass(eq=False)
class Buffer(Driver, ABC):
    """Samples that are all put, and then all read. Only `put` and `read` are timed."""

    room_bytes: int  # that a round's samples fit in

    def prepare(self, sample: Sample) -> Any:
        """The sample in the form that the system's `put` takes."""
        return sample

    def begin(self) -> None:
        """Called before the puts of each round."""

    @abstractmethod
    async def put(self, key: str, prepared: Any) -> Any:
        """Gives a receipt: what a reader needs to find the sample. Handing it over is not timed."""

    @abstractmethod
    async def read(self, wanted: list[list[Any]], fields: list[str]) -> list[Any]:
        """Reads each batch of receipts into memory that the reader owns, builds every column, and frees the samples."""

    async def held_bytes(self) -> int | None:
        """The memory that its stored samples take, if the system can tell."""
        return None


class Backlog(Queue):
    """A fresh engine and a consumer. `take` frees the batch before, and fetches nothing ahead. `fill` is not timed."""

    fields: Sequence[str]
    engine_pid: int

    @abstractmethod
    async def fill(self, keys: list[str], columns: Rows) -> None: ...


@dataclass(eq=False)
class Spool(Driver, ABC):
    """More data than memory. It is all written, then all read, then cleared."""

    budget_bytes: int

    @abstractmethod
    async def write(self, chunk: np.ndarray) -> None:
        """Stores one sample for each row."""

    @abstractmethod
    async def on_disk_bytes(self) -> int:
        """How much of the data has left the system's memory."""

    @abstractmethod
    def read(self) -> AsyncIterator[ChunkRows]:
        """Every chunk, in memory that the reader owns until it asks for the next."""

    @abstractmethod
    async def clear(self) -> None: ...

    def pids(self) -> list[int]:
        """The processes that store the data."""
        return []


@dataclass(eq=False)
class Mover(Driver, ABC):
    """Moves batches to or from `device`; card-to-card ones come from `source`. Only `move` is timed."""

    device: torch.device
    source: torch.device
    bytes_max: int
    paths: set[str] = field(default_factory=set)  # that the system says it took

    @abstractmethod
    async def stage(self, payload: Payload) -> None:
        """Places the payload where the move starts."""

    @abstractmethod
    async def move(self) -> Any: ...

    async def check(self, payload: Payload, moved: Any) -> None:
        check_rows(payload.rows, moved)

    def empty(self, device: torch.device, spare_bytes: int = 0) -> torch.Tensor:
        return torch.empty(self.bytes_max + spare_bytes, dtype=torch.uint8, device=device)


class Space:
    """Warm memory that arrays are copied into, one after the other."""

    def __init__(self, nbytes: int) -> None:
        self.memory, self.used = np.ones(nbytes, np.uint8), 0

    def copy(self, array: np.ndarray) -> np.ndarray:
        copied = np.ndarray(array.shape, array.dtype, self.memory, self.used)
        np.copyto(copied, array)
        self.used += array.nbytes + -array.nbytes % 64
        return copied


def arrays_like(columns: Columns) -> dict[str, np.ndarray]:
    """Warm buffers for a reader of `columns`."""
    return {name: np.full_like(column.numpy(), -1) for name, column in columns.items()}
