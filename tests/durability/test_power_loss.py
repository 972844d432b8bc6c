"""A crash after every step of the journal and checkpoint protocols, with unsynced changes dropped or torn."""

import asyncio
import contextlib
import logging
import signal

import torch

import streamq
from streamq.engine import server, tidying
from streamq.engine.journal import writer
from streamq.engine.options import EngineOptions
from streamq.tiers import diskio
from tests.durability.powerloss import Recorder, crash_states, rebuild
from tests.support import eventually, payload

ROW_BYTES = 4096


@contextlib.asynccontextmanager
async def engine_here(**options):
    """In this process, so that its system calls can be recorded."""
    options, ready = EngineOptions.parse(listen=None, memory="1MiB", **options), asyncio.Event()
    serving, waiting = asyncio.create_task(server.serve(options, ready.set)), asyncio.create_task(ready.wait())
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


class Trial:
    def __init__(self, root, recover):
        logging.disable()
        self.live = root / "live"
        self.live.mkdir()
        self.recorder = diskio.os = Recorder(self.live)
        self.history = [{}]
        self._crashed, self._recover, self._found = root / "crashed", recover, {}

    def returned(self, editions):
        self.recorder.note("returned")
        self.history.append(dict(editions))

    async def first_fault(self, without=lambda step: False):
        """A crash must leave the state after the last call that returned, or after the one that was under way."""
        diskio.os = Recorder(self._crashed)
        for returned, tree in crash_states(step for step in self.recorder.steps if not without(step)):
            if (state := frozenset(tree.items())) not in self._found:
                rebuild(self._crashed, tree)
                try:
                    self._found[state] = await self._recover(self._crashed / "d")
                except streamq.StreamqError as error:
                    self._found[state] = error
            if self._found[state] not in self.history[returned : returned + 2]:
                return f"after {returned} calls, {sorted(tree)} gave {self._found[state]!r}"
        return None

    async def verdict(self, syncs):
        """The fault if there is one, and the syncs whose removal would go unnoticed."""
        fault, unnoticed = await self.first_fault(), []
        for kind, suffix in syncs:
            if not await self.first_fault(lambda step, k=kind, s=suffix: step.kind == k and step.path.endswith(s)):
                unnoticed.append((kind, suffix))
        return fault, unnoticed

    def count(self, kind):
        return sum(step.kind == kind for step in self.recorder.steps)


_SYNCS = [("sync", ".seg"), ("sync", ".new"), ("sync_directory", "d"), ("sync_directory", ".")]


async def _restart(directory):
    async with engine_here(data_dir=directory) as sq:
        return await contents(sq)


async def _journal_trial(_, root):
    trial = Trial(root, _restart)
    tidying._QUIET_S, writer.COMPACT_BYTES_MIN = 0.05, 0
    async with engine_here(data_dir=trial.live / "d") as sq:
        script = Script(await sq.stream("s", tasks=["default"], durable=True), trial.returned)
        for unit in range(6):
            await script.put([f"k{unit}-{row}" for row in range(8)])
        await script.put(["k0-1", "k3-0"], edition=1)
        await script.acknowledge(5)
        await script.delete([key for key in script.editions if not key.endswith("-7")])
        await eventually(lambda: trial.count("unlink") >= 2)  # the survivors have moved out of the first segments
        renames, edition = trial.count("rename"), 1
        while trial.count("rename") == renames:  # puts go on until a compaction has overtaken them
            await script.put(["k4-7"], edition := edition + 1)
            await asyncio.sleep(0.005)
        await script.acknowledge(2)
    return await trial.verdict([*_SYNCS, ("sync", ".journal")])


async def test_a_durable_stream_survives_a_crash_at_every_step_and_needs_every_sync(spawn, tmp_path):
    assert await spawn(_journal_trial, tmp_path).recv() == (None, [])


async def _restore(directory):
    async with engine_here() as sq:
        if (directory / "streamq.journal").exists():
            await sq.restore(directory)
        return await contents(sq)


async def _checkpoint_trial(_, root):
    trial = Trial(root, _restore)
    async with engine_here() as sq:
        script = Script(await sq.stream("s", tasks=["default"]), lambda _: None)
        for edition in range(3):
            await script.put([f"k{edition + row}" for row in range(8)], edition)
            await script.acknowledge(2)
            await sq.checkpoint(trial.live / "d")
            trial.returned(script.editions)
            await script.stream.delete([f"k{row}" for row in range(12) if f"k{row}" not in script.editions])
    assert trial.count("rename") == 3 and trial.count("unlink") == 2
    return await trial.verdict(_SYNCS)


async def test_a_crash_at_every_step_of_a_checkpoint_leaves_a_whole_one_and_needs_every_sync(spawn, tmp_path):
    assert await spawn(_checkpoint_trial, tmp_path).recv() == (None, [])
