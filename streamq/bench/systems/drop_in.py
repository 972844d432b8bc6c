"""streamq's drop-in for TransferQueue, on Ray, as a veRL job has it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from streamq.bench.systems import STREAMQ, kv, ray
from streamq.compat import transfer_queue as tq


@asynccontextmanager
async def start() -> AsyncIterator[None]:
    async with ray.start():
        tq.init({"backend": {"StreamQ": {"memory": "2GiB"}}})
        yield
        tq.close()


DRIVERS = kv.drivers(STREAMQ, tq)
