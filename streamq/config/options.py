"""What an engine is started with. The flags, the variables, the file's keys and the arguments all follow from it."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

from streamq.address import is_tcp, socket_name, split_tcp, unique_address
from streamq.config.arguments import Directory
from streamq.errors import UsageError
from streamq.metrics.endpoint import parse_endpoint
from streamq.net.access import key_of
from streamq.net.fabric import Spec, parse_fabric
from streamq.sizes import GiB, MiB, format_size, parse_size
from streamq.tiers.host_memory import HostMemory, default_budget_bytes, free_huge_bytes

_MEMORY_BYTES_MIN = MiB // 4
_LOG_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


def absolute_path(path: Directory, option: str) -> bytes:
    """As bytes, since a file's name need not be text."""
    try:
        encoded = os.fsencode(path) if isinstance(path, str | os.PathLike) else b""
    except UnicodeError as error:
        raise UsageError(f"{option}={path!r} cannot be a file name in {error.args[0]}: use a UTF-8 locale") from None
    if not encoded or b"\0" in encoded:
        raise UsageError(f"{option}={path!r} is not a path")
    return os.path.abspath(os.path.expanduser(encoded))


def _budget(memory: int | str, option: str) -> int:
    nbytes, most = parse_size(memory, option), max(HostMemory().total_bytes, free_huge_bytes())
    if not _MEMORY_BYTES_MIN <= nbytes <= most:
        raise UsageError(
            f"{option}={memory!r} must be between {format_size(_MEMORY_BYTES_MIN)} and the {format_size(most)} that "
            "this host or container has"
        )
    return nbytes


def _address(address: object, option: str) -> str:
    (split_tcp if option == "join" or is_tcp(str(address)) else socket_name)(str(address))
    return str(address)


def _seconds(least: float, seconds: object, option: str) -> float:
    if seconds is True or not (isinstance(seconds, int | float) and least <= seconds < math.inf):
        raise UsageError(f"{option}={seconds!r} must be a finite number of seconds, {least} or more")
    return float(seconds)


def _name(name: object, option: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= 256 and name.isprintable()):
        raise UsageError(f"{option}={name!r} must be 1 to 256 printable characters")
    return name


def _port(port: object, option: str) -> int:
    if not (type(port) is int and 0 <= port < 65536):
        raise UsageError(f"{option}={port!r} must be a port number")
    return port


def _switch(value: object, option: str) -> bool:
    if (on := {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower())) is None:
        raise UsageError(f"{option}={value!r} must be true or false")
    return on


def _level(name: object, option: str) -> int:
    if (level := _LOG_LEVELS.get(str(name).lower())) is None:
        raise UsageError(f"{option}={name!r} must be one of {', '.join(_LOG_LEVELS)}")
    return level


def _unnamed(parse: Callable[[Any], object]) -> Callable[[Any, str], object]:
    """For a parser whose errors name their option already."""
    return lambda value, _: parse(value)


class Option(NamedTuple):
    """How users set a field of `EngineOptions`."""

    name: str
    check: Callable[[Any, str], object]  # makes the field's value from the user's, or raises an error with `name`
    form: str
    help: str
    default: Any = None  # a function is called for each engine

    @property
    def from_text(self) -> type:
        """What a flag's or a variable's text is converted to."""
        return {"SECONDS": float, "PORT": int}.get(self.form, str)


def _option(*arguments: Any) -> Any:
    default = (option := Option(*arguments)).default
    return field(metadata={"option": option}, **{"default_factory" if callable(default) else "default": default})


@dataclass(frozen=True, repr=False)  # the key stays out of logs
class EngineOptions:
    memory_bytes: int = _option(
        "memory",
        _budget,
        "SIZE",
        "The DRAM budget, such as 4GiB.  [default: what the host has free]",
        default_budget_bytes,
    )
    heap_bytes: int | None = _option(
        "heap_limit", parse_size, "SIZE", "For keys, tags and records.  [default: half of memory, and at least 1GiB]"
    )
    spill_dir: bytes | None = _option("spill_dir", absolute_path, "DIR", "Where to put what does not fit in memory.")
    spill_bytes: int | None = _option(
        "spill_limit", parse_size, "SIZE", "The most to spill.  [default: under a third of the free space]"
    )
    # The default is well beyond a slow training step, during which nothing is read.
    full_timeout_s: float = _option(
        "full_timeout", partial(_seconds, 1), "SECONDS", "Until puts fail in a full store that nobody reads.", 3600.0
    )
    data_dir: bytes | None = _option("data_dir", absolute_path, "DIR", "Where durable streams are kept.")
    address: str = _option(
        "listen", _address, "ADDRESS", "ipc://@name, ipc:///path/to/socket or tcp://host:port.", unique_address
    )
    join: str | None = _option("join", _address, "ADDRESS", "Be a store of the engine at this tcp:// address.")
    name: str | None = _option("node_name", _name, "NAME", "In stats and errors.  [default: host:port]")
    bulk_port: int = _option("bulk_port", _port, "PORT", "For payload.  [default: any free one]", 0)
    encrypt: bool = _option(
        "encrypt", _switch, "true|false", "If false, payload between hosts has only a checksum.  [default: true]", True
    )
    node_timeout_s: float = _option(
        "node_timeout", partial(_seconds, 0.1), "SECONDS", "Until a silent peer is absent.", 10.0
    )
    rejoin_timeout_s: float | None = _option(
        "rejoin_timeout",
        partial(_seconds, 0),
        "SECONDS",
        "That reads wait for an absent store.  [default: 3 node timeouts]",
    )
    # The default ends before Kubernetes, Slurm or Ray follow SIGTERM with SIGKILL, which is after 30 s.
    drain_timeout_s: float = _option(
        "drain_timeout", partial(_seconds, 0), "SECONDS", "For a store that is stopped to hand over its samples.", 25.0
    )
    fabric: Spec | None = _option(  # noqa: RUF009
        "fabric", _unnamed(parse_fabric), "KIND", "Open memory to rdma, ascend or tcp by Mooncake, with no credentials."
    )
    metrics: tuple[str, int] | None = _option(
        "metrics",
        _unnamed(parse_endpoint),
        "[HOST:]PORT",
        "Serve Prometheus metrics, on loopback unless a host is given.",
    )
    log_level: int = _option(
        "log_level", _level, "LEVEL", "debug, info, warning or error.  [default: warning]", logging.WARNING
    )
    key: bytes | None = _option(
        "token",
        _unnamed(key_of),
        "TEXT",
        "For TCP. Other users can see a command line, so prefer --token-file or STREAMQ_TOKEN.",
    )
    may_restart: bool = False  # another engine may take this one's place at its address, so clients wait for that
    local: str | None = None  # where every node listens for the clients on its host; by default the catalog chooses

    @property
    def heap_limit_bytes(self) -> int:
        return self.heap_bytes or max(GiB, self.memory_bytes // 2)

    @property
    def rejoin_wait_s(self) -> float:
        if self.rejoin_timeout_s is not None:
            return self.rejoin_timeout_s
        return 3 * self.node_timeout_s if is_tcp(self.address) else 0.0

    @classmethod
    def parse(cls, **options: Any) -> EngineOptions:
        """From options under their users' names. One that is None keeps its default."""
        given = {name: value for name, value in options.items() if value is not None}
        if given.get("listen") == "":
            del given["listen"]
        if not (networked := is_networked(given)):
            given.pop("token", None)
        checked = {name: OPTIONS[name].check(value, name) for name, value in given.items()}
        if networked and "token" not in given:
            raise UsageError("TCP needs a token: give the same token= or STREAMQ_TOKEN to the engine and its clients")
        for name in FOR_CLUSTERS:
            if not networked and checked.get(name) is not None:
                raise UsageError(f"{name}= is for a cluster: give listen='tcp://...' or join=")
        if "spill_limit" in given and "spill_dir" not in given:
            raise UsageError("spill_limit= bounds the files in spill_dir=: give that too")
        if "heap_limit" in given and "join" in given:
            raise UsageError("heap_limit= is for the catalog, which has all the keys and tags: a store has none")
        if "metrics" in given and "join" in given:
            raise UsageError("metrics= is for the catalog, which reports on every node: a store serves none")
        values: dict[str, Any] = {_FIELDS[name].name: value for name, value in checked.items()}
        return cls(**values, may_restart=networked or ("listen" in given and "data_dir" in given))


_FIELDS = {each.metadata["option"].name: each for each in fields(EngineOptions) if each.metadata}
OPTIONS: dict[str, Option] = {name: each.metadata["option"] for name, each in _FIELDS.items()}
# `configure` turns it into the token.
OPTIONS["token_file"] = Option("token_file", absolute_path, "FILE", "A file that holds the token.")
FOR_CLUSTERS = ("node_name", "bulk_port", "node_timeout", "rejoin_timeout", "drain_timeout", "fabric")


def is_networked(options: dict[str, Any]) -> bool:
    return "join" in options or is_tcp(options.get("listen", ""))


class Started(NamedTuple):
    address: str  # for anybody
    local: str  # of this very process, for clients on its host
