"""Workloads that reach the disk."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from time import perf_counter, sleep
from typing import Any

from streamq.bench import data, disk
from streamq.bench.drivers import Spool
from streamq.bench.results import Settings
from streamq.bench.systems.disk import PlainFile
from streamq.bench.workloads.timing import Measured, Open, memory_bytes, repeat, timed

BUDGET_BYTES = 256 << 20
PRODUCERS = 2
CONSUMER_PACE = 0.5  # of the disk's rate
_CHECKPOINT = disk.DIRECTORY / "checkpoint"

METHODS = {
    "spill": "Samples of 1 MiB are all written, 16 to a call, and then all read, 16 to a batch. streamq, with 256 MiB "
    "of memory, and the plain file use O_DIRECT; TransferQueue writes and reads through the page cache. For every "
    "system the timed write ends with syncfs, and the files' cached pages are dropped before the read. A cache below "
    "the kernel, such as a hypervisor's, stays. Rates count only the bytes that went to or came from the disk. Only "
    "streamq frees its samples inside the timed read. A warm-up pass checks every byte, and timed passes a stamp in "
    "every 4 KiB. Peak memory is the sum of VmHWM over the storing processes, without the page cache.",
    "prefetch": "The spill workload, with a consumer that blocks its event loop after each batch for twice as long as "
    "a plain O_DIRECT read of that batch took just before. After the first batch, all other time counts as waiting.",
    "durable": "The rollout workload. A streamq put returns once its sample is synced to the disk; TransferQueue "
    "keeps samples in memory only.",
    "checkpoint": "Trajectories wait in memory while one task puts more, back to back, on another stream. The longest "
    "put is the worst of all repeats. The last checkpoint is restored in a fresh engine, and every sample checked.",
}


async def spill(open_spool: Open, settings: Settings) -> Measured:
    """4 GiB through a budget of 256 MiB."""
    async with open_spool(BUDGET_BYTES) as spool:
        await _warm_up(spool)
        once = partial(_write_and_read_rates, spool, (1 if settings.quick else 4) << 30)
        writes, reads = zip(*await repeat(once, settings.quick, warmups=0, least=3, fill_s=0), strict=True)
        yield "write", "MB/s", list(writes)
        yield "read", "MB/s", list(reads)
        if pids := spool.pids():
            yield "peak memory", "MiB", [sum(memory_bytes(pid, "VmHWM") for pid in pids) / 2**20]


async def prefetch(open_spool: Open, settings: Settings) -> Measured:
    """How much of its time a consumer at half of the disk's rate waits."""
    nbytes = (1 if settings.quick else 2) << 30
    _, disk_rate = await _write_and_read_rates(PlainFile(None, BUDGET_BYTES), nbytes)
    step_s = data.Chunk.BYTES / (disk_rate * 1e6 * CONSUMER_PACE)
    async with open_spool(BUDGET_BYTES) as spool:
        await _warm_up(spool)
        once = partial(_waiting_percent, spool, nbytes, step_s)
        shares = await repeat(once, settings.quick, warmups=0, least=3, fill_s=0)
    yield "plain O_DIRECT read that set the pace", "MB/s", [disk_rate]
    yield "waiting", "%", shares


async def _warm_up(spool: Spool) -> None:
    await _write(spool, 2 * BUDGET_BYTES)
    await _read(spool, 2 * BUDGET_BYTES, data.Chunk().check_every_byte)


async def _write_and_read_rates(spool: Spool, nbytes: int) -> tuple[float, float]:
    return await _write(spool, nbytes), await _read(spool, nbytes, data.Chunk.check_stamps)


async def _write(spool: Spool, nbytes: int) -> float:
    numbers = iter(range(nbytes // data.Chunk.BYTES))

    async def produce(chunk: data.Chunk) -> None:
        for number in numbers:
            await spool.write(chunk.stamped(number))

    chunks = [data.Chunk() for _ in range(PRODUCERS)]
    disk.sync()
    start = perf_counter()
    await asyncio.gather(*map(produce, chunks))
    on_disk_bytes = await spool.on_disk_bytes()
    disk.sync()
    return on_disk_bytes / (perf_counter() - start) / 1e6


async def _read(spool: Spool, nbytes: int, use: Callable[[data.ChunkRows], int]) -> float:
    """`use` checks a chunk and gives its number."""
    disk.drop_cached_pages()
    on_disk_bytes, numbers = await spool.on_disk_bytes(), []
    start = perf_counter()
    async for rows in spool.read():
        numbers.append(use(rows))
    elapsed_s = perf_counter() - start
    if sorted(numbers) != list(range(nbytes // data.Chunk.BYTES)):
        raise data.WrongResult("chunks are missing, repeated or unknown")
    await spool.clear()
    return on_disk_bytes / elapsed_s / 1e6


async def _waiting_percent(spool: Spool, nbytes: int, step_s: float) -> float:
    steps: list[tuple[float, float]] = []

    def train(rows: data.ChunkRows) -> int:
        start, number = perf_counter(), data.Chunk.check_stamps(rows)
        sleep(step_s)
        steps.append((start, perf_counter()))
        return number

    await _write(spool, nbytes)
    await _read(spool, nbytes, train)
    return 100 * (1 - sum(end - start for start, end in steps) / (steps[-1][1] - steps[0][0]))


async def checkpoint(open_engine: Open, settings: Settings) -> Measured:
    """The longest put during a checkpoint of 1 GiB, and in as long a time without one."""
    parts, nbytes = 0, 0
    async with open_engine() as engine:
        waiting = await engine.client.stream("waiting", tasks=["train"])
        while nbytes < 1 << 30:
            columns = data.by_field(data.trajectories(1024, seed=parts))
            await waiting.put_many(columns["uid"], columns)
            parts, nbytes = parts + 1, nbytes + sum(row.nbytes for name in data.TENSOR_FIELDS for row in columns[name])
        # There are more samples than keys, so none is put while the engine still has it.
        puts = zip(cycle(map(str, range(64))), cycle(data.trajectories(128, seed=parts)))
        once = partial(_checkpoint_round, engine.client, puts)
        during, without, times = zip(*await repeat(once, settings.quick, warmups=0, least=3, fill_s=0), strict=True)
    async with open_engine() as engine:
        await engine.client.restore(_CHECKPOINT)
        waiting = await engine.client.stream("waiting")
        for seed in range(parts):
            samples = data.trajectories(1024, seed)
            data.check_batches(samples, [await waiting.get([sample["uid"] for sample in samples])])
    yield "longest put", "ms", [max(during)]
    yield "longest put with no checkpoint", "ms", [max(without)]
    yield "checkpoint", "MB/s", [nbytes / elapsed_s / 1e6 for elapsed_s in times]


async def _checkpoint_round(sq: Any, puts: Iterator[tuple[str, data.Sample]]) -> tuple[float, float, float]:
    arriving = await sq.stream("arriving", keep=True)

    async def longest_put_ms(until: asyncio.Future[Any]) -> float:
        longest_s = 0.0
        while not until.done():
            longest_s = max(longest_s, (await timed(arriving.put(*next(puts))))[1])
        return longest_s * 1e3

    saving = asyncio.ensure_future(timed(sq.checkpoint(_CHECKPOINT)))
    during = await longest_put_ms(saving)
    _, elapsed_s = await saving
    return during, await longest_put_ms(asyncio.ensure_future(asyncio.sleep(elapsed_s))), elapsed_s
