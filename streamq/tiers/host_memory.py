"""How much memory this host or container has, and how much of it is free."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from streamq.sizes import HUGE_PAGE_BYTES, KiB

_MEMINFO, _CGROUPS, _OWN_CGROUPS = Path("/proc/meminfo"), Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_SPARED_SHARE = 16  # Ray starts to kill workers when less than a twentieth of a node's memory is free


class _Group(NamedTuple):
    """A control group that has a limit below the host's memory."""

    limit_bytes: int
    usage: Path
    prefix: str  # of the lines of memory.stat that include the groups below

    def free_bytes(self) -> int:
        """Cached files count as free, since the kernel drops them when it needs the room."""
        stat = dict(line.split() for line in self.usage.with_name("memory.stat").read_text().splitlines())
        cached = sum(int(stat[f"{self.prefix}{age}_file"]) for age in ("active", "inactive"))
        return self.limit_bytes - int(self.usage.read_text()) + cached


class HostMemory:
    def __init__(self) -> None:
        host_bytes = meminfo("MemTotal")
        self._groups = [group for group in _groups() if group.limit_bytes < host_bytes]
        self.total_bytes = min([host_bytes, *(group.limit_bytes for group in self._groups)])
        self.spared_bytes = self.total_bytes // _SPARED_SHARE  # what the arena leaves free

    def spare_bytes(self) -> int:
        """What the arena may still take. It is negative when the arena should give some back."""
        free = [meminfo("MemAvailable")]
        for group in self._groups:
            with contextlib.suppress(OSError, ValueError, KeyError):  # a sandbox may show a limit and no more
                free.append(group.free_bytes())
        return min(free) - self.spared_bytes


def meminfo(field: str) -> int:
    """A figure of /proc/meminfo, in bytes where it is a size."""
    for line in _MEMINFO.read_text().splitlines():
        name, value, *unit = line.split()
        if name == f"{field}:":
            return int(value) * (KiB if unit else 1)
    return 0


def _groups() -> Iterator[_Group]:
    """This process's control group and its ancestors: a batch scheduler sets its limit below the root."""
    own = {""}
    with contextlib.suppress(OSError):
        rows = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
        own |= {path.lstrip("/") for _, controllers, path in rows if controllers in ("", "memory")}
    for level in {level for group in map(Path, own) for level in (group, *group.parents)}:
        for folder, limit, usage, prefix in (
            (_CGROUPS / level, "memory.max", "memory.current", ""),
            (_CGROUPS / "memory" / level, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with contextlib.suppress(OSError, ValueError):
                yield _Group(int((folder / limit).read_text()), folder / usage, prefix)


def default_budget_bytes() -> int:
    """A budget costs nothing until it is used, and shrinks to what other processes leave, so it can be this large."""
    host = HostMemory()
    return host.total_bytes - host.spared_bytes


def free_huge_bytes() -> int:
    if meminfo("Hugepagesize") != HUGE_PAGE_BYTES:
        return 0
    return (meminfo("HugePages_Free") - meminfo("HugePages_Rsvd")) * HUGE_PAGE_BYTES
