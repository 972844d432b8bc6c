"""Checkpoints: the engine's own, in a folder beside the caller's metadata."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from streamq.compat.transfer_queue.lifecycle import attached
from streamq.errors import StorageError

_ENGINE = "streamq"
_METADATA = "metadata.json"
_FOREIGN = "controller_state.pkl"


def save_checkpoint(
    checkpoint_dir: str | Path, *, include_storage: bool = True, metadata: dict[str, Any] | None = None
) -> None:
    """Save this job's partitions as of one moment, while producers go on. The data is always included."""
    attachment, directory = attached(), Path(checkpoint_dir)
    text = json.dumps({"storage_saved": True, "user_metadata": metadata or {}}, indent=2)
    directory.mkdir(parents=True, exist_ok=True)
    attachment.bridge.call(attachment.tables.checkpoint(directory / _ENGINE))
    with open(draft := directory / f"{_METADATA}.new", "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(directory / _METADATA)
    if (foreign := directory / _FOREIGN).exists():  # or TransferQueue would resume from the state that this replaces
        foreign.replace(directory / f"{_FOREIGN}.replaced")


def load_checkpoint(checkpoint_dir: str | Path) -> None:
    """Replace this job's partitions with what the checkpoint has, all or none."""
    attachment, directory = attached(), Path(checkpoint_dir)
    if (directory / _FOREIGN).exists():
        raise StorageError(
            f"{str(directory)!r} was saved by TransferQueue, whose files streamq does not read: resume on "
            "TransferQueue, or move that folder away to resume without the samples that were in flight"
        )
    if not (directory / _ENGINE).is_dir():
        raise FileNotFoundError(f"there is no checkpoint in {str(directory)!r}")
    attachment.bridge.call(attachment.tables.restore(directory / _ENGINE))
