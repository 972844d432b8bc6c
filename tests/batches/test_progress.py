"""Steps keep coming in a real pipeline. tests/simulation has many more, on the catalog alone."""

import asyncio
import contextlib
from itertools import count

import pytest
import torch

from tests.batches.helpers import consume, members, tokens


async def produce(stream, prompts, fault):
    for prompt in prompts:
        with contextlib.suppress(KeyError):
            async with stream.pace(4) as version:
                for key in members([f"p{prompt}"], 4):
                    options = {"tags": {"g": prompt}, "version": version}
                    if fault == "fails" and key == "p1-2":
                        await stream.mark_failed(key, "no", tags=options["tags"])
                        continue
                    await stream.append(key, {"x": tokens(key)[:1]}, **options)
                    if fault == "raises" and prompt % 5 == 1:
                        raise KeyError
                    await stream.append(key, {"x": tokens(key)[1:]}, seal=True, **options)


async def refer(stream):
    async with consume(stream, task="ref", batch_size=4) as batches:
        async for batch in batches:
            await stream.put_many(batch.keys, {"ref": torch.ones(len(batch))})


@pytest.mark.parametrize("fault", ["fails", "raises", "restored"])
async def test_steps_go_on(sq, tmp_path, fault):
    stream, prompts = await sq.stream("s", tasks=["ref", "train"]), count()
    if fault == "restored":
        for key in members("abcd", 4):
            await stream.append(key, {"x": tokens(key)}, tags={"g": key[0]}, version=0)
        await sq.checkpoint(tmp_path / "saved")
        await sq.restore(tmp_path / "saved")
        assert list(await stream.list_abandoned()) == members("abcd", 4)
    options = {"batch_size": 16, "group_by": "g", "group_size": 4, "group_policy": "drop", "max_staleness": 0}
    others = asyncio.gather(refer(stream), *(produce(stream, prompts, fault) for _ in range(3)))
    async with consume(stream, ["x", "ref"], task="train", **options) as batches:
        for step in range(8):
            assert (await anext(batches)).versions == [step] * 16
            await stream.advance(step + 1)
    others.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await others
