"""A store's control connection. It speaks as a tunnel does, but on the loop, which saves two wake-ups a round trip."""

from __future__ import annotations

import asyncio
import contextlib

import zmq
from zmq.utils.monitor import recv_monitor_message

from streamq.net.tunnel import CHUNK_BYTES, LINGER_MS, Dealer, has_mail


class Tunnel:
    def __init__(self, dealer: Dealer) -> None:
        self._socket, self._events, self._resources = dealer
        self._loop = asyncio.get_running_loop()
        self._connected = True
        self._news = asyncio.Event()
        self._loop.add_reader(self._socket.fd, self._look)  # type: ignore[arg-type]
        self._loop.add_reader(self._events.fd, self._watch)  # type: ignore[arg-type]
        self._watch()

    def send(self, data: bytes | bytearray) -> None:
        """Never blocks. A lost catalog shows in `receive`."""
        with contextlib.suppress(zmq.ZMQError):
            for start in range(0, len(data) if self._connected else 0, CHUNK_BYTES):
                self._socket.send(data[start : start + CHUNK_BYTES], zmq.NOBLOCK)
        self._look()

    async def receive(self) -> bytes:
        """Empty once the catalog has hung up, gone, or been silent for too long, and all that it sent has been read."""
        while True:
            self._news.clear()
            while has_mail(self._socket):
                if data := self._socket.recv(zmq.NOBLOCK):
                    return data
                self._connected = self._connected and not self._socket.rcvmore
            if not self._connected:
                return b""
            await self._news.wait()

    def close(self) -> None:
        with self._resources, contextlib.suppress(zmq.ZMQError):
            self._loop.remove_reader(self._socket.fd)  # type: ignore[arg-type]
            self._loop.remove_reader(self._events.fd)  # type: ignore[arg-type]
            if self._connected:
                self._socket.send(b"", zmq.NOBLOCK)
                self._socket.linger = LINGER_MS

    def _look(self) -> None:
        """The descriptor signals edges, and any use of the socket may swallow one."""
        if has_mail(self._socket):
            self._news.set()

    def _watch(self) -> None:
        while self._events.poll(0):
            if recv_monitor_message(self._events)["event"] == zmq.EVENT_DISCONNECTED:
                self._connected = False
                self._news.set()
