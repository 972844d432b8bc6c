"""An engine in the test's own process, whose system calls can be watched, and a script of calls to make on it."""

import asyncio
import contextlib
import signal

import sniffio
import torch

import streamq
from streamq.config.options import EngineOptions
from streamq.engine import main
from tests.support import payload

ROW_BYTES = 4096


@contextlib.asynccontextmanager
async def engine_here(**options):
    sniffio.current_async_library_cvar.set("asyncio")  # as `anyio.run` does in an engine's own process
    options, ready = EngineOptions.parse(**{"listen": None, "memory": "1MiB", **options}), asyncio.Event()
    serving, waiting = (
        asyncio.create_task(main.serve(options, lambda _: ready.set())),
        asyncio.create_task(ready.wait()),
    )
    await asyncio.wait([serving, waiting], return_when=asyncio.FIRST_COMPLETED)
    try:
        if not serving.done():
            async with streamq.connect(options.address) as sq:
                yield sq
    finally:
        waiting.cancel()
        if not serving.done():
            signal.raise_signal(signal.SIGTERM)
        await serving


class Script:
    """Makes one call at a time, and keeps what the stream should hold after each: the edition of every key."""

    def __init__(self, stream, on_return):
        self.stream = stream
        self.editions = {}
        self._on_return = on_return

    async def put(self, keys, edition=0):
        rows = [payload(f"{key}/{edition}", ROW_BYTES) for key in keys]
        await self.stream.put_many(keys, {"x": rows}, tags=[{"edition": edition}] * len(keys))
        self.editions.update(dict.fromkeys(keys, edition))
        self._on_return(self.editions)

    async def delete(self, keys):
        await self.stream.delete(keys)
        self._forget(keys)

    async def acknowledge(self, count):
        async with self.stream.consume(["x"], batch_size=count, ack="manual") as batches:
            batch = await anext(batches)
            keys = batch.keys
            await batch.ack()
            self._forget(keys)

    def _forget(self, keys):
        self.editions = {key: edition for key, edition in self.editions.items() if key not in keys}
        self._on_return(self.editions)


async def contents(sq):
    stream, found = await sq.stream("s"), {}
    await stream.finish()
    async with stream.consume(["x"], batch_size=1000, timeout=30) as batches:
        async for batch in batches:
            for key, tags, row in zip(batch.keys, batch.tags, batch["x"], strict=True):
                assert torch.equal(row, payload(f"{key}/{tags['edition']}", ROW_BYTES))
                found[key] = tags["edition"]
    return found


async def after_restart(directory):
    async with engine_here(data_dir=directory) as sq:
        return await contents(sq)


async def after_restore(directory):
    async with engine_here() as sq:
        if (directory / "streamq.journal").exists():
            await sq.restore(directory)
        return await contents(sq)
