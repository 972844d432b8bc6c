"""The same API, blocking. One client may be used from many threads, and their puts are coalesced together."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, TypeVar

import torch
from typing_extensions import Unpack

from streamq.client import client as _client
from streamq.client import stream as _stream
from streamq.client.arguments import check_names
from streamq.client.batch.batch import BatchBase
from streamq.client.connection.portal import Portal
from streamq.client.consume.cursor import Cursor, Steps
from streamq.client.consume.options import ConsumeOptions
from streamq.client.read.get import slot_for
from streamq.client.read.slots import Buffers
from streamq.client.watch import Appended, Drops, TagChanges
from streamq.client.write.reserve import Spec
from streamq.config.arguments import ConnectOptions, Directory, StartOptions
from streamq.devices import cards_in_use

__all__ = ["Batch", "BatchStream", "Client", "Stream", "connect", "start"]

_T = TypeVar("_T")
_Filling = contextlib.AbstractContextManager[dict[str, torch.Tensor]]


def _drive(steps: Steps[_T]) -> _T:
    try:
        while True:
            future, timeout = next(steps)
            concurrent.futures.wait([future], timeout)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        steps.close()


class Batch(BatchBase):
    """See `streamq.Batch`."""

    def ack(self) -> None:
        if confirmation := self._settle("ack"):
            confirmation.result()

    def retry(self) -> None:
        if confirmation := self._settle("retry"):
            confirmation.result()

    def reject(self, *groups: Any) -> None:
        if confirmation := self._reject(groups):
            confirmation.result()


class BatchStream:
    """See `streamq.BatchStream`."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def __iter__(self) -> BatchStream:
        return self

    def __next__(self) -> Batch:
        taken = _drive(self._cursor.next())
        if taken is None:
            raise StopIteration
        return Batch(*taken, keep_alive=self if self._cursor.manual else None)

    def __enter__(self) -> BatchStream:
        _drive(self._cursor.open())
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        _drive(self._cursor.close(acknowledge=kind is None, failed=kind is not None))

    def close(self) -> None:
        _drive(self._cursor.close(acknowledge=False))

    def __del__(self) -> None:
        self._cursor.abandon()


class Stream:
    """See `streamq.Stream`."""

    def __init__(self, stream: _stream.Stream, portal: Portal) -> None:
        self.name = stream.name
        self._stream = stream
        self._portal = portal

    def put(self, key: str, fields: Mapping[str, Any], **options: Unpack[_stream.PutOptions]) -> None:
        self._portal.call(self._stream.put(key, self._stream._fields(fields) if cards_in_use() else fields, **options))

    def put_many(
        self, keys: Iterable[str], columns: Mapping[str, Any], **options: Unpack[_stream.PutManyOptions]
    ) -> None:
        keys = check_names(keys, "key")
        self._portal.call(self._stream.put_many(keys, self._stream._columns(columns, len(keys)), **options))

    def put_shared(
        self, keys: Iterable[str], fields: Mapping[str, Any], **options: Unpack[_stream.PutManyOptions]
    ) -> None:
        self._portal.call(self._stream._put_shared(keys, self._stream._one_row(fields), **options))

    def append(
        self,
        key: str,
        fields: Mapping[str, Any],
        *,
        offset: int | Mapping[str, int] | None = None,
        seal: bool = False,
        **options: Unpack[_stream.PutOptions],
    ) -> None:
        self._portal.call(self._stream._edit(key, *self._stream._appending(fields, offset, seal), **options))

    def seal(self, key: str, fields: Iterable[str] | None = None) -> None:
        self._portal.call(self._stream.seal(key, fields))

    def mark_failed(self, key: str, reason: object, *, tags: _stream.TagsLike = None) -> None:
        self._portal.call(self._stream.mark_failed(key, reason, tags=tags))

    def submit(
        self,
        key: str,
        fields: Mapping[str, Any],
        *,
        tags: _stream.TagsLike = None,
        version: int | None = None,
        create: bool = True,
    ) -> None:
        snapshot = self._stream._fields(fields, snapshot=True)
        self._portal.call(self._stream.submit(key, snapshot, tags=tags, version=version, create=create))

    def flush(self) -> None:
        self._portal.call(self._stream.flush())

    def reserve(
        self,
        key: str,
        specs: Mapping[str, Spec],
        fields: Mapping[str, Any] | None = None,
        **options: Unpack[_stream.PutOptions],
    ) -> _Filling:
        return self._portal.enter(self._stream.reserve(key, specs, fields, **options))

    def reserve_many(
        self,
        keys: Iterable[str],
        specs: Mapping[str, Spec],
        columns: Mapping[str, Any] | None = None,
        **options: Unpack[_stream.PutManyOptions],
    ) -> _Filling:
        return self._portal.enter(self._stream.reserve_many(keys, specs, columns, **options))

    def consume(self, fields: Iterable[str], **options: Unpack[ConsumeOptions]) -> BatchStream:
        return BatchStream(self._stream._cursor(fields, **options))

    def get(
        self,
        keys: Iterable[str],
        fields: Iterable[str] | None = None,
        *,
        into: torch.Tensor | None = None,
        copy: bool = True,
    ) -> Batch:
        return Batch(self._portal.call(self._stream._get(keys, fields, slot_for(into, copy), copy)))

    def delete(self, keys: Iterable[str]) -> None:
        self._portal.call(self._stream.delete(keys))

    def advance(self, version: int) -> None:
        self._portal.call(self._stream.advance(version))

    def pace(self, samples: int = 1, *, timeout: float | None = None) -> contextlib.AbstractContextManager[int]:
        return self._portal.enter(self._stream.pace(samples, timeout=timeout))

    def follow(self, key: str, field: str, *, offset: int = 0, timeout: float | None = None) -> Iterator[Appended]:
        return self._portal.iterate(self._stream.follow(key, field, offset=offset, timeout=timeout))

    def list_tags(self, since: str | None = None) -> TagChanges:
        return self._portal.call(self._stream.list_tags(since))

    def wait_tags(self, since: str | None, *, timeout: float | None = None) -> TagChanges:
        return self._portal.call(self._stream.wait_tags(since, timeout=timeout))

    def list_drops(self, since: int = 0) -> Drops:
        return self._portal.call(self._stream.list_drops(since))

    def wait_drops(self, since: int, *, timeout: float | None = None) -> Drops:
        return self._portal.call(self._stream.wait_drops(since, timeout=timeout))

    def finish(self) -> None:
        self._portal.call(self._stream.finish())

    def fail(self, reason: object) -> None:
        self._portal.call(self._stream.fail(reason))


class Client:
    """See `streamq.Client`."""

    def __init__(self, client: _client.Client, portal: Portal) -> None:
        self.address = client.address
        self._client = client
        self._portal = portal

    @property
    def node(self) -> str | None:
        return self._client.node

    def stream(
        self,
        name: str,
        *,
        tasks: Iterable[str] | None = None,
        keep: bool | None = None,
        durable: bool | None = None,
        replicas: int | None = None,
    ) -> Stream:
        stream = self._portal.call(
            self._client.stream(name, tasks=tasks, keep=keep, durable=durable, replicas=replicas)
        )
        return Stream(stream, self._portal)

    def register_buffers(self, tensors: Iterable[torch.Tensor]) -> Buffers:
        return self._client.register_buffers(tensors)

    def stats(self) -> dict[str, Any]:
        return self._portal.call(self._client.stats())

    def checkpoint(self, path: Directory) -> None:
        self._portal.call(self._client.checkpoint(path))

    def restore(self, path: Directory) -> None:
        self._portal.call(self._client.restore(path))


@contextlib.contextmanager
def blocking(manager: contextlib.AbstractAsyncContextManager[_client.Client]) -> Iterator[Client]:
    with contextlib.closing(Portal()) as portal, portal.enter(manager) as client:
        yield Client(client, portal)


def start(**options: Unpack[StartOptions]) -> contextlib.AbstractContextManager[Client]:
    """See `streamq.start`."""
    return blocking(_client.start(**options))


def connect(address: str | None = None, **options: Unpack[ConnectOptions]) -> contextlib.AbstractContextManager[Client]:
    """See `streamq.connect`."""
    return blocking(_client.connect(address, **options))
