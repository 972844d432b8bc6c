"""Where the streams are: on a running engine, or in a checkpoint, which a small engine of our own reads in place."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import click

from streamq.cli.probe import locate, named
from streamq.client.connection.link import ask_once
from streamq.config.options import EngineOptions, absolute_path
from streamq.config.sources import configure
from streamq.errors import UsageError
from streamq.protocol import messages as p
from streamq.protocol.jobs import NOTES, PUBLIC, job_of, prefix_of

if TYPE_CHECKING:
    from streamq import Client

_LOOK_AGAIN_S = 0.2


class Source:
    def __init__(self, address: str | None, checkpoint: str | None, timeout: float, **options: Any) -> None:
        if address and checkpoint:
            raise UsageError("give an engine's address or a checkpoint, not both")
        self._checkpoint = checkpoint or ""
        self._endpoint = None if checkpoint else locate(address, timeout, **options)
        self._token = None if checkpoint else configure(**options).values.get("token")
        self._streams: dict[str, Any] | None = None
        self.where = f"in {checkpoint!r}" if self._endpoint is None else f"at {self._endpoint.address}"

    def streams(self) -> dict[str, Any]:
        """Their counters, by name."""
        if self._streams is None:
            streams = self._stored() if self._endpoint is None else ask_once(self._endpoint, p.Stats(1))["streams"]
            self._streams = {name: streams[name] for name in sorted(streams) if name.rpartition("/")[2] != NOTES}
        return self._streams

    def resolve(self, name: str, *, wait: bool = False, create: bool = False) -> str:
        if wait and named(name, self.streams(), required=False) is None:
            click.echo(f"Waiting for stream {name!r} {self.where}.", err=True)
            while named(name, self.streams(), required=False) is None:
                time.sleep(_LOOK_AGAIN_S)
                self._streams = None
        return named(name, self.streams(), required=not create) or name

    def remove(self, name: str) -> None:
        if self._endpoint is not None:
            ask_once(self._endpoint, p.DeleteStream(1, name))
        else:
            from streamq.engine.durable.removal import remove_stream

            asyncio.run(remove_stream(self._checkpoint, name))

    @contextlib.asynccontextmanager
    async def client(self, stream: str, *, allow_pickle: bool = False) -> AsyncIterator[Client]:
        from streamq.client.client import connect
        from streamq.client.connection.embedded import embedded_engine

        if self._endpoint is not None:
            async with connect(self._endpoint.address, token=self._token, allow_pickle=allow_pickle) as client:
                yield client
            return
        names = sorted({stream} | {prefix_of(job_of(stream)) + PUBLIC} & self.streams().keys())  # it may link there
        # No option comes from the environment, whose data_dir or address would be those of the user's real engine.
        async with embedded_engine(EngineOptions.parse(memory="32MiB")) as started, connect(started.address) as client:
            await client._channel.call(p.Restore(0, absolute_path(self._checkpoint, "path"), names, in_place=True))
            yield client

    def _stored(self) -> dict[str, Any]:
        from streamq.engine.catalog.journal.replay import Replay
        from streamq.engine.durable.journal_file import read_records

        streams = Replay(read_records(self._checkpoint), self._checkpoint, 0.0).streams
        return {name: stream.stats() for name, stream in streams.items()}
