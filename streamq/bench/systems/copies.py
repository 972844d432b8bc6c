"""Two single-threaded copies between warm buffers of one process: into a store, and out of it."""

from contextlib import AsyncExitStack, nullcontext
from typing import Any

import msgspec
import numpy as np

from streamq.bench.data import Columns, Rows, Sample, by_field
from streamq.bench.drivers import Buffer, Space, Store, arrays_like
from streamq.bench.heavy import SHAPES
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


class CopiedSamples(Buffer):
    """Python values go through MessagePack, which refers to the tensors by their places. One copy reads it all."""

    async def open(self, stack: AsyncExitStack) -> None:
        self.stored, self.landed = Space(self.room_bytes), Space(self.room_bytes).memory

    def begin(self) -> None:
        self.stored.used = 0

    async def put(self, key: str, prepared: Sample) -> slice:
        encoded = np.frombuffer(msgspec.msgpack.encode(prepared, enc_hook=self._store), np.uint8)
        start = self.stored.used
        self.stored.copy(encoded)
        return slice(start, start + len(encoded))

    async def read(self, wanted: list[list[slice]], fields: list[str]) -> list[Rows]:
        self.move(max(place.stop for batch in wanted for place in batch))
        decode = msgspec.msgpack.Decoder(ext_hook=self._view).decode
        return [by_field([decode(self.landed[place].data) for place in batch]) for batch in wanted]

    def move(self, nbytes: int) -> None:
        self.landed[:nbytes] = self.stored.memory[:nbytes]

    def _store(self, tensor: Any) -> msgspec.msgpack.Ext:
        start, array = self.stored.used, self.stored.copy(tensor.numpy())
        return msgspec.msgpack.Ext(0, msgspec.msgpack.encode((array.shape, array.dtype.str, start)))

    def _view(self, code: int, encoded: memoryview) -> np.ndarray:
        shape, dtype, start = msgspec.msgpack.decode(encoded)
        return np.ndarray(shape, dtype, self.landed, start)


DRIVERS = {"roundtrip": {COPIES: Copies}, "bulk": {COPIES: Copies}} | {name: {COPIES: CopiedSamples} for name in SHAPES}
