"""TransferQueue's key-value calls and tasks, on streamq's engine. docs/verl.md has the differences."""

from typing import TYPE_CHECKING, Any

from streamq.compat.transfer_queue import utils as utils
from streamq.compat.transfer_queue.batch_meta import BatchMeta
from streamq.compat.transfer_queue.checkpoints import load_checkpoint, save_checkpoint
from streamq.compat.transfer_queue.client import TransferQueueClient, get_client
from streamq.compat.transfer_queue.dataloader import StreamingDataLoader, StreamingDataset
from streamq.compat.transfer_queue.kv import (
    async_kv_batch_get,
    async_kv_batch_get_by_meta,
    async_kv_batch_put,
    async_kv_clear,
    async_kv_list,
    async_kv_put,
    kv_batch_get,
    kv_batch_get_by_meta,
    kv_batch_put,
    kv_clear,
    kv_list,
    kv_put,
)
from streamq.compat.transfer_queue.lifecycle import close, get_metrics_endpoint, init
from streamq.compat.transfer_queue.metadata import KVBatchMeta
from streamq.compat.transfer_queue.rows import StorageKeyNotFoundError
from streamq.compat.transfer_queue.sampler import BaseSampler, GRPOGroupNSampler, RankAwareSampler, SequentialSampler
from streamq.compat.transfer_queue.sharing import (
    PUBLIC_PARTITION,
    async_kv_batch_update,
    async_kv_clear_unlinked_public,
    async_kv_describe,
    async_kv_exists,
    async_kv_link,
    async_kv_update,
    kv_batch_update,
    kv_clear_unlinked_public,
    kv_describe,
    kv_exists,
    kv_link,
    kv_update,
)
from streamq.compat.unoffered import missing_name

__version__ = "0.1.11"  # of the TransferQueue whose behaviour this has
__all__ = [
    "PUBLIC_PARTITION",
    "BaseSampler",
    "BatchMeta",
    "GRPOGroupNSampler",
    "KVBatchMeta",
    "RankAwareSampler",
    "SequentialSampler",
    "StorageKeyNotFoundError",
    "StreamingDataLoader",
    "StreamingDataset",
    "TransferQueueClient",
    "async_kv_batch_get",
    "async_kv_batch_get_by_meta",
    "async_kv_batch_put",
    "async_kv_batch_update",
    "async_kv_clear",
    "async_kv_clear_unlinked_public",
    "async_kv_describe",
    "async_kv_exists",
    "async_kv_link",
    "async_kv_list",
    "async_kv_put",
    "async_kv_update",
    "close",
    "get_client",
    "get_metrics_endpoint",
    "init",
    "kv_batch_get",
    "kv_batch_get_by_meta",
    "kv_batch_put",
    "kv_batch_update",
    "kv_clear",
    "kv_clear_unlinked_public",
    "kv_describe",
    "kv_exists",
    "kv_link",
    "kv_list",
    "kv_put",
    "kv_update",
    "load_checkpoint",
    "save_checkpoint",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise missing_name(name)
