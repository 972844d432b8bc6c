"""`streamq bench control`: one small message to another process and back, on a Unix socket and on ZeroMQ."""

import argparse
import asyncio
import multiprocessing
import socket
import statistics
import tempfile
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import zmq
import zmq.asyncio

from streamq.bench.workloads.timing import timed

MESSAGE = bytes(128)
TRIPS = 2000
ROUNDS = 5

Trip = Callable[[], Awaitable[bytes]]


async def unix_blocking(sock: socket.socket, address: str, serve: bool) -> Trip:
    while serve:
        sock.send(sock.recv(4096))

    async def trip() -> bytes:
        sock.send(MESSAGE)
        return sock.recv(4096)

    return trip


async def unix_asyncio(sock: socket.socket, address: str, serve: bool) -> Trip:
    """With a reader callback at each end, as streamq does it."""
    loop = asyncio.get_running_loop()
    answer = loop.create_future()
    if serve:
        loop.add_reader(sock, lambda: sock.send(sock.recv(4096)))
        await answer
    loop.add_reader(sock, lambda: answer.set_result(sock.recv(4096)))

    async def trip() -> bytes:
        nonlocal answer
        answer = loop.create_future()
        sock.send(MESSAGE)
        return await answer

    return trip


def _zmq_socket(context: Any, address: str, serve: bool) -> Any:
    sock = context.socket(zmq.ROUTER if serve else zmq.DEALER)
    (sock.bind if serve else sock.connect)(address)
    return sock


async def zmq_blocking(_: socket.socket, address: str, serve: bool) -> Trip:
    sock = _zmq_socket(zmq.Context(), address, serve)
    while serve:
        sock.send_multipart(sock.recv_multipart())

    async def trip() -> bytes:
        sock.send(MESSAGE)
        return sock.recv()

    return trip


async def zmq_asyncio(_: socket.socket, address: str, serve: bool) -> Trip:
    sock = _zmq_socket(zmq.asyncio.Context(), address, serve)
    while serve:
        await sock.send_multipart(await sock.recv_multipart())

    async def trip() -> bytes:
        await sock.send(MESSAGE)
        return await sock.recv()

    return trip


async def _median_s(opening: Awaitable[Trip]) -> float:
    trip = await opening
    results = [await timed(trip()) for _ in range(TRIPS)]
    assert all(answer == MESSAGE for answer, _ in results)
    return statistics.median(elapsed_s for _, elapsed_s in results)


def measure(transport: Callable[..., Coroutine[Any, Any, Trip]]) -> float:
    """Both ends are forked, so that this process never has ZeroMQ's threads."""
    context, (near, far) = multiprocessing.get_context("fork"), socket.socketpair()
    result = context.Value("d", float("nan"))
    with near, far, tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/socket"
        server = context.Process(target=lambda: asyncio.run(transport(far, address, True)))
        client = context.Process(
            target=lambda: setattr(result, "value", asyncio.run(_median_s(transport(near, address, False))))
        )
        server.start()
        client.start()
        client.join(60)
        for process in (client, server):
            process.kill()
            process.join()
    return result.value


def main(arguments: list[str]) -> None:
    argparse.ArgumentParser(prog="streamq bench control", description=__doc__).parse_args(arguments)
    transports = [unix_blocking, unix_asyncio, zmq_blocking, zmq_asyncio]
    rounds = [[measure(transport) for transport in transports] for _ in range(ROUNDS)]
    for transport, times in zip(transports, zip(*rounds, strict=True), strict=True):
        print(f"{transport.__name__:14} {statistics.median(times) * 1e6:4.0f} µs")
