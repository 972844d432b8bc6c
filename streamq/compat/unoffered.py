"""What TransferQueue has and the drop-in does not, with the way to do each on streamq."""

from __future__ import annotations

BACKEND_HINT = "To keep TransferQueue's own, run it with storage_backend: StreamQ, and without `streamq run`"
_NAMES = {
    "SeqlenBalancedSampler": "stream.consume(rank=, world_size=, length_field=)",
    "sampler.seqlen_balanced_sampler": "stream.consume(rank=, world_size=, length_field=)",
    "AsyncTransferQueueClient": "streamq.connect()",
    "TransferQueueController": "streamq.start()",
    "controller": "streamq.start()",
    "SimpleStorageUnit": "streamq.start()",
    "storage": "streamq.start(memory=, spill_dir=)",
    "metrics": "await sq.stats()",
    "utils": "streamq.start() and streamq.connect(), which need no helpers",
}
_MEMBERS = {
    "initialize_storage_manager": "init()",
    "storage_manager": "streamq.connect()",
    "save_controller_checkpoint": "save_checkpoint()",
    "save_storage_checkpoint": "save_checkpoint()",
    "load_controller_checkpoint": "load_checkpoint()",
    "load_storage_checkpoint": "load_checkpoint()",
}


def missing_name(name: str) -> AttributeError:
    return AttributeError(_message(name) or f"module 'transfer_queue' has no attribute {name!r}")


def missing_import(name: str) -> ImportError | None:
    """For a submodule, and for `from transfer_queue import name`, which hides an AttributeError's message."""
    return ImportError(message) if (message := _message(name)) else None


def missing_member(owner: str, name: str) -> AttributeError:
    if (equivalent := _MEMBERS.get(name.removeprefix("async_"))) is None:
        return AttributeError(f"{owner!r} object has no attribute {name!r}")
    return AttributeError(_instead(f"{owner}.{name}", equivalent))


def _message(name: str) -> str | None:
    equivalent = _NAMES.get(name) or _NAMES.get(name.partition(".")[0])
    return equivalent and _instead(f"transfer_queue.{name}", equivalent)


def _instead(what: str, equivalent: str) -> str:
    return f"streamq's drop-in for TransferQueue does not offer {what}: use {equivalent}. {BACKEND_HINT}"
