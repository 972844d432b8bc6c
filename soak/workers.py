"""Producers and consumers, written as a careful user would: they go on after the documented errors, and no others."""

import asyncio
import contextlib
import logging
import signal
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import streamq
from soak import events as e
from soak.plan import JOB, NODE_TIMEOUT_S, STREAMS, TASKS, Counters, Settings, options_of, scores

_log = logging.getLogger(__name__)
PRODUCERS = 4
PASSING = streamq.StorageError, streamq.CapacityError, streamq.PathError  # errors that end with their fault
_ENGINE_TIMEOUT_S = 4 * NODE_TIMEOUT_S
RETRY_S = 0.1
_CATCH_UP = 3  # times the rate, after a fault has held the producers up
_LARGE_EVERY_S = 3.0  # for each producer and stream
_LARGE_BYTES = 64 << 10, 1536 << 10
_COMMON_BYTES = 600 << 10
_STALL_EVERY_S, _STALL_S = 7.0, 3.0
_SMALL_BYTES = 1, 512
_SLOT_BYTES = 16 << 20


@dataclass
class Worker:
    name: str
    seed: int
    settings: Settings
    address: str
    line: e.Line
    counters: dict[str, Counters]
    started_at: float
    beside_node: bool

    def produce(self) -> None:
        """Until SIGTERM."""
        stop = asyncio.Event()
        self.run([(name, _Producer(self, name, stop).run) for name in STREAMS], stop)

    def consume(self, task: str, unscored: dict[str, list[int]], **options: Any) -> None:
        """Until the streams end."""
        self.run([(name, _Consumer(self, name, task, unscored[name], options).run) for name in STREAMS])

    def finish(self) -> None:
        self.run([(name, lambda _, stream: stream.finish()) for name in [*STREAMS, JOB]])

    def observe(self) -> None:
        async def watch(client: streamq.Client, _: streamq.Stream) -> None:
            while True:
                self.line.send(seen := e.Observed(self.name, "", time.monotonic(), await client.stats()))
                for name in seen.stats["streams"].keys() & self.counters.keys():
                    self.counters[name].backlog[0] = seen.stats["streams"][name]["samples"]
                await asyncio.sleep(0.25)

        asyncio.run(self._persist("plain", watch))

    def tolerate(self, stream: str, error: streamq.StreamqError) -> None:
        if isinstance(error, streamq.StorageError) and not options_of(stream).get("durable"):
            raise error
        _log.info("%s: %r", stream, error)
        self.line.send(e.Raised(self.name, stream, error.code))

    def run(self, jobs: list[tuple[str, "_Job"]], stop: asyncio.Event | None = None) -> None:
        """Each on its stream, with a client of its own."""

        async def main() -> None:
            if stop is not None:
                asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            await asyncio.gather(*[self._persist(name, job) for name, job in jobs])

        torch.set_num_threads(1)
        asyncio.run(main())

    async def _persist(self, name: str, job: "_Job") -> None:
        """A client is kept for as long as it can open its stream, so that whatever it leaks shows."""
        while True:
            try:
                async with streamq.connect(self.address, engine_timeout=_ENGINE_TIMEOUT_S) as client:
                    # One that connects while its store is away stays on TCP, whose sockets would look like growth.
                    while (client.node is not None) == self.beside_node:
                        stream = await client.stream(name, **options_of(name))
                        try:
                            return await job(client, stream)
                        except (streamq.EngineUnavailable, streamq.StorageError) as error:
                            self.tolerate(name, error)
                        await asyncio.sleep(RETRY_S)
            except (streamq.EngineUnavailable, streamq.AuthError, streamq.StorageError) as error:
                self.tolerate(name, error)
            await asyncio.sleep(RETRY_S)


_Job = Callable[[streamq.Client, streamq.Stream], Awaitable[None]]


class _Producer:
    def __init__(self, worker: Worker, stream: str, stop: asyncio.Event) -> None:
        self._worker, self._stream, self._stop = worker, stream, stop
        self._random = np.random.default_rng([worker.seed, list(STREAMS).index(stream)])
        self._plants = set(worker.settings.plant if stream == "plain" else ())
        self._large_at = 0.0

    async def run(self, _: streamq.Client, stream: streamq.Stream) -> None:
        worker, random = self._worker, self._random
        rate = worker.settings.rate / len(STREAMS)
        while not self._stop.is_set():
            if worker.counters[self._stream].backlog[0] > worker.settings.backlog_max:
                await asyncio.sleep(RETRY_S)
                continue
            began = time.monotonic()
            count = int(random.integers(2, 2 * worker.settings.put_size))
            puts = [self._put(stream, random.integers(*_SMALL_BYTES, count).tolist())]
            if random.random() < 0.25:  # concurrent single puts, which share a unit
                puts += [self._put(stream, [size]) for size in random.integers(*_SMALL_BYTES, 3).tolist()]
            if began > self._large_at:
                self._large_at = began + _LARGE_EVERY_S * random.uniform(0.5, 1.5)
                puts.append(self._put(stream, [int(random.integers(*_LARGE_BYTES))]))
            for error in await asyncio.gather(*puts, return_exceptions=True):
                if error is not None:
                    raise error
            behind = worker.counters[self._stream].next < rate * (began - worker.started_at)
            await asyncio.sleep(began + PRODUCERS * count / rate / (_CATCH_UP if behind else 1) - time.monotonic())

    async def _put(self, stream: streamq.Stream, sizes: list[int]) -> None:
        worker, data = self._worker, bytearray(self._random.bytes(sum(sizes)))
        if (large := sizes[0] >= _LARGE_BYTES[0]) and self._random.random() < 0.5:  # one that others put too
            data = bytearray(np.random.default_rng(self._random.integers(3)).bytes(_COMMON_BYTES))
            sizes = [len(data)]
        forks = len(sizes) == 1 and self._random.random() < 0.5
        first, checksums = worker.counters[self._stream].take(len(sizes) + forks), _checksums(memoryview(data), sizes)
        worker.line.send(e.Putting(worker.name, self._stream, first, checksums, len(data)))
        if forks:
            worker.line.send(e.Putting(worker.name, self._stream, first + 1, checksums, 0))
        keys = list(map(str, range(first, first + len(sizes))))
        rows = list(torch.frombuffer(data, dtype=torch.uint8).split(sizes))
        if self._plants and len(keys) > 1:
            self._plant(keys, rows)
        echo = {"echo": _echo(rows[0]) if large else None}
        timeout = NODE_TIMEOUT_S if self._random.random() < 0.2 else None
        with self._answering(first):
            if len(sizes) > 1:
                await stream.put_many(keys, {"payload": rows, "echo": [None] * len(keys)}, timeout=timeout)
            elif self._random.random() < 0.7:
                await stream.put(keys[0], {"payload": rows[0], **echo}, timeout=timeout)
            else:
                async with stream.reserve(keys[0], {"payload": (sizes, torch.uint8)}, echo, timeout=timeout) as blank:
                    blank["payload"].copy_(rows[0])
        if forks:  # which is refused if the tasks have been quicker
            with self._answering(first + 1, streamq.SampleNotFound):
                await stream.fork(keys[0], [str(first + 1)], ["payload", "echo"], timeout=timeout)

    @contextlib.contextmanager
    def _answering(self, first: int, *refusals: type[streamq.StreamqError]) -> Iterator[None]:
        worker, refusals = self._worker, (streamq.Timeout, *refusals)
        outcome: e.Outcome = "unknown"
        try:
            yield
            outcome = "applied"
        except streamq.StreamqError as error:
            if not isinstance(error, (*refusals, *PASSING)):
                raise
            if isinstance(error, refusals) or "not applied" in str(error):
                outcome = "refused"
            worker.tolerate(self._stream, error)
        finally:
            worker.line.send(e.Put(worker.name, self._stream, first, outcome))

    def _plant(self, keys: list[str], rows: list[torch.Tensor]) -> None:
        """Do what a faulty engine would, behind the checker's back."""
        if "loss" in self._plants:
            del keys[0], rows[0]
        if "byte" in self._plants:
            rows[-1][-1] ^= 1
        self._plants.clear()


class _Consumer:
    def __init__(self, worker: Worker, stream: str, task: str, unscored: list[int], options: dict[str, Any]) -> None:
        self._worker, self._stream, self._task = worker, stream, task
        self._options: dict[str, Any] = {"task": task, "batch_size": worker.settings.batch_size, **options}
        self._stalls = self._options.pop("stalls", False)
        self._slots = [torch.zeros(_SLOT_BYTES, dtype=torch.uint8) for _ in range(self._options.pop("slots", 0))]
        self._unscored = unscored if task == "score" else []
        self._send = worker.line.send

    async def run(self, client: streamq.Client, stream: streamq.Stream) -> None:
        into = client.register_buffers(self._slots) if self._slots else None
        async with stream.consume(TASKS[self._task], into=into, max_attempts=1000, **self._options) as batches:
            while True:
                if self._stalls and time.monotonic() % _STALL_EVERY_S < _STALL_S:  # so that nodes spill
                    await asyncio.sleep(_STALL_S - time.monotonic() % _STALL_EVERY_S)
                try:
                    while self._unscored:
                        await self._score(stream, self._unscored[:512])
                        del self._unscored[:512]
                    await self._use(stream, await anext(batches))
                except StopAsyncIteration:
                    return
                except streamq.SampleLost as error:
                    self._lost(list(map(int, error.keys)))
                    self._worker.tolerate(self._stream, error)
                except (streamq.PathError, streamq.LeaseExpired, streamq.StorageError) as error:
                    self._worker.tolerate(self._stream, error)
                    await asyncio.sleep(RETRY_S)

    async def _use(self, stream: streamq.Stream, batch: streamq.Batch) -> None:
        ids, payload = list(map(int, batch.keys)), batch["payload"]
        checksums = _checksums(payload.values.numpy().data, payload.offsets.diff().tolist())
        for row, echo in enumerate(batch["echo"] if self._task == "audit" else ()):
            if echo is not None and not torch.equal(echo["wide"], _echo(payload[row])["wide"]):
                checksums[row] ^= 1  # so that the checker finds the sample wrong
        marks = batch["score"].tolist() if "score" in batch else None
        self._send(e.Delivered(self._worker.name, self._stream, self._task, ids, checksums, marks))
        if self._task == "score":
            await self._score(stream, ids)
        elif self._task == "train" and (echoed := (payload.offsets.diff() >= _LARGE_BYTES[0]).nonzero()).numel():
            await stream.delete([batch.keys[row] for row in echoed], ["echo"])  # "audit" must still get it
        if self._options.get("ack") == "manual":
            await batch.ack()
            self._send(e.Acked(self._worker.name, self._stream, self._task, ids))

    def _lost(self, ids: list[int]) -> None:
        for first in range(0, len(ids), e.LOST_IDS_MAX):
            self._send(e.Lost(self._worker.name, self._stream, self._task, ids[first : first + e.LOST_IDS_MAX]))
        if self._task == "score":  # so that the trainers meet the loss too, and do not wait for ever for a score
            self._unscored += ids

    async def _score(self, stream: streamq.Stream, ids: list[int]) -> None:
        left = ids
        while left:
            try:
                column = torch.from_numpy(scores(np.array(left)))
                await stream.put_many(list(map(str, left)), {"score": column}, create=False)
                break
            except streamq.SampleNotFound as error:  # another scorer was given them too, and they are done with
                left = sorted(set(left) - set(map(int, error.keys)))
                self._worker.tolerate(self._stream, error)
            except PASSING as error:
                self._worker.tolerate(self._stream, error)
                await asyncio.sleep(RETRY_S)
        self._send(e.Scored(self._worker.name, self._stream, ids))


def _echo(payload: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"wide": payload[: len(payload) // 8].long()}


def _checksums(data: memoryview, sizes: list[int]) -> list[int]:
    end = 0
    return [zlib.crc32(data[end : (end := end + size)]) for size in sizes]
