"""The client process of one system. The runner starts it with: CHANNEL_FD SYSTEM SETTINGS.

The runner names a workload, and each of the system's drivers takes one turn at it. The answer has the new figures, and
whether the workload is done. Between turns the process is idle, while other systems take theirs.
"""

import asyncio
import importlib
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from multiprocessing.connection import Connection

import msgspec

from streamq.bench import sandbox
from streamq.bench.drivers import Driver
from streamq.bench.results import Figure, Settings
from streamq.bench.systems import SYSTEMS, module_of
from streamq.bench.workloads import WORKLOADS
from streamq.bench.workloads.timing import baton, pass_turn


@asynccontextmanager
async def opened(kind: Callable[..., Driver], *arguments: object) -> AsyncIterator[Driver]:
    async with AsyncExitStack() as stack:
        driver = kind(*arguments)
        await driver.open(stack)
        yield driver


async def serve(runner: Connection, name: str, settings: Settings) -> None:
    if SYSTEMS[name].needs_sandbox:
        sandbox.require_loopback_only()
    module = importlib.import_module(module_of(name))
    figures: list[Figure] = []

    async def play(workload: str, label: str, driver: Callable[..., Driver]) -> None:
        async with baton:
            async for measured in WORKLOADS[workload](partial(opened, driver, client), settings):
                figures.append(Figure.of(workload, label, *measured))

    async with module.start() as client, baton:
        players: list[asyncio.Task[None]] = []
        while workload := await asyncio.to_thread(runner.recv):
            if not players:
                players = [asyncio.create_task(play(workload, *each)) for each in module.DRIVERS[workload].items()]
                await asyncio.sleep(0)  # so that they all wait for the baton
            await pass_turn()
            players = [player for player in players if not player.done() or player.result()]  # raises what it raised
            runner.send((figures, not players))
            figures.clear()


if __name__ == "__main__":
    descriptor, system, encoded = sys.argv[1:]
    asyncio.run(serve(Connection(int(descriptor)), system, msgspec.json.decode(encoded, type=Settings)))
