"""Workloads that stay in the host's memory."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any

import numpy as np
import torch

from streamq.bench import data
from streamq.bench.data import BATCH_SIZE, ROUNDTRIP_BYTES
from streamq.bench.drivers import Backlog, Queue, Store
from streamq.bench.results import Settings
from streamq.bench.workloads.timing import Measured, Open, memory_bytes, repeat, timed

ROLLOUT_TASKS = 64
ROLLOUT_BATCHES = 4
BACKLOG_DEPTHS = [1_000, 10_000, 100_000, 1_000_000]
_seeds = count()  # drivers that share an engine must not put each other's values, which it would recognise


async def roundtrip(open_store: Open, settings: Settings) -> Measured:
    """Put 8 samples of 4 float32 fields, then read them back."""
    for case, size in ROUNDTRIP_BYTES.items():
        table = data.roundtrip_table(size, next(_seeds))
        async with open_store(table.columns) as store:
            once = partial(_put_and_get_ms, store, table)
            yield case, "ms", await repeat(once, settings.quick, warmups=6, least=11, fill_s=0.35)


async def bulk(open_store: Open, settings: Settings) -> Measured:
    """The same with 1,024 samples of 9 fields of 8,192 float32."""
    table = data.Table(samples=1024, fields=9, width=8192)
    async with open_store(table.columns) as store:
        once = partial(_put_and_get_ms, store, table)
        yield "288 MB", "ms", await repeat(once, settings.quick, warmups=2, least=3, fill_s=1)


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


async def rollout(open_queue: Open, settings: Settings) -> Measured:
    """64 tasks put one trajectory per call, while a consumer takes batches of 256."""
    async with open_queue(BATCH_SIZE, ROLLOUT_BATCHES) as queue:
        once = partial(rollout_rate, queue, count())
        yield "48 KB samples", "samples/s", await repeat(once, settings.quick, warmups=1, least=3, fill_s=3)


async def rollout_rate(queue: Queue, seeds: Iterator[int], inspect: Callable[[data.Rows], None] | None = None) -> float:
    """One round. Its batches are held to the end, so the clock stops for the check while the system has no work."""
    samples = data.trajectories(BATCH_SIZE * ROLLOUT_BATCHES, next(seeds))
    batches, moving_s = await move_rollouts(queue, samples)
    data.check_batches(samples, [queue.rows(batch) for batch in batches])
    if inspect is not None:
        for batch in batches:
            inspect(queue.rows(batch))
    _, freeing_s = await timed(queue.free(batches))
    return len(samples) / (moving_s + freeing_s)


async def move_rollouts(queue: Queue, samples: list[data.Sample]) -> tuple[list[Any], float]:
    (batches, _), moving_s = await timed(asyncio.gather(take_rollouts(queue), produce(queue, prepared(queue, samples))))
    return batches, moving_s


async def take_rollouts(queue: Queue) -> list[Any]:
    return [await queue.take() for _ in range(ROLLOUT_BATCHES)]


def prepared(queue: Queue, samples: list[data.Sample]) -> list[tuple[str, Any]]:
    return [(sample["uid"], queue.prepare(sample)) for sample in samples]


async def produce(queue: Queue, ready: list[tuple[str, Any]]) -> None:
    async def task(number: int) -> None:
        for key, sample in ready[number::ROLLOUT_TASKS]:
            await queue.put(key, sample)

    await asyncio.gather(*map(task, range(ROLLOUT_TASKS)))


def backlog(open_backlog: Open, settings: Settings) -> Measured:
    return backlog_at(BACKLOG_DEPTHS[:-1] if settings.quick else BACKLOG_DEPTHS, Line, open_backlog, settings)


async def backlog_at(depths: list[int], kind: type["Line"], open_backlog: Open, settings: Settings) -> Measured:
    """One put and one batch of 256 behind a backlog. Each depth has its own engine; they take turns, to share noise."""
    async with AsyncExitStack() as stack:
        lines = [kind(await stack.enter_async_context(open_backlog(BATCH_SIZE, 1, kind.FIELDS))) for _ in depths]
        bytes_each = [await line.grow(depth) for line, depth in zip(lines, depths, strict=True)]

        async def steps_of(line: Line) -> list[tuple[float, float]]:
            return [await line.step_ms() for _ in range(6)][1:]  # the first step only wakes the engine

        async def turn() -> list[list[tuple[float, float]]]:
            return [await steps_of(line) for line in lines]

        times = np.concatenate(await repeat(turn, settings.quick, warmups=2, least=30, fill_s=2), axis=1)
    for column, operation in enumerate(["put", "batch"]):
        for depth, steps in zip(depths, times, strict=True):
            yield f"{operation} at {depth:,}", "ms", steps[:, column].tolist()
    yield f"memory at {depths[-1]:,}", "bytes/sample", bytes_each[-1:]


class Line:
    """Numbered samples that wait in one engine. A sample's fields follow from its number."""

    FIELDS = ("number", "reward")

    def __init__(self, engine: Backlog) -> None:
        self._engine = engine
        self._written = self._read = 0

    async def grow(self, depth: int) -> float:
        """Adds `depth` samples; returns the engine's growth for each, in private memory, which holds no payload."""
        await self._fill(BATCH_SIZE)
        await self._next_batch_s()
        before = memory_bytes(self._engine.engine_pid, "RssAnon")
        for start in range(0, depth, 1_000):
            await self._fill(min(1_000, depth - start))
        return (memory_bytes(self._engine.engine_pid, "RssAnon") - before) / depth

    async def step_ms(self) -> tuple[float, float]:
        """Times a put and a batch, and leaves the depth as it was."""
        await self._fill(BATCH_SIZE - 1)
        [key], columns = self._numbered(self._written, 1)
        self._written += 1
        _, put_s = await timed(self._engine.put(key, {name: column[0] for name, column in columns.items()}))
        return put_s * 1e3, await self._next_batch_s() * 1e3

    async def _fill(self, samples: int) -> None:
        await self._engine.fill(*self._numbered(self._written, samples))
        self._written += samples

    async def _next_batch_s(self) -> float:
        batch, elapsed_s = await timed(self._engine.take())
        self._check(batch, *self._numbered(self._read, BATCH_SIZE))
        self._read += BATCH_SIZE
        return elapsed_s

    def _check(self, batch: Any, keys: list[str], columns: data.Rows) -> None:
        if list(batch.keys) != keys or not all(np.array_equal(batch[name], columns[name]) for name in columns):
            raise data.WrongResult(f"the batch from {keys[0]!r} on differs from what was written")

    def _numbered(self, first: int, samples: int) -> tuple[list[str], data.Rows]:
        numbers = np.arange(first, first + samples)
        return [f"sample-{number:09}" for number in numbers.tolist()], self._columns(numbers)

    def _columns(self, numbers: np.ndarray) -> data.Rows:
        return dict(zip(self.FIELDS, map(torch.from_numpy, [numbers, numbers / 2]), strict=True))
