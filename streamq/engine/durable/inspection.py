"""Describes a checkpoint or a data directory, and checks every byte of it."""

from __future__ import annotations

import os
from collections.abc import Container
from typing import Any

from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.catalog.stream import Stream
from streamq.engine.durable.journal_file import StoredJournal
from streamq.engine.node.tiers.copies import NOWHERE, Copy
from streamq.engine.node.tiers.transfers import groups, in_disk_order, places_of
from streamq.errors import StorageError
from streamq.tiers import diskio
from streamq.tiers.ssd import segment_path


def inspect_directory(directory: str) -> dict[str, Any]:
    """Blocking, and changes nothing. Raises `StorageError` if the journal is damaged, or a file is out of reach."""
    lock = None
    try:
        lock = diskio.lock_directory(directory, 0, shared=True)  # first, or a new checkpoint could pass for damage
        journal = StoredJournal(directory)
        replay = Replay(journal.records(), directory, 0.0)
        streams = {name: _describe(directory, stream) for name, stream in replay.streams.items()}
    except OSError as error:
        raise StorageError(f"cannot inspect {directory!r}: {error}") from None
    finally:
        if lock is not None:
            os.close(lock)
    intact = journal.ending != "doubtful" and not any(stream["damaged_keys"] for stream in streams.values())
    return {
        "format_version": journal.version,
        "journal": journal.ending,
        "in_use": lock is None,
        "intact": intact,
        "streams": streams,
    }


def _describe(directory: str, stream: Stream) -> dict[str, Any]:
    table = stream.table
    copies = (Copy(unit.id, unit.rows, unit.nbytes, NOWHERE, disk=unit.place) for unit in table.units if unit.place)
    intact: dict[int, Container[int]] = {}  # the rows of each unit
    for group in groups(in_disk_order(copies)):
        places = places_of(group)
        verdicts = diskio.verify_units(segment_path(directory, places[0].segment), places)
        for copy, place in zip(group, verdicts, strict=True):
            if place is not None:
                intact[copy.id] = range(copy.rows) if place.kept is None else set(place.kept)
    stats = stream.stats()
    return {
        "state": stats["state"],
        "durable": bool(stream.durable),
        "samples": len(table.samples),
        "units": len(table.units),
        "bytes": sum(unit.nbytes for unit in table.units),
        "fields": {name: column.describe() for name, column in table.schema.columns.items()},
        "tasks": {
            name: {key: task[key] for key in ("held", "acked", "dropped")} for name, task in stats["tasks"].items()
        },
        "damaged_keys": [
            key for key, s in table.samples.items() if any(row not in intact.get(u.id, ()) for u, row in s.rows())
        ],
    }
