"""A crash after every step of the journal and checkpoint protocols, with unsynced changes dropped or torn."""

import asyncio
import logging

import streamq
from streamq.engine.durable import journal
from streamq.engine.node.tiers import compaction
from streamq.tiers import diskio
from tests.durability.inprocess import Script, after_restart, after_restore, engine_here
from tests.durability.powerloss import Recorder, crash_states, rebuild
from tests.support import eventually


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


async def _journal_trial(_, root):
    trial = Trial(root, after_restart)
    compaction._QUIET_S, journal.COMPACT_BYTES_MIN = 0.05, 0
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


async def _checkpoint_trial(_, root):
    trial = Trial(root, after_restore)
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
