"""Bulk frames, at the holder: a reader's or a writer's requests to a real node, over a socket pair.

Grants are sealed again after they are changed. An item that is bytes is sent bare.
"""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import anyio
import msgspec

from fuzz.mutating import MALFORMED, items
from fuzz.targets.bulk_records import records_on, send_in_records
from fuzz.targets.control import commit
from fuzz.targets.engines import Client, engine_here, scratch
from streamq.engine.node.bulk_server import BulkServer, _Caller
from streamq.net import frames as f
from streamq.net.access import seal
from streamq.net.records import LENGTH
from streamq.protocol import messages as p

_SPACE = 4096  # that the writer has been granted
_decode = msgspec.msgpack.Decoder(f.Open | bytes).decode


def seeds() -> Iterator[bytes]:
    def opening(*excerpts: f.Excerpt) -> f.Open:
        return f.Open(msgspec.msgpack.encode(f.Grant([["x"], ["x", "y"]], list(excerpts))), b"")

    yield msgspec.msgpack.encode([opening(f.Excerpt(1, 0, 1, 2), f.Excerpt(2, 1, 0, 1)), f.Done(True)])
    yield msgspec.msgpack.encode([opening(f.Excerpt(1), f.Excerpt(2, 0, 0, 3)), f.Pull([(0, 8, 16)]), f.Done(True)])
    yield msgspec.msgpack.encode([opening(f.Excerpt(1, 0, 1, 2)), f.Listen(b"inbox"), f.Done(True)])
    yield msgspec.msgpack.encode([f.Push(b"writer", 0, 64), bytes(64), f.Done(True)])


def run(data: bytes) -> bool:
    with scratch() as directory:
        return anyio.run(partial(_serve, data, directory))


async def _serve(data: bytes, directory: Path) -> bool:
    ours, theirs = socket.socketpair()
    async with engine_here() as engine:
        writer = Client(engine, directory)
        writer.say(p.Attach(1, "s"))
        writer.say(p.Reserve(1, "s", _SPACE, ["pushed"], True, False))
        for keys in ("abc", "def"):
            writer.grant(request := commit(list(keys)))
            writer.say(request)
        units = list(engine.catalog.stream("s").table.units)
        assert [unit.id for unit in units] == [1, 2]
        with ours, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(bytes(directory / "unused"))
            server = BulkServer(engine.node.tiers, None, listener, p.Network("", "", "", "", 0, b"", 10.0))
            server.writers[b"writer"] = next(iter(engine.node.peers))
            script = items(data)
            frames = data if script is None else b"".join(_framed(item, server.grant_key) for item in script)
            send_in_records(ours, frames)
            ours.shutdown(socket.SHUT_WR)
            ours.setblocking(False)
            answers = asyncio.create_task(_everything(ours))
            caller = _Caller(server, theirs, "the fuzzer")
            caller._records = records_on(theirs)
            try:
                with theirs, server.threads, contextlib.suppress(ConnectionError):
                    try:
                        await caller._converse()
                    finally:
                        asyncio.get_running_loop().remove_reader(theirs)
            finally:
                answered = await answers
            caller._let_go()
            assert not engine.node.inventory.pins.counts, "a unit stays pinned"
            return b"Failure" not in answered


def _framed(item: bytes, key: bytes) -> bytes:
    with contextlib.suppress(*MALFORMED):
        request = _decode(item)
        if isinstance(request, bytes):
            return request
        return p.frame(f.Open(request.grant, request.seal or seal(key, request.grant), request.fabric))
    return LENGTH.pack(len(item)) + item


async def _everything(sock: socket.socket) -> bytes:
    received = bytearray()
    with contextlib.suppress(ConnectionError):
        while more := await asyncio.get_running_loop().sock_recv(sock, 1 << 16):
            received += more
    return bytes(received)
