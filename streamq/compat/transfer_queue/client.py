"""The client methods, which work on `BatchMeta`s."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensordict import TensorDict, TensorDictBase

from streamq.compat import tags as tagging
from streamq.compat.tensordicts import Parser, from_tensordict
from streamq.compat.transfer_queue import kv
from streamq.compat.transfer_queue.batch_meta import BatchMeta
from streamq.compat.transfer_queue.jobs import Job, twins
from streamq.compat.transfer_queue.lifecycle import attached
from streamq.compat.transfer_queue.rows import as_key_error
from streamq.compat.transfer_queue.tasks import TaskCalls
from streamq.compat.unoffered import missing_member
from streamq.errors import UsageError, name_some
from streamq.inner.tables import Described, Tables


class TransferQueueClient(TaskCalls):
    """`get_client` gives one. Any thread and any event loop may use it. Each method has an `async_` twin."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise missing_member("TransferQueueClient", name)

    def close(self) -> None:
        """It holds nothing of its own. The module's `close` detaches the process, and may stop the engine."""

    def _kv_retrieve_meta(self, keys: list[str] | str, partition_id: str, create: bool = False) -> Job[BatchMeta]:
        """The keys' tags and common fields. It is empty if none of the keys exists, and an error if only some do."""
        keys = kv.key_list(keys)

        def finish(found: Described) -> BatchMeta:
            if len(found.absent) == len(keys):
                return BatchMeta()
            if found.absent:
                raise kv.MissingKeys(f"partition {partition_id!r} has no key {name_some(found.absent)}", found.absent)
            return BatchMeta._of(partition_id, keys, found, found.fields, bool(found.fields))

        if create:
            return Job(lambda tables: tables.put(partition_id, keys, {}, None, True), finish)
        return Job(lambda tables: tables.describe(partition_id, keys), finish)

    def _kv_retrieve_keys(self, global_indexes: list[int] | int, partition_id: str) -> Job[list[str | None]]:
        """The rows' keys, with None for each that has been cleared."""
        indexes = [global_indexes] if isinstance(global_indexes, int) else list(global_indexes)
        if not indexes:
            raise UsageError("the list of global_indexes is empty")
        return Job(
            lambda tables: tables.locate(partition_id, indexes),
            lambda keys: [None if key is None or key.startswith(kv.UNNAMED) else key for key in keys],
        )

    def _get_data(self, metadata: BatchMeta) -> Job[TensorDict]:
        """The rows' `field_names`."""
        rows, fields = metadata._place() if metadata and metadata.field_names else None, metadata.field_names

        async def get(tables: Tables) -> Any:
            return rows and await rows.get(tables, fields)

        return Job(get, kv.tensordict_maker())

    def _put(
        self,
        data: TensorDictBase,
        metadata: BatchMeta | None = None,
        partition_id: str | None = None,
        data_parser: Parser | None = None,
    ) -> Job[BatchMeta]:
        """Write fields to the rows of `metadata`, which gains them, or else to new rows of `partition_id`."""
        if metadata is None and partition_id is None:
            raise UsageError("give metadata, or a partition_id for new rows")
        if not (size := len(data if metadata is None else metadata)):
            raise UsageError("there are no rows to put")
        values = from_tensordict(data, size, data_parser)
        if metadata is not None:
            return _write(metadata, values)
        keys, partition = kv.unnamed_keys(size), str(partition_id)
        return Job(
            lambda tables: tables.put(partition, keys, values, None, True),
            lambda made: BatchMeta._of(partition, keys, made, values, True),
        )

    def _set_custom_meta(self, metadata: BatchMeta) -> Job[None]:
        """Write the tags that `update_custom_meta` has set."""
        jobs = [_write(part, {}) for part in metadata.chunk_by_partition()]

        async def write(tables: Tables) -> None:
            for job in jobs:
                await job.work(tables)

        return Job(write, lambda _: metadata._unsaved.clear())

    def _clear_samples(self, metadata: BatchMeta) -> Job[None]:
        places = [part._place() for part in metadata.chunk_by_partition()]

        async def clear(tables: Tables) -> None:
            for rows in places:
                await tables.delete(rows.partition, list(filter(None, await rows.located(tables))))

        return Job(clear)

    def _clear_partition(self, partition_id: str) -> Job[None]:
        """Remove its rows, what its tasks have consumed, and its name."""
        return Job(lambda tables: tables.drop(partition_id))

    def _get_partition_list(self) -> Job[list[str]]:
        return Job(Tables.names)

    def _kv_list(self, partition_id: str | None = None) -> Job[kv.Listing]:
        return kv._kv_list(partition_id)

    kv_retrieve_meta, async_kv_retrieve_meta = twins(_kv_retrieve_meta)
    kv_retrieve_keys, async_kv_retrieve_keys = twins(_kv_retrieve_keys)
    get_data, async_get_data = twins(_get_data)
    put, async_put = twins(_put)
    set_custom_meta, async_set_custom_meta = twins(_set_custom_meta)
    clear_samples, async_clear_samples = twins(_clear_samples)
    clear_partition, async_clear_partition = twins(_clear_partition)
    get_partition_list, async_get_partition_list = twins(_get_partition_list)
    kv_list, async_kv_list = twins(_kv_list)


_CLIENT = TransferQueueClient()


def get_client() -> TransferQueueClient:
    attached()
    return _CLIENT


def _write(meta: BatchMeta, values: dict[str, Any]) -> Job[BatchMeta]:
    rows, tags = meta._place(), None
    if meta._unsaved:
        pairs = zip(meta._ids(), meta.custom_meta, strict=True)
        tags = [tagging.stored({name: own[name] for name in meta._unsaved.get(row, ())}) for row, own in pairs]

    async def write(tables: Tables) -> None:
        with as_key_error():
            await tables.write(rows.partition, await rows.named(tables), values, tags, False)

    def finish(_: None) -> BatchMeta:
        meta._schemas |= dict.fromkeys(values)
        meta._unsaved = {}
        meta.production_status = meta.production_status | bool(values)  # Ray hands over read-only arrays
        return meta

    return Job(write, finish)
