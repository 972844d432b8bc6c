"""A stream, as its users see it."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict, cast

import torch
from typing_extensions import Unpack

from streamq.client import arguments as check
from streamq.client import watch
from streamq.client.archive import calls as archive
from streamq.client.batch.batch import Batch
from streamq.client.batch.contents import Contents
from streamq.client.batch.inside import Field
from streamq.client.batch.splits import check_ranges, sliced
from streamq.client.connection.channel import Opened
from streamq.client.connection.stream_channel import StreamChannel
from streamq.client.consume.batches import BatchStream
from streamq.client.consume.cursor import Cursor
from streamq.client.consume.options import ConsumeOptions, open_cursor
from streamq.client.context import Context
from streamq.client.conversions import converted
from streamq.client.read.get import read, slot_for
from streamq.client.read.scan import SCAN_BATCH_SIZE, scan
from streamq.client.read.slots import Slot
from streamq.client.write.appends import chunks_of, prefix_of, reason_text, repeats_truly
from streamq.client.write.capture import Captured, capture
from streamq.client.write.coalescer import Coalescer, Write
from streamq.client.write.permit import Permit
from streamq.client.write.reserve import Spec, as_blanks, reservation
from streamq.client.write.streaks import Streaks
from streamq.client.write.submit import Submitter
from streamq.devices import cards_in_use
from streamq.errors import SampleNotFound, SchemaError, Whole
from streamq.protocol import messages as p

_FAIL_PATIENCE_S = 1.0  # how long `fail` waits for submitted puts, which a full engine may hold up

TagsLike = Mapping[str, Any] | None


class PutOptions(TypedDict, total=False):
    tags: TagsLike
    version: int | None
    create: bool
    timeout: float | None


class PutManyOptions(TypedDict, total=False):
    tags: Sequence[TagsLike] | TagsLike
    version: Sequence[int | None] | int | None
    create: bool
    timeout: float | None


class Stream:
    """A named table of samples, by key, and their fields. `Client.stream` makes these."""

    def __init__(self, opened: Opened, context: Context) -> None:
        self.name = name = opened.name
        self._context = context
        self._channel = StreamChannel(context.channel, opened)
        self._streaks = Streaks(context.channel.link.welcome.budget_bytes, self._merge)
        self._coalescer = Coalescer(
            name, self._channel, context.slab, context.packer, context.codec, context.reader.pool
        )
        self._submitter = Submitter(self._coalescer)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"

    async def put(
        self,
        key: str,
        fields: Mapping[str, Any],
        *,
        tags: TagsLike = None,
        version: int | None = None,
        create: bool = True,
        timeout: float | None = None,
    ) -> None:
        """Write or overwrite fields of one sample, atomically. Tags merge. Waits while the engine is full."""
        write = self._single(key, fields, tags, version, create)
        await self._coalescer.write(write, timeout if timeout is None else check.check_timeout(timeout))

    async def put_many(
        self,
        keys: Iterable[str],
        columns: Mapping[str, Any],
        *,
        tags: Sequence[TagsLike] | TagsLike = None,
        version: Sequence[int | None] | int | None = None,
        create: bool = True,
        timeout: float | None = None,
    ) -> None:
        """`put` for many samples, all or nothing. `tags` and `version` are one for all, or a list with one each."""
        keys = check.check_names(keys, "key", unique=True)
        write = self._many(keys, self._columns(columns, len(keys)), tags, version, create)
        if keys:
            await self._coalescer.write(write, check.check_timeout(timeout))

    async def put_shared(
        self, keys: Iterable[str], fields: Mapping[str, Any], **options: Unpack[PutManyOptions]
    ) -> None:
        """Give many samples the same fields, as a group shares its prompt: stored once, and moved once per batch."""
        await self._put_shared(keys, self._one_row(fields), **options)

    async def fork(
        self,
        key: str,
        new_keys: Iterable[str],
        fields: Iterable[str] | None = None,
        *,
        tags: Sequence[TagsLike] | TagsLike = None,
        version: Sequence[int | None] | int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Make samples that begin with this one's fields, tags and version. Values are stored once, and may grow."""
        names = None if fields is None else check.check_names(fields, "field name")
        write = self._many(check.check_names(new_keys, "key", unique=True), {}, tags, version)
        write.intent = p.Fork(key := check.check_name(key, "key"), names)
        write.order = list(dict.fromkeys([*write.keys, key]))
        if write.keys:
            await self._coalescer.write(write, check.check_timeout(timeout))

    async def append(
        self,
        key: str,
        fields: Mapping[str, Any],
        *,
        offset: int | Mapping[str, int] | None = None,
        seal: bool = False,
        restart: bool = False,
        **options: Unpack[PutOptions],
    ) -> None:
        """Grow fields along their first dimension. With the `offset` that a chunk starts at, a repeat is harmless.

        With `restart`, the fields begin again with this chunk, whatever an earlier attempt left in them.
        """
        await self._edit(key, *self._appending(fields, offset, seal, restart), **options)

    async def seal(self, key: str, fields: Iterable[str] | None = None) -> None:
        """Make appended fields count as written: those named, or all."""
        if isinstance(fields, Mapping):
            raise SchemaError("seal() takes the names of fields: write a last chunk with append(..., seal=True)")
        names = None if fields is None else check.check_names(fields, "field name")
        await self._edit(key, {}, p.Edit(seal=names, seal_all=names is None), create=False)

    async def mark_failed(self, key: str, reason: object, *, tags: TagsLike = None) -> None:
        """Every task drops this sample, and stops waiting for it in its group. A new key needs the group's tag."""
        await self._edit(key, {}, p.Edit(failure=reason_text(reason)), tags=tags)

    async def submit(
        self,
        key: str,
        fields: Mapping[str, Any],
        *,
        tags: TagsLike = None,
        version: int | None = None,
        create: bool = True,
    ) -> None:
        """A pipelined `put`: it takes a copy of the values and returns. `flush` waits for it, and raises its error."""
        snapshot = self._fields(fields, snapshot=True)
        await self._submitter.submit(self._single(key, snapshot, tags, version, create), snapshot.nbytes)

    async def flush(self) -> None:
        """Return when the engine has everything submitted so far. An error's `keys` are all the puts that failed."""
        await self._submitter.flush()

    def reserve(
        self,
        key: str,
        specs: Mapping[str, Spec],
        fields: Mapping[str, Any] | None = None,
        **options: Unpack[PutOptions],
    ) -> contextlib.AbstractAsyncContextManager[dict[str, torch.Tensor]]:
        """Give tensors in shared memory, one per `(shape, dtype)`, to fill. A clean exit puts them, with `fields`."""
        columns = {name: [value] for name, value in check.as_fields({} if fields is None else fields).items()}
        return self._reserve([key], as_blanks(specs, None), self._on_host(columns), True, **options)

    def reserve_many(
        self,
        keys: Iterable[str],
        specs: Mapping[str, Spec],
        columns: Mapping[str, Any] | None = None,
        **options: Unpack[PutManyOptions],
    ) -> contextlib.AbstractAsyncContextManager[dict[str, torch.Tensor]]:
        """`reserve` for many samples. The first dimension of each shape is the samples."""
        keys = check.check_names(keys, "key")
        others = check.as_columns({} if columns is None else columns, len(keys))
        return self._reserve(keys, as_blanks(specs, len(keys)), self._on_host(others), False, **options)

    def consume(self, fields: Iterable[Field], **options: Unpack[ConsumeOptions]) -> BatchStream:
        """Batches of the samples that have all of `fields`, in the order that they became ready."""
        return BatchStream(self._cursor(fields, **options))

    async def get(
        self,
        keys: Iterable[str],
        fields: Iterable[Field] | None = None,
        *,
        into: torch.Tensor | None = None,
        copy: bool = True,
        ranges: Mapping[Any, slice | Sequence[slice]] | None = None,
    ) -> Batch:
        """Read samples outside any task, in the order asked. Without `fields`, those that all of them have.

        `ranges` has, for some fields, the slice of each row's first dimension to read: one, or one for each key.
        """
        return Batch(await self._get(keys, fields, slot_for(into, copy), copy, ranges))

    def scan(
        self, fields: Iterable[str] | None = None, *, batch_size: int = SCAN_BATCH_SIZE
    ) -> AsyncGenerator[Batch, None]:
        """What the stream holds now, the oldest first, with no effect on any task. A field that is lacking is None."""
        return scan(self._channel, self._read, fields, batch_size, Batch)

    async def export(
        self, path: archive.File, fields: Iterable[str] | None = None, **options: Unpack[archive.ExportOptions]
    ) -> int:
        """Write what `scan` gives to a Parquet file, or with `follow` record into a folder. Returns how many."""
        return await archive.export(self._channel, self._read, path, fields, **options)

    async def import_from(self, path: archive.File, **options: Unpack[archive.ImportOptions]) -> int:
        """Put the samples of a Parquet or JSON Lines file, or of a folder of them, in order. Returns how many."""
        return await archive.import_from(self, self._channel.link.welcome.budget_bytes, path, **options)

    async def delete(self, keys: Iterable[str], fields: Iterable[str] | None = None) -> None:
        """Remove samples, and free their keys for reuse; or remove only `fields`. What is absent is ignored.

        A task that needs one of those fields, and is not done with the sample, still gets it.
        """
        names = None if fields is None else check.check_names(fields, "field name")
        await self._remove(p.Delete(0, self.name, check.check_names(keys, "key"), names))

    async def drop(self, keys: Iterable[str], reason: str = "dropped") -> None:
        """Filter: every task drops these samples and their groups, and raises no loss. Absent keys are ignored."""
        await self._remove(p.Dismiss(0, self.name, check.check_names(keys, "key"), check.check_name(reason, "reason")))

    async def _remove(self, request: p.Delete | p.Dismiss) -> None:
        self._channel.check()
        await self._coalescer.settle_cancelled(request.keys)
        await self._channel.call(request)

    async def advance(self, version: int, *, rewind: bool = False) -> None:
        """Set the trainer's policy version. Every rank may call this. `rewind` goes back, and drops newer samples."""
        if (number := check.check_version(version)) is None:
            raise SchemaError("advance() needs a version, not None")
        opened = self._channel.opened
        await self._channel.call(p.Advance(0, self.name, number, bool(rewind), opened.reached))
        opened.reached = number if rewind or opened.reached is None else max(number, opened.reached)

    @contextlib.asynccontextmanager
    async def pace(self, samples: int = 1, *, timeout: float | None = None) -> AsyncIterator[int]:
        """Wait until `samples` more would be used within `max_staleness`, and give the version. Put them inside."""
        permit = Permit(self._channel, self.name)
        async with watch.paced(permit, samples, check.check_timeout(timeout)) as version:
            with permit.applied():
                yield version

    async def list_abandoned(self) -> dict[str, dict[str, Any]]:
        """The tags of each sample that is unsealed or incomplete, and whose writer has gone, the oldest first."""
        return cast(dict[str, dict[str, Any]], (await self._channel.call(p.ListAbandoned(0, self.name)))[0])

    def follow(
        self, key: str, field: str, *, offset: int = 0, timeout: float | None = None
    ) -> AsyncGenerator[watch.Appended, None]:
        """A field's chunks from `offset` on, as they arrive, until it is sealed. `timeout` is per chunk."""
        key, field = check.check_name(key, "key"), check.check_name(field, "field name")
        request = p.Follow(0, self.name, check.check_timeout(timeout), 0, key, field, check.check_offset(offset) or 0)
        return watch.follow(self._channel, self._read, request)

    async def list_tags(self, since: str | None = None) -> p.TagChanges:
        """Every key with its tags, as of one moment; or, `since` an earlier listing's cursor, what has changed."""
        return await watch.tag_changes(self._channel, self.name, since, False, None)

    async def wait_tags(self, since: str | None, *, timeout: float | None = None) -> p.TagChanges:
        """`list_tags`, as soon as a key has been created, tagged or removed since the cursor."""
        return await watch.tag_changes(self._channel, self.name, since, True, check.check_timeout(timeout))

    async def list_drops(self, since: int = 0) -> p.Drops:
        """What the stream's tasks have dropped, and why, so that producers can refill."""
        return await watch.drops(self._channel, self.name, since, False, None)

    async def wait_drops(self, since: int, *, timeout: float | None = None) -> p.Drops:
        """`list_drops`, as soon as there is one after the cursor."""
        return await watch.drops(self._channel, self.name, since, True, check.check_timeout(timeout))

    async def finish(self) -> None:
        """Flush, then take no new keys. Consumers get what is left, and stop."""
        await self.flush()
        await self._channel.call(p.Finish(0, self.name))

    async def fail(self, reason: object) -> None:
        """Take no new keys. Consumers get what is ready, and then `ProducerFailed` with this reason."""
        await self._submitter.wait(_FAIL_PATIENCE_S)
        await self._channel.call(p.Finish(0, self.name, reason_text(reason)))

    def _fields(self, fields: Any, snapshot: bool = False) -> Captured:
        if type(fields) is Captured:
            return fields
        fields = self._typed(fields if type(fields) is dict else check.as_fields(fields))
        return capture(
            fields, self._context.codec, snapshot=self._channel.link.welcome.budget_bytes if snapshot else None
        )

    def _typed(self, values: dict[str, Any], columns: bool = False) -> dict[str, Any]:
        dtypes = self._channel.opened.dtypes
        return converted(values, dtypes, columns=columns) if dtypes else values

    def _columns(self, columns: Any, rows: int) -> dict[str, Any]:
        if type(columns) is Captured:
            return columns
        columns = self._typed(check.as_columns(columns, rows), columns=True)
        return capture(columns, self._context.codec, columns=True) if cards_in_use() else cast(dict[str, Any], columns)

    def _on_host(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Call it in the thread that made the values, so that device tensors are read after its queued work."""
        columns = self._typed(columns, columns=True)
        if cards_in_use() and (columns := capture(columns, self._context.codec, columns=True, pack=False)).fences:
            raise SchemaError("a reservation is in host memory: copy device tensors into it, or put them separately")
        return columns

    def _one_row(self, fields: Any) -> dict[str, Any]:
        return self._columns({name: [value] for name, value in check.as_fields(fields).items()}, 1)

    async def _put_shared(
        self, keys: Iterable[str], row: dict[str, Any], timeout: float | None = None, **options: Any
    ) -> None:
        write = self._many(check.check_names(keys, "key", unique=True), row, **options)
        write.shared = True
        if write.keys:
            await self._coalescer.write(write, check.check_timeout(timeout))

    def _appending(
        self, fields: Any, offset: Any, seal: bool, restart: bool
    ) -> tuple[Captured, p.Edit, dict[str, Any]]:
        """The values are captured with their lengths, so that the two agree."""
        chunks = chunks_of(fields := self._typed(check.as_fields(fields)), offset)
        edit = p.Edit(chunks, list(chunks) if seal else None, restart=list(chunks) if restart else None)
        return self._fields(fields), edit, fields

    async def _edit(
        self,
        key: str,
        fields: dict[str, Any],
        edit: p.Edit,
        values: dict[str, Any] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        write = self._single(key, fields, **options)
        write.edit, write.compare = edit, partial(self._compare, write.keys[0], edit, values or {})
        timeout = check.check_timeout(timeout)
        self._streaks.note(write.keys[0], edit, values or {})
        await self._coalescer.write(write, timeout)

    def _merge(self, key: str, fields: dict[str, Any], edit: p.Edit, refused: Callable[[], None]) -> None:
        write = self._single(key, fields, create=False)
        write.edit = edit
        write.future.add_done_callback(lambda future: refused() if future.exception() else None)
        self._coalescer.add(write)

    async def _compare(self, key: str, edit: p.Edit, values: dict[str, Any], asked: SchemaError) -> None:
        """The engine sees no values, so this describes those that the chunks follow, or compares those they repeat."""
        chunks = edit.append or {}
        whole = zip(asked.keys[1::2], map(int, asked.keys[2::2]), strict=True) if isinstance(asked, Whole) else ()
        lengths = dict(whole) or dict.fromkeys(chunks, 0)
        request = p.Get(0, self.name, [key], list(lengths), if_common=True, ranged=any(lengths.values()))
        request.ranges = {name: [(0, 1)] for name, length in lengths.items() if length}  # one item shows the form
        layouts = {name: sliced(bounds) for name, bounds in request.ranges.items()}
        contents = await read(self._channel, self._context.reader, request, None, True, layouts=layouts)
        stored = Batch(cast(Contents, contents))
        if isinstance(asked, Whole):
            edit.prefixes = {n: prefix_of(n, stored[n][0], chunks[n], lengths[n]) for n in stored.fields}
            edit.stamp = asked.keys[0]
        else:
            edit.same = all(repeats_truly(chunks[name], values[name], stored[name][0]) for name in stored.fields)

    def _single(self, key: str, fields: Any, tags: Any = None, version: Any = None, create: bool = True) -> Write:
        # Every put passes here, so the common cases are checked in line, with no function call.
        self._channel.check()
        if not (type(key) is str and 0 < len(key) <= p.NAME_CHARS_MAX and key.isascii()):
            key = check.check_name(key, "key")
        as_it_is = type(fields) is dict and not (cards_in_use() or self._channel.opened.dtypes)
        return Write(
            self._channel.loop.create_future(),
            (key,),
            fields if as_it_is else self._fields(fields),
            (None if tags is None else check.check_tags(tags),),
            (None if version is None else check.check_version(version),),
            bool(create),
            True,
        )

    def _many(
        self, keys: list[str], columns: dict[str, Any], tags: Any = None, version: Any = None, create: bool = True
    ) -> Write:
        self._channel.check()
        all_tags = check.per_row(tags, len(keys), "tags", check.check_tags)
        versions = check.per_row(version, len(keys), "versions", check.check_version)
        return Write(self._channel.loop.create_future(), keys, columns, all_tags, versions, bool(create), False)

    @contextlib.asynccontextmanager
    async def _reserve(
        self,
        keys: list[str],
        blanks: Mapping[str, Any],
        columns: dict[str, Any],
        squeeze: bool,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncIterator[dict[str, torch.Tensor]]:
        if not keys:
            raise SchemaError("a reservation needs at least one key")
        check.check_names([*blanks, *columns], "field name", unique=True)
        write = self._many(check.check_names(keys, "key", unique=True), {**blanks, **columns}, **options)
        async with reservation(self._channel, self._coalescer, write, check.check_timeout(timeout), squeeze) as tensors:
            yield tensors

    async def _get(
        self, keys: Iterable[str], fields: Iterable[Field] | None, slot: Slot | None, copy: bool, ranges: object = None
    ) -> Contents:
        names, wanted = (None, None) if fields is None else check.check_fields(fields)
        request = p.Get(0, self.name, check.check_names(keys, "key"), names)
        bounds = {} if ranges is None else check_ranges(ranges, wanted or names, len(request.keys))
        stored = names or check.check_names(bounds, "field name")
        request.ranges, request.ranged = {name: bounds[name] for name in stored if name in bounds}, bool(bounds)
        options = {"wanted": wanted, "layouts": {name: sliced(some) for name, some in bounds.items()}}
        contents = cast(Contents, await read(self._channel, self._context.reader, request, slot, copy, **options))
        if request.keys and (absent := [name for name in bounds if name not in contents.columns]):
            raise SampleNotFound(f"ranges= names the field {absent[0]!r}, which not all of these samples have")
        return contents

    async def _read(self, request: p.Call) -> Contents | None:
        return await read(self._channel, self._context.reader, request, None, True)

    def _cursor(self, fields: Iterable[Field], **options: Any) -> Cursor:
        cursor = open_cursor(self._channel, self._context.reader, self.name, fields, **options)
        self._context.cursors.add(cursor)
        return cursor
