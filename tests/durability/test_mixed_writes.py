"""Appended and shared fields through spilling, checkpoints and a `kill -9` that falls among them."""

import asyncio
import random

import pytest
import torch

import streamq
from tests import support
from tests.support import eventually, payload
from tests.tiers.helpers import KiB, segments

GROUP, CHUNKS, GROUPS_HELD = 4, 3, 12


def keys_of(group):
    return [f"{group}-{member}" for member in range(GROUP)]


async def write_group(stream, group):
    """Its members' chunks share units. The last write marks the group as whole, and deletes make holes."""
    await stream.put_shared(keys_of(group), {"prompt": payload(f"p{group}", 32 * KiB)})
    for chunk in range(CHUNKS):
        last = chunk == CHUNKS - 1
        await asyncio.gather(
            *(
                stream.append(key, {"x": payload(key, 24 * KiB).chunk(CHUNKS)[chunk]}, seal=last)
                for key in keys_of(group)
            )
        )
    await stream.delete(keys_of(group)[2:])
    await stream.put_many(keys_of(group)[:2], {"whole": [True, True]})
    await stream.delete(keys_of(group - GROUPS_HELD))


async def whole_groups(sq):
    stream, groups = await sq.stream("s"), []
    await stream.finish()
    options = {"batch_size": 1000, "timeout": 30, "on_incomplete": "drop", "finish_grace": 0.01}
    async with stream.consume(["prompt", "x", "whole"], **options) as batches:
        async for batch in batches:
            for key, prompt, row in zip(batch.keys, batch["prompt"], batch["x"], strict=True):
                groups.append(group := int(key.partition("-")[0]))
                assert torch.equal(prompt, payload(f"p{group}", 32 * KiB)) and torch.equal(row, payload(key, 24 * KiB))
    assert groups[::2] == groups[1::2] == list(range(groups[0], groups[-1] + 1))
    assert len(groups) // 2 in (GROUPS_HELD, GROUPS_HELD + 1)
    return groups[-1]


@pytest.mark.parametrize("seed", range(2))
async def test_a_kill_during_checkpoints_leaves_a_whole_one_and_every_durable_write(start, tmp_path, seed):
    rng, saved, data = random.Random(seed), tmp_path / "saved", tmp_path / "data"
    written = checkpointed = -1

    async def write(stream):
        nonlocal written
        while True:
            await write_group(stream, written + 1)
            written += 1

    async def checkpoint(sq):
        nonlocal checkpointed
        while True:
            before = written
            await sq.checkpoint(saved)
            checkpointed = before

    with support.serve("--memory", "1MiB", "--data-dir", data, "--spill-dir", tmp_path / "spill") as engine:
        async with streamq.connect(engine.address) as sq:
            stream = await sq.stream("s", keep=True, durable=True)
            work = [asyncio.create_task(write(stream)), asyncio.create_task(checkpoint(sq))]
            goal = GROUPS_HELD + rng.randrange(12)
            await eventually(lambda: checkpointed >= goal or any(task.done() for task in work), timeout=60)
            assert (await sq.stats())["spill"]["only_on_disk_bytes"]
            await asyncio.sleep(rng.uniform(0, 0.1))
            engine.kill()
            assert [task.cancel() for task in work] == [True, True]
            await asyncio.wait(work)
    assert await whole_groups(await start("1MiB", data_dir=data)) in (written, written + 1)
    sq = await start("512KiB", spill_dir=tmp_path / "spill")
    await sq.restore(saved)
    assert checkpointed <= await whole_groups(sq) <= written + 1
    before = set(segments(saved))
    await sq.checkpoint(saved)
    assert before.isdisjoint(segments(saved))
