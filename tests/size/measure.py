"""Runs the large cases against a real engine, and prints the longest turn of its loop and of the caller's.

`python -m tests.size.measure put 1024 backlog 300000`: each case takes a size. Times are processor time, so the figures
hold on a busy machine. A turn of over 50 ms has its stack written to standard error.
"""

import asyncio
import contextlib
import gc
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import uuid
from pathlib import Path

import psutil

import streamq
from streamq.net.listener import listen_tcp
from tests.size import cases

TURN_S_MAX = 0.05


def time_turns(worst):
    """Keep the longest turn in `worst[0]`, and in `worst[1]` the longest collection, which stops all threads."""
    run_once, turn_began, collection_began = asyncio.BaseEventLoop._run_once, None, 0.0

    def timed(loop):
        nonlocal turn_began
        began = turn_began = time.thread_time()
        run_once(loop)
        turn_began, worst[0] = None, max(worst[0], time.thread_time() - began)

    def on_collection(phase, _):
        nonlocal collection_began
        if phase == "stop":
            worst[1] = max(worst[1], time.thread_time() - collection_began)
        collection_began = time.thread_time()

    def sample(_, frame):
        nonlocal turn_began
        if turn_began is not None and time.thread_time() - turn_began > TURN_S_MAX:
            turn_began, stack = None, traceback.extract_stack(frame, 6)
            print("   ", *(f"{Path(one.filename).name}:{one.lineno} {one.name};" for one in stack), file=sys.stderr)

    asyncio.BaseEventLoop._run_once = timed
    gc.callbacks.append(on_collection)
    signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.02, 0.02)


def shared_doubles(path):
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 16)).cast("d")


class Rig:
    mine = [0.0, 0.0]  # noqa: RUF012

    def __init__(self, directory):
        self.directory = directory

    @contextlib.asynccontextmanager
    async def engine(self, *flags, address=None):
        (path := self.directory / "worst").write_bytes(bytes(16))
        self._theirs, address = shared_doubles(path), address or f"ipc://@streamq-test-{uuid.uuid4().hex}"
        command = [sys.executable, "-m", __spec__.name, "--engine", path, "serve", "--listen", address, *flags]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                self.process = psutil.Process(process.pid)
                async with streamq.connect(address) as self.sq:
                    yield self.sq
            finally:
                process.kill()

    @contextlib.asynccontextmanager
    async def step(self, name):
        await asyncio.sleep(0)
        before = (await self.sq.stats())["engine"]["cpu_s"]
        for worst in self.mine, self._theirs:
            worst[0] = worst[1] = 0.0
        yield
        await asyncio.sleep(0)
        mine, engine = self.mine[0], (await self.sq.stats())["engine"]
        print(
            f"{name:<36} engine: {engine['cpu_s'] - before:6.3f} s, turn {1e3 * self._theirs[0]:4.0f} ms, collection "
            f"{1e3 * self._theirs[1]:4.0f} ms, heap {engine['heap_bytes'] >> 20} MiB of "
            f"{self.process.memory_info().rss >> 20}; caller's turn {1e3 * mine:4.0f} ms",
            flush=True,
        )


async def put(rig, mebibytes):
    import torch

    value = torch.ones(mebibytes << 18)
    async with rig.engine("--memory", f"{mebibytes + 256}MiB") as sq:
        stream = await sq.stream("s")
        async with rig.step(f"put of {mebibytes} MiB"):
            await stream.put("a", {"x": value})
        del value
        async with rig.step("get"):
            batch = await stream.get(["a"])
        assert batch["x"][0].min() == batch["x"][0].max() == 1
        del batch
        async with rig.step("delete"):
            await stream.delete(["a"])
            await asyncio.sleep(1)


async def backlog(rig, count):
    import torch

    async with rig.engine("--memory", "8GiB", "--data-dir", rig.directory / "data") as sq:
        stream = await sq.stream("s", tasks=["t"], durable=True)
        async with rig.step(f"{count} samples are put"):
            for first in range(0, count, 1000):
                numbers = range(first, first + 1000)
                tags = [{"uid": f"p{number // 8}"} for number in numbers]
                await stream.put_many(map(str, numbers), {"x": torch.ones(1000, 2)}, tags=tags, version=0)
        async with rig.step("checkpoint"):
            await sq.checkpoint(rig.directory / "saved")
        async with rig.step("durable restore"):
            await sq.restore(rig.directory / "saved")
        async with rig.step("list_tags"):
            await stream.list_tags()
        options = {"task": "t", "group_by": "uid", "group_size": 8, "batch_size": 64, "max_staleness": 1}
        async with contextlib.AsyncExitStack() as stack:
            async with rig.step("a grouped consumer joins"):
                await anext(await stack.enter_async_context(stream.consume(["x"], **options)))
            async with rig.step("advance makes all stale"):
                await stream.advance(5)
        async with rig.step("delete_stream"):
            await sq.delete_stream("s")
            await asyncio.sleep(1)


async def many(rig, count):
    import torch

    keys, column = list(map(str, range(count))), torch.ones(count, 2)
    async with rig.engine("--memory", "1GiB") as sq:
        stream = await sq.stream("s", tasks=["t"])
        async with rig.step(f"one put_many of {count}"):
            await stream.put_many(keys, {"x": column}, tags={"uid": "p"}, version=0)
        async with rig.step("get"):
            await stream.get(keys)


async def store(rig, count):
    """It has that many units, and is paused, comes back, and is killed."""

    async def until(counter, value):
        while (await sq.stats())["cluster"][counter] != value:
            await asyncio.sleep(0.1)

    with listen_tcp("127.0.0.1", 0) as probe:
        local, address = f"ipc://@streamq-test-{uuid.uuid4().hex}", f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    os.environ.update(STREAMQ_TOKEN=uuid.uuid4().hex, STREAMQ_NODE_TIMEOUT="4", STREAMQ_REJOIN_TIMEOUT="4")
    command = [sys.executable, "-m", "streamq", "serve", "--join", address, "--listen", local, "--memory", "2GiB"]
    async with rig.engine("--memory", "1GiB", address=address) as sq:
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                async with streamq.connect(local) as near:
                    stream = await near.stream("s")
                    for first in range(0, count, 500):
                        await asyncio.gather(*(stream.put_many([str(first + n)], {"x": [n]}) for n in range(500)))
                for step, number, counter, value in [
                    (f"a store of {count} units pauses", signal.SIGSTOP, "awaited_units", count),
                    ("it joins again", signal.SIGCONT, "awaited_units", 0),
                    ("it is killed", signal.SIGKILL, "lost_units", count),
                ]:
                    async with rig.step(step):
                        process.send_signal(number)
                        await until(counter, value)
                async with rig.step("a consumer is told"), (await sq.stream("s")).consume(["x"], prefetch=0) as batches:
                    (error,) = await asyncio.gather(anext(batches), return_exceptions=True)
                    assert len(error.keys) == count
            finally:
                process.kill()


async def idle(rig, count):
    async with rig.engine("--memory", "1GiB") as sq:
        stream = await sq.stream("s")
        for others in 0, count:
            for number in range(others):
                await sq.stream(f"idle{number}", tasks=["t"])
            await asyncio.sleep(3)
            before = sum(rig.process.cpu_times()[:2])
            for number in range(3000):
                await stream.put(f"{others}-{number}", {"x": 1})
            print(f"a put beside {others} streams: {(sum(rig.process.cpu_times()[:2]) - before) / 3e-3:.0f} us")
        async with rig.step("stats"):
            await sq.stats()


async def ranks(_, count):
    for case, size in (cases.three_steps_after_finish, count), (cases.stats_with_absent_seats, 32768):
        for some in size // 8, size:
            work, began = case(some), time.thread_time()
            work()
            print(f"{case.__name__}({some}): {1e3 * (time.thread_time() - began):.2f} ms")


async def fields(rig, count):
    async with rig.engine("--memory", "1GiB") as sq:
        for width in count // 10, count:
            stream = await sq.stream(f"s{width}", tasks=["t"])
            async with rig.step(f"4 samples of {width} fields"):
                for key in "abcd":
                    for number in range(width):
                        await stream.put(key, {f"f{number}": number})


async def appends(rig, count):
    import torch

    async def grow(key):
        for token in range(count):
            await stream.append(key, {"x": torch.tensor([token])})
        await stream.seal(key)

    async with rig.engine("--memory", "1GiB") as sq:
        stream, keys = await sq.stream("s"), [f"k{number}" for number in range(256)]
        await stream.put_many(whole := [f"w{key}" for key in keys], {"x": torch.arange(count).repeat(256, 1)})
        before = rig.process.memory_full_info()
        async with rig.step(f"256 samples of {count} appends"):
            await asyncio.gather(*map(grow, keys))
        after = rig.process.memory_full_info()
        print(f"heap for a token: {(after.rss - after.shared - before.rss + before.shared) / 256 / count:.1f} bytes")
        for name, some in [("whole", whole), ("appended", keys)] * 2:
            began = time.process_time()
            batch = await stream.get(some)
            print(f"{name} values land in {1e3 * (time.process_time() - began):.1f} ms")
            assert torch.equal(batch["x"].values, torch.arange(count).repeat(256))


async def tags(rig, count):
    async with rig.engine("--memory", "16MiB") as sq:
        stream = await sq.stream("s")
        async with rig.step("tags of 60 KB"):
            try:
                for number in range(count):
                    await stream.put(str(number), {"x": 1}, tags={"note": "x" * 60_000}, timeout=2)
            except streamq.Timeout as error:
                print(error)


def main(arguments):
    if arguments[0] == "--engine":
        from streamq.cli import main as command

        time_turns(shared_doubles(arguments[1]))
        sys.argv[1:] = arguments[2:]
        sys.exit(command())
    import streamq.client.client  # noqa: F401 - not in a timed turn

    gc.freeze()
    time_turns(Rig.mine)
    for case, size in zip(arguments[::2], arguments[1::2], strict=True):
        with tempfile.TemporaryDirectory() as directory:
            asyncio.run(globals()[case](Rig(Path(directory)), int(size)))
    signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main(sys.argv[1:])
