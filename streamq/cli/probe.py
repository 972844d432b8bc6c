"""Finds an engine and its streams. Its endpoint maps no memory and loads no torch, so a command starts at once."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from typing import Any

from streamq.address import default_address, is_tcp
from streamq.client.connection.link import Endpoint
from streamq.config.sources import configure
from streamq.errors import EngineUnavailable, UsageError, name_some
from streamq.net.access import key_of
from streamq.protocol.jobs import job_of, prefix_of

_LISTENS = "00010000"  # a socket's flags in /proc/net/unix
_ENGINE = re.compile(r"ipc://@streamq-(ray-)?[0-9a-f]{16}")  # as `start` and Ray's `start` name theirs


def locate(address: str | None, timeout_s: float, **options: Any) -> Endpoint:
    """With no address, it looks where a client would, or else where `serve` would be with the same options."""
    values = configure(**options).values
    address = address or os.environ.get("STREAMQ_ADDRESS") or values.get("join") or values.get("listen")
    address = address or _on_this_host()
    return Endpoint(address, timeout_s, key_of(values.get("token")) if is_tcp(address) else None, maps_arena=False)


def _on_this_host() -> str:
    """Where `serve` listens; or, if nothing does, the one Ray job that has a store here."""
    try:
        with open("/proc/net/unix", errors="replace") as file:
            listening = {f"ipc://{words[-1]}" for words in map(str.split, file) if words[3:4] == [_LISTENS]}
    except OSError:
        listening = set()
    found = sorted(filter(_ENGINE.fullmatch, listening))
    if (default := default_address()) in listening or not found:
        return default
    if len(jobs := [address for address in found if "-ray-" in address]) == 1:
        return jobs[0]
    raise EngineUnavailable(
        f"no engine answers at {default}, but this host has {name_some(jobs or found, 10)}: give the address of the "
        "one that you mean, or set STREAMQ_ADDRESS"
    )


def named(name: str, streams: Collection[str], *, required: bool) -> str | None:
    """A drop-in's partition goes by its own id too, unless several jobs have one of that id."""
    found = [name] if name in streams else [each for each in streams if each == prefix_of(job_of(each)) + name]
    if len(found) > 1:
        raise UsageError(f"several jobs have a partition {name!r}: give one of {name_some(found, 10)}")
    if required and not found:
        raise UsageError(f"there is no stream {name!r}: there are {name_some(sorted(streams), 10) or 'none'}")
    return found[0] if found else None


def narrowed(stats: dict[str, Any], stream: str | None, *, required: bool) -> dict[str, Any]:
    """Without what concerns other streams."""
    if stream is None:
        return stats
    name = named(stream, stats["streams"], required=required)
    for part in stats, stats["activity"]:
        part["streams"] = {each: counts for each, counts in part["streams"].items() if each == name}
    stats["bottlenecks"] = [found for found in stats["bottlenecks"] if found.get("stream") in (name, None)]
    return stats
