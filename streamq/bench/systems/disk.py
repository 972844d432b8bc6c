"""The disk alone: one file, written and read in sequence with O_DIRECT, 16 MiB to a call."""

import os
from collections.abc import AsyncIterator
from contextlib import nullcontext
from io import FileIO

import numpy as np

from streamq.bench.data import Chunk, ChunkRows
from streamq.bench.disk import DIRECTORY
from streamq.bench.drivers import Spool
from streamq.bench.systems import DISK

start = nullcontext


class PlainFile(Spool):
    def __init__(self, client: None, budget_bytes: int) -> None:
        self._path, self._landed = DIRECTORY / "plain", Chunk().stamped(-1)

    async def write(self, chunk: np.ndarray) -> None:
        with self._open("a") as file:
            file.write(chunk.data)

    async def on_disk_bytes(self) -> int:
        return self._path.stat().st_size

    async def read(self) -> AsyncIterator[ChunkRows]:
        with self._open("r") as file:
            while file.readinto(self._landed.data):
                yield self._landed

    async def clear(self) -> None:
        self._path.unlink()

    def _open(self, mode: str) -> FileIO:
        return FileIO(self._path, mode, opener=lambda path, flags: os.open(path, flags | os.O_DIRECT, 0o600))


DRIVERS = {"spill": {DISK: PlainFile}}
