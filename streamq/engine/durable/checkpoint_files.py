"""The files of a checkpoint's directory: whether it may be written, and which of them may be deleted. All blocking."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping

from streamq.engine.catalog.journal.replay import Replay
from streamq.engine.catalog.journal.snapshot import Snapshot
from streamq.engine.catalog.stream import Stream
from streamq.engine.durable import journal_file, selection
from streamq.engine.durable.directories import Kind, expect
from streamq.engine.node.tiers.data_dir import set_aside
from streamq.engine.slices import at_once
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


def spare_older(path: str, lacking: Mapping[str, set[str]], job: str | None, new: Iterable[int]) -> str | None:
    """Set the checkpoint aside if it may have any of the keys that the next one, in the `new` segments, lacks.

    Returns the folder's name. The checkpoints after that lack the same keys, so one loss makes one folder.
    """
    if not os.path.exists(os.path.join(path, journal_file.NAME)):
        return None
    journal = journal_file.StoredJournal(path)
    with contextlib.suppress(StorageError):  # a damaged one may have them
        streams = Replay(selection.as_loaded(journal.records(), job), path, 0.0).streams
        if not any(_has_any(streams[name], keys) for name, keys in lacking.items() if name in streams):
            return None
    try:
        folder = set_aside(path, f"{journal.salt:x}".encode(), journal_file.NAME)
    except OSError as error:
        raise StorageError(
            f"the checkpoint in {path!r} has samples that have since been lost, and cannot be set aside ({error}): "
            "write the new one to another directory"
        ) from None
    for id in new:
        diskio.remove(segment_path(folder, id))
    return os.path.basename(folder)


def _has_any(stream: Stream, keys: set[str]) -> bool:
    lacking = at_once(Snapshot(stream).lacking([unit.place for unit in stream.table.units]))
    return any(key in stream.table.samples and key not in lacking for key in keys)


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
