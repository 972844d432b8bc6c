"""An async third-party path driver: it spreads a large host-to-host batch over several threads.

pip install ./examples/custom_path
streamq doctor --verify        # moves checked data over it
python -m streamq_striped      # shows the router's choice for a small batch and a large one
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import streamq
from streamq.paths import Copy, Offer, Route, Target

THREADS = 4
STRIPE_BYTES = 4 << 20
# The router takes the cheapest offer. The built-in `shm` offers 10 GB/s with no fixed cost, so it keeps small batches.
FIXED_S, BYTES_PER_S = 0.0005, 20e9


class StripedPath:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "striped")

    def offer(self, route: Route) -> Offer:
        if (route.tier, route.distance, route.device.type) != ("dram", "host", "cpu"):
            return Offer(None, "it moves this host's memory to host memory")
        return Offer(FIXED_S + route.nbytes / BYTES_PER_S, "the batch is in host memory")

    async def move(self, copies: Sequence[Copy], target: Target) -> str:
        jobs = []
        for source, offset, at, nbytes in copies:
            into = np.frombuffer(target.memory, np.uint8, nbytes, at)
            out_of = np.frombuffer(source.memory, np.uint8, nbytes, offset)
            for start in range(0, nbytes, STRIPE_BYTES):
                stripe = slice(start, start + STRIPE_BYTES)
                jobs.append(asyncio.wrap_future(self._threads.submit(np.copyto, into[stripe], out_of[stripe])))
        try:
            await asyncio.wait(jobs)
        finally:  # also when cancelled: once `move` has ended, another driver or batch writes the target
            await asyncio.wait(jobs)
        for job in jobs:
            job.result()
        return f"on {THREADS} threads"

    def close(self) -> None:
        self._threads.shutdown()


def main() -> None:
    with streamq.sync.start(memory="256MiB") as sq:
        stream = sq.stream("example")
        for key, length in [("small", 1000), ("large", 10_000_000)]:
            stream.put(key, {"x": torch.arange(float(length))})
            batch = stream.get([key])
            assert torch.equal(batch["x"][0], torch.arange(float(length)))
            print(f"{key}: {batch.paths[0].path} ({batch.paths[0].reason})")


if __name__ == "__main__":
    main()
