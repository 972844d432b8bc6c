"""openYuanrong's key-value client alone, writing to and reading from its shared-memory buffers."""

import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
from yr.datasystem import KVClient

from streamq.bench.data import Columns
from streamq.bench.drivers import Store, arrays_like
from streamq.bench.systems import YUANRONG

HOST, PORT = "127.0.0.1", 31501
# With the exclusive connection, these settings halve the time of a small round trip.
WORKER_OPTIONS = (
    "--shared_memory_size_mb 2048 --enable_thp true --rocksdb_write_mode none --log_monitor false --minloglevel 2"
)


@asynccontextmanager
async def start() -> AsyncIterator[KVClient]:
    """The worker is a daemon, which ends with the sandbox."""
    addresses = f"--worker_address {HOST}:{PORT} --metastore_address {HOST}:2379 --start_metastore_service true"
    subprocess.run(f"dscli start -w {addresses} --arena_per_tenant 1 {WORKER_OPTIONS}".split(), check=True)
    client = KVClient(HOST, PORT, enable_exclusive_connection=True)
    client.init()
    yield client


class YuanrongStore(Store):
    """One value holds the whole batch, and the reader knows its layout."""

    def __init__(self, client: KVClient, like: Columns) -> None:
        self._client, self._landed = client, arrays_like(like)
        self._bytes = sum(column.nbytes for column in self._landed.values())

    async def put(self, keys: list[str], columns: Columns) -> None:
        buffers = self._client.mcreate(["batch"], [self._bytes])
        for stored, column in zip(self._columns(buffers[0].MutableData()), columns.values(), strict=True):
            np.copyto(stored, column.numpy())
        self._client.mset_buffer(buffers)

    async def get(self, keys: list[str]) -> dict[str, np.ndarray]:
        [buffer] = self._client.get_buffers(["batch"])
        for landed, stored in zip(self._landed.values(), self._columns(buffer), strict=True):
            np.copyto(landed, stored)
        return self._landed

    async def delete(self, keys: list[str]) -> None:
        self._client.delete(["batch"])

    def _columns(self, buffer: memoryview) -> np.ndarray:
        column = next(iter(self._landed.values()))
        return np.frombuffer(buffer, column.dtype).reshape(-1, *column.shape)


DRIVERS = {"roundtrip": {YUANRONG: YuanrongStore}, "bulk": {YUANRONG: YuanrongStore}}
