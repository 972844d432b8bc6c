"""What an engine is started with."""

from __future__ import annotations

import os

import msgspec

from streamq.address import socket_name, unique_address
from streamq.errors import UsageError
from streamq.sizes import MiB, format_size, parse_size
from streamq.tiers.dram import default_budget_bytes, free_huge_bytes, host_memory_bytes

_MEMORY_BYTES_MIN = MiB // 4

Directory = str | os.PathLike[str]


class EngineOptions(msgspec.Struct, frozen=True):
    address: str
    memory_bytes: int
    spill_dir: bytes | None = None
    spill_bytes: int | None = None
    data_dir: bytes | None = None
    may_restart: bool = False

    @classmethod
    def parse(
        cls,
        *,
        listen: str | None,
        memory: int | str | None = None,
        spill_dir: Directory | None = None,
        spill_limit: int | str | None = None,
        data_dir: Directory | None = None,
    ) -> EngineOptions:
        """With no address to `listen` at, the engine gets one that no other will ever have."""
        address = listen or unique_address()
        socket_name(address)
        if spill_limit is not None and spill_dir is None:
            raise UsageError("spill_limit= bounds the files in spill_dir=: give that too")
        return cls(
            address,
            _budget(memory),
            None if spill_dir is None else absolute_path(spill_dir, "spill_dir"),
            None if spill_limit is None else parse_size(spill_limit, "spill_limit"),
            None if data_dir is None else absolute_path(data_dir, "data_dir"),
            may_restart=bool(listen) and data_dir is not None,
        )


def absolute_path(path: Directory, option: str) -> bytes:
    """As bytes, since a file's name need not be text."""
    encoded = os.fsencode(path) if isinstance(path, str | os.PathLike) else b""
    if not encoded or b"\0" in encoded:
        raise UsageError(f"{option}={path!r} is not a path")
    return os.path.abspath(os.path.expanduser(encoded))


def _budget(memory: int | str | None) -> int:
    nbytes = default_budget_bytes() if memory is None else parse_size(memory, "memory")
    most = max(host_memory_bytes(), free_huge_bytes())
    if not _MEMORY_BYTES_MIN <= nbytes <= most:
        raise UsageError(
            f"memory={memory!r} must be between {format_size(_MEMORY_BYTES_MIN)} and the {format_size(most)} that "
            "this host or container has"
        )
    return nbytes
