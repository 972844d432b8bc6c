"""The timed loops. Each takes a way to open a system's driver, and yields (case, unit, measurements)."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from benchmarks import data
from benchmarks.drivers import Backlog, Queue, Store

Open = Callable[..., AbstractAsyncContextManager[Any]]
Measured = AsyncIterator[tuple[str, str, list[float]]]

ROUNDTRIP_BYTES = {
    "32 KB": 32 << 10,
    "100 KB": 100 << 10,
    "250 KB": 250 << 10,
    "1 MB": 1 << 20,
    "10 MB": 10 << 20,
    "40 MB": 40 << 20,
}
BATCH_SIZE = 256
ROLLOUT_TASKS = 64
ROLLOUT_BATCHES = 4
BACKLOG_DEPTHS = [1_000, 10_000, 100_000, 1_000_000]


async def repeat(once: Callable[[], Awaitable[Any]], quick: bool, warmups: int, least: int, fill_s: float) -> list[Any]:
    """Results of `once` after a warm-up: at least `least`, and as many more as fit in `fill_s`."""
    if quick:
        warmups, least, fill_s = max(1, warmups // 2), max(1, least // 3), fill_s / 5
    for _ in range(warmups):
        await once()
    results, deadline = [], perf_counter() + fill_s
    while len(results) < least or perf_counter() < deadline:
        results.append(await once())
    return results


async def roundtrip(open_store: Open, quick: bool) -> Measured:
    """Put 8 samples of 4 float32 fields, then read them back."""
    for case, size in ROUNDTRIP_BYTES.items():
        table = data.Table(samples=8, fields=4, width=size // (8 * 4 * 4))
        async with open_store(table.columns) as store:
            once = partial(_put_and_get_ms, store, table)
            yield case, "ms", await repeat(once, quick, warmups=6, least=11, fill_s=0.35)


async def bulk(open_store: Open, quick: bool) -> Measured:
    """The same with 1,024 samples of 9 fields of 8,192 float32."""
    table = data.Table(samples=1024, fields=9, width=8192)
    async with open_store(table.columns) as store:
        yield "288 MB", "ms", await repeat(partial(_put_and_get_ms, store, table), quick, warmups=2, least=3, fill_s=1)


async def _put_and_get_ms(store: Store, table: data.Table) -> float:
    table.advance()
    start = perf_counter()
    await store.put(table.keys, table.columns)
    batch = await store.get(table.keys)
    elapsed_s = perf_counter() - start - store.producing_s
    table.check(store.rows(batch))
    del batch  # a view would pin what is about to be deleted
    await store.delete(table.keys)
    return elapsed_s * 1e3


async def rollout(open_queue: Open, quick: bool) -> Measured:
    """64 tasks put one trajectory per call, while a consumer takes batches of 256."""
    async with open_queue(BATCH_SIZE, ROLLOUT_BATCHES) as queue:
        once = partial(_rollout_rate, queue, count())
        yield "48 KB samples", "samples/s", await repeat(once, quick, warmups=1, least=3, fill_s=3)


async def _rollout_rate(queue: Queue, seeds: Iterator[int]) -> float:
    """One round. Its batches are held to the end, so the clock stops for the check while the system has no work."""
    samples = data.trajectories(BATCH_SIZE * ROLLOUT_BATCHES, next(seeds))
    prepared = [(sample["uid"], queue.prepare(sample)) for sample in samples]

    async def produce(task: int) -> None:
        for key, sample in prepared[task::ROLLOUT_TASKS]:
            await queue.put(key, sample)

    async def consume() -> list[Any]:
        return [await queue.take() for _ in range(ROLLOUT_BATCHES)]

    (batches, *_), moving_s = await _timed(asyncio.gather(consume(), *map(produce, range(ROLLOUT_TASKS))))
    data.check_batches(samples, [queue.rows(batch) for batch in batches])
    _, freeing_s = await _timed(queue.free(batches))
    return len(samples) / (moving_s + freeing_s)


async def backlog(open_backlog: Open, quick: bool) -> Measured:
    """One put and one batch of 256 behind a backlog. Each depth has its own engine; they take turns, to share noise."""
    depths = BACKLOG_DEPTHS[:-1] if quick else BACKLOG_DEPTHS
    async with AsyncExitStack() as stack:
        lines = [_Line(await stack.enter_async_context(open_backlog(_Line.FIELDS, BATCH_SIZE))) for _ in depths]
        bytes_each = [await line.grow(depth) for line, depth in zip(lines, depths, strict=True)]

        async def turn() -> list[list[tuple[float, float]]]:
            # The first step of a turn only wakes the engine.
            return [[await line.step_ms() for _ in range(6)][1:] for line in lines]

        times = np.concatenate(await repeat(turn, quick, warmups=2, least=30, fill_s=2), axis=1)
    for column, operation in enumerate(["put", "batch"]):
        for depth, steps in zip(depths, times, strict=True):
            yield f"{operation} at {depth:,}", "ms", steps[:, column].tolist()
    yield f"memory at {depths[-1]:,}", "bytes/sample", bytes_each[-1:]


class _Line:
    """Numbered samples that wait in one engine. A sample's fields follow from its number."""

    FIELDS = ("number", "reward")

    def __init__(self, engine: Backlog) -> None:
        self._engine = engine
        self._written = self._read = 0

    async def grow(self, depth: int) -> float:
        """Adds `depth` samples; returns the engine's growth for each, in private memory, which holds no payload."""
        await self._fill(BATCH_SIZE)
        await self._next_batch_s()
        before = _anonymous_bytes(self._engine.engine_pid)
        for start in range(0, depth, 1_000):
            await self._fill(min(1_000, depth - start))
        return (_anonymous_bytes(self._engine.engine_pid) - before) / depth

    async def step_ms(self) -> tuple[float, float]:
        """Times a put and a batch, and leaves the depth as it was."""
        await self._fill(BATCH_SIZE - 1)
        [key], columns = self._numbered(self._written, 1)
        self._written += 1
        _, put_s = await _timed(self._engine.put(key, {name: column[0] for name, column in columns.items()}))
        return put_s * 1e3, await self._next_batch_s() * 1e3

    async def _fill(self, samples: int) -> None:
        await self._engine.fill(*self._numbered(self._written, samples))
        self._written += samples

    async def _next_batch_s(self) -> float:
        batch, elapsed_s = await _timed(self._engine.next_batch())
        keys, columns = self._numbered(self._read, BATCH_SIZE)
        if list(batch.keys) != keys or not all(np.array_equal(batch[name], columns[name]) for name in columns):
            raise data.WrongResult(f"the batch from {keys[0]!r} on differs from what was written")
        self._read += BATCH_SIZE
        return elapsed_s

    @staticmethod
    def _numbered(first: int, samples: int) -> tuple[list[str], data.Columns]:
        numbers = np.arange(first, first + samples)
        keys = [f"sample-{number:09}" for number in numbers.tolist()]
        return keys, dict(zip(_Line.FIELDS, map(torch.from_numpy, [numbers, numbers / 2]), strict=True))


async def _timed(work: Awaitable[Any]) -> tuple[Any, float]:
    start = perf_counter()
    return await work, perf_counter() - start


def _anonymous_bytes(pid: int) -> int:
    [kib] = re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) << 10


WORKLOADS = {"roundtrip": roundtrip, "rollout": rollout, "bulk": bulk, "backlog": backlog}
