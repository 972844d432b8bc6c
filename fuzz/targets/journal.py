"""A data directory's journal: inspected, then recovered by a real engine, whose streams are then used."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import anyio

from fuzz.judging import refusable
from fuzz.targets import stored
from fuzz.targets.engines import engine_here, scratch
from streamq.engine.durable.inspection import inspect_directory


def seeds() -> Iterator[bytes]:
    return stored.seeds("data")


def run(data: bytes) -> bool:
    with scratch() as directory, refusable():
        inspect_directory(str(data_dir := stored.lay_out("data", data, directory)))
        anyio.run(partial(_recover, data_dir, directory))
        return True
    return False


async def _recover(data_dir: Path, directory: Path) -> None:
    async with engine_here(data_dir) as engine:
        await stored.use(engine, directory)
