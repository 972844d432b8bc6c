"""Two single-threaded copies between warm buffers of one process: into a store, and out of it."""

from contextlib import AsyncExitStack, nullcontext

import numpy as np

from streamq.bench.data import Columns
from streamq.bench.drivers import Store, arrays_like
from streamq.bench.systems import COPIES

start = nullcontext


class Copies(Store):
    async def open(self, stack: AsyncExitStack) -> None:
        self._stored, self._landed = arrays_like(self.like), arrays_like(self.like)

    async def put(self, keys: list[str], columns: Columns) -> None:
        for name, column in columns.items():
            np.copyto(self._stored[name], column.numpy())

    async def get(self, keys: list[str]) -> dict[str, np.ndarray]:
        for name, column in self._stored.items():
            np.copyto(self._landed[name], column)
        return self._landed

    async def delete(self, keys: list[str]) -> None:
        """The next put overwrites the same buffers."""


DRIVERS = {"roundtrip": {COPIES: Copies}, "bulk": {COPIES: Copies}}
