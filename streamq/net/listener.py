"""Claims an address."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import stat
from collections.abc import Iterator

from streamq.address import format_tcp, resolve, socket_name
from streamq.deadlines import PREDECESSOR_S, retry
from streamq.errors import EngineUnavailable


@contextlib.contextmanager
def listen(address: str, patience_s: float = PREDECESSOR_S) -> Iterator[socket.socket]:
    name = socket_name(address)
    is_file = not name.startswith("\0")

    def bind() -> None:
        if is_file:
            _remove_stale(name)
        sock.bind(name)

    with socket.socket(socket.AF_UNIX) as sock:
        os.fchmod(sock.fileno(), 0o600)
        try:
            retry(bind, patience_s, is_taken)
        except OSError as error:
            raise EngineUnavailable(f"cannot listen at {address}: {error.strerror}") from None
        sock.listen(socket.SOMAXCONN)
        sock.setblocking(False)
        try:
            yield sock
        finally:
            if is_file:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name)


def is_taken(error: Exception) -> bool:
    """For the errors of sockets and of ZeroMQ alike."""
    return getattr(error, "errno", None) == errno.EADDRINUSE


def listen_tcp(host: str, port: int) -> socket.socket:
    try:
        family, ip, _ = resolve(format_tcp(host, port))
        sock = socket.create_server((ip, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=ip == "::")
    except OSError as error:
        raise EngineUnavailable(f"cannot listen at {format_tcp(host, port)}: {error.strerror}") from None
    sock.setblocking(False)
    return sock


def _remove_stale(path: str) -> None:
    """A killed engine leaves its socket file behind, with nobody listening at it."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)
