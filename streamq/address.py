"""Engine addresses, and who may be at the other end of one."""

from __future__ import annotations

import ipaddress
import os
import secrets
import socket
import struct

from streamq.errors import EngineUnavailable, UsageError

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
        raise UsageError(f"the address {address!r} is not 'ipc://@name', 'ipc:///path' or 'tcp://host:port'")
    if len(os.fsencode(name)) > _PATH_BYTES_MAX:
        raise UsageError(f"the address {address!r} is over the {_PATH_BYTES_MAX} bytes that a socket name may have")
    return "\0" + name[1:] if name.startswith("@") else name


def is_tcp(address: str) -> bool:
    return str(address).startswith("tcp://")


def split_tcp(address: str) -> tuple[str, int]:
    """The host, with "*" as "0.0.0.0" and no brackets, and the port."""
    host, _, port = str(address).removeprefix("tcp://").rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    plain = port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 65536
    if not (is_tcp(address) and host.strip("[]") and plain and (bracketed or ":" not in host) and host.isprintable()):
        raise UsageError(f"the address {address!r} is not 'tcp://host:port', or 'tcp://[::1]:port' for IPv6")
    return "0.0.0.0" if host == "*" else host[1:-1] if bracketed else host, int(port)


def format_tcp(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def resolve(address: str) -> tuple[socket.AddressFamily, str, int]:
    """Blocking. A name that has both kinds of address gives its IPv4 one, at both ends alike."""
    host, port = split_tcp(address)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise UsageError(f"the address {address!r} has no valid host name: {error}") from None
    family, _, _, _, (ip, *_) = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(ip), port


def route_to(address: str) -> str:
    """This host's own address on the route to another. Nothing is sent."""
    try:
        family, host, port = resolve(address)
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, port))
            return str(probe.getsockname()[0])
    except OSError as error:
        raise EngineUnavailable(f"this host has no route to {address}: {error}") from None


def peer_uid(sock: socket.socket) -> int:
    uid: int = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
    return uid
