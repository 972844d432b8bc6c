"""streamq: an asyncio streaming data engine for RL post-training.

The public API is the names in `__all__`, `streamq.sync`, `streamq.paths`, `streamq.selectors`,
`streamq.integrations` and `streamq.compat.transfer_queue`. The other modules are private.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamq.errors import (
    AuthError,
    CapacityError,
    DeviceError,
    EngineUnavailable,
    LeaseExpired,
    PathError,
    ProducerFailed,
    ProtocolError,
    SampleLost,
    SampleNotFound,
    SchemaError,
    StorageError,
    StreamClosed,
    StreamqError,
    Timeout,
    UsageError,
)

if TYPE_CHECKING:
    from streamq import sync
    from streamq.client.batch.batch import Batch, Chunk, Shared
    from streamq.client.batch.dense import Packed, Padded
    from streamq.client.batch.ragged import Ragged
    from streamq.client.batch.splits import Ranges
    from streamq.client.client import Client, connect, start
    from streamq.client.consume.batches import BatchStream
    from streamq.client.read.slots import Buffers
    from streamq.client.stream import Stream
    from streamq.client.watch import Appended
    from streamq.protocol.messages import Drop, Drops, TagChanges

__version__ = "0.1.0"
__all__ = [
    "Appended",
    "AuthError",
    "Batch",
    "BatchStream",
    "Buffers",
    "CapacityError",
    "Chunk",
    "Client",
    "DeviceError",
    "Drop",
    "Drops",
    "EngineUnavailable",
    "LeaseExpired",
    "Packed",
    "Padded",
    "PathError",
    "ProducerFailed",
    "ProtocolError",
    "Ragged",
    "Ranges",
    "SampleLost",
    "SampleNotFound",
    "SchemaError",
    "Shared",
    "StorageError",
    "Stream",
    "StreamClosed",
    "StreamqError",
    "TagChanges",
    "Timeout",
    "UsageError",
    "connect",
    "start",
    "sync",
]

# The other names need torch, which the engine process must not import, so they load on first use from these modules.
_LAZY = ["batch.ragged", "batch.dense", "batch.batch", "read.slots", "watch", "consume.batches", "stream", "client"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "sync":
            return import_module("streamq.sync")
        for module in _LAZY if name in __all__ else ():
            if value := getattr(import_module(f"streamq.client.{module}"), name, None):
                return globals().setdefault(name, value)
        raise AttributeError(f"module 'streamq' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
