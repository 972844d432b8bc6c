"""The systems under test, one module each, imported only inside that system's own process.

A module has `start()`, an async context manager that starts the system and gives a client, and `DRIVERS`: for each
workload, its driver classes by row label.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from streamq.bench import machine
from streamq.bench.heavy import SHAPES

STREAMQ = "streamq"
UNENCRYPTED = "streamq, `encrypt=False`"
IN_PLACE = "streamq, written in place, `copy=False`"
DROP_IN = "streamq's drop-in"
TRANSFER_QUEUE = "TransferQueue, 1 storage unit"
TRANSFER_QUEUE_SHARDED = "TransferQueue, 2 storage units"
TRANSFER_QUEUE_KV = "TransferQueue, `kv_*` calls"
TRANSFER_QUEUE_YUANRONG = "TransferQueue on openYuanrong"
TRANSFER_QUEUE_SSD = "TransferQueue, SSD offload"
YUANRONG = "openYuanrong KV client"
RAY = "Ray object store"
COPIES = "two memory copies"
DISK = "plain O_DIRECT file"
PER_FIELD = "per-field copies"
PER_COLUMN = "per-column copies"
PINNED_COPY = "one pinned copy"
DEVICE_COPY = "one device copy"
RAW_SOCKET = "raw socket"
BASELINES = [TRANSFER_QUEUE, TRANSFER_QUEUE_SHARDED, TRANSFER_QUEUE_KV]
OTHER_PEERS = [TRANSFER_QUEUE_YUANRONG, YUANRONG, RAY]


class System(NamedTuple):
    workloads: list[str]
    environment: Mapping[str, str] = {}
    imports: tuple[str, ...] = ()  # of its peers

    @property
    def needs_sandbox(self) -> bool:
        return bool(self.imports)


_RAY = {"RAY_USAGE_STATS_ENABLED": "0"}
# Freeing at once keeps the store's pages warm, which makes large objects about three times faster.
_RAY_STORE = _RAY | {"RAY_free_objects_period_milliseconds": "0", "RAY_preallocate_plasma_memory": "1"}
# TransferQueue logs a warning on every call if it has more threads than cores. The pool has a socket per rollout task.
_TRANSFER_QUEUE = _RAY | {
    "TQ_NUM_THREADS": str(min(8, machine.physical_cores())),
    "TQ_SOCKET_POOL_SIZE": "64",
}
# The client would otherwise log every call, under the user's home.
_YUANRONG = {
    "DATASYSTEM_CLIENT_LOG_DIR": "./logs",
    "DATASYSTEM_MIN_LOG_LEVEL": "2",
    "DATASYSTEM_LOG_MONITOR_ENABLE": "false",
}

_ONE_THREAD = _TRANSFER_QUEUE | {"TQ_NUM_THREADS": "1"}
_TQ = ("transfer_queue", "ray")
_KV = ["kv_roundtrip", "kv_rollout"]

SYSTEMS = {
    "streamq": System(["roundtrip", "rollout", "bulk", "backlog", *SHAPES]),
    "streamq_tiers": System(["spill", "prefetch", "durable", "checkpoint"]),
    "disk": System(["spill"]),
    "streamq_device": System(["h2d", "h2d_stream", "d2h", "p2p"]),
    "torch_copies": System(["h2d", "h2d_stream", "d2h", "p2p"]),
    "streamq_grouped": System(["grouped_rollout", "grouped_backlog"]),
    "copies": System(["roundtrip", "bulk", *SHAPES]),
    "transferqueue": System(
        ["roundtrip", "rollout", "bulk", "durable", *_KV, "backend", *SHAPES], _TRANSFER_QUEUE, _TQ
    ),
    "transferqueue_ssd": System(["spill"], _ONE_THREAD, _TQ),
    "transferqueue_sharded": System(["roundtrip", "bulk", "kv_roundtrip", "backend", *SHAPES], _ONE_THREAD, _TQ),
    "transferqueue_yuanrong": System(
        ["roundtrip", "rollout", "bulk", "backend", *SHAPES], _TRANSFER_QUEUE | _YUANRONG, (*_TQ, "yr")
    ),
    "transferqueue_streamq": System(["backend"], _TRANSFER_QUEUE, _TQ),
    "drop_in": System([*_KV, *SHAPES], _RAY, ("ray", "tensordict")),
    "yuanrong": System(["roundtrip", "bulk"], _YUANRONG, ("yr",)),
    "ray": System(["roundtrip", "rollout", "bulk", *SHAPES], _RAY_STORE, ("ray",)),
}


def module_of(name: str) -> str:
    """The variants of streamq and of TransferQueue have a folder each: `streamq_tiers` is in streamq/tiers.py."""
    return f"{__name__}." + re.sub(r"^(streamq|transferqueue)_", r"\1.", name)
