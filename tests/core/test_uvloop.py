"""Ray's workers run on uvloop if it is installed, and it treats sockets otherwise than asyncio does."""

import asyncio
import contextlib
import os
import select
import signal

import torch
import uvloop

import streamq
from streamq.protocol.messages import Ping
from tests.support import freeze, python, serve, until_equal

FORKS_AND_DIES = """
import os, signal, sys, streamq, uvloop

async def main():
    stream = await (await streamq.connect(sys.argv[1])).stream("s")
    pinned = await stream.get(["a"], copy=False)
    if child := os.fork():
        print(child, flush=True)
        os._exit(0)
    os.closerange(0, 3)
    signal.pause()

uvloop.run(main())
"""


async def test_a_forked_child_does_not_keep_its_dead_parents_pins(start):
    async def used():
        return (await client.stats())["memory"]["used_bytes"] >> 20

    stream = await (client := await start(memory="64MiB")).stream("s")
    await stream.put("a", {"x": torch.rand(1 << 21)})
    child = int(python("-c", FORKS_AND_DIES, client.address).stdout)
    try:
        assert await used() >= 8
        await stream.delete(["a"])
        await until_equal(used, 0)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_client_finds_an_engine_that_died_with_a_request_unread_and_restarted(tmp_path):
    async def main(engines):
        first = engines.enter_context(serve(*flags))
        async with streamq.connect(first.address) as client:
            link, answered = client._channel.link, asyncio.ensure_future(client.streams())
            await asyncio.sleep(0)
            assert select.select([link.socket], [], [], 60)[0]
            freeze(first.pid)
            link.send(Ping(0))
            first.kill()
            first.wait()
            engines.enter_context(serve(*flags, address=first.address))
            assert await answered == await client.streams() == []

    flags = "--memory", "16MiB", "--data-dir", tmp_path
    with contextlib.ExitStack() as engines:
        uvloop.run(main(engines))
