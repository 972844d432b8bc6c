"""Engine addresses, and who may be at the other end of one."""

from __future__ import annotations

import os
import secrets
import socket
import struct

from streamq.errors import UsageError

_PATH_BYTES_MAX = 107


def default_address() -> str:
    """Where `streamq serve` listens and `connect` looks, unless told otherwise."""
    return os.environ.get("STREAMQ_ADDRESS") or f"ipc://@streamq-{os.geteuid()}"


def unique_address() -> str:
    return f"ipc://@streamq-{secrets.token_hex(8)}"


def socket_name(address: str) -> str:
    """`ipc://@name` is an abstract socket, which leaves no file behind; `ipc:///path` is a socket file."""
    scheme, _, name = str(address).partition("://")
    if scheme != "ipc" or not name:
        raise UsageError(f"the address {address!r} is not 'ipc://@name' or 'ipc:///path': engines serve one host")
    if len(os.fsencode(name)) > _PATH_BYTES_MAX:
        raise UsageError(f"the address {address!r} is over the {_PATH_BYTES_MAX} bytes that a socket name may have")
    return "\0" + name[1:] if name.startswith("@") else name


def peer_uid(sock: socket.socket) -> int:
    uid: int = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
    return uid
