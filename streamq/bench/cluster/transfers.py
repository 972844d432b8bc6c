"""The round trip and the rollout, between the hosts. Systems take turns, and their bytes are counted on the link."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any

import torch

from streamq.bench import accelerator, data, machine
from streamq.bench.cluster import ends, hosts
from streamq.bench.drivers import Queue
from streamq.bench.results import Figure
from streamq.bench.systems import RAW_SOCKET, STREAMQ
from streamq.bench.workloads import host
from streamq.bench.workloads.timing import repeat, timed

_STEPS_PER_TURN = 4  # the first only wakes the system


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
        self.paths.update(choice.path for choice in (batch.paths if self.label == STREAMQ else ()))
        del batch
        await self.near.delete(table.keys) if self.visiting else self.far("delete")
        return put_s * 1e3, read_s * 1e3

    async def rollout_rate(self, queue: Queue) -> float:
        """From the word to start until the last batch has landed, and then the time to free them all."""
        seed, total = next(self._seeds), data.BATCH_SIZE * host.ROLLOUT_BATCHES
        samples, before = data.trajectories(total, seed), machine.link_bytes()
        if self.visiting:
            batches, moving_s = await host.move_rollouts(queue, samples)
        else:
            self.far("prepare", total, seed)
            moving = asyncio.gather(host.take_rollouts(queue), asyncio.to_thread(self.far, "produce"))
            (batches, _), moving_s = await timed(moving)
        self._check_link(before, sum(sample[name].nbytes for sample in samples for name in data.TENSOR_FIELDS))
        data.check_batches(samples, [queue.rows(batch) for batch in batches])
        _, freeing_s = await timed(queue.free(batches))
        return total / (moving_s + freeing_s)

    def _check_link(self, before: tuple[int, int], nbytes: int) -> None:
        received, sent = (now - then for now, then in zip(machine.link_bytes(), before, strict=True))
        by_passes_kernel = self.label == STREAMQ and self.near.options.fabric not in (None, "tcp")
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


async def rollout(pairs: list[Pair], prefix: str, quick: bool) -> AsyncIterator[Figure]:
    async with AsyncExitStack() as stack:
        rounds = {
            pair: partial(pair.rollout_rate, await pair.near.queue(stack, host.ROLLOUT_BATCHES))
            for pair in pairs
            if pair.label != RAW_SOCKET
        }
        for pair, rates in (await _in_turns(rounds, quick, warmups=1, least=3, fill_s=5)).items():
            yield Figure.of(f"{prefix}_rollout", pair.label, "48 KB samples", "samples/s", rates)


async def _in_turns(
    work: Mapping[Pair, Callable[[], Awaitable[Any]]], quick: bool, **amounts: int
) -> dict[Pair, list[Any]]:
    async def turn() -> list[Any]:
        return [await once() for once in work.values()]

    turns = await repeat(turn, quick, **amounts)
    return {pair: [results[index] for results in turns] for index, pair in enumerate(work)}
