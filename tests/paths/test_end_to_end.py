"""One trip over each card path, on the stand-ins and on every real card."""

import asyncio

import torch

import streamq
from tests import support


def row(i, device="cpu"):
    return {
        "x": torch.arange(i, i + 30_000 + i, dtype=torch.int32).to(device),
        "host": torch.full((3, i + 1), i),
        "score": torch.tensor(float(i)).to(device),
        "text": f"t{i}",
    }


def check(batch, device):
    for at, key in enumerate(batch.keys):
        expected = row(int(key))
        assert batch["x"].values.device == batch["x"].offsets.device == batch["score"].device == device
        for name in ("x", "host", "score"):
            support.assert_same(batch[name][at].cpu(), expected[name])
        assert batch["text"][at] == expected["text"]


async def produce(sq, device, count=48):
    stream = await sq.stream("s", keep=True)
    await asyncio.gather(*(stream.put(str(i), row(i, device)) for i in range(count)))
    await stream.finish()
    return stream


async def consume(stream, device, task):
    paths, keys = set(), []
    async with stream.consume(list(row(0)), task=task, batch_size=16, device=device, timeout=30) as batches:
        async for batch in batches:
            check(batch, device)
            keys += batch.keys
            paths |= {choice.path for choice in batch.paths}
    assert sorted(map(int, keys)) == list(range(48))
    return paths


async def test_device_tensors_go_through_dram_and_back(rig):
    device = rig.device.torch_device
    async with streamq.start(memory="256MiB") as sq:
        stream = await produce(sq, device)
        assert await consume(stream, device, "a") == {"h2d"}
        slot = torch.empty(16 << 20, dtype=torch.uint8, device=device)
        batch = await stream.get([str(i) for i in range(20)], into=slot)
        check(batch, device)
        assert "pinned arena" in batch.paths[0].reason


def owner(pipe, address, device, hbm):
    async def main():
        async with streamq.connect(address, hbm=hbm) as sq:
            await produce(sq, device)
            pipe.send("put")
            await asyncio.to_thread(pipe.recv)
        pipe.send("closed")

    asyncio.run(main())


async def test_units_stay_in_hbm_until_their_owner_leaves(rig):
    device = rig.device.torch_device
    async with streamq.start(memory="256MiB") as sq:
        child = rig.spawn(owner, sq.address, str(device), "64MiB")
        await asyncio.to_thread(child.recv)
        stream = await sq.stream("s")
        assert await consume(stream, device, "a") == {"ipc", "h2d"}
        assert (await sq.stats())["hbm"]["used_bytes"] > 48 * 120_000
        child.send("exit")
        await asyncio.to_thread(child.recv)
        assert await consume(stream, device, "b") == {"h2d"}


async def test_a_collective_link_serves_where_ipc_cannot(rig):
    near, far = rig.device.torch_device, rig.other.torch_device
    async with streamq.start(memory="256MiB", paths=["h2d", "collective", "shm"]) as sq:
        child = rig.spawn(owner, sq.address, str(near), "64MiB")
        await asyncio.to_thread(child.recv)
        stream = await sq.stream("s")
        assert await consume(stream, far, "a") == {"collective", "h2d"}
        assert await consume(stream, near, "b") == {"h2d"}
        child.send("exit")
        await asyncio.to_thread(child.recv)
