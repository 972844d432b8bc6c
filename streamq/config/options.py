"""What an engine is started with."""

from __future__ import annotations

import logging
import math
import os
from typing import NamedTuple

import msgspec

from streamq.address import is_tcp, socket_name, split_tcp, unique_address
from streamq.errors import UsageError
from streamq.metrics.endpoint import parse_endpoint
from streamq.net.access import key_of
from streamq.net.fabric import Spec, parse_fabric
from streamq.sizes import MiB, format_size, parse_size
from streamq.tiers.host_memory import HostMemory, default_budget_bytes, free_huge_bytes

_MEMORY_BYTES_MIN = MiB // 4
_FULL_TIMEOUT_S = 3600.0  # well beyond a slow training step, during which nothing is read
_LOG_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}

Directory = str | os.PathLike[str]


class Started(NamedTuple):
    address: str  # for anybody
    local: str  # of this very process, for clients on its host


class EngineOptions(msgspec.Struct, frozen=True):
    address: str
    memory_bytes: int
    spill_dir: bytes | None = None
    spill_bytes: int | None = None
    data_dir: bytes | None = None
    may_restart: bool = False
    join: str | None = None  # the catalog, if this is only a store
    key: bytes | None = None
    name: str | None = None
    bulk_port: int = 0
    node_timeout_s: float = 10.0
    local: str | None = None  # where every node listens for the clients on its host, if not at a name of the catalog's
    fabric: Spec | None = None
    metrics: tuple[str, int] | None = None
    log_level: int = logging.WARNING
    full_timeout_s: float = _FULL_TIMEOUT_S

    def __repr__(self) -> str:
        return f"EngineOptions({self.address!r})"  # the key stays out of logs

    @classmethod
    def parse(
        cls,
        *,
        listen: str | None = None,
        memory: int | str | None = None,
        spill_dir: Directory | None = None,
        spill_limit: int | str | None = None,
        full_timeout: float | None = None,
        data_dir: Directory | None = None,
        join: str | None = None,
        token: str | None = None,
        node_name: str | None = None,
        bulk_port: int | None = None,
        node_timeout: float | None = None,
        fabric: str | None = None,
        metrics: int | str | None = None,
        log_level: str = "warning",
    ) -> EngineOptions:
        """With no address to `listen` at, the engine gets one that no other will ever have."""
        address = unique_address() if listen in (None, "") else str(listen)
        (split_tcp if is_tcp(address) else socket_name)(address)
        if join is not None:
            split_tcp(join)
        networked = is_tcp(address) or join is not None
        if networked and (key := key_of(token)) is None:
            raise UsageError("TCP needs a token: give the same token= or STREAMQ_TOKEN to the engine and its clients")
        _check_node(networked, node_name, bulk_port, node_timeout)
        if (spec := parse_fabric(fabric)) is not None and fabric is not None and not networked:
            raise UsageError("fabric= is for a cluster: give listen='tcp://...' or join=")
        if spill_limit is not None and spill_dir is None:
            raise UsageError("spill_limit= bounds the files in spill_dir=: give that too")
        if metrics is not None and join is not None:
            raise UsageError("metrics= is for the catalog, which reports on every node: a store serves none")
        if (level := _LOG_LEVELS.get(str(log_level).lower())) is None:
            raise UsageError(f"log_level={log_level!r} must be one of {', '.join(_LOG_LEVELS)}")
        return cls(
            address,
            _budget(memory),
            None if spill_dir is None else absolute_path(spill_dir, "spill_dir"),
            None if spill_limit is None else parse_size(spill_limit, "spill_limit"),
            None if data_dir is None else absolute_path(data_dir, "data_dir"),
            networked or (bool(listen) and data_dir is not None),
            join,
            key if networked else None,
            node_name,
            bulk_port or 0,
            10.0 if node_timeout is None else float(node_timeout),
            fabric=spec if networked else None,
            metrics=None if metrics is None else parse_endpoint(metrics),
            log_level=level,
            full_timeout_s=_full_timeout(full_timeout),
        )


def _check_node(networked: bool, name: object, bulk_port: object, timeout: object) -> None:
    if not networked and (name, bulk_port, timeout) != (None, None, None):
        raise UsageError("node_name=, bulk_port= and node_timeout= are for a cluster: give listen='tcp://...' or join=")
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= 256 and name.isprintable()):
        raise UsageError(f"node_name={name!r} must be 1 to 256 printable characters")
    if bulk_port is not None and not (type(bulk_port) is int and 0 <= bulk_port < 65536):
        raise UsageError(f"bulk_port={bulk_port!r} must be a port number")
    if timeout is True or not (timeout is None or (isinstance(timeout, int | float) and 0.1 <= timeout < math.inf)):
        raise UsageError(f"node_timeout={timeout!r} must be a finite number of seconds, 0.1 or more")


def _full_timeout(seconds: object) -> float:
    if seconds is None:
        return _FULL_TIMEOUT_S
    if seconds is True or not (isinstance(seconds, int | float) and 1 <= seconds < math.inf):
        raise UsageError(f"full_timeout={seconds!r} must be a finite number of seconds, 1 or more")
    return float(seconds)


def absolute_path(path: Directory, option: str) -> bytes:
    """As bytes, since a file's name need not be text."""
    try:
        encoded = os.fsencode(path) if isinstance(path, str | os.PathLike) else b""
    except UnicodeError as error:
        raise UsageError(f"{option}={path!r} cannot be a file name in {error.args[0]}: use a UTF-8 locale") from None
    if not encoded or b"\0" in encoded:
        raise UsageError(f"{option}={path!r} is not a path")
    return os.path.abspath(os.path.expanduser(encoded))


def _budget(memory: int | str | None) -> int:
    nbytes = default_budget_bytes() if memory is None else parse_size(memory, "memory")
    most = max(HostMemory().total_bytes, free_huge_bytes())
    if not _MEMORY_BYTES_MIN <= nbytes <= most:
        raise UsageError(
            f"memory={memory!r} must be between {format_size(_MEMORY_BYTES_MIN)} and the {format_size(most)} that "
            "this host or container has"
        )
    return nbytes
