"""Byte counts as people write and read them."""

from __future__ import annotations

import difflib
import re

from streamq.errors import UsageError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
HUGE_PAGE_BYTES = 2 * MiB

_SIZE = re.compile(r"\s*(\d{1,30}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)
_MISSPELT = re.compile(r"\s*(\d{1,30}(?:\.\d+)?)\s*([a-z]{1,16})\s*", re.IGNORECASE)
_UNITS = {  # by how each may be spelt
    spelling: unit
    for stem in ("Kilo", "Kibi", "Mega", "Mebi", "Giga", "Gibi", "Tera", "Tebi")
    for unit in [stem[0] + "i" * stem.endswith("bi") + "B"]
    for spelling in (unit.lower(), f"{stem.lower()}bytes")
} | {"bytes": "B"}


def parse_size(size: int | str, option: str) -> int:
    """`KiB`, `MiB`, ... are powers of 1024; `KB`, `MB`, ... are powers of 1000."""
    if type(size) is int and size >= 0:
        return size
    match = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if match is None:
        raise UsageError(f"{option}={size!r:.80} is not a size: {_advice(size)}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def _advice(size: object) -> str:
    if (match := _MISSPELT.fullmatch(str(size))) and (
        near := difflib.get_close_matches(match[2].lower(), _UNITS, 1, 0.5)
    ):
        return f"did you mean '{match[1]}{_UNITS[near[0]]}'?"
    return "give a number of bytes, or a string such as '512MiB'"


def format_size(nbytes: float) -> str:
    for unit, name in ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")):
        if nbytes >= unit:
            return f"{nbytes / unit:.1f} {name}"
    return f"{nbytes:.0f} B"


def round_up(nbytes: int, step: int) -> int:
    return -(-nbytes // step) * step
