"""Runs an engine, or a store that joins one, until it is told to stop or its owner goes."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import resource
import socket
import sys
from collections.abc import Callable
from functools import partial

import anyio
import msgspec

from streamq.address import is_tcp, unique_address
from streamq.config.options import EngineOptions, Started
from streamq.deadlines import Deadline
from streamq.engine.engine import running_engine
from streamq.engine.garbage import spare_survivors
from streamq.engine.node.connection import Connection, OpenSession
from streamq.engine.node.node import Node
from streamq.engine.orders import Orders
from streamq.engine.output import never_block_on_output
from streamq.engine.stats.export import exporting
from streamq.errors import AuthError, EngineUnavailable, StreamqError
from streamq.net import readiness
from streamq.net.listener import listen
from streamq.protocol.messages import Failure

_log = logging.getLogger(__name__)
_JOIN_PATIENCE_S = 60.0  # a scheduler may start the stores before the catalog


async def serve(options: EngineOptions, on_ready: Callable[[Started], None], owner: int | None = None) -> None:
    """With an `owner`, whose pipe is standard input, it lives no longer than that process."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    (orders := Orders(options.drain_timeout_s)).listen()
    if owner is not None:
        asyncio.get_running_loop().add_reader(0, _owner_has_gone, orders)
    gc.set_threshold(700, 10, 50)  # with thousands of clients, a full collection takes tens of milliseconds
    sys.setswitchinterval(0.001)  # a disk thread that wants the GIL for a moment should not wait long for it
    with contextlib.closing(_Doors(unique_address() if is_tcp(options.address) else options.address)) as doors:
        await (_lead if options.join is None else _stay_joined)(options, doors, on_ready, owner, orders)
    _log.info("stopped")


def _owner_has_gone(orders: Orders) -> None:
    asyncio.get_running_loop().remove_reader(0)
    orders.stop()


async def _lead(
    options: EngineOptions, doors: _Doors, on_ready: Callable[[Started], None], owner: int | None, orders: Orders
) -> None:
    with exporting(options.metrics) as export:
        async with running_engine(options) as engine:
            engine.metrics_url = export(engine.stats)
            doors.name(engine.node)
            engine.node.tasks.start_soon(doors.accept, engine.node, engine.open_session)
            engine.node.tasks.start_soon(_tick, engine.tick, owner, orders)
            _log.info("serving at %s", engine.address)
            on_ready(Started(engine.address, doors.local))
            await orders.stopping.wait()
            _log.info("stopping")


async def _stay_joined(
    options: EngineOptions, doors: _Doors, on_ready: Callable[[Started], None], owner: int | None, orders: Orders
) -> None:
    """Once it has joined it never gives up. To a catalog that has restarted, it brings only its data directory."""
    from streamq.engine.store.store import REJOIN_S, running_store

    assert options.join is not None
    deadline: Deadline | None = Deadline(_JOIN_PATIENCE_S)
    complaint = None
    while True:
        try:
            async with running_store(options, orders) as store:
                doors.name(store.node)
                store.node.tasks.start_soon(_tick, store.tick, owner, orders)
                _log.info("joined the catalog at %s", options.join)
                if deadline is not None:
                    on_ready(Started(options.join, doors.local))
                deadline = complaint = None
                await store.run(partial(doors.accept, store.node, store.open_session))
        except StreamqError as error:
            if orders.draining or (owner is not None and os.getppid() != owner):
                return
            if deadline is not None and not (isinstance(error, EngineUnavailable) and deadline.left_s):
                raise
            if complaint != (complaint := str(error)):
                _log.warning("cannot join yet: %s", error)
            await anyio.sleep(REJOIN_S * (1 if isinstance(error, EngineUnavailable | AuthError) else 10))
        else:
            if not store.was_reset:
                return store.check_left_nothing()
            _log.warning("the catalog at %s has stopped or restarted: dropping what is in memory", options.join)
            del store
            gc.collect()  # the old arena goes now, not when the new one has filled


class _Doors:
    """The Unix sockets that clients on this host come in by. They stay bound while a store is between joins."""

    def __init__(self, local: str) -> None:
        self.local = local
        self._bound = contextlib.ExitStack()
        self._listeners = {local: self._bound.enter_context(listen(local))}

    def name(self, node: Node) -> None:
        """Add the one that the clients of its cluster look for."""
        if (network := node.welcome.network) is not None and network.local not in self._listeners:
            with contextlib.suppress(EngineUnavailable):  # another node on this host was first, and keeps the name
                self._listeners[network.local] = self._bound.enter_context(listen(network.local, patience_s=0))

    async def accept(self, node: Node, open_session: OpenSession) -> None:
        async with anyio.create_task_group() as tasks:
            for listener in self._listeners.values():
                tasks.start_soon(_accept, node, open_session, listener)

    def close(self) -> None:
        self._bound.close()


async def _accept(node: Node, open_session: OpenSession, listener: socket.socket) -> None:
    while True:
        sock, _ = await readiness.accept(listener)
        Connection(node, open_session, sock)


async def _tick(tick: Callable[[], float], owner: int | None, orders: Orders) -> None:
    """`tick` returns the time until the next."""
    while True:
        if owner is not None and os.getppid() != owner:  # a child that it forked can hold the pipe open
            orders.stop()
        await anyio.sleep(tick())


def embedded() -> None:
    """The process behind `streamq.start`. It reads its options, and answers with one line: addresses, or a failure."""
    owner, options = msgspec.json.decode(sys.stdin.buffer.readline(), type=tuple[int, EngineOptions])
    never_block_on_output()
    if options.join is None:
        spare_survivors()
    logging.basicConfig(format="streamq engine: %(message)s", level=options.log_level)
    ready = False

    def report(started: Started | None, failure: Failure | None = None) -> None:
        nonlocal ready
        ready = True
        os.write(1, msgspec.json.encode((started, failure)) + b"\n")
        os.dup2(2, 1)

    try:
        # Under `asyncio.run`, anyio cannot start a task from a callback where sniffio is installed.
        anyio.run(serve, options, report, owner)
    except StreamqError as error:
        if ready:
            sys.exit(f"streamq engine: {error}")
        report(None, Failure.of(0, error))
