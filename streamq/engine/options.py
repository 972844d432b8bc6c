"""What an engine is started with."""

from __future__ import annotations

import os

import msgspec

from streamq.address import socket_name
from streamq.errors import UsageError
from streamq.sizes import MiB, format_size, parse_size
from streamq.tiers.dram import default_budget_bytes, free_huge_bytes, host_memory_bytes

_MEMORY_BYTES_MIN = MiB // 4

Directory = str | os.PathLike[str]


class EngineOptions(msgspec.Struct, frozen=True):
    address: str
    memory_bytes: int

    @classmethod
    def parse(cls, *, listen: str, memory: int | str | None = None) -> EngineOptions:
        socket_name(listen)
        return cls(listen, _budget(memory))


def _budget(memory: int | str | None) -> int:
    nbytes = default_budget_bytes() if memory is None else parse_size(memory, "memory")
    most = max(host_memory_bytes(), free_huge_bytes())
    if not _MEMORY_BYTES_MIN <= nbytes <= most:
        raise UsageError(
            f"memory={memory!r} must be between {format_size(_MEMORY_BYTES_MIN)} and the {format_size(most)} that "
            "this host or container has"
        )
    return nbytes
