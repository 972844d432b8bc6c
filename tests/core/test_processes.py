"""Many processes, and `kill -9` of each kind."""

import asyncio
import contextlib
import os
import signal
import socket
import uuid
from pathlib import Path

import psutil
import pytest
import torch

import streamq
from streamq import EngineUnavailable, UsageError
from streamq.sizes import KiB
from tests.support import (
    assert_same,
    drain,
    eventually,
    fill,
    freeze,
    is_alive,
    payload,
    python,
    task_stats,
    until_equal,
    used_bytes,
)


async def assert_nothing_is_held_for_the_dead(sq):
    await until_equal(lambda: used_bytes(sq), 0)
    await (stream := await sq.stream("whole")).put("k", {"x": payload("k", (1 << 20) - KiB)}, timeout=10)
    await stream.delete(["k"])


def arenas(pid="self"):
    """The inodes of the engines' memory that a process maps."""
    return {line.split()[4] for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "memfd:streamq" in line}


async def _write(pipe, address, writer):
    """Each sample's two fields come from two writers, in whatever order."""
    async with streamq.connect(address) as sq:
        stream = await sq.stream("s")
        for i in range(100):
            mine, theirs = f"{writer}-{i}", f"{(writer + 1) % 8}-{i}"
            await asyncio.gather(
                stream.put(mine, {"x": payload(mine), f"f{i}": i}), stream.put(theirs, {"key": theirs})
            )


async def _read(pipe, address, task):
    keys = []
    async with streamq.connect(address) as sq:
        async for batch in (await sq.stream("s")).consume(["x", "key"], task=task, batch_size=7):
            assert batch["key"] == batch.keys
            assert_same(list(batch["x"]), list(map(payload, batch.keys)))
            keys += batch.keys
    return keys


async def test_every_task_gets_every_row_once_while_eight_writers_add_fields(sq, spawn):
    stream = await sq.stream("s", tasks=["shared", "alone"])
    readers = [spawn(_read, sq.address, task) for task in ("shared", "shared", "alone")]
    for writer in [spawn(_write, sq.address, writer) for writer in range(8)]:
        await writer.recv()
    await stream.finish()
    one, two, alone = [await reader.recv() for reader in readers]
    assert sorted(one + two) == sorted(alone) == sorted(f"{w}-{i}" for w in range(8) for i in range(100))
    await until_equal(lambda: used_bytes(sq), 0)


async def _produce_until_killed(pipe, address):
    async with streamq.connect(address) as sq:
        stream = await sq.stream("s")
        async with stream.reserve("unfinished", {"x": ((8 * KiB,), torch.int64)}):
            await asyncio.gather(*(fill(stream, 1 << 16, 4 * KiB, f"w{i}-") for i in range(8)))


@pytest.mark.parametrize("moment", ["samples", "waiting_writes"])
async def test_a_killed_producer_leaves_whole_samples_and_no_space(start, spawn, moment):
    sq = await start("1MiB")
    stream, producer = await sq.stream("s"), spawn(_produce_until_killed, sq.address)

    async def reached():
        stats = await sq.stats()
        return {**stats["memory"], **stats["streams"]["s"]}[moment]

    await eventually(reached)
    producer.kill()
    await stream.finish()
    keys = await drain(stream)
    assert keys and "unfinished" not in keys
    await assert_nothing_is_held_for_the_dead(sq)


def _hold_a_batch(pipe, address, copy, fork):
    with streamq.sync.connect(address) as sq, sq.stream("s").consume(["x"], batch_size=2, copy=copy) as batches:
        held = next(batches), sq.stream("s").get(["k5"], copy=copy)["x"]
        if not fork or os.fork():
            pipe.send(held[0].keys)
        with contextlib.suppress(EOFError, OSError):
            pipe.recv()
        os._exit(0)


@pytest.mark.parametrize(
    ("copy", "fork"), [(True, False), (False, False), (False, True)], ids=["copies", "views", "forked"]
)
async def test_a_killed_consumers_batch_goes_to_another(start, spawn, copy, fork):
    sq = await start("1MiB")
    stream = await sq.stream("s")
    keys = await fill(stream, 6)
    await stream.finish()
    victim = spawn(_hold_a_batch, sq.address, copy, fork)
    assert await victim.recv() == keys[:2]
    survivor = asyncio.ensure_future(drain(stream, batch_size=2))
    await until_equal(lambda: task_stats(sq, stream, "acked"), 4)
    os.kill(victim.pid, signal.SIGKILL)
    assert sorted(await survivor) == keys
    assert await task_stats(sq, stream, "redelivered") == 2
    await assert_nothing_is_held_for_the_dead(sq)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_no_call_waits_on_a_dead_engine(no_leaks, number):
    async with streamq.start(memory="1MiB", engine_timeout=1 if number == signal.SIGSTOP else 100) as sq:
        stream, empty, pid = await sq.stream("s"), await sq.stream("empty"), (await sq.stats())["engine"]["pid"]
        await fill(stream, 1, 600 * KiB)
        view = (await stream.get(["k0"], copy=False))["x"][0]
        calls = [asyncio.ensure_future(call) for call in (fill(stream, 1, 600 * KiB, "blocked"), drain(empty))]
        await until_equal(lambda: task_stats(sq, empty, "waiting_consumers"), 1)
        os.kill(pid, number)
        try:
            for call in (*calls, sq.stats(), stream.put("k", {}), stream.get(["k0"]), drain(stream)):
                with pytest.raises(EngineUnavailable, match=sq.address):
                    await call
        finally:
            os.kill(pid, signal.SIGCONT)
    assert_same(view, payload("k0", 600 * KiB))
    del view


def _own(pipe, address, fork):
    with streamq.sync.start(memory="16MiB", listen=address) as sq:
        sq.stream("s").put("k", {"x": payload("k")})
        if not fork or os.fork():
            pipe.send(sq.stats()["engine"]["pid"])
        with contextlib.suppress(EOFError, OSError):
            pipe.recv()
        os._exit(0)


@pytest.mark.parametrize("fork", [False, True])
async def test_the_engine_dies_with_its_owner_and_leaves_nothing(spawn, tmp_path_factory, fork):
    folder = tmp_path_factory.mktemp("s")
    owner = spawn(_own, address := f"ipc://{folder}/socket", fork)
    engine = await owner.recv()
    assert arenas(engine) and not [file for file in psutil.Process(engine).open_files() if "/dev/shm" in file.path]
    os.kill(owner.pid, signal.SIGKILL)
    if fork:
        await until_equal(lambda: (is_alive(engine), os.listdir(folder)), (False, []))
    async with streamq.start(memory="16MiB", listen=address) as sq:
        assert (await sq.stats())["streams"] == {}
    await until_equal(lambda: (is_alive(engine), os.listdir(folder)), (False, []))


async def test_a_stopped_engines_memory_goes_though_its_client_is_still_referenced(no_leaks):
    async with streamq.start(memory="16MiB") as sq:
        stream = await sq.stream("s")
        await fill(stream, 4, 1 << 20)
        await stream.finish()
        async with stream.consume(["x"], batch_size=4) as batches:
            batch = await anext(batches)
        arena = arenas((await sq.stats())["engine"]["pid"])
    assert len(batch) == 4 and arena and not arena & arenas()


def _fork_and_use(pipe, address, name, use):
    with streamq.sync.connect(address) as sq, sq.stream(name).consume(["x"], batch_size=1) as batches:
        stream, first = sq.stream(name), next(batches)
        if (child := os.fork()) == 0:
            signal.alarm(5)
            try:
                with pytest.raises(UsageError, match="fork"):
                    {"put": lambda: stream.put("k", {}), "next": lambda: next(batches), "ack": first.ack}[use]()
                batches.close()
                with streamq.sync.connect(address) as own:
                    own.stream(name).put("child", {"x": payload("child")})
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        stream.finish()
        return status, first.keys + [batch.keys[0] for batch in batches]


@pytest.mark.parametrize("use", ["put", "next", "ack"])
async def test_a_forked_child_must_connect_again_and_disturbs_nothing(stream, shared_address, spawn, use):
    keys = await fill(stream, 3)
    assert await spawn(_fork_and_use, shared_address, stream.name, use).recv() == (0, [*keys, "child"])


_FORK_AFTER_LARGE_COPIES = """
import asyncio, multiprocessing, numpy, streamq, torch

torch.set_num_threads(2)
x = torch.from_numpy(numpy.arange(1 << 21))

async def copy(sq, key):
    stream = await sq.stream("s", keep=True)
    await stream.submit(key, {"x": x})
    await stream.flush()
    assert (await stream.get([key]))["x"].values.numpy().sum() == x.numpy().sum()

async def child(address):
    async with streamq.connect(address) as sq:
        await copy(sq, "child")

async def main():
    async with streamq.start(memory="128MiB") as sq:
        await copy(sq, "parent")
        process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(child(sq.address)))
        process.start()
        process.join(30)
        process.kill()
        print(process.exitcode)

asyncio.run(main())
"""


def test_large_copies_leave_a_forked_child_able_to_make_its_own():
    assert python("-c", _FORK_AFTER_LARGE_COPIES).stdout == "0\n"


async def test_a_client_that_gives_up_before_its_welcome_is_no_fault(capfd):
    async with streamq.start(memory="1MiB") as sq:
        freeze(pid := (await sq.stats())["engine"]["pid"])
        try:
            with pytest.raises(streamq.EngineUnavailable):
                async with streamq.connect(sq.address, engine_timeout=0.1):
                    pass
        finally:
            os.kill(pid, signal.SIGCONT)
        async with streamq.connect(sq.address) as later:  # which the engine hears after the other
            await later.stats()
    assert capfd.readouterr().err == ""


async def test_a_connect_that_gets_no_answer_can_be_cancelled():
    name = f"streamq-test-{uuid.uuid4().hex}"
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(f"\0{name}")
        silent.listen()
        silent.setblocking(False)
        connecting = asyncio.ensure_future(streamq.connect(f"ipc://@{name}", engine_timeout=600).__aenter__())
        with (await asyncio.get_running_loop().sock_accept(silent))[0]:
            connecting.cancel()
            await asyncio.wait([connecting], timeout=30)
            assert connecting.cancelled()
