"""Nodes and clients on hosts made of network namespaces.

Nodes are `streamq serve` processes. Clients live in this process, since one that imports torch takes seconds to start:
each host has a thread with an event loop, and every socket and thread of its clients is made from there.
"""

import asyncio
import contextlib
import inspect
import os
import subprocess
import sys
import threading
import uuid
from concurrent.futures import Future

import streamq
from streamq.address import format_tcp
from tests import support
from tests.support.hosts import network
from tests.support.processes import PYTHONPATH

TOKEN = "correct horse battery staple"
PORT, BULK_PORT = 7700, 7701
KiB, MiB = 1 << 10, 1 << 20
BRIEF_S = 4  # the node_timeout of tests that wait for it. In the others it is too long to matter.


class Resident:
    """A client, a stream or an iterator of another host. Calls on it run in that host's event loop."""

    def __init__(self, target, loop):
        self.target = target
        self._loop = loop

    def __getattr__(self, name):
        value = getattr(self.target, name)
        if not callable(value):
            return value

        async def call(*args, **options):
            result = value(*args, **options)
            result = await result if inspect.isawaitable(result) else result
            belongs = isinstance(result, streamq.Client | streamq.Stream | streamq.BatchStream)
            unopened = hasattr(result, "__aenter__") or inspect.isasyncgen(result)
            return Resident(result, self._loop) if belongs or unopened else result

        def submit(*args, **options):
            return asyncio.run_coroutine_threadsafe(call(*args, **options), self._loop)

        if inspect.iscoroutinefunction(value) or name == "__anext__":
            return lambda *args, **options: asyncio.wrap_future(submit(*args, **options))
        return lambda *args, **options: submit(*args, **options).result()

    def __aenter__(self):
        return self.__getattr__("__aenter__")()

    def __aexit__(self, *error):
        return self.__getattr__("__aexit__")(*error)

    def __aiter__(self):
        return self

    def __anext__(self):
        return self.__getattr__("__anext__")()


@contextlib.contextmanager
def _loop_on(host):
    started = Future()

    async def idle():
        started.set_result((asyncio.get_running_loop(), stop := asyncio.Event()))
        await stop.wait()

    with host.entered():
        (thread := threading.Thread(target=lambda: asyncio.run(idle()), name=host.name, daemon=True)).start()
    loop, stop = started.result()
    yield loop
    loop.call_soon_threadsafe(stop.set)
    thread.join()


class Node:
    def __init__(self, host, log, options, environment):
        self.env = {**os.environ, "PYTHONPATH": PYTHONPATH, "STREAMQ_TOKEN": TOKEN, **dict(environment)}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling would be most of a node's cost
        self.host, self.name, self.log, self.options = host, options["node_name"], log, options
        self.launch()

    def launch(self):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in self.options.items() if value is not None]
        with self.log.open("a") as log:
            command = self.host.command(sys.executable, "-m", "streamq", "serve", *flags)
            self.process = subprocess.Popen(command, env=self.env, stdout=subprocess.PIPE, stderr=log, text=True)
        self.killed = False

    async def ready(self):
        assert "streamq" in await asyncio.to_thread(self.process.stdout.readline), self.log.read_text()
        return self

    def kill(self):
        with self.process:
            self.process.kill()
        self.killed = True

    async def ended(self):
        """Its exit status."""
        status = await asyncio.to_thread(self.process.wait, 120)
        self.kill()
        return status

    async def restart(self, **options):
        self.kill()
        self.options |= options
        self.launch()
        await self.ready()


class Cluster:
    """The catalog's host is `hosts[0]`. A node has the name of its host."""

    def __init__(self, hosts, loops, directory):
        self.hosts, self.directory = hosts, directory
        self.address = format_tcp(hosts[0].ip, PORT)
        self.nodes = []
        self._loops = dict(zip(hosts, loops, strict=True))
        self._clients = contextlib.AsyncExitStack()
        self._observer = None

    async def start(self, stores=2, catalog=(), **options):
        """A catalog, and stores on the next hosts. `options` are for all; a directory is made for each node."""
        own = {"listen": self.address, "bulk_port": BULK_PORT, **options, **dict(catalog)}
        nodes = [self.launch(self.hosts[0], **own)]
        nodes += [self.launch(host, join=self.address, **options) for host in self.hosts[1 : 1 + stores]]
        return [await node.ready() for node in nodes]

    def launch(self, host, environment=(), **options):
        options = {"memory": "64MiB", "node_timeout": 30, "node_name": host.name, **options}
        for name in ("spill_dir", "data_dir"):
            if options.get(name) is True:
                options[name] = self.directory / f"{options['node_name']}-{name}"
        self.nodes.append(Node(host, self.directory / f"{len(self.nodes)}.log", options, environment))
        return self.nodes[-1]

    def on(self, host, target):
        return Resident(target, self._loops[host])

    async def run(self, host, coroutine):
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loops[host]))

    async def connect(self, host, address=None, **options):
        opening = streamq.connect(address or self.address, **{"token": TOKEN, **options})
        return await self._clients.enter_async_context(self.on(host, opening))

    async def embed(self, host, **options):
        """A client of a node that `streamq.start` runs."""
        opening = streamq.start(**{"token": TOKEN, "memory": "32MiB", "node_timeout": 30, **options})
        return await self._clients.enter_async_context(self.on(host, opening))

    async def streams(self, *hosts, connect=(), name=None, **options):
        """One stream, from a new client on each of these hosts."""
        name = name or f"s-{uuid.uuid4().hex[:8]}"
        return [await (await self.connect(host, **dict(connect))).stream(name, **options) for host in hosts]

    async def stats(self):
        self._observer = self._observer or await self.connect(self.hosts[0])
        support.check_accounts(stats := await self._observer.stats())
        return stats

    async def counter(self, *path):
        """From `stats()["cluster"]`, or None if it is not there."""
        value = (await self.stats())["cluster"]
        for step in path:
            value = None if value is None else value.get(step)
        return value

    async def task(self, stream, counter):
        return (await self.stats())["streams"][stream.name]["tasks"]["default"][counter]

    async def until(self, *path, equals):
        await support.until_equal(lambda: self.counter(*path), equals)

    async def until_empty(self):
        """No node holds or pins anything."""

        async def used():
            nodes = await self.counter("nodes")
            return {name: node["memory"]["used_bytes"] for name, node in nodes.items() if node["memory"]["used_bytes"]}

        await support.until_equal(used, {})

    async def disconnect(self):
        self._observer = None
        await self._clients.aclose()

    def check(self):
        for node in self.nodes:
            log = node.log.read_text()
            assert "Traceback" not in log and TOKEN not in log, log
            assert node.killed or node.process.poll() is None, log


@contextlib.contextmanager
def cluster_of(count, directory):
    with network(count) as hosts, contextlib.ExitStack() as loops:
        cluster = Cluster(hosts, [loops.enter_context(_loop_on(host)) for host in hosts], directory)
        try:
            yield cluster
            cluster.check()
        finally:
            for node in cluster.nodes:
                node.kill()
                print(f"--- {node.name}\n{node.log.read_text()}")


async def consume_all(stream, **options):
    """Like `support.drain`, but it goes on past losses. Returns the keys that came, and those that were lost."""
    keys, lost = [], []
    async with stream.consume(["x"], **{"batch_size": 4, "timeout": 30, **options}) as batches:
        while True:
            try:
                keys += checked(await anext(batches))
            except streamq.SampleLost as error:
                lost += error.keys
            except StopAsyncIteration:
                return keys, lost


def checked(batch):
    """Its keys, if each row of field "x" is its key's `payload`."""
    for key, row in zip(batch.keys, batch["x"], strict=True):
        assert len(row) and row.cpu().equal(support.payload(key, row.nbytes)), key
    return batch.keys
