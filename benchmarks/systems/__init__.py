"""The systems under test, one module each, imported only inside that system's own process.

A module has `start()`, an async context manager that starts the system and gives a client, and `DRIVERS`: for each
workload, its driver classes by row label.
"""

from typing import NamedTuple

import psutil

STREAMQ = "streamq"
TRANSFER_QUEUE = "TransferQueue, 1 storage unit"
TRANSFER_QUEUE_SHARDED = "TransferQueue, 2 storage units"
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
BASELINES = [TRANSFER_QUEUE, TRANSFER_QUEUE_SHARDED]
OTHER_PEERS = [TRANSFER_QUEUE_YUANRONG, YUANRONG, RAY]


class System(NamedTuple):
    workloads: list[str]
    environment: dict[str, str]
    needs_sandbox: bool = True


_RAY = {"RAY_USAGE_STATS_ENABLED": "0"}
# Freeing at once keeps the store's pages warm, which makes large objects about three times faster.
_RAY_STORE = _RAY | {"RAY_free_objects_period_milliseconds": "0", "RAY_preallocate_plasma_memory": "1"}
# TransferQueue logs a warning on every call if it has more threads than cores. The pool has a socket per rollout task.
_TRANSFER_QUEUE = _RAY | {
    "TQ_NUM_THREADS": str(min(8, psutil.cpu_count(logical=False) or 1)),
    "TQ_SOCKET_POOL_SIZE": "64",
}
# The client would otherwise log every call, under the user's home.
_YUANRONG = {
    "DATASYSTEM_CLIENT_LOG_DIR": "./logs",
    "DATASYSTEM_MIN_LOG_LEVEL": "2",
    "DATASYSTEM_LOG_MONITOR_ENABLE": "false",
}

_KV = ["kv_roundtrip", "kv_rollout"]

SYSTEMS = {
    "streamq": System(["roundtrip", "rollout", "bulk", "backlog"], {}, needs_sandbox=False),
    "streamq_tiers": System(["spill", "prefetch", "durable", "checkpoint"], {}, needs_sandbox=False),
    "disk": System(["spill"], {}, needs_sandbox=False),
    "streamq_device": System(["h2d", "h2d_stream", "d2h", "p2p"], {}, needs_sandbox=False),
    "torch_copies": System(["h2d", "h2d_stream", "d2h", "p2p"], {}, needs_sandbox=False),
    "streamq_grouped": System(["grouped_rollout", "grouped_backlog"], {}, needs_sandbox=False),
    "copies": System(["roundtrip", "bulk"], {}, needs_sandbox=False),
    "transferqueue": System(["roundtrip", "rollout", "bulk", "durable", *_KV, "backend"], _TRANSFER_QUEUE),
    "transferqueue_ssd": System(["spill"], _TRANSFER_QUEUE | {"TQ_NUM_THREADS": "1"}),
    "transferqueue_sharded": System(
        ["roundtrip", "bulk", "kv_roundtrip", "backend"], _TRANSFER_QUEUE | {"TQ_NUM_THREADS": "1"}
    ),
    "transferqueue_yuanrong": System(["roundtrip", "rollout", "bulk", "backend"], _TRANSFER_QUEUE | _YUANRONG),
    "transferqueue_streamq": System(["backend"], _TRANSFER_QUEUE),
    "drop_in": System(_KV, _RAY),
    "yuanrong": System(["roundtrip", "bulk"], _YUANRONG),
    "ray": System(["roundtrip", "rollout", "bulk"], _RAY_STORE),
}
