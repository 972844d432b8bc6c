"""Starting an engine, and connecting to one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
import torch
from typing_extensions import Unpack

from streamq.address import is_tcp
from streamq.client.arguments import check_integer, check_name, check_names, check_timeout
from streamq.client.connection.channel import Channel
from streamq.client.connection.embedded import embedded_engine
from streamq.client.connection.link import Endpoint, Link
from streamq.client.connection.ray_discovery import reach
from streamq.client.connection.waiting import ANSWER_PATIENCE_S, in_thread
from streamq.client.consume.batches import drive
from streamq.client.context import Context
from streamq.client.conversions import check_schema
from streamq.client.opening import Opening
from streamq.client.read.slots import Buffers
from streamq.client.stream import Stream
from streamq.config.arguments import ConnectOptions, Directory, StartOptions
from streamq.config.options import OPTIONS, absolute_path
from streamq.config.sources import CLIENT_ARGUMENTS, Configuration, check_options, configure
from streamq.errors import AuthError, EngineUnavailable, SchemaError, StreamqError, UsageError, name_some
from streamq.net.access import key_of
from streamq.net.fabric import parse_fabric
from streamq.paths.router import Router
from streamq.protocol import messages as p
from streamq.sizes import parse_size
from streamq.threads import NewThread

_log = logging.getLogger(__name__)


class Client:
    """A connection to an engine, on one event loop. `start` and `connect` make these."""

    def __init__(self, context: Context) -> None:
        self.address: str = context.channel.link.endpoint.address
        self._context = context
        self._channel = context.channel
        self._streams: dict[str, Stream] = {}
        self._leave: Callable[[], Awaitable[None]] | None = None

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, kind: type | None, *_: object) -> None:
        if kind is not None:  # as in any block that raises, nothing is flushed
            self._streams.clear()
        await self.aclose()

    async def aclose(self) -> None:
        """Flush and disconnect, as the end of a block does. An engine that `start` made for this client stops."""
        leave, self._leave = self._leave, None
        if leave is not None:
            await leave()

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    @property
    def node(self) -> str | None:
        """The name of the node whose memory this client shares, as in `stats`. None if everything goes over TCP."""
        link = self._channel.link
        if not link.attached:
            return None
        return p.ONLY_NODE if link.welcome.network is None else link.welcome.network.node

    async def stream(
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
        """Create a stream, or attach to it. An option left out fixes nothing; one that contradicts is an error."""
        name = check_name(name, "stream name")
        if tasks is not None and not (tasks := check_names(tasks, "task name")):
            raise SchemaError(f"stream {name!r} needs at least one task: leave tasks= out to declare none yet")
        flags = [None if flag is None else bool(flag) for flag in (keep, durable)]
        if replicas is not None and (type(replicas) is not int or replicas not in (1, 2)):
            raise UsageError(f"replicas={replicas!r} must be 1 or 2")
        request = p.Attach(0, name, tasks, flags[0], flags[1], replicas=replicas, create=bool(create))
        if keep_last is not None:
            request.keep_last = check_integer(keep_last, 0, "keep_last= must be a number of samples", UsageError)
        request.schema = check_schema(schema)
        return await self._open(request)

    async def streams(self) -> list[str]:
        """The names of the engine's streams, sorted."""
        names: list[str] = await self._channel.call(p.ListStreams(0))
        return names

    async def delete_stream(self, name: str) -> bool:
        """Free a stream and its name, and return whether there was one. Its waits and handles raise `StreamClosed`."""
        existed: bool = await self._channel.call(p.DeleteStream(0, name := check_name(name, "stream name")))
        if name not in self._channel.streams:
            self._streams.pop(name, None)
        return existed

    def register_buffers(self, tensors: Iterable[torch.Tensor]) -> Buffers:
        """Make the consumer's own contiguous tensors into slots for `consume(into=)`, one batch each."""
        return Buffers(tensors)

    async def stats(self) -> dict[str, Any]:
        """The engine's counters, as a plain dict."""
        stats: dict[str, Any] = await self._channel.call(p.Stats(0))
        return stats

    async def checkpoint(self, path: Directory, *, streams: Iterable[str] | None = None) -> None:
        """Write a snapshot of `streams`, or of all, to a directory. It replaces an older one atomically."""
        request = p.Checkpoint(0, absolute_path(path, "path"), _chosen(streams))
        await self._flush()
        await self._checkpoint(request)

    async def _checkpoint(self, request: p.Checkpoint) -> None:
        (samples, streams, older), path = await self._channel.call(request), os.fsdecode(request.path)
        if samples:
            _log.warning(
                "the checkpoint at %r lacks %d samples of stream %s that are lost: `streamq inspect` names them%s",
                path,
                samples,
                name_some(streams),
                f". The one before has some of them, so it is kept in {os.path.join(path, older)!r}" if older else "",
            )

    async def restore(self, path: Directory, *, streams: Iterable[str] | None = None) -> None:
        """Replace `streams`, or those of a checkpoint that are this job's, all or none."""
        request = p.Restore(0, absolute_path(path, "path"), _chosen(streams))
        await self._flush()
        if others := await self._channel.call(request):
            _log.warning("restore left stream %s alone, as another job's: streams= overrides that", name_some(others))

    async def _open(self, request: p.Attach) -> Stream:
        opened = await self._channel.attach(request)
        if opened.name not in self._streams or self._streams[opened.name]._channel.opened is not opened:
            self._streams[opened.name] = Stream(opened, self._context)
        return self._streams[opened.name]

    async def _flush(self) -> None:
        errors = []
        for stream in list(self._streams.values()):
            try:
                await stream.flush()
            except StreamqError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    async def _close(self, *, clean: bool) -> None:
        cursors = list(self._context.cursors)
        try:
            for cursor in cursors:
                cursor.abandon(EngineUnavailable(f"this client of {self.address} is closed"))
        finally:
            try:
                with anyio.move_on_after(ANSWER_PATIENCE_S, shield=True), contextlib.suppress(StreamqError):
                    if self._channel.connected:
                        await self._channel.call(p.Bye(0, clean))
                    for cursor in cursors:
                        await drive(cursor.close(acknowledge=False))
            finally:
                self._channel.close()
                await in_thread(NewThread("close"), self._context.release)


def _chosen(streams: Iterable[str] | None) -> list[str] | None:
    if streams is not None and not (streams := check_names(streams, "stream name")):
        raise UsageError("streams= needs at least one name")
    return streams


def connect(address: str | None = None, **options: Unpack[ConnectOptions]) -> Opening[Client]:
    """A client of a running engine. The address defaults to `STREAMQ_ADDRESS`, the Ray job's, or `streamq serve`'s.

    Use it in `async with`; or await it, and call `aclose` later.
    With an `hbm` budget, the device tensors that this client puts stay on their card while there is room.
    A TCP address needs the `token`, or `STREAMQ_TOKEN`, and leads to the store on this host if there is one.
    An `ipc://` address admits the engine's own user and no other, so it does not look at `token`.
    With `fabric`, or `STREAMQ_FABRIC`, it reads other nodes by Mooncake, which listens with no credentials.
    Of the TOML file that `config` or `STREAMQ_CONFIG` names, it uses the token and the fabric.
    """
    check_options(options, ["address", *ConnectOptions.__annotations__], "connect()")
    return Opening(_connected(_configured(options)[1], address, None))


def start(**options: Unpack[StartOptions]) -> Opening[Client]:
    """Start an engine, and give a client of it, whose block or `aclose` ends both. Others connect to its `address`.

    With `join`, it is a store of the engine at that TCP address, and holds what clients on this host put.
    An option that is left out comes from its `STREAMQ_*` variable, or else from the TOML file that `config` names.
    """
    return Opening(_started(options))


@contextlib.asynccontextmanager
async def _started(options: Mapping[str, Any]) -> AsyncIterator[Client]:
    check_options(options, [*OPTIONS, *CLIENT_ARGUMENTS, "config"], "start()")
    configuration, settings = _configured(options)
    async with embedded_engine(configuration.engine()) as started, _connected(settings, *started) as client:
        yield client


def _configured(options: Mapping[str, Any]) -> tuple[Configuration, _Settings]:
    shared = dict(options)
    own = {name: shared.pop(name) for name in CLIENT_ARGUMENTS if name in shared}
    values = (configuration := configure(**shared)).values
    return configuration, _Settings(token=values.get("token"), fabric=values.get("fabric"), **own)


@dataclass(frozen=True)
class _Settings:
    paths: Sequence[str] | None = None
    token: str | None = field(default=None, repr=False)
    allow_pickle: bool = False
    hbm: int | str | None = None
    engine_timeout: float = 30.0
    fabric: str | None = None


@contextlib.asynccontextmanager
async def _connected(settings: _Settings, address: str | None, local: str | None) -> AsyncIterator[Client]:
    if not check_timeout(timeout_s := settings.engine_timeout):
        raise UsageError(f"engine_timeout must be a finite number of seconds above 0, not {timeout_s!r}")
    router = Router(settings.paths, parse_fabric(settings.fabric))
    hbm_bytes = 0 if settings.hbm is None else parse_size(settings.hbm, "hbm")
    shares_memory = not router.drivers.keys() <= {"tcp", "fabric"}
    dial = partial(_link, local=local, token=settings.token, timeout_s=float(timeout_s), shares_memory=shares_memory)
    reaching = NewThread("dial").submit(reach, address, dial, float(timeout_s), shares_memory)
    link = await asyncio.wrap_future(reaching)
    client = Client(Context(Channel(link), router, settings.allow_pickle, hbm_bytes))
    clean = False
    try:
        yield client
        await client._flush()
        clean = True
    finally:
        await client._close(clean=clean)


def _link(address: str, local: str | None, token: str | None, timeout_s: float, shares_memory: bool) -> Link:
    """Blocking. The catalog says by what name to look for its store on this host."""
    if not is_tcp(address):
        if not shares_memory:
            raise UsageError(f"paths= allows only the network, but {address} is not a tcp:// address")
        return Link(Endpoint(address, timeout_s))
    endpoint = Endpoint(address, timeout_s, key_of(token))
    if local is not None and shares_memory:
        return Link(endpoint._replace(local=local))
    remote = Link(endpoint)
    if not shares_memory or remote.welcome.network is None:
        return remote
    try:
        attached = Link(endpoint._replace(local=remote.welcome.network.local))
    except AuthError:
        _log.warning("this host's store belongs to another user, so this client goes over TCP")
        return remote
    except EngineUnavailable:
        if (name := remote.welcome.network.neighbour) is not None:
            _log.warning("this host's store %r does not answer, so this client goes over TCP until it is closed", name)
        return remote
    remote.close()
    return attached
