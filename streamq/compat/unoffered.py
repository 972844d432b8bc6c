"""What TransferQueue has and the drop-in does not, with the way to do each on streamq."""

from __future__ import annotations

_BACKEND = "To keep TransferQueue's own, run it with storage_backend: StreamQ, and without `streamq run`"
_STATS = "(await sq.stats())['streams'][name]['tasks']"
_NAMES = {
    "StreamingDataset": "streamq.integrations.torch.StreamDataset",
    "StreamingDataLoader": "streamq.integrations.torch.StreamLoader",
    "dataloader": "streamq.integrations.torch",
    "BaseSampler": "a selector: see streamq.selectors",
    "sampler": "the options of stream.consume(), and streamq.selectors",
    "SequentialSampler": "stream.consume(), whose default order this is",
    "GRPOGroupNSampler": "stream.consume(group_by=, group_size=)",
    "RankAwareSampler": "stream.consume(rank=, world_size=)",
    "SeqlenBalancedSampler": "stream.consume(rank=, world_size=, length_field=)",
    "AsyncTransferQueueClient": "streamq.connect()",
    "TransferQueueController": "streamq.start()",
    "controller": "streamq.start()",
    "SimpleStorageUnit": "streamq.start()",
    "storage": "streamq.start(memory=, spill_dir=)",
    "metrics": "await sq.stats()",
    "utils": "streamq.start() and streamq.connect(), which need no helpers",
}
_MEMBERS = {
    "get_meta": "stream.consume(fields, task=, batch_size=)",
    "get_consumption_status": _STATS,
    "get_production_status": _STATS,
    "check_consumption_status": _STATS,
    "check_production_status": _STATS,
    "reset_consumption": "stream.consume() under a new task, on a stream with keep=True",
    "initialize_storage_manager": "init()",
    "storage_manager": "streamq.connect()",
    "save_controller_checkpoint": "save_checkpoint()",
    "save_storage_checkpoint": "save_checkpoint()",
    "load_controller_checkpoint": "load_checkpoint()",
    "load_storage_checkpoint": "load_checkpoint()",
    "field_schema": "the dtype and shapes of a batch's streamq.Ragged columns",
    "get_dtypes": "the dtype of a batch's streamq.Ragged columns",
    "get_shapes": "the shapes of a batch's streamq.Ragged columns",
    "production_status": "field_names and is_ready",
    "samples": "select_samples(), or indexing",
    "add_fields": "the BatchMeta that put() returns",
    "union": "kv_retrieve_meta(), which gives all the fields that the keys have",
}


def missing_name(name: str) -> Exception:
    """An ImportError for TransferQueue's own names, since `from ... import` would hide an AttributeError's message."""
    if (equivalent := _NAMES.get(name.partition(".")[0])) is None:
        return AttributeError(f"module 'transfer_queue' has no attribute {name!r}")
    return ImportError(_message(f"transfer_queue.{name}", equivalent))


def missing_member(owner: str, name: str) -> AttributeError:
    if (equivalent := _MEMBERS.get(name.removeprefix("async_"))) is None:
        return AttributeError(f"{owner!r} object has no attribute {name!r}")
    return AttributeError(_message(f"{owner}.{name}", equivalent))


def _message(what: str, equivalent: str) -> str:
    return f"streamq's drop-in for TransferQueue does not offer {what}: use {equivalent}. {_BACKEND}"
