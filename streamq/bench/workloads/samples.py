"""Samples as veRL makes them: all are put, and then all are read in batches and freed."""

import asyncio
from collections.abc import Iterator
from itertools import count
from typing import Any

from streamq.bench import data, heavy
from streamq.bench.drivers import Buffer
from streamq.bench.heavy import SHAPES, Recipe
from streamq.bench.results import Settings
from streamq.bench.workloads.timing import Measured, Open, repeat, timed

SPEED, MEMORY = "speed", "memory held"
METHODS = {
    "vision": "Each trajectory has an image of 5 to 12 MB. The 8 of a group are equal, in tensors of their own.",
    "vision_distinct": "As `vision`, with no two images equal.",
    "experts": "Each trajectory has 3 to 12 MB of routed experts, int16 and under 128.",
    "lists": "Each trajectory has a dict with 16,000 token ids and log-probs in Python lists, and 40 turns.",
    "lone": "Each put of a 48 KB trajectory waits for the last.",
}


def recipes(workload: str, quick: bool) -> Iterator[Recipe]:
    """No two rounds of any workloads have the same seed, and so the same keys or values."""
    return (Recipe(workload, 1 if quick else 2, seed) for seed in count(list(SHAPES).index(workload), len(SHAPES)))


def room_bytes(recipe: Recipe) -> int:
    """Enough for any round like this one."""
    return heavy.bytes_of(recipe.samples()) + (8 << 20)


async def measure(workload: str, open_buffer: Open, settings: Settings) -> Measured:
    rounds = recipes(workload, settings.quick)
    first = next(rounds)
    async with open_buffer(room_bytes(first)) as buffer:
        # The warm-up is the only round that stops between the puts and the reads, to see what is held.
        samples = first.samples()
        receipts, _, held = await put(buffer, first, samples, weigh=True)
        await read(buffer, first, samples, receipts)
        del samples

        async def once() -> float:
            samples = (recipe := next(rounds)).samples()
            receipts, put_s, _ = await put(buffer, recipe, samples)
            return len(samples) / (put_s + await read(buffer, recipe, samples, receipts))

        yield SPEED, "samples/s", await repeat(once, settings.quick, warmups=0, least=4, fill_s=1)
    if held is not None:
        yield MEMORY, "% of bytes put", [held]


async def put(
    buffer: Buffer, recipe: Recipe, samples: list[data.Sample], weigh: bool = False
) -> tuple[list[Any], float, float | None]:
    """The receipts, the time taken and, with `weigh`, the percentage of the bytes that the system then holds."""
    buffer.begin()
    ready = [(sample["uid"], buffer.prepare(sample)) for sample in samples]
    receipts: list[Any] = [None] * len(ready)
    tasks = SHAPES[recipe.workload].tasks

    async def task(number: int) -> None:
        for row in range(number, len(ready), tasks):
            receipts[row] = await buffer.put(*ready[row])

    async def all_tasks() -> None:
        await asyncio.gather(*map(task, range(tasks)))

    before = await buffer.held_bytes() if weigh else None
    _, put_s = await timed(all_tasks())
    if before is None or (after := await buffer.held_bytes()) is None:
        return receipts, put_s, None
    return receipts, put_s, 100 * (after - before) / heavy.bytes_of(samples)


async def read(buffer: Buffer, recipe: Recipe, samples: list[data.Sample], receipts: list[Any]) -> float:
    """The time taken. The batches are held to the end, so they are checked while the system has no work."""
    wanted = recipe.in_batches(receipts)
    receipts.clear()  # Ray frees an object with its last reference
    batches, read_s = await timed(buffer.read(wanted, list(samples[0])))
    data.check_batches(samples, [buffer.rows(batch) for batch in batches])
    return read_s
