"""Runs an engine until it is told to stop, or its owner goes."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable

import anyio
import msgspec

from streamq.engine.connection import Connection
from streamq.engine.core import Engine, running_engine
from streamq.engine.listener import listen
from streamq.engine.options import EngineOptions
from streamq.errors import StreamqError
from streamq.protocol import Failure

_log = logging.getLogger(__name__)
_TICK_S = 0.05


async def serve(options: EngineOptions, on_ready: Callable[[], None], owner: int | None = None) -> None:
    """With an `owner`, whose pipe is standard input, the engine lives no longer than that process."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if owner is not None:
        loop.add_reader(0, stop.set)
    sys.setswitchinterval(0.001)  # a disk thread that wants the GIL for a moment should not wait long for it
    with listen(options.address) as listener:
        async with running_engine(options) as engine:
            engine.tasks.start_soon(_accept, engine, listener)
            engine.tasks.start_soon(_tick, engine, owner, stop)
            on_ready()
            await stop.wait()


async def _accept(engine: Engine, listener: socket.socket) -> None:
    for peer in itertools.count(1):
        try:
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError as error:
            _log.warning("cannot accept a client: %s", error)
            await anyio.sleep(1)
        else:
            Connection(engine, peer, sock)


async def _tick(engine: Engine, owner: int | None, stop: asyncio.Event) -> None:
    # A child that the owner forked can hold the pipe open after the owner's death, hence the second check.
    while owner is None or os.getppid() == owner:
        engine.tick()
        await anyio.sleep(_TICK_S)
    stop.set()


def embedded() -> None:
    """The process behind `streamq.start`. It reads its options, and answers with one line: null, or a failure."""
    owner, options = msgspec.json.decode(sys.stdin.buffer.readline(), type=tuple[int, EngineOptions])
    logging.basicConfig(format="streamq engine: %(message)s")

    def report(failure: Failure | None = None) -> None:
        os.write(1, msgspec.json.encode(failure) + b"\n")
        os.dup2(2, 1)

    try:
        asyncio.run(serve(options, report, owner))
    except StreamqError as error:
        report(Failure.of(0, error))
