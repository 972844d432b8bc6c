"""A stream, as its users see it."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypedDict

import msgspec
import numpy as np
import torch
from typing_extensions import Unpack

from streamq import protocol as p
from streamq.client import arguments as check
from streamq.client.batch import Batch
from streamq.client.buffers import Buffers, Claim, Slot, UserSlot
from streamq.client.capture import Captured, capture
from streamq.client.coalescer import Coalescer, Write
from streamq.client.consumer import BatchStream, in_thread
from streamq.client.context import Context
from streamq.client.cursor import Cursor
from streamq.client.lander import Lander, Lease
from streamq.client.landing import Contents, HbmOutOfReach
from streamq.client.layouts import LayoutOptions, take_layouts
from streamq.client.link import Hold
from streamq.client.pipeline import Pipeline
from streamq.client.reservation import Spec, as_blanks, reservation
from streamq.client.spilled import Unreadable, read_spilled
from streamq.devices import Device, cards_in_use, open_device
from streamq.errors import DeviceError, SchemaError, UsageError

_FAIL_PATIENCE_S = 1.0  # for submitted puts, which may be stuck behind backpressure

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


class ConsumeOptions(LayoutOptions, total=False):
    """The API page describes each, with its default."""

    task: str
    batch_size: int
    into: Buffers | None
    device: torch.device | str | None
    copy: bool
    ack: Literal["auto", "manual"]
    timeout: float | None
    prefetch: int
    lease_timeout: float | None
    max_attempts: int
    on_lost: Literal["raise", "skip"]
    on_incomplete: Literal["raise", "drop"]
    finish_grace: float


class Stream:
    """A named table of samples, by key, and their fields. `Client.stream` makes these."""

    def __init__(self, name: str, context: Context) -> None:
        self.name = name
        self._context = context
        self._channel = context.channel
        self._coalescer = Coalescer(name, context)
        self._pipeline = Pipeline(self._coalescer)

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
        await self._pipeline.submit(self._single(key, snapshot, tags, version, create), snapshot.nbytes)

    async def flush(self) -> None:
        """Return when the engine has everything submitted so far. An error's `keys` are all the puts that failed."""
        await self._pipeline.flush()

    def reserve(
        self,
        key: str,
        specs: Mapping[str, Spec],
        fields: Mapping[str, Any] | None = None,
        **options: Unpack[PutOptions],
    ) -> contextlib.AbstractAsyncContextManager[dict[str, torch.Tensor]]:
        """Give tensors in shared memory, one per `(shape, dtype)`, to fill. A clean exit puts them, with `fields`."""
        columns = {name: [value] for name, value in check.as_fields({} if fields is None else fields).items()}
        return self._reserve([key], as_blanks(specs, None), columns, True, **options)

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
        return self._reserve(keys, as_blanks(specs, len(keys)), others, False, **options)

    def consume(self, fields: Iterable[str], **options: Unpack[ConsumeOptions]) -> BatchStream:
        """Batches of the samples that have all of `fields`, in the order that they became ready."""
        return BatchStream(self._cursor(fields, **options))

    async def get(
        self,
        keys: Iterable[str],
        fields: Iterable[str] | None = None,
        *,
        into: torch.Tensor | None = None,
        copy: bool = True,
    ) -> Batch:
        """Read samples outside any task, in the order asked. Without `fields`, those that all of them have."""
        return Batch(await self._get(keys, fields, slot_for(into, copy), copy))

    async def delete(self, keys: Iterable[str]) -> None:
        """Remove samples, and free their keys for reuse. Absent keys are ignored."""
        await self._channel.call(p.Delete(0, self.name, check.check_names(keys, "key")))

    async def finish(self) -> None:
        """Flush, then take no new keys. Consumers get what is left, and stop."""
        await self.flush()
        await self._channel.call(p.Finish(0, self.name))

    async def fail(self, reason: object) -> None:
        """Take no new keys. Consumers get what is ready, and then `ProducerFailed` with this reason."""
        text = str(reason) or repr(reason)
        await self._pipeline.settle(_FAIL_PATIENCE_S)
        await self._channel.call(p.Finish(0, self.name, text[:65536].encode(errors="replace").decode()))

    def _fields(self, fields: Any, snapshot: bool = False) -> Captured:
        if type(fields) is Captured:
            return fields
        return capture(
            fields if type(fields) is dict else check.as_fields(fields), self._context.codec, snapshot=snapshot
        )

    def _columns(self, columns: Any, rows: int) -> dict[str, Any]:
        if type(columns) is Captured:
            return columns
        converted = check.as_columns(columns, rows)
        return capture(converted, self._context.codec, columns=True) if cards_in_use() else converted

    def _single(self, key: str, fields: Any, tags: TagsLike, version: int | None, create: bool) -> Write:
        # Every put passes here, so the common cases skip the calls.
        self._channel.check(self.name)
        if not (type(key) is str and 0 < len(key) <= p.NAME_CHARS_MAX and key.isascii()):
            key = check.check_name(key, "key")
        return Write(
            self._channel.loop.create_future(),
            (key,),
            fields if type(fields) is dict and not cards_in_use() else self._fields(fields),
            (None if tags is None else check.check_tags(tags),),
            (None if version is None else check.check_version(version),),
            bool(create),
            True,
        )

    def _many(self, keys: list[str], columns: dict[str, Any], tags: Any, version: Any, create: bool) -> Write:
        self._channel.check(self.name)
        all_tags = list(map(check.check_tags, check.per_row(tags, len(keys), "tags")))
        versions = list(map(check.check_version, check.per_row(version, len(keys), "versions")))
        return Write(self._channel.loop.create_future(), keys, columns, all_tags, versions, bool(create), False)

    @contextlib.asynccontextmanager
    async def _reserve(
        self,
        keys: list[str],
        blanks: Mapping[str, Any],
        columns: dict[str, Any],
        squeeze: bool,
        *,
        tags: Any = None,
        version: Any = None,
        create: bool = True,
        timeout: float | None = None,
    ) -> AsyncIterator[dict[str, torch.Tensor]]:
        if not keys:
            raise SchemaError("a reservation needs at least one key")
        if cards_in_use() and capture(columns, self._context.codec, columns=True).fences:
            raise SchemaError("a reservation is in host memory: copy device tensors into it, or put them separately")
        check.check_names([*blanks, *columns], "field name", unique=True)
        write = self._many(check.check_names(keys, "key", unique=True), {**blanks, **columns}, tags, version, create)
        async with reservation(self._channel, self._coalescer, write, check.check_timeout(timeout), squeeze) as tensors:
            yield tensors

    async def _get(self, keys: Iterable[str], fields: Iterable[str] | None, slot: Slot | None, copy: bool) -> Contents:
        names = None if fields is None else check.check_names(fields, "field name")
        keys, channel, reader = check.check_names(keys, "key"), self._channel, self._context.reader
        card, detour = slot and slot.card, None

        def land(hold: Hold, plan: p.Plan) -> Contents:
            return reader.land(hold, plan, read_spilled(plan, reader.pool), slot, copy)

        while True:
            plan = await channel.call(
                p.Get(0, self.name, keys, names, card.vendor.kind if card and not detour else None)
            )
            hold = Hold(channel.link, p.Release(plan.id))
            try:
                if card is None and p.OnDisk not in map(type, plan.units):
                    return reader.land(hold, plan, {}, slot, copy)
                contents = await in_thread(self._context.threads, partial(land, hold, plan))
            except HbmOutOfReach as error:
                detour = f"units in HBM are demoted first, as {error}"
            except Unreadable as error:
                hold.end()
                if await channel.call(p.Suspect(0, error.location)):
                    raise
            except BaseException:
                hold.end()
                raise
            else:
                if detour:
                    contents.note(detour)
                return contents

    def _cursor(
        self,
        fields: Iterable[str],
        *,
        into: Buffers | None = None,
        device: torch.device | str | None = None,
        copy: bool = True,
        ack: str = "auto",
        timeout: float | None = None,
        **options: Any,
    ) -> Cursor:
        if unknown := options.keys() - ConsumeOptions.__annotations__.keys():
            raise UsageError(f"consume() has no option {min(unknown)!r}: it has {list(ConsumeOptions.__annotations__)}")
        if ack not in ("auto", "manual"):
            raise UsageError(f"ack must be 'auto' or 'manual', not {ack!r}")
        if into is not None and not isinstance(into, Buffers):
            raise UsageError("into= takes what register_buffers() returns")
        card = _card_for(into, device)
        _check_destination(into or card, copy)
        options = {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}
        options |= {"fields": check.check_names(fields, "field name", unique=True), "slots": into and len(into)}
        if (layouts := take_layouts(options["fields"], options)) and not copy:
            raise UsageError("a padded or packed layout is made by copying, and copy=False does not: give one of them")
        try:
            request = p.Consume(
                0, self.name, msgspec.convert(options, p.ConsumeOptions), card.vendor.kind if card else None
            )
            p.frame(request)
        except (msgspec.ValidationError, OverflowError, UnicodeError) as error:
            raise UsageError(f"bad option for consume() on stream {self.name!r}: {error}") from None
        channel, reader = self._channel, self._context.reader

        def start(held: list[Lease] | None) -> Lander:
            channel.check_open(request.stream)
            return Lander(
                channel.link.endpoint,
                reader,
                request,
                into._claim() if into else Claim([], card) if card else None,
                copy,
                held,
                layouts,
            )

        cursor = Cursor(request, start, ack == "manual", check.check_timeout(timeout))
        self._context.cursors.add(cursor)
        return cursor


def slot_for(into: torch.Tensor | None, copy: bool) -> UserSlot | None:
    _check_destination(into, copy)
    return None if into is None else UserSlot(into)


def _card_for(into: Buffers | None, device: torch.device | str | None) -> Device | None:
    wanted = None if device is None or str(device).startswith("cpu") else open_device(device)
    actual = wanted if into is None else None if into.device.type == "cpu" else open_device(into.device)
    if device is not None and actual is not wanted:
        raise DeviceError(
            f"the slots are on {actual or 'the CPU'}, not on device={str(device)!r}: give one or the other"
        )
    return actual


def _check_destination(into: object, copy: bool) -> None:
    if into is not None and not copy:
        raise UsageError("into= and device= copy a batch, and copy=False does not: give one of them")
