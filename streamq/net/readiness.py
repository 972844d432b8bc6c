"""Waits for a socket on the event loop, with no thread and no transport."""

import asyncio
import logging
import socket
from typing import Any

_log = logging.getLogger(__name__)


async def ready(sock: socket.socket, *, sending: bool = False, timeout_s: float | None = None) -> bool:
    """Whether it became readable, or writable if `sending`, in time."""
    loop, fd = asyncio.get_running_loop(), sock.fileno()
    add, remove = (loop.add_writer, loop.remove_writer) if sending else (loop.add_reader, loop.remove_reader)
    woken: asyncio.Future[bool] = loop.create_future()

    def wake(is_ready: bool) -> None:
        if not woken.done():
            woken.set_result(is_ready)

    add(fd, wake, True)
    timer = None if timeout_s is None else loop.call_later(timeout_s, wake, False)
    try:
        return await woken
    finally:
        remove(fd)
        if timer is not None:
            timer.cancel()


async def accept(listener: socket.socket) -> tuple[socket.socket, Any]:
    """Not by `sock_accept`, which can raise in a callback if a peer arrives just as it is cancelled."""
    while True:
        await ready(listener)
        try:
            return listener.accept()
        except BlockingIOError:
            pass
        except OSError as error:
            _log.warning("cannot accept a connection: %s", error)
            await asyncio.sleep(1)
