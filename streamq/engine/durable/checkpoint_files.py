"""The files of a checkpoint's directory: whether it may be written, and which of them may be deleted. All blocking."""

from __future__ import annotations

import os

from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.durable import journal_file
from streamq.engine.durable.directories import Kind, expect
from streamq.errors import StorageError
from streamq.tiers import diskio
from streamq.tiers.ssd import segment_path, segments_in


def begin(path: str) -> None:
    """The draft journal comes first, so that the segments which a crash leaves are known to be a checkpoint's."""
    kind = expect(path, f"write a checkpoint to {path!r}", Kind.CHECKPOINT, Kind.UNFINISHED)
    if kind is not Kind.UNFINISHED:
        diskio.remove(draft := os.path.join(path, journal_file.DRAFT))
        diskio.create(draft, diskio.BY_UMASK)


def abandon(path: str) -> None:
    """Delete the draft journal, unless it is all that says whose the segments are."""
    diskio.sync_directory(path)
    if os.path.exists(os.path.join(path, journal_file.NAME)) or not segments_in(path):
        diskio.remove(os.path.join(path, journal_file.DRAFT))


def remove_segments(path: str, keep: set[int]) -> bool:
    others = set(segments_in(path)) - keep
    for id in others:
        diskio.remove(segment_path(path, id))
    return bool(others)


def remove_leftovers(path: str) -> bool:
    """Win back the room that crashed checkpoints took. Finding it means a replay, so this waits for a full disk."""
    keep = set[int]()
    if os.path.exists(os.path.join(path, journal_file.NAME)):
        try:
            streams = Replay(journal_file.read_records(path), path, 0.0).streams.values()
        except StorageError:
            return False
        keep = {unit.place.segment for stream in streams for unit in stream.table.units if unit.place}
    diskio.sync_directory(path)  # or a power loss could bring back an older journal
    return remove_segments(path, keep)
