"""Thousands of clients at once, and what they cost the catalog."""

import asyncio
import gc
import resource
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from time import perf_counter
from typing import Any

import streamq
from streamq.bench import data
from streamq.bench.cluster import ends, hosts
from streamq.bench.results import Figure
from streamq.bench.systems import STREAMQ
from streamq.bench.systems.streamq import Rollouts
from streamq.bench.workloads import host
from streamq.client.connection.embedded import embedded_engine
from streamq.config.options import EngineOptions
from streamq.protocol.cluster import interval_s

_AT_ONCE = 8  # connections or stores being opened
_FILES_PER_CLIENT = 9  # over TCP; one through a store
_IDLE_S = 3.0
_ROOM_BYTES = 1 << 30


async def crowd(address: str, clients: int, stores: int, quick: bool) -> AsyncIterator[Figure]:
    """The clients are spread over `stores` on the near host, or go straight to the catalog if there are none.

    Any client's failure ends the run.
    """
    _allow_files(clients * (1 if stores else _FILES_PER_CLIENT) + 8 * stores + 256)
    label = f"{STREAMQ}, {clients:,} clients " + (f"on {stores} stores" if stores else "with no store")
    async with AsyncExitStack() as stack:
        far = hosts.Far(address)
        stack.callback(far.close)
        catalog = far("serve", "streamq", ends.Options("cpu", None, True))
        watcher = await stack.enter_async_context(streamq.connect(catalog, paths=["tcp"]))
        memory, token = max(_ROOM_BYTES // max(stores, 1), 32 << 20), hosts.secret().decode()
        budgets = [memory if index else _ROOM_BYTES for index in range(stores)]  # the first may get a whole round
        options = [EngineOptions.parse(join=catalog, memory=budget, token=token) for budget in budgets]
        doors = await _open(stack, list(map(embedded_engine, options)))
        addresses = [door.local for door in doors] or [catalog]
        start = perf_counter()
        everyone = await _open(stack, [streamq.connect(addresses[n % len(addresses)]) for n in range(clients)])
        streams = await asyncio.gather(*(client.stream("crowd", tasks=["train"]) for client in everyone))
        yield Figure.of("crowd", label, "connecting them all", "s", [perf_counter() - start])

        gc.freeze()  # or this process would spend its time collecting clients, which are seldom all in one
        stack.callback(gc.unfreeze)

        async def cpu_s() -> float:
            return float((await watcher.stats())["engine"]["cpu_s"])

        before = await cpu_s()
        await asyncio.sleep(_IDLE_S)
        idle = (await cpu_s() - before) / _IDLE_S
        yield Figure.of("crowd", label, "the idle catalog", "% of a core", [100 * idle])

        batches = -(-clients // data.BATCH_SIZE)
        queue = Rollouts(everyone[0], data.BATCH_SIZE, batches, name="crowd")
        await queue.open(stack)

        async def one_round(seed: int, writers: list[streamq.Stream]) -> tuple[float, float]:
            samples = data.trajectories(batches * data.BATCH_SIZE, seed)

            async def write(index: int) -> None:
                for sample in samples[index :: len(writers)]:
                    await writers[index].put(sample["uid"], sample)

            async def take() -> list[Any]:
                return [await queue.take() for _ in range(batches)]

            before, start = await cpu_s(), perf_counter()
            taken, _ = await asyncio.gather(take(), asyncio.gather(*map(write, range(len(writers)))))
            moving_s, used_s = perf_counter() - start, await cpu_s() - before
            data.check_batches(samples, taken)
            before = await cpu_s()
            await queue.free(taken)
            await asyncio.sleep(interval_s(stores))  # the catalog may take that long to tell the stores
            return (used_s + await cpu_s() - before) / len(samples) * 1e6, len(samples) / moving_s

        kinds = {"each client puts one": streams, "one client's 64 tasks put": streams[:1] * host.ROLLOUT_TASKS}
        seeds = iter(range(1 << 20))
        await one_round(next(seeds), streams)
        for kind, writers in kinds.items():
            costs, rates = zip(*[await one_round(next(seeds), writers) for _ in range(2 if quick else 5)], strict=True)
            yield Figure.of("crowd", label, f"the catalog's CPU when {kind}", "µs/sample", list(costs))
            yield Figure.of("crowd", label, f"rate when {kind}", "samples/s", list(rates))
        stats = await watcher.stats()
        if stats["engine"]["connections"] < clients or stats["cluster"]["lost_nodes"]:
            raise data.WrongResult(
                f"{stats['engine']['connections']} clients are left; lost: {stats['cluster']['last_lost']}"
            )


async def _open(stack: AsyncExitStack, managers: list[Any]) -> list[Any]:
    opened: list[Any] = []
    for first in range(0, len(managers), _AT_ONCE):
        opened += await asyncio.gather(*map(stack.enter_async_context, managers[first : first + _AT_ONCE]))
    return opened


def _allow_files(count: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < count:
        raise OSError(f"the crowd takes {count:,} open files, and `ulimit -Hn` allows {most:,}: give fewer --clients")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
