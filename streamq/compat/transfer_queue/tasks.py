"""The client methods with which tasks take batches, and ask how far a partition has got."""

from __future__ import annotations

import uuid
from typing import Any

import torch

from streamq.compat.conventions import Conventions
from streamq.compat.transfer_queue import kv
from streamq.compat.transfer_queue.batch_meta import BatchMeta
from streamq.compat.transfer_queue.jobs import Job, twins
from streamq.compat.transfer_queue.kv import Refused
from streamq.compat.transfer_queue.lifecycle import attached
from streamq.errors import SampleNotFound, Timeout
from streamq.inner.columns import check_integer, check_names
from streamq.inner.jobs import SHARED_TICKET
from streamq.inner.tables import Census, Tables

Status = tuple[torch.Tensor | None, torch.Tensor | None]


class NoBatch(Timeout, RuntimeError):
    """TransferQueue's callers expect a RuntimeError."""


class TaskCalls:
    def _get_meta(
        self,
        data_fields: list[str],
        batch_size: int,
        partition_id: str,
        mode: str = "fetch",
        task_name: str | None = None,
        sampling_config: dict[str, Any] | None = None,
    ) -> Job[BatchMeta]:
        """`fetch` consumes the task's next batch, `force_fetch` lists every row, and `insert` makes empty rows."""
        fields = check_names(data_fields, "field name")
        if mode == "force_fetch":
            return Job(lambda tables: _every_row(tables, partition_id, fields))
        size = check_integer(batch_size, 1, "batch_size must be a whole number, 1 or more", Refused)
        if mode == "fetch":
            return _fetch(partition_id, fields, size, task_name, sampling_config or {})
        if mode != "insert":
            raise Refused(f"mode is 'fetch', 'force_fetch' or 'insert', not {mode!r:.80}")
        keys = kv.unnamed_keys(size)
        return Job(
            lambda tables: tables.put(partition_id, keys, {}, None, True),
            lambda made: BatchMeta._of(partition_id, keys, made, fields, False),
        )

    def _get_consumption_status(self, task_name: str, partition_id: str) -> Job[Status]:
        """The partition's indexes, and 1 for each that the task has consumed. Both are None for an unknown one."""
        expected = attached().conventions.expected

        def finish(census: Census | None) -> Status:
            return (None, None) if census is None else _status(census, _flags(census.claimed), expected)

        return Job(lambda tables: tables.survey(partition_id, [], task_name), finish)

    def _get_production_status(self, data_fields: list[str], partition_id: str) -> Job[Status]:
        """The indexes, and a row of flags for each. Both are None if one of the fields has never been written."""
        fields, expected = check_names(data_fields, "field name"), attached().conventions.expected

        def finish(census: Census | None) -> Status:
            if census is None or not fields or census.written.keys() != set(fields):
                return None, None
            return _status(census, _flags(list(census.written.values())).T, expected)

        return Job(lambda tables: tables.survey(partition_id, fields, None), finish)

    def _check_consumption_status(self, task_name: str, partition_id: str) -> Job[bool]:
        """Whether the partition has rows, and the task has consumed them all."""
        job = self._get_consumption_status(task_name, partition_id)
        return Job(job.work, lambda census: _are_all_set(job.finish(census)) and bool(census.indexes))

    def _check_production_status(self, data_fields: list[str], partition_id: str) -> Job[bool]:
        job = self._get_production_status(data_fields, partition_id)
        return Job(job.work, lambda census: _are_all_set(job.finish(census)))

    def _reset_consumption(self, partition_id: str, task_name: str | None = None) -> Job[bool]:
        """Let a task, or every task, consume the partition again."""
        return Job(lambda tables: tables.unclaim(partition_id, task_name), lambda _: True)

    get_meta, async_get_meta = twins(_get_meta)
    get_consumption_status, async_get_consumption_status = twins(_get_consumption_status)
    get_production_status, async_get_production_status = twins(_get_production_status)
    check_consumption_status, async_check_consumption_status = twins(_check_consumption_status)
    check_production_status, async_check_production_status = twins(_check_production_status)
    reset_consumption, async_reset_consumption = twins(_reset_consumption)


def _fetch(partition: str, fields: list[str], size: int, task: str | None, sampling: dict[str, Any]) -> Job[BatchMeta]:
    rules = attached().conventions
    if task is None:
        raise Refused("give a task_name, under which the rows will count as consumed")
    if size % rules.group:
        raise Refused(f"batch_size={size} is not a multiple of n_samples_per_prompt={rules.group}")
    ticket, timeout = _ticket(rules, sampling), None if rules.polling_mode else rules.patience_s

    async def claim(tables: Tables) -> BatchMeta:
        try:
            keys, found = await tables.claim(partition, task, ticket, fields, size, rules.group, timeout)
        except Timeout as error:
            raise NoBatch(
                f"in partition {partition!r}, {error}: raise TQ_CONTROLLER_GET_METADATA_TIMEOUT to wait longer, or set "
                "controller.polling_mode to get an empty BatchMeta"
            ) from None
        except SampleNotFound as error:
            raise Refused(f"in partition {partition!r}, {error}") from None
        return BatchMeta._of(partition, keys, found, fields, True) if keys else BatchMeta()

    return Job(claim)


def _ticket(rules: Conventions, sampling: dict[str, Any]) -> str:
    """Callers with the same ticket get the same batch."""
    rank, batch = sampling.get("dp_rank"), sampling.get("batch_index")
    if rules.sampler == "RankAwareSampler" and (rank is None or batch is None or rank < 0):
        raise Refused("RankAwareSampler needs a sampling_config with a dp_rank of 0 or more, and a batch_index")
    is_shared = rules.sampler != "SequentialSampler" and rank is not None and batch is not None
    return f"{rank}{SHARED_TICKET}{batch}" if is_shared else uuid.uuid4().hex


async def _every_row(tables: Tables, partition: str, fields: list[str]) -> BatchMeta:
    if (census := await tables.survey(partition, fields, None)) is None:
        raise Refused(f"there is no partition {partition!r}: get_partition_list() lists those there are")
    while True:
        located = await tables.locate(partition, census.indexes)
        found = await tables.describe(partition, keys := list(filter(None, located)))
        if not found.absent:  # or else some were cleared between the two answers
            break
    flags = list(census.written.values()) or [[False] * len(located)]
    ready = [all(row) for key, *row in zip(located, *flags, strict=True) if key]
    return BatchMeta._of(partition, keys, found, [name for name, has in census.written.items() if any(has)], ready)


def _flags(values: list[Any]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int8, device="cpu")


def _status(census: Census, flags: torch.Tensor, expected: int) -> Status:
    """Rows that are expected, and have not come, follow the others. They have no index yet, and show -1."""
    awaited = max(expected - census.created, 0)
    indexes = torch.tensor(census.indexes + [-1] * awaited, dtype=torch.int64, device="cpu")
    return indexes, torch.cat([flags, flags.new_zeros(awaited, *flags.shape[1:])])


def _are_all_set(status: Status) -> bool:
    return status[1] is not None and bool(status[1].all())
