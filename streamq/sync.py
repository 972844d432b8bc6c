"""The same API, blocking. One client may be used from many threads, and their puts are coalesced together."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from typing_extensions import Unpack

from streamq.client import client as _client
from streamq.client import stream as _stream
from streamq.client.arguments import check_names, check_timeout
from streamq.client.batch.batch import BatchBase
from streamq.client.connection.portal import Portal
from streamq.client.connection.waiting import cannot_block, closing_patience, may_block
from streamq.client.consume.cursor import Cursor, Steps
from streamq.client.consume.options import ConsumeOptions
from streamq.client.opening import flush_at_exit
from streamq.client.read.get import slot_for
from streamq.client.read.scan import SCAN_BATCH_SIZE, scan
from streamq.client.read.slots import Buffers
from streamq.client.watch import Appended, paced
from streamq.client.write.permit import Permit
from streamq.config.arguments import ConnectOptions, StartOptions
from streamq.devices import cards_in_use

__all__ = ["Batch", "BatchStream", "Client", "Stream", "connect", "start"]

_T = TypeVar("_T")
_P = ParamSpec("_P")


def _drive(steps: Steps[_T]) -> _T:
    try:
        while True:
            future, timeout = next(steps)
            if not may_block():
                raise cannot_block()
            concurrent.futures.wait([future], timeout)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        steps.close()


def _close(steps: Steps[None]) -> None:
    for future, _ in steps:
        if (patience := closing_patience()) != 0:
            concurrent.futures.wait([future], patience)


def _confirmed(future: concurrent.futures.Future[Any] | None) -> None:
    if future is not None and may_block():
        future.result()


def _called(method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]) -> Callable[Concatenate[Any, _P], _T]:
    """The blocking form of a method of `self._twin`, with the same signature."""

    def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> Any:
        return self._portal.call(method(self._twin, *args, **kwargs))

    return functools.wraps(method)(call)


def _entered(
    method: Callable[Concatenate[Any, _P], AbstractAsyncContextManager[_T]],
) -> Callable[Concatenate[Any, _P], AbstractContextManager[_T]]:
    """Likewise, for a method that is used in `async with`."""

    def enter(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> Any:
        return self._portal.enter(method(self._twin, *args, **kwargs))

    return functools.wraps(method)(enter)


class Batch(BatchBase):
    """See `streamq.Batch`."""

    def ack(self) -> None:
        _confirmed(self._settle("ack"))

    def retry(self) -> None:
        _confirmed(self._settle("retry"))

    def reject(self, *groups: Any) -> None:
        _confirmed(self._reject(groups))


class BatchStream:
    """See `streamq.BatchStream`."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def __iter__(self) -> BatchStream:
        self._cursor.in_loop = True
        return self

    def __next__(self) -> Batch:
        taken = _drive(self._cursor.next())
        if taken is None:
            raise StopIteration
        return Batch(*taken, keep_alive=self if self._cursor.manual else None)

    def __enter__(self) -> BatchStream:
        try:
            _drive(self._cursor.open())
        except BaseException:
            self._cursor.abandon()
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        _close(self._cursor.close(acknowledge=kind is None, failed=kind is not None))

    def close(self) -> None:
        _close(self._cursor.close(acknowledge=False))

    def __del__(self) -> None:
        self._cursor.abandon()


class Stream:
    """See `streamq.Stream`. The methods that are written out do some of their work in the caller's thread."""

    def __init__(self, stream: _stream.Stream, portal: Portal) -> None:
        self.name = stream.name
        self._twin = stream
        self._portal = portal

    def put(self, key: str, fields: Mapping[str, Any], **options: Unpack[_stream.PutOptions]) -> None:
        self._portal.call(self._twin.put(key, self._twin._fields(fields) if cards_in_use() else fields, **options))

    def put_many(
        self, keys: Iterable[str], columns: Mapping[str, Any], **options: Unpack[_stream.PutManyOptions]
    ) -> None:
        keys = check_names(keys, "key")
        self._portal.call(self._twin.put_many(keys, self._twin._columns(columns, len(keys)), **options))

    def put_shared(
        self, keys: Iterable[str], fields: Mapping[str, Any], **options: Unpack[_stream.PutManyOptions]
    ) -> None:
        self._portal.call(self._twin._put_shared(keys, self._twin._one_row(fields), **options))

    def append(
        self,
        key: str,
        fields: Mapping[str, Any],
        *,
        offset: int | Mapping[str, int] | None = None,
        seal: bool = False,
        restart: bool = False,
        **options: Unpack[_stream.PutOptions],
    ) -> None:
        self._portal.call(self._twin._edit(key, *self._twin._appending(fields, offset, seal, restart), **options))

    def submit(
        self,
        key: str,
        fields: Mapping[str, Any],
        *,
        tags: _stream.TagsLike = None,
        version: int | None = None,
        create: bool = True,
    ) -> None:
        snapshot = self._twin._fields(fields, snapshot=True)
        self._portal.call(self._twin.submit(key, snapshot, tags=tags, version=version, create=create))

    def consume(self, fields: Iterable[str], **options: Unpack[ConsumeOptions]) -> BatchStream:
        return BatchStream(self._twin._cursor(fields, **options))

    def get(
        self,
        keys: Iterable[str],
        fields: Iterable[str] | None = None,
        *,
        into: torch.Tensor | None = None,
        copy: bool = True,
        ranges: Mapping[Any, slice | Sequence[slice]] | None = None,
    ) -> Batch:
        return Batch(self._portal.call(self._twin._get(keys, fields, slot_for(into, copy), copy, ranges)))

    def scan(self, fields: Iterable[str] | None = None, *, batch_size: int = SCAN_BATCH_SIZE) -> Iterator[Batch]:
        return self._portal.iterate(scan(self._twin._channel, self._twin._read, fields, batch_size, Batch))

    @contextlib.contextmanager
    def pace(self, samples: int = 1, *, timeout: float | None = None) -> Iterator[int]:
        permit = Permit(self._twin._channel, self.name)
        with self._portal.enter(paced(permit, samples, check_timeout(timeout))) as version, permit.applied():
            yield version

    def follow(self, key: str, field: str, *, offset: int = 0, timeout: float | None = None) -> Iterator[Appended]:
        return self._portal.iterate(self._twin.follow(key, field, offset=offset, timeout=timeout))

    export = _called(_stream.Stream.export)
    import_from = _called(_stream.Stream.import_from)
    seal = _called(_stream.Stream.seal)
    mark_failed = _called(_stream.Stream.mark_failed)
    flush = _called(_stream.Stream.flush)
    fork = _called(_stream.Stream.fork)
    delete = _called(_stream.Stream.delete)
    drop = _called(_stream.Stream.drop)
    list_abandoned = _called(_stream.Stream.list_abandoned)
    advance = _called(_stream.Stream.advance)
    list_tags = _called(_stream.Stream.list_tags)
    wait_tags = _called(_stream.Stream.wait_tags)
    list_drops = _called(_stream.Stream.list_drops)
    wait_drops = _called(_stream.Stream.wait_drops)
    finish = _called(_stream.Stream.finish)
    fail = _called(_stream.Stream.fail)
    reserve = _entered(_stream.Stream.reserve)
    reserve_many = _entered(_stream.Stream.reserve_many)


class Client:
    """See `streamq.Client`."""

    def __init__(self, client: _client.Client, portal: Portal, stack: contextlib.ExitStack) -> None:
        self.address = client.address
        self._twin = client
        self._portal = portal
        self._stack = stack
        self._pid = os.getpid()
        _unclosed.add(self)

    def __enter__(self) -> Client:
        _unclosed.discard(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _unclosed.discard(self)
        self._stack.__exit__(*error)

    def close(self) -> None:
        self.__exit__(None, None, None)

    @property
    def node(self) -> str | None:
        return self._twin.node

    def stream(
        self,
        name: str,
        *,
        tasks: Iterable[str] | None = None,
        keep: bool | None = None,
        durable: bool | None = None,
        replicas: int | None = None,
        create: bool = True,
        keep_last: int | None = None,
        schema: Mapping[str, torch.dtype] | None = None,
    ) -> Stream:
        options: dict[str, Any] = {"replicas": replicas, "create": create, "keep_last": keep_last, "schema": schema}
        stream = self._portal.call(self._twin.stream(name, tasks=tasks, keep=keep, durable=durable, **options))
        return Stream(stream, self._portal)

    def register_buffers(self, tensors: Iterable[torch.Tensor]) -> Buffers:
        return self._twin.register_buffers(tensors)

    streams = _called(_client.Client.streams)
    delete_stream = _called(_client.Client.delete_stream)
    stats = _called(_client.Client.stats)
    checkpoint = _called(_client.Client.checkpoint)
    restore = _called(_client.Client.restore)


_unclosed: set[Client] = set()  # that are in no `with`. Their streams go on working if the client itself is dropped


def _flush_unclosed() -> None:
    for client in [client for client in list(_unclosed) if client._pid == os.getpid()]:
        client._portal.call(flush_at_exit(client._twin))


atexit.register(_flush_unclosed)  # for what other threads submit after the main one has ended
with contextlib.suppress(RuntimeError):  # it has ended already
    # Thread pools, which large puts need, are shut down by this hook, before `atexit`. The last to register runs first.
    threading._register_atexit(_flush_unclosed)  # type: ignore[attr-defined]


def blocking(manager: AbstractAsyncContextManager[_client.Client]) -> Client:
    with contextlib.ExitStack() as stack:
        portal = stack.enter_context(contextlib.closing(Portal()))
        return Client(stack.enter_context(portal.enter(manager)), portal, stack.pop_all())


def start(**options: Unpack[StartOptions]) -> Client:
    """See `streamq.start`."""
    return blocking(_client.start(**options))


def connect(address: str | None = None, **options: Unpack[ConnectOptions]) -> Client:
    """See `streamq.connect`."""
    return blocking(_client.connect(address, **options))
