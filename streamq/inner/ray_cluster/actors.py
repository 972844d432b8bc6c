"""The Ray actors. Each keeps one engine process running.

The starter owns the supervisor, the supervisor owns the other nodes' keepers, and an engine goes with its actor.
So Ray's own ownership ends all of them, however the starter ends.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import signal
import subprocess
import time
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, NamedTuple

import anyio
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from streamq.address import format_tcp
from streamq.client.connection.embedded import engine_process
from streamq.client.connection.ray_discovery import Directions
from streamq.config.options import EngineOptions
from streamq.errors import EngineUnavailable, StreamqError
from streamq.inner.ray_cluster.census import ID_CHARS, Census, take_census
from streamq.inner.ray_cluster.sweeper import swept_if_killed
from streamq.protocol.messages import Failure

_log = logging.getLogger("streamq.ray")
_WATCH_S = 0.1
_CENSUS_S = 1.0
_LAST_WORD_S = 2.0  # before a drained node is killed, its store gives up and says what it has left
_RETRY_S = (0.2, 1.0, 5.0)
# Ray may hide every card from an actor that has reserved none, and the Ascend fabric needs one.
_KEEP_NPUS_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1"}


class Setup(NamedTuple):
    catalog: EngineOptions
    memory: int | str | None  # as it was given: each node has its own default and its own limit

    def on_this_node(self, *, is_catalog: bool) -> EngineOptions:
        ip, options = ray.util.get_node_ip_address(), self.catalog
        directory = os.fsencode("catalog" if is_catalog else f"node-{ip}")
        return replace(
            options,
            address=options.address if is_catalog else format_tcp(ip, 0),
            join=None if is_catalog else options.address,
            name=f"{ip}/{ray.get_runtime_context().get_node_id()[:ID_CHARS]}",
            memory_bytes=EngineOptions.parse(memory=self.memory).memory_bytes,
            data_dir=options.data_dir and os.path.join(options.data_dir, directory),
        )


def create(actor: type, node: str, setup: Setup, name: str | None = None) -> Any:
    """On that node, with no resources, outside any placement group, and restarted for as long as the node lives."""
    placed = NodeAffinitySchedulingStrategy(node, soft=False)
    remote = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, max_concurrency=1 << 16)(actor)
    needs_npu = setup.catalog.fabric is not None and setup.catalog.fabric.kind == "ascend"
    environment = {"env_vars": _KEEP_NPUS_VISIBLE} if needs_npu else None
    return remote.options(name=name, scheduling_strategy=placed, runtime_env=environment).remote(setup)


class StreamqStore:
    """Keeps this node's engine running."""

    def __init__(self, setup: Setup, is_catalog: bool = False) -> None:
        self._settled = asyncio.Event()  # the engine is up, or `_failure` says why not
        self._failure: Failure | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._retiring = False
        self._keeping = asyncio.ensure_future(self._keep(setup, is_catalog))

    async def failure(self) -> Failure | None:
        """None once the engine is up."""
        await self._settled.wait()
        return self._failure

    async def hush(self) -> None:
        """The whole cluster is about to stop, so there is nothing to hand over or to warn of."""
        self._signal(signal.SIGUSR1)

    async def retire(self, deadline: float | None) -> None:
        """Have the store hand over its units, and stop once it has no clients, or by that time of day."""
        self._retiring = True
        if not self._signal(signal.SIGUSR2):
            self._keeping.cancel()
        elif deadline is not None:
            await asyncio.wait([self._keeping], timeout=max(deadline - time.time() - _LAST_WORD_S, _LAST_WORD_S))
            self._signal(signal.SIGINT)

    async def stopped(self) -> None:
        await asyncio.wait([self._keeping])

    async def stop(self) -> None:
        await self.hush()
        self._keeping.cancel()
        await self.stopped()

    def _signal(self, number: int) -> bool:
        if self._process is None or self._process.poll() is not None:
            return False
        self._process.send_signal(number)
        return True

    async def _keep(self, setup: Setup, is_catalog: bool) -> None:
        spill_dir = setup.catalog.spill_dir
        with swept_if_killed(spill_dir) if spill_dir else contextlib.nullcontext():
            await self._restart_for_ever(setup, is_catalog)

    async def _restart_for_ever(self, setup: Setup, is_catalog: bool) -> None:
        where, attempts = f"on node {ray.util.get_node_ip_address()}", 0
        while True:
            try:
                async with engine_process(setup.on_this_node(is_catalog=is_catalog)) as (process, _):
                    self._process, self._failure, attempts = process, None, 0
                    self._settled.set()
                    while process.poll() is None:
                        await anyio.sleep(_WATCH_S)
                    if self._retiring:
                        return
                    self._settled.clear()
                _log.warning("streamq's engine %s ended with status %s: restarting it", where, process.returncode)
            except (StreamqError, OSError) as error:
                cause = error if isinstance(error, StreamqError) else StreamqError(str(error))
                failure = Failure.of(0, type(cause)(f"{where}: {cause}"))
                if failure != self._failure:
                    _log.warning("streamq's engine cannot start %s: %s", where, error)
                self._failure = failure
                self._settled.set()
                await anyio.sleep(_RETRY_S[min(attempts, len(_RETRY_S) - 1)])
                attempts += 1


class StreamqSupervisor:
    """Keeps the catalog, which is also its node's store, and a `StreamqStore` on every other node that needs one."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._node = ray.get_runtime_context().get_node_id()
        self._catalog = StreamqStore(setup, is_catalog=True)
        self._stores: dict[str, Any] = {}
        self._needed_at: dict[str, float] = {}  # when each node last needed a store
        self._retiring: dict[str, float | None] = {}  # and by when
        self._alive: set[str] = set()
        self._draining: dict[str, float | None] = {}
        self._counting = asyncio.Lock()
        self._counted_at = -math.inf
        self._errands: set[asyncio.Future[None]] = set()
        self._watching = asyncio.ensure_future(self._watch())

    async def ready(self, timeout_s: float) -> Directions | Failure:
        """When every node that is alive has its store."""
        nodes = [self._node, *(await self._census() - self._draining.keys())]
        for failure in asyncio.as_completed([self._failure_on(node, timeout_s) for node in nodes]):
            if found := await failure:
                return found
        return self._directions(None)

    async def directions(self, node: str | None, address: str | None, timeout_s: float) -> Directions | None:
        """When the store on `node` is up. None if `address` is another engine's."""
        if address not in (None, self._setup.catalog.address, self._setup.catalog.local):
            return None
        return self._directions(await self._failure_on(node or self._node, timeout_s))

    async def stop(self) -> None:
        self._watching.cancel()
        await asyncio.wait([self._watching])
        await self._catalog.hush()
        await asyncio.gather(*(store.stop.remote() for store in self._stores.values()), return_exceptions=True)
        await self._catalog.stop()

    def _directions(self, failure: Failure | None) -> Directions:
        options = self._setup.catalog
        assert options.local is not None and options.key is not None
        return Directions(options.local, options.address, options.key, str(failure.error()) if failure else None)

    async def _failure_on(self, node: str, timeout_s: float) -> Failure | None:
        """Why the store on `node` cannot start. None once it is up, or if the node has left."""
        with anyio.move_on_after(timeout_s):
            failure = await self._catalog.failure()
            while failure is None and node != self._node:
                self._needed_at[node] = time.monotonic()
                if not self._is_serving(node) and node not in await self._census():
                    break
                if node in self._draining:
                    return Failure.of(0, EngineUnavailable("Ray is draining it"))
                with contextlib.suppress(RayError):
                    if self._is_serving(node):
                        failure = await self._stores[node].failure.remote()
                        break
                await anyio.sleep(_CENSUS_S)
            return failure
        return Failure.of(0, EngineUnavailable(f"the store on Ray node {node} was not up within {timeout_s:g} s"))

    def _is_serving(self, node: str) -> bool:
        return node in self._stores and node not in self._retiring

    async def _watch(self) -> None:
        while True:
            try:
                await self._census()
            except RayError:  # Ray's control store may be away for a while
                pass
            except Exception:  # noqa: BLE001 - or no node would get a store or a drain again, in silence
                _log.exception("streamq cannot tell which of Ray's nodes need a store")
                await anyio.sleep(_RETRY_S[-1])
            await anyio.sleep(_CENSUS_S)

    async def _census(self) -> set[str]:
        """Start and retire stores as Ray's other nodes need them. Returns the nodes that are alive."""
        local, asked_at = str(self._setup.catalog.local), time.monotonic()
        async with self._counting:  # many may ask at once, and one count that began after they did serves them all
            if asked_at > self._counted_at:
                began, serving = time.monotonic(), self._stores.keys() - self._retiring.keys()
                census = await anyio.to_thread.run_sync(take_census, self._node, local, serving, abandon_on_cancel=True)
                if self._watching.done():
                    return set()
                self._act_on(census, began)
                self._counted_at = began
        return self._alive

    def _act_on(self, census: Census, now: float) -> None:
        self._alive, self._draining = census.alive, census.draining
        self._needed_at = {
            node: now if node in census.in_use else self._needed_at.get(node, now) for node in census.alive
        }
        for node, needed_at in self._needed_at.items():
            deadline = census.draining.get(node)
            if node not in census.draining and now - needed_at < self._setup.catalog.node_timeout_s:
                if node not in self._stores:
                    self._stores[node] = create(StreamqStore, node, self._setup)
                    self._run(self._forget_when_gone(node))
            elif node in self._stores and (node not in self._retiring or self._retiring[node] != deadline):
                self._retiring[node] = deadline
                self._run(self._retire(self._stores[node], deadline))

    def _run(self, errand: Coroutine[Any, Any, None]) -> None:
        self._errands.add(task := asyncio.ensure_future(errand))
        task.add_done_callback(self._errands.remove)

    async def _retire(self, store: Any, deadline: float | None) -> None:
        with contextlib.suppress(RayError):  # it is killed as soon as it has stopped
            await store.retire.remote(deadline)

    async def _forget_when_gone(self, node: str) -> None:
        """Ray restarts an actor that dies. It gives up on one whose node is lost, or that somebody has killed."""
        try:
            await self._stores[node].stopped.remote()
            if node not in self._retiring:
                return
        except RayError as error:
            _log.warning("streamq's store on Ray node %s is gone: %s", node, error)
        self._retiring.pop(node, None)
        ray.kill(self._stores.pop(node))
