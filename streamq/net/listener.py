"""Claims an address."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import stat
import time
from collections.abc import Iterator

from streamq.address import format_tcp, resolve, socket_name
from streamq.errors import EngineUnavailable

_PATIENCE_S = 2.0  # an engine whose owner was just killed needs a moment to go


@contextlib.contextmanager
def listen(address: str, patience_s: float = _PATIENCE_S) -> Iterator[socket.socket]:
    name = socket_name(address)
    is_file = not name.startswith("\0")
    with socket.socket(socket.AF_UNIX) as sock:
        os.fchmod(sock.fileno(), 0o600)
        deadline = time.monotonic() + patience_s
        while True:
            try:
                if is_file:
                    _remove_stale(name)
                sock.bind(name)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                    raise EngineUnavailable(f"cannot listen at {address}: {error.strerror}") from None
                time.sleep(0.02)
        sock.listen(socket.SOMAXCONN)
        sock.setblocking(False)
        try:
            yield sock
        finally:
            if is_file:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name)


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
