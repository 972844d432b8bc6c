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
    _BATCHES = 1

    async def open(self, stack: AsyncExitStack) -> None:
        self._whole = [self._buffers() for _ in range(self._BATCHES)]

    async def stage(self, payload: Payload) -> None:
        self._pairs = [(source[: payload.nbytes], target[: payload.nbytes]) for source, target in self._whole]
        for source, _ in self._pairs:
            if source.is_cpu:
                source.numpy()[:] = payload.flat.numpy()
            else:
                source.copy_(payload.flat)

    async def move(self) -> list[torch.Tensor]:
        return [target.copy_(source, non_blocking=True) for source, target in self._pairs]

    async def check(self, payload: Payload, moved: Any) -> None:
        check_rows({"bytes": [payload.flat] * self._BATCHES}, {"bytes": moved})

    def _buffers(self) -> tuple[torch.Tensor, torch.Tensor]:
        pinned = torch.empty(self.bytes_max, dtype=torch.uint8, pin_memory=self.device.type != "cpu")
        return pinned, self.empty(self.device)


class PinnedStream(PinnedToDevice):
    _BATCHES = STREAM_BATCHES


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
