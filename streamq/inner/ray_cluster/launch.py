"""Starts and stops a Ray job's catalog and stores."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

import ray
from typing_extensions import Unpack

from streamq.address import format_tcp, is_tcp, is_wildcard, socket_name, split_tcp
from streamq.client.connection.ray_discovery import Directions, answer_of, job_name, supervisor_of
from streamq.client.connection.waiting import in_thread
from streamq.config.arguments import LaunchOptions
from streamq.config.options import EngineOptions
from streamq.config.sources import check_options, configure
from streamq.deadlines import Deadline
from streamq.errors import EngineUnavailable, UsageError
from streamq.inner.ray_cluster.actors import Setup, StreamqSupervisor, create
from streamq.net.listener import listen_tcp
from streamq.protocol.messages import Failure
from streamq.threads import NewThread

_STOP_PATIENCE_S = 15.0
_owned: set[Cluster] = set()  # Ray ends an actor whose handle is dropped


class Cluster:
    """The job's catalog and stores. They last until `stop`, or until the process that started them ends."""

    def __init__(self, name: str, supervisor: Any, directions: Directions, started_here: bool) -> None:
        self.address = directions.local
        """Leads to the store of whichever node it is used on. It needs no token, and no Ray."""
        self.tcp_address = directions.catalog
        """The catalog, for stores and clients outside Ray. They need the token."""
        self.started_here = started_here
        self._name = name
        self._supervisor = supervisor
        self._pid = os.getpid()

    def __repr__(self) -> str:
        return f"Cluster({self.address!r}, {self.tcp_address!r})"

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Blocking. Stop the catalog and every store, if this is the `Cluster` that started them."""
        if self in _owned and self._pid == os.getpid():
            _owned.discard(self)
            if job_name() == self._name:
                _stop(self._name, self._supervisor)


def is_running() -> bool:
    """Blocking. Whether this process is in a Ray job that has started streamq."""
    return (name := job_name()) is not None and supervisor_of(name) is not None


def launch(*, start_timeout: float = 120.0, **options: Unpack[LaunchOptions]) -> Cluster:
    """Blocking. Start the job's catalog and stores, unless they are running, and return when every node has one.

    Of several calls, from any processes of the job, the first starts them and its options count. Budgets are per node.
    """
    check_options(options, [*LaunchOptions.__annotations__, "start_timeout"], "launch()")
    if isinstance(start_timeout, bool) or not (isinstance(start_timeout, int | float) and 0 < start_timeout < 1e9):
        raise UsageError(f"start_timeout={start_timeout!r} must be a finite number of seconds above 0")
    name = join_job()
    supervisor, started_here = supervisor_of(name), False
    if supervisor is None:
        with (configuration := configure(**options)).blamed():
            setup = _setup(name, configuration.values)
        node = ray.get_runtime_context().get_node_id()
        try:
            supervisor, started_here = create(StreamqSupervisor, node, setup, name=name), True
        except ValueError:  # another process was quicker
            if (supervisor := supervisor_of(name)) is None:
                raise
    try:
        answer = answer_of(supervisor.ready.remote(start_timeout), start_timeout + _STOP_PATIENCE_S)
        if isinstance(answer, Failure):
            raise answer.error()
    except BaseException:
        if started_here:
            _stop(name, supervisor)
        raise
    cluster = Cluster(name, supervisor, answer, started_here)
    if started_here:
        _owned.add(cluster)
    return cluster


@contextlib.asynccontextmanager
async def launched(options: dict[str, Any]) -> AsyncIterator[Cluster]:
    """`launch`, and `stop` at the end of the block, or as soon as it can if the caller is cancelled meanwhile."""
    clusters: list[Cluster] = []
    try:
        await in_thread(NewThread("launch"), lambda: clusters.append(launch(**options)))
        yield clusters[0]
    finally:
        for cluster in clusters:
            await in_thread(NewThread("launch"), cluster.stop)


def join_job() -> str:
    """The job's name. It starts Ray if that has not been done, which must be in the main thread."""
    if not ray.is_initialized():
        ray.init()
    if (name := job_name()) is None:
        raise UsageError("streamq starts on a node of the cluster, not through Ray Client: call this in an actor")
    return name


def _setup(job: str, values: dict[str, Any]) -> Setup:
    listen = values.get("listen")
    local = f"ipc://@{job}" if listen is None or is_tcp(listen) else listen
    socket_name(local)
    # Ray says which nodes there are, so a site's `join` and `node_name` do not apply.
    values = values | {"listen": _catalog_address(listen), "join": None, "node_name": None}
    options = EngineOptions.parse(**{"token": secrets.token_hex(32)} | values)
    return Setup(replace(options, local=local), values.get("memory"))


def _catalog_address(listen: str | None) -> str:
    """The port is fixed before the catalog starts, so that it has the same one after every restart."""
    host, port = split_tcp(listen) if listen is not None and is_tcp(listen) else ("0.0.0.0", 0)
    if is_wildcard(host):
        host = ray.util.get_node_ip_address()
    if not port:
        with listen_tcp(host, 0) as probe:
            port = probe.getsockname()[1]
    return format_tcp(host, port)


def _stop(name: str, supervisor: Any) -> None:
    try:
        with contextlib.suppress(EngineUnavailable):
            answer_of(supervisor.stop.remote(), _STOP_PATIENCE_S)
    finally:
        ray.kill(supervisor)
    deadline = Deadline(_STOP_PATIENCE_S)
    while supervisor_of(name) == supervisor and deadline.left_s:
        time.sleep(0.01)
