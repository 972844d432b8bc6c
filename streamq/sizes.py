"""Byte counts as people write and read them."""

from __future__ import annotations

import re

from streamq.errors import UsageError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


def parse_size(size: int | str, option: str) -> int:
    """`KiB`, `MiB`, ... are powers of 1024; `KB`, `MB`, ... are powers of 1000."""
    if type(size) is int and size >= 0:
        return size
    match = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if match is None:
        raise UsageError(f"{option}={size!r} is not a size: give a number of bytes, or a string such as '512MiB'")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(nbytes: float) -> str:
    for unit, name in ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.1f} {name}"
    return f"{nbytes:.0f} B"


def round_up(nbytes: int, step: int) -> int:
    return -(-nbytes // step) * step
