"""A large put's fresh pages are claimed off the engine's loop, and a large get lands off the caller's."""

import asyncio
import errno
import os
import threading

import pytest
import torch

import streamq
from streamq.client.read import get, leaves
from streamq.sizes import MiB
from tests.durability.inprocess import engine_here
from tests.support import check_accounts, payload, until_equal, used_bytes


class Kernel:
    """Watches the claims on pages. Those of other threads than the loop's wait while `open` is clear."""

    def __init__(self, monkeypatch):
        self.on_loop_bytes, self.is_short = 0, False
        self.open, self.reached, self._claim = threading.Event(), threading.Event(), os.posix_fallocate
        self.open.set()
        monkeypatch.setattr(os, "posix_fallocate", self.claim)

    def claim(self, fd, start, nbytes):
        if threading.current_thread() is threading.main_thread():
            self.on_loop_bytes += nbytes
        else:
            self.reached.set()
            assert self.open.wait(60)
            if self.is_short:
                raise OSError(errno.ENOSPC, "No space left on device")
        self._claim(fd, start, nbytes)


@pytest.mark.parametrize("outcome", ["put", "cancelled", "short"])
async def test_others_are_served_while_a_large_put_gets_its_pages(monkeypatch, outcome):
    kernel, value = Kernel(monkeypatch), payload("a", 24 * MiB)
    async with engine_here(memory="64MiB") as sq:
        stream, other = await sq.stream("s"), await sq.stream("other")
        kernel.open.clear()
        put = asyncio.ensure_future(stream.put("a", {"x": value}))
        await until_equal(kernel.reached.is_set, True)
        await other.put("small", {"x": 1})
        assert (await other.get(["small"]))["x"][0] == 1 and not put.done()
        kernel.is_short = outcome == "short"
        if outcome == "cancelled":
            put.cancel()
            await asyncio.wait([put])
            await sq.stats()
        kernel.open.set()
        if outcome == "short":
            with pytest.raises(streamq.CapacityError, match="no shared memory"):
                await put
        if outcome != "put":

            async def is_given_back():
                return await used_bytes(sq) < 8 * MiB

            await until_equal(is_given_back, True)
            kernel.is_short, put = False, stream.put("a", {"x": value})
        await put
        assert torch.equal((await stream.get(["a"]))["x"][0], value)
        assert kernel.on_loop_bytes < 8 * MiB
        check_accounts(await sq.stats())


@pytest.mark.parametrize("nested", [False, True])
async def test_a_get_that_is_large_only_once_it_is_widened_leaves_the_loop(start, monkeypatch, nested):
    def run_all(*jobs):
        threads.append(threading.current_thread())
        widen(*jobs)

    threads, widen, mask = [], leaves.run_all, torch.ones(MiB // 8, dtype=torch.int64)
    monkeypatch.setattr(leaves, "run_all", run_all)
    for module in get, leaves:
        monkeypatch.setattr(module, "ON_LOOP_BYTES_MAX", MiB // 2)
    stream = await (await start("16MiB")).stream("s")
    await stream.put("k", {"x": {"mask": mask} if nested else mask})
    row = (await stream.get(["k"]))["x"][0]
    assert torch.equal(row["mask"] if nested else row, mask)
    assert threads and threading.main_thread() not in threads


async def test_a_put_many_that_takes_many_turns_is_all_or_nothing_and_replays(tmp_path):
    keys = list(map(str, range(9000)))
    columns, tags = {"x": torch.arange(9000).view(-1, 1)}, [{"n": key} for key in keys]
    async with engine_here(memory="64MiB", data_dir=tmp_path) as sq:
        stream = await sq.stream("s", durable=True, tasks=["default"])
        await stream.put("first", {"x": torch.ones(1, dtype=torch.int64)})
        with pytest.raises(streamq.SchemaError):
            await stream.put_many(keys, {"x": columns["x"].float()})
        async with stream.consume(["x"], capacity=8000, batch_size=8000, prefetch=0):  # which evicts, slice by slice
            await stream.put_many(keys, columns, tags=tags, version=list(range(9000)))
        check_accounts(await sq.stats())
    async with engine_here(memory="64MiB", data_dir=tmp_path) as sq:
        stream = await sq.stream("s")
        assert list((await stream.list_tags()).tags) == keys[1000:]
        batch = await stream.get(keys[1000::999])
        assert (batch["x"].values.tolist(), batch.tags) == (list(range(1000, 9000, 999)), tags[1000::999])
        assert list(batch.versions) == list(range(1000, 9000, 999))
