"""The client methods, which work on `BatchMeta`s."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Any

from tensordict import TensorDict, TensorDictBase

from streamq.compat import tags as tagging
from streamq.compat.tensordicts import Parser, from_tensordict, to_tensordict
from streamq.compat.transfer_queue import kv
from streamq.compat.transfer_queue.jobs import Job, twins
from streamq.compat.transfer_queue.lifecycle import attached
from streamq.compat.transfer_queue.metadata import BatchMeta, index_of, key_of
from streamq.compat.unoffered import missing_member
from streamq.errors import SampleNotFound, UsageError, name_some
from streamq.inner.tables import Described, Tables


class StorageKeyNotFoundError(SampleNotFound, KeyError):
    """A row of a `BatchMeta` has been cleared."""

    __str__ = SampleNotFound.__str__


class TransferQueueClient:
    """`get_client` gives one. Any thread and any event loop may use it. Each method has an `async_` twin."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise missing_member("TransferQueueClient", name)

    def _kv_retrieve_meta(self, keys: list[str] | str, partition_id: str, create: bool = False) -> Job[BatchMeta]:
        """The keys' tags and common fields. It is empty if none of the keys exists, and an error if only some do."""
        keys = kv.key_list(keys)

        def finish(found: Described) -> BatchMeta:
            if len(found.absent) == len(keys):
                return BatchMeta()
            if found.absent:
                raise kv.MissingKeys(f"partition {partition_id!r} has no key {name_some(found.absent)}", found.absent)
            tagging.restore(found.tags)
            meta = BatchMeta(map(index_of, keys), [partition_id] * len(keys), field_names=found.fields)
            meta.custom_meta = found.tags
            return meta

        if create:
            return Job(lambda tables: tables.put(partition_id, keys, {}, None, True), finish)
        return Job(lambda tables: tables.describe(partition_id, keys), finish)

    def _kv_retrieve_keys(self, global_indexes: list[int] | int, partition_id: str) -> Job[list[str | None]]:
        """The rows' keys, with None for each that has been cleared."""
        indexes = [global_indexes] if isinstance(global_indexes, int) else global_indexes
        keys = kv.key_list(list(map(key_of, indexes)))

        def finish(found: Described) -> list[str | None]:
            absent = set(found.absent)
            return [None if key in absent or key.startswith(kv.UNNAMED) else key for key in keys]

        return Job(lambda tables: tables.describe(partition_id, keys), finish)

    def _get_data(self, metadata: BatchMeta) -> Job[TensorDict]:
        """The rows' `field_names`."""
        place = _place(metadata) if metadata and metadata.field_names else None

        async def get(tables: Tables) -> Any:
            try:
                return place and await tables.get(*place, metadata.field_names, if_common=False)
            except SampleNotFound as error:
                raise StorageKeyNotFoundError(str(error), error.keys) from None

        return Job(get, lambda found: to_tensordict(*found) if found else TensorDict({}, batch_size=[0]))

    def _put(
        self,
        data: TensorDictBase,
        metadata: BatchMeta | None = None,
        partition_id: str | None = None,
        data_parser: Parser | None = None,
    ) -> Job[BatchMeta]:
        """Write fields to the rows of `metadata`, which gains them, or else to new rows of `partition_id`."""
        meta = metadata
        if meta is None:
            if partition_id is None:
                raise UsageError("give metadata, or a partition_id for new rows")
            keys = [kv.UNNAMED + uuid.uuid4().hex for _ in range(len(data))]
            meta = BatchMeta(map(index_of, keys), [partition_id] * len(keys))
        if not meta:
            raise UsageError("there are no rows to put")
        return _write(meta, from_tensordict(data, meta.size, data_parser), create=metadata is None)

    def _set_custom_meta(self, metadata: BatchMeta) -> Job[Any]:
        """Write the tags that `update_custom_meta` has set."""
        return _write(metadata, {}, create=False)

    def _clear_samples(self, metadata: BatchMeta) -> Job[None]:
        places = list(map(_place, metadata.chunk_by_partition()))

        async def clear(tables: Tables) -> None:
            for place in places:
                await tables.delete(*place)

        return Job(clear)

    def _clear_partition(self, partition_id: str) -> Job[None]:
        async def clear(tables: Tables) -> None:
            await tables.delete(partition_id, list((await tables.list_tags(partition_id)).tags))

        return Job(clear)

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


def _place(meta: BatchMeta) -> tuple[str, list[str]]:
    if len(partitions := set(meta.partition_ids)) != 1:
        raise UsageError(f"this call takes rows of one partition, not {len(partitions)}: use chunk_by_partition()")
    return partitions.pop(), list(map(key_of, meta.global_indexes))


def _write(meta: BatchMeta, values: dict[str, Any], create: bool) -> Job[BatchMeta]:
    (partition, keys), tags = _place(meta), None
    if meta._unsaved:
        rows = zip(meta.global_indexes, meta.custom_meta, strict=True)
        tags = [tagging.stored({name: row[name] for name in meta._unsaved.get(at, ())}) for at, row in rows]

    async def write(tables: Tables) -> None:
        try:
            await tables.write(partition, keys, values, tags, create)
        except SampleNotFound as error:
            raise StorageKeyNotFoundError(str(error), error.keys) from None

    def finish(_: None) -> BatchMeta:
        meta.field_names, meta._unsaved = sorted({*meta.field_names, *values}), {}
        meta.is_ready = meta.is_ready or bool(values)
        return meta

    return Job(write, finish)
