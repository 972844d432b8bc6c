"""The `kv_*` functions that link, describe and update fields. No release of TransferQueue has them yet."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from tensordict import TensorDictBase

from streamq.compat.tensordicts import copied_rows, from_rows, to_rows, unwrapped
from streamq.compat.transfer_queue.jobs import Job, twins
from streamq.compat.transfer_queue.kv import Refused, key_list, meta_of, name_list
from streamq.compat.transfer_queue.metadata import KVBatchMeta
from streamq.errors import SampleNotFound, UsageError, name_some
from streamq.inner import linking
from streamq.inner.columns import cards_in_use
from streamq.inner.jobs import PUBLIC
from streamq.inner.tables import Described, Tables

PUBLIC_PARTITION = PUBLIC
Merge = Callable[[Any, Any], Any]


class Absent(SampleNotFound, RuntimeError):
    """TransferQueue's callers expect a RuntimeError."""


def _kv_link(keys: list[str] | str, partition_id: str, public_key: str, fields: list[str] | str) -> Job[None]:
    """The keys, which are created if need be, read these fields from a key of `PUBLIC_PARTITION`."""
    listed, names = key_list(keys), name_list(fields)
    if partition_id == PUBLIC:
        raise Refused(f"the keys of partition {PUBLIC!r} are linked to, and cannot have links themselves")

    async def link(tables: Tables) -> None:
        try:
            await linking.link(tables, partition_id, listed, public_key, names)
        except SampleNotFound as error:
            raise Absent(str(error), error.keys) from None

    return Job(link)


def _kv_clear_unlinked_public(stale_keys: list[str] | None = None) -> Job[list[str]]:
    """Remove the public keys whose links have all gone, and the `stale_keys` that have none. Returns them."""
    stale = key_list(stale_keys) if stale_keys else []
    return Job(lambda tables: linking.clear_unlinked(tables, stale))


def _inspecting(keys: list[str] | str, partition: str) -> Callable[[Tables], Any]:
    listed = [] if keys == [] else key_list(keys)

    async def inspect(tables: Tables) -> dict[str, linking.Inspected | None]:
        return dict(zip(listed, await linking.inspect(tables, partition, listed, []), strict=True))

    return inspect


def _kv_exists(keys: list[str] | str, partition_id: str) -> Job[dict[str, list[str]]]:
    """The keys that exist, each with the fields that can be read."""
    return Job(_inspecting(keys, partition_id), lambda rows: {k: sorted(row.fields) for k, row in rows.items() if row})


def _kv_describe(keys: list[str] | str, partition_id: str) -> Job[dict[str, dict[str, Any]]]:
    """Each key's `fields`, those of them that are `unfinalized`, and the public key of each of its `links`."""

    def finish(rows: dict[str, Any]) -> dict[str, dict[str, Any]]:
        if absent := [key for key, row in rows.items() if row is None]:
            raise Absent(f"partition {partition_id!r} has no key {name_some(absent)}", absent)
        return {
            key: {"fields": sorted(row.fields + row.unfinal), "unfinalized": sorted(row.unfinal), "links": row.links}
            for key, row in rows.items()
        }

    return Job(_inspecting(keys, partition_id), finish)


def _kv_update(
    key: str, partition_id: str, fields: dict[str, Any], merge_fn: Merge, finalize: bool = True
) -> Job[KVBatchMeta]:
    """Store `merge_fn(old, new)` in each field, or `new` if it has none. Unless `finalize`, readers do not see it."""
    if not isinstance(fields, dict):
        raise TypeError(f"the fields must be a dict, not a {type(fields).__qualname__}")
    row = copied_rows({name: [value] for name, value in unwrapped(fields).items()})
    return _update(key_list([key]), partition_id, row, merge_fn, finalize)


def _kv_batch_update(
    keys: list[str], partition_id: str, fields: TensorDictBase, merge_fn: Merge, finalize: bool = True
) -> Job[KVBatchMeta]:
    """`kv_update` of many keys, all or none."""
    if not isinstance(fields, TensorDictBase):
        raise TypeError(f"the fields must be a TensorDict, not a {type(fields).__qualname__}")
    return _update(listed := key_list(keys), partition_id, to_rows(fields, len(listed)), merge_fn, finalize)


def _update(keys: list[str], partition: str, new: dict[str, list[Any]], merge: Merge, final: bool) -> Job[KVBatchMeta]:
    if not new or not callable(merge):
        raise TypeError("an update needs at least one field, and a merge_fn that can be called")
    if cards_in_use():  # only this thread's stream is behind the work that makes its tensors
        new = copied_rows(new)

    def merged(stored: linking.Stored) -> dict[str, Any]:
        columns = copied_rows(new)  # `merge` may change them, and may be called again
        for name, rows in columns.items():
            for at, old in stored[name].items():
                try:
                    rows[at] = merge(old, rows[at])
                except Exception as error:
                    raise Refused(f"merge_fn failed on field {name!r} of {keys[at]!r}: {error!r}") from error
        return from_rows(columns, len(keys))

    async def update(tables: Tables) -> Described:
        try:
            return await linking.update(
                tables, partition, keys, list(new), lambda stored: asyncio.to_thread(merged, stored), bool(final)
            )
        except UsageError as error:
            raise Refused(str(error), error.keys) from error.__cause__

    return Job(update, partial(meta_of, keys, partition))


kv_link, async_kv_link = twins(_kv_link)
kv_clear_unlinked_public, async_kv_clear_unlinked_public = twins(_kv_clear_unlinked_public)
kv_exists, async_kv_exists = twins(_kv_exists)
kv_describe, async_kv_describe = twins(_kv_describe)
kv_update, async_kv_update = twins(_kv_update)
kv_batch_update, async_kv_batch_update = twins(_kv_batch_update)
