"""A task's batches as a torch dataset, and a loader for it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tensordict import TensorDict
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from streamq.compat.tensordicts import in_slices
from streamq.compat.transfer_queue.batch_meta import BatchMeta
from streamq.compat.transfer_queue.client import TransferQueueClient, get_client
from streamq.compat.transfer_queue.lifecycle import attached
from streamq.compat.transfer_queue.tasks import NoBatch
from streamq.inner.columns import check_integer, check_names

__all__ = ["StreamingDataLoader", "StreamingDataset", "chunk_batch_fn", "default_fetch_batch_fn"]
Batch = tuple[TensorDict, BatchMeta]
_POLL_S = 0.05


@dataclass(eq=False)
class StreamingDataset(IterableDataset[Batch]):
    """Yields micro-batches, each with its `BatchMeta`. It keeps its batches until `step`, and `reset` replays them."""

    config: Any  # not needed: a process finds its job's engine by itself
    batch_size: int
    micro_batch_size: int
    data_fields: list[str]
    partition_id: str
    task_name: str
    dp_rank: int
    should_check_consumption_status: bool = False  # whether to end once the task has consumed the partition
    fetch_batch_fn: Callable[..., tuple[TensorDict | None, BatchMeta]] | None = None
    process_batch_fn: Callable[..., Iterable[Batch]] | None = None
    buffer: list[Batch] = field(default_factory=list, init=False, repr=False)
    batch_index: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        check_integer(self.micro_batch_size, 1, "micro_batch_size must be a whole number, 1 or more")
        check_integer(
            len(check_names(self.data_fields, "field name")), 1, "the number of data_fields must be 1 or more"
        )
        check_integer(self.dp_rank, 0, "dp_rank must be a whole number, 0 or more")
        self.sampling_config = {"dp_rank": self.dp_rank, "task_name": self.task_name}

    def __iter__(self) -> Iterator[Batch]:
        if (worker := get_worker_info()) is not None and worker.id:
            return  # a loader's workers would all ask for the same `batch_index`, and each batch would come from each
        while self.batch_index < len(self.buffer) or self._fetch():
            self.batch_index += 1
            split = self.process_batch_fn or chunk_batch_fn
            yield from split(*self.buffer[self.batch_index - 1], micro_batch_size=self.micro_batch_size)

    def reset(self) -> None:
        self.batch_index = 0

    def step(self, partition_id: str) -> None:
        self.partition_id, self.buffer, self.batch_index = partition_id, [], 0

    def _fetch(self) -> bool:
        """Wait for one more batch, unless there will be none."""
        client, fetch = get_client(), self.fetch_batch_fn or default_fetch_batch_fn
        names = "data_fields", "batch_size", "partition_id", "task_name", "sampling_config", "batch_index"
        while True:
            # Rows that a quicker rank of this `dp_rank` has consumed are still to come here, so it asks once more.
            is_last = self.should_check_consumption_status and client.check_consumption_status(
                self.task_name, self.partition_id
            )
            if is_last and attached().conventions.sampler == "SequentialSampler":
                return False
            try:
                data, meta = fetch(tq_client=client, **{name: getattr(self, name) for name in names})
            except NoBatch:
                if is_last:
                    return False
                raise
            if data is not None:
                self.buffer.append((data, meta))
                return True
            if is_last:
                return False
            time.sleep(_POLL_S)


def default_fetch_batch_fn(
    tq_client: TransferQueueClient,
    data_fields: list[str],
    batch_size: int,
    partition_id: str,
    task_name: str,
    sampling_config: dict[str, Any],
    batch_index: int,
) -> tuple[TensorDict | None, BatchMeta]:
    sampling = sampling_config | {"batch_index": batch_index}
    meta = tq_client.get_meta(data_fields, batch_size, partition_id, "fetch", task_name, sampling)
    return tq_client.get_data(meta) if meta else None, meta


def chunk_batch_fn(td: TensorDict, batch_meta: BatchMeta, micro_batch_size: int = 1) -> list[Batch]:
    slices = [slice(first, first + micro_batch_size) for first in range(0, len(td), micro_batch_size)]
    return [(data, batch_meta[rows]) for data, rows in zip(in_slices(td, slices), slices, strict=True)]


class StreamingDataLoader(DataLoader[Batch]):
    """It takes `DataLoader`'s options, and gives the dataset's micro-batches as they are."""

    dataset: StreamingDataset

    def __init__(self, dataset: StreamingDataset, num_workers: int = 0, collate_fn: Any = None, **options: Any) -> None:
        super().__init__(dataset, None, num_workers=num_workers, collate_fn=collate_fn or _unchanged, **options)

    def reset(self) -> None:
        self.dataset.reset()

    def step(self, partition_id: str) -> None:
        self.dataset.step(partition_id)

    def get_buffer(self) -> list[Batch]:
        return self.dataset.buffer


def _unchanged(batch: Any) -> Any:
    return batch
