"""The `kv_*` functions, each with an `async_kv_*` twin."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

from tensordict import TensorDict, TensorDictBase

from streamq.compat import tags as tagging
from streamq.compat.tags import Tags
from streamq.compat.tensordicts import Parser, from_mapping, from_tensordict, packed, to_tensordict
from streamq.compat.transfer_queue.jobs import Job, twins
from streamq.compat.transfer_queue.lifecycle import attached
from streamq.compat.transfer_queue.metadata import KVBatchMeta
from streamq.errors import SampleNotFound, UsageError, name_some
from streamq.inner.columns import rows_in
from streamq.inner.tables import Described, Tables

UNNAMED = "\0"  # begins the keys that are made up for rows that were put without one
GetParser = Callable[[dict[str, list[Any]], list[Any] | None], dict[str, list[Any]]]
Listing = dict[str, dict[str, Tags]]


class MissingKeys(SampleNotFound, ValueError):
    """TransferQueue's callers expect a ValueError."""


class Refused(UsageError, RuntimeError):
    """Here they expect a RuntimeError."""


def name_list(fields: Sequence[str] | str) -> list[str]:
    return [fields] if isinstance(fields, str) else list(fields)


def key_list(keys: Sequence[str] | str) -> list[str]:
    if isinstance(keys, str):
        return [keys]
    if not isinstance(keys, list) or not all(map(isinstance, keys, repeat(str))):
        raise TypeError(f"keys must be a string or a list of strings, not {keys!r:.80}")
    if not keys:
        raise UsageError("the list of keys is empty")
    return list(keys)


def unnamed_keys(count: int) -> list[str]:
    stem = UNNAMED + uuid.uuid4().hex
    return [f"{stem}{row}" for row in range(count)]


def tensordict_maker() -> Callable[[Any], TensorDict]:
    """It puts what `Tables.get` has found into the containers that this job expects."""
    dense = attached().conventions.dense_rows
    return lambda found: to_tensordict(found[0], found[1], dense) if found else TensorDict({}, batch_size=[0])


def _kv_put(
    key: str,
    partition_id: str,
    fields: TensorDict | dict[str, Any] | None = None,
    tag: Tags | None = None,
    data_parser: Parser | None = None,
) -> Job[KVBatchMeta]:
    """Write one key's fields, its tags, or both, atomically. Returns all that the key then has."""
    if fields is None and tag is None:
        raise UsageError("give fields, a tag, or both")
    keys = key_list([key])
    if isinstance(fields, dict):
        return _put(keys, partition_id, from_mapping(fields, data_parser), [tag])
    return _put(keys, partition_id, {} if fields is None else from_tensordict(fields, 1, data_parser), [tag])


def _kv_batch_put(
    keys: list[str],
    partition_id: str,
    fields: TensorDictBase | None = None,
    tags: list[Tags] | None = None,
    data_parser: Parser | None = None,
) -> Job[KVBatchMeta]:
    """Write many keys, all or none. Returns their merged tags, and the fields that they then all have."""
    if fields is None and tags is None:
        raise UsageError("give fields, tags, or both")
    keys = key_list(keys)
    if tags is not None and len(tags) != len(keys):
        raise UsageError(f"there are {len(keys)} keys but {len(tags)} tags")
    return _put(keys, partition_id, {} if fields is None else from_tensordict(fields, len(keys), data_parser), tags)


def _put(
    keys: list[str], partition: str, values: dict[str, Any], tags: Sequence[Tags | None] | None
) -> Job[KVBatchMeta]:
    stored = None if tags is None else list(map(tagging.stored, tags))
    return Job(lambda tables: tables.put(partition, keys, values, stored, True), partial(meta_of, keys, partition))


def meta_of(keys: list[str], partition: str, described: Described) -> KVBatchMeta:
    tagging.restore(described.tags)
    return KVBatchMeta._of(keys, described.tags, partition, described.fields)


def _kv_batch_get(
    keys: list[str] | str,
    partition_id: str,
    select_fields: list[str] | str | None = None,
    data_parser: GetParser | None = None,
    parser_args: list[Any] | None = None,
) -> Job[TensorDict]:
    """The rows, in the order asked, with those of `select_fields` that every one of them has.

    `data_parser(rows by field, parser_args)` gives the rows to return in their place.
    """
    keys, fields = key_list(keys), [select_fields] if isinstance(select_fields, str) else select_fields
    if parser_args is not None and (data_parser is None or len(parser_args) != len(keys)):
        raise UsageError(f"parser_args needs a data_parser, and one item for each of the {len(keys)} keys")

    async def get(tables: Tables) -> Any:
        try:
            contents, mixed = await tables.get(partition_id, keys, fields, if_common=True)
        except SampleNotFound as error:
            if not set(error.keys) <= set(keys):  # it is about a key that they link to
                raise MissingKeys(str(error), error.keys) from None
            raise MissingKeys(f"partition {partition_id!r} has no key {name_some(error.keys)}", error.keys) from None
        if not (contents.columns or mixed or (await tables.describe(partition_id, keys)).fields):
            raise MissingKeys(f"there is no field that all of {name_some(keys)} in {partition_id!r} have", keys)
        return contents, mixed

    return Job(get, tensordict_maker() if data_parser is None else _parsing(data_parser, parser_args, len(keys)))


def _parsing(parser: GetParser, args: list[Any] | None, rows: int) -> Callable[[Any], TensorDict]:
    if not callable(parser):
        raise UsageError(f"data_parser must be callable, not a {type(parser).__qualname__}")
    dense = attached().conventions.dense_rows

    def parse(found: Any) -> TensorDict:
        contents, mixed = found
        given = {name: rows_in(contents, name) for name in contents.columns} | mixed
        try:
            parsed = parser(dict(given), args)
            lengths = {name: len(column) for name, column in parsed.items()} if isinstance(parsed, dict) else None
        except Exception as error:
            raise Refused(f"data_parser failed: {error!r}") from error
        if lengths != dict.fromkeys(given, rows):
            raise Refused(f"data_parser must return a dict with {rows} values for each of {sorted(given)}")
        return packed({name: list(column) for name, column in parsed.items()}, rows if given else 0, dense)

    return parse


def _kv_batch_get_by_meta(meta: KVBatchMeta, select_fields: list[str] | str | None = None) -> Job[TensorDict]:
    """`kv_batch_get` of a batch's keys and fields, or of some of its fields."""
    if meta.partition_id is None:
        raise UsageError("this KVBatchMeta has no partition_id")
    fields = [select_fields] if isinstance(select_fields, str) else select_fields
    if fields is not None and (meta.fields is None or not set(fields) <= set(meta.fields)):
        raise UsageError(f"this KVBatchMeta has the fields {meta.fields}, not all of {fields}")
    return _kv_batch_get(meta.keys, meta.partition_id, meta.fields if fields is None else fields)


def _kv_list(partition_id: str | None = None) -> Job[Listing]:
    """`{partition: {key: tags}}`, with keys in the order of their creation. Each partition is as of one moment."""

    async def listing(tables: Tables) -> Listing:
        names = [name for name in await tables.names() if partition_id in (None, name)]
        return {name: (await tables.list_tags(name)).tags for name in names}

    return Job(listing, lambda found: {p: shown(found[p]) for p in found})


def shown(stored: dict[str, Tags]) -> dict[str, Tags]:
    tagging.restore(stored.values())
    if stored and min(stored).startswith(UNNAMED):
        return {key: tags for key, tags in stored.items() if not key.startswith(UNNAMED)}
    return stored


def _kv_clear(keys: list[str] | str, partition_id: str, fields: list[str] | str | None = None) -> Job[None]:
    """Remove keys, or only these fields of them. Unknown ones are ignored."""
    listed, names = key_list(keys), None if fields is None else name_list(fields)

    async def clear(tables: Tables) -> None:
        try:
            await tables.delete(partition_id, listed, names)
        except UsageError as error:
            raise Refused(str(error), error.keys) if error.keys else error from None

    return Job(clear)


kv_put, async_kv_put = twins(_kv_put)
kv_batch_put, async_kv_batch_put = twins(_kv_batch_put)
kv_batch_get, async_kv_batch_get = twins(_kv_batch_get)
kv_batch_get_by_meta, async_kv_batch_get_by_meta = twins(_kv_batch_get_by_meta)
kv_list, async_kv_list = twins(_kv_list)
kv_clear, async_kv_clear = twins(_kv_clear)
