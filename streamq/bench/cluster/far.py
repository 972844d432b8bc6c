"""The far host's end: `STREAMQ_TOKEN=... streamq bench far ITS_IP`.

It runs what a holder of the token asks it to, and TransferQueue's Ray has no credentials: use a trusted network.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import Connection, Listener
from typing import Any

from streamq.bench import data
from streamq.bench.cluster import ends, hosts
from streamq.bench.heavy import Recipe
from streamq.bench.workloads import host, samples
from streamq.bench.workloads.timing import timed


class Agent:
    """One system's servers, and a producer beside them."""

    def __init__(self, ip: str, stack: contextlib.AsyncExitStack) -> None:
        self._ip, self._stack = ip, stack

    async def serve(self, system: str, options: ends.Options) -> Any:
        self._end = ends.end_of(system, options)
        return await self._end.serve(self._stack, self._ip)

    async def make_table(self, nbytes: int) -> None:
        self._table = data.roundtrip_table(nbytes)
        await self._end.begin(self._table)

    async def put(self) -> tuple[Any, float]:
        self._table.advance()
        _, put_s = await timed(self._end.put(self._table.keys, self._table.columns))
        return self._end.meta, put_s

    async def cpu_s(self) -> float:
        return await self._end.cpu_s()

    async def delete(self) -> None:
        await self._end.delete(self._table.keys)

    async def prepare(self, count: int, seed: int) -> None:
        self._producer = await self._end.queue(self._stack, 0)
        self._prepared = host.prepared(self._producer, data.trajectories(count, seed))

    async def produce(self) -> None:
        await host.produce(self._producer, self._prepared)

    async def open_buffer(self, room_bytes: int) -> None:
        self._buffer = self._end.buffer(room_bytes)
        await self._buffer.open(self._stack)

    async def put_samples(self, recipe: Recipe, weigh: bool) -> tuple[list[Any], float, float | None]:
        return await samples.put(self._buffer, recipe, recipe.samples(), weigh)


async def _obey(line: Connection, ip: str) -> None:
    async with contextlib.AsyncExitStack() as stack:
        agent = Agent(ip, stack)
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                method, arguments = line.recv()
                try:
                    answer: tuple[Any, str | None] = await getattr(agent, method)(*arguments), None
                except Exception:  # noqa: BLE001 - the near host reports it
                    answer = None, traceback.format_exc()
                line.send(answer)


def _child(line: Connection, ip: str) -> None:
    with tempfile.TemporaryDirectory(prefix="sqb", ignore_cleanup_errors=True) as scratch:
        os.chdir(scratch)
        asyncio.run(_obey(line, ip))


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="streamq bench far", description=__doc__)
    parser.add_argument("ip", help="this host's IPv4 address, as the near host reaches it")
    ip = parser.parse_args(arguments).ip
    if not os.environ.get("STREAMQ_TOKEN"):
        parser.error("set STREAMQ_TOKEN, to the same secret as on the near host")
    with Listener((ip, hosts.PORT), backlog=8, authkey=hosts.secret()) as listener:
        while True:
            strangers = contextlib.suppress(multiprocessing.AuthenticationError, EOFError, ConnectionError)
            with strangers, listener.accept() as line:
                multiprocessing.get_context("fork").Process(target=_child, args=(line, ip)).start()
