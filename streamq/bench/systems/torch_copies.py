"""What torch alone does with a batch: a copy for each tensor, and one copy of the same bytes as the ceiling."""

from contextlib import AsyncExitStack, nullcontext
from typing import Any

import torch

from streamq.bench.data import STREAM_BATCHES, Payload, Rows, check_rows, moved_to
from streamq.bench.drivers import Mover
from streamq.bench.systems import DEVICE_COPY, PER_COLUMN, PER_FIELD, PINNED_COPY

start = nullcontext


class FieldsToDevice(Mover):
    async def stage(self, payload: Payload) -> None:
        self._rows = payload.rows

    async def move(self) -> Rows:
        return moved_to(self.device, self._rows)


class FieldsToHost(Mover):
    async def stage(self, payload: Payload) -> None:
        self._rows = moved_to(self.device, payload.rows)

    async def move(self) -> Rows:
        return moved_to("cpu", self._rows)


class ColumnsToDevice(FieldsToDevice):
    async def stage(self, payload: Payload) -> None:
        self._rows = payload.joined

    async def check(self, payload: Payload, moved: Rows) -> None:
        check_rows(payload.joined, moved)


class PinnedToDevice(Mover):
    async def open(self, stack: AsyncExitStack) -> None:
        self._from, self._to = self._buffers()

    async def stage(self, payload: Payload) -> None:
        self._source, self._target = self._from[: payload.nbytes], self._to[: payload.nbytes]
        if self._source.is_cpu:
            self._source.numpy()[:] = payload.flat.numpy()
        else:
            self._source.copy_(payload.flat)

    async def move(self) -> torch.Tensor:
        return self._target.copy_(self._source, non_blocking=True)

    async def check(self, payload: Payload, moved: Any) -> None:
        check_rows({"bytes": [payload.flat]}, {"bytes": [moved]})

    def _buffers(self) -> tuple[torch.Tensor, torch.Tensor]:
        pinned = torch.empty(self.bytes_max, dtype=torch.uint8, pin_memory=self.device.type != "cpu")
        return pinned, self.empty(self.device)


class PinnedStream(Mover):
    async def open(self, stack: AsyncExitStack) -> None:
        self._copies = [PinnedToDevice(None, self.device, self.source, self.bytes_max) for _ in range(STREAM_BATCHES)]
        for copy in self._copies:
            await copy.open(stack)

    async def stage(self, payload: Payload) -> None:
        for copy in self._copies:
            await copy.stage(payload)

    async def move(self) -> list[torch.Tensor]:
        return [await copy.move() for copy in self._copies]

    async def check(self, payload: Payload, moved: Any) -> None:
        for copy, target in zip(self._copies, moved, strict=True):
            await copy.check(payload, target)


class PinnedToHost(PinnedToDevice):
    def _buffers(self) -> tuple[torch.Tensor, torch.Tensor]:
        return super()._buffers()[::-1]


class CardToCard(PinnedToDevice):
    def _buffers(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.empty(self.source), self.empty(self.device)


DRIVERS = {
    "h2d": {PER_FIELD: FieldsToDevice, PER_COLUMN: ColumnsToDevice, PINNED_COPY: PinnedToDevice},
    "h2d_stream": {PINNED_COPY: PinnedStream},
    "d2h": {PER_FIELD: FieldsToHost, PINNED_COPY: PinnedToHost},
    "p2p": {DEVICE_COPY: CardToCard},
}
