"""The workloads between the hosts. Systems take turns, and their bytes are counted on the link."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any, NamedTuple

import torch

from streamq.bench import accelerator, data, heavy, machine
from streamq.bench.cluster import ends, hosts
from streamq.bench.drivers import Buffer, Queue
from streamq.bench.results import Figure
from streamq.bench.systems import DROP_IN, RAW_SOCKET, STREAMQ, UNENCRYPTED
from streamq.bench.workloads import host, samples
from streamq.bench.workloads.timing import repeat, timed

_STEPS_PER_TURN = 4  # the first only wakes the system
_WEIGHED_BYTES_MIN, _WEIGHED_READS = 10_000_000, 5
_MOST_SHRINKING = 16  # equal values and wide integers cross the link in fewer bytes than were put


class Round(NamedTuple):
    rate: float
    held_percent: float | None
    received_percent: float


class Pair:
    """A system at both ends. With `visiting`, the near host also writes, so every byte crosses twice."""

    def __init__(self, label: str, near: ends.End, far: hosts.Far, visiting: bool) -> None:
        self.label, self.near, self.far, self.visiting = label, near, far, visiting
        self.device = torch.device(near.options.device)
        self.paths: set[str] = set()
        self._seeds = count()

    async def begin_roundtrips(self, nbytes: int) -> None:
        self._table, self._nbytes = data.roundtrip_table(nbytes), nbytes
        await self.near.begin(self._table)
        self.far("make_table", nbytes)
        self.paths.clear()

    async def roundtrip_ms(self) -> tuple[float, float]:
        """The put and the read, each on the clock of the host that makes it."""
        table, before = self._table, machine.link_bytes()
        table.advance()
        if self.visiting:
            _, put_s = await timed(self.near.put(table.keys, table.columns))
        else:
            self.near.meta, put_s = self.far("put")
        start = perf_counter()
        batch = await self.near.get(table.keys)
        accelerator.synchronize(self.device)
        read_s = perf_counter() - start
        self._check_link(before, self._nbytes)
        table.check(self.near.rows(batch))
        self.paths.update(choice.path for choice in (batch.paths if self.label.startswith(STREAMQ) else ()))
        del batch
        await self.near.delete(table.keys) if self.visiting else self.far("delete")
        return put_s * 1e3, read_s * 1e3

    async def cpu_s_per_gb(self) -> float:
        """Of both hosts together, over several reads of what the far one has put."""
        self._table.advance()
        self.near.meta, _ = self.far("put")
        before = self.far("cpu_s") + await self.near.cpu_s()
        for _ in range(_WEIGHED_READS):
            await self.near.get(self._table.keys)
        used_s = await self.near.cpu_s() + self.far("cpu_s") - before
        self.far("delete")
        return float(used_s / (_WEIGHED_READS * self._nbytes / 1e9))

    async def rollout_rate(self, queue: Queue) -> float:
        """From the word to start until the last batch has landed, and then the time to free them all."""
        seed, total = next(self._seeds), data.BATCH_SIZE * host.ROLLOUT_BATCHES
        written, before = data.trajectories(total, seed), machine.link_bytes()
        if self.visiting:
            batches, moving_s = await host.move_rollouts(queue, written)
        else:
            self.far("prepare", total, seed)
            moving = asyncio.gather(host.take_rollouts(queue), asyncio.to_thread(self.far, "produce"))
            (batches, _), moving_s = await timed(moving)
        self._check_link(before, heavy.bytes_of(written) // _MOST_SHRINKING)
        data.check_batches(written, [queue.rows(batch) for batch in batches])
        _, freeing_s = await timed(queue.free(batches))
        return total / (moving_s + freeing_s)

    async def samples_round(self, buffer: Buffer, rounds: Iterator[heavy.Recipe], weigh: bool = False) -> Round:
        """The puts and the reads, each on the clock of the host that makes them."""
        written, before = (recipe := next(rounds)).samples(), machine.link_bytes()
        if self.visiting:
            receipts, put_s, held = await samples.put(buffer, recipe, written, weigh)
        else:
            receipts, put_s, held = self.far("put_samples", recipe, weigh)
        read_s = await samples.read(buffer, recipe, written, receipts)
        nbytes = heavy.bytes_of(written)
        self._check_link(before, nbytes // _MOST_SHRINKING)
        return Round(len(written) / (put_s + read_s), held, 100 * (machine.link_bytes()[0] - before[0]) / nbytes)

    def _check_link(self, before: tuple[int, int], nbytes: int) -> None:
        received, sent = (now - then for now, then in zip(machine.link_bytes(), before, strict=True))
        by_passes_kernel = self.label.startswith(STREAMQ) and self.near.options.fabric not in (None, "tcp")
        if not by_passes_kernel and (received < nbytes or (self.visiting and sent < nbytes)):
            raise data.WrongResult(f"{self.label}: of {nbytes} bytes, {received} came over the link and {sent} went")


async def open_pairs(
    stack: AsyncExitStack, address: str, systems: list[str], options: ends.Options, visiting: bool
) -> list[Pair]:
    pairs = []
    for system in systems:
        far, near = hosts.Far(address), ends.end_of(system, options)
        stack.callback(far.close)
        await near.attach(stack, far("serve", system, options._replace(device="cpu")))
        pairs.append(Pair(ends.LABELS[system], near, far, visiting and system != "socket"))
    return pairs


async def roundtrip(pairs: list[Pair], prefix: str, quick: bool) -> AsyncIterator[Figure]:
    async def steps(pair: Pair) -> list[tuple[float, float]]:
        return [await pair.roundtrip_ms() for _ in range(_STEPS_PER_TURN)][1:]

    pairs = [pair for pair in pairs if pair.label != DROP_IN]
    for case, nbytes in data.ROUNDTRIP_BYTES.items():
        for pair in pairs:
            await pair.begin_roundtrips(nbytes)
        turns = await _in_turns({pair: partial(steps, pair) for pair in pairs}, quick, warmups=2, least=6, fill_s=2)
        for pair, own in turns.items():
            times = [step for turn in own for step in turn]
            note = f"{case} by {' and '.join(sorted(pair.paths))}" if pair.paths - {"tcp"} else ""
            if pair.label != RAW_SOCKET:
                yield Figure.of(f"{prefix}_roundtrip", pair.label, case, "ms", [put + read for put, read in times])
            yield Figure.of(f"{prefix}_read", pair.label, case, "ms", [read for _, read in times], note)
        weighed = {x: x.cpu_s_per_gb for x in pairs if x.label in (STREAMQ, UNENCRYPTED, RAW_SOCKET)}
        if nbytes >= _WEIGHED_BYTES_MIN and prefix == "far":
            for pair, costs in (await _in_turns(weighed, quick, warmups=0, least=6, fill_s=0)).items():
                yield Figure.of("far_read_cpu", pair.label, case, "s/GB", costs)


async def rollout(pairs: list[Pair], prefix: str, quick: bool) -> AsyncIterator[Figure]:
    async with AsyncExitStack() as stack:
        rounds = {
            pair: partial(pair.rollout_rate, await pair.near.queue(stack, host.ROLLOUT_BATCHES))
            for pair in pairs
            if pair.label not in (RAW_SOCKET, DROP_IN)
        }
        for pair, rates in (await _in_turns(rounds, quick, warmups=1, least=3, fill_s=5)).items():
            yield Figure.of(f"{prefix}_rollout", pair.label, "48 KB samples", "samples/s", rates)


async def sample_workload(name: str, pairs: list[Pair], prefix: str, quick: bool) -> AsyncIterator[Figure]:
    room_bytes, rounds = samples.room_bytes(next(samples.recipes(name, quick))), {}
    async with AsyncExitStack() as stack:
        for pair in pairs:
            pair.far("open_buffer", room_bytes)
            await (buffer := pair.near.buffer(room_bytes)).open(stack)
            rounds[pair] = partial(pair.samples_round, buffer, samples.recipes(name, quick))
        warmups = {pair: await once(weigh=True) for pair, once in rounds.items()}
        for pair, own in (await _in_turns(rounds, quick, warmups=0, least=4, fill_s=0)).items():
            figure = partial(Figure.of, f"{prefix}_{name}", pair.label)
            yield figure(samples.SPEED, "samples/s", [each.rate for each in own])
            yield figure("read over the link", "% of bytes put", [each.received_percent for each in own])
            if (held := warmups[pair].held_percent) is not None:
                yield figure(samples.MEMORY, "% of bytes put", [held])


WORKLOADS = {"roundtrip": roundtrip, "rollout": rollout} | {
    name: partial(sample_workload, name) for name in heavy.SHAPES
}


async def _in_turns(
    work: Mapping[Pair, Callable[[], Awaitable[Any]]], quick: bool, **amounts: int
) -> dict[Pair, list[Any]]:
    async def turn() -> list[Any]:
        return [await once() for once in work.values()]

    turns = await repeat(turn, quick, **amounts)
    return {pair: [results[index] for results in turns] for index, pair in enumerate(work)}
