"""streamq's device paths."""

import asyncio
import multiprocessing
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache, cached_property
from multiprocessing.connection import Connection
from typing import Any

import torch

import streamq
from streamq.bench import accelerator
from streamq.bench.data import STREAM_BATCHES, Payload, Rows, check_rows, moved_to, shifted
from streamq.bench.drivers import Mover
from streamq.bench.systems import STREAMQ
from streamq.bench.systems.streamq import start as start_engine
from streamq.bench.systems.streamq import stream_names


class Session:
    """A client, and a producer in another process that starts when it is first needed."""

    def __init__(self, client: Any, stack: AsyncExitStack) -> None:
        self.client, self._stack = client, stack

    async def put_from_card(self, device: str, stream: str, keys: list[str], payload: Payload) -> None:
        self._producer.send((device, stream, keys, payload.recipe))
        await asyncio.to_thread(self._producer.recv)

    @cached_property
    def _producer(self) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=_produce, args=(self.client.address, theirs))
        with theirs:
            process.start()
        self._stack.push_async_callback(asyncio.to_thread, process.join)
        return self._stack.enter_context(ours)


def _produce(address: str, orders: Connection) -> None:
    """Puts from its card until the pipe closes."""
    on_card = cache(lambda device, recipe: moved_to(accelerator.select(device), Payload(*recipe).rows))
    order = orders.recv()
    with streamq.sync.connect(address, hbm=None if order[0] == "cpu" else "8GiB") as client, suppress(EOFError):
        while True:
            device, name, keys, recipe = order
            client.stream(name).put_many(keys, on_card(device, recipe))
            orders.send(None)
            order = orders.recv()


@asynccontextmanager
async def start() -> AsyncIterator[Session]:
    async with start_engine() as client, AsyncExitStack() as stack:
        yield Session(client, stack)


class Getting(Mover):
    async def open(self, stack: AsyncExitStack) -> None:
        self._stream = await self.client.client.stream(next(stream_names), tasks=["train"])
        self._slot, self._round = self.empty(self.device, spare_bytes=1 << 20), 0
        self._stack = stack
        self._batches: Any = None

    async def stage(self, payload: Payload) -> None:
        self._round += 1
        self._fields = list(payload.rows)
        self._keys = [f"{self._round}-{row}" for row in range(len(payload.rows[self._fields[0]]))]
        await self._put(payload)

    async def move(self) -> Any:
        return self._indexed(await self._stream.get(self._keys, self._fields, into=self._slot))

    async def check(self, payload: Payload, moved: Rows) -> None:
        check_rows(payload.rows, moved)
        await self._stream.delete(self._keys)

    async def _put(self, payload: Payload) -> None:
        await self._stream.put_many(self._keys, payload.rows)

    async def _consume(self, slots: Iterable[torch.Tensor], **options: Any) -> None:
        options |= {"task": "train", "batch_size": len(self._keys), "into": self.client.client.register_buffers(slots)}
        self._batches = await self._stack.enter_async_context(self._stream.consume(self._fields, **options))

    def _indexed(self, batch: Any) -> Rows:
        self.paths.update(path for path, *_ in batch.paths)
        return {name: batch[name] for name in self._fields}


class Consuming(Getting):
    """A single slot leaves no room to fetch ahead, so the time is that of an acknowledgement and a whole delivery."""

    async def move(self) -> Rows:
        if self._batches is None:  # in the warm-up
            await self._consume([self._slot])
        return self._indexed(await anext(self._batches))

    async def check(self, payload: Payload, moved: Rows) -> None:
        check_rows(payload.rows, moved)


class Streaming(Getting):
    """Every slot is held until the clock starts, so nothing lands ahead of it."""

    async def stage(self, payload: Payload) -> None:
        # Each batch has values of its own: equal ones would be stored once.
        self._staged = [shifted(payload.rows, step) for step in range(STREAM_BATCHES)]
        self._unput = iter(self._staged)
        for _ in self._staged:
            await super().stage(payload)

    async def _put(self, payload: Payload) -> None:
        await self._stream.put_many(self._keys, next(self._unput))

    async def move(self) -> list[Rows]:
        if self._batches is None:  # in the warm-up
            await self._consume(
                (self._slot.clone() for _ in range(STREAM_BATCHES)), ack="manual", prefetch=STREAM_BATCHES
            )
            self._held: list[Any] = []
        await asyncio.gather(*(batch.ack() for batch in self._held))
        self._held, moved = [], []
        for _ in range(STREAM_BATCHES):
            self._held.append(batch := await anext(self._batches))
            moved.append(self._indexed(batch))
        return moved

    async def check(self, payload: Payload, moved: Any) -> None:
        for staged, rows in zip(self._staged, moved, strict=True):
            check_rows(staged, rows)


class Putting(Getting):
    async def move(self) -> None:
        await self._stream.put_many(self._keys, self._on_card)

    async def check(self, payload: Payload, moved: Any) -> None:
        await super().check(payload, await self._stream.get(self._keys))

    async def _put(self, payload: Payload) -> None:
        self._on_card = moved_to(self.device, payload.rows)


class GettingFromCard(Getting):
    async def _put(self, payload: Payload) -> None:
        await self.client.put_from_card(str(self.source), self._stream.name, self._keys, payload)


DRIVERS = {
    "h2d": {STREAMQ: Getting, f"{STREAMQ}, `consume`": Consuming},
    "h2d_stream": {STREAMQ: Streaming},
    "d2h": {STREAMQ: Putting},
    "p2p": {STREAMQ: GettingFromCard},
}
