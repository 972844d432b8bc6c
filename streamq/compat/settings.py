"""streamq's options, from a TransferQueue config's `backend.StreamQ`, which stands in for arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from streamq.config.arguments import SharedOptions
from streamq.config.options import OPTIONS
from streamq.config.sources import check_options, configure
from streamq.errors import UsageError

BACKEND = "StreamQ"
_OWN_OPTIONS = ("address", "dense_rows", "durable", "job")
PARENTS_ENGINE = "_STREAMQ_TRANSFER_QUEUE_ENGINE"  # how the children of a process find the engine that it is on
PARENTS_JOB = "_STREAMQ_TRANSFER_QUEUE_JOB"  # and the job that it is in
IN_WORKER = "_STREAMQ_IN_RAY_WORKER"  # set in a switched Ray worker, and so in its children
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class Settings(NamedTuple):
    engine: dict[str, Any]  # for `streamq.start`
    address: str | None  # of an engine that is running already
    durable: bool
    metrics_port: int | None
    job: str | None  # whose partitions to use, if that was asked for
    dense_rows: bool | None = None

    @property
    def client(self) -> dict[str, Any]:
        """For `streamq.connect`."""
        given = {name: value for name, value in self.engine.items() if name in SharedOptions.__annotations__}
        if path := configure(**given).token_file:  # workers may lack the variable or the file that names it
            given["token_file"] = path
        return given


def variables() -> dict[str, str]:
    """What a job's other processes need of this one's environment and file. It leaves out the token."""
    names = *(f"STREAMQ_{name.upper()}" for name in _OWN_OPTIONS), PARENTS_ENGINE, PARENTS_JOB
    configuration = configure()
    passed = configuration.as_variables() | {name: os.environ[name] for name in names if name in os.environ}
    if passed.get("STREAMQ_ADDRESS") and configuration.token_file:  # an engine on Ray hands its token over itself
        passed["STREAMQ_TOKEN_FILE"] = configuration.token_file
    return passed


def read_settings(conf: Mapping[str, Any] | None) -> Settings:
    """Of TransferQueue's own options, this reads those for SSD offload and metrics."""
    if conf is not None and not isinstance(conf, Mapping):
        raise UsageError(f"the config must be a mapping or a DictConfig, not a {type(conf).__qualname__}")
    own = section(conf, "backend", BACKEND)
    check_options(own, [*OPTIONS, "config", *_OWN_OPTIONS], f"backend.{BACKEND}")
    options = {name: value for name in _OWN_OPTIONS if (value := os.environ.get(f"STREAMQ_{name.upper()}"))}
    options.update({name: value for name, value in own.items() if value is not None})
    configured = configure(**{name: value for name, value in options.items() if name not in _OWN_OPTIONS}).values
    offload = section(conf, "backend", "SimpleStorage", "ssd_offload")
    if offload.get("enabled") and offload.get("path") and "spill_dir" not in configured:
        options["spill_dir"] = offload["path"]
    address, job = options.pop("address", None), _job(options.pop("job", None))
    durable, dense = _flag("durable", options.pop("durable", "data_dir" in configured)), options.pop("dense_rows", None)
    if durable and not address and "data_dir" not in configured:
        raise UsageError(f"backend.{BACKEND}.durable needs a data_dir")
    metrics = section(conf, "metrics")
    port = _port(metrics.get("port") or 0) if metrics.get("enabled") else None
    return Settings(options, address, durable, port, job, None if dense is None else _flag("dense_rows", dense))


def _flag(name: str, value: Any) -> bool:
    if (flag := _FLAGS.get(str(value).lower())) is None:
        raise UsageError(f"backend.{BACKEND}.{name} and STREAMQ_{name.upper()} take true or false")
    return flag


def _job(job: Any) -> str | None:
    if job is None:
        return None
    if type(job) not in (str, int) or not 0 < len(name := str(job)) <= 128 or "/" in name or not name.isprintable():
        raise UsageError(f"backend.{BACKEND}.job and STREAMQ_JOB take 1 to 128 characters but '/', not {job!r:.80}")
    return name


def section(conf: Any, *path: str) -> Mapping[str, Any]:
    for depth, name in enumerate(path, 1):
        conf = (conf or {}).get(name) or {}
        if not isinstance(conf, Mapping):
            raise UsageError(f"{'.'.join(path[:depth])} must be a mapping, not {conf!r:.80}")
    section: Mapping[str, Any] = conf
    return section


def _port(port: Any) -> int:
    if not (str(port).isdecimal() and int(port) < 1 << 16):
        raise UsageError(f"metrics.port must be a port number, or 0 for a free one, not {port!r:.80}")
    return int(port)
