"""The manual's fragments, each run with the names that it takes for granted."""

import asyncio
import random
from collections import namedtuple

import pytest
import torch

import streamq
from tests.support import assert_same, eventually
from tests.support.manual import block


async def put_groups(stream, count, size=8):
    keys = [f"p{number // size}-{number % size}" for number in range(count)]
    rows = [torch.arange(1 + number % 5) for number in range(count)]
    columns = dict.fromkeys(["prompt", "response", "responses", "tokens"], rows) | {"reward": torch.ones(count)}
    await stream.put_many(keys, columns, tags=[{"uid": key.partition("-")[0]} for key in keys], version=0)
    await stream.finish()
    return keys


async def test_writing_in_place(stream):
    hidden, weights = torch.ones(512, 2), torch.ones(2, 1024)
    await block("api.md", "rollouts.reserve").run(rollouts=stream, hidden=hidden, weights=weights)
    assert_same((await stream.get(["p7-3"]))["logits"][0], torch.full((512, 1024), 2.0))


async def test_the_blocking_api(sq, monkeypatch):
    keys, seen = await put_groups(await sq.stream("rollouts"), 300), []
    monkeypatch.setenv("STREAMQ_ADDRESS", sq.address)
    await asyncio.to_thread(block("api.md", "sync.connect").start, train=lambda batch: seen.extend(batch.keys))
    assert seen == keys


async def test_ranks_share_whole_groups(stream):
    keys, seen = await put_groups(stream, 256), []
    fragment = block("batches.md", "group_deadline=600")
    await asyncio.gather(*(fragment.run(rollouts=stream, rank=rank, train=seen.append) for rank in range(4)))
    assert sorted(key for batch in seen for key in batch.keys) == sorted(keys) and list(map(len, seen)) == [64] * 4


async def test_ranges_and_context_parallel_ranks(stream):
    keys, seen = await put_groups(stream, 64), []
    names = await block("batches.md", "ranges={").run(rollouts=stream, keys=keys)
    assert names["batch"]["tokens"][4].tolist() == [3, 4]
    fragment = block("batches.md", "cp_fields")
    await asyncio.gather(*(fragment.run(rollouts=stream, cp_rank=r, train=lambda *x: seen.append(x)) for r in (0, 1)))
    assert len(seen) == 2 and all(2 * len(values) == ends[-1] for values, ends in seen)


async def test_a_dropped_group_is_refilled(stream):
    refills = []
    fragment = block("batches.md", "wait_drops")
    watcher = asyncio.create_task(fragment.run(rollouts=stream, start_another_prompt=lambda: refills.append(1)))
    async with stream.consume(["x"], group_by="uid", group_size=2, batch_size=2, timeout=0) as batches:
        with pytest.raises(streamq.Timeout):
            await anext(batches)
        await stream.mark_failed("p0-0", "the tool crashed", tags={"uid": "p0"})
        await eventually(lambda: refills)
    watcher.cancel()
    await asyncio.wait([watcher])


async def test_pacing(stream):
    async def generate(prompt):
        return {"text": [prompt] * 8}

    keys = [f"p0-{number}" for number in range(8)]
    await stream.advance(3)
    fragment = block("batches.md", "rollouts.pace")
    async with stream.consume(["text"], batch_size=8, max_staleness=0) as batches:
        await fragment.run(rollouts=stream, keys=keys, generate=generate, prompt="a", uid="p0")
        assert (await anext(batches)).versions == [3] * 8


async def test_a_selector():
    selector = (await block("batches.md", "class Longest").run())["Longest"](random.Random(0))
    short, longer, longest = map(namedtuple("Item", "tokens"), (1, 2, 3))
    for item in (short, longest, longer):
        selector.add(item)
    selector.discard(longest)
    assert selector.pick() is longer


async def test_a_mirror_of_the_tags(stream):
    names, running = block("batches.md", "mirror").start(rollouts=stream)
    watcher = asyncio.create_task(running)
    await stream.put_many(["a", "b"], {"x": [1, 2]}, tags={"n": 1})
    await eventually(lambda: len(names.get("mirror", ())) == 2)
    await stream.delete(["a"])
    await eventually(lambda: names["mirror"] == {"b": {"n": 1}})
    watcher.cancel()
    await asyncio.wait([watcher])


async def test_padded_batches(stream):
    await put_groups(stream, 256)
    seen = []
    await block("batches.md", "pad_token_id").run(rollouts=stream, pad_token_id=-1, train=lambda *got: seen.append(got))
    [(values, mask, reward)] = seen
    assert values[1].tolist() == [0, 1, -1, -1, -1] and mask.equal(values >= 0) and reward.sum() == 256


async def test_a_dataset(sq):
    await put_groups(await sq.stream("rollouts"), 128)
    seen = []

    def train(values, cu_seqlens, reward):
        seen.append((len(values) == cu_seqlens[-1], len(reward)))

    await asyncio.to_thread(block("batches.md", "StreamDataset").start, address=sq.address, train=train)
    assert seen == [(True, 64)] * 2


async def test_tiers(no_leaks, tmp_path):
    put = "await rollouts.put('a', {'x': 1})"
    here = {"4GiB": "8MiB", "200GiB": "8MiB", "/nvme": tmp_path, "/ckpt": tmp_path, "...": put}
    await block("tiers.md", "spill_dir=").given(here).run()
    async with streamq.start(memory="8MiB") as sq:
        await sq.restore(tmp_path / "step-100/streamq")
        assert (await (await sq.stream("rollouts")).get(["a"]))["x"] == [1]
