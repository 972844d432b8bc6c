"""The client process of one system. The runner starts it with: FIGURES_FILE SYSTEM SETTINGS WORKLOAD..."""

import asyncio
import importlib
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import msgspec

from streamq.bench import sandbox
from streamq.bench.drivers import Driver
from streamq.bench.results import Figure, Settings
from streamq.bench.systems import SYSTEMS, module_of
from streamq.bench.workloads import WORKLOADS


@asynccontextmanager
async def opened(kind: Callable[..., Driver], *arguments: object) -> AsyncIterator[Driver]:
    async with AsyncExitStack() as stack:
        driver = kind(*arguments)
        await driver.open(stack)
        yield driver


async def measure(figures: Path, name: str, settings: Settings, workloads: list[str]) -> None:
    if SYSTEMS[name].needs_sandbox:
        sandbox.require_loopback_only()
    module = importlib.import_module(module_of(name))
    async with module.start() as client:
        for workload in workloads:
            for label, driver in module.DRIVERS[workload].items():
                async for measured in WORKLOADS[workload](partial(opened, driver, client), settings):
                    with figures.open("ab") as file:
                        file.write(msgspec.json.encode(Figure.of(workload, label, *measured)) + b"\n")


if __name__ == "__main__":
    path, system, encoded, *chosen = sys.argv[1:]
    asyncio.run(measure(Path(path), system, msgspec.json.decode(encoded, type=Settings), chosen))
