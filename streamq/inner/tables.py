"""Key-value tables, on streams whose rows may differ in type. Everything here runs on the client's event loop."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from streamq.client.arguments import check_integer, check_name, check_names
from streamq.client.batch.contents import Contents
from streamq.client.batch.resolve import MixedField
from streamq.client.client import Client
from streamq.client.stream import Stream
from streamq.config.arguments import Directory
from streamq.config.options import absolute_path
from streamq.errors import CapacityError, StreamClosed, UsageError, stream_deleted
from streamq.inner.columns import rows_in
from streamq.protocol import messages as p
from streamq.protocol.jobs import PUBLIC, job_of, prefix_of
from streamq.protocol.messages import TagChanges

Census = p.Census
P = ParamSpec("P")
T = TypeVar("T")


class Described(NamedTuple):
    """Some keys: the fields that all the present ones have, sorted, and each one's stored tags."""

    fields: list[str]
    tags: list[p.Tags]
    absent: list[str]
    indexes: list[int]


def outlasting_drops(
    method: Callable[Concatenate[Tables, str, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Tables, str, P], Coroutine[Any, Any, T]]:
    """If another process drops the table meanwhile, the call goes to the new, empty table of that name."""

    @functools.wraps(method)
    async def again(tables: Tables, table: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
        while True:
            stream = await tables.open(table)
            try:
                return await method(tables, table, *args, **kwargs)
            except StreamClosed:
                if not is_deleted(stream):
                    raise

    return again


class Tables:
    """One job's."""

    def __init__(self, client: Client, job: str, describing: bool, durable: bool) -> None:
        self.client = client
        self._job, self._prefix = job, prefix_of(job)
        self._channel = client._channel
        self._describing = describing  # whether `put` will be used
        self._durable = durable or None
        self._streams: dict[str, Stream] = {}
        self._turns = WeakValueDictionary[tuple[str, str], asyncio.Lock]()

    @property
    def failed(self) -> bool:
        """Whether the engine is gone for good. Any thread may ask."""
        return self._channel.failure is not None

    async def open(self, table: str) -> Stream:
        stream = self._streams.get(table if type(table) is str else check_name(table, "partition id"))
        if stream is None or is_deleted(stream):
            for name in [name for name, other in self._streams.items() if is_deleted(other)]:
                self.client._streams.pop(self._streams.pop(name).name, None)
            stream = await self.client._open(p.Attach(0, self._name_of(table), None, True, self._durable, "kinds"))
            stream._coalescer.describing = self._describing
            self._streams[table] = stream
        return stream

    def turn_at(self, table: str, key: str) -> asyncio.Lock:
        """So that this process's updates of one key do not make each other begin again."""
        return self._turns.setdefault((table, key), asyncio.Lock())

    async def drop(self, table: str) -> None:
        if table == PUBLIC:  # the engine refuses this while a key is linked to
            await self.delete(table, list((await self.list_tags(table)).tags))
        await self.client.delete_stream(self._name_of(table))

    def _name_of(self, table: str) -> str:
        name = check_name(self._prefix + check_name(table, "partition id"), "partition's stream name")
        if job_of(name) != self._job:
            raise UsageError(f"partition id {table!r} is the name of another job's stream: choose another")
        return name

    async def names(self) -> list[str]:
        """The tables that have been written to. It raises, once, if another process's put has found no room."""
        return [name.removeprefix(self._prefix) for name in await self._channel.call(p.ListLoose(0, self._job))]

    @outlasting_drops
    async def list_tags(self, table: str, since: str | None = None) -> TagChanges:
        return await (await self.open(table)).list_tags(since)

    @outlasting_drops
    async def wait_tags(self, table: str, since: str | None, timeout: float) -> TagChanges:
        return await (await self.open(table)).wait_tags(since, timeout=timeout)

    @outlasting_drops
    async def write(
        self,
        table: str,
        keys: list[str],
        values: dict[str, Any],
        tags: Sequence[p.Tags | None] | None = None,
        create: bool = True,
        intent: p.Intent | None = None,
    ) -> Any:
        """`values` are the fields of a lone key with no `intent`, which may share a unit, or else columns."""
        stream = await self.open(table)
        if len(keys) == 1 and intent is None:
            write = stream._single(keys[0], values, None, None, create)
        else:
            write = stream._many(check_names(keys, "key", unique=True), values, None, None, create)
        write.tags, write.intent = tags or write.tags, intent
        try:
            return await stream._coalescer.write(write, None)
        except CapacityError as error:
            # veRL's rollout workers only log a failed put. Its trainer would go on without the samples, or ask for
            # new ones for ever. It polls the listing, so that is where the error can reach it and end the job.
            why = f"another process could not put into partition {table!r}: {error}"
            await self._channel.call(p.Alarm(0, why, self._job))
            raise

    async def put(
        self,
        table: str,
        keys: list[str],
        values: dict[str, Any],
        tags: Sequence[p.Tags | None] | None,
        create: bool,
        intent: p.Intent | None = None,
    ) -> Described:
        """`write`, and say what the keys then have."""
        if answer := await self.write(table, keys, values, tags, create, intent):
            return _described(keys, *answer)
        described = await self.describe(table, keys)
        if not described.absent:
            return described
        # A reader has cleared the keys since the write, so report what was written.
        return Described(sorted(values), [row or {} for row in tags or [None] * len(keys)], [], described.indexes)

    async def describe(self, table: str, keys: list[str]) -> Described:
        return _described(keys, await self._ask(table, p.Describe, check_names(keys, "key")), 0)

    async def locate(self, table: str, indexes: Sequence[int]) -> list[str | None]:
        checked = [check_integer(index, 0, "a global index is a whole number, 0 or more") for index in indexes]
        return list(await self._ask(table, p.Locate, checked))

    async def survey(self, table: str, fields: list[str], task: str | None) -> Census | None:
        answer = await self._ask(table, p.Survey, fields, _task(task))
        return None if answer is None else Census(*answer)

    async def claim(
        self, table: str, task: str, ticket: str, fields: list[str], size: int, group: int, timeout: float | None
    ) -> tuple[list[str], Described]:
        """As `Claim`. With no `timeout`, it does not wait."""
        terms = _task(task), check_name(ticket, "dp_rank and batch_index"), fields, size, group, timeout is not None
        keys, description = await self._ask(table, p.Claim, timeout, *terms)
        return keys, _described(keys, description, 0)

    async def unclaim(self, table: str, task: str | None) -> None:
        await self._ask(table, p.Unclaim, _task(task))

    @outlasting_drops
    async def _ask(self, table: str, kind: Callable[..., p.Call], *arguments: Any) -> Any:
        stream = await self.open(table)
        return await stream._channel.call(kind(0, stream.name, *arguments))

    @outlasting_drops
    async def get(
        self, table: str, keys: list[str], fields: list[str] | None, if_common: bool, unfinal: bool = False
    ) -> tuple[Contents, dict[str, list[Any]]]:
        """The batch, and apart from it the rows of each field whose rows differ in type."""
        stream, keys, mixed = await self.open(table), check_names(keys, "key"), dict[str, list[Any]]()
        fields = None if fields is None else check_names(fields, "field name")
        while True:
            try:
                contents = await stream._read(p.Get(0, stream.name, keys, fields, if_common=if_common, unfinal=unfinal))
            except MixedField as error:
                mixed[error.name] = rows = [None] * len(keys)
                for group in error.groups:
                    part = await self.rows(table, [keys[row] for row in group], error.name, unfinal)
                    for row, value in zip(group, part, strict=True):
                        rows[row] = value
                asked = (await self.describe(table, keys)).fields if fields is None else fields
                fields = [name for name in asked if name != error.name]
            else:
                assert contents is not None
                return contents, mixed

    async def rows(self, table: str, keys: list[str], field: str, unfinal: bool) -> list[Any]:
        contents, mixed = await self.get(table, keys, [field], False, unfinal)
        return mixed.get(field) or rows_in(contents, field)

    @outlasting_drops
    async def delete(self, table: str, keys: list[str], fields: list[str] | None = None) -> None:
        await (await self.open(table)).delete(keys, fields)

    async def checkpoint(self, path: Directory) -> None:
        await self.client._checkpoint(p.Checkpoint(0, absolute_path(path, "path"), job=self._job))

    async def restore(self, path: Directory) -> None:
        """Tables that the checkpoint lacks are emptied in the same step."""
        await self._channel.call(p.Restore(0, absolute_path(path, "path"), job=self._job))


def is_deleted(stream: Stream) -> bool:
    """As far as its client has heard. Any thread may ask."""
    return stream._channel.opened.gone is stream_deleted


def _task(name: str | None) -> str | None:
    return None if name is None else check_name(name, "task name")


def _described(keys: list[str], description: Any, first: int) -> Described:
    fieldsets, *columns = description
    fields, tags, indexes = (column[first : first + len(keys)] for column in columns)
    distinct = set(fields)
    absent = [key for key, at in zip(keys, fields, strict=True) if at is None] if None in distinct else []
    one, *others = [fieldsets[at] for at in distinct if at is not None] or [[]]
    common = sorted(set(one).intersection(*others) if others else one)
    return Described(common, [row or {} for row in tags], absent, indexes)
