"""streamq's drop-in for TransferQueue, on Ray, as a veRL job has it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from streamq.bench.heavy import SHAPES
from streamq.bench.systems import DROP_IN, STREAMQ, kv, ray
from streamq.compat import transfer_queue as tq
from streamq.compat.transfer_queue.lifecycle import attached


@asynccontextmanager
async def start() -> AsyncIterator[Any]:
    async with ray.start():
        tq.init({"backend": {"StreamQ": {"memory": "2GiB"}}})
        yield tq
        tq.close()


class DropInBuffer(kv.KVBuffer):
    async def held_bytes(self) -> int:
        attachment = attached()
        return attachment.bridge.call(attachment.client.stats())["memory"]["used_bytes"]


DRIVERS = kv.drivers(STREAMQ, tq) | {name: {DROP_IN: DropInBuffer} for name in SHAPES}
