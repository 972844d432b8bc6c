"""Runs an engine, or a store that joins one, until it is told to stop or its owner goes."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable

import anyio
import msgspec

from streamq.address import is_tcp, unique_address
from streamq.config.options import EngineOptions, Started
from streamq.engine.engine import running_engine
from streamq.engine.garbage import spare_survivors
from streamq.engine.node.connection import Connection, OpenSession
from streamq.engine.node.node import Node
from streamq.engine.output import never_block_on_output
from streamq.engine.stats.export import exporting
from streamq.errors import AuthError, EngineUnavailable, StreamqError
from streamq.net.listener import listen
from streamq.protocol.messages import Failure

_log = logging.getLogger(__name__)
_TICK_S = 0.05
_JOIN_PATIENCE_S = 60.0  # a scheduler may start the stores before the catalog
_REJOIN_S = 0.2


async def serve(options: EngineOptions, on_ready: Callable[[Started], None], owner: int | None = None) -> None:
    """With an `owner`, whose pipe is standard input, it lives no longer than that process."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if owner is not None:
        loop.add_reader(0, stop.set)
    sys.setswitchinterval(0.001)  # a disk thread that wants the GIL for a moment should not wait long for it
    with contextlib.closing(_Doors(unique_address() if is_tcp(options.address) else options.address)) as doors:
        await (_lead if options.join is None else _stay_joined)(options, doors, on_ready, owner, stop)
    _log.info("stopped")


async def _lead(
    options: EngineOptions, doors: _Doors, on_ready: Callable[[Started], None], owner: int | None, stop: asyncio.Event
) -> None:
    with exporting(options.metrics) as export:
        async with running_engine(options) as engine:
            engine.metrics_url = export(engine.stats)
            doors.open(engine.node, engine.open_session)
            engine.node.tasks.start_soon(_tick, engine.tick, owner, stop)
            _log.info("serving at %s", engine.address)
            on_ready(Started(engine.address, doors.local))
            await stop.wait()
            _log.info("stopping")


async def _stay_joined(
    options: EngineOptions, doors: _Doors, on_ready: Callable[[Started], None], owner: int | None, stop: asyncio.Event
) -> None:
    """Once it has joined it never gives up, and comes back empty but for its data directory."""
    from streamq.engine.store.store import running_store

    assert options.join is not None
    deadline: float | None = time.monotonic() + _JOIN_PATIENCE_S
    complaint = None
    while not stop.is_set() and (owner is None or os.getppid() == owner):
        try:
            async with running_store(options, stop) as store:
                doors.open(store.node, store.open_session)
                store.node.tasks.start_soon(_tick, store.tick, owner, stop)
                _log.info("joined the catalog at %s", options.join)
                if deadline is not None:
                    on_ready(Started(options.join, doors.local))
                deadline = complaint = None
                await store.ended()
                if not stop.is_set():
                    _log.warning("lost the catalog at %s: dropping what is in memory, and joining again", options.join)
            del store
            gc.collect()  # the old arena goes now, not when the new one has filled
        except StreamqError as error:
            if deadline is not None and (not isinstance(error, EngineUnavailable) or time.monotonic() > deadline):
                raise
            if complaint != (complaint := str(error)) and not stop.is_set():
                _log.warning("cannot join yet: %s", error)
            await anyio.sleep(_REJOIN_S * (1 if isinstance(error, EngineUnavailable | AuthError) else 10))


class _Doors:
    """The Unix sockets that clients on this host come in by. They stay bound while a store is between joins."""

    def __init__(self, local: str) -> None:
        self.local = local
        self._bound = contextlib.ExitStack()
        self._listeners = {local: self._bound.enter_context(listen(local))}

    def open(self, node: Node, open_session: OpenSession) -> None:
        if (network := node.welcome.network) is not None and network.local not in self._listeners:
            with contextlib.suppress(EngineUnavailable):  # another node on this host was first, and keeps the name
                self._listeners[network.local] = self._bound.enter_context(listen(network.local, patience_s=0))
        for listener in self._listeners.values():
            node.tasks.start_soon(_accept, node, open_session, listener)

    def close(self) -> None:
        self._bound.close()


async def _accept(node: Node, open_session: OpenSession, listener: socket.socket) -> None:
    while True:
        try:
            sock, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError as error:
            _log.warning("cannot accept a client: %s", error)
            await anyio.sleep(1)
        else:
            Connection(node, open_session, sock)


async def _tick(tick: Callable[[], None], owner: int | None, stop: asyncio.Event) -> None:
    # A child that the owner forked can hold the pipe open after the owner's death, hence the second check.
    while owner is None or os.getppid() == owner:
        tick()
        await anyio.sleep(_TICK_S)
    stop.set()


def embedded() -> None:
    """The process behind `streamq.start`. It reads its options, and answers with one line: addresses, or a failure."""
    owner, options = msgspec.json.decode(sys.stdin.buffer.readline(), type=tuple[int, EngineOptions])
    never_block_on_output()
    if options.join is None:
        spare_survivors()
    logging.basicConfig(format="streamq engine: %(message)s", level=options.log_level)
    signal.signal(signal.SIGUSR1, lambda *_: logging.disable(logging.WARNING))  # its whole cluster is being stopped

    def report(started: Started | None, failure: Failure | None = None) -> None:
        os.write(1, msgspec.json.encode((started, failure)) + b"\n")
        os.dup2(2, 1)

    try:
        # Under `asyncio.run`, anyio cannot start a task from a callback where sniffio is installed.
        anyio.run(serve, options, report, owner)
    except StreamqError as error:
        report(None, Failure.of(0, error))
